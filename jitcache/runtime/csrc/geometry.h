/* Reading an array's shape and strides, and writing those of a span or an mdspan, as launch/arrays.py does. */
#pragma once

#include "objects.h"

static int geometry_of_tensor(const DLTensor *tensor, Geometry *geometry)
{
    if (tensor->ndim > MAX_AXES || tensor->lanes != 1 || tensor->bits < 8 || (tensor->ndim && !tensor->strides))
        return 0;
    geometry->ndim = tensor->ndim;
    geometry->itemsize = tensor->bits / 8;
    for (int axis = 0; axis < tensor->ndim; axis++) {
        geometry->shape[axis] = tensor->shape[axis];
        geometry->strides[axis] = tensor->strides[axis];
    }
    return 1;
}

/* Reads an array that has NumPy's attributes. A stride that is negative or splits an element is left to Python. */
static int geometry_of_array(PyObject *array, Geometry *geometry)
{
    uint64_t itemsize = 0, extent = 0, stride = 0;
    PyObject *shape = PyObject_GetAttr(array, name_shape);
    PyObject *strides = shape ? PyObject_GetAttr(array, name_strides) : NULL;
    int ok = strides && PyTuple_CheckExact(shape) && PyTuple_CheckExact(strides) && Py_SIZE(shape) <= MAX_AXES &&
             Py_SIZE(shape) == Py_SIZE(strides) && take_unsigned(PyObject_GetAttr(array, name_itemsize), &itemsize) &&
             itemsize;
    geometry->ndim = ok ? (int)Py_SIZE(shape) : 0;
    geometry->itemsize = (int64_t)itemsize;
    for (int axis = 0; ok && axis < geometry->ndim; axis++) {
        ok = unsigned_of(PyTuple_GET_ITEM(shape, axis), &extent) &&
             unsigned_of(PyTuple_GET_ITEM(strides, axis), &stride) && stride % itemsize == 0;
        geometry->shape[axis] = (int64_t)extent;
        geometry->strides[axis] = (int64_t)(stride / itemsize);
    }
    Py_XDECREF(shape);
    Py_XDECREF(strides);
    return ok;
}

/* Returns the number of elements, or 0 if they do not lie without gaps in C order, or else in Fortran order. */
static int64_t contiguous_count(int ndim, const int64_t *shape, const int64_t *strides, int is_fortran)
{
    int64_t count = 1;
    for (int i = 0; i < ndim; i++) {
        int axis = is_fortran ? i : ndim - 1 - i;
        if ((strides && shape[axis] != 1 && strides[axis] != count) ||
            __builtin_mul_overflow(count, shape[axis], &count))
            return 0;
    }
    return count;
}

/* Returns the number of elements from a tensor's first to its last, with any gaps. */
static int64_t spanned_count(const DLTensor *tensor)
{
    uint64_t count = 1;
    for (int axis = 0; axis < tensor->ndim; axis++) {
        uint64_t extent = (uint64_t)tensor->shape[axis];
        if (!extent)
            return 0;
        count += (extent - 1) * (tensor->strides ? (uint64_t)tensor->strides[axis] : count);
    }
    return (int64_t)count;
}

/* Writes the low `size` bytes of a number. The byte order is little-endian. */
static inline void put_bytes_of(uint64_t number, size_t size, void *out)
{
    if (size == 4)
        memcpy(out, &number, 4);
    else if (size == 8)
        memcpy(out, &number, 8);
    else
        memcpy(out, &number, size);
}

/* Turns an array's geometry into the view's: one axis for a span, and the view's own elements in any case. */
static int convert_geometry(const ParamRule *rule, Geometry *geometry)
{
    int64_t size = rule->element_size;
    if (rule->order == ORDER_SPAN) {
        int64_t bytes = contiguous_count(geometry->ndim, geometry->shape, geometry->strides, 0) * geometry->itemsize;
        geometry->ndim = 1;
        geometry->shape[0] = bytes / size;
        geometry->strides[0] = 1;
        return bytes % size == 0;
    }
    if (geometry->itemsize == size)
        return 1;
    int last = --geometry->ndim; /* That axis must make up each element. */
    if (last < 0 || geometry->strides[last] != 1 || size % geometry->itemsize ||
        geometry->shape[last] != size / geometry->itemsize)
        return 0;
    for (int axis = 0; axis < last; axis++) {
        if (geometry->strides[axis] % geometry->shape[last])
            return 0;
        geometry->strides[axis] /= geometry->shape[last];
    }
    return 1;
}

/* Writes the extents and strides of a view after its pointer. An empty array is left to Python. */
static int put_geometry(const ParamRule *rule, Geometry *geometry, char *out)
{
    const ParamRule *extents = rule + rule->members, *index = extents + rule->count;
    if (!rule->element_size || !convert_geometry(rule, geometry) || geometry->ndim != (int)rule->count)
        return 0;
    memset(out + 8, 0, rule->size - 8);
    int64_t reach = 1, following = 1;
    for (int axis = geometry->ndim - 1; axis >= 0; axis--) {
        int64_t extent = geometry->shape[axis], stride = geometry->strides[axis];
        if (extent == 1)
            stride = following <= index->maximum ? following : 1;
        if (extent < 1 || extent < extents[axis].minimum || extent > extents[axis].maximum || stride < 1 ||
            __builtin_mul_overflow(extent, stride, &following) ||
            __builtin_add_overflow(reach, following - stride, &reach))
            return 0;
        if (extents[axis].size)
            put_bytes_of((uint64_t)extent, index->size, out + extents[axis].offset);
        if (rule->order == ORDER_LAYOUT_STRIDE)
            put_bytes_of((uint64_t)stride, index->size, out + index->offset + axis * index->size);
    }
    if (reach > index->maximum)
        return 0;
    return rule->order == ORDER_LAYOUT_STRIDE ||
           contiguous_count(geometry->ndim, geometry->shape, geometry->strides, rule->order == ORDER_LAYOUT_LEFT);
}
