"""Asking the compiler for the values of kernels' default arguments, in one way for both backends.

C++ gives a default's value only to a call, and real defaults such as `make_uint3(0, 0, 0)` are no constant expressions.
So the source is compiled again, to PTX. Just before a kernel's declaration, where names mean what they do there, a
struct repeats its template parameters and returns each default. A probe kernel stores one default's bytes, and then the
address of the kernel that it belongs to. The default is a constant if the optimiser leaves nothing but those stores.
"""

from __future__ import annotations

import collections
import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jitcache.core import log
from jitcache.core.cxx.parameter import Param
from jitcache.core.cxx.type_names import numbers_in
from jitcache.core.cxx.types import SCALARS
from jitcache.core.kernel import Default, Kernel
from jitcache.toolchain import diagnostics
from jitcache.toolchain.binary.demangle import demangle
from jitcache.toolchain.cxx import lexer
from jitcache.toolchain.cxx.declarations import Declaration, declarations
from jitcache.toolchain.cxx.lexer import Source
from jitcache.toolchain.cxx.templates import declared_parameters, function_parameters
from jitcache.toolchain.cxx.text import edited
from jitcache.toolchain.ptx import parser
from jitcache.toolchain.ptx.constants import stored_constants
from jitcache.toolchain.signatures.guesses import has_directive_in_head
from jitcache.toolchain.signatures.probe import prefixed

Edit = tuple[int, int, str]
#: Takes the edits for each source, and code to append. Returns the PTX, which is empty on failure, and the messages.
Compile = Callable[[Sequence[list[Edit]], str], tuple[bytes, str]]

_SUPPORT_CODE = prefixed("""
template <int @at, class @F> struct @parameter;
template <class @T, class... @A> struct @parameter<0, void(@T, @A...)> { typedef @T @type; };
template <int @at, class @T, class... @A>
struct @parameter<@at, void(@T, @A...)> : @parameter<@at - 1, void(@A...)> {};
template <class @T, class @F> __attribute__((device)) inline __attribute__((always_inline))
void @store(volatile unsigned char* @out, const @T& @value, @F* @kernel) {
#pragma unroll
    for (unsigned @at = 0; @at < sizeof(@T); @at++) @out[8 + @at] = ((const unsigned char*)&@value)[@at];
    *(void* volatile*)@out = (void*)@kernel;
}
""")
#: Each piece of our code gets a line number from here on, by which an error is traced to its default.
_FIRST_LINE = 7_000_000
#: A compile is repeated without the defaults that failed. In all, it is run up to this many times.
_MOST_COMPILES = 12
_GRID_CONSTANT = r"__grid_constant__|__attribute__\s*\(\(\s*grid_constant\s*\)\)"
_NUMBER = r"(?<![\w.])\.?\d(?:[eEpP][+-]|[\w.])*"
_KEYWORDS = {"true", "false", "static_cast", *(word for name in SCALARS for word in name.split() if "_" not in word)}


class _Declared(NamedTuple):
    """A declaration of a kernel that has defaults."""

    #: The position of its source.
    file: int
    item: Declaration
    name: str
    #: Each parameter's text without its default, and that default.
    parameters: Sequence[tuple[str, str | None]]


class _Question(NamedTuple):
    """A default of one declaration, which may be that of a kernel's parameter."""

    kernel: Kernel
    declared: int
    position: int


def _declared_in(outline: Iterable[Declaration], file: int = 0) -> Iterator[_Declared]:
    for item in outline:
        if "=" in item.head and (function := item.kernel()):
            parameters = function_parameters(item)
            if any(default for _, default in parameters):
                yield _Declared(file, item, function.name, parameters)


def _questions(kernels: Iterable[Kernel], declared: Sequence[_Declared]) -> list[_Question]:
    numbers = collections.defaultdict(list)
    for number, each in enumerate(declared):
        numbers[each.name, len(each.parameters), "template" in each.item.tokens].append(number)
    return [
        _Question(kernel, number, position)
        for kernel in kernels
        for number in numbers.get((kernel.name.partition("<")[0], len(kernel.params), "<" in kernel.name), ())
        for position, (_, default) in enumerate(declared[number].parameters)
        if default
    ]


def _with_default(kernel: Kernel, position: int, text: str | None, data: bytes | None) -> Kernel:
    """The kernel with one more default. Text that has a string is not kept, since it may be a path."""
    defaults = list(kernel.defaults or [None] * len(kernel.params))
    defaults[position] = Default("..." if not text or '"' in text else text, data)
    return kernel._replace(defaults=tuple(defaults))


def _is_known(kernel: Kernel, position: int) -> bool:
    default = kernel.defaults[position] if kernel.defaults else None
    return default is not None and default.data is not None


def needs_source(kernels: Iterable[Kernel], outline: Iterable[Declaration]) -> bool:
    """Whether one of these kernels may have a default whose value is not known yet."""
    return not all(_is_known(each.kernel, each.position) for each in _questions(kernels, list(_declared_in(outline))))


def with_defaults(
    kernels: Sequence[Kernel], sources: Sequence[Source], codes: Sequence[str], compile: Compile
) -> list[Kernel]:
    """Add the defaults that are not known yet. `codes` has the code of each source that may be compiled."""
    outlines = [declarations(code, source.spliced) for source, code in zip(sources, codes, strict=True)]
    declared = [each for file, outline in enumerate(outlines) for each in _declared_in(outline, file)]
    questions = [each for each in _questions(kernels, declared) if not _is_known(each.kernel, each.position)]
    answerable = [each for each in questions if _can_repeat(declared[each.declared], sources, each.position)]
    answers = _ask(answerable, declared, sources, outlines, compile)
    found = {kernel.symbol: kernel for kernel in kernels}
    for each in questions:
        symbol, data = answers.get(each, (each.kernel.symbol, None))
        kernel = found[each.kernel.symbol]
        if demangle(symbol) == demangle(kernel.symbol) and not _is_known(kernel, each.position):
            text = declared[each.declared].parameters[each.position][1]
            found[kernel.symbol] = _with_default(kernel, each.position, text, data)
    return list(found.values())


def _can_repeat(declared: _Declared, sources: Sequence[Source], position: int) -> bool:
    """Whether a default means the same in front of its declaration."""
    item, default = declared.item, declared.parameters[position][1] or ""
    is_in_own_scope = declared.name == item.qualified(declared.name.rpartition("::")[2])
    is_positional = re.search(r"__(?:builtin_)?(?:LINE|COLUMN|COUNTER)", default)
    # Line markers do no harm, but a conditional would leave the tokens of all its branches.
    source = sources[declared.file]
    is_conditional = has_directive_in_head(source, item) and re.search(
        r"#\s*(?:if|el|endif)", source.masked[item.start : item.start + len(item.head)]
    )
    return is_in_own_scope and not is_positional and not is_conditional


def _ask(
    wanted: Sequence[_Question],
    declared: Sequence[_Declared],
    sources: Sequence[Source],
    outlines: Sequence[Sequence[Declaration]],
    compile: Compile,
) -> dict[_Question, tuple[str, bytes | None]]:
    """For each question that compiles, the symbol of the declaration's kernel, and the default if it is a constant."""
    answers, batches = dict[_Question, tuple[str, bytes | None]](), [wanted]
    for questions in itertools.islice(filter(None, batches), _MOST_COMPILES):  # The list grows.
        # The parts of our code: a question's probe, a declaration's struct, and a default in that.
        parts = [part for each in questions for part in (each, (each.declared,), each[1:])]
        lines = dict(zip(dict.fromkeys(parts), itertools.count(_FIRST_LINE)))
        edits = [_without_bodies(source, outline) for source, outline in zip(sources, outlines, strict=True)]
        for number in {each.declared for each in questions}:
            file, item, *_ = declared[number]
            start = sources[file].offset(item.start)
            line = sources[file].text.count("\n", 0, start) + 1
            edits[file].append((start, start, f"{_struct(number, declared[number], lines)}\n#line {line}\n"))
        probes = "".join(_probe(each, declared[each.declared], lines[each]) for each in questions)
        ptx, messages = compile(edits, _SUPPORT_CODE + probes)
        if ptx:
            functions = {each.name: each for each in parser.functions(parser.without_comments(ptx))}
            found = ((each, functions.get(prefixed(f"@default_{lines[each]}"))) for each in questions)
            answers |= {each: _answer(each, probe) for each, probe in found if probe}
            continue
        log.info("some default arguments are not constants: %s", messages)
        errors = " ".join(error.text for error in diagnostics.errors_in(messages))
        failed = {int(number) for number in re.findall(r"\b\d{7}\b", errors)}
        rest = [each for each in questions if failed.isdisjoint((lines[each], lines[each.declared,], lines[each[1:]]))]
        # An error in a function that a default calls has none of our lines, so the defaults are tried in halves.
        defaults = list(dict.fromkeys(each[1:] for each in questions))
        if len(rest) < len(questions):
            batches.append(rest)
        elif half := set(defaults[: len(defaults) // 2]):
            batches += ([each for each in questions if (each[1:] in half) == side] for side in (False, True))
    return answers


def _without_bodies(source: Source, outline: Iterable[Declaration]) -> list[Edit]:
    """The edits that make each kernel return at once, so that no time goes into its code."""
    starts = (source.offset(item.start + len(item.head)) + 1 for item in outline if item.body and item.is_kernel)
    return [(start, start, "return;") for start in starts if source.text[start - 1] == "{"]


def _struct(number: int, declared: _Declared, lines: Mapping[Any, int]) -> str:
    """The struct that has a declaration's type, and a function for each of its defaults that is among `lines`."""
    is_template = "template" in declared.item.tokens
    head = ", ".join(text for _, text in declared_parameters(declared.item)) if is_template else "class = void"
    types = re.sub(_GRID_CONSTANT, "", ", ".join(text for text, _ in declared.parameters))
    code = f'\n#line {lines[number,]}\nextern "C++" {{ template <{head}> struct jitcache_defaults_{number} {{ '
    code += f"typedef void jitcache_type({types});"
    for position, (_, default) in enumerate(declared.parameters):
        if line := lines.get((number, position)):
            function = "template <class @T> static __attribute__((device)) __attribute__((always_inline)) @T @get"
            code += f"\n#line {line}\n{prefixed(function)}_{position}() {{ return {default}; }}"
    return code + "\n}; }"


def _probe(question: _Question, declared: _Declared, line: int) -> str:
    name, position = question.kernel.name, question.position
    struct = "::" + declared.item.qualified(f"jitcache_defaults_{question.declared}<{name.partition('<')[2][:-1]} >")
    value = f"{struct}::@get_{position}<@parameter<{position}, {struct}::@type>::@type>()"
    head = f'extern "C" __attribute__((global)) void @default_{line}(volatile unsigned char* @out)'
    return prefixed(f"#line {line}\n{head} {{ @store(@out, {value}, static_cast<{struct}::@type*>(&::{name})); }}\n")


def _answer(question: _Question, probe: parser.Function) -> tuple[str, bytes | None]:
    kernel, param = question.kernel, question.kernel.params[question.position]
    stored = stored_constants(probe)
    if stored is None or not isinstance(symbol := stored.pop(0, None), str):
        return kernel.symbol, None
    values = [stored.pop(8 + at, None) for at in range(param.size)]
    # A byte that was given no value must be padding.
    if stored or not all(isinstance(values[at], int) for at in _used_bytes(param)):
        return symbol, None
    return symbol, bytes(value & 0xFF if isinstance(value, int) else 0 for value in values)


def _used_bytes(param: Param, start: int = 0) -> Iterator[int]:
    """The offsets in a value that are surely not padding."""
    if param.kind != "struct":
        yield from range(start, start + param.size)
    elif param.fields is None and param.size:
        yield start
    for field in param.fields or ():
        for index in range(math.prod(field.shape)):
            yield from _used_bytes(field.param, start + field.offset + index * field.param.size)


def _type_of_literal(param: Param, default: str) -> str | None:
    """The type to convert a default to, if neither needs anything of the source."""
    if param.kind == "pointer":
        return "void*" if default in ("nullptr", "__null", "0") else None
    words = lexer.identifiers(re.sub(_NUMBER, "0", default)) - _KEYWORDS
    types = [param.type, *(word.removeprefix("make_") for word in words if not word.startswith("__builtin_"))]
    return param.type if all(numbers_in(name) and re.fullmatch(r"[a-z\d ]+", name) for name in types) else None


def with_literal_defaults(
    kernels: Sequence[Kernel], outline: Sequence[Declaration], compile_alone: Callable[[str], tuple[bytes, str]]
) -> list[Kernel]:
    """Add the defaults that preprocessed code gives as literals. They are compiled without the source, which is quick.

    `compile_alone` takes code that needs only CUDA's built-in declarations, and returns what a `Compile` does.
    """
    declared = list(_declared_in(outline))
    counts = collections.Counter(function.name for item in outline if declared and (function := item.kernel()))
    literals = {}
    for each in _questions(kernels, declared):
        name, default = declared[each.declared].name, declared[each.declared].parameters[each.position][1] or ""
        param = each.kernel.params[each.position]
        if counts[name] == 1 and "LINE" not in default and (spelled := _type_of_literal(param, default)):
            literals[each] = (param._replace(name=None, type=spelled), default)
    if not literals:
        return list(kernels)
    distinct = {(param.type, default): param for param, default in literals.values()}
    names = {pair: f"jitcache_kernel_{number}" for number, pair in enumerate(sorted(distinct))}
    source = Source(
        "".join(f'extern "C" __attribute__((global)) void {n}({t} = {d}) {{}}\n' for (t, d), n in names.items())
    )
    stand_ins = [Kernel(name, name, (distinct[pair],)) for pair, name in names.items()]

    def compile(edits: Sequence[list[Edit]], code: str) -> tuple[bytes, str]:
        return compile_alone(edited(source.text, edits[0]) + code)

    values = {each.name: each.defaults for each in with_defaults(stand_ins, [source], [source.code], compile)}
    found = {kernel.symbol: kernel for kernel in kernels}
    for each, (param, default) in literals.items():
        (answer,) = values[names[param.type, default]] or (None,)
        data = answer.data if answer else None
        found[each.kernel.symbol] = _with_default(found[each.kernel.symbol], each.position, default, data)
    return list(found.values())
