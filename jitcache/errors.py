"""The error tree and the warning categories. Every error survives pickling."""

from __future__ import annotations

import builtins
from collections.abc import Sequence

# `MemoryError` and `RuntimeError` are public too. They are left out so that `import *` does not hide the builtins.
__all__ = [
    "ArgumentError",
    "ArgumentWarning",
    "CacheMissError",
    "CacheWarning",
    "CompileError",
    "CompileTimeoutError",
    "CompilerWarning",
    "Error",
    "HostError",
    "KernelError",
    "LaunchError",
    "LinkError",
    "LogicError",
    "ToolchainError",
    "TuningError",
    "TuningWarning",
    "UnsupportedError",
    "UsageError",
]


class Error(Exception):
    """The base of everything that jitcache raises."""

    #: The driver's `CUresult`, where the driver reported the error.
    code: int | None = None


class CompileError(Error):
    """The compiler refused the source.

    Attributes:
        msg: What failed, and any advice.
        command_line: The compiler's arguments.
        stdout, stderr: What the compiler printed.
        source: The text that was compiled, or None.
        filename: What the diagnostics call that text, or None.
    """

    def __init__(
        self,
        msg: str,
        command_line: Sequence[str] = (),
        stdout: str | None = None,
        stderr: str | None = None,
        source: str | None = None,
        filename: str | None = None,
    ) -> None:
        super().__init__(msg)
        self.msg = msg
        self.command_line = list(command_line)
        self.stdout = stdout or ""
        self.stderr = stderr or ""
        self.source = source
        self.filename = filename

    def __str__(self) -> str:
        parts = (self.msg, self.stderr.strip("\n"), self.stdout.strip("\n"))
        return "\n".join(part for part in parts if part)


class CompileTimeoutError(CompileError, TimeoutError):
    """The build ran past its `timeout=` and was stopped. Its parameters are those of `CompileError`."""


class LinkError(Error):
    """The linker refused its inputs. `msg` says why, and `log` is what the linker printed."""

    def __init__(self, msg: str, log: str = "") -> None:
        super().__init__(msg)
        self.msg = msg
        self.log = log


class TuningError(Error):
    """No config of a tuned kernel works. The message groups the reasons."""


class ToolchainError(Error):
    """A compiler, library or driver is missing, or does not fit the others."""

    #: Whether a build missed on a machine that has no compiler.
    _lacks_compiler = False


class CacheMissError(Error):
    """A build missed while `JITCACHE_REQUIRE_HIT` was on. `msg` is the message, and `reason` says what changed."""

    def __init__(self, msg: str, reason: str = "") -> None:
        super().__init__(msg)
        self.reason = reason


class ArgumentError(Error, TypeError):
    """An argument has the wrong type. For a kernel's argument, nothing was launched."""

    #: Whether a kernel would have gone outside an array.
    _is_overrun = False


class UsageError(Error, ValueError):
    """An argument, a setting or a file has a value that makes no sense."""


class UnsupportedError(Error, NotImplementedError):
    """PyCUDA has this, and jitcache does not."""


class LogicError(Error):
    """The program asked the driver for something invalid."""


class LaunchError(Error):
    """A kernel could not be launched. One that failed while it ran raises the subclass `KernelError`."""


class KernelError(LaunchError):
    """A kernel went wrong while it ran. If `code` is not None it faulted, and the process must restart.

    `msg` is the message. Only debug mode can tell the attributes, and each is None where it is not known.

    Attributes:
        kernel: The kernel's name.
        parameter: The name of the parameter, or of the field, through which it wrote where it must not.
        index: Where it wrote, in elements from the array's first.
    """

    def __init__(
        self, msg: str, kernel: str | None = None, parameter: str | None = None, index: int | None = None
    ) -> None:
        super().__init__(msg)
        self.kernel, self.parameter, self.index = kernel, parameter, index


class MemoryError(Error, builtins.MemoryError):
    """The device is out of memory."""

    def __new__(cls, *args: object) -> MemoryError:
        return Exception.__new__(cls, *args)  # The builtin's refuses this class, and tblib, which Dask uses, calls it.


class RuntimeError(Error, builtins.RuntimeError):
    """The driver failed for a reason outside the program."""


class HostError(Error, builtins.RuntimeError):
    """A host function threw a C++ exception. `msg` is the message.

    Attributes:
        what: The exception's `what()`, or the string that was thrown.
        type: The exception's C++ type.
    """

    def __init__(self, msg: str, what: str = "", type: str = "") -> None:
        super().__init__(msg)
        self.what, self.type = what, type


class CompilerWarning(UserWarning):
    """The compiler warned about the source, now or when the cached binary was made."""


class CacheWarning(UserWarning):
    """A cache could not be used. The build went on without it."""


class TuningWarning(UserWarning):
    """A tuned kernel was launched with a config that was not tuned, or whose results are in doubt."""


class ArgumentWarning(UserWarning):
    """An array failed its check while `JITCACHE_CHECK=warn`. The kernel was launched."""
