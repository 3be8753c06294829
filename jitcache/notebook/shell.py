"""Finding the shell that runs this program, without importing IPython."""

from __future__ import annotations

import sys
from typing import Any


def running_shell() -> Any:
    """Return the IPython shell that runs this program, or None."""
    find = getattr(sys.modules.get("IPython"), "get_ipython", None)
    return find() if find else None


def kernel_shell() -> Any:
    """Return the shell of the Jupyter kernel that this process is, or None. A kernel's workers are not kernels."""
    shell, multiprocessing = running_shell(), sys.modules.get("multiprocessing")
    if getattr(shell, "kernel", None) is None or (multiprocessing and multiprocessing.parent_process()):
        return None
    return shell
