"""`SourceModule`: a module that is built from source, and builds instances of its templates on demand."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from jitcache.building import arguments
from jitcache.building.arguments import Arch, CacheDir, Folders, Options, Source, StrPath
from jitcache.building.artifact import Artifact, result_of
from jitcache.building.builds import run_job, warn_about_log
from jitcache.building.options import BuildOptions, Job
from jitcache.core import config
from jitcache.core.attributes import old_names
from jitcache.core.cxx.template import KernelTemplate
from jitcache.core.cxx.types import TYPES_BY_DTYPE
from jitcache.core.kernel import Kernel, normalise_name
from jitcache.errors import (
    CacheMissError,
    CompileError,
    CompileTimeoutError,
    LogicError,
    ToolchainError,
    UsageError,
)
from jitcache.modules.function import Function
from jitcache.modules.lazy import LazyModule
from jitcache.modules.loading import load_or_rebuild
from jitcache.modules.module import Module
from jitcache.runtime.cuda.loading import check_loadable
from jitcache.runtime.cuda.module import ModuleLoader
from jitcache.runtime.cuda.variables import can_copy


class SourceModule(LazyModule):
    """CUDA C++ source, built or fetched from the cache, and loaded into the current context.

    The parameters, errors and warnings are those of `build`. It also raises `UsageError` for a `target` that the
    driver cannot load. On a machine with no GPU it needs an arch, and is built but not loaded.

    A large source is only checked at first, and each kernel is compiled when it is asked for. Anything that needs the
    whole binary, such as `artifact`, `variables` or a pickle, then compiles that.
    """

    #: Whether a large source may be compiled a kernel at a time.
    _is_lazy = True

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
        *,
        target: str = "cubin",
        backend: str | None = None,
        defines: Mapping[str, object] | None = None,
        headers: Mapping[str, str | bytes] | None = None,
        name_expressions: Iterable[str] = (),
        timeout: float | None = None,
    ) -> None:
        chosen = BuildOptions(
            nvcc, options, keep, no_extern_c, arch, code, cache_dir, include_dirs, target, backend, defines, headers,
            name_expressions, timeout,
        )  # fmt: skip
        job = chosen.job(source, config.settings())
        check_loadable(job.request.target)
        self._build(job, takes_partial=self._is_lazy and not job.request.name_expressions)

    def _build(self, job: Job, *, takes_partial: bool = False) -> None:
        settings = config.settings()
        artifact = warn_about_log(run_job(job, settings, takes_partial=takes_partial and not settings.debug))
        self._start_with(artifact, job, settings)
        if not self._is_partial:
            self._load_after_build(job._replace(keep=False) if job.keep else job)

    @property
    def _has_many_kernels(self) -> bool:
        """Whether an instance is better compiled without the other kernels."""
        from jitcache.building.usage import is_large

        return self._is_lazy and (self._is_partial or is_large(result_of(self.artifact).binary))

    def _load_after_build(self, job: Job) -> None:
        load_or_rebuild(self, lambda reason: run_job(job, config.settings(), recompile=reason))

    @property
    def module(self) -> Module:
        """The module itself. PyCUDA keeps the two apart."""
        return self

    def get_function(self, name: str, check: bool = True) -> Function | Any:
        """Look up a kernel or a template, as `Module.get_function` does with the same `name` and `check`.

        An instance of a template, such as `saxpy<float>`, is built on demand.

        Raises:
            LogicError: There is no such kernel, or the instance uses a device variable that must stay single.
            ArgumentError: `name` is not a str.
            CompileError: The instance does not compile, or code cannot be generated for a kernel of a large source.
            UsageError: A header or the compiler has changed since this module was built.
        """
        return super().get_function(name, check=check)

    def _find_kernel(self, name: str) -> tuple[Module, Kernel]:
        job, kernels = self._described._job, self._described.kernels
        if "<" not in name or kernels.matches(name) or job is None:
            return super()._find_kernel(name)
        if self._is_partial and name.endswith(")") and self.artifact.kernels.matches(name):
            return super()._find_kernel(name)
        wanted = normalise_name(name)
        instance = self._instances.get(wanted) or self._instances.setdefault(wanted, self._instantiate(job, name))
        symbol = instance._described.kernels.find(name).symbol
        # Under another spelling, such as a typedef, this module may have that kernel already.
        if kernels.matches(symbol) and not (self._is_partial and instance._is_partial):
            return super()._find_kernel(symbol)
        kernel = instance._find_kernel(symbol)[1]
        loader = instance._holder_of(kernel)._module_loader
        if not loader.used_by(kernel):
            return instance, kernel
        if single := self._unshareable(loader, kernel):
            raise LogicError(
                f"{name} would be built as a module of its own, with its own copy of {', '.join(single)}. "
                f"To share this module's device variables, build it with name_expressions=[{name!r}]."
            )
        loader.variables_in_use.update(loader.used_by(kernel))
        return instance, kernel

    def _unshareable(self, instance: ModuleLoader, kernel: Kernel) -> list[str]:
        """The variables that an instance's kernel uses, for which a copy would not do."""
        own, its = self._module_loader.variables, instance.variables
        return [
            name
            for name in instance.used_by(kernel)
            # One that only the instance has cannot be set, so it needs a first value.
            if not can_copy(own.get(name, None if its[name].initial is None else its[name]), its[name])
        ]

    def _symbol_of_value(self, name: str) -> str:
        if (job := self._described._job) is None:
            return super()._symbol_of_value(name)
        try:
            built = run_job(job.with_instances([name]), config.settings(), takes_partial=self._has_many_kernels)
        except CompileError as error:
            if not isinstance(error, CompileTimeoutError):
                error.msg = f"{name.removeprefix('constexpr')} cannot be evaluated as a constant number: {error.msg}"
            raise
        self._check_unchanged(job, name)
        if built.arch != self._described.arch:  # A bundle may have had only another arch's.
            raise UsageError(
                f"{name} was shipped for {built.arch} but not for {self._described.arch}, which this module is built "
                "for, and its value may differ. Build the bundle with both for the same archs."
            )
        return built.names[name]

    def _instantiate(self, job: Job, name: str) -> SourceModule:
        flags = tuple(include_flags(name, self._described.kernels.find_template))
        instance = type(self).__new__(type(self))  # A subclass's constructor may take other arguments.
        try:
            own = job.with_instances(arguments.words(name, "the name")).with_flags(flags)
            instance._build(own, takes_partial=self._has_many_kernels)
        except CompileError as error:
            if not isinstance(error, CompileTimeoutError):
                listing = ", ".join(self._described.kernels) or "none"
                error.msg = f"{name} is not among this module's kernels ({listing}), and cannot be built: {error.msg}"
            raise
        self._check_unchanged(job, name)
        if self._parts:
            from jitcache.building.usage import Instance

            self._parts.note_instance(Instance(name, flags, self._has_many_kernels))
        if instance._is_partial:
            instance._parent = weakref.ref(self)
        elif instance.artifact.state:
            instance._follow_variables(self._variable_owner)
            instance._is_instance = True
        return instance

    def _check_unchanged(self, job: Job, name: str) -> None:
        if change := self._change_since_built(job):
            raise UsageError(
                f"{name} would be built from other code than its module was ({change}), so their types could differ. "
                "Build the module again first."
            )

    def _change_since_built(self, job: Job) -> str | None:
        """Why this module's request would now give other code, or None if that cannot be shown."""
        try:
            again = run_job(job, config.settings(), takes_partial=self._is_partial)
        except (CacheMissError, ToolchainError):  # The instance was cached, and nothing may be compiled here.
            return None
        except CompileTimeoutError:
            raise
        except CompileError:
            return "the module no longer compiles"
        # Equal images prove nothing: a template with no instance leaves no code.
        if again.key == self._described.key:
            return None
        # Another compiler, as after unpickling elsewhere, always gives another key.
        if again.compiler != self._described.compiler and not self._is_partial:
            now, then = (
                {tuple(param._replace(layout=None) for param in kernel.params) for kernel in each.kernels.values()}
                for each in (again, self.artifact)
            )
            return None if now == then else "its kernels' parameters differ"
        return again.miss_reason or "a header or a setting differs"

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced(module_of, self.artifact, type(self))


def include_flags(name: str, find_template: Callable[[str], KernelTemplate | None]) -> Iterator[str]:
    """The flags that include the toolkit's header for a type in an instance's name, if the source does not."""
    needed = {header for cxx_type, header in TYPES_BY_DTYPE.values() if header and cxx_type in name}
    template = find_template(name.partition("<")[0]) if needed else None
    for header in template.absent_headers if template else ():
        if header in needed:
            yield from ("-include", header)


def module_of(artifact: Artifact, kind: type[SourceModule] = SourceModule) -> SourceModule:
    """A new module for an artifact, which is loaded on first use. Pickles name this function, so it keeps its path."""
    module = kind.__new__(kind)
    module.artifact = artifact
    return module


__getattr__ = old_names(__name__, "_restore")
