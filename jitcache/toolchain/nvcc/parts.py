"""Compiling one kernel of a source from only the declarations that it reaches. The result is called a part.

A part must be what the whole source would give, and `compile_part` refuses one wherever that is in doubt.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from functools import partial

from jitcache.core import log
from jitcache.core.binary import Binary
from jitcache.core.kernel import Kernels
from jitcache.core.threads import side_by_side
from jitcache.errors import CompileError, CompileTimeoutError
from jitcache.toolchain.binary import binaries
from jitcache.toolchain.binary.demangle import demangle
from jitcache.toolchain.cxx import constants, lexer
from jitcache.toolchain.cxx.brackets import closing
from jitcache.toolchain.cxx.declarations import Declaration, declarations
from jitcache.toolchain.cxx.text import edited, encode, readable
from jitcache.toolchain.nvcc import trimmed
from jitcache.toolchain.nvcc.compile import Output, compile_unit
from jitcache.toolchain.nvcc.preprocessed import Preprocessed
from jitcache.toolchain.nvcc.signatures import read_signatures
from jitcache.toolchain.nvcc.unit import Pass, Unit
from jitcache.toolchain.ptx.variables import with_uses
from jitcache.toolchain.signatures.lowered_c import LoweredC
from jitcache.toolchain.signatures.name_probes import NAME_PROBE, name_probe
from jitcache.toolchain.signatures.registered import name_in

#: A slice has lost the users of some of its declarations.
_FLAGS = ("-diag-suppress", "177,550")
#: In a function's head, a word that lets device code call it.
_DEVICE = re.compile(r"(?:__attribute__\(\(device\)\)|\bconstexpr\b(?!\s*\())(?=(?:[^;={}()]|\(\(.*?\)\))*\((?!\())")
_LAMBDA = re.compile(r"(?:=|\breturn)\s*\[")
_STATIC_SHARED = re.compile(rb"(?m)^\s*\.shared [^;]*?([\w$]+)(?:\[\d*\])?;")
_CLASS_KEYS = {"struct", "class", "union"}
_SALTED_PROBE = re.compile(rf"({NAME_PROBE}0_)\w+".encode())
_ALIGNED_DYNAMIC_SHARED = re.compile(
    r"\bextern\b(?=[^;{]*\(\(shared\)\))[^;{]*\balign|align[^;{]*\bextern\b[^;{]*\(\(shared"
)
#: Ends the slices of a source that matches that pattern, and so is in their keys.
_ALIGNMENT_MARK = b"typedef int jitcache_aligns_dynamic_shared;\n"
#: What PTX numbers through a whole module, such as labels and literals, and the module's id in internal names.
_NUMBERED = re.compile(r"(?:\$L__BB|_depot|\$str\$?|__unnamed_)\d*|\.loc\s[^\n]*|_[\da-f]{8}_10_kernel_cup_")


def _with_text(unit: Unit, text: Preprocessed) -> Unit:
    return unit._replace(passes=[Pass(unit.passes[0].arch_flags, text, text.outline())], is_kept=True)


def sliced(unit: Unit, expression: str | None = None) -> Unit | None:
    """The unit with only what a kernel reaches, or None if the user's code cannot be split into declarations.

    The kernel is that of the C++ `expression`, or else of the request's one name expression.
    """
    each, added = unit.passes[0], b"\n"
    segments = each.text.user_segments(each.outline)
    texts = {one.marked: text for one in segments if (text := trimmed.indexed_now(unit, one)).index.ends}
    if any(b"((global))" in one.code and one.marked not in texts for one in each.text.segments if not one.system):
        return None
    if expression:
        added += encode(name_probe(0, expression, "part").replace("__device__", "__attribute__((device))", 1))
        request = unit.command.request._replace(name_expressions=(expression,))
        unit = unit._replace(runner=unit.runner._replace(command=unit.command._replace(request=request)))
    probes = (found[0].decode() for one in segments[-1:] for found in _SALTED_PROBE.finditer(one.code))
    roots = lexer.identifiers(expression) if expression else set(probes)
    kept = trimmed.trimmed_together([(unit, each)], roots, texts, list(texts.values()))
    own = {marked: _SALTED_PROBE.sub(rb"\1part", kept[marked]) for marked in texts}
    is_aligned = "((shared))" in each.text.user_code and _ALIGNED_DYNAMIC_SHARED.search(each.text.user_code)
    return _with_text(unit, each.text.sliced(own, added + (_ALIGNMENT_MARK if is_aligned else b"")))


def _with_unknown_callers(unit: Unit) -> Unit:
    """The unit in a folder of its own, with `used` on each of the user's device functions that may be internal."""
    text = unit.passes[0].text
    source, ends = text.marked_source, list[int]()
    for item in declarations(source.code, source.spliced):
        # A template is internal if one of its arguments is. The members of an internal class are too.
        is_class = not _CLASS_KEYS.isdisjoint(
            item.tokens[closing(item.tokens, 1) + 1 :][:1] if item.is_template else item.tokens[:2]
        )
        if "static" in item.tokens or "" in item.namespace or item.is_template:
            end = item.start + len(item.head) + len(item.body) * is_class
            ends += (source.offset(found.end()) for found in _DEVICE.finditer(source.code, item.start, end))
    marked = edited(source.text, [(end, end, " __attribute__((used))") for end in ends])
    context = unit.command.context
    folder = os.path.join(context.folder, "generic")
    os.mkdir(folder)
    return unit.in_context(context._replace(folder=folder))._replace(
        passes=[unit.passes[0]._replace(text=text.with_marked_source(marked))]
    )


def compile_part(unit: Unit) -> Binary | None:
    """The binary of a `sliced` unit, or None if its kernel must come from the whole source.

    The optimiser fits a function to its callers, as when they all pass the same constant. So the other kernels can
    change this one's code through a function that they share. To find out whether they could, the slice is also
    compiled as if each function had callers that are not known.
    """
    (expression,) = unit.command.request.name_expressions
    name = name_in(expression)
    works: list[Callable[[], Output]] = [partial(compile_unit, unit, _FLAGS)]
    if not constants.is_constant(expression):
        works.append(lambda: compile_unit(_with_unknown_callers(unit), [*_FLAGS, "--keep-device-functions"]))
    try:
        output, *generic = side_by_side(*works)
        binary = read_signatures(unit, output)
    except CompileTimeoutError:
        raise
    except CompileError as error:
        log.info("%s does not compile on its own: %s", name, error)
        return None
    if generic and (doubt := next(_doubts(unit, binary, output, generic[0]), None)):
        log.info("%s needs the whole source, because %s", name, doubt)
        return None
    wanted = [kernel for kernel in binary.kernels.values() if kernel.symbol == binary.names[expression]]
    names = {expression: binary.names[expression]}
    # The front end's messages were given when the source was checked.
    messages = "".join(line for line in binary.log.splitlines(True) if line.startswith("ptxas"))
    return binary._replace(kernels=Kernels(wanted, names), names=names, state=(), log=messages, ptx=b"")


def _doubts(unit: Unit, binary: Binary, output: Output, generic: Output) -> Iterator[str]:
    """The reasons why a part might not stand for its kernel in the whole binary."""
    (expression,), (compiled,) = unit.command.request.name_expressions, output.passes
    symbol, ptx = binary.names[expression], binaries.read_ptx(compiled.ptx)
    if not (found := binary.kernels.matches(symbol)):
        yield "it is not a kernel"
    if output.linkage != generic.linkage:
        yield "its linkage is in doubt"
    # The C may give a parameter the same name as a variable. PTX does not, but the optimiser has been at it.
    named = LoweredC(readable(compiled.lowered_device_code), "").changing_variables_in_use()
    reached = with_uses(found, ptx.functions, ptx.declared, named)[0].variables
    if used := [name for name in named if name in reached or name not in ptx.declared]:
        yield f"it uses the variable {demangle(used[0])}"
    in_bank = [name for name, each in ptx.declared.items() if each.is_constant]
    if with_uses(found, ptx.functions, ptx.declared, in_bank)[0].variables:
        yield "it reads constant memory, which is laid out for all kernels"
    shared = (demangle(name.decode()).removeprefix("void ") for name in _STATIC_SHARED.findall(compiled.ptx))
    if found[0].shared_bytes and not all(
        each.startswith((f"{found[0].name}(", f"{found[0].name}::")) for each in shared
    ):
        yield "other kernels may use the same shared memory variable, which decides its place"
    if any(map(_gives_internal_lambda, unit.passes[0].outline)):
        yield "other kernels may call the same lambda"
    if any(not each.is_kernel or ".callprototype" in each.body for each in ptx.functions):
        yield "it calls a function that is not inlined, or takes the address of one"
    is_aligned = unit.passes[0].text.segments[-1].code.endswith(_ALIGNMENT_MARK)
    if found[0].shared_bytes and b".extern .shared" in compiled.ptx and is_aligned:
        yield "another kernel may decide the alignment of its dynamic shared memory"
    if not any(ours == theirs for ours, theirs in zip(_code(output, symbol), _code(generic, symbol), strict=True)):
        yield "its code depends on how other kernels call its functions"


def _gives_internal_lambda(item: Declaration) -> bool:
    """Whether a declaration is a lambda or may return one, which cannot be marked as having unknown callers."""
    if "auto" not in item.tokens or item.is_kernel:
        return False
    is_internal = "static" in item.tokens or "" in item.namespace
    return bool(_LAMBDA.search(item.head + item.body if is_internal else item.head))


def _code(output: Output, symbol: str) -> tuple[str, bytes]:
    """A kernel's PTX and its instructions. Internal names, which may be in its symbol, differ between two compiles."""
    functions = binaries.read_ptx(output.passes[0].ptx).functions
    own = next(each for each in functions if demangle(each.name) == demangle(symbol))
    return _NUMBERED.sub("", own.body.partition("\n}\n")[0]), binaries.instructions_of(output.image, own.name)
