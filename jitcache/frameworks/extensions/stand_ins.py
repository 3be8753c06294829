"""Writing the header that stands in for torch's, with only the parts that a source's words call for.

A part that is missing makes the compile fail, and never changes what it means. The real headers are then used.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable
from typing import NamedTuple

from jitcache.frameworks.extensions import installation, operators
from jitcache.frameworks.extensions.extension import QUICK_FILE
from jitcache.frameworks.extensions.installation import header
from jitcache.toolchain.cxx import directives, lexer
from jitcache.toolchain.cxx.lexer import Source

FOLDER = QUICK_FILE.parent
MAIN_HEADER = "jitcache_torch.h"
SCOPES = ("torch", "at", "c10", "caffe2", "py", "pybind11")
#: The headers of torch's that the main header stands in for.
REPLACED = (
    *(f"torch/{name}.h" for name in ("extension", "types", "all", "torch", "library", "python", "serialize/tensor")),
    *(f"ATen/{name}.h" for name in ("ATen", "Tensor", "core/Tensor", "Dispatch", "Functions", "Operators")),
    *("ATen/AccumulateType.h", "ATen/OpMathType.h"),
    *(f"ATen/cuda/{name}.h" for name in ("CUDAContext", "CUDAContextLight", "Exceptions")),
    *(f"c10/cuda/CUDA{name}.h" for name in ("Guard", "Stream", "Exception", "Functions")),
    *(f"c10/util/{name}.h" for name in ("Half", "BFloat16", "Exception", "Optional", "ArrayRef")),
    *("c10/core/ScalarType.h", "c10/macros/Macros.h", "pybind11/pybind11.h", "pybind11/stl.h"),
)
#: torch's own headers that a source may include beside those.
LIGHT = ("c10/util/irange.h", "c10/cuda/CUDAMathCompat.h", "torch/version.h")
#: torch's own headers that the main header may include. They need nothing of the rest.
_MACROS, _VERSION = "torch/headeronly/macros/Macros.h", "torch/headeronly/version.h"
_FLOATS = ("Half", "BFloat16", "Float8_e4m3fn", "Float8_e5m2", "Float8_e4m3fnuz", "Float8_e5m2fnuz", "Float8_e8m0fnu")

#: These are cheap, or decide which overload of a C function such as `abs` a call gets.
_ALWAYS = (
    *("cassert", "cfloat", "climits", "cmath", "math.h", "cstddef", "cstdint", "cstdio", "cstdlib", "stdlib.h"),
    *("cstring", "initializer_list", "iosfwd", "type_traits", "utility", "optional"),
)
#: Other headers that torch's bring, each with its commonest names in `std`. Any further name gets all of them.
_STANDARD = {
    "limits": "numeric_limits",
    "algorithm": "min max clamp fill copy sort reverse min_element max_element",
    "array": "array",
    "vector": "vector",
    "tuple": "tuple make_tuple tie get pair make_pair",
    "string_view": "string_view",
    "string": "string to_string",
    "stdexcept": "runtime_error invalid_argument logic_error out_of_range exception",
    "iostream": "cout cerr endl",
    **dict.fromkeys(("atomic", "bitset", "chrono", "complex", "condition_variable", "ctime", "deque"), ""),
    **dict.fromkeys(("forward_list", "functional", "iomanip", "iterator", "list", "map", "memory", "mutex"), ""),
    **dict.fromkeys(("numeric", "queue", "set", "shared_mutex", "sstream", "stack", "thread", "typeindex"), ""),
    **dict.fromkeys(("unordered_map", "unordered_set", "valarray", "variant", "unistd.h"), ""),
}
_MATH = re.compile(
    r"(?:f?abs|a?(?:sin|cos|tan)h?|atan2|exp(?:2|m1)?|log(?:2|10|1p)?|r?sqrt|cbrt|pow|erfc?|ceil|floor|round|trunc|rint"
    r"|fm(?:ax|in|od|a)|hypot|copysign|is(?:nan|inf|finite))f?"
)
_IN_ALWAYS = re.compile(
    r"u?int\d+_t|(?:size|ptrdiff|uintptr|nullopt|nullptr)_t|optional|nullopt|make_optional|move|forward|swap|declval"
    r"|is_(?!sorted|heap|perm|part)\w+|(?:enable_if|conditional|decay|remove_const)(?:_t)?|initializer_list|printf|mem\w{3}"
)
#: The names that the kernels of most sources call, and that are operators too. Only `at::` or a dot asks for those.
_IN_KERNELS = re.compile(rf"{_MATH.pattern}|min|max")


class Usage(NamedTuple):
    """The names in a source and in the user's headers, by how they are used."""

    words: set[str]
    #: After a dot or an arrow, after `std::`, and after one of torch's namespaces.
    members: set[str]
    standard: set[str]
    qualified: set[str]
    #: Before a parenthesis, with none of those.
    called: set[str]
    #: After `using namespace`.
    opened: set[str]
    #: The other names that the code gives torch's namespaces, and the macros that it asks about.
    aliases: set[str]
    tested: set[str]
    #: Whether a device may be given as text.
    has_device_name: bool
    #: The macros that the code defines, without testing whether they exist.
    defined: set[str]
    #: The headers that it includes or asks about.
    headers: set[str]

    @property
    def has_cuda_headers(self) -> bool:
        """Whether it includes one of torch's headers for CUDA."""
        return any("cuda/" in name for name in self.headers.intersection(REPLACED))


def usage(sources: Iterable[Source]) -> Usage:
    sources = list(sources)
    code = "\n".join(text for each in sources for text in (each.code, *dict(directives.macro_bodies(each)).values()))
    tested = {name for each in sources for name in directives.tested_names(each)}
    defined = {directives.macro_name(directive) or "" for each in sources for directive in each.directives}
    headers = [name for each in sources for name in directives.probed_headers(each)]
    headers += (include.name for each in sources for include in directives.includes(each))
    aliases = re.findall(rf"namespace\s+(\w+)\s*=\s*(?:::)?(?:{'|'.join(SCOPES)})\b", code)
    scopes = "|".join((*SCOPES, *aliases))
    return Usage(
        words=lexer.identifiers(code) | tested,
        members=set(re.findall(r"(?:\.|->)\s*(\w+)\s*[(<]", code)),
        standard=set(re.findall(r"std\s*::\s*(\w+)", code)),
        qualified={
            word for chain in re.findall(rf"\b(?:{scopes})((?:\s*::\s*\w+)+)", code) for word in lexer.words(chain)
        },
        called=set(re.findall(r"(?<![\w.:>])(\w+)\s*\(", code)),
        opened={"torch" if name in aliases else name for name in re.findall(r"using\s+namespace\s+(?:::)?(\w+)", code)},
        aliases=set(aliases),
        tested=tested,
        has_device_name=bool(re.search(r'(?:[Dd]evice(?: \w+)?|\.to|TensorOptions)\s*\(\s*"', code)),
        defined=defined - tested,
        headers=set(filter(None, headers)),
    )


@functools.cache
def _own(name: str) -> str:
    return f'#line 1 "{name}"\n' + (FOLDER / name).read_text("utf-8")


def _standard_headers(used: Usage, generated: str, wants_all: bool) -> list[str]:
    names = used.standard | set(re.findall(r"std::(\w+)", generated))
    names |= {"vector"} if "vec" in used.members else set()
    names |= {"string_view"} if "string_view" in generated or "string_view" in used.words else set()
    names |= {"string"} if used.has_device_name or used.members & {"str", "toString"} else set()
    names = {name for name in names if not (_IN_ALWAYS.fullmatch(name) or _MATH.fullmatch(name))}
    if wants_all or "std" in used.opened or names.difference(*(each.split() for each in _STANDARD.values())):
        return list(_STANDARD)
    return [name for name, its in _STANDARD.items() if names.intersection(its.split())]


def _floats(used: Usage) -> list[str]:
    """Those of torch's own floating types that the source may need whole."""
    dispatches = [word for word in used.words if word.startswith("AT_DISPATCH") or word.startswith("ScalarTypeToCPP")]
    chosen = any(not word.endswith(("FLOATING_TYPES", "INTEGRAL_TYPES", "ALL_TYPES", "HALF")) for word in dispatches)
    names = used.words | ({word.removeprefix("k") for word in used.words} if chosen else set())
    names |= {"Half"} if "Float16" in names or re.search("HALF|REDUCED", " ".join(dispatches)) else set()
    names |= {"BFloat16"} if "BF16" in names or "REDUCED" in " ".join(dispatches) else set()
    return [name for name in _FLOATS if name in names or (name == "Half" and "F16" in names)]


def _toolkit_headers(used: Usage, floats: list[str], has_other_headers: bool) -> list[str]:
    """The lines that include what torch's headers bring of CUDA's and Python's."""

    def mentions(pattern: str) -> bool:
        return bool(re.search(rf"(?m)^(?:{pattern})", words))

    words = "\n".join(used.words)
    in_kernels = {
        "cuda.h": has_other_headers or mentions(r"CU[A-Za-z_]|cu[A-Z]"),
        "cuda_fp16.h": has_other_headers or floats or mentions(r"(?:\w*_)?half2?\b|\w*(?:2half|half2|__h[a-z]|_FP16)"),
        "cuda_bf16.h": has_other_headers or "BFloat16" in floats or mentions(r"\w*(?:bfloat16|_BF16)"),
    }
    lines = ["#ifdef __CUDACC__", *(f"#include <{name}>" for name, wanted in in_kernels.items() if wanted), "#endif"]
    if used.has_cuda_headers:
        lines += ["#include <cuda_runtime_api.h>", "#include <cuda.h>"]
        for prefix, name in (("cublas|CUBLAS|\\w*Blas", "cublas_v2"), ("cublasLt|CUBLASLT|\\w*BlasLt", "cublasLt")):
            lines += [f"#include <{name}.h>"] if mentions(prefix) else []
    return [*lines, "#include <Python.h>"] if mentions(r"_?Py[A-Z_]|PY_") else lines


def _enums() -> str:
    """torch's enums and their constants. Its own headers for them would bring much of the standard library."""
    text = "".join(header(f"torch/headeronly/core/{name}.h") for name in ("DeviceType", "Layout", "MemoryFormat"))
    enums = re.findall(r"(?ms)^enum class .*?^\};\n", text) + re.findall(r"(?m)^constexpr \w+ k\w+ = .*;\n", text)
    types = installation.scalar_types()
    lines = [f"enum class ScalarType : int8_t {{ {', '.join(name for _, name in types)}, Undefined, NumOptions }};"]
    lines += (f"constexpr ScalarType k{name} = ScalarType::{name};" for _, name in types)
    aliases = re.findall(r"(?m)^constexpr auto k\w+ = [\w:]+;", header("torch/csrc/api/include/torch/types.h"))
    for macro, texts in zip(("CPP_TYPES", "TYPE_NAMES"), zip(*types, strict=True), strict=True):
        lines.append(f"#define JITCACHE_SCALAR_{macro} " + ", ".join(f'"{text}"' for text in texts))
    return "\n".join(["namespace c10 {", *enums, *lines, "}", "namespace torch {", *aliases, "}"])


def _dispatch(floats: list[str]) -> str:
    """The maps between dtypes and C++ types, and torch's lists of dtypes to dispatch on."""
    lines = ["namespace c10 {", "template <class> struct CppTypeToScalarType;", "namespace impl {"]
    lines += ["template <ScalarType> struct ScalarTypeToCPPType;"]
    lines += ["template <ScalarType S> using ScalarTypeToCPPTypeT = typename ScalarTypeToCPPType<S>::type; }"]
    for spelled, name in installation.scalar_types():
        if "::" not in spelled or name in floats:
            lines.append(f"template <> struct impl::ScalarTypeToCPPType<k{name}> {{ typedef {spelled} type; }};")
            lines.append(
                f"template <> struct CppTypeToScalarType<{spelled}> : std::integral_constant<ScalarType, k{name}> {{}};"
            )
    text = header("ATen/Dispatch.h")
    names = re.findall(r"#define (AT_DISPATCH_\w*(?:FLOATING|INTEGRAL|ALL)_TYPES\w*)", text)
    return "\n".join([*lines, "}", *(installation.macro(name, text) for name in names if "COMPLEX" not in name)])


def _accumulators() -> str:
    """The types in which torch adds up each real type of 16 bits or more. Any other does not compile."""
    found = re.findall(r"(?m)^(CPU|CUDA)_ACC_TYPE\((\w+), (\w+)\)", header("ATen/AccumulateType.h"))
    lines = ["namespace at {", "template <class, bool> struct JitcacheSum;"]
    for device, name, wider in (each for each in found if not each[1].startswith(("Float8", "half"))):
        lines.append(f"template <> struct JitcacheSum<{name}, {int(device == 'CUDA')}> {{ typedef {wider} type; }};")
    lines.append("template <class T, bool is_cuda> using acc_type = typename JitcacheSum<T, is_cuda>::type;")
    lines.append(
        "template <class T> using opmath_type = std::conditional_t<std::is_arithmetic_v<T>, T, acc_type<T, 1>>;"
    )
    return "\n".join([*lines, "}"])


def _cuda(used: Usage) -> str:
    """Some functions' signatures differ between releases of torch, or need a library's header."""
    check = re.search(r"void c10_cuda_check_implementation\([^;]*;", header("c10/cuda/CUDAException.h"))
    handles = re.findall(r"cublas\w*Handle_t (?:\w+)\([^;]*;", header("ATen/cuda/CUDAContextLight.h"))
    wanted = "\n".join(each for each in handles if each.split()[1].partition("(")[0] in used.words)
    return (
        f"namespace c10::cuda {{ {check[0] if check else ''} }}\nnamespace at::cuda {{ {wanted} }}\n{_own('cuda.hpp')}"
    )


def main_header(used: Usage, *, has_other_headers: bool) -> str:
    """The text of `MAIN_HEADER`. Other headers than the system's may count on all that torch's bring."""
    is_open = used.opened & {"torch", "at"}
    functions = used.qualified | {name for name in used.called if is_open or not _IN_KERNELS.fullmatch(name)}
    members, definitions = operators.declare(used.members, functions)
    floats = _floats(used)
    has_accessors = bool(re.search("[Aa]ccessor|PtrTraits", " ".join(used.words)))
    standard = _standard_headers(used, members + definitions, has_other_headers or has_accessors)
    lines = ["#pragma once", "#pragma GCC system_header", *(f"#include <{name}>" for name in (*_ALWAYS, *standard))]
    lines += (f"#define JITCACHE_HAS_{name}" for name in standard if name in ("vector", "tuple", "string_view"))
    lines += ["#include <ostream>", "#include <limits>"] if floats else []
    lines += ["#include <algorithm>", "#include <iterator>"] if "irange" in used.words else []
    lines += _toolkit_headers(used, floats, has_other_headers)
    lines += (f"#include <{name}>" for name in (_MACROS, _VERSION, *(f"torch/headeronly/util/{x}.h" for x in floats)))
    lines += [_enums(), _own("values.hpp")]
    if has_accessors:
        lines += ["#define JITCACHE_HAS_accessors", "#include <ATen/core/TensorAccessor.h>"]
    pointers = re.findall(r"template <.*>\n  const .* const_data_ptr\(\) const;", header("ATen/core/TensorBase.h"))
    tensor = _own("tensor.hpp").replace("JITCACHE_CONST_DATA_PTR", " ".join(pointers))  # Releases differ in these.
    lines += [tensor.replace("JITCACHE_TENSOR_METHODS", members), definitions]
    if used.words & {"acc_type", "opmath_type"}:
        lines.append(_accumulators())
    if "indexing" in used.words or used.members & {"index", "index_put_"}:
        lines.append(_own("indexing.hpp"))
    if "irange" in used.words:
        lines.append("#include <c10/util/irange.h>")
    if re.search("AT_DISPATCH|CppTypeToScalarType|ScalarTypeToCPP", " ".join(used.words)):
        lines.append(_dispatch(floats))
    if used.has_cuda_headers:
        lines.append(_cuda(used))
    if re.search(r"PYBIND11|TORCH_LIBRARY|\b(?:py|pybind11|Library)\b", " ".join(used.words)):
        lines.append(_own("binding.hpp"))
    return "\n".join(lines)


def headers(main: str) -> tuple[tuple[str, str], ...]:
    """The in-memory headers of a request, given the text of the main one."""
    return ((MAIN_HEADER, main), *((name, f"#include <{MAIN_HEADER}>") for name in REPLACED))


def known_words(main: str) -> set[str]:
    """The words of a main header, and of the headers of torch's that it includes."""
    included = re.findall(r"#include <((?:torch|ATen|c10)/.*)>", main)
    return lexer.identifiers(" ".join([main, *map(header, included)]))
