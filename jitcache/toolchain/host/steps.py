"""Running the steps that `nvcc --dryrun` lists for an object.

nvcc cannot be given one preprocessed text for the host and another for the device, so its tools are run as it would
run them. The passes run side by side.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence
from functools import partial

from jitcache.core import log, scratch
from jitcache.core.threads import side_by_side
from jitcache.errors import ToolchainError
from jitcache.toolchain import arch, process
from jitcache.toolchain.nvcc import trimmed
from jitcache.toolchain.nvcc.compile import PassOutput, assembler_flags, naming_flags
from jitcache.toolchain.nvcc.unit import Pass, Unit
from jitcache.toolchain.process import ProcessResult

Step = list[str]
#: The variables that nvcc sets for its tools.
_VARIABLES = ("PATH", "LD_LIBRARY_PATH", "CICC_PATH", "NVVMIR_LIBRARY_DIR")


def _value_of(step: Step, flag: str) -> str:
    return step[step.index(flag) + 1]


def _input_of(step: Step) -> str:
    return next(word for word in step if word.endswith(".ii"))


def _read_if_written(path: str) -> bytes:
    return scratch.read(path) if os.path.exists(path) else b""


class Steps:
    """The steps for the `host` pass and the passes of the `device`, which plain C++ does not have."""

    def __init__(self, host: Unit, device: Unit | None, seed: int) -> None:
        self._host, self._device, self._seed = host, device, seed
        self._folder, variables = host.command.context.folder, host.dry_run.variables
        self._environ = {**host.command.environ, **{name: variables[name] for name in _VARIABLES if name in variables}}
        *self._steps, self._last = host.dry_run.steps_in(self._folder)
        if missing := [step[0] for step in (*self._steps, self._last) if not os.path.isfile(step[0])]:
            raise ToolchainError(
                f"host code needs nvcc's own tools, and {missing[0]} is not on this machine. "
                "Name the toolkit's nvcc with JITCACHE_NVCC, and not a script that runs it elsewhere."
            )
        if device and sorted(host.dry_run.virtual_archs) != sorted(device.dry_run.virtual_archs):
            raise ToolchainError("nvcc would add an arch to host code. Name the archs with arch=, and not with flags.")
        #: The file that the host compiler compiles.
        self.host_file = os.path.join(self._folder, "kernel.ii")
        if device:
            self.host_file = _value_of(self._named("cudafe++")[0], "--gen_c_file_name")
        self.output_file = _value_of(self._last, "-o")
        self.device_outputs: list[PassOutput] = []

    def _named(self, tool: str) -> list[Step]:
        return [step for step in self._steps if os.path.basename(step[0]) == tool]

    def _run(self, *steps: Step) -> ProcessResult:
        """Run some steps, up to the first that fails. The result has what all of them printed."""
        printed, result = "", ProcessResult([], 0, "", "")
        for step in steps:
            if not result.status:
                result = process.run(step, self._environ, self._folder, self._host.command.context.deadline)
                printed += result.stderr + result.stdout
        return result._replace(stdout="", stderr=printed)

    def compile(self, host_text: bytes, device_text: Callable[[Pass], bytes]) -> ProcessResult:
        """Make the object of these texts. The result is the first step that failed, or has the host's messages."""
        host, device = self._host, self._device
        if device is None:
            scratch.write(self.host_file, host_text)
            step = self.host_compiler(self.host_file, "-o", self.output_file, language="c++-cpp-output")
            return trimmed.while_preparing(host, host.passes[0], partial(self._run, step))
        # The first front end would write this for the others, which name internal symbols after it.
        (front_end,) = self._named("cudafe++")
        scratch.write(
            _value_of(front_end, "--module_id_file_name"), b"_%08x_9_kernel_cu_%08x" % (self._seed, self._seed)
        )
        scratch.write(_input_of(front_end), host_text)
        ordered = sorted(self._named("cicc"), key=lambda step: arch.number(_value_of(step, "-arch")))
        passes = [
            partial(self._compile_for_device, device, each, step, device_text)
            for each, step in zip(device.passes, ordered, strict=True)
        ]
        on_host = partial(trimmed.while_preparing, host, host.passes[0], partial(self._run, self._own(front_end)))
        *on_device, translated = results = side_by_side(*passes, on_host)
        if failed := next((result for result in results if result.status), None):
            return failed
        self.device_outputs = [
            PassOutput(
                result,
                ptx=_read_if_written(step[-1]) if step[-1].endswith(".ptx") else b"",
                lowered_device_code=_read_if_written(_value_of(step, "--gen_device_file_name")),
                lowered_stubs=_read_if_written(_value_of(step, "--stub_file_name")),
            )
            for result, step in zip(on_device, ordered, strict=True)
        ]
        result = self._run(*self._named("fatbinary"), self._last)
        return result._replace(stderr=translated.stderr + result.stderr)

    def _own(self, front_end: Step) -> Step:
        """A front end's step, with names that depend on the code alone."""
        program, *arguments = (word for word in front_end if word != "--gen_module_id_file")
        flags = naming_flags(self._seed, self._host.runner.compiler)
        at = arguments.index(flags[0])
        return [program, *arguments[:at], *flags, *arguments[at + 2 :]]

    def _compile_for_device(self, unit: Unit, each: Pass, step: Step, text: Callable[[Pass], bytes]) -> ProcessResult:
        scratch.write(_input_of(step), text(each))
        flags = assembler_flags(unit)
        assemblers = [[other[0], *flags, *other[1:]] for other in self._named("ptxas") if step[-1] in other]
        return trimmed.while_preparing(unit, each, partial(self._run, self._own(step), *assemblers))

    def host_compiler(self, *arguments: str, language: str = "c++") -> Step:
        """The host compiler's step, with these arguments in place of its files."""
        flags = self._last[: self._last.index("-o") - 1]
        flags[flags.index("-x") + 1] = language
        return [*flags, *arguments]

    def symbols_of(self, code: str, expressions: Sequence[str]) -> dict[str, str] | None:
        """The symbol at each of these addresses, after the host's text and some `code`. None if that fails."""
        addresses = ", ".join(f"(const void*){expression}" for expression in expressions)
        text = f'#include "{self.host_file}"\n{code}\nconst void* jitcache_answers[] = {{{addresses}}};\n'
        path = scratch.write(os.path.join(self._folder, "probes.cpp"), text.encode())
        result = self._run(self.host_compiler("-S", "-O0", "-g0", "-w", "-fno-lto", path, "-o", path + ".s"))
        if result.status:
            log.info("some layouts of %s are not known: %s", self._host.command.request.filename, result.stderr)
            return None
        table = scratch.read(path + ".s").decode("latin-1").partition("\njitcache_answers:")[2]
        symbols = re.findall(r"\.(?:quad|xword)\s+(\S+)", table)[: len(expressions)]
        return dict(zip(expressions, symbols, strict=True)) if len(symbols) == len(expressions) else None
