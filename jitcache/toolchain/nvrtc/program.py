"""Assembling the text, the headers and the flags that NVRTC gets. One build may call NVRTC several times."""

from __future__ import annotations

import os
import re
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from jitcache.core import log, scratch
from jitcache.core.request import SOURCE_NAME
from jitcache.errors import UsageError
from jitcache.toolchain import arch, defines, diagnostics, options
from jitcache.toolchain.cxx.instances import Expansion
from jitcache.toolchain.cxx.lexer import Source
from jitcache.toolchain.cxx.linkage import CLOSE, Linkage, opening
from jitcache.toolchain.cxx.text import encode, line_directive
from jitcache.toolchain.nvrtc.flags import unsupported_option
from jitcache.toolchain.nvrtc.headers import DECLARATIONS, Edits, InMemoryHeaders
from jitcache.toolchain.nvrtc.library import Call, CallResult
from jitcache.toolchain.nvrtc.preprocess import Unit
from jitcache.toolchain.signatures import probe

#: NVRTC looks for quoted includes beside the program's name. A source that came as text has no folder, as with nvcc.
_NO_FILE = "/nonexistent/jitcache/" + SOURCE_NAME
_TARGET_FLAGS = {"cubin": ["-Xptxas=-v"], "ltoir": ["-dlto"], "optixir": ["--optix-ir"]}


def leading_includes(unit: Unit, text: str) -> str:
    """The start of `text`, which is the source or an edited form of it, up to its last leading toolkit header."""
    main = unit.scan.sources[0]
    source = main if text == main.text else Source(text)
    return defines.leading_includes(source, unit.scan.is_toolkit_header, unit.source_defines).text


class Program(NamedTuple):
    """What all of a build's calls of NVRTC share."""

    unit: Unit
    headers: InMemoryHeaders
    #: The folder of the request's in-memory headers if it has any, and then all other include folders.
    folders: Sequence[str]
    #: The folder of the precompiled header, if one is used.
    pch_folder: str | None
    #: The C++ of each of the request's name expressions.
    instances: Sequence[Expansion] = ()
    #: The names that are probed without taking their address, which would keep an unused variable in the binary.
    variables: Container[str] = ()

    @property
    def expressions(self) -> list[str]:
        return [each.expression for each in self.instances]

    def compile(self, linkage: Linkage, probed: Sequence[str], target: str, edits: Edits | None = None) -> CallResult:
        """Call NVRTC once, with a signature probe for each kernel in `probed`."""
        unit, request = self.unit, self.unit.request
        source, headers = self.headers.texts(linkage, edits)
        text = self._text(source, linkage) + "".join(f"{each.code}\n" for each in self.instances if each.code)
        text += probe.SUPPORT_CODE if probed else ""
        addressed = [*self.expressions, *(name for name in probed if name not in self.variables)]
        expressions = [*map(probe.address_of, addressed), *map(probe.signature_of, probed)]
        name = request.path or _NO_FILE
        call = Call(text, name, headers, self.flags(target), list(dict.fromkeys(expressions)), target)
        result = call.run(unit.context.deadline)
        if unit.context.keep:
            for extension, data in {"cu": encode(text), "ptx": result.ptx, target: result.image}.items():
                scratch.write(os.path.join(unit.context.folder, f"kernel.{extension}"), data)
        if result.bad_option:
            if unknown := re.search(r"unrecognized option (\S+) found", result.log):
                raise unsupported_option(unknown[1])
            raise UsageError(f"NVRTC refused the options: {result.log.strip()}")
        return result._replace(log=self._without_noise(result.log))

    def ask(
        self, linkage: Linkage, target: str, code: str, expressions: Sequence[str], edits: Edits | None = None
    ) -> Mapping[str, str] | None:
        """The symbols of name expressions about the source with `code` after it, or None if that does not compile."""
        source, headers = self.headers.texts(linkage, edits)
        text = self._text(source, linkage) + probe.SUPPORT_CODE + code
        # With another flag, NVRTC would make its precompiled header again, which takes longer than generating code.
        flags = self.flags(target)
        if self.unit.nvrtc.version >= (12, 4) and not self.pch_folder:
            flags.append("--fdevice-syntax-only")
        call = Call(text, self.unit.request.path or _NO_FILE, headers, flags, expressions, "")
        result = call.run(self.unit.context.deadline)
        if not result.succeeded:
            log.debug("a probe failed: %s", result.log)
        return result.symbols if result.succeeded else None

    def optimised_ptx(self, linkage: Linkage, code: str, edits: Edits) -> CallResult:
        """Compile the edited source with `code` after it to PTX, without the flags that turn the optimiser off."""
        source, headers = self.headers.texts(linkage, edits)
        plain = self._replace(pch_folder=None)
        flags = options.without_traits(plain.flags("ptx"), options.LTO | options.DEBUG)
        text = plain._text(source, linkage) + code
        return Call(text, self.unit.request.path or _NO_FILE, headers, flags, [], "ptx").run(self.unit.context.deadline)

    def flags(self, target: str) -> list[str]:
        """All of NVRTC's options for one call. `target` need not be the build's own."""
        unit, forced = self.unit, self.unit.options.forced
        is_lto = unit.target == "ltoir"
        flags = [f"-arch={arch.virtual(unit.arch) if target in ('ptx', 'optixir') else unit.arch}"]
        flags += ["-default-device", "-device-int128", *_TARGET_FLAGS.get(target, [])]
        if is_lto and not unit.options.has(options.RELOCATABLE):
            flags.append("-rdc=true")
        if unit.nvrtc.version >= (12, 9):
            flags.append("--no-cache")  # NVRTC's own cache would initialise CUDA.
        if forced:
            flags += [f"--pre-include={name}" for name in (DECLARATIONS, *forced)]
        flags += [flag for flag in unit.flags if flag not in flags and not (is_lto and flag == "-dlto")]
        flags += [f"-I{folder}" for folder in self.folders]
        if self.pch_folder:
            flags += ["-pch", f"--pch-dir={self.pch_folder}", "--diag-suppress=20283"]
        return flags

    def _text(self, source: str, linkage: Linkage) -> str:
        """The source with `DECLARATIONS` after its leading toolkit includes, and the linkage block around the rest."""
        name, start = self.unit.names.source, leading_includes(self.unit, source)
        # A `#line` before the header stop would keep NVRTC from precompiling anything.
        text = start + "#pragma nv_hdrstop\n" if self.pch_folder else line_directive(name) + start
        if not self.unit.options.forced:  # Otherwise a flag includes it, before the headers of `-include`.
            text += f"#include <{DECLARATIONS}>\n"
        rest = line_directive(name, start.count("\n") + 1) + source[len(start) :] + "\n\n"
        return text + (rest if linkage == "bare" else f"{opening(linkage)}\n{rest}{CLOSE}\n")

    def _without_noise(self, log: str) -> str:
        """The log without the warnings and remarks that the user can do nothing about."""
        unit = self.unit
        toolkit = tuple(folder + "/" for folder in unit.toolkit_folders)
        our_headers = tuple(f" of {name})" for name in (DECLARATIONS, *unit.scan.shims))

        def is_unwanted(item: diagnostics.Diagnostic) -> bool:
            # libcu++ redefines some macros of the shims.
            redefines_ours = "redefinition" in item.message and item.message.endswith(our_headers)
            is_about_pch = "precompiled header" in item.message or "PCH" in item.message
            return item.file.startswith(toolkit) or redefines_ours or is_about_pch

        log = re.sub(r'(?m)^".*": (?:creating|using) precompiled header file.*\n*', "", log)
        return diagnostics.without_warnings(log, is_unwanted).replace(_NO_FILE, unit.names.source)
