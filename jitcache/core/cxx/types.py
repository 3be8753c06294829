"""The one table of C++ types: their spellings, sizes and NumPy dtypes on 64-bit Linux."""

import os
from typing import Literal, NamedTuple

#: How a Python value converts to a type. `Param` explains the values.
Kind = Literal[
    "signed", "unsigned", "bool", "float", "pointer", "struct", "unknown", "text", "sequence", "optional", "tuple"
]
#: The kinds that only a host function has. The size of such a value depends on its content.
CONTAINERS = ("text", "sequence", "optional", "tuple")

POINTER_SIZE = 8
#: On Arm, `char` and `wchar_t` are unsigned.
_CHARACTER: Kind = "unsigned" if os.uname().machine == "aarch64" else "signed"
_U = "u" if _CHARACTER == "unsigned" else ""


class ScalarType(NamedTuple):
    """A built-in arithmetic type, or one of the toolkit's floating-point types."""

    #: As the demangler spells it.
    name: str
    #: How a Python value converts when the type is passed by value.
    kind: Kind
    size: int
    #: The name of the NumPy or ml_dtypes dtype with the same bits, if there is one.
    dtype: str | None
    #: Its characters in a format of the `struct` module.
    format_chars: str = ""
    #: Its spellings in the C that nvcc lowers a source to.
    aliases: tuple[str, ...] = ()
    #: Its vector types are called this, followed by the number of lanes.
    vector: str | None = None
    #: What `tools.dtype_to_ctype` calls it, where PyCUDA's spelling is not `name`.
    pycuda_name: str | None = None
    #: The toolkit's header that declares it, if it is not built in.
    header: str | None = None


#: Where several types have one dtype, the first is the one that stands for the dtype.
SCALAR_TYPES = (
    ScalarType("bool", "bool", 1, "bool", "?", ("__nv_bool",)),
    ScalarType("signed char", "signed", 1, "int8", "b", vector="char"),
    ScalarType("unsigned char", "unsigned", 1, "uint8", "B", vector="uchar"),
    ScalarType("short", "signed", 2, "int16", "h", vector="short"),
    ScalarType("unsigned short", "unsigned", 2, "uint16", "H", vector="ushort"),
    ScalarType("int", "signed", 4, "int32", "i", vector="int"),
    ScalarType("unsigned int", "unsigned", 4, "uint32", "I", ("unsigned",), "uint", "unsigned"),
    ScalarType("long", "signed", 8, "int64", "ln", vector="long"),
    ScalarType("unsigned long", "unsigned", 8, "uint64", "LN", vector="ulong"),
    ScalarType("long long", "signed", 8, "int64", "q", vector="longlong"),
    ScalarType("unsigned long long", "unsigned", 8, "uint64", "Q", vector="ulonglong"),
    ScalarType("__int128", "signed", 16, None, aliases=("__int128_t",)),
    ScalarType("unsigned __int128", "unsigned", 16, None, aliases=("__uint128_t",)),
    ScalarType("char", _CHARACTER, 1, f"{_U}int8"),
    ScalarType("char8_t", "unsigned", 1, "uint8"),
    ScalarType("std::byte", "unsigned", 1, "uint8"),
    ScalarType("cuda::std::byte", "unsigned", 1, "uint8"),
    ScalarType("char16_t", "unsigned", 2, "uint16"),
    ScalarType("char32_t", "unsigned", 4, "uint32"),
    ScalarType("wchar_t", _CHARACTER, 4, f"{_U}int32"),
    ScalarType("float", "float", 4, "float32", "f", vector="float"),
    ScalarType("double", "float", 8, "float64", "d", vector="double"),
    ScalarType("__half", "float", 2, "float16", "e", header="cuda_fp16.h"),
    ScalarType("__nv_bfloat16", "float", 2, "bfloat16", header="cuda_bf16.h"),
    # No Python number converts to the rest. They are in the table as the elements of arrays.
    ScalarType("_Float16", "unknown", 2, "float16"),
    ScalarType("__nv_fp8_e4m3", "struct", 1, "float8_e4m3fn", header="cuda_fp8.h"),
    ScalarType("__nv_fp8_e5m2", "struct", 1, "float8_e5m2", header="cuda_fp8.h"),
    ScalarType("__nv_fp8_e8m0", "struct", 1, "float8_e8m0fnu", header="cuda_fp8.h"),
)

#: Each type under its name and under its aliases.
SCALARS = {spelling: scalar for scalar in SCALAR_TYPES for spelling in (scalar.name, *scalar.aliases)}

#: The name of an integer type, by its size and whether it is signed.
INTEGERS = {
    (scalar.size, scalar.kind == "signed"): scalar.name
    for scalar in reversed(SCALAR_TYPES)
    if scalar.kind in ("signed", "unsigned")
}

#: Other libraries' floating-point types, which are structs round an integer, with the dtype that each holds.
WRAPPED_FLOATS = {
    **dict.fromkeys(("c10::Half", "cutlass::half_t", "Eigen::half", "__half_raw", "__half2_raw"), "float16"),
    **dict.fromkeys(
        ("c10::BFloat16", "cutlass::bfloat16_t", "Eigen::bfloat16", "__nv_bfloat16_raw", "__nv_bfloat162_raw"),
        "bfloat16",
    ),
    **{f"c10::Float8_{form}": f"float8_{form}" for form in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")},
    "cutlass::float_e4m3_t": "float8_e4m3fn",
    "cutlass::float_e5m2_t": "float8_e5m2",
    "cutlass::float_ue8m0_t": "float8_e8m0fnu",
    "cutlass::tfloat32_t": "float32",
}

#: The element of CUDA's vector types, by their name without the lanes: `uint` for `uint4`.
VECTOR_ELEMENTS = {scalar.vector: scalar for scalar in SCALAR_TYPES if scalar.vector}

#: The C++ type that stands for each dtype in a template's arguments, with the header that declares it.
TYPES_BY_DTYPE = {
    **{scalar.dtype: (scalar.name, scalar.header) for scalar in reversed(SCALAR_TYPES) if scalar.dtype},
    "complex64": ("cuda::std::complex<float>", "cuda/std/complex"),
    "complex128": ("cuda::std::complex<double>", "cuda/std/complex"),
}
