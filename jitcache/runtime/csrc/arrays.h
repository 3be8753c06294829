/* Checking array arguments and taking their addresses. */
#pragma once

#include <string.h>

#include "streams.h"

static int takes_element(const ParamRule *rule, uint64_t element)
{
    return element < 64 && (rule->elements >> element & 1);
}

/* Whether the dtype of `array` fits. The last dtype is remembered, since most calls repeat it. */
static int takes_dtype(const ParamRule *rule, PyObject *array)
{
    static PyObject *last_dtype;
    static uint64_t last_element;
    uint64_t element = last_element;
    PyObject *dtype = PyObject_GetAttr(array, name_dtype);
    if (!dtype)
        return 0;
    if (dtype != last_dtype) {
        PyObject *found = PyDict_GetItemWithError(dtype_bits, dtype);
        Py_XINCREF(found);
        if (!found && !PyErr_Occurred() && (found = PyObject_CallOneArg(element_bit_of, dtype))) {
            if (PyDict_GET_SIZE(dtype_bits) < MAX_DTYPES && PyDict_SetItem(dtype_bits, dtype, found) < 0)
                Py_CLEAR(found);
        }
        if (!take_unsigned(found, &element)) {
            Py_DECREF(dtype);
            return 0;
        }
        PyObject *previous = last_dtype;
        last_dtype = dtype;
        last_element = element;
        dtype = previous;
    }
    Py_XDECREF(dtype);
    return takes_element(rule, element);
}

/* Returns the number of elements, or 0 if they are not in C order with no gaps. */
static int64_t contiguous_count(const DLTensor *tensor)
{
    int64_t count = 1;
    for (int axis = tensor->ndim - 1; axis >= 0; axis--) {
        if (tensor->strides && tensor->shape[axis] != 1 && tensor->strides[axis] != count)
            return 0;
        count *= tensor->shape[axis];
    }
    return count;
}

/* Whether a tensor's memory holds its values. It does not if the tensor is lazily negated, which DLPack omits. */
static int holds_its_values(const Reader *reader, PyObject *tensor)
{
    if (reader->negation) {
        const uint64_t *object = ((const uint64_t **)tensor)[reader->object_index];
        return !(object[reader->keys_index] & reader->negation);
    }
    PyObject *negated = PyObject_CallMethodNoArgs(tensor, name_is_neg);
    int plain = negated == Py_False;
    Py_XDECREF(negated);
    return plain;
}

static int read_tensor(Call *call, const ParamRule *rule, const Reader *reader, PyObject *value, uint64_t *address)
{
    DLTensor tensor;
    if (reader->exchange->describe(value, &tensor) || tensor.device_type != DL_CUDA || tensor.device_id != call->device)
        return 0;
    *address = (uintptr_t)tensor.data + tensor.byte_offset;
    if (rule->check) {
        if (tensor.code >= DL_CODES || tensor.lanes != 1 || !contiguous_count(&tensor) ||
            !holds_its_values(reader, value))
            return 0;
        if (!takes_element(rule, dlpack_bits[tensor.code][tensor.bits / 8]))
            return 0;
    }
    if (call->last_asked == reader)
        return 1;
    void *stream;
    call->last_asked = reader;
    call->stream_chosen = 1;
    return !reader->exchange->current_stream(DL_CUDA, call->device, &stream) && use_stream(call, (uintptr_t)stream);
}

static int read_cupy(Call *call, const ParamRule *rule, const Reader *reader, PyObject *value, uint64_t *address)
{
    uint64_t device;
    PyObject *memory = PyObject_GetAttr(value, name_data);
    int ok = memory && take_unsigned(PyObject_GetAttr(memory, name_ptr), address) &&
             take_unsigned(PyObject_GetAttr(memory, name_device_id), &device) && device == (uint64_t)call->device;
    Py_XDECREF(memory);
    if (!ok || (rule->check && !(attribute_is(value, name__c_contiguous, Py_True) && takes_dtype(rule, value))))
        return 0;
    if (call->last_asked == reader)
        return 1;
    call->last_asked = reader;
    return use_library_stream(call, &cupy, name_cupy);
}

/* Reads an allocation's address. It does not say which device it is on, so the driver is asked if it is reachable. */
static int read_memory(const ParamRule *rule, PyObject *memory, uint64_t *address)
{
    uint64_t seen;
    if (!take_unsigned(PyNumber_Index(memory), address))
        return 0;
    if (!rule->check)
        return 1;
    int status = driver.pointer_attribute(&seen, CU_POINTER_ATTRIBUTE_DEVICE_POINTER, *address);
    return status == CUDA_SUCCESS && seen == *address;
}

/* Memory with no stream of its own is used on the default stream, unless the caller passed a stream. */
static int use_default_stream(Call *call)
{
    return call->stream_given || use_stream(call, 0);
}

static int read_gpuarray(Call *call, const ParamRule *rule, const Reader *reader, PyObject *value, uint64_t *address)
{
    PyObject *memory = PyObject_GetAttr(value, name_gpudata);
    int ok = memory && read_memory(rule, memory, address);
    Py_XDECREF(memory);
    if (ok && rule->check) {
        PyObject *flags = PyObject_GetAttr(value, name_flags);
        ok = flags && attribute_is(flags, name_forc, Py_True) && takes_dtype(rule, value);
        Py_XDECREF(flags);
    }
    if (!ok || reader->detail != Py_True) /* PyCUDA's GPUArray has no stream_state. */
        return ok && use_default_stream(call);
    uint64_t handle;
    PyObject *state = PyObject_GetAttr(value, name_stream_state);
    PyObject *stream = state ? PyObject_GetAttr(state, name_stream) : NULL;
    if (stream == Py_None)
        ok = use_default_stream(call) && !(call->stream && PyObject_SetAttr(state, name_untracked, Py_True));
    else
        ok = stream && stream_of(stream, &handle) && use_stream(call, handle);
    Py_XDECREF(state);
    Py_XDECREF(stream);
    return ok;
}

/* Checks an array of any kind, and writes its address to `out`. */
static int read_array(Call *call, const ParamRule *rule, const Reader *reader, PyObject *value, void *out)
{
    uint64_t address = 0;
    int ok = 0;
    if (reader->kind == READ_TENSOR)
        ok = read_tensor(call, rule, reader, value, &address);
    else if (reader->kind == READ_CUPY)
        ok = read_cupy(call, rule, reader, value, &address);
    else if (reader->kind == READ_GPUARRAY)
        ok = read_gpuarray(call, rule, reader, value, &address);
    else if (reader->kind == READ_ALLOCATION)
        ok = read_memory(rule, value, &address) && use_default_stream(call);
    memcpy(out, &address, 8);
    return ok && address && !(address & (rule->alignment - 1));
}
