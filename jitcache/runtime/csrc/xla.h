/* The handler through which XLA launches a kernel. It runs on XLA's threads, so it touches nothing of Python's.
 *
 * frameworks/xla/handler.py describes each launch in two attributes of the custom call: "kernel", its name for error
 * messages, and "launch". That is a PackedLaunch, the offset of each parameter, the Patches, and the parameters' bytes.
 * It is empty for a fence, which does nothing.
 */
#pragma once

#include "launch.h"

/* The parts of XLA's C interface (xla/ffi/api/c_api.h) that are used here. Later versions only append fields. */

enum { XLA_METADATA = 1, XLA_COMMAND_BUFFER_COMPATIBLE = 1, XLA_STRING = 4, XLA_FAILED_PRECONDITION = 9 };

typedef struct XlaExtension {
    size_t size;
    int type;
    struct XlaExtension *next;
    struct XlaMetadata *metadata; /* Only if the type is XLA_METADATA. */
} XlaExtension;

#define XLA_STRUCT(fields) struct { size_t size; XlaExtension *extension; fields }
typedef XLA_STRUCT(int major; int minor;) XlaVersion;
typedef XLA_STRUCT(const char *message; int code;) XlaErrorArguments;
typedef XLA_STRUCT(void *context; void *stream;) XlaStreamArguments;
typedef XLA_STRUCT(void *error;) XlaDestroyArguments;
typedef XLA_STRUCT(int dtype; void *data;) XlaBuffer;
typedef XLA_STRUCT(int64_t count; int *types; XlaBuffer **items;) XlaBuffers;
typedef struct { const char *data; size_t length; } XlaBytes;
typedef XLA_STRUCT(int64_t count; int *types; XlaBytes **names; XlaBytes **values;) XlaAttributes;
struct XlaMetadata { size_t size; XlaVersion version; uint32_t traits; };

typedef XLA_STRUCT(
    XlaVersion version;
    void *internal;
    void *(*create_error)(XlaErrorArguments *);
    void *describe_error;
    void (*destroy_error)(XlaDestroyArguments *);
    void *register_handler;
    void *(*get_stream)(XlaStreamArguments *);
) XlaApi;

typedef XLA_STRUCT(
    const XlaApi *api;
    void *context;
    int stage;
    XlaBuffers operands;
    XlaBuffers results;
    XlaAttributes attributes;
) XlaCallFrame;

/* Our own description of a launch. */

enum { KEY_BYTES = 16, TENSOR_MAP_BYTES = 128, MAX_PACKED_PARAMS = 8192, MAX_PACKED_BYTES = 32768, DETAIL_BYTES = 512 };

typedef struct {
    char key[KEY_BYTES];
    uint32_t grid[3], block[3], cluster[3], shared, cooperative, pdl;
    uint32_t params, patches, bytes; /* How many there are of each. */
} PackedLaunch;

/* Where the address of one of XLA's buffers goes in the parameters' bytes. */
typedef struct {
    uint32_t offset, is_tensor_map, alignment;
    uint32_t operand, result; /* Its numbers among those, counted from 1. It may be in both, or have 0 for one. */
} Patch;

/* A kernel in one context. The list only grows, at its head and under the GIL, so the handler reads it with no lock. */
typedef struct XlaKernel {
    char key[KEY_BYTES];
    unsigned long long context;
    void *function;
    const Copies *copies; /* May be NULL. */
    int is_host;
    const struct XlaKernel *next;
} XlaKernel;

static const XlaKernel *_Atomic xla_kernels[256]; /* By the first byte of the key. */

static const XlaKernel *find_xla_kernel(const char *key, unsigned long long context)
{
    for (const XlaKernel *each = xla_kernels[(uint8_t)key[0]]; each; each = each->next)
        if (each->context == context && !memcmp(each->key, key, KEY_BYTES))
            return each;
    return NULL;
}

static const char DAMAGED[] = "the description of its launch is damaged";

/* Writes a buffer's address into the parameters. Returns what went wrong, or NULL. */
static const char *apply_patch(const XlaCallFrame *frame, Patch patch, char *bytes, uint32_t size, int *status)
{
    uint64_t end = (uint64_t)patch.offset + (patch.is_tensor_map ? TENSOR_MAP_BYTES : sizeof(void *));
    if (patch.operand > frame->operands.count || patch.result > frame->results.count ||
        !(patch.operand || patch.result) || end > size || !patch.alignment)
        return DAMAGED;
    void *operand = patch.operand ? frame->operands.items[patch.operand - 1]->data : NULL;
    void *address = patch.result ? frame->results.items[patch.result - 1]->data : operand;
    if (operand && operand != address)
        return "XLA gave it an array to update in one place, and its result in another";
    if ((uintptr_t)address % patch.alignment)
        return "XLA gave it an array that is not aligned as its parameter needs";
    if (!patch.is_tensor_map) {
        memcpy(bytes + patch.offset, &address, sizeof address);
        return NULL;
    }
    _Alignas(TENSOR_MAP_BYTES) char map[TENSOR_MAP_BYTES];
    memcpy(map, bytes + patch.offset, sizeof map);
    *status = driver.replace_address(map, address);
    memcpy(bytes + patch.offset, map, sizeof map);
    return *status ? "the driver refused the address of a tensor map" : NULL;
}

/* Calls a host function. Returns NULL, or else `detail`, which then says what went wrong. */
static const char *call_host(const XlaKernel *kernel, void *stream, void **params, char detail[DETAIL_BYTES])
{
    HostCall call = {stream, NULL, 0};
    int status = ((HostEntry *)(uintptr_t)kernel->function)(&call, params);
    if (status > 0)
        snprintf(detail, DETAIL_BYTES, "it ended with the cudaError_t %d", status & 0xFFFF);
    else if (status && call.data) /* The exception's type and its message each end with a NUL. */
        snprintf(detail, DETAIL_BYTES, "it threw %s: %s", call.data, call.data + strlen(call.data) + 1);
    else
        snprintf(detail, DETAIL_BYTES, "it cannot be captured in a graph");
    free(call.data);
    return status ? detail : NULL;
}

/* Launches on `stream`. Returns what went wrong, or NULL. If the driver failed, `status` gets its CUresult. */
static const char *launch_packed(const XlaCallFrame *frame, const XlaBytes *packed, void *stream, int *status,
                                 char detail[DETAIL_BYTES])
{
    PackedLaunch launch;
    if (packed->length < sizeof launch)
        return packed->length ? DAMAGED : NULL;
    memcpy(&launch, packed->data, sizeof launch);
    size_t patches = sizeof launch + sizeof(uint32_t) * launch.params, data = patches + sizeof(Patch) * launch.patches;
    if (launch.params > MAX_PACKED_PARAMS || launch.bytes > MAX_PACKED_BYTES || data + launch.bytes != packed->length)
        return DAMAGED;

    unsigned long long context;
    int has_context = enabled && !driver.context_id(NULL, &context);
    const XlaKernel *kernel = has_context ? find_xla_kernel(launch.key, context) : NULL;
    if (!kernel)
        return "it is not loaded on this device. Build it for this GPU, and trace the function in this process";

    char bytes[launch.bytes + 1];
    void *params[launch.params + 1];
    memcpy(bytes, packed->data + data, launch.bytes);
    for (uint32_t i = 0, offset; i < launch.params; i++) {
        memcpy(&offset, packed->data + sizeof launch + i * sizeof offset, sizeof offset);
        if (offset > launch.bytes)
            return DAMAGED;
        params[i] = offset < launch.bytes ? bytes + offset : NULL;
        if (i && params[i - 1] == params[i]) /* A default that a host function computes has no bytes. */
            params[i - 1] = NULL;
    }
    for (uint32_t i = 0; i < launch.patches; i++) {
        Patch patch;
        memcpy(&patch, packed->data + patches + i * sizeof patch, sizeof patch);
        const char *problem = apply_patch(frame, patch, bytes, launch.bytes, status);
        if (problem)
            return problem;
    }
    Call call = {.shared = launch.shared, .cooperative = launch.cooperative, .pdl = launch.pdl, .stream = stream};
    memcpy(call.grid, launch.grid, sizeof call.grid);
    memcpy(call.block, launch.block, sizeof call.block);
    memcpy(call.cluster, launch.cluster, sizeof call.cluster);
    /* XLA may be capturing a graph, whose replays must see later changes too. */
    if (kernel->copies && (*status = copy_variables(kernel->copies, 1, stream)))
        return "the driver refused to copy its variables";
    if (kernel->is_host)
        return call_host(kernel, stream, params, detail);
    *status = enqueue(&call, kernel->function, launch.params ? params : NULL);
    return *status ? "the driver refused the launch" : NULL;
}

static void *xla_error(const XlaCallFrame *frame, XlaBytes kernel, const char *problem, int status, int has_run)
{
    char message[1024], detail[64] = "";
    const char *name;
    if (status)
        snprintf(detail, sizeof detail, " with %s", driver.error_name(status, &name) ? "an unknown error" : name);
    int length = kernel.length < 256 ? (int)kernel.length : 256;
    snprintf(message, sizeof message, "%.*s %s: %s%s.", length, kernel.data, has_run ? "failed" : "was not launched",
             problem, detail);
    XlaErrorArguments error = {sizeof error, NULL, message, XLA_FAILED_PRECONDITION};
    return frame->api->create_error(&error);
}

/* Returns an error of XLA's, or NULL. */
static void *xla_handler(const XlaCallFrame *frame)
{
    if (frame->extension && frame->extension->type == XLA_METADATA) {
        frame->extension->metadata->version = (XlaVersion){sizeof(XlaVersion), NULL, 0, 1};
        frame->extension->metadata->traits = XLA_COMMAND_BUFFER_COMPATIBLE;
        return NULL;
    }
    const XlaAttributes *attributes = &frame->attributes; /* XLA sorts them by name. */
    if (attributes->count != 2 || attributes->types[0] != XLA_STRING || attributes->types[1] != XLA_STRING)
        return xla_error(frame, (XlaBytes){"a kernel", 8}, DAMAGED, 0, 0);
    XlaStreamArguments stream = {sizeof stream, NULL, frame->context, NULL};
    XlaDestroyArguments failure = {sizeof failure, NULL, frame->api->get_stream(&stream)};
    int status = CUDA_SUCCESS;
    char detail[DETAIL_BYTES];
    const char *problem = "JAX is running this function on the CPU. Install JAX with CUDA, and put the arrays on a GPU";
    if (failure.error)
        frame->api->destroy_error(&failure);
    else
        problem = launch_packed(frame, attributes->values[1], stream.stream, &status, detail);
    return problem ? xla_error(frame, *attributes->values[0], problem, status, problem == detail) : NULL;
}

/* The same for host functions that XLA must call each time, and so must not put in a graph. */
static void *xla_uncaptured_handler(const XlaCallFrame *frame)
{
    void *error = xla_handler(frame);
    if (frame->extension && frame->extension->type == XLA_METADATA)
        frame->extension->metadata->traits = 0;
    return error;
}

/* _fast.pyi documents these two. */

static PyObject *get_xla_handler(PyObject *Py_UNUSED(module), PyObject *may_capture)
{
    return PyCapsule_New((void *)(uintptr_t)(may_capture == Py_True ? xla_handler : xla_uncaptured_handler), NULL, NULL);
}

static PyObject *add_xla_kernel(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *key;
    Py_ssize_t length;
    unsigned long long context, function, copies;
    int is_host;
    if (!PyArg_ParseTuple(args, "y#KKKp", &key, &length, &context, &function, &copies, &is_host))
        return NULL;
    if (length != KEY_BYTES)
        return PyErr_Format(PyExc_ValueError, "a key has %d bytes", KEY_BYTES);
    if (!find_xla_kernel(key, context)) {
        XlaKernel *kernel = PyMem_RawMalloc(sizeof *kernel);
        if (!kernel)
            return PyErr_NoMemory();
        *kernel = (XlaKernel){.context = context, .function = (void *)(uintptr_t)function, .is_host = is_host};
        kernel->copies = (const Copies *)(uintptr_t)copies;
        memcpy(kernel->key, key, KEY_BYTES);
        kernel->next = xla_kernels[(uint8_t)key[0]];
        xla_kernels[(uint8_t)key[0]] = kernel;
    }
    Py_RETURN_NONE;
}
