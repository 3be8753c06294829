/* Choosing a template's instance.
 *
 * Only Python deduces. Here, a call is reduced to a key that holds all that launch/deduction.py would look at, so
 * calls with equal keys get the same instance. The item for a shape of call goes on with its sites, its table of
 * instances, and whether those were chosen among the built ones.
 */
#pragma once

#include "arrays.h"
#include "shapes.h"

/* The words of a key for values that are not arrays. Those of arrays are never negative. */
enum { KEY_NONE = -1, KEY_BOOL = -2, KEY_INT = -3, KEY_LONG = -4, KEY_FLOAT = -5, KEY_NUMPY = -6 };

/* Takes a step from a struct's value to a field. It steals the reference to `value`, and returns a new one or NULL. */
static PyObject *field_of(PyObject *value, PyObject *step)
{
    PyObject *name = PyTuple_GET_ITEM(step, 0), *field = NULL;
    const Reader *reader;
    if (PyDict_CheckExact(value))
        field = Py_XNewRef(PyDict_GetItemWithError(value, name));
    else if (is_sequence(value))
        field = item_of(value, PyLong_AsSsize_t(PyTuple_GET_ITEM(step, 1)));
    else if ((reader = reader_for(value)) && reader->kind == READ_ATTRIBUTES)
        field = PyObject_GetAttr(value, name);
    Py_DECREF(value);
    return field;
}

static int word_of_geometry(const Geometry *geometry, long aspect, long axis, int64_t *word)
{
    if (aspect == ASPECT_RANK)
        *word = geometry->ndim;
    else if (aspect == ASPECT_EXTENT && axis < geometry->ndim)
        *word = geometry->shape[axis];
    else if (aspect == ASPECT_LENGTH)
        return (*word = contiguous_count(geometry->ndim, geometry->shape, geometry->strides, 0)) != 0;
    else if (aspect == ASPECT_LAYOUT && contiguous_count(geometry->ndim, geometry->shape, NULL, 0))
        *word = contiguous_count(geometry->ndim, geometry->shape, geometry->strides, 0) != 0;
    else
        return 0;
    return 1;
}

static int word_of_array(Described *described, const Reader *reader, PyObject *array, long aspect, long axis,
                         int64_t *word)
{
    Geometry geometry;
    uint64_t element = NO_ELEMENT;
    if (reader->kind == READ_TENSOR) {
        DLTensor storage;
        const DLTensor *tensor = describe(described, reader, array, &storage);
        if (!tensor)
            return 0;
        if (described && tensor == &storage && described->count < MAX_DESCRIBED) {
            described->objects[described->count] = array;
            described->tensors[described->count++] = storage;
        }
        if (aspect != ASPECT_ELEMENT)
            return geometry_of_tensor(tensor, &geometry) && word_of_geometry(&geometry, aspect, axis, word);
        element = element_of_tensor(tensor);
    } else if (reader->kind == READ_CUPY || reader->kind == READ_GPUARRAY) {
        if (aspect != ASPECT_ELEMENT)
            return geometry_of_array(array, &geometry) && word_of_geometry(&geometry, aspect, axis, word);
        PyObject *dtype = PyObject_GetAttr(array, name_dtype);
        if (!dtype || !element_of_dtype(dtype, &element))
            element = NO_ELEMENT;
        Py_XDECREF(dtype);
    }
    *word = (int64_t)element;
    return element < OTHER_ELEMENT;
}

/* The key's word for one deduction site. `described` is NULL for a field, which the call does not keep alive. */
static int word_of(Described *described, PyObject *value, long aspect, long axis, int64_t *word)
{
    const Reader *reader;
    if (aspect == ASPECT_EQUALS) {
        int64_t number;
        int ok = PyLong_CheckExact(value) && integer_of(value, &number);
        *word = ok && number == axis;
        return ok;
    }
    if (value == Py_None || PyBool_Check(value) || PyFloat_CheckExact(value)) {
        *word = value == Py_None ? KEY_NONE : PyBool_Check(value) ? KEY_BOOL : KEY_FLOAT;
        return 1;
    }
    if (is_sequence(value) || PyDict_CheckExact(value)) { /* A struct's fields do not show its type. */
        *word = KEY_NONE;
        return 1;
    }
    if (PyLong_CheckExact(value)) {
        int64_t number;
        int ok = integer_of(value, &number);
        *word = INT32_MIN <= number && number <= INT32_MAX ? KEY_INT : KEY_LONG;
        return ok;
    }
    if (!(reader = reader_for(value)))
        return 0;
    if (reader->kind == READ_SIGNED || reader->kind == READ_UNSIGNED || reader->kind == READ_FLOAT) {
        *word = KEY_NUMPY - (reader - readers);
        return 1;
    }
    if (reader->kind == READ_ALLOCATION || reader->kind == READ_ATTRIBUTES) { /* These show no type either. */
        *word = KEY_NONE;
        return 1;
    }
    if (reader->kind != READ_STRIDED)
        return word_of_array(described, reader, value, aspect, axis, word);
    PyObject *array = PyObject_GetAttr(value, name_array);
    int ok = array && (reader = reader_for(array)) && word_of_array(NULL, reader, array, aspect, axis, word);
    Py_XDECREF(array);
    return ok;
}

/* Returns the key of a call, or NULL. Each site is a tuple of an aspect, an argument's position, a path and an axis. */
static PyObject *key_of(Described *described, PyObject *sites, PyObject *const *args, Py_ssize_t count)
{
    int64_t words[MAX_SITES];
    int ok = Py_SIZE(sites) <= MAX_SITES;
    for (Py_ssize_t i = 0; ok && i < Py_SIZE(sites); i++) {
        PyObject **site = PySequence_Fast_ITEMS(PyTuple_GET_ITEM(sites, i));
        Py_ssize_t position = PyLong_AsSsize_t(site[1]);
        PyObject *value = 0 <= position && position < count ? Py_NewRef(args[position]) : NULL;
        for (Py_ssize_t step = 0; value && step < Py_SIZE(site[2]); step++)
            value = field_of(value, PyTuple_GET_ITEM(site[2], step));
        long aspect = PyLong_AsLong(site[0]), has_number = aspect == ASPECT_EXTENT || aspect == ASPECT_EQUALS;
        long axis = has_number ? PyLong_AsLong(site[3]) : 0;
        ok = value && word_of(Py_SIZE(site[2]) ? NULL : described, value, aspect, axis, &words[i]);
        Py_XDECREF(value);
    }
    return ok ? PyBytes_FromStringAndSize((const char *)words, Py_SIZE(sites) * (Py_ssize_t)sizeof *words) : NULL;
}

/* Returns a new reference to the Function for a call. It asks Python the first time that it sees a key. Without a key,
 * it returns NULL and clears `has_key`. A key does not hold all that a choice among built instances may depend on, so
 * `is_among_built` says that a call which the instance does not take must be chosen for again. */
static PyObject *instance_for(PyObject *self, PyObject *const *args, Py_ssize_t count, PyObject *keywords,
                              Described *described, int *has_key, int *is_among_built)
{
    PyObject *dispatch = enabled ? PyObject_GenericGetAttr(self, name__dispatch) : NULL, *instance = NULL;
    PyObject *shape = dispatch && PyList_CheckExact(dispatch) ? find_shape(dispatch, count, keywords) : NULL;
    Py_ssize_t values = count + (keywords ? PyTuple_GET_SIZE(keywords) : 0);
    PyObject *key = shape ? key_of(described, PyTuple_GET_ITEM(shape, 2), args, values) : NULL;
    if ((*has_key = key != NULL)) {
        PyObject *instances = PyTuple_GET_ITEM(shape, 3);
        *is_among_built = PyTuple_GET_ITEM(shape, 4) == Py_True;
        if (!(instance = Py_XNewRef(PyDict_GetItem(instances, key)))) {
            described->count = 0; /* Other threads can change the tensors meanwhile. */
            PyObject *method = PyObject_GetAttr(self, name_instance_for);
            instance = method ? PyObject_Vectorcall(method, args, count, keywords) : NULL;
            if (instance && PyDict_GET_SIZE(instances) < MAX_INSTANCES && PyDict_SetItem(instances, key, instance) < 0)
                Py_CLEAR(instance);
            Py_XDECREF(method);
        }
    }
    Py_XDECREF(key);
    Py_XDECREF(shape);
    Py_XDECREF(dispatch);
    return instance;
}
