"""PyCUDA's dynamic modules: sources and binaries that are linked before they are loaded."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from jitcache.building import arguments, linking
from jitcache.building.arguments import Arch, CacheDir, Folders, Options, Source, StrPath
from jitcache.building.artifact import Artifact
from jitcache.building.builds import build_with
from jitcache.building.linking import Linkable
from jitcache.building.options import BuildOptions
from jitcache.core import config
from jitcache.core.attributes import as_attribute_error
from jitcache.errors import ArgumentError, LinkError, LogicError, ToolchainError, UsageError
from jitcache.modules.module import Module, load_or_rebuild
from jitcache.toolchain import discovery
from jitcache.toolchain.binary import binaries
from jitcache.toolchain.options import RELOCATABLE, mentions

#: The kinds of input, in the order of their values in `CUjitInputType`.
_INPUT_KINDS = ("cubin", "ptx", "fatbin", "object", "library", "ltoir")

# Values of `CUjit_option`. They are written out so that adding sources needs no driver bindings.
_MAX_REGISTERS, _OPTIMIZATION_LEVEL, _TARGET = 0, 7, 9
_GENERATE_DEBUG_INFO, _GENERATE_LINE_INFO, _CACHE_MODE = 11, 13, 14
#: The options about logs, timing and the choice of target, which nvJitLink has no need of.
_IGNORED_OPTIONS = (2, 3, 4, 5, 6, 8, 10, 12)
#: For each other option, the flag of nvJitLink that a value of it means, if any.
_FLAGS: dict[int, Callable[[int], str | None]] = {
    _MAX_REGISTERS: "-maxrregcount={}".format,
    _OPTIMIZATION_LEVEL: "-O{}".format,
    _GENERATE_DEBUG_INFO: lambda on: "-g" if on else None,
    _GENERATE_LINE_INFO: lambda on: "-lineinfo" if on else None,
    _CACHE_MODE: {1: "-Xptxas=-dlcm=cg", 2: "-Xptxas=-dlcm=ca"}.get,
}


def _translate(link_options: Iterable[str | tuple[int, int]]) -> tuple[list[str], int | None]:
    """PyCUDA's link options as flags of nvJitLink, and the arch that they name, if any."""
    flags, arch = [], None
    for option in link_options.items() if isinstance(link_options, Mapping) else link_options:
        if isinstance(option, str):
            flags.append(option)
        elif int(option[0]) == _TARGET:
            arch = arch or int(option[1])
        elif int(option[0]) in _FLAGS:
            flags += filter(None, [_FLAGS[int(option[0])](int(option[1]))])
        elif int(option[0]) not in _IGNORED_OPTIONS:
            raise UsageError(f"the link option {option[0]!r} is not supported. Pass nvJitLink's flags as text.")
    return flags, arch


class _UntilLinked:
    """Stands in for an attribute of `Module` until `link` gives the object its own."""

    def __get__(self, module: DynamicModule | None, owner: type) -> Any:
        if module is None:
            return self
        problem = "this DynamicModule is not linked yet: call link() after adding its inputs"
        raise as_attribute_error(LogicError(problem))


class DynamicModule(Module):
    """A module that is linked from several inputs. Add sources and binaries, and then call `link`.

    Each method returns the module, so that calls can be chained. Adding to a linked module raises `LogicError`.

    Args:
        nvcc, keep, no_extern_c, arch, code, cache_dir, include_dirs: As for `build`, for each source.
        link_options: Flags of nvJitLink, or `(driver.jit_option, value)` pairs.
        message_handler: Called after linking with whether it succeeded, the log, and the errors.
        log_verbose: Give `message_handler` the log of a link that succeeds.
        cuda_libdir: The folder in which `add_stdlib` looks. The default is beside the compiler.
        **build_options: Other keywords of `build`, such as `backend` and `defines`, for each source.

    Raises:
        UsageError: A link option has no equivalent in nvJitLink.
        ArgumentError: A keyword is not one of `build`'s.
    """

    artifact = _loader = _UntilLinked()

    def __init__(
        self,
        nvcc: StrPath = "nvcc",
        link_options: Iterable[str | tuple[int, int]] | None = None,
        keep: bool = False,
        no_extern_c: bool = False,
        arch: Arch = None,
        code: Arch = None,
        cache_dir: CacheDir = None,
        include_dirs: Folders = None,
        message_handler: Callable[[bool, str, str], object] | None = None,
        log_verbose: bool = False,
        cuda_libdir: StrPath | None = None,
        **build_options: Any,
    ) -> None:
        for name in build_options:
            if name == "options" or name not in BuildOptions._fields:
                advice = "Pass a source's flags to add_source()." if name == "options" else "build() has none either."
                raise ArgumentError(f"{type(self).__name__} has no keyword {name!r}. {advice}")
        self._link_flags, target_arch = _translate(link_options or ())
        self._options = BuildOptions(
            nvcc, None, keep, no_extern_c, arch or target_arch, code, cache_dir, include_dirs, **build_options
        )
        self._has_target = "target" in build_options
        self._message_handler, self._verbose, self._libdir = message_handler, log_verbose, cuda_libdir
        self._inputs: list[Linkable] = []
        self._linked = False

    def _check_not_linked(self) -> None:
        if self._linked:  # Its functions hold handles into the binary that is loaded.
            raise LogicError("this module is linked already. To link other inputs, make a new DynamicModule.")

    @property
    def module(self) -> Module:
        """The module itself. PyCUDA keeps the two apart."""
        return self

    def add_source(self, source: Source, nvcc_options: Options = None, name: str = "kernel.ptx") -> DynamicModule:
        """Build CUDA C++ as relocatable code, and add it. Raises what `build` raises.

        Args:
            source: As for `build`.
            nvcc_options: `build`'s `options`. With `-dlto`, the source takes part in link-time optimisation.
            name: Ignored. PyCUDA uses it in messages.
        """
        self._check_not_linked()
        given = arguments.default_options(config.settings()) if nvcc_options is None else nvcc_options
        flags = [flag for flag in arguments.option_words(given) if flag != "-lcudadevrt"]
        if not mentions(flags, RELOCATABLE):
            flags.append("-rdc=true")
        target = "ltoir" if "-dlto" in flags and not self._has_target else self._options.target
        self._inputs.append(build_with(source, self._options._replace(options=flags, target=target)))
        return self

    def add_data(self, data: Artifact | bytes | str, input_type: int, name: str = "unknown") -> DynamicModule:
        """Add a binary.

        Args:
            data: An artifact, a binary's bytes, or PTX text.
            input_type: Its kind, as a `driver.jit_input_type`.
            name: What error messages call it.

        Raises:
            LinkError: It is not of that kind.
        """
        self._check_not_linked()
        if isinstance(data, Artifact):
            image = data.image
        else:
            image = data.encode() if isinstance(data, str) else arguments.read_binary(data)
        stated, found = dict(enumerate(_INPUT_KINDS)).get(int(input_type)), binaries.kind_of(image)
        if found != stated:
            raise LinkError(
                f"{name} was added as {stated or input_type}, but is {found or 'no binary that can be linked'}"
            )
        self._inputs.append(data if isinstance(data, Artifact) else image)
        return self

    def add_file(self, filename: StrPath, input_type: int) -> DynamicModule:
        """Read the file `filename`, and pass it to `add_data` with `input_type`. Raises `UsageError` if it cannot."""
        return self.add_data(arguments.read_binary(filename), input_type, os.fspath(filename))

    def add_stdlib(self, libname: str) -> DynamicModule:
        """Add the toolkit's static library `libname`, such as `"cudadevrt"`, or raise `ToolchainError`."""
        file, settings = f"lib{libname}.a", config.settings()
        if self._libdir is not None:
            path: str | None = os.path.join(self._libdir, file)
        else:
            folders = ("lib64", "lib", "targets/*/lib", "lib/*-linux-gnu", "../cuda_runtime/lib")
            patterns = tuple(f"{folder}/{file}" for folder in folders)
            path = discovery.find_toolkit_file(patterns, None, self._options.compiler(settings), settings.environ)
        if path is None or not os.path.isfile(path):
            where = f"in {self._libdir}" if self._libdir else "beside nvcc or in any other CUDA installation"
            raise ToolchainError(
                f"{file} was not found {where}. Pass its folder as cuda_libdir=, or {discovery.INSTALL_HINT}."
            )
        return self.add_file(path, _INPUT_KINDS.index("library"))

    def _link(self, cache_dir: CacheDir) -> Artifact:
        arch = self._options.code or self._options.arch
        try:
            artifact = linking.link(self._inputs, arch=arch, options=self._link_flags, cache_dir=cache_dir)
        except LinkError as error:
            if self._message_handler:
                self._message_handler(False, "", error.log or error.msg)
            raise
        if self._message_handler:
            self._message_handler(True, artifact.log if self._verbose else "", "")
        return artifact

    def link(self) -> DynamicModule:
        """Link what was added, and load it. Raises what `jitcache.link` raises, leaving the module as it was."""
        self._check_not_linked()
        artifact, loader = load_or_rebuild(self._link(self._options.cache_dir), lambda _: self._link(False))
        self._check_not_linked()  # Another thread, or the message handler, may have linked it meanwhile.
        self._linked = True
        self._hold(artifact, loader)
        return self

    def __repr__(self) -> str:
        return super().__repr__() if self._linked else f"<{type(self).__name__}, not linked yet>"

    def _repr_html_(self) -> str | None:
        return super()._repr_html_() if self._linked else None

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        if self._linked:
            super()._repr_pretty_(printer, cycle)
        else:
            printer.text(repr(self))


class DynamicSourceModule(DynamicModule):
    """One source, linked with `cudadevrt` and loaded, so that its kernels can launch kernels.

    `source` and `options` are those of `build`. The other parameters are those of `DynamicModule`. It raises what
    `build` and `link` raise.
    """

    def __init__(
        self,
        source: Source,
        nvcc: StrPath = "nvcc",
        options: Options = None,
        keep: bool = False,
        no_extern_c: bool = False,
        arch: Arch = None,
        code: Arch = None,
        cache_dir: CacheDir = None,
        include_dirs: Folders = None,
        cuda_libdir: StrPath | None = None,
        **build_options: Any,
    ) -> None:
        super().__init__(
            nvcc, None, keep, no_extern_c, arch, code, cache_dir, include_dirs, cuda_libdir=cuda_libdir, **build_options
        )
        self.add_source(source, options).add_stdlib("cudadevrt").link()
