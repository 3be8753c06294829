"""Running nvcc, and turning its failures into errors that show nothing of the build's temporary files."""

from __future__ import annotations

import contextlib
import glob
import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from jitcache.core import scratch
from jitcache.errors import CompileError
from jitcache.toolchain import diagnostics, process
from jitcache.toolchain.nvcc import host_compiler, installation
from jitcache.toolchain.nvcc.command import STOP_FLAG, Command
from jitcache.toolchain.process import ProcessResult

#: What `nvcc -v` prints of its own steps.
_COMMAND_LINES = re.compile(r"(?m)^#\$ .*\n?|^# --error.*\n?")


def preprocessing_result(command: Command, result: ProcessResult, index: int) -> ProcessResult:
    """The preprocessor's own result in a run with `preprocessor_arguments`. Its output goes to the `.ii` file."""
    printed = result.stderr + result.stdout
    stop = re.search(rf"(?m)^#\$ .*{STOP_FLAG}", printed)
    if stop is None or result.status < 0:
        return result
    for path in glob.glob(glob.escape(command.pass_file(index, "")) + "*cpp[14].ii"):
        os.replace(path, command.pass_file(index, "ii"))
    return result._replace(status=0, stdout="", stderr=_COMMAND_LINES.sub("", printed[: stop.start()]))


class Runner(NamedTuple):
    """Runs the tools of one build."""

    command: Command
    #: nvcc's name and version, as in `nvcc 13.0.88`.
    compiler: str

    def started(self, arguments: Sequence[str]) -> contextlib.AbstractContextManager[process.Child]:
        """Start nvcc. It is stopped on leaving."""
        command = self.command
        return process.started([command.nvcc, *arguments], command.environ, command.context.folder)

    def run(self, arguments: Sequence[str], program: str | None = None) -> ProcessResult:
        """Run nvcc, or another `program` in the same environment."""
        command, context = self.command, self.command.context
        return process.run([program or command.nvcc, *arguments], command.environ, context.folder, context.deadline)

    def preprocess(self, arguments: Sequence[str], index: int = 0) -> ProcessResult:
        """Run nvcc with the `preprocessor_arguments` of a pass."""
        return preprocessing_result(self.command, self.run(arguments), index)

    def check_installation(self, result: ProcessResult) -> None:
        """Raise a `ToolchainError` if the run failed through a fault of the installation."""
        output, command = result.stderr + result.stdout, self.command
        if result.status and (error := installation.diagnose(output, command.nvcc, self.compiler, command.environ)):
            raise error

    def check(self, result: ProcessResult, failure: str) -> ProcessResult:
        """Return `result` if the run succeeded, and otherwise raise an error that starts with `failure`."""
        self.check_installation(result)
        if result.status:
            killed = f": it was killed by signal {-result.status}" if result.status < 0 else ""
            raise self.error(failure + killed, result)
        return result

    def read_output(self, path: str, result: ProcessResult) -> bytes:
        """The content of the file that a successful run should have written."""
        with contextlib.suppress(FileNotFoundError):
            if data := scratch.read(path):
                return data
        raise self.error("nvcc reported success but wrote nothing. Is the temporary folder full?", result)

    def messages(self, result: ProcessResult) -> str:
        """A run's diagnostics, without the output of our own `-v` and without mention of the main file."""
        command = self.command
        ours = f"(?:{re.escape(command.main_file)}|defines)"
        text = _COMMAND_LINES.sub("", host_compiler.without_verbose_output(result.stderr))
        if not text:  # The patterns below hold the build's folder, so each build would have to compile them.
            return ""
        text = re.sub(rf"(?m)^In file included from {ours}:\d+:\n|,\n +from {ours}:\d+(?=:)", "", text)
        return re.sub(rf'"{re.escape(command.context.folder)}[^"]*"', lambda _: f'"{command.names.source}"', text)

    def error(self, message: str, result: ProcessResult) -> CompileError:
        """The error that shows `message` and a run's diagnostics."""
        from jitcache.toolchain.binary import describe

        request, name = self.command.request, self.command.names.source
        stderr = describe.without_report(self.messages(result))
        return diagnostics.compile_error(message, request, result.command, result.stdout, stderr, name)
