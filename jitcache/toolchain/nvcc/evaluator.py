"""The further runs of nvcc's front end that answer questions about a source: layouts, and default arguments."""

from __future__ import annotations

import os
import re
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jitcache.core import log, scratch
from jitcache.core.kernel import Kernel
from jitcache.toolchain import options
from jitcache.toolchain.cxx.declarations import Declaration
from jitcache.toolchain.cxx.linkage import Linkage
from jitcache.toolchain.cxx.text import encode
from jitcache.toolchain.nvcc import trimmed
from jitcache.toolchain.nvcc.command import stop_word
from jitcache.toolchain.nvcc.unit import Pass, Unit

_ANSWERS = re.compile(rb"jitcache_answersE\[\d+\]\s*=\s*\{([\d\s,]*)\}")


class Evaluator(NamedTuple):
    """Asks about one pass. It is the `lowered_types.Compiler` of that pass."""

    unit: Unit
    own_pass: Pass
    virtual_arch: str
    #: The linkage with which the source compiled.
    linkage: Linkage

    def evaluate_after(self, code: str, expressions: Sequence[str]) -> dict[str, int]:
        """The code changes only when a type does, so the cache keeps the values, each as 8 bytes, little-endian."""
        text = encode(f"namespace jitcache {{\n{code}\n}}\n")
        data = self._cached(b"measures 1", [*map(encode, expressions), text], lambda: self._measure(text, expressions))
        return _values(expressions, data)

    def evaluate_in_source(self, expressions: Sequence[str]) -> dict[str, int]:
        return _values(expressions, self._measure(self.own_pass.text.render(trimmed=self._headers()), expressions))

    def with_defaults(self, kernels: Sequence[Kernel], outline: Sequence[Declaration]) -> Sequence[Kernel]:
        """Add the kernels' default arguments. The source is compiled again only for those that are not literals."""
        if not any("=" in item.tokens and item.is_kernel for item in outline):
            return kernels
        from jitcache.toolchain.signatures import defaults

        text = self.own_pass.text

        def compile_alone(code: str) -> tuple[bytes, str]:
            def make() -> bytes:
                return self._compile(text.render_built_ins(self._headers()) + encode(code))[0]

            return self._cached(b"defaults 1", [encode(code)], make), ""

        def compile_in_source(edits: Sequence[list[defaults.Edit]], code: str) -> tuple[bytes, str]:
            return self._compile(text.render(self.linkage, self._headers(), edits[0]) + encode(code))

        kernels = defaults.with_literal_defaults(kernels, outline, compile_alone)
        if not defaults.needs_source(kernels, outline):
            return kernels
        return defaults.with_defaults(kernels, [text.marked_source], [text.marked_source.code], compile_in_source)

    def _headers(self) -> dict[bytes, bytes]:
        return trimmed.trimmed_headers(self.unit, self.own_pass)

    def _cached(self, kind: bytes, fields: Sequence[bytes], make: Callable[[], bytes]) -> bytes:
        """What `make` returns, which depends only on the fields and the front end. An empty result is not kept."""
        unit, cache = self.unit, self.unit.command.context.header_store
        front_end = [word for word in unit.dry_run.commands("cicc")[0] if word.startswith("--")]
        key = [kind, *map(encode, (unit.tools.version, *front_end)), *fields]
        data = (cache.fetch_index(key) if cache else None) or b""
        if not data and (data := make()) and cache:
            cache.store_index(key, data)
        return data

    def _measure(self, text: bytes, expressions: Sequence[str]) -> bytes:
        """The bytes of an array that holds the expressions' values. It is empty if they do not compile."""
        # PTX gives no values for an array of zeros, so this one ends with a 1.
        array = f"__attribute__((device)) unsigned long long jitcache_answers[] = {{{', '.join([*expressions, '1'])}}};"
        ptx, messages = self._compile(text + encode(f"namespace jitcache {{ {array} }}\n"))
        if (answers := _ANSWERS.search(ptx)) is None:
            log.info("some layouts of %s are not known: %s", self.unit.command.request.filename, messages)
            return b""
        return bytes(map(int, answers[1].split(b",")))[: 8 * len(expressions)]

    def _compile(self, text: bytes) -> tuple[bytes, str]:
        """The optimised PTX of some preprocessed text, which is empty if that does not compile, and the messages."""
        command = self.unit.command
        path = scratch.write(os.path.join(command.context.folder, "measures", "types.cup"), text)
        flags = options.without_traits(command.flags.common, options.LTO | options.DEBUG)
        flags.append("--expt-relaxed-constexpr")  # A default argument is host code.
        output = scratch.write(path + ".ptx", b"")
        # nvcc would have ptxas check the PTX, which is not needed.
        result = self.unit.runner.run(
            ["-ptx", f"-arch={self.virtual_arch}", *flags, "-w", "-Xptxas", stop_word(command), path, "-o", output]
        )
        return scratch.read(output) if os.path.exists(output) else b"", result.stderr + result.stdout


def _values(expressions: Sequence[str], data: bytes) -> dict[str, int]:
    is_whole = len(data) == 8 * len(expressions)
    return dict(zip(expressions, struct.unpack(f"<{len(expressions)}Q", data), strict=True)) if is_whole else {}
