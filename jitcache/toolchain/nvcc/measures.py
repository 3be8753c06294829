"""Asking nvcc for the values of constant expressions, such as the sizes and the offsets of types.

The types of the lowered C are compiled alone, without any header. That text changes only when a type does, so the
answers are kept in the cache, in an `indexes` record that holds each as 8 bytes, little-endian.
"""

from __future__ import annotations

import os
import re
import struct
from collections.abc import Iterable, Sequence

from jitcache.core import log, scratch
from jitcache.toolchain import options
from jitcache.toolchain.cxx.text import encode
from jitcache.toolchain.nvcc import trimmed
from jitcache.toolchain.nvcc.command import stop_word
from jitcache.toolchain.nvcc.preprocess import Pass, Unit

_ANSWERS = re.compile(rb"jitcache_answersE\[\d+\]\s*=\s*\{([\d\s,]*)\}")


def layout_questions(name: str, members: Iterable[str]) -> list[str]:
    """The expressions for a struct's size and alignment, and then for each member's offset and size."""
    questions = [f"sizeof({name})", f"__alignof__({name})"]
    for member in members:
        questions += [f"__builtin_offsetof({name}, {member})", f"sizeof((({name}*)0)->{member})"]
    return questions


def evaluate(unit: Unit, virtual_arch: str, code: str, expressions: Sequence[str]) -> list[int] | None:
    """The values of constant expressions that follow `code`, or None if that does not compile."""
    records, text = unit.command.context.records, encode(f"namespace jitcache {{\n{code}\n}}\n")
    front_end = [word for word in unit.dry_run.commands("cicc")[0] if word.startswith("--")]
    fields = [b"measures 1", *map(encode, (unit.tools.version, *front_end, *expressions)), text]
    data = records.fetch_index(fields) if records else None
    if data and len(data) == 8 * len(expressions):
        return list(struct.unpack(f"<{len(expressions)}Q", data))
    values = _compile(unit, virtual_arch, text, expressions)
    if records and values:
        records.store_index(fields, struct.pack(f"<{len(values)}Q", *values))
    return values


def ask_source(unit: Unit, virtual_arch: str, each: Pass, expressions: Sequence[str]) -> list[int] | None:
    """The values of constant expressions at the end of a pass's source, or None if they do not compile."""
    text = each.text.render("bare", unit.relocatable, trimmed.trimmed_headers(unit, each))
    return _compile(unit, virtual_arch, text, expressions)


def _compile(unit: Unit, virtual_arch: str, text: bytes, expressions: Sequence[str]) -> list[int] | None:
    command = unit.command
    # PTX gives no values for an array of zeros, so this one ends with a 1.
    array = f"__attribute__((device)) unsigned long long jitcache_answers[] = {{{', '.join([*expressions, '1'])}}};"
    path = os.path.join(command.context.folder, "measures", "types.cup")
    scratch.write(path, text + encode(f"namespace jitcache {{ {array} }}\n"))
    flags = [flag for flag in command.flags.common if not options.has_trait(flag, options.LTO)]
    output = scratch.write(path + ".ptx", b"")
    # nvcc would have ptxas check the PTX, which is not needed.
    result = unit.runner.run(
        ["-ptx", f"-arch={virtual_arch}", *flags, "-w", "-Xptxas", stop_word(command), path, "-o", output]
    )
    answers = _ANSWERS.search(scratch.read(output)) if os.path.exists(output) else None
    if answers is None:
        log.info("some layouts of %s are not known: %s", command.request.filename, result.stderr)
        return None
    data = bytes(map(int, answers[1].split(b","))).ljust(8 * (len(expressions) + 1), b"\0")
    return list(struct.unpack_from(f"<{len(expressions)}Q", data))
