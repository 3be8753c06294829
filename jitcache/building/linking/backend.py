"""Linking as a `Backend`. It is in this layer because it uses the driver's linker where nvJitLink is missing."""

from __future__ import annotations

import os
import re
from typing import TYPE_CHECKING, NamedTuple

from jitcache.building import gpu
from jitcache.building.linking import jit_options
from jitcache.core.binary import Binary
from jitcache.core.dependencies import Dependencies, RootedPath
from jitcache.core.kernel import Kernels
from jitcache.errors import Error, LinkError
from jitcache.toolchain import discovery
from jitcache.toolchain.backend import BuildContext, KeyMaterial
from jitcache.toolchain.options import files_named

if TYPE_CHECKING:
    from jitcache.toolchain.nvjitlink.linker import Linker

# cudadevrt brings dozens of kernels with such names.
_RUNTIME_KERNEL = re.compile(r"mem(?:set|cpy)_3d_device<")


class LinkInput(NamedTuple):
    #: As `binaries.kind_of` names it.
    kind: str
    data: bytes
    #: What messages call it.
    name: str
    #: As `Binary.arch`.
    arch: str
    #: Its signatures, if it was given as an artifact.
    built: Binary | None


class LinkRequest(NamedTuple):
    inputs: list[LinkInput]
    arch: str
    flags: list[str]
    #: A digest of the three fields above.
    digest: str


class PreparedLink(NamedTuple):
    """A request, with the linker that will serve it."""

    request: LinkRequest
    context: BuildContext
    #: None where the driver links.
    nvjitlink: Linker | None
    linker_name: str
    linker_digest: str
    #: The digest of each file that a flag names, by its path.
    flag_files: dict[str, str]


class LinkOutput(NamedTuple):
    image: bytes
    log: str


class LinkBackend:
    """The stages of a link. See `Backend` for what each does."""

    def preprocess(self, request: LinkRequest, context: BuildContext) -> PreparedLink:
        from jitcache.toolchain.nvjitlink.linker import find_linker

        if nvjitlink := find_linker():
            name, digest = nvjitlink.name, context.digest(nvjitlink.path) if nvjitlink.path else ""
        else:
            try:
                name = digest = f"the linker of driver {gpu.driver_version()}"
            except Error as problem:
                raise discovery.NoCompilerError(
                    f"linking needs nvJitLink or a GPU driver, and neither was found ({problem}). "
                    f"To get nvJitLink, {discovery.INSTALL_HINT}."
                ) from None
        paths = files_named(flag for flag in request.flags if flag.startswith("-X"))
        return PreparedLink(request, context, nvjitlink, name, digest, {path: context.digest(path) for path in paths})

    def key(self, link: PreparedLink) -> KeyMaterial:
        fields = (link.request.digest, link.linker_name, link.linker_digest, *link.flag_files.values())
        return KeyMaterial([field.encode() for field in fields], link.linker_name)

    def dependencies(self, link: PreparedLink) -> Dependencies | None:
        if not (link.nvjitlink and link.nvjitlink.path):
            return None
        return Dependencies(
            files=tuple(RootedPath(None, path) for path in link.flag_files),
            tools=(link.nvjitlink.path,),
            tool_searches=(("libnvJitLink", discovery.locate("libnvJitLink", None, link.context.environ)),),
        )

    def compile(self, link: PreparedLink) -> LinkOutput:
        from jitcache.toolchain.nvjitlink.linker import link_error

        request = link.request
        parts = [(part.kind, part.data, part.name) for part in request.inputs]
        if link.nvjitlink:
            return LinkOutput(*link.nvjitlink.link(parts, request.arch, request.flags, link.context))
        options = dict(map(_driver_option, request.flags))
        try:
            return LinkOutput(*gpu.link(parts, request.arch, options))
        except LinkError as error:
            raise link_error("the driver could not link", error.log or error.msg) from None

    def read_signatures(self, link: PreparedLink, output: LinkOutput) -> Binary:
        from jitcache.toolchain.binary import describe

        request = link.request
        built = [part.built for part in request.inputs if part.built]
        known = {kernel.symbol: kernel for binary in built for kernel in binary.kernels.values()}
        linked = describe.from_image(output.image, known)
        users_kernels = (kernel for kernel in linked.kernels.values() if not _RUNTIME_KERNEL.match(kernel.name))
        kernels = describe.with_resources(users_kernels, output.log)
        kept = {kernel.symbol for kernel in kernels}
        lost = ", ".join(kernel.name for symbol, kernel in known.items() if symbol not in kept)
        if lost and not any(flag.startswith("-kernels-used") for flag in request.flags):
            fix = f'Build its source for {request.arch} with options="-rdc=true".'
            raise LinkError(f"the linker left out {lost}. {fix}", output.log)
        names = {name: symbol for binary in (linked, *built) for name, symbol in binary.names.items()}
        variables = {symbol: each for binary in built for symbol, each in binary.kernels.variables.items()}
        return linked._replace(
            arch=request.arch,
            kernels=Kernels(kernels, names, (each for binary in built for each in binary.kernels.templates), variables),
            names=names,
            log=output.log,
            compiler=link.linker_name,
            state=tuple(dict.fromkeys(name for binary in built for name in binary.state)),
        )

    def matches_key(self, link: PreparedLink, output: LinkOutput) -> bool:
        files = link.flag_files.items()
        return all(os.path.isfile(path) and link.context.digest(path) == digest for path, digest in files)


def _driver_option(flag: str) -> tuple[int, int]:
    if option := jit_options.from_flag(flag):
        return option
    raise LinkError(f"{flag} needs nvJitLink, which was not found. To get it, {discovery.INSTALL_HINT}.")
