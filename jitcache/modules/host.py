"""`HostModule`: sources that are built as written into a shared library, whose host functions Python can call."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from jitcache.building.arguments import Arch, CacheDir, Folders, Options, Sources, StrPath
from jitcache.building.options import BuildOptions, Job
from jitcache.core import config
from jitcache.core.kernel import Kernel, Library
from jitcache.errors import LogicError
from jitcache.modules.module import Module
from jitcache.modules.source import SourceModule
from jitcache.runtime.cuda.api import has_gpu


class HostModule(SourceModule):
    """CUDA C++ with host code, built or fetched from the cache, and loaded into this process.

    `get_function` gives a `HostFunction`, or for one of the library's kernels a `Function`. Both use the same
    `variables`. The errors, the warnings and the other parameters are those of `build`.

    Args:
        sources: One source or a list. Text is CUDA, and so is any file whose name does not end in `.cpp`, `.cc` or
            `.cxx`.
        libraries: What to link with: names such as `"cublas"`, or the paths of `.so` and `.a` files.
    """

    def __init__(
        self,
        sources: Sources,
        *,
        libraries: Iterable[str] = (),
        nvcc: StrPath = "nvcc",
        options: Options = None,
        keep: bool = False,
        arch: Arch = None,
        code: Arch = None,
        cache_dir: CacheDir = None,
        include_dirs: Folders = None,
        defines: Mapping[str, object] | None = None,
        headers: Mapping[str, str | bytes] | None = None,
        name_expressions: Iterable[str] = (),
        timeout: float | None = None,
    ) -> None:
        chosen = BuildOptions(
            nvcc, options, keep, False, arch, code, cache_dir, include_dirs, "library", None, defines, headers,
            name_expressions, timeout, libraries,
        )  # fmt: skip
        self._build(chosen.job(sources, config.settings()))

    def _load_after_build(self, job: Job) -> None:
        """Loading needs no driver, unless the library is linked with it. On a machine with none, a call then fails."""
        if "libcuda.so.1" not in (self.artifact.kernels.library or Library()).needed or has_gpu():
            self.load()

    def _find_kernel(self, name: str) -> tuple[Module, Kernel]:
        """Each instance's library has its own host variables. So each variable may be used through only one."""
        module, kernel = super()._find_kernel(name)
        key, reached = (
            module.artifact.key,
            (module.artifact.kernels.library or Library()).reached.get(kernel.symbol, ()),
        )
        users: dict[str, tuple[str, str]] = vars(self).setdefault("_users_of_state", {})
        if shared := [each for each in reached if users.get(each, (key,))[0] != key]:
            other = users[shared[0]][1]
            instances = [each for each in (other, kernel.name) if "<" in each]
            raise LogicError(
                f"{kernel.name} would have its own copy of {', '.join(shared)}, which {other} uses too, since an "
                f"instance is built as a library of its own. Build the module with name_expressions={instances}."
            )
        for each in reached:
            users.setdefault(each, (key, kernel.name))
        return module, kernel
