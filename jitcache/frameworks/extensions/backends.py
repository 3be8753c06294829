"""The backends that compile an extension's sources and link them. They add torch's headers and libraries."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from jitcache.core import scratch
from jitcache.core.binary import Binary
from jitcache.core.kernel import Kernels, Library
from jitcache.core.request import Request
from jitcache.errors import CompileError, CompileTimeoutError, LinkError
from jitcache.frameworks.extensions import choosing, installation, stand_ins
from jitcache.frameworks.extensions.extension import TORCH_FOLDER, TORCH_LIBRARIES, NeedsRealHeaders
from jitcache.frameworks.extensions.real_names import RealNames, real_names
from jitcache.frameworks.extensions.stand_ins import Usage
from jitcache.toolchain import diagnostics, options
from jitcache.toolchain.backend import BuildContext
from jitcache.toolchain.binary import binaries, describe, stubs
from jitcache.toolchain.cxx import lexer
from jitcache.toolchain.cxx.lexer import Source
from jitcache.toolchain.cxx.text import clean
from jitcache.toolchain.host import linking
from jitcache.toolchain.host.compile import ObjectOutput
from jitcache.toolchain.host.linking import LibraryBackend, LinkRequest, PreparedLink
from jitcache.toolchain.host.objects import ObjectBackend
from jitcache.toolchain.host.state import host_state
from jitcache.toolchain.host.unit import ObjectUnit
from jitcache.toolchain.nvcc.command import make_command
from jitcache.toolchain.nvcc.line_markers import TEMPORARY, Enter

#: The C++ symbols that torch's headers define and that must be one in the process. The user's C++ variables are
#: hidden, since the loader would let an edited extension share its static ones with the earlier one.
_SHARED_SYMBOLS = [
    f"_Z{kind}N{scope}*"
    for kind in ("", "Z", "GVZ", "GV", "TI", "TS")
    for scope in ("3c10", "2at", "5torch", "6caffe2")
]


_OF_TORCH = re.compile(r"_Z[A-Z]*(?:St|3c10|2at|5torch|6caffe2|8pybind11|14jitcache_torch)|.*[^\w]")


class RealBackend(ObjectBackend):
    """Compiles a source with torch's real headers."""

    has_entries = False

    def preprocess(self, request: Request, context: BuildContext) -> ObjectUnit:
        # Too little of these headers can be trimmed to pay for looking.
        return self._preprocess(request, context._replace(header_store=None))

    def _preprocess(self, request: Request, context: BuildContext) -> ObjectUnit:
        has_standard = any(option.flag == "-std" for option in options.parse(request.options))
        added = [] if has_standard else [installation.standard()]
        if request.is_plain_cxx:
            added += ("-Xcompiler", "-U__NVCC__")  # torch compiles C++ without nvcc.
        request = request._replace(options=(*added, *request.options))
        return super().preprocess(request, _with_folders(context))

    def read_signatures(self, unit: ObjectUnit, output: ObjectOutput) -> Binary:
        """Python calls no kernel of an extension, so only its variables and the compiler's messages are read."""
        host, symbols = unit.host, binaries.host_symbols(output.image)
        code = host.passes[0].text.user_code
        state = host_state(symbols, code)
        if re.search(r"\(\((?:constant|managed)\)\)|\(\(device\)\)\)?[^(){};]*[;={]", code):
            state += ("its device variables",)
        printed = "".join(dict.fromkeys(each.result.stderr for each in output.steps.device_outputs))
        printed = printed if host.command.reports_resources else describe.without_report(printed)
        log = diagnostics.with_source_lines(
            printed + output.result.stderr, host.command.request, host.command.names.source
        )
        kernels = Kernels(library=Library(state=state))
        return Binary(output.image, "object", host.arch, kernels, {}, log=log, compiler=host.runner.compiler)


class QuickBackend(RealBackend):
    """Compiles one source with the stand-in headers. Raises `NeedsRealHeaders` where those will not do."""

    def preprocess(self, request: Request, context: BuildContext) -> ObjectUnit:
        if name := installation.unknown_layout():
            raise NeedsRealHeaders(f"a torch whose {name} is new to jitcache")
        self._names = functools.cache(lambda: _real_names(request, context, self._used))
        self._is_ours = os.path.dirname(request.path or "") == str(stand_ins.FOLDER)
        sources = [Source(request.source)]
        if self._is_ours:  # It is compiled once, so its headers are not worth preparing.
            context = context._replace(header_store=None)
            parts = re.findall(r'#include "(.*)"', request.source)
            sources += (Source((stand_ins.FOLDER / name).read_text("utf-8")) for name in parts)
        unit = self._preprocess_with(sources, False, request, context, "first")
        # Only now is it known which of the user's headers the source includes.
        if paths := [] if self._is_ours else _users_headers(unit, request):
            sources += (Source(clean(scratch.read(path), path)) for path in paths)
            unit = self._preprocess_with(sources, True, request, context, "second")
        unit.generators += map(str, (*Path(__file__).parent.glob("*.py"), *stand_ins.FOLDER.glob("*.hpp")))
        return unit

    def _preprocess_with(
        self, sources: Sequence[Source], has_headers: bool, request: Request, context: BuildContext, folder: str
    ) -> ObjectUnit:
        self._used = used = stand_ins.usage(sources)
        if self._is_ours:  # It includes what else it needs.
            used = used._replace(standard={"vector", "string"}, members=used.members | {"__dispatch_contiguous"})
        self._header = stand_ins.main_header(used, has_other_headers=has_headers)
        if not self._is_ours and (reason := choosing.reason_before(used, self._header, self._names)):
            raise NeedsRealHeaders(reason)
        os.mkdir(folder := os.path.join(context.folder, folder))
        try:
            return self._preprocess(
                request._replace(headers=stand_ins.headers(self._header)), context._replace(folder=folder)
            )
        except CompileError as error:
            raise self._judged(error, set()) from None

    def compile(self, unit: ObjectUnit) -> ObjectOutput:
        try:
            return super().compile(unit)
        except CompileError as error:
            code = " ".join(one.text.user_code for each in unit.units for one in each.passes)
            raise self._judged(error, lexer.identifiers(code) & self._used.words) from None

    def _judged(self, error: CompileError, unexpanded: set[str]) -> Exception:
        """The error itself if the real headers would give it too."""
        if isinstance(error, CompileTimeoutError):
            return error
        if self._is_ours:
            return NeedsRealHeaders(f"a torch or a compiler for which the stand-ins do not compile: {error}")
        reason = choosing.reason_after(
            error.stderr + error.stdout, self._used, unexpanded, stand_ins.known_words(self._header), self._names
        )
        return NeedsRealHeaders(reason) if reason else error


def _with_folders(context: BuildContext) -> BuildContext:
    """With torch's folders, and those that its variables add."""
    environ = context.environ
    cudnn = environ.get("CUDNN_HOME") or environ.get("CUDNN_PATH")
    added = (environ.get("CUDA_INC_PATH"), cudnn and os.path.join(cudnn, "include"))
    folders = (*installation.SYSTEM_FOLDERS, *(each for each in added if each and each != "/usr/include"))
    return context._replace(system_folders=folders, is_for_library=True)


def _real_names(request: Request, context: BuildContext, used: Usage) -> RealNames | None:
    os.mkdir(folder := os.path.join(context.folder, "names"))
    return real_names(make_command(request, _with_folders(context)._replace(folder=folder)), used.has_cuda_headers)


def _users_headers(unit: ObjectUnit, request: Request) -> list[str]:
    events = (event for each in unit.units for one in each.passes for event in one.text.events)
    paths = dict.fromkeys(event.path for event in events if isinstance(event, Enter) and not event.system)
    return [path for path in paths if path != request.path and not path.startswith(TEMPORARY) and os.path.isfile(path)]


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
