/* Reading a call's keywords, converting its arguments and calling the driver. */
#pragma once

#include "values.h"

static int count_of(PyObject *value, unsigned least, unsigned *out)
{
    uint64_t count;
    if (!unsigned_of(value, &count) || count < least || count > INT32_MAX)
        return 0;
    *out = (unsigned)count;
    return 1;
}

/* Reads an int, or a tuple of one to three. A size of 0, which launches nothing, is left to Python. */
static int dims_of(PyObject *value, unsigned out[3])
{
    out[1] = out[2] = 1;
    if (!PyTuple_CheckExact(value))
        return count_of(value, 1, out);
    Py_ssize_t count = PyTuple_GET_SIZE(value);
    int ok = count >= 1 && count <= 3;
    for (Py_ssize_t axis = 0; ok && axis < count; axis++)
        ok = count_of(PyTuple_GET_ITEM(value, axis), 1, out + axis);
    return ok;
}

/* Calls the driver, and returns its CUresult. */
static int enqueue(const Call *call, void *function, void **params)
{
    const unsigned *grid = call->grid, *block = call->block, *cluster = call->cluster;
    if (!cluster[0] && !call->cooperative)
        return driver.launch(function, grid[0], grid[1], grid[2], block[0], block[1], block[2], call->shared,
                             call->stream, params, NULL);
    _Alignas(8) LaunchAttribute attributes[2];
    LaunchConfig config = {
        {grid[0], grid[1], grid[2]}, {block[0], block[1], block[2]}, call->shared, call->stream, attributes, 0,
    };
    if (cluster[0])
        attributes[config.count++] =
            (LaunchAttribute){CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, 0, {cluster[0], cluster[1], cluster[2]}};
    if (call->cooperative)
        attributes[config.count++] = (LaunchAttribute){CU_LAUNCH_ATTRIBUTE_COOPERATIVE, 0, {1}};
    return driver.launch_ex(&config, function, params, NULL);
}

/* Converts the arguments and launches the kernel. `call` already holds the sizes, and any stream that was passed. */
static int launch(Launcher *self, int prepared, Call *call, PyObject *const *args, Py_ssize_t count)
{
    unsigned long long context;
    void *handle, *function = NULL;
    int is_primary = 0;
    PyObject *plan = self->plans[prepared];
    if (!plan || PyBytes_GET_SIZE(plan) != count * (Py_ssize_t)sizeof(ParamRule))
        return 0;
    /* With no context, asking for the id would fail, and compute-sanitizer counts that as an error. */
    if (driver.current_context(&handle) != CUDA_SUCCESS || !handle || driver.context_id(NULL, &context) != CUDA_SUCCESS)
        return 0;
    for (unsigned i = 0; i < MAX_CONTEXTS && !function; i++) {
        if (self->bindings[i].context == context) {
            function = self->bindings[i].function;
            call->device = self->bindings[i].device;
            is_primary = self->bindings[i].is_primary;
        }
    }
    if (!function)
        return 0;

    uint64_t storage[(MAX_BYTES + 16 * MAX_PARAMS) / 8], *next = storage;
    void *params[MAX_PARAMS];
    const ParamRule *rules = (const ParamRule *)PyBytes_AS_STRING(plan);
    int ok = 1;
    Py_INCREF(plan); /* Reading an argument can run Python, and another thread can then call prepare(). */
    for (Py_ssize_t i = 0; ok && i < count; i++) {
        params[i] = next;
        int is_array = 0;
        ok = convert(call, &rules[i], args[i], next, &is_array);
        if (ok && !is_array)
            call->has_raw_memory |= rules[i].may_hold_address || (rules[i].conversion == CONVERT_POINTER && *next);
        next += (rules[i].size + 15) / 16 * 2;
    }
    Py_DECREF(plan);
    if (!ok)
        return 0;
    if (call->has_raw_memory && is_primary && !call->stream_given && !call->stream_chosen && !use_library_streams(call))
        return 0;

    if (call->stream) {
        /* A GPUArray's stream never becomes the launch's stream, so Python must order the two. */
        if (!call->stream_given && !call->stream_chosen)
            return 0;
        /* Python must keep the module loaded for as long as a captured graph could run. */
        int capturing;
        if (driver.is_capturing(call->stream, &capturing) != CUDA_SUCCESS || capturing)
            return 0;
    }
    int status;
    Py_BEGIN_ALLOW_THREADS /* When the driver's queue is full, a launch waits for the device. */
    status = enqueue(call, function, count ? params : NULL);
    Py_END_ALLOW_THREADS
    return status == CUDA_SUCCESS;
}

/* Names are compared by identity, so a keyword that is not interned is left to Python. */
static int set_keyword(Call *call, PyObject *name, PyObject *value)
{
    if (name == name_block)
        return dims_of(value, call->block);
    if (name == name_grid)
        return dims_of(value, call->grid);
    if (name == name_stream)
        return set_stream(call, value);
    if (name == name_shared)
        return count_of(value, 0, &call->shared);
    if (name == name_cluster)
        return value == Py_None || dims_of(value, call->cluster);
    if (name == name_cooperative)
        return (call->cooperative = value == Py_True) || value == Py_False;
    return name == name_time_kernel && value == Py_False;
}

/* Launches a prepared call. Its `leading` arguments are the grid, the block and, if there are three, the stream. */
static int launch_prepared(PyObject *self, PyObject *const *args, Py_ssize_t count, PyObject *keywords, int leading)
{
    Call call = {.shared = 0};
    if (!enabled || count < leading || !dims_of(args[0], call.grid) || !dims_of(args[1], call.block))
        return 0;
    for (Py_ssize_t i = 0; keywords && i < PyTuple_GET_SIZE(keywords); i++)
        if (PyTuple_GET_ITEM(keywords, i) != name_shared_size || !count_of(args[count + i], 0, &call.shared))
            return 0;
    return (leading == 2 || set_stream(&call, args[2])) &&
           launch((Launcher *)self, 1, &call, args + leading, count - leading);
}
