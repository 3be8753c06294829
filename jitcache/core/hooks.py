"""Points at which a layer above can take part in the work of a layer below, which must not import it.

Each function here is a default. The module named in its docstring replaces it by assigning to the name.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable

#: A context manager that shows progress while it is open, and gives a function that takes the number of items done.
ProgressBar = contextlib.AbstractContextManager[Callable[[int], None]]


def default_options() -> list[str] | None:
    """The flags that the program has put in place of the default ones, or None. Set by `jitcache.compiler`."""
    return None


def while_compiling(name: str) -> contextlib.AbstractContextManager[object]:
    """A context manager that is open while the source called `name` is compiled. Set by `jitcache.notebook`."""
    return contextlib.nullcontext()


def progress_bar(total: int, what: str) -> ProgressBar | None:
    """A progress bar for `total` items, labelled `what`, or None to use the terminal's. Set by `jitcache.notebook`."""
    return None


def module_created() -> None:
    """Called whenever a module is made, since its kernels may print. Set by `jitcache.notebook`."""
