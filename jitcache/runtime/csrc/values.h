/* Converting each argument to its parameter's bytes. The put_ functions write those bytes to `out`. */
#pragma once

#include <math.h>
#include <string.h>

#include "arrays.h"

#if PY_VERSION_HEX < 0x030B0000
#define PyFloat_Pack2(value, out, little) _PyFloat_Pack2(value, (unsigned char *)(out), little)
#endif

static int put_float(const ParamRule *rule, double number, void *out)
{
    float single = (float)number;
    if (rule->size == 8) {
        memcpy(out, &number, 8);
    } else if (rule->size == 4) {
        memcpy(out, &single, 4);
    } else if (rule->conversion == CONVERT_FLOAT) {
        return PyFloat_Pack2(number, out, 1) == 0;
    } else {
        if (!isfinite(single))
            return 0;
        /* Round to float32 with round-to-odd, so that rounding again to bfloat16 gives what rounding once would. */
        uint32_t bits;
        memcpy(&bits, &single, 4);
        if (single != number)
            bits = (bits - (fabs(single) > fabs(number))) | 1;
        uint16_t rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
        memcpy(out, &rounded, 2);
    }
    return 1;
}

static int is_real(const ParamRule *rule)
{
    return rule->conversion == CONVERT_FLOAT || rule->conversion == CONVERT_BFLOAT16;
}

/* Whether the parameter takes raw bytes of its size. */
static int is_opaque(const ParamRule *rule)
{
    return rule->conversion == CONVERT_STRUCT || rule->conversion == CONVERT_UNKNOWN;
}

static inline int put_integer(const ParamRule *rule, int64_t number, void *out)
{
    if (number < rule->minimum || number > rule->maximum) /* The range is empty for a float or a struct. */
        return is_real(rule) && put_float(rule, (double)number, out);
    memcpy(out, &number, 8); /* The byte order is little-endian, so a narrower parameter gets the low bytes. */
    return 1;
}

/* A NumPy number keeps its value right after the object's header. */
static int put_numpy_number(const ParamRule *rule, const Reader *reader, PyObject *value, void *out)
{
    union { uint64_t u; int64_t i; float f; double d; } raw = {0};
    if (rule->conversion == CONVERT_STRUCT)
        return 0;
    memcpy(&raw, (char *)value + sizeof(PyObject), reader->size);
    int takes_integer = rule->conversion == CONVERT_INTEGER || rule->conversion == CONVERT_POINTER;
    int bit_for_bit = is_opaque(rule) || (takes_integer && reader->kind != READ_FLOAT);
    if (reader->size == rule->size && bit_for_bit) {
        memcpy(out, &raw, 8);
        return 1;
    }
    if (reader->kind == READ_FLOAT)
        return is_real(rule) && put_float(rule, reader->size == 4 ? raw.f : raw.d, out);
    if (reader->kind == READ_SIGNED) {
        uint64_t sign = (uint64_t)1 << (8 * reader->size - 1);
        raw.u = (raw.u ^ sign) - sign; /* Sign extension. */
    } else if (raw.i < 0) {
        return 0;
    }
    return rule->conversion != CONVERT_POINTER && put_integer(rule, raw.i, out);
}

/* Copies a buffer that has exactly the parameter's size, and at least `least_axes` axes. */
static int put_buffer(const ParamRule *rule, PyObject *value, int least_axes, void *out)
{
    Py_buffer buffer;
    if (PyObject_GetBuffer(value, &buffer, least_axes ? PyBUF_ND : PyBUF_SIMPLE) < 0) /* Both mean C order. */
        return 0;
    int ok = buffer.len == (Py_ssize_t)rule->size && buffer.ndim >= least_axes;
    if (ok)
        memcpy(out, buffer.buf, rule->size);
    PyBuffer_Release(&buffer);
    return ok;
}

/* Copies NumPy data into a struct. An array with no fields and no axes is a plain number, which is left to Python. */
static int put_numpy_struct(const ParamRule *rule, const Reader *reader, PyObject *value, void *out)
{
    PyObject *dtype = PyObject_GetAttr(value, name_dtype);
    int plain = dtype && attribute_is(dtype, name_hasobject, Py_False) && attribute_is(dtype, name_isnative, Py_True);
    int least_axes = plain && reader->detail == Py_True && attribute_is(dtype, name_names, Py_None);
    Py_XDECREF(dtype);
    return plain && (rule->elements == UINT64_MAX || takes_dtype(rule, value)) &&
           put_buffer(rule, value, least_axes, out);
}

/* Converts one argument. `out` has room for the parameter's size, rounded up to 16 bytes. */
static inline int convert(Call *call, const ParamRule *rule, PyObject *value, void *out, int *is_array)
{
    if (PyLong_CheckExact(value) || (PyBool_Check(value) && rule->conversion != CONVERT_POINTER)) {
        int overflow;
        long long number = PyLong_AsLongLongAndOverflow(value, &overflow);
        return !overflow && put_integer(rule, number, out);
    }
    if (PyFloat_CheckExact(value))
        return is_real(rule) && put_float(rule, PyFloat_AS_DOUBLE(value), out);
    if (value == Py_None)
        return rule->conversion == CONVERT_POINTER && put_integer(rule, 0, out);
    const Reader *reader = reader_for(value);
    if (!reader)
        return 0;
    switch (reader->kind) {
    case READ_SIGNED:
    case READ_UNSIGNED:
    case READ_FLOAT:
        return put_numpy_number(rule, reader, value, out);
    case READ_BYTES:
        return is_opaque(rule) && put_buffer(rule, value, 0, out);
    case READ_NUMPY_STRUCT:
        return rule->conversion == CONVERT_STRUCT && put_numpy_struct(rule, reader, value, out);
    default:
        *is_array = 1;
        return rule->takes_array && read_array(call, rule, reader, value, out);
    }
}
