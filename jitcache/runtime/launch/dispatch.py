"""The bases of `Function` and `Template`, which send each call to the compiled path if it is built, or to Python."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING, Any

from jitcache.core.kernel import Kernel
from jitcache.runtime.cuda.device import Context
from jitcache.runtime.cuda.kernel import LoadedKernel, default_blocks
from jitcache.runtime.cuda.module import ModuleLoader
from jitcache.runtime.launch.binding import Sources

if TYPE_CHECKING:
    from jitcache.runtime.launch.shortcut import Shortcut


class _PythonDispatcher:
    """Replaces `_fast.Dispatcher` where the extension is not built. It sends every call to the Python path."""

    def __call__(self: Any, /, *args: Any, **options: Any) -> Any:
        return self._call(*args, **options)


class _PythonLauncher(_PythonDispatcher):
    """Replaces `_fast.Launcher` in the same way."""

    def prepared_call(self: Any, /, *args: Any, **options: Any) -> None:
        """Launch with the types given to `prepare`, and raise what a plain call raises.

        `args` are the grid, the block and then the kernel's arguments. `options` can only be `shared_size`, the bytes
        of dynamic shared memory. Raises `LogicError` if `prepare` has not been called.
        """
        self._prepared_call(*args, **options)

    def prepared_async_call(self: Any, /, *args: Any, **options: Any) -> None:
        """Like `prepared_call` with the same `options`, but with a stream as the third of `args`."""
        self._prepared_async_call(*args, **options)


try:
    from jitcache.runtime._fast import Dispatcher as Dispatcher
    from jitcache.runtime._fast import Launcher as _Base
    from jitcache.runtime._fast import bypass_call as bypass_call
except ImportError:
    Dispatcher = _PythonDispatcher  # type: ignore[assignment,misc]
    _Base = _PythonLauncher  # type: ignore[assignment,misc]

    def bypass_call(cls: type, /) -> None:
        """With no extension, there is no quicker way in than `__call__`."""


#: Whether the compiled path was built.
COMPILED = _Base.__name__ != _PythonLauncher.__name__

# Keeps `prepare` from replacing a function's format while another thread installs the plan for the old one.
_installing = threading.RLock()


class Launcher(_Base):
    """Keeps the compiled path's plans and kernel handles up to date. A subclass supplies the Python path.

    The Python path is the methods `_call`, `_prepared_call` and `_prepared_async_call`.
    """

    kernel: Kernel
    #: The id of the context for which the compiled path was last set up: for plain calls, and for prepared calls.
    _installed_for: tuple[int | None, int | None] = (None, None)
    #: The kernel, with the parameter types that `prepare` last gave it. Pickles store it under this name.
    _prepared: Kernel | None = None
    #: The shortcuts for plain and for prepared calls, once the compiled path has been set up for those.
    _shortcut: Shortcut | None = None
    _prepared_shortcut: Shortcut | None = None

    def _install_plan(
        self, loader: ModuleLoader, context: Context, loaded: LoadedKernel, kernel: Kernel, check: bool, prepared: bool
    ) -> None:
        """Set up the compiled path to take later calls, either plain or prepared ones, in `context`."""
        if COMPILED and self._installed_for[prepared] != context.id:
            from jitcache.runtime.launch.bounds import bounds_for
            from jitcache.runtime.launch.compiled_path import enable, plan_for
            from jitcache.runtime.launch.rules import rules_for
            from jitcache.runtime.launch.shortcut import Shortcut

            enable()
            plan = plan_for(kernel.params, kernel.writes, kernel.defaults)
            if plan and kernel.accesses and (bounds := bounds_for(kernel.symbol, kernel.accesses)):
                plan = plan._replace(bounds=bounds[0])  # Python decides any launch in which this finds a witness.
            flags = (loaded.has_clusters, loaded.required_block is not None, loaded.grid_counts_clusters)
            limits = (*flags, loaded.has_variables, loaded.is_host, default_blocks(loaded), loaded.required_cluster)
            copies = loaded.copies.address if loaded.copies else 0
            binding = (context.id, loaded.handle, loaded.device, context.is_primary, *limits, copies, loaded.name)
            with _installing:
                if kernel is not (self._prepared if prepared else self.kernel):  # It changed during this call.
                    return
                self._set_plan(prepared, plan, check)
                self._bind(*binding)
                for_plain, for_prepared = self._installed_for
                self._installed_for = (for_plain, context.id) if prepared else (context.id, for_prepared)
                shortcut = Shortcut(rules_for(kernel.params, kernel.writes)) if plan and not loaded.is_host else None
                setattr(self, "_prepared_shortcut" if prepared else "_shortcut", shortcut)
            if not prepared:
                loader.last_installed[kernel.symbol] = (kernel, plan, binding, shortcut)

    def _add_shape(self, count: int, keywords: tuple[str, ...], sources: Sources) -> None:
        """Have the compiled path take the calls that have `count` positional arguments and these keywords."""
        if COMPILED:
            from jitcache.runtime.launch.compiled_path import add_shape

            add_shape(self.kernel, count, keywords, sources)

    def _reuse_plan(self, loader: ModuleLoader, kernel: Kernel, check: bool) -> None:
        """Reuse the plan of the last `Function` for this kernel, so that even the first call is compiled."""
        if (last := loader.last_installed.get(kernel.symbol)) and last[0] is kernel:
            self._set_plan(False, last[1], check)
            self._bind(*last[2])
            self._shortcut = last[3]

    def _set_prepared(self, kernel: Kernel) -> None:
        """Change the signature of prepared calls, and discard the plan that was made for the old one."""
        with _installing:
            self._prepared, self._prepared_shortcut = kernel, None
            if COMPILED:
                self._set_plan(True, None, True)
                self._installed_for = (self._installed_for[0], None)
