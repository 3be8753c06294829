/* Checking array arguments and taking their addresses. */
#pragma once

#include "geometry.h"
#include "marks.h"

static int takes_element(const ParamRule *rule, uint64_t element)
{
    return element < 64 && (rule->elements >> element & 1);
}

/* Finds the bit of a dtype, plus RECORD if it is structured. The last is remembered, since most calls repeat it. */
static int element_of_dtype(PyObject *dtype, uint64_t *element)
{
    static PyObject *last_dtype;
    static uint64_t last_element;
    *element = last_element;
    if (dtype == last_dtype)
        return 1;
    PyObject *found = PyDict_GetItemWithError(dtype_bits, dtype);
    Py_XINCREF(found);
    if (!found && !PyErr_Occurred() && (found = PyObject_CallOneArg(element_bit_of, dtype))) {
        if (PyDict_GET_SIZE(dtype_bits) < MAX_DTYPES && PyDict_SetItem(dtype_bits, dtype, found) < 0)
            Py_CLEAR(found);
    }
    if (!take_unsigned(found, element))
        return 0;
    last_element = *element;
    Py_XSETREF(last_dtype, Py_NewRef(dtype));
    return 1;
}

/* Whether the dtype of `array` fits. */
static int takes_dtype(const ParamRule *rule, PyObject *array)
{
    uint64_t element;
    PyObject *dtype = PyObject_GetAttr(array, name_dtype);
    int ok = dtype && element_of_dtype(dtype, &element) &&
             (element & RECORD ? has_approval(rule, dtype) : takes_element(rule, element));
    Py_XDECREF(dtype);
    return ok;
}

static uint64_t element_of_tensor(const DLTensor *tensor)
{
    return tensor->code < DL_CODES && tensor->lanes == 1 ? dlpack_bits[tensor->code][tensor->bits / 8] : NO_ELEMENT;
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

/* Returns a tensor's description from `described`, or else has torch write it to `storage`. NULL if that fails. */
static inline const DLTensor *describe(const Described *described, const Reader *reader, PyObject *value,
                                       DLTensor *storage)
{
    for (int i = 0; described && i < described->count; i++)
        if (described->objects[i] == value)
            return &described->tensors[i];
    return reader->exchange->describe(value, storage) ? NULL : storage;
}

/* Notes the bytes of an array whose address is written to `place`. */
static inline int add_extent(Call *call, const void *place, int64_t bytes, PyObject *array)
{
    if (!call->checks_bounds)
        return 1;
    if (call->uses->extent_count == MAX_PARAMS || bytes < 0)
        return 0;
    call->uses->extents[call->uses->extent_count++] = (Extent){place, bytes, Py_NewRef(array)};
    return 1;
}

/* The same for an array whose bytes are an attribute of `holder`. With no `name`, only its storage can tell. */
static int add_extent_from(Call *call, const void *place, PyObject *holder, PyObject *name, PyObject *array)
{
    uint64_t bytes = 0;
    if (call->checks_bounds && name && !take_unsigned(PyObject_GetAttr(holder, name), &bytes))
        return 0;
    return add_extent(call, place, (int64_t)bytes, array);
}

/* The read_ functions take an array's address and note its stream. `any_strides` lifts the check of contiguity, and
 * `place` is where the address will go. */

ALWAYS_INLINE int read_tensor(Call *call, const ParamRule *rule, const Reader *reader, PyObject *value, int any_strides,
                              Geometry *geometry, uint64_t *address, const void *place)
{
    DLTensor storage;
    const DLTensor *tensor = describe(call->described, reader, value, &storage);
    if (!tensor || tensor->device_type != DL_CUDA || tensor->device_id != call->device)
        return 0;
    *address = (uintptr_t)tensor->data + tensor->byte_offset;
    if (geometry && !geometry_of_tensor(tensor, geometry))
        return 0;
    if (call->check) {
        int64_t count =
            any_strides ? spanned_count(tensor) : contiguous_count(tensor->ndim, tensor->shape, tensor->strides, 0);
        if (!(count || any_strides) || !takes_element(rule, element_of_tensor(tensor)) ||
            !holds_its_values(reader, value) || !add_extent(call, place, count * (tensor->bits / 8), value))
            return 0;
    }
    if (rule->may_write) {
        if (call->uses->tensor_count == MAX_PARAMS)
            return 0;
        call->uses->tensors[call->uses->tensor_count++] = Py_NewRef(value);
    }
    if (call->last_asked == reader)
        return 1;
    for (int i = 0; reader->has_dispatch_key && i < 3; i++)
        if (reader->has_dispatch_key(reader->tracer_keys[i]))
            return 0;
    void *stream;
    call->last_asked = reader;
    call->stream_chosen = 1;
    return !reader->exchange->current_stream(DL_CUDA, call->device, &stream) && use_stream(call, (uintptr_t)stream);
}

static int has_gaps(PyObject *cupy_array)
{
    return !attribute_is(cupy_array, name__c_contiguous, Py_True);
}

static int read_cupy(Call *call, const ParamRule *rule, const Reader *reader, PyObject *value, int any_strides,
                     uint64_t *address)
{
    uint64_t device;
    PyObject *memory = PyObject_GetAttr(value, name_data);
    int ok = memory && take_unsigned(PyObject_GetAttr(memory, name_ptr), address) &&
             take_unsigned(PyObject_GetAttr(memory, name_device_id), &device) && device == (uint64_t)call->device;
    Py_XDECREF(memory);
    if (ok && call->check)
        ok = (any_strides || attribute_is(value, name__c_contiguous, Py_True)) && takes_dtype(rule, value);
    if (!ok)
        return 0;
    if (call->last_asked == reader)
        return 1;
    call->last_asked = reader;
    return use_library_stream(call, &cupy, name_cupy);
}

/* Asks where kernels see an address. `type` is 0 for ordinary host memory, which a GPU with ATS or HMM can reach. */
static int find_memory(uint64_t address, uint64_t *seen, unsigned *type)
{
    int attributes[] = {CU_POINTER_ATTRIBUTE_DEVICE_POINTER, CU_POINTER_ATTRIBUTE_MEMORY_TYPE};
    *seen = *type = 0;
    return driver.pointer_attributes(2, attributes, (void *[]){seen, type}, address) == CUDA_SUCCESS;
}

/* Reads an allocation's address. The driver is asked if it is reachable, unless it is jitcache's, of this context. */
static int read_memory(const Call *call, PyObject *memory, uint64_t *address)
{
    uint64_t context, seen;
    unsigned type;
    const Reader *reader = PyLong_CheckExact(memory) ? NULL : reader_for(memory);
    int is_ours = reader && reader->kind == READ_ALLOCATION && reader->detail == Py_True;
    if (is_ours && take_unsigned(PyObject_GetAttr(memory, name__context_id), &context) && context == call->context)
        return take_unsigned(PyObject_GetAttr(memory, name__pointer), address);
    /* int() would tell a pool that the address has been exported. */
    return !PyErr_Occurred() &&
           take_unsigned(is_ours ? PyObject_GetAttr(memory, name__address) : PyNumber_Index(memory), address) &&
           (!call->check || (find_memory(*address, &seen, &type) && type && seen == *address));
}

/* Memory with no stream of its own is used on the default stream, unless the caller passed a stream. */
static int use_default_stream(Call *call)
{
    return call->stream_given || use_stream(call, 0);
}

/* Uses memory that has a StreamState. A pool and an export must know of work on a stream that is not the memory's. */
static int use_state(Call *call, const ParamRule *rule, PyObject *state, int is_own_stream)
{
    return state && add_use(call, state, rule->may_write) &&
           (!call->stream || is_own_stream || !PyObject_SetAttr(state, name_untracked, Py_True));
}

static int read_allocation(Call *call, const ParamRule *rule, const Reader *reader, PyObject *value, uint64_t *address)
{
    int ok = read_memory(call, value, address) && use_default_stream(call);
    if (!ok || !may_need_order(call))
        return ok;
    if (reader->detail != Py_True)
        return add_use(call, foreign_state, 1);
    PyObject *state = PyObject_GetAttr(value, name_stream_state);
    ok = use_state(call, rule, state, 0);
    Py_XDECREF(state);
    return ok;
}

static int read_gpuarray(Call *call, const ParamRule *rule, const Reader *reader, PyObject *value, int any_strides,
                         uint64_t *address, const void *place)
{
    int is_ours = reader->detail == Py_True;
    PyObject *memory = PyObject_GetAttr(value, is_ours ? name__memory : name_gpudata);
    int ok = memory && read_memory(call, memory, address);
    Py_XDECREF(memory);
    if (ok && is_ours) {
        int64_t bytes = 0;
        PyObject *offset = PyObject_GetAttr(value, name__view_offset);
        ok = offset == Py_None || (offset && PyLong_CheckExact(offset) && integer_of(offset, &bytes));
        *address += (uint64_t)bytes;
        Py_XDECREF(offset);
    }
    if (ok && call->check) { /* Our layout has `forc` and `dtype`, and is quicker to read than the array's properties. */
        PyObject *flags = PyObject_GetAttr(value, is_ours ? name__layout : name_flags);
        ok = flags && (any_strides || attribute_is(flags, name_forc, Py_True)) &&
             takes_dtype(rule, is_ours ? flags : value) &&
             (is_ours ? add_extent_from(call, place, flags, name_end, value)
                      : add_extent_from(call, place, value, any_strides ? NULL : name_nbytes, value));
        Py_XDECREF(flags);
    }
    if (!ok || !is_ours) /* PyCUDA's GPUArray has no stream_state. */
        return ok && use_default_stream(call) && add_use(call, foreign_state, 1);
    uint64_t handle;
    PyObject *state = PyObject_GetAttr(value, name_stream_state);
    PyObject *stream = state ? PyObject_GetAttr(state, name_stream) : NULL;
    if (stream == Py_None)
        ok = use_default_stream(call) && use_state(call, rule, state, 0);
    else
        ok = stream && stream_of(stream, &handle) && use_stream(call, handle) && use_state(call, rule, state, 1);
    Py_XDECREF(state);
    Py_XDECREF(stream);
    return ok;
}

static int read_checked(Call *call, PyObject *value, uint64_t *address, const void *place)
{
    uint64_t bytes;
    call->has_raw_address = 1;
    return PyTuple_GET_SIZE(value) == 3 && unsigned_of(PyTuple_GET_ITEM(value, 0), address) &&
           unsigned_of(PyTuple_GET_ITEM(value, 1), &bytes) &&
           add_extent(call, place, (int64_t)bytes, PyTuple_GET_ITEM(value, 2));
}

/* A null address, which an empty array may have, is left to Python. */
static inline int is_usable(const Call *call, const ParamRule *rule, uint64_t address)
{
    return address && !(call->check && (address & (rule->alignment - 1)));
}

/* Checks an array of any kind, and writes its address to `out`, or for a view, all of the view's bytes. */
static inline int read_array(Call *call, const ParamRule *rule, const Reader *reader, PyObject *value, int any_strides,
                             void *out)
{
    Geometry storage, *geometry = rule->conversion == CONVERT_VIEW ? &storage : NULL;
    uint64_t address = 0;
    int ok = 0;
    any_strides |= geometry != NULL;
    if (reader->kind == READ_TENSOR)
        ok = read_tensor(call, rule, reader, value, any_strides, geometry, &address, out);
    else if (reader->kind == READ_CUPY)
        ok = read_cupy(call, rule, reader, value, any_strides, &address) &&
             add_extent_from(call, out, value, any_strides && has_gaps(value) ? NULL : name_nbytes, value) &&
             (!geometry || geometry_of_array(value, geometry));
    else if (reader->kind == READ_GPUARRAY)
        ok = read_gpuarray(call, rule, reader, value, any_strides, &address, out) &&
             (!geometry || geometry_of_array(value, geometry));
    else if (reader->kind == READ_ALLOCATION && !geometry) /* PyCUDA's allocations do not know their size. */
        ok = read_allocation(call, rule, reader, value, &address) &&
             (reader->detail != Py_True || add_extent_from(call, out, value, name_nbytes, value));
    else if (reader->kind == READ_CHECKED && !geometry)
        ok = read_checked(call, value, &address, out);
    memcpy(out, &address, 8);
    return ok && is_usable(call, rule, address) && (!geometry || put_geometry(rule, geometry, out));
}

/* Reads the array inside a Strided or a TensorMap. */
static int read_wrapped_array(Call *call, const ParamRule *rule, PyObject *wrapper, void *out)
{
    PyObject *array = PyObject_GetAttr(wrapper, name_array);
    const Reader *reader = array ? reader_for(array) : NULL;
    int ok = reader && read_array(call, rule, reader, array, 1, out);
    Py_XDECREF(array);
    return ok;
}
