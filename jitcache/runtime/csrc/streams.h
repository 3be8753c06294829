/* Choosing the launch's stream. */
#pragma once

#include "objects.h"

static Library torch, cupy;

static int stream_of(PyObject *value, uint64_t *out)
{
    if (PyLong_CheckExact(value))
        return unsigned_of(value, out);
    const Reader *reader = reader_for(value);
    return reader && reader->kind == READ_STREAM && take_unsigned(PyObject_GetAttr(value, reader->detail), out);
}

/* Notes that the call involves this stream. A second stream needs ordering by events, which is left to Python. */
static int use_stream(Call *call, uint64_t handle)
{
    void *stream = handle == CU_STREAM_LEGACY ? NULL : (void *)(uintptr_t)handle;
    if (call->stream_known)
        return call->stream == stream;
    call->stream = stream;
    call->stream_known = 1;
    return 1;
}

/* Reads the stream that the caller passed. */
static int set_stream(Call *call, PyObject *value)
{
    uint64_t handle;
    if (value == Py_None)
        return 1;
    call->stream_given = 1;
    return stream_of(value, &handle) && use_stream(call, handle);
}

/* Steals the reference to `source`. */
static Library library_from(PyObject *source)
{
    Library library = {.source = source, .started = PyTuple_GET_ITEM(source, 0) == Py_None};
    PyObject *capsule = PyTuple_GET_ITEM(source, 2);
    if (PyCapsule_IsValid(capsule, "intptr_t (int)")) { /* Cython names a function's capsule by its C signature. */
        *(void **)&library.stream_of_device = PyCapsule_GetPointer(capsule, "intptr_t (int)");
    } else if (PyCapsule_IsValid(capsule, "dlpack_exchange_api")) {
        const ExchangeApi *exchange = PyCapsule_GetPointer(capsule, "dlpack_exchange_api");
        library.exchange = exchange->major == 1 ? exchange : NULL;
    }
    return library;
}

static int ask_current_stream(Call *call, const Library *library)
{
    uint64_t handle;
    if (library->exchange) {
        void *stream;
        return !library->exchange->current_stream(DL_CUDA, call->device, &stream) &&
               use_stream(call, (uintptr_t)stream);
    }
    if (library->stream_of_device) {
        handle = (uint64_t)library->stream_of_device(call->device);
        return !PyErr_Occurred() && use_stream(call, handle);
    }
    PyObject *get = PyTuple_GET_ITEM(library->source, 1);
    PyObject *ordinal = PyLong_FromLong(call->device);
    PyObject *stream = ordinal ? PyObject_CallOneArg(get, ordinal) : NULL;
    int ok = stream && take_unsigned(PyLong_CheckExact(stream) ? Py_NewRef(stream) : PyObject_GetAttr(stream, name_ptr),
                                     &handle);
    Py_XDECREF(ordinal);
    Py_XDECREF(stream);
    return ok && use_stream(call, handle);
}

/* Uses a library's current stream, if the library is using CUDA. */
static int use_library_stream(Call *call, Library *library, PyObject *name)
{
    if (!library->source) {
        if (!PyDict_GetItem(modules, name))
            return 1;
        PyObject *source = PyObject_CallOneArg(stream_source, name);
        if (!source || source == Py_None || library->source) { /* Another thread may have filled it in meanwhile. */
            Py_XDECREF(source);
            return 0;
        }
        *library = library_from(source);
    }
    if (!library->started) {
        PyObject *started = PyObject_CallNoArgs(PyTuple_GET_ITEM(library->source, 0));
        library->started = started == Py_True;
        Py_XDECREF(started);
        if (!library->started)
            return started != NULL;
    }
    call->stream_chosen = 1;
    return ask_current_stream(call, library);
}

/* As owns_memory in memory/allocation.py. */
static int owns_memory(void)
{
    return PySet_GET_SIZE(allocations) || PyDict_GetItem(modules, name_pycuda);
}

/* A launch with raw addresses goes to the current stream of torch or CuPy. If the memory could be jitcache's or
 * PyCUDA's, that stream must also be ordered with the default stream, which is left to Python. */
static int use_library_streams(Call *call)
{
    if (call->stream || !use_library_stream(call, &torch, name_torch) || !use_library_stream(call, &cupy, name_cupy))
        return 0;
    return !call->stream || !owns_memory();
}
