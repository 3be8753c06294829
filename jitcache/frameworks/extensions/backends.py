"""The backends that compile an extension's sources, with torch's headers or with their stand-ins."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from jitcache.core import scratch
from jitcache.core.binary import Binary
from jitcache.core.dependencies import Dependencies
from jitcache.core.request import Request
from jitcache.errors import CompileError, CompileTimeoutError
from jitcache.frameworks.extensions import choosing, installation, stand_ins
from jitcache.frameworks.extensions.extension import NeedsRealHeaders
from jitcache.frameworks.extensions.real_names import RealNames, real_names
from jitcache.frameworks.extensions.stand_ins import Usage
from jitcache.toolchain import options
from jitcache.toolchain.backend import BuildContext
from jitcache.toolchain.cxx import lexer
from jitcache.toolchain.cxx.lexer import Source
from jitcache.toolchain.cxx.text import clean
from jitcache.toolchain.host.objects import ObjectBackend
from jitcache.toolchain.nvcc.command import make_command
from jitcache.toolchain.nvcc.line_markers import TEMPORARY, Enter

if TYPE_CHECKING:
    from jitcache.toolchain.host.compile import ObjectOutput
    from jitcache.toolchain.host.unit import ObjectUnit


class RealBackend(ObjectBackend):
    """Compiles a source with torch's real headers."""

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

    def dependencies(self, unit: ObjectUnit) -> Dependencies | None:
        """This runs while the compiler does, which is the time to import the later stages."""
        from jitcache.frameworks.extensions import linking  # noqa: F401

        return super().dependencies(unit)

    def read_signatures(self, unit: ObjectUnit, output: ObjectOutput) -> Binary:
        from jitcache.frameworks.extensions.linking import describe_object

        return describe_object(unit, output)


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
        unit.generators += installation.schema_files()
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
    return context._replace(system_folders=installation.SYSTEM_FOLDERS, is_for_library=True, reads_signatures=False)


def _real_names(request: Request, context: BuildContext, used: Usage) -> RealNames | None:
    os.mkdir(folder := os.path.join(context.folder, "names"))
    return real_names(make_command(request, _with_folders(context)._replace(folder=folder)), used.has_cuda_headers)


def _users_headers(unit: ObjectUnit, request: Request) -> list[str]:
    events = (event for each in unit.units for one in each.passes for event in one.text.events)
    paths = dict.fromkeys(event.path for event in events if isinstance(event, Enter) and not event.system)
    return [path for path in paths if path != request.path and not path.startswith(TEMPORARY) and os.path.isfile(path)]
