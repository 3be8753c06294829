/* The shape of a call is its number of positional arguments, and its keywords in order.
 *
 * Only Python matches arguments with parameters. It keeps what it found for each shape in a list that only grows. Each
 * item is a tuple that starts with the number and the keywords. For a kernel, two bytes objects follow:
 *
 * - An int32 for each parameter: the position of its value among the arguments and then the keywords' values. If that
 *   is negative, its complement is the offset of the default's bytes in this same object.
 * - A byte for each keyword, which says whether it is one of the launch's own.
 */
#pragma once

#include "types.h"

static inline int is_same_name(PyObject *known, PyObject *name)
{
    return known == name || (PyUnicode_CheckExact(name) && !PyUnicode_CHECK_INTERNED(name) &&
                             PyUnicode_GET_LENGTH(name) == PyUnicode_GET_LENGTH(known) && !PyUnicode_Compare(name, known));
}

/* Returns a new reference to the item for a call's shape, or NULL. */
static inline PyObject *find_shape(PyObject *shapes, Py_ssize_t count, PyObject *keywords)
{
    Py_ssize_t named = keywords ? PyTuple_GET_SIZE(keywords) : 0;
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(shapes); i++) {
        PyObject *shape = PyList_GET_ITEM(shapes, i), *known = PyTuple_GET_ITEM(shape, 1);
        Py_ssize_t same = 0;
        if (PyTuple_GET_SIZE(known) != named || PyLong_AsSsize_t(PyTuple_GET_ITEM(shape, 0)) != count)
            continue;
        while (same < named && is_same_name(PyTuple_GET_ITEM(known, same), PyTuple_GET_ITEM(keywords, same)))
            same++;
        if (same == named)
            return Py_NewRef(shape);
    }
    return NULL;
}
