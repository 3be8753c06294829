"""The base of `Function`, which sends each call to the compiled path if it is built, and otherwise to Python."""

from __future__ import annotations

import threading
from typing import Any

from jitcache.core.signature import Kernel
from jitcache.runtime.cuda.device import Context
from jitcache.runtime.cuda.kernel import LoadedKernel


class _PythonLauncher:
    """Replaces `_fast.Launcher` where the extension is not built. It sends every call to the Python path."""

    def __call__(self: Any, /, *args: Any, **options: Any) -> Any:
        return self._call(*args, **options)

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
    from jitcache.runtime._fast import Launcher as _Base
except ImportError:
    _Base = _PythonLauncher  # type: ignore[assignment,misc]

#: Whether the compiled path was built.
COMPILED = _Base.__name__ != _PythonLauncher.__name__

# Keeps `prepare` from replacing a function's format while another thread installs the plan for the old one.
_installing = threading.RLock()


class Launcher(_Base):
    """Keeps the compiled path's plans and kernel handles up to date. A subclass supplies the Python path.

    The Python path is the methods `_call`, `_prepared_call` and `_prepared_async_call`.
    """

    #: The id of the context for which the compiled path was last set up: for plain calls, and for prepared calls.
    _installed_for: tuple[int | None, int | None] = (None, None)
    #: The kernel, with the parameter types that `prepare` last gave it. Pickles store it under this name.
    _prepared: Kernel | None = None

    def _install_plan(
        self, context: Context, loaded: LoadedKernel, kernel: Kernel, check: bool, *, prepared: bool
    ) -> None:
        """Set up the compiled path to take later calls, either plain or prepared ones, in `context`."""
        if COMPILED and self._installed_for[prepared] != context.id:
            from jitcache.runtime.launch.compiled_path import plan_for

            plan = plan_for(kernel.params, check)
            with _installing:
                if prepared and kernel is not self._prepared:  # prepare() was called while this call was under way.
                    return
                self._set_plan(prepared, plan)
                self._bind(context.id, loaded.handle, loaded.device, context.is_primary)
                for_plain, for_prepared = self._installed_for
                self._installed_for = (for_plain, context.id) if prepared else (context.id, for_prepared)

    def _set_prepared(self, kernel: Kernel) -> None:
        """Change the signature of prepared calls, and discard the plan that was made for the old one."""
        with _installing:
            self._prepared = kernel
            if COMPILED:
                self._set_plan(True, None)
                self._installed_for = (self._installed_for[0], None)
