"""Reading the declarations in the C that nvcc's front end lowers a source to.

`*.cudafe1.gpu` has the kernels, the variables and the types that they need. `*.cudafe1.stub.c` has each kernel's
mangled signature, even under `extern "C"`. Both are undocumented, so whatever cannot be read is left unknown.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from jitcache.core.cxx.type_names import split_commas
from jitcache.core.cxx.types import SCALARS
from jitcache.core.fork import cached_property
from jitcache.toolchain.binary.demangle import demangle, split_function
from jitcache.toolchain.cxx.brackets import closing
from jitcache.toolchain.cxx.lexer import LETTER

# The text can have many megabytes, and a search is much quicker when its pattern starts with a literal.
_ATTRIBUTE = re.compile(r"__attribute__\s*\(\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)\)")
_KERNEL = re.compile(r"__global__ (?<!\w__global__ )[^\n;]*?\bvoid\s+([\w$]+)\(")
_STUB = re.compile(r"__device_stub_(_Z\w+)\(")
_VARIABLE = re.compile(r"\n(?:static|extern)? *(?:__device__|__constant__) (?:__\w+__ | )*([^;=\n]+)[;=]")
_DEFINITION = re.compile(r"\n(?:#pragma pack\((?P<pack>\d*)\)|(?P<tag>(?:struct|union|enum) [\w$]+) \{|typedef )")
_BOUNDS = r"(?:\[\d*\])*"
#: Such as `const float *x[2]`, `float (*rows)[4]` and `float (*function)(int)`.
_DECLARATOR = re.compile(
    rf"(?P<type>[^(\[]+?)(?P<inner>\([(*\w\s]*?)?(?<!{LETTER})(?P<name>{LETTER}+)(?P<bounds>{_BOUNDS})"
    r"(?P<rest>(?:\)|\((?!\*)).*)?",
    re.DOTALL,
)
#: The keywords of C's own arithmetic types, which in the table are those with a vector form or a name of several words.
_BUILT_IN = {"void"}.union(*(name.split() for name, scalar in SCALARS.items() if scalar.vector or " " in name))
_QUALIFIERS = {"const", "volatile", "__restrict__"}
_FUNCTION_POINTER = "void (*)()"
_MAX_TYPEDEFS = 50


class Declarator(NamedTuple):
    """A parameter, a member or a variable, with its typedefs expanded."""

    name: str
    #: A type as the demangler spells it, a keyword with its tag as in `struct _Z5Point`, or "?" if it is not known.
    base: str
    #: The qualifiers and the stars that follow the base. A pointer to an array counts as one to its items.
    suffix: str = ""
    bounds: tuple[int, ...] = ()

    @property
    def is_pointer(self) -> bool:
        return "*" in self.suffix

    @property
    def has_struct_base(self) -> bool:
        return self.base.startswith(("struct ", "union "))


class Definition(NamedTuple):
    """The definition of a struct, a union, an enum or a typedef."""

    #: From its keyword to its semicolon.
    text: str
    #: The argument of the `#pragma pack` that is in force.
    pack: str


class LoweredC:
    """The declarations in the text of one pass's `cudafe1.gpu` and `cudafe1.stub.c` files."""

    def __init__(self, gpu: str, stub: str) -> None:
        #: The device code, with no directive but `#pragma pack`.
        self.text = re.sub(r"\n#(?!pragma pack).*", "", "\n" + gpu)
        # A parameter that the kernel assigns to, or takes the address of, is wrapped in a macro.
        self.text = re.sub(r"__val_param(?<!\w__val_param)(?:ref)?\(([^()]*)\)", r"\1", self.text)
        #: The symbol of each kernel that is defined here, with the text of its parameters.
        self.kernels: dict[str, list[str]] = {}
        demangled = set()
        for match in _KERNEL.finditer(self.text):
            demangled.add(demangle(match[1]))
            end = closing(self.text, match.end() - 1)
            if self.text[end + 1 : end + 200].lstrip().startswith("{"):
                self.kernels[match[1]] = split_commas(_ATTRIBUTE.sub(" ", self.text[match.end() : end]))
        #: The stubs of the kernels that have C linkage, by their symbols.
        self._stubs: dict[str, list[tuple[str, list[str]]]] = {}
        for signature in set(map(demangle, _STUB.findall(stub))) - demangled:
            if function := split_function(signature):
                self._stubs.setdefault(function[0].rpartition("::")[2], []).append(function)

    def cxx_signature(self, symbol: str) -> tuple[str, list[str] | None]:
        """A kernel's C++ name, and the C++ types of its parameters if those can be found."""
        own = split_function(demangle(symbol))
        functions = [own] if own else self._stubs.get(symbol, [])
        matching = [function for function in functions if len(function[1]) == len(self.kernels[symbol])]
        return matching[0] if len(matching) == 1 else (own[0] if own else symbol, None)

    @cached_property
    def definitions(self) -> dict[str, Definition]:
        """Each definition, in order, by its typedef name or by its keyword and its tag."""
        text, pack, found = self.text, "", {}
        for match in _DEFINITION.finditer(text):
            if match["pack"] is not None:
                pack = match["pack"]
                continue
            end = text.index(";", closing(text, match.end() - 1) if match["tag"] else match.end())
            declaration = text[match.start() + 1 : end]
            name = match["tag"] or declaration.rpartition(" ")[2]
            if not (match["tag"] or name.isidentifier()):  # CuTe has thousands of typedefs, so the pattern comes last.
                declarator = _DECLARATOR.fullmatch(_ATTRIBUTE.sub("", declaration).strip())
                name = declarator["name"] if declarator else "?"
            found[name] = Definition(declaration + ";", pack)
        return found

    def declarator(self, text: str, depth: int = 0) -> Declarator:
        """Read the declaration of one name. `depth` counts the typedefs that have been expanded."""
        match = _DECLARATOR.fullmatch(_ATTRIBUTE.sub("", text).strip())
        if match is None:
            return Declarator("", "?")
        name, spelled, inner, rest = match["name"], match["type"], match["inner"] or "", match["rest"] or ""
        bounds = tuple(map(int, re.findall(r"\d+", match["bounds"])))
        if inner or rest:
            is_pointer = re.fullmatch(r"\(\*[\w\s]*", inner)
            if is_pointer and rest.startswith(")("):
                return Declarator(name, _FUNCTION_POINTER, bounds=bounds)
            if not (is_pointer and re.fullmatch(rf"\){_BOUNDS}", rest)):
                return Declarator(name, "?")
            spelled += "*"
        specifiers, star, stars = spelled.partition("*")
        words = [word for word in specifiers.split() if word not in _QUALIFIERS]
        if words[:1] == ["signed"] and words != ["signed", "char"]:  # The C library's typedefs spell it out.
            words = words[1:] or ["int"]
        base, suffix = " ".join(words), star + stars
        if "const" in specifiers.split():
            suffix = " const" + suffix
        if base in SCALARS and base != SCALARS[base].name:  # Such as `__nv_bool`, which is a typedef of `char` here.
            return Declarator(name, SCALARS[base].name, suffix, bounds)
        if base.startswith(("struct ", "union ", "enum ")) or (words and _BUILT_IN.issuperset(words)):
            return Declarator(name, base, suffix, bounds)
        if base in self.definitions and depth < _MAX_TYPEDEFS:
            meaning = self.declarator(self.definitions[base].text[len("typedef ") : -1], depth + 1)
            if not star:
                return Declarator(name, meaning.base, meaning.suffix + suffix, bounds + meaning.bounds)
            if meaning.base != _FUNCTION_POINTER:
                return Declarator(name, meaning.base, meaning.suffix + suffix, bounds)
        return Declarator(name, base if base in SCALARS else "?", suffix, bounds)

    def members(self, struct: str) -> tuple[list[Declarator], bool]:
        """A struct's members, and whether each has an address and a name: none is a bit field or in an inner scope."""
        body = _ATTRIBUTE.sub("", self.definitions[struct].text).partition("{")[2].rpartition("}")[0]
        statements = (text.partition(":")[0] for text in re.split("[;{}]", body) if text.strip())
        return list(map(self.declarator, statements)), ":" not in body and "{" not in body

    def changing_variables_in_use(self) -> list[str]:
        """The symbols of the device variables that can change, and that some function or initialiser names."""
        declared: Counter[str] = Counter()
        for text in _VARIABLE.findall(self.text):
            declarator = self.declarator(text)
            # The front end also lists some empty parameter packs, with a type that it never defines.
            is_pack = (found := re.search(r"\b__T\d+(?= \w)", text)) and found[0] not in self.definitions
            if not is_pack and ("const" not in declarator.suffix.rpartition("*")[2] or "volatile" in text):
                declared[declarator.name or "?"] += 1
        return [name for name, count in declared.items() if name == "?" or self._uses(name) != count]

    def _uses(self, symbol: str) -> int:
        return len(re.findall(rf"{re.escape(symbol)}(?<![\w$]{re.escape(symbol)})(?![\w$])", self.text))

    def variables(self, symbols: Collection[str]) -> dict[str, str]:
        """The text that declares each of these device variables."""
        texts = _VARIABLE.findall(self.text) if symbols else ()
        named = ((symbol, text) for text in texts for symbol in re.findall(r"[\w$]+", text) if symbol in symbols)
        return {symbol: text for symbol, text in named if self.declarator(text).name == symbol}
