"""`link`: several binaries into one cubin, behind the same cache as a build."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, TypeAlias

from . import config, gpu, intake, log
from .artifact import Artifact
from .cache import entry, format
from .cache.layers import layers_for
from .cache.manifest import Order
from .deadline import Deadline
from .errors import CompilerWarning, Error, LinkError, UsageError
from .job import Job, memo
from .pipeline import locator
from .request import Inputs, Place, Workshop
from .signature import Kernels
from .toolchain import arch as archs
from .toolchain import binaries, discovery
from .toolchain.options import files_named

if TYPE_CHECKING:
    from .intake import Arch, CacheDir, Options, StrPath
    from .toolchain.nvjitlink import Part

Linkable: TypeAlias = "Artifact | bytes | bytearray | memoryview | StrPath"

# cudadevrt brings dozens of these.
_RUNTIME_KERNEL = re.compile(r"mem(?:set|cpy)_3d_device<")
# The driver's linker takes these of nvJitLink's options, as values of CUjit_option.
_DRIVER_OPTIONS = {r"-maxrregcount=(\d+)": 0, r"-O(\d)": 7, r"-g()": 11, r"-lineinfo()": 13}


def _part(item: Linkable, index: int) -> Part:
    data = item.image if isinstance(item, Artifact) else intake.read_binary(item)
    is_path = isinstance(item, os.PathLike) or (isinstance(item, str) and "\n" not in item)
    name = os.path.basename(item) if is_path else f"input {index + 1}"  # type: ignore[arg-type]
    kind = binaries.kind_of(data)
    if kind is None or (isinstance(item, Artifact) and item.target == "optixir"):
        raise LinkError(
            f"{name} is not PTX, a cubin, a fatbin, an object, LTO-IR or a static library. Source must be built first."
        )
    try:
        binaries.read(data if kind != "ptx" else b"")
    except UsageError as problem:
        raise LinkError(f"{name}: {problem}") from None
    return kind, data.rstrip(b"\0") if kind == "ptx" else data, name


def _arch(arch: Arch, items: Sequence[Linkable], parts: Sequence[Part]) -> str:
    """As given; else that of the machine code among the inputs; else as for a build; else that of the PTX."""
    named = [
        (kind, item.arch if isinstance(item, Artifact) else binaries.read(data).arch)
        for item, (kind, data, _) in zip(items, parts, strict=True)
        if kind == "cubin" or (arch is None and kind in ("ptx", "ltoir") and isinstance(item, Artifact))
    ]
    fixed = [name for kind, name in named if kind == "cubin"]
    if arch is None and fixed:
        return _with_suffix(max(fixed, key=lambda name: (archs.number(name), name)), items, parts)
    try:
        names, _ = intake.resolve_arch(arch, config.settings(), gpu.device_arch)
    except UsageError:
        if arch is not None or not named or config.settings().arch:
            raise
        names = (max((name for _, name in named), key=archs.number),)
    if len(names) != 1:
        raise UsageError(f"link() makes a cubin for one arch, and {len(names)} were given")
    for name in fixed:
        if archs.number(name) // 10 != archs.number(names[0]) // 10 or archs.number(name) > archs.number(names[0]):
            raise LinkError(
                f"a cubin for {name} cannot be linked for {archs.real(names[0])}. Build it for that arch, or as PTX."
            )
    return _with_suffix(archs.real(names[0]), items, parts)


def _with_suffix(arch: str, items: Sequence[Linkable], parts: Sequence[Part]) -> str:
    """`sm_90a` for `sm_90` if an input is only for that, since such code links for no other arch."""
    for item, (_, data, _) in zip(items, parts, strict=True):
        names = (item.arch if isinstance(item, Artifact) else binaries.read(data).arch).split(",")
        real = [archs.real(name) for name in names if name]
        if arch + "a" in real and arch not in real:
            return arch + "a"
    return arch


class _Link:
    """See `request.Prepared`."""

    log = ""
    fallback = False
    uncacheable: str | None = None

    def __init__(
        self, parts: list[Part], known: list[Artifact], arch: str, flags: list[str], key: str, shop: Workshop
    ) -> None:
        from .toolchain import nvjitlink

        self._parts, self._known, self._arch, self._flags, self._shop = parts, known, arch, flags, shop
        self._linker = linker = nvjitlink.linker()
        if linker:
            self.compiler, identity = linker.name, shop.digest(linker.path) if linker.path else ""
        else:
            try:
                self.compiler = identity = f"the linker of driver {gpu.driver_version()}"
            except Error as problem:
                raise discovery.NoCompilerError(
                    f"linking needs nvJitLink or a GPU driver, and neither was found ({problem}). "
                    f"To get nvJitLink, {discovery.INSTALL_HINT}."
                ) from None
        self._files = {path: shop.digest(path) for path in files_named(f for f in flags if f.startswith("-X"))}
        self.fields = [field.encode() for field in (key, self.compiler, identity, *self._files.values())]

    def inputs(self) -> Inputs | None:
        if not (self._linker and self._linker.path):
            return None
        lookup = ("libnvJitLink", discovery.locate("libnvJitLink", None, self._shop.environ))
        return Inputs(
            files=tuple(Place(None, path) for path in self._files), tools=(self._linker.path,), lookups=(lookup,)
        )

    def unchanged(self) -> bool:
        return all(os.path.isfile(path) and self._shop.digest(path) == seen for path, seen in self._files.items())

    def _with_driver(self) -> tuple[bytes, str]:
        from .toolchain.nvjitlink import failure

        values = {}
        for flag in self._flags:
            matches = [
                (match, option) for pattern, option in _DRIVER_OPTIONS.items() if (match := re.fullmatch(pattern, flag))
            ]
            if not matches:
                raise LinkError(f"{flag} needs nvJitLink, which was not found. To get it, {discovery.INSTALL_HINT}.")
            values[matches[0][1]] = int(matches[0][0][1] or 1)
        try:
            return gpu.link(self._parts, self._arch, values)
        except LinkError as error:
            raise failure("the driver could not link", error.log or error.msg) from None

    def compile(self) -> Artifact:
        from .toolchain import describe

        image, messages = (
            self._linker.link(self._parts, self._arch, self._flags, self._shop) if self._linker else self._with_driver()
        )
        known = {kernel.symbol: kernel for artifact in self._known for kernel in artifact.kernels.values()}
        linked = describe.ready(image, "", known)
        names = {name: symbol for artifact in (linked, *self._known) for name, symbol in artifact.names.items()}
        kernels = describe.with_resources(
            (k for k in linked.kernels.values() if not _RUNTIME_KERNEL.match(k.name)), messages
        )
        kept = {kernel.symbol for kernel in kernels}
        lost = ", ".join(kernel.name for symbol, kernel in known.items() if symbol not in kept)
        if lost and not any(flag.startswith("-kernels-used") for flag in self._flags):
            fix = f'Build its source for {self._arch} with options="-rdc=true".'
            raise LinkError(f"the linker left out {lost}. {fix}", messages)
        state = tuple(dict.fromkeys(name for artifact in self._known for name in artifact.state))
        return linked._replace(
            arch=self._arch,
            kernels=Kernels(kernels, names),
            names=names,
            log=messages,
            compiler=self.compiler,
            state=state,
        )


def link(
    inputs: Iterable[Linkable],
    *,
    arch: Arch = None,
    options: Options = None,
    lto: bool = False,
    cache_dir: CacheDir = None,
) -> Artifact:
    """Link PTX, cubins, fatbins, objects, LTO-IR and static libraries into one cubin.

    `options` are nvJitLink's. `lto` is implied by an LTO-IR input.
    """
    begun = time.perf_counter()
    single = isinstance(inputs, Artifact | bytes | bytearray | memoryview | str | os.PathLike)
    items: list[Linkable] = [inputs] if single or not isinstance(inputs, Iterable) else list(inputs)  # type: ignore[list-item]
    if not items:
        raise UsageError("link() needs at least one input")
    parts = [_part(item, index) for index, item in enumerate(items)]
    name = _arch(arch, items, parts)
    flags = list(intake.option_words(options or ()))
    kinds = {kind for kind, _, _ in parts}
    if "-lto" not in flags and ("ltoir" in kinds or (lto and not kinds <= {"ptx", "cubin"})):
        flags.append("-lto")
    known = [item for item in items if isinstance(item, Artifact)]
    signatures = [entry.encode(artifact._replace(image=b"", log=""), {}) for artifact in known]
    topic = format.make_key([*(data for _, data, _ in parts), *signatures])
    about = {
        "name": "link of " + ", ".join(label for _, _, label in parts),
        "options": flags,
        "arch": name,
        "target": "cubin",
    }
    order = Order(format.make_key([topic, name, *flags]), topic, about, {}, {}, {}, locator(None))
    settings = config.settings()
    layers = layers_for(cache_dir, settings)
    artifact = memo.get((order.key, layers), settings.environ, layers.local)
    if artifact is None:
        job = Job(order, layers, settings, Deadline(), (order.key, layers), 0)
        artifact = job.run(lambda shop: _Link(parts, known, name, flags, order.key, shop))
    if warnings := re.findall(r"(?mi)^.*\bwarning\s*:.*", artifact.log):
        log.warn(f"{artifact.compiler} said:\n" + "\n".join(warnings), CompilerWarning)
    return artifact._replace(seconds=time.perf_counter() - begun)
