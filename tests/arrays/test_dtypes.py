"""The dtypes of vector types, and the C++ names of dtypes."""

import numpy as np
import pytest
import standin

from jitcache import UsageError, gpuarray, tools


@standin.isolated
def test_registering_dtypes():
    point = np.dtype([("u", "f4"), ("v", "i4")])
    tools.register_dtype(point, "Point")
    assert tools.get_or_register_dtype(["Point", "point_t"], point) == tools.get_or_register_dtype("point_t") == point
    assert (tools.dtype_to_ctype(point), tools.get_or_register_dtype("float")) == ("Point", np.float32)
    for action in (lambda: tools.register_dtype(point, "Again"), lambda: tools.get_or_register_dtype("float", point),
                   lambda: tools.get_or_register_dtype("Unheard")):  # fmt: skip
        with pytest.raises(UsageError):
            action()


def test_the_built_in_names_are_pycudas():
    names = {
        "?": "bool", "i1": "signed char", "u1": "unsigned char", "i2": "short", "u2": "unsigned short", "i4": "int",
        "u4": "unsigned", "i8": "long", "u8": "unsigned long", "f2": "__half", "f4": "float", "f8": "double",
        "c8": "pycuda::complex<float>", "c16": "pycuda::complex<double>",
    }  # fmt: skip
    for dtype, name in names.items():
        assert (tools.dtype_to_ctype(dtype), tools.get_or_register_dtype(name)) == (name, np.dtype(dtype))


def test_vector_types():
    vec = gpuarray.vec
    assert (vec.uchar3, vec.longlong1) == (np.dtype([(field, "u1") for field in "xyz"]), np.dtype([("x", "i8")]))
    assert (tools.dtype_to_ctype(vec.ulonglong2), tools.get_or_register_dtype("ulonglong2")) == ("ulong2", vec.ulong2)
    assert len(vars(vec)) == 2 * 12 * 4


@pytest.mark.parametrize(
    ("text", "declarator", "item"),
    [
        ("const float *__restrict__ x", "float *x", "P"),
        ("unsigned  int n /* how many */", "unsigned n", "I"),
        ("double const table[4]", "double *table", "P"),
        ("pycuda::complex<float> z", "pycuda::complex<float> z", "F"),
    ],
)
def test_parse_c_arg(text, declarator, item):
    assert (tools.parse_c_arg(text).declarator(), tools.get_arg_type(text)) == (declarator, item)


@pytest.mark.parametrize("text", ["", "float", "unsigned int", "float **x", "nonsense x"])
def test_parse_c_arg_refuses(text):
    with pytest.raises(ValueError, match=r"type and a name|nonsense"):
        tools.parse_c_arg(text)
