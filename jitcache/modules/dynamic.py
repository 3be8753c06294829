"""PyCUDA's dynamic modules: sources and binaries that are linked before they are loaded."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from typing import Any

from jitcache.building import arguments
from jitcache.building.arguments import Arch, CacheDir, Folders, Options, Source, StrPath
from jitcache.building.artifact import Artifact
from jitcache.building.builds import run_job, warn_about_log
from jitcache.building.linking import jit_options, links
from jitcache.building.linking.links import Linkable
from jitcache.building.options import BuildOptions
from jitcache.core import config
from jitcache.core.attributes import as_attribute_error
from jitcache.errors import ArgumentError, LinkError, LogicError, ToolchainError
from jitcache.modules.loading import load_or_rebuild
from jitcache.modules.module import Module
from jitcache.toolchain import discovery, toolkit
from jitcache.toolchain.binary import binaries
from jitcache.toolchain.options import LTO, RELOCATABLE, mentions

#: The kinds of input, in the order of their values in `CUjitInputType`.
_INPUT_KINDS = ("cubin", "ptx", "fatbin", "object", "library", "ltoir")


class _UntilLinked:
    """Replaces an attribute of `Module` until `link` gives the object its own."""

    def __get__(self, module: object, owner: type) -> Any:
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
    """

    _artifact = _module_loader = _UntilLinked()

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
        self._link_flags, target_arch = jit_options.to_flags(link_options or ())
        self._build_options = BuildOptions(
            nvcc=nvcc, keep=keep, no_extern_c=no_extern_c, arch=arch or target_arch, code=code, cache_dir=cache_dir,
            include_dirs=include_dirs,
        )  # fmt: skip
        self._more_build_options = build_options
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
        settings = config.settings()
        given = arguments.default_options(settings) if nvcc_options is None else nvcc_options
        implied = ("-lcudadevrt", "-rdc=true") if nvcc_options is None else ("-lcudadevrt",)
        flags = [flag for flag in arguments.option_words(given) if flag not in implied]
        for keyword in self._more_build_options:
            if keyword == "options" or keyword not in BuildOptions._fields:
                raise ArgumentError(f"{type(self).__name__} has no keyword {keyword!r}. add_source() takes the flags.")
        chosen: dict[str, Any] = {"target": "ltoir" if mentions(flags, LTO) else "cubin", **self._more_build_options}
        job = self._build_options._replace(options=flags, **chosen).job(source, settings)
        if nvcc_options is None and job.own:
            job = job._replace(own=job.own._replace(options=()))
        if not mentions(flags, RELOCATABLE):
            job = job.with_flags(["-rdc=true"])
        self._inputs.append(warn_about_log(run_job(job, settings)))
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
            path = toolkit.find_toolkit_file(patterns, None, self._build_options.compiler(settings), settings.environ)
        if path is None or not os.path.isfile(path):
            where = f"in {self._libdir}" if self._libdir else "beside nvcc or in any other CUDA installation"
            raise ToolchainError(
                f"{file} was not found {where}. Pass its folder as cuda_libdir=, or {discovery.INSTALL_HINT}."
            )
        return self.add_file(path, _INPUT_KINDS.index("library"))

    def _link(self, cache_dir: CacheDir) -> Artifact:
        arch = self._build_options.code or self._build_options.arch
        try:
            artifact = links.link(self._inputs, arch=arch, options=self._link_flags, cache_dir=cache_dir)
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
        loaded = Module(self._link(self._build_options.cache_dir))
        load_or_rebuild(loaded, lambda _: self._link(False))
        self._check_not_linked()  # Another thread, or the message handler, may have linked it meanwhile.
        self._linked = True
        self._artifact, self._module_loader, self._found = loaded.artifact, loaded._module_loader, {}
        self._is_debugged, self._values, self._variable_owner = loaded._is_debugged, {}, loaded._variable_owner
        self._register(loaded.artifact)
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
