/* Reading Python objects: the Reader of each type, integers and attributes. */
#pragma once

#include <string.h>

#include "types.h"

static Reader readers[MAX_TYPES];
static int reader_count;
/* These each serve many types, since a program can define any number of them. */
static Reader ctypes_reader;
static const Reader attributes_reader = {.kind = READ_ATTRIBUTES};

/* Asks Python how to read a new type, and remembers the answer. Returns NULL if only Python can read it. */
static const Reader *add_reader(PyTypeObject *type)
{
    if (ctypes_reader.type && PyType_IsSubtype(type, ctypes_reader.type))
        return &ctypes_reader;
    Reader reader = {.type = type};
    PyObject *answer = PyObject_CallOneArg(classify, (PyObject *)type);
    int known = answer && answer != Py_None && PyArg_ParseTuple(answer, "iO", &reader.kind, &reader.detail);
    if (known && reader.kind == READ_BYTES && PyType_Check(reader.detail)) {
        ctypes_reader = (Reader){.type = (PyTypeObject *)Py_NewRef(reader.detail), .kind = READ_BYTES};
        Py_DECREF(answer);
        return &ctypes_reader;
    }
    if (known && reader.kind == READ_ATTRIBUTES) {
        Py_DECREF(answer);
        return &attributes_reader;
    }
    if (known && reader.kind == READ_TENSOR) {
        PyObject *capsule, *bumper;
        unsigned long long test;
        unsigned short *keys = reader.tracer_keys;
        if (PyArg_ParseTuple(reader.detail, "OO(KHHH)(nnnn)nnK", &capsule, &bumper, &test, &keys[0], &keys[1], &keys[2],
                             &reader.storage[0], &reader.storage[1], &reader.storage[2], &reader.storage[3],
                             &reader.object_index, &reader.keys_index, &reader.negation)) {
            *(void **)&reader.has_dispatch_key = (void *)(uintptr_t)test;
            Py_XSETREF(version_bumper, Py_NewRef(bumper));
            reader.exchange = PyCapsule_GetPointer(capsule, "dlpack_exchange_api");
        }
        known = reader.exchange && reader.exchange->major == 1 && reader.exchange->describe;
    } else if (known && PyLong_Check(reader.detail)) {
        reader.size = PyLong_AsSize_t(reader.detail);
    }
    known = known && reader_count < MAX_TYPES;
    if (known) {
        Py_INCREF(type);
        Py_INCREF(reader.detail);
        readers[reader_count++] = reader;
    }
    const Reader *result = known ? &readers[reader_count - 1] : NULL;
    Py_XDECREF(answer);
    return result;
}

static inline const Reader *known_reader_for(PyObject *value)
{
    for (int i = 0; i < reader_count; i++)
        if (readers[i].type == Py_TYPE(value))
            return &readers[i];
    return NULL;
}

static inline const Reader *reader_for(PyObject *value)
{
    const Reader *reader = known_reader_for(value);
    return reader ? reader : add_reader(Py_TYPE(value));
}

/* Reads an int or a bool that fits in 63 bits and a sign. */
static inline int integer_of(PyObject *value, int64_t *out)
{
#if PY_VERSION_HEX >= 0x030C0000
    if (PyUnstable_Long_IsCompact((PyLongObject *)value)) {
        *out = PyUnstable_Long_CompactValue((PyLongObject *)value);
        return 1;
    }
#endif
    int overflow;
    *out = PyLong_AsLongLongAndOverflow(value, &overflow);
    return !overflow;
}

/* Reads an int from 0 to 2**63 - 1. Subclasses of int are left to Python. */
static inline int unsigned_of(PyObject *value, uint64_t *out)
{
    return PyLong_CheckExact(value) && integer_of(value, (int64_t *)out) && (int64_t)*out >= 0;
}

/* Like unsigned_of, but steals the reference to `value`, which may be NULL. */
static int take_unsigned(PyObject *value, uint64_t *out)
{
    int ok = value && unsigned_of(value, out);
    Py_XDECREF(value);
    return ok;
}

/* Reads a NumPy integer that fits in 63 bits and a sign. A NumPy number keeps its value right after its header. */
static int numpy_integer_of(const Reader *reader, PyObject *value, int64_t *out)
{
    uint64_t bits = 0, sign = reader->kind == READ_SIGNED ? (uint64_t)1 << (8 * reader->size - 1) : 0;
    memcpy(&bits, (char *)value + sizeof(PyObject), reader->size);
    *out = (int64_t)((bits ^ sign) - sign);
    return sign || *out >= 0;
}

static int is_sequence(PyObject *value)
{
    return PyTuple_CheckExact(value) || PyList_CheckExact(value);
}

/* Returns a new reference to an item of a tuple or a list, or NULL. A list can change whenever Python code runs. */
static PyObject *item_of(PyObject *sequence, Py_ssize_t index)
{
    return 0 <= index && index < Py_SIZE(sequence) ? Py_NewRef(PySequence_Fast_GET_ITEM(sequence, index)) : NULL;
}

/* Whether Python finds that data of this dtype or class fits the rule. */
static int has_approval(const ParamRule *rule, PyObject *key)
{
    PyObject *verdict = rule->fits ? PyObject_GetItem(rule->fits, key) : NULL;
    Py_XDECREF(verdict);
    return verdict == Py_True;
}

static int attribute_is(PyObject *object, PyObject *name, PyObject *expected)
{
    PyObject *value = PyObject_GetAttr(object, name);
    int same = value == expected;
    Py_XDECREF(value);
    return same;
}
