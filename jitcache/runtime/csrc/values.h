/* Converting each argument to its parameter's bytes. The put_ functions write those bytes to `out`. */
#pragma once

#include <math.h>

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
    return rule->conversion >= CONVERT_STRUCT;
}

static inline int put_integer(const ParamRule *rule, int64_t number, void *out)
{
    if (number < rule->minimum || number > rule->maximum) /* The range is empty for a float or a struct. */
        return is_real(rule) && put_float(rule, (double)number, out);
    put_bytes_of((uint64_t)number, rule->size, out);
    return 1;
}

static int put_numpy_number(const ParamRule *rule, const Reader *reader, PyObject *value, void *out)
{
    union { int64_t i; float f; double d; } raw = {0};
    memcpy(&raw, (char *)value + sizeof(PyObject), reader->size);
    int takes_integer = rule->conversion == CONVERT_INTEGER || rule->conversion == CONVERT_POINTER;
    int bit_for_bit = rule->conversion == CONVERT_UNKNOWN || (takes_integer && reader->kind != READ_FLOAT);
    if (reader->size == rule->size && bit_for_bit) {
        memcpy(out, &raw, rule->size);
        return 1;
    }
    if (reader->kind == READ_FLOAT)
        return is_real(rule) && put_float(rule, reader->size == 4 ? raw.f : raw.d, out);
    return rule->conversion != CONVERT_POINTER && numpy_integer_of(reader, value, &raw.i) &&
           put_integer(rule, raw.i, out);
}

/* Copies a buffer that has the parameter's size, and at least `least_axes` axes. For a list, one at most. */
static int put_buffer(const ParamRule *rule, PyObject *value, int least_axes, void *out)
{
    Py_buffer buffer;
    if (PyObject_GetBuffer(value, &buffer, least_axes ? PyBUF_ND : PyBUF_SIMPLE) < 0) /* Both mean C order. */
        return 0;
    int ok = buffer.len == (Py_ssize_t)rule->size && buffer.ndim >= least_axes &&
             (rule->conversion != CONVERT_LIST || buffer.ndim <= 1);
    if (ok)
        memcpy(out, buffer.buf, rule->size);
    PyBuffer_Release(&buffer);
    return ok;
}

/* Copies NumPy data into a struct. An array with no fields and no axes is a plain number, which is left to Python. */
static int put_numpy_struct(const ParamRule *rule, const Reader *reader, PyObject *value, void *out)
{
    PyObject *dtype = PyObject_GetAttr(value, name_dtype);
    int ok = dtype && has_approval(rule, dtype);
    int least_axes = ok && reader->detail == Py_True && attribute_is(dtype, name_names, Py_None);
    Py_XDECREF(dtype);
    return ok && put_buffer(rule, value, least_axes, out);
}

/* Copies the bytes that a call has returned, and steals the reference to them, which may be NULL. */
static int put_result(const ParamRule *rule, PyObject *bytes, void *out)
{
    int ok = bytes && put_buffer(rule, bytes, 0, out);
    Py_XDECREF(bytes);
    return ok;
}

static int put_tensor_map(Call *call, const ParamRule *rule, PyObject *value, void *out)
{
    ParamRule any_array = {.elements = UINT64_MAX, .conversion = CONVERT_POINTER, .alignment = 1};
    any_array.may_write = (rule->is_stored || rule->escapes) && attribute_is(value, name__readonly, Py_False);
    if (PyErr_Occurred() || (rule->is_stored && !any_array.may_write))
        return 0;
    uint64_t now, encoded;
    return read_wrapped_array(call, &any_array, value, &now) &&
           take_unsigned(PyObject_GetAttr(value, name__address), &encoded) && now == encoded &&
           put_result(rule, PyObject_GetAttr(value, name__data), out);
}

static int convert(Call *call, const ParamRule *rule, PyObject *value, void *out);

/* Fills a struct or a list from a dict, a tuple or a list, or else from the attributes in the tuple `names`. */
static int put_members(Call *call, const ParamRule *rule, PyObject *value, PyObject *names, char *out)
{
    int is_list = rule->conversion == CONVERT_LIST, is_dict = PyDict_CheckExact(value);
    Py_ssize_t count = names ? Py_SIZE(names) : is_dict ? PyDict_GET_SIZE(value) : Py_SIZE(value);
    int ok = is_opaque(rule) && rule->members && count == (Py_ssize_t)rule->count && !(is_list && is_dict);
    if (ok)
        memset(out, 0, rule->size);
    for (Py_ssize_t i = 0; ok && i < count; i++) {
        const ParamRule *member = rule + rule->members + (rule->is_repeated ? 0 : i);
        PyObject *item = names     ? PyObject_GetAttr(value, PyTuple_GET_ITEM(names, i))
                         : is_dict ? Py_XNewRef(PyDict_GetItemWithError(value, member->name))
                                   : item_of(value, i);
        ok = item && convert(call, member, item, out + (is_list ? i * member->size : member->offset));
        Py_XDECREF(item);
    }
    return ok;
}

/* Fills a tuple of CuTe's from a flat tuple or list. */
static inline int put_form(Call *call, const ParamRule *rule, PyObject *value, void *out)
{
    for (unsigned i = 0; i < rule->forms && is_sequence(value); i++) {
        const ParamRule *form = rule + rule->members + rule->count + i;
        if (Py_SIZE(value) == (Py_ssize_t)form->count)
            return put_members(call, form, value, NULL, out);
    }
    return 0;
}

/* Fills a struct from a named tuple or a dataclass. Python's answer for its class lists the attributes to read. */
static int put_attributes(Call *call, const ParamRule *rule, PyObject *value, void *out)
{
    if (rule->conversion != CONVERT_STRUCT)
        return 0;
    PyObject *names = PyObject_GetItem(rule->fits, (PyObject *)Py_TYPE(value));
    int ok = names && PyTuple_CheckExact(names) && put_members(call, rule, value, names, out);
    Py_XDECREF(names);
    return ok;
}

/* Writes a container as containers.py does, or an item of one. Returns where it ends, or NULL if that is past `end`. */
static char *put_container(Call *call, const ParamRule *rule, PyObject *value, char *out, const char *end)
{
    int kind = rule->conversion;
    if (kind < CONVERT_TEXT)
        return rule->size <= end - out && convert(call, rule, value, out) ? out + rule->size : NULL;
    Py_ssize_t count = value != Py_None;
    const char *text = NULL;
    if (kind == CONVERT_TEXT && !(PyUnicode_CheckExact(value) && (text = PyUnicode_AsUTF8AndSize(value, &count))))
        return NULL;
    if (kind == CONVERT_SEQUENCE || kind == CONVERT_TUPLE) {
        if (!is_sequence(value) || (rule->count && Py_SIZE(value) != (Py_ssize_t)rule->count))
            return NULL;
        count = Py_SIZE(value);
    }
    if (end - out < (Py_ssize_t)sizeof count + (text ? count + 1 : 0))
        return NULL;
    if (kind != CONVERT_TUPLE)
        out = (char *)memcpy(out, &count, sizeof count) + sizeof count;
    if (text)
        return (char *)memcpy(out, text, (size_t)count + 1) + count + 1;
    for (Py_ssize_t i = 0; out && i < count; i++) {
        PyObject *item = kind == CONVERT_OPTIONAL ? Py_NewRef(value) : item_of(value, i);
        out = item ? put_container(call, rule + rule->members + (kind == CONVERT_TUPLE ? i : 0), item, out, end) : NULL;
        Py_XDECREF(item);
    }
    return out;
}

/* Converts an argument or a field, and writes the rule's size to `out`, or for a container no more than that. */
static int convert(Call *call, const ParamRule *rule, PyObject *value, void *out)
{
    const Reader *reader;
    int ok;
    if (rule->conversion >= CONVERT_TEXT)
        return put_container(call, rule, value, out, (char *)out + rule->size) != NULL;
    if (PyLong_CheckExact(value) || (PyBool_Check(value) && rule->conversion != CONVERT_POINTER)) {
        int64_t number;
        ok = integer_of(value, &number) && put_integer(rule, number, out);
    } else if (PyFloat_CheckExact(value)) {
        return is_real(rule) && put_float(rule, PyFloat_AS_DOUBLE(value), out);
    } else if (value == Py_None) {
        return rule->conversion == CONVERT_POINTER && put_integer(rule, 0, out);
    } else if (PyDict_CheckExact(value) || is_sequence(value)) {
        return put_form(call, rule, value, out) || (!PyErr_Occurred() && put_members(call, rule, value, NULL, out));
    } else if (!(reader = reader_for(value))) {
        return 0;
    } else {
        switch (reader->kind) {
        case READ_SIGNED:
        case READ_UNSIGNED:
        case READ_FLOAT:
            ok = put_numpy_number(rule, reader, value, out);
            break;
        case READ_BYTES:
            ok = (is_opaque(rule) || rule->conversion == CONVERT_VIEW) &&
                 (PyBytes_CheckExact(value) || has_approval(rule, (PyObject *)Py_TYPE(value))) &&
                 put_buffer(rule, value, 0, out);
            break;
        case READ_NUMPY_STRUCT:
            ok = is_opaque(rule) && put_numpy_struct(rule, reader, value, out);
            break;
        case READ_HANDLE:
            call->has_raw_address = 1;
            return (is_opaque(rule) || rule->conversion == CONVERT_INTEGER) &&
                   put_result(rule, PyObject_CallOneArg(reader->detail, value), out);
        case READ_TENSOR_MAP:
            return has_approval(rule, (PyObject *)Py_TYPE(value)) && put_tensor_map(call, rule, value, out);
        case READ_ATTRIBUTES:
            return put_attributes(call, rule, value, out);
        case READ_STRIDED:
            return rule->takes_array && read_wrapped_array(call, rule, value, out);
        default:
            return rule->takes_array && read_array(call, rule, reader, value, 0, out);
        }
    }
    static const uint64_t null;
    if (ok && (rule->may_hold_address || (rule->conversion == CONVERT_POINTER && memcmp(out, &null, 8))))
        call->has_raw_address = 1;
    return ok;
}
