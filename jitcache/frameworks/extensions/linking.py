"""Describing an extension's objects, and linking them with torch's libraries."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from pathlib import Path

from jitcache.core import scratch
from jitcache.core.binary import Binary
from jitcache.core.kernel import Kernels, Library
from jitcache.errors import LinkError
from jitcache.frameworks.extensions import stand_ins
from jitcache.frameworks.extensions.extension import TORCH_FOLDER, TORCH_LIBRARIES
from jitcache.toolchain import diagnostics
from jitcache.toolchain.binary import binaries, describe, stubs
from jitcache.toolchain.host import linking
from jitcache.toolchain.host.compile import ObjectOutput
from jitcache.toolchain.host.linking import LibraryBackend, LinkRequest, PreparedLink
from jitcache.toolchain.host.state import host_state
from jitcache.toolchain.host.unit import ObjectUnit

#: The C++ symbols that torch's headers define and that must be one in the process. The user's C++ variables are
#: hidden, since the loader would let an edited extension share its static ones with the earlier one.
_SHARED_SYMBOLS = [
    f"_Z{kind}N{scope}*"
    for kind in ("", "Z", "GVZ", "GV", "TI", "TS")
    for scope in ("3c10", "2at", "5torch", "6caffe2")
]


_OF_TORCH = re.compile(r"_Z[A-Z]*(?:St|3c10|2at|5torch|6caffe2|8pybind11|14jitcache_torch)|.*[^\w]")


def describe_object(unit: ObjectUnit, output: ObjectOutput) -> Binary:
    """Python calls no kernel of an extension, so only its variables and the compiler's messages are read."""
    host, symbols = unit.host, binaries.host_symbols(output.image)
    code = host.passes[0].text.user_code
    state = host_state(symbols, code)
    if re.search(r"\(\((?:constant|managed)\)\)|\(\(device\)\)\)?[^(){};]*[;={]", code):
        state += ("its device variables",)
    printed = "".join(dict.fromkeys(each.result.stderr for each in output.steps.device_outputs))
    printed = printed if host.command.reports_resources else describe.without_report(printed)
    log = diagnostics.with_source_lines(printed + output.result.stderr, host.command.request, host.command.names.source)
    # calls.cpp does not see these change torch's stream, so it could not tell which one the default stream stands for.
    has_generic_guard = bool(re.search(r"\b(?:(?:Optional|Multi)?StreamGuard|exchangeStream)\b", code))
    kernels = Kernels(library=Library(state=state, keeps_default_stream=has_generic_guard))
    return Binary(output.image, "object", host.arch, kernels, {}, log=log, compiler=host.runner.compiler)


class ExtensionLinker(LibraryBackend):
    """Links as torch does: with its libraries and the shared CUDA runtime. Missing symbols are left to the loader.

    `support` builds the objects that only extensions need, given whether this one has TORCH_LIBRARY.
    """

    runtime = "cudart"

    def __init__(self, support: Callable[[bool], list[Binary]], *, is_quick: bool, with_cuda: bool) -> None:
        self._support, self._is_quick, self._with_cuda = support, is_quick, with_cuda
        self.support_files = (*LibraryBackend.support_files, *stand_ins.FOLDER.iterdir(), Path(__file__))

    def support(self, link: LinkRequest) -> list[Binary]:
        has_operators = self._is_quick and any("5torch7Library" in name for name in linking.undefined(link.objects))
        return [*(super().support(link) if self._with_cuda else ()), *self._support(has_operators)]

    def boundary(self, prepared: PreparedLink) -> tuple[list[str], list[str]]:
        folder = prepared.command.context.folder
        # Another extension may be linked with this one's functions.
        symbols = (each for one in prepared.link.objects for each in binaries.host_symbols(one.image))
        own = (each.name for each in symbols if each.is_global and each.section.startswith(".text"))
        shared = [name for name in own if not _OF_TORCH.match(name)] + ([] if self._is_quick else _SHARED_SYMBOLS)
        script = f"{{ global: {'; '.join(['jitcache_*', *shared])}; local: _Z*; }};\n"
        script = scratch.write(f"{folder}/exports.map", script.encode())
        words = [
            f"--version-script={script}",
            "--no-as-needed",
            *_stubs(folder, prepared.link.objects[0].image),
            "--as-needed",
        ]
        if self._with_cuda:
            if not prepared.runtime:
                raise LinkError("the toolkit has no libcudart.so, with which torch's extensions are linked")
            words.append(prepared.runtime)
            if not any(_asks_for_errors(each.image) for each in prepared.link.objects):
                words.append("--defsym=jitcache_ignores_errors=jitcache_has_state")
        return ["--cudart=none"], words

    def is_harmless(self, library: str) -> bool:
        """torch's own work is on its current stream."""
        return library.removeprefix("lib").removesuffix(".so") in TORCH_LIBRARIES or super().is_harmless(library)


def _asks_for_errors(image: bytes) -> bool:
    """Whether an object's code looks at CUDA's last error. The functions of torch's headers do not count."""
    symbols = binaries.host_symbols(image)
    asking = {at for at, each in enumerate(symbols) if each.name in ("cudaGetLastError", "cudaPeekAtLastError")}
    sections = {section for section, at in (binaries.host_references(image) if asking else ()) if at in asking}
    return any(each.home in sections and each.name and not _OF_TORCH.match(each.name) for each in symbols)


def _stubs(folder: str, like: bytes) -> list[str]:
    """Empty libraries with the names of torch's. The real ones would take the linker longer than all else."""
    names = [f"lib{name}.so" for name in TORCH_LIBRARIES if os.path.isfile(f"{TORCH_FOLDER}/lib/lib{name}.so")]
    return [scratch.write(f"{folder}/{name}", stubs.empty_library(name, like)) for name in names]
