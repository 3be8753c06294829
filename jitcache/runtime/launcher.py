"""The base of `Function`: it sends each call to the compiled path where there is one, and else to Python."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING, Any

from jitcache.core.signature import Kernel

if TYPE_CHECKING:
    from jitcache.runtime.launch.launch import Launch

__all__ = ["COMPILED", "Launcher"]


class _Plain:
    """What `_fast.Launcher` does with a call that it cannot take."""

    def __call__(self: Any, /, *args: Any, **options: Any) -> Any:
        return self._call(*args, **options)

    def prepared_call(self: Any, /, *args: Any, **options: Any) -> None:
        self._prepared_call(*args, **options)

    def prepared_async_call(self: Any, /, *args: Any, **options: Any) -> None:
        self._prepared_async_call(*args, **options)


try:
    from jitcache.runtime._fast import Launcher as _Base
except ImportError:
    _Base = _Plain  # type: ignore[assignment,misc]

#: Whether the compiled path was built.
COMPILED = _Base.__name__ != _Plain.__name__

_installing = threading.RLock()


class Launcher(_Base):
    #: For plain calls and for prepared ones, the context for which the compiled path was last set up.
    _ready: tuple[int | None, int | None] = (None, None)
    #: The kernel as `prepare` last described it.
    _prepared: Kernel | None = None

    def _remember(self, launch: Launch, kernel: Kernel, check: bool, *, prepared: bool) -> None:
        """Let the compiled path take later calls in this launch's context."""
        context = launch.context.id
        if COMPILED and self._ready[prepared] != context:
            from jitcache.runtime.launch.fastpath import plan

            slots = plan(kernel.params, check)
            with _installing:
                if prepared and kernel is not self._prepared:  # prepare() was called while this call was under way.
                    return
                self._plan(prepared, slots)
                self._bind(context, launch.entry.handle, launch.entry.device, launch.context.is_primary)
                self._ready = (self._ready[0], context) if prepared else (context, self._ready[1])

    def _set_prepared(self, kernel: Kernel) -> None:
        with _installing:
            self._prepared = kernel
            if COMPILED:
                self._plan(True, None)
                self._ready = (self._ready[0], None)
