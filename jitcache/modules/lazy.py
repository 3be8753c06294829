"""`LazyModule`: a module of a large source, whose kernels get their code when they are first asked for."""

from __future__ import annotations

import time
import weakref
from typing import TYPE_CHECKING, Any

from jitcache.building.artifact import Artifact, artifact_of, result_of
from jitcache.building.builds import warn_about_log
from jitcache.building.options import Job
from jitcache.core.binary import BuildResult
from jitcache.core.config import Settings
from jitcache.core.kernel import Kernel
from jitcache.errors import Error
from jitcache.modules.loading import warn_if_newer
from jitcache.modules.module import Module, VariableOwner
from jitcache.runtime.cuda.api import has_gpu
from jitcache.runtime.cuda.loading import is_rejected_image

if TYPE_CHECKING:
    from jitcache.building.parts import Parts


class _FromWhole:
    """Replaces an attribute of `Module` until the whole binary gives the object its own, and has that compiled."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, module: LazyModule | None, owner: type) -> Any:
        if module is None:
            return self
        module._complete()
        return vars(module)[self._name]


class LazyModule(Module):
    """A module that may start with only a partial result.

    A kernel that is given as a part uses no variable that can change. So the module's variables are those of its whole
    binary alone, which is compiled when anything else needs it.
    """

    _artifact, _module_loader, _variable_owner = _FromWhole(), _FromWhole(), _FromWhole()
    #: The partial result, until there is an artifact.
    _partial: Artifact | None = None
    #: For an instance that is a part, the module whose variables its whole binary will follow.
    _parent: weakref.ref[Module] | None = None
    #: None unless the source is large, or its use is recorded.
    _parts: Parts | None = None
    #: The module of each kernel's part, by its symbol.
    _holders: dict[str, Module]

    def _start_with(self, artifact: Artifact, job: Job, settings: Settings) -> None:
        """Take the result of a build, which may be partial."""
        result = result_of(artifact)
        if result.is_partial:
            self._partial = artifact
            self._describe_by(artifact)
            if has_gpu():
                warn_if_newer(artifact)
        else:
            self.artifact = artifact
        if result.is_partial or (
            result.origin == "compiled" and (artifact.kernels.templates or len(artifact.kernels) > 1)
        ):
            from jitcache.building.parts import Parts

            self._parts = Parts(job, settings, result)

    def _describe_by(self, artifact: Artifact) -> None:
        self._parts, self._holders = None, {}
        super()._describe_by(artifact)

    @property
    def _is_partial(self) -> bool:
        return self._partial is not None and "_artifact" not in vars(self)

    @property
    def _described(self) -> Artifact:
        return self._partial if self._partial and self._is_partial else self.artifact

    def _holder_of(self, kernel: Kernel) -> Module:
        holder = self._holders.get(kernel.symbol)
        return holder if holder and holder.artifact.kernels.get(kernel.symbol) == kernel else self

    def _complete(self) -> None:
        if not (self._parts and self._partial):
            raise AttributeError(f"this {type(self).__name__} has not been built")
        started = time.perf_counter()
        artifact = artifact_of(self._parts.whole(), started, self._partial._job)
        new = VariableOwner(artifact)
        parent = self._parent() if self._parent and artifact.state else None
        if parent:
            new.loader.copy_variables_of(parent._variable_owner.loader)
            self._is_instance = True
        # Another thread may be here too, and both must get the same variables.
        own = vars(self).setdefault("_whole", new)
        self._variable_owner = parent._variable_owner if parent else own
        self._module_loader, self._artifact = own.loader, own.artifact
        if own is new and artifact.log != self._partial.log:
            warn_about_log(artifact)

    def _find_kernel(self, name: str) -> tuple[Module, Kernel]:
        parts, kernels = self._parts, self._described.kernels
        if parts and self._is_partial and not name.rstrip().endswith(")"):
            found = kernels.matches(name)
            # Only their parameters tell overloads apart, and an outline has none.
            is_overloaded = sum(each.name == found[0].name for each in kernels.values()) > 1 if found else False
            if not is_overloaded and (holder := self._part_for(parts, kernels.find(name))):
                return self, next(iter(holder.artifact.kernels.values()))
        module, kernel = super()._find_kernel(name)
        if parts:
            parts.note_use(kernel)
        return module, kernel

    def _part_for(self, parts: Parts, kernel: Kernel) -> Module | None:
        """The loaded module with a kernel's part, or None if the kernel must come from the whole binary."""
        if holder := self._holders.get(kernel.symbol):
            return holder
        started, described = time.perf_counter(), self._described
        if (binary := parts.binary_of(kernel)) is None:
            return None
        holder = Module(artifact_of(BuildResult(binary, f"{described.key} {kernel.symbol}", described.origin), started))
        holder._module_loader.is_part = True
        try:
            if has_gpu():
                holder.load()
        except Error as error:
            if not is_rejected_image(error):
                raise
            return None
        if not described.image:
            warn_about_log(holder.artifact)
        return self._holders.setdefault(kernel.symbol, holder)
