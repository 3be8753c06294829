"""Kernel signatures from NVRTC, through name expressions whose symbols spell them out."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence

from jitcache.core.signature import Kernel
from jitcache.toolchain.binary import params
from jitcache.toolchain.binary.binaries import Entry
from jitcache.toolchain.binary.demangle import demangle, split_function
from jitcache.toolchain.binary.describe import from_symbol
from jitcache.toolchain.cxx import directives, lexer
from jitcache.toolchain.cxx.declarations import Declaration, Function, declarations, parameter_names
from jitcache.toolchain.cxx.lexer import Source

_NAMESPACE = "jitcache_probe"
# `jitcache_of<void(A...)>::jitcache_type` lists the parameters, and then what each is made of. Each `@` stands for the
# prefix `jitcache_`, which keeps these names apart from the user's macros.
_TEMPLATES = """
namespace @probe {
struct @struct {};
template <class @T, bool = __is_enum(@T), bool = __is_class(@T) || __is_union(@T)>
struct @made_of { typedef @T @type; };
template <class @T> struct @made_of<@T, true, false> { typedef __underlying_type(@T) @type; };
template <class @T> struct @made_of<@T, false, true> { typedef @struct @type; };
template <class @T> struct @of { typedef void @type; };
template <class... @A> struct @of<void(@A...)> { typedef void @type(@A..., typename @made_of<@A>::@type...); };
#if __cplusplus >= 201402L
template <class @T> __device__ char @signature;
#else
template <class @T> __global__ void @signature() {}
#endif
}
""".replace("@", "jitcache_")


def support_code() -> str:
    return '#line 1 "jitcache_probe"\n' + _TEMPLATES


def is_probe(symbol: str) -> bool:
    return _NAMESPACE in symbol


def address_of(name: str) -> str:
    return "&" + name.strip().removeprefix("&")


def signature_of(name: str) -> str:
    types = f"{_NAMESPACE}::jitcache_of<decltype({name.strip().removeprefix('&')})>::jitcache_type"
    return f"&{_NAMESPACE}::jitcache_signature<{types}>"


class Guesses:
    """The kernels that the text seems to define. A wrong guess costs a second compile, and nothing else.

    A parameter's name is given only where no `#if` and no macro, `macros` among them, could make it another.
    """

    def __init__(self, sources: Sequence[Source], macros: set[str]) -> None:
        #: The declarations in every branch that may be compiled.
        self.outline: list[Declaration] = []
        self._parameters: dict[str, set[tuple[str | None, ...]]] = {}
        self._sources = sources
        self._macros = macros.union(*(filter(None, map(directives.macro_name, s.directives)) for s in sources))
        self._codes = [directives.code_without(source, False) for source in sources]
        plain: Counter[str] = Counter()
        spelled: Counter[str] = Counter()
        conditional = set()
        for source, code in zip(sources, self._codes, strict=True):
            certain = directives.code_without(source, False, None)
            for item in declarations(code):
                self.outline.append(item)
                if not (function := item.kernel()):
                    continue
                spelled[function.name.rpartition("::")[2]] += 1
                if item.body:
                    plain[function.name] += 2 if "template" in item.tokens else 1
                    is_conditional = not certain.startswith(item.head, item.start)
                    if is_conditional:
                        conditional.add(function.name)
                    self._add(function, is_split=is_conditional and self._spans_branches(source, item))
        self.names = [name for name, count in plain.items() if count == 1]
        self._by_last_name: dict[str, list[str]] = {}
        for name in self._parameters:
            self._by_last_name.setdefault(name.rpartition("::")[2], []).append(name)
        self._drop_doubtful(conditional, spelled)

    @staticmethod
    def _spans_branches(source: Source, item: Declaration) -> bool:
        head = slice(item.start, item.start + len(item.head.rstrip()))
        return source.masked[head] != source.code[head]

    def _add(self, function: Function, *, is_split: bool) -> None:
        names = [None if is_split or name in self._macros else name for name in parameter_names(function.parameters)]
        self._parameters.setdefault(function.name, set()).add(tuple(names))

    def _drop_doubtful(self, conditional: set[str], spelled: Counter[str]) -> None:
        """A definition under an `#if` may be skipped, and the kernel defined by a macro."""
        if conditional:
            bodies = [body for source in self._sources for _, body in directives.macro_bodies(source)]
            mentions = Counter(word for text in (*self._codes, *bodies) for word in lexer.words(text))
            pastes = any("##" in body for body in bodies)
            for name in conditional:
                if pastes or mentions[last := name.rpartition("::")[2]] > spelled[last]:
                    self._parameters[name].clear()

    def qualified(self, symbol: str) -> str:
        """The C++ name of a kernel that has C linkage."""
        names = self._by_last_name.get(symbol, [])
        return names[0] if len(names) == 1 else symbol

    def parameter_names(self, name: str, count: int) -> tuple[str | None, ...]:
        lists = [names for names in self._parameters.get(name.partition("<")[0], ()) if len(names) == count]
        return lists[0] if len(lists) == 1 else (None,) * count


def kernel(symbol: str, entry: Entry, name: str | None, probe: str | None, guesses: Guesses) -> Kernel:
    """`probe` is the symbol that `signature_of(name)` was lowered to, where there is one."""
    found = from_symbol(symbol, entry)
    if found.name == symbol and name:
        found = found._replace(name=name.strip().removeprefix("&"))
    inner = re.search(r"jitcache_signature<(void ?\(.*\))>", demangle(probe or ""))
    types = (split_function(inner[1]) or ("", []))[1] if inner else []
    count = len(entry.sizes)
    described = found.params
    if len(types) == 2 * count:
        materials = ("struct" if text.endswith("jitcache_struct") else text for text in types[count:])
        described = tuple(
            params.describe(text, size, None, material)
            for text, material, size in zip(types[:count], materials, entry.sizes, strict=True)
        )
    names = guesses.parameter_names(found.name, count)
    return found._replace(params=tuple(p._replace(name=label) for p, label in zip(described, names, strict=True)))
