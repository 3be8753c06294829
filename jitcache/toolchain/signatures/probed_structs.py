"""Getting the layouts of structs from NVRTC or the host compiler, which keep no lowered C.

Any word in a struct's definition might be the name of a field. A probe asks the compiler about each, and its symbol
spells out the field's offset and type. The fields count only if together they account for the struct's bytes.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from jitcache.core.cxx.parameter import Struct
from jitcache.core.cxx.types import SCALARS
from jitcache.core.fork import cached_property
from jitcache.core.kernel import Kernel
from jitcache.toolchain.cxx import directives, lexer
from jitcache.toolchain.cxx.lexer import Source
from jitcache.toolchain.signatures import probe
from jitcache.toolchain.signatures.classes import ClassDefinition, classes_in, own_name
from jitcache.toolchain.signatures.layouts import enum_layout, with_layouts

# Each answer is a function type, whose parameters are lists of numbers and types.
_TEMPLATES = """
template <class @T> struct @is_const { enum { @value = 0 }; };
template <class @T> struct @is_const<const @T> { enum { @value = 1 }; };
template <class @T> struct @lvalue {};
template <class @T> struct @lvalue<@T&> { typedef @T @type; };
template <class @T> struct @is_data { enum { @value = 0 }; };
template <class @T, class @S> struct @is_data<@T @S::*> : @is_const<const @T> {};
template <class @S> @list<sizeof(@S), alignof(@S), __is_class(@S), __is_union(@S), __is_empty(@S)> @measure(int);
template <class @S> @list<> @measure(...);
template <class @S, class @B, bool = __is_base_of(@B, @S) && sizeof(@B) == sizeof(@S)>
struct @or_base { typedef @S @type; };
template <class @S, class @B> struct @or_base<@S, @B, true> { typedef @B @type; };
template <class @S> struct @size { typedef void @type(decltype(@measure<@S>(0)), typename @made_of<@S>::@type); };
"""
# `@kind_NAME` is 1 for a data member, 2 for one that has no address, as a bit field or a reference, and otherwise 0.
# Its second overload takes the enumerators, which have no address either.
_FIELD = """
#ifndef NAME
template <class @S> @list<@is_data<decltype(&@S::NAME)>::@value> @kind_NAME(int, int);
template <class @S> @list<(@S::NAME != @S::NAME)> @kind_NAME(int, long);
template <class @S, class = decltype(((@S*)0)->NAME)> @list<2> @kind_NAME(long, long);
#endif
template <class @S> @list<0> @kind_NAME(...);
template <class @S, class @K = decltype(@kind_NAME<@S>(0, 0))>
struct @field_NAME { typedef void @type(@K), @unnamed(@K); };
#ifndef NAME
template <class @S>
struct @field_NAME<@S, @list<1>> : @field<decltype(@S::NAME), __INTADDR__(&((@S*)0)->NAME)> {};
#endif
"""
# gcc has no `__INTADDR__`, and the overload for enumerators would be an error there. An enumerator is no lvalue.
_FIELD_FOR_GCC = (
    re.sub(r".*@kind_NAME\(int, long\);", "", _FIELD)
    .replace("class = decltype(((@S*)0)->NAME)", "class = typename @lvalue<decltype((((@S*)0)->NAME))>::@type")
    .replace("__INTADDR__(&((@S*)0)->NAME)", "__builtin_offsetof(@S, NAME)")
)
#: The fields of the toolkit's `array` and `pair`, whose definitions are not searched.
_TOOLKIT_FIELDS = ("__elems_", "first", "second")
_DECLARED_NAME = re.compile(r"[\w*&>]\s*\b(\w+)\s*[;,\[]")
_STARTS_PRIVATE = re.compile(r"\s*class\b[^{]*\{(?!\s*public\b)")
_ALIGNMENTS = ("alignas", "__align__", "aligned", "__aligned__")


class _StructText(NamedTuple):
    """What the source text says of one struct, together with its bases."""

    #: The words that may name its fields.
    words: set[str]
    #: Whether it may have a field that no probe can name, or that is private.
    may_hide_fields: bool = False
    #: Whether a base or a stated alignment can make a gap that is wider than the next field's type needs.
    has_wide_padding: bool = False


class _Definitions:
    """The classes and the macros in the user's files."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self._macros: dict[str, str] = {}
        #: Each class, and whether it has an `#include` in its body.
        self._classes: list[tuple[ClassDefinition, bool]] = []
        for source in sources:
            for directive in source.directives:
                if name := directives.macro_name(directive):
                    self._macros[name] = f"{self._macros.get(name, '')} {directive.text}"
            includes = [each.start for each in source.directives if each.name.startswith("include")]
            self._classes += ((each, any(at in each.body for at in includes)) for each in classes_in(source.code))
            for _, body in directives.macro_bodies(source):
                self._classes += ((each, False) for each in classes_in(body))
        unnamed = (each.declarators for each, _ in self._classes if "" in each.names)
        #: What is declared with a type that has no name. NVRTC refuses to put such a type in a symbol.
        self.of_unnamed_type = self._with_expansions(set().union(*unnamed))

    def _with_expansions(self, words: set[str]) -> set[str]:
        """The words, and all that macros may turn them into."""
        while more := lexer.identifiers(" ".join(self._macros.get(word, "") for word in words)) - words:
            words = words | more
        return words

    def text_of(self, struct: str) -> _StructText:
        """What the source says of the struct that the demangler calls `struct`."""
        # An unnamed struct is found in its parent.
        names, words = [own_name(re.sub(r"::\{[^{}]*\}", "", struct))], set[str]()
        hides = has_bases = False
        for name in names:  # The list grows.
            for each, has_include in self._classes:
                if name in each.names and not each.text.startswith(("union", "enum")):
                    names += each.bases.difference(names)
                    words |= lexer.identifiers(each.text) | each.bases
                    hides = hides or has_include or self._may_hide_fields(each.text)
                    has_bases = has_bases or bool(each.bases)
        words = self._with_expansions(words)
        if "virtual" in words:  # A virtual base's fields have no fixed offsets.
            return _StructText(set())
        pastes_tokens = any("##" in self._macros.get(word, "") for word in words)
        return _StructText(
            words,
            may_hide_fields=hides or pastes_tokens or not words.isdisjoint(("private", "protected")),
            has_wide_padding=has_bases or not words.isdisjoint(_ALIGNMENTS),
        )

    def _may_hide_fields(self, text: str) -> bool:
        declared = set(_DECLARED_NAME.findall(text)) - lexer.KEYWORDS
        has_odd_name = any(word in self._macros or not _can_be_probed(word) for word in declared)
        return has_odd_name or bool(_STARTS_PRIVATE.match(text))


class StructProbes:
    """Asks NVRTC, or the host compiler, about the structs of one source but for those that are `known`.

    Each level of nesting takes one more run of the compiler.
    """

    def __init__(
        self, sources: Sequence[Source], ask: probe.Ask, is_host: bool = False, known: Mapping[str, Struct] = {}
    ) -> None:
        self._sources, self._ask, self._field = sources, ask, _FIELD_FOR_GCC if is_host else _FIELD
        self._known = dict(known)
        #: How to write the structs that are fields of others. Their own names may be private, or missing.
        self._written_as: dict[str, str] = {}

    @cached_property
    def _definitions(self) -> _Definitions:
        return _Definitions(self._sources)

    def with_layouts(self, kernels: Sequence[Kernel]) -> list[Kernel]:
        """The kernels, with the layouts of their parameters."""
        wanted: list[str] = []

        def layout_of(name: str) -> Struct:
            if name not in self._known:
                wanted.append(name)
            return self._known.setdefault(name, Struct())

        while True:
            described = with_layouts(kernels, layout_of)
            if not wanted:
                return described
            self._learn(wanted)
            wanted.clear()

    def _question(self, name: str, word: str) -> str:
        """The probe of a struct's field, or for an empty word, of its size."""
        member = "unnamed" if word in self._definitions.of_unnamed_type else "type"
        template = f"field_{word}" if word else "size"
        return probe.question(probe.prefixed(f"@probe::@{template}<{self._written_as.get(name, name)} >::@{member}"))

    def _learn(self, names: Sequence[str]) -> None:
        texts = {}
        for name in names:
            # CuTe's layouts are tuples under a private base, whose fields can be asked for only in the base itself.
            base = re.sub("^cute::Layout<", "cute::tuple<", name)
            if base != name:
                self._written_as[name] = f"@probe::@or_base<{name}, {base} >::@type"
            texts[name] = self._definitions.text_of(base)
        words = {name: _candidates(text.words) for name, text in texts.items()}
        questions = {name: {word: self._question(name, word) for word in ("", *words[name])} for name in names}
        fields = "".join(self._field.replace("NAME", word) for word in sorted(set().union(*words.values())))
        code = probe.prefixed(f"namespace @probe {{{_TEMPLATES}{fields}}}\n")
        symbols = self._ask(code, [question for each in questions.values() for question in each.values()])
        for name in names:
            if symbols is not None:
                answers = {word: probe.answer(symbols[question]) for word, question in questions[name].items()}
                self._remember(name, _layout(name, answers, texts[name]))
            elif len(names) > 1:  # A struct that cannot be asked about must not cost the others their layouts.
                self._learn([name])

    def _remember(self, name: str, layout: Struct) -> None:
        self._known[name] = layout
        for param in (field.param for field in layout.fields or () if not field.param.target):
            member = f"decltype((({self._written_as.get(name, name)}*)0)->{param.name})"
            self._written_as[param.type] = f"@probe::@array<{member}>::@item"


def _can_be_probed(word: str) -> bool:
    """Whether a word can be written as a field's name, whatever it is. Reserved ones may be keywords."""
    return word.isascii() and word not in lexer.KEYWORDS and not re.match("_[_A-Z]", word)


def _candidates(words: Iterable[str]) -> list[str]:
    return sorted({*filter(_can_be_probed, words), *_TOOLKIT_FIELDS})


def _layout(struct: str, answers: dict[str, list[str]], source_text: _StructText) -> Struct:
    """One struct, from the answers about its size, which is under "", and about each word."""
    numbers, made_of = answers.pop("") or ["<>", ""]
    size, alignment, is_class, is_union, is_empty = probe.integers(numbers) or [0] * 5  # An incomplete type has none.
    if not (is_class or is_union):
        return enum_layout(made_of) if size and made_of in SCALARS else Struct()
    opaque, found = Struct(size, alignment=alignment), []
    for name, answer in answers.items():
        if len(answer) == 4:
            found.append(probe.field_in(answer, name, f"{struct}::{{the type of {name}}}"))
        elif not answer or probe.integers(answer[0]) != [0]:
            return opaque
    if is_empty:
        return opaque._replace(fields=())
    # The fields must not overlap, or leave a gap that could hold a field that the probes did not see.
    found.sort(key=lambda pair: pair[0].offset)
    end = 0
    for field, own_alignment in found:
        padded_to = 1 if source_text.may_hide_fields else alignment if source_text.has_wide_padding else own_alignment
        if not 0 <= field.offset - end < padded_to or field.param.kind == "unknown":
            return opaque
        end = field.offset + field.param.size * math.prod(field.shape)
    is_whole = is_class and found and 0 <= size - end < (1 if source_text.may_hide_fields else alignment)
    return opaque._replace(fields=tuple(field for field, _ in found)) if is_whole else opaque
