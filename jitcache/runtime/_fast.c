/* The compiled launch path: a short cut for the calls that launch.py would accept without further work.
 *
 * It never raises an error of its own. Whatever it does not recognise, whatever fails a check and whatever the
 * driver refuses goes to the Python method of the same name, which launches it or says what is wrong.
 * fastpath.py supplies the driver's entry points and everything that is known about types, so building this file
 * needs neither CUDA nor NumPy.
 */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if PY_VERSION_HEX < 0x030B0000
#define PyFloat_Pack2(value, out, little) _PyFloat_Pack2(value, (unsigned char *)(out), little)
#endif

enum { MAX_PARAMS = 128, MAX_BYTES = 4096, MAX_CONTEXTS = 8, MAX_TYPES = 256, MAX_DTYPES = 256 };
enum { DL_CUDA = 2, DL_CODES = 32, STREAM_LEGACY = 1, ATTRIBUTE_DEVICE_POINTER = 3, NO_ELEMENT = 255 };
enum { LAUNCH_COOPERATIVE = 2, LAUNCH_CLUSTER = 4 };

/* What a parameter needs, and how a Python type is read. fastpath.py imports both sets. */
#define NEEDS(X) X(NEED_SIGNED) X(NEED_UNSIGNED) X(NEED_BOOL) X(NEED_FLOAT) X(NEED_BFLOAT) X(NEED_POINTER) \
    X(NEED_STRUCT) X(NEED_UNKNOWN)
#define READS(X) X(READ_SIGNED) X(READ_UNSIGNED) X(READ_FLOAT) X(READ_BYTES) X(READ_RECORD) X(READ_TENSOR) \
    X(READ_CUPY) X(READ_GPUARRAY) X(READ_ALLOCATION) X(READ_STREAM)
#define NAMES(X) X(block) X(grid) X(stream) X(shared) X(shared_size) X(time_kernel) X(cluster) X(cooperative) \
    X(data) X(ptr) X(device_id) X(dtype) X(_c_contiguous) X(gpudata) X(flags) X(forc) X(hasobject) X(isnative) \
    X(names) X(is_neg) X(_call) X(_prepared_call) X(_prepared_async_call) X(_last) X(untracked) X(torch) X(cupy) \
    X(pycuda)
#define ENUMERATE(name) name,
#define DECLARE(name) static PyObject *name_##name;
enum { NEEDS(ENUMERATE) };
enum { READS(ENUMERATE) };
NAMES(DECLARE)

/* One parameter. A plan is a bytes object that holds an array of these. */
typedef struct {
    uint64_t elements; /* For a pointer or a struct, one bit for each element type that it takes. */
    uint32_t size;
    uint8_t alignment;
    uint8_t may_hold_address;
    uint8_t need;
    uint8_t check;
} Slot;

typedef struct {
    void *data;
    int32_t device_type, device_id, ndim;
    uint8_t code, bits;
    uint16_t lanes;
    int64_t *shape, *strides;
    uint64_t byte_offset;
} DLTensor;

/* DLPack's table behind __dlpack_c_exchange_api__. */
typedef struct {
    uint32_t major, minor;
    void *older, *allocate, *export_managed, *import_managed;
    int (*describe)(void *object, DLTensor *out);
    int (*current_stream)(int32_t device_type, int32_t device_id, void **out);
} Exchange;

typedef struct {
    PyTypeObject *type;
    int how;
    PyObject *detail; /* A size, a flag, a capsule, a function, a base or a field's name, depending on `how`. */
    size_t size;
    const Exchange *exchange;
    Py_ssize_t object_index, keys_index; /* Where torch keeps a tensor's lazy negation, if `negation` is not 0. */
    unsigned long long negation;
} Reader;

/* libraries.StreamSource for torch or CuPy, from the first launch that finds the library imported. */
typedef struct {
    PyObject *source;
    int started;
    const Exchange *exchange; /* What its capsule holds, for torch and for CuPy. Either may be NULL. */
    intptr_t (*stream_of_device)(int);
} Library;

typedef struct {
    unsigned long long context;
    void *function;
    int device, is_primary;
} Binding;

typedef struct {
    PyObject_HEAD
    vectorcallfunc vectorcall;
    PyObject *plans[2]; /* For plain calls, and for prepared ones. */
    Binding bindings[MAX_CONTEXTS];
    unsigned bound;
} Launcher;

/* One launch, as it is put together. */
typedef struct {
    unsigned grid[3], block[3], shared, cluster[3];
    int cooperative, device;
    void *stream;
    int stream_given, stream_known, stream_led, has_raw_memory;
    const Reader *asked; /* The library whose current stream was read last. */
} Call;

/* CUlaunchAttribute and CUlaunchConfig. */
typedef struct {
    int id, padding;
    unsigned value[16];
} LaunchAttribute;

typedef struct {
    unsigned grid[3], block[3], shared;
    void *stream;
    LaunchAttribute *attributes;
    unsigned count;
} LaunchConfig;

static struct {
    int (*current_context)(void **);
    int (*context_id)(void *, unsigned long long *);
    int (*launch)(void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void *, void **,
                  void **);
    int (*launch_ex)(const LaunchConfig *, void *, void **, void **);
    int (*is_capturing)(void *, int *);
    int (*pointer_attribute)(void *, int, uint64_t);
} driver;

static int enabled;
static PyObject *classify, *element_of, *dtype_elements, *stream_source, *allocations, *own_error, *modules;
static Library torch, cupy;
static uint8_t dlpack_elements[DL_CODES][32];
static Reader readers[MAX_TYPES];
static int reader_count;
static Reader structures; /* One for all ctypes structures, since a program can define any number of them. */

/* Below, a function that returns int gives 1 to go on and 0 to hand the call to Python, perhaps with an error set. */

static const Reader *learn(PyTypeObject *type)
{
    if (structures.type && PyType_IsSubtype(type, structures.type))
        return &structures;
    Reader reader = {.type = type};
    PyObject *answer = PyObject_CallOneArg(classify, (PyObject *)type);
    int known = answer && answer != Py_None && PyArg_ParseTuple(answer, "iO", &reader.how, &reader.detail);
    if (known && reader.how == READ_BYTES && PyType_Check(reader.detail)) {
        structures = (Reader){.type = (PyTypeObject *)Py_NewRef(reader.detail), .how = READ_BYTES};
        Py_DECREF(answer);
        return &structures;
    }
    if (known && reader.how == READ_TENSOR) {
        PyObject *capsule;
        if (PyArg_ParseTuple(reader.detail, "OnnK", &capsule, &reader.object_index, &reader.keys_index, &reader.negation))
            reader.exchange = PyCapsule_GetPointer(capsule, "dlpack_exchange_api");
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

static inline const Reader *reader_for(PyObject *value)
{
    for (int i = 0; i < reader_count; i++)
        if (readers[i].type == Py_TYPE(value))
            return &readers[i];
    return learn(Py_TYPE(value));
}

static int unsigned_of(PyObject *value, uint64_t *out)
{
    if (!PyLong_CheckExact(value))
        return 0;
    int overflow;
    long long number = PyLong_AsLongLongAndOverflow(value, &overflow);
    *out = (uint64_t)number;
    return !overflow && number >= 0;
}

/* Takes over the reference to `value`, which may be NULL. */
static int take_unsigned(PyObject *value, uint64_t *out)
{
    int ok = value && unsigned_of(value, out);
    Py_XDECREF(value);
    return ok;
}

static int field_is(PyObject *object, PyObject *name, PyObject *expected)
{
    PyObject *value = PyObject_GetAttr(object, name);
    int same = value == expected;
    Py_XDECREF(value);
    return same;
}

/* Streams */

static int stream_of(PyObject *value, uint64_t *out)
{
    if (PyLong_CheckExact(value))
        return unsigned_of(value, out);
    const Reader *reader = reader_for(value);
    return reader && reader->how == READ_STREAM && take_unsigned(PyObject_GetAttr(value, reader->detail), out);
}

/* All of a call's streams must be one. Ordering several is Python's work. */
static int use_stream(Call *call, uint64_t handle)
{
    void *stream = handle == STREAM_LEGACY ? NULL : (void *)(uintptr_t)handle;
    if (call->stream_known)
        return call->stream == stream;
    call->stream = stream;
    call->stream_known = 1;
    return 1;
}

static int set_stream(Call *call, PyObject *value)
{
    uint64_t handle;
    if (value == Py_None)
        return 1;
    call->stream_given = 1;
    return stream_of(value, &handle) && use_stream(call, handle);
}

static Library library_from(PyObject *source)
{
    Library library = {.source = source, .started = PyTuple_GET_ITEM(source, 0) == Py_None};
    PyObject *capsule = PyTuple_GET_ITEM(source, 2);
    if (PyCapsule_IsValid(capsule, "intptr_t (int)")) { /* Cython names a function's capsule by its type. */
        *(void **)&library.stream_of_device = PyCapsule_GetPointer(capsule, "intptr_t (int)");
    } else if (PyCapsule_IsValid(capsule, "dlpack_exchange_api")) {
        const Exchange *exchange = PyCapsule_GetPointer(capsule, "dlpack_exchange_api");
        library.exchange = exchange->major == 1 ? exchange : NULL;
    }
    return library;
}

static int use_stream_of_library(Call *call, const Library *library)
{
    uint64_t handle;
    if (library->exchange) {
        void *stream;
        return !library->exchange->current_stream(DL_CUDA, call->device, &stream) && use_stream(call, (uintptr_t)stream);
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
static int follow_library(Call *call, Library *library, PyObject *name)
{
    if (!library->source) {
        if (!PyDict_GetItem(modules, name))
            return 1;
        PyObject *source = PyObject_CallOneArg(stream_source, name);
        if (!source || source == Py_None || library->source) {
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
    call->stream_led = 1;
    return use_stream_of_library(call, library);
}

/* Raw memory follows the libraries. If it could be jitcache's or PyCUDA's, the default stream must be ordered too. */
static int follow_libraries(Call *call)
{
    if (call->stream || !follow_library(call, &torch, name_torch) || !follow_library(call, &cupy, name_cupy))
        return 0;
    return !call->stream || (!PySet_GET_SIZE(allocations) && !PyDict_GetItem(modules, name_pycuda));
}

/* Arrays */

static int takes_element(const Slot *slot, uint64_t element)
{
    return element < 64 && (slot->elements >> element & 1);
}

static int takes_dtype(const Slot *slot, PyObject *array)
{
    static PyObject *last_dtype;
    static uint64_t last_element;
    uint64_t element = last_element;
    PyObject *dtype = PyObject_GetAttr(array, name_dtype);
    if (!dtype)
        return 0;
    if (dtype != last_dtype) {
        PyObject *found = PyDict_GetItemWithError(dtype_elements, dtype);
        Py_XINCREF(found);
        if (!found && !PyErr_Occurred() && (found = PyObject_CallOneArg(element_of, dtype))) {
            if (PyDict_GET_SIZE(dtype_elements) < MAX_DTYPES && PyDict_SetItem(dtype_elements, dtype, found) < 0)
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
    return takes_element(slot, element);
}

/* The number of elements, or 0 if they are not in C order with no gaps. */
static int64_t dense_count(const DLTensor *tensor)
{
    int64_t count = 1;
    for (int axis = tensor->ndim - 1; axis >= 0; axis--) {
        if (tensor->strides && tensor->shape[axis] != 1 && tensor->strides[axis] != count)
            return 0;
        count *= tensor->shape[axis];
    }
    return count;
}

/* A tensor can be negated lazily, which DLPack does not say. */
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

static int read_tensor(Call *call, const Slot *slot, const Reader *reader, PyObject *value, uint64_t *address)
{
    DLTensor tensor;
    if (reader->exchange->describe(value, &tensor) || tensor.device_type != DL_CUDA || tensor.device_id != call->device)
        return 0;
    *address = (uintptr_t)tensor.data + tensor.byte_offset;
    if (slot->check) {
        if (tensor.code >= DL_CODES || tensor.lanes != 1 || !dense_count(&tensor) || !holds_its_values(reader, value))
            return 0;
        if (!takes_element(slot, dlpack_elements[tensor.code][tensor.bits / 8]))
            return 0;
    }
    if (call->asked == reader)
        return 1;
    void *stream;
    call->asked = reader;
    call->stream_led = 1;
    return !reader->exchange->current_stream(DL_CUDA, call->device, &stream) && use_stream(call, (uintptr_t)stream);
}

static int read_cupy(Call *call, const Slot *slot, const Reader *reader, PyObject *value, uint64_t *address)
{
    uint64_t device;
    PyObject *memory = PyObject_GetAttr(value, name_data);
    int ok = memory && take_unsigned(PyObject_GetAttr(memory, name_ptr), address) &&
             take_unsigned(PyObject_GetAttr(memory, name_device_id), &device) && device == (uint64_t)call->device;
    Py_XDECREF(memory);
    if (!ok || (slot->check && !(field_is(value, name__c_contiguous, Py_True) && takes_dtype(slot, value))))
        return 0;
    if (call->asked == reader)
        return 1;
    call->asked = reader;
    return follow_library(call, &cupy, name_cupy);
}

/* Memory whose owner names no device, so that the driver is asked whether it can be reached. */
static int read_memory(const Slot *slot, PyObject *memory, uint64_t *address)
{
    uint64_t seen;
    if (!take_unsigned(PyNumber_Index(memory), address))
        return 0;
    return !slot->check || (!driver.pointer_attribute(&seen, ATTRIBUTE_DEVICE_POINTER, *address) && seen == *address);
}

static int use_default_stream(Call *call)
{
    return call->stream_given || use_stream(call, 0);
}

static int read_gpuarray(Call *call, const Slot *slot, const Reader *reader, PyObject *value, uint64_t *address)
{
    PyObject *memory = PyObject_GetAttr(value, name_gpudata);
    int ok = memory && read_memory(slot, memory, address);
    Py_XDECREF(memory);
    if (ok && slot->check) {
        PyObject *flags = PyObject_GetAttr(value, name_flags);
        ok = flags && field_is(flags, name_forc, Py_True) && takes_dtype(slot, value);
        Py_XDECREF(flags);
    }
    if (!ok || reader->detail != Py_True) /* PyCUDA's has no stream. */
        return ok && use_default_stream(call);
    uint64_t handle;
    PyObject *last = PyObject_GetAttr(value, name__last), *stream = last ? PyObject_GetAttr(last, name_stream) : NULL;
    if (stream == Py_None)
        ok = use_default_stream(call) && !(call->stream && PyObject_SetAttr(last, name_untracked, Py_True));
    else
        ok = stream && stream_of(stream, &handle) && use_stream(call, handle);
    Py_XDECREF(last);
    Py_XDECREF(stream);
    return ok;
}

static int read_array(Call *call, const Slot *slot, const Reader *reader, PyObject *value, void *out)
{
    uint64_t address = 0;
    int ok = 0;
    if (reader->how == READ_TENSOR)
        ok = read_tensor(call, slot, reader, value, &address);
    else if (reader->how == READ_CUPY)
        ok = read_cupy(call, slot, reader, value, &address);
    else if (reader->how == READ_GPUARRAY)
        ok = read_gpuarray(call, slot, reader, value, &address);
    else if (reader->how == READ_ALLOCATION)
        ok = read_memory(slot, value, &address) && use_default_stream(call);
    memcpy(out, &address, 8);
    return ok && address && !(address & (slot->alignment - 1));
}

/* Values */

static int put_float(const Slot *slot, double number, void *out)
{
    float single = (float)number;
    if (slot->size == 8) {
        memcpy(out, &number, 8);
    } else if (slot->size == 4) {
        memcpy(out, &single, 4);
    } else if (slot->need == NEED_FLOAT) {
        return PyFloat_Pack2(number, out, 1) == 0;
    } else {
        if (!isfinite(single))
            return 0;
        /* Round to float32 towards an odd last bit, so that rounding on to bfloat16 is as good as rounding once. */
        uint32_t bits;
        memcpy(&bits, &single, 4);
        if (single != number)
            bits = (bits - (fabs(single) > fabs(number))) | 1;
        uint16_t rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
        memcpy(out, &rounded, 2);
    }
    return 1;
}

static int put_integer(const Slot *slot, int64_t number, void *out)
{
    int bits = 8 * slot->size, fits;
    switch (slot->need) {
    case NEED_FLOAT:
    case NEED_BFLOAT:
        return put_float(slot, (double)number, out);
    case NEED_SIGNED:
        fits = bits == 64 || (number >= -((int64_t)1 << (bits - 1)) && number < (int64_t)1 << (bits - 1));
        break;
    case NEED_UNSIGNED:
    case NEED_POINTER:
        fits = number >= 0 && (bits == 64 || number < (int64_t)1 << bits);
        break;
    case NEED_BOOL:
        fits = number == 0 || number == 1;
        break;
    default:
        return 0;
    }
    memcpy(out, &number, 8);
    return fits;
}

static int is_real(const Slot *slot)
{
    return slot->need == NEED_FLOAT || slot->need == NEED_BFLOAT;
}

static int is_opaque(const Slot *slot)
{
    return slot->need == NEED_STRUCT || slot->need == NEED_UNKNOWN;
}

/* A NumPy number keeps its value right after the object's header. */
static int put_numpy_number(const Slot *slot, const Reader *reader, PyObject *value, void *out)
{
    union { uint64_t u; int64_t i; float f; double d; } raw = {0};
    if (slot->need == NEED_STRUCT)
        return 0;
    memcpy(&raw, (char *)value + sizeof(PyObject), reader->size);
    int bit_for_bit = is_opaque(slot) || (reader->how != READ_FLOAT && !is_real(slot) && slot->need != NEED_BOOL);
    if (reader->size == slot->size && bit_for_bit) {
        memcpy(out, &raw, 8);
        return 1;
    }
    if (reader->how == READ_FLOAT)
        return is_real(slot) && put_float(slot, reader->size == 4 ? raw.f : raw.d, out);
    if (reader->how == READ_SIGNED) {
        uint64_t sign = (uint64_t)1 << (8 * reader->size - 1);
        raw.u = (raw.u ^ sign) - sign;
    } else if (raw.i < 0) {
        return 0;
    }
    return slot->need != NEED_POINTER && put_integer(slot, raw.i, out);
}

static int put_buffer(const Slot *slot, PyObject *value, int least_axes, void *out)
{
    Py_buffer buffer;
    if (PyObject_GetBuffer(value, &buffer, least_axes ? PyBUF_ND : PyBUF_SIMPLE) < 0) /* Both mean C order. */
        return 0;
    int ok = buffer.len == (Py_ssize_t)slot->size && buffer.ndim >= least_axes;
    if (ok)
        memcpy(out, buffer.buf, slot->size);
    PyBuffer_Release(&buffer);
    return ok;
}

/* An array with no fields and no axes is a plain number, which is left to Python. */
static int put_record(const Slot *slot, const Reader *reader, PyObject *value, void *out)
{
    PyObject *dtype = PyObject_GetAttr(value, name_dtype);
    int plain = dtype && field_is(dtype, name_hasobject, Py_False) && field_is(dtype, name_isnative, Py_True);
    int least_axes = plain && reader->detail == Py_True && field_is(dtype, name_names, Py_None);
    Py_XDECREF(dtype);
    return plain && (slot->elements == UINT64_MAX || takes_dtype(slot, value)) &&
           put_buffer(slot, value, least_axes, out);
}

/* `out` has room for the slot's size, rounded up to 16 bytes. */
static inline int convert(Call *call, const Slot *slot, PyObject *value, void *out, int *is_array)
{
    if (PyLong_CheckExact(value) || (PyBool_Check(value) && slot->need != NEED_POINTER)) {
        int overflow;
        long long number = PyLong_AsLongLongAndOverflow(value, &overflow);
        return !overflow && put_integer(slot, number, out);
    }
    if (PyFloat_CheckExact(value))
        return is_real(slot) && put_float(slot, PyFloat_AS_DOUBLE(value), out);
    if (value == Py_None)
        return slot->need == NEED_POINTER && put_integer(slot, 0, out);
    const Reader *reader = reader_for(value);
    if (!reader)
        return 0;
    switch (reader->how) {
    case READ_SIGNED:
    case READ_UNSIGNED:
    case READ_FLOAT:
        return put_numpy_number(slot, reader, value, out);
    case READ_BYTES:
        return is_opaque(slot) && put_buffer(slot, value, 0, out);
    case READ_RECORD:
        return slot->need == NEED_STRUCT && put_record(slot, reader, value, out);
    default:
        *is_array = 1;
        return (slot->need == NEED_POINTER || (slot->need == NEED_UNKNOWN && slot->size == 8)) &&
               read_array(call, slot, reader, value, out);
    }
}

/* Launching */

static int count_of(PyObject *value, unsigned least, unsigned *out)
{
    uint64_t count;
    if (!unsigned_of(value, &count) || count < least || count > INT32_MAX)
        return 0;
    *out = (unsigned)count;
    return 1;
}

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
        attributes[config.count++] = (LaunchAttribute){LAUNCH_CLUSTER, 0, {cluster[0], cluster[1], cluster[2]}};
    if (call->cooperative)
        attributes[config.count++] = (LaunchAttribute){LAUNCH_COOPERATIVE, 0, {1}};
    return driver.launch_ex(&config, function, params, NULL);
}

static int launch(Launcher *self, int prepared, Call *call, PyObject *const *args, Py_ssize_t count)
{
    unsigned long long context;
    void *handle, *function = NULL;
    int is_primary = 0;
    PyObject *plan = self->plans[prepared];
    if (!plan || PyBytes_GET_SIZE(plan) != count * (Py_ssize_t)sizeof(Slot))
        return 0;
    /* With no context, asking for the id would fail, and compute-sanitizer counts that as an error. */
    if (driver.current_context(&handle) || !handle || driver.context_id(NULL, &context))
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
    const Slot *slots = (const Slot *)PyBytes_AS_STRING(plan);
    int ok = 1;
    Py_INCREF(plan); /* Reading an argument can run Python, and another thread can then call prepare(). */
    for (Py_ssize_t i = 0; ok && i < count; i++) {
        params[i] = next;
        int is_array = 0;
        ok = convert(call, &slots[i], args[i], next, &is_array);
        if (ok && !is_array)
            call->has_raw_memory |= slots[i].may_hold_address || (slots[i].need == NEED_POINTER && *next);
        next += (slots[i].size + 15) / 16 * 2;
    }
    Py_DECREF(plan);
    if (!ok)
        return 0;
    if (call->has_raw_memory && is_primary && !call->stream_given && !call->stream_led && !follow_libraries(call))
        return 0;

    if (call->stream) {
        /* A GPUArray's stream does not become the launch's, and a capture must keep the module loaded. */
        int capturing;
        if (!(call->stream_given || call->stream_led) || driver.is_capturing(call->stream, &capturing) || capturing)
            return 0;
    }
    int status;
    Py_BEGIN_ALLOW_THREADS /* With a full queue, this waits for the device. */
    status = enqueue(call, function, count ? params : NULL);
    Py_END_ALLOW_THREADS
    return status == 0;
}

/* Clears the current error if it only says that an argument is unfit, which Python will then explain.
 *
 * Such an error is jitcache's own, or comes straight from C and so has no traceback. Any other was raised by Python
 * code that ran meanwhile, such as a signal handler, and must reach the caller.
 */
static int clear_argument_error(void)
{
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    int unfit = PyErr_GivenExceptionMatches(type, traceback ? own_error : PyExc_Exception);
    PyErr_Restore(type, value, traceback);
    if (unfit)
        PyErr_Clear();
    return unfit;
}

static PyObject *hand_back(PyObject *self, PyObject *name, PyObject *const *args, Py_ssize_t count, PyObject *keywords)
{
    if (PyErr_Occurred() && !clear_argument_error())
        return NULL;
    PyObject *method = PyObject_GetAttr(self, name);
    PyObject *result = method ? PyObject_Vectorcall(method, args, count, keywords) : NULL;
    Py_XDECREF(method);
    return result;
}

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

static PyObject *launcher_call(PyObject *self, PyObject *const *args, size_t flagged_count, PyObject *keywords)
{
    Py_ssize_t count = PyVectorcall_NARGS(flagged_count);
    Call call = {.grid = {1, 1, 1}};
    int ok = enabled && keywords;
    for (Py_ssize_t i = 0; ok && i < PyTuple_GET_SIZE(keywords); i++)
        ok = set_keyword(&call, PyTuple_GET_ITEM(keywords, i), args[count + i]);
    if (ok && call.block[0] && launch((Launcher *)self, 0, &call, args, count))
        Py_RETURN_NONE;
    return hand_back(self, name__call, args, count, keywords);
}

/* The leading arguments are grid, block and, if there are three, stream. */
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

static PyObject *prepared_call(PyObject *self, PyObject *const *args, Py_ssize_t count, PyObject *keywords)
{
    if (launch_prepared(self, args, count, keywords, 2))
        Py_RETURN_NONE;
    return hand_back(self, name__prepared_call, args, count, keywords);
}

static PyObject *prepared_async_call(PyObject *self, PyObject *const *args, Py_ssize_t count, PyObject *keywords)
{
    if (launch_prepared(self, args, count, keywords, 3))
        Py_RETURN_NONE;
    return hand_back(self, name__prepared_async_call, args, count, keywords);
}

/* The type and the module */

static PyObject *set_plan(PyObject *self, PyObject *args)
{
    int prepared;
    PyObject *plan;
    if (!PyArg_ParseTuple(args, "pO", &prepared, &plan))
        return NULL;
    if (plan != Py_None && !PyBytes_CheckExact(plan))
        return PyErr_Format(PyExc_TypeError, "a plan is bytes or None");
    Py_XSETREF(((Launcher *)self)->plans[prepared], plan == Py_None ? NULL : Py_NewRef(plan));
    Py_RETURN_NONE;
}

static PyObject *bind(PyObject *object, PyObject *args)
{
    Launcher *self = (Launcher *)object;
    unsigned long long context, function;
    int device, is_primary;
    if (!PyArg_ParseTuple(args, "KKip", &context, &function, &device, &is_primary))
        return NULL;
    for (unsigned i = 0; i < MAX_CONTEXTS; i++)
        if (self->bindings[i].function && self->bindings[i].context == context)
            Py_RETURN_NONE;
    self->bindings[self->bound++ % MAX_CONTEXTS] = (Binding){context, (void *)(uintptr_t)function, device, is_primary};
    Py_RETURN_NONE;
}

static PyObject *launcher_new(PyTypeObject *type, PyObject *Py_UNUSED(args), PyObject *Py_UNUSED(keywords))
{
    Launcher *self = (Launcher *)type->tp_alloc(type, 0);
    if (self)
        self->vectorcall = launcher_call;
#if PY_VERSION_HEX < 0x030C0000
    /* These versions do not pass the flag on to a subclass that is written in Python. */
    if (type->tp_call == PyVectorcall_Call)
        type->tp_flags |= Py_TPFLAGS_HAVE_VECTORCALL;
#endif
    return (PyObject *)self;
}

static void launcher_dealloc(PyObject *self)
{
    Py_XDECREF(((Launcher *)self)->plans[0]);
    Py_XDECREF(((Launcher *)self)->plans[1]);
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef launcher_methods[] = {
    {"prepared_call", (PyCFunction)(void (*)(void))prepared_call, METH_FASTCALL | METH_KEYWORDS,
     "prepared_call($self, grid, block, *args, shared_size=0)\n--\n\nLaunch with the types given to prepare()."},
    {"prepared_async_call", (PyCFunction)(void (*)(void))prepared_async_call, METH_FASTCALL | METH_KEYWORDS,
     "prepared_async_call($self, grid, block, stream, *args, shared_size=0)\n--\n\nAs prepared_call, on a stream."},
    {"_plan", set_plan, METH_VARARGS, NULL},
    {"_bind", bind, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyTypeObject LauncherType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "jitcache.runtime._fast.Launcher",
    .tp_basicsize = sizeof(Launcher),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_vectorcall_offset = offsetof(Launcher, vectorcall),
    .tp_call = PyVectorcall_Call,
    .tp_new = launcher_new,
    .tp_dealloc = launcher_dealloc,
    .tp_methods = launcher_methods,
};

static PyObject *enable(PyObject *Py_UNUSED(module), PyObject *args)
{
    unsigned long long entries[6];
    PyObject *new_classify, *new_element_of, *table, *new_source, *new_allocations, *new_error, *key, *value;
    if (!PyArg_ParseTuple(args, "(KKKKKK)OOO!OO!O", &entries[0], &entries[1], &entries[2], &entries[3], &entries[4],
                          &entries[5], &new_classify, &new_element_of, &PyDict_Type, &table, &new_source, &PySet_Type,
                          &new_allocations, &new_error))
        return NULL;
    memset(dlpack_elements, NO_ELEMENT, sizeof dlpack_elements);
    for (Py_ssize_t position = 0; PyDict_Next(table, &position, &key, &value);) {
        unsigned char code, bits;
        if (!PyArg_ParseTuple(key, "bb", &code, &bits))
            return NULL;
        dlpack_elements[code % DL_CODES][bits / 8] = (uint8_t)PyLong_AsLong(value);
    }
    *(void **)&driver.context_id = (void *)(uintptr_t)entries[0];
    *(void **)&driver.launch = (void *)(uintptr_t)entries[1];
    *(void **)&driver.is_capturing = (void *)(uintptr_t)entries[2];
    *(void **)&driver.pointer_attribute = (void *)(uintptr_t)entries[3];
    *(void **)&driver.launch_ex = (void *)(uintptr_t)entries[4];
    *(void **)&driver.current_context = (void *)(uintptr_t)entries[5];
    Py_XSETREF(modules, Py_NewRef(PyImport_GetModuleDict()));
    Py_XSETREF(stream_source, Py_NewRef(new_source));
    Py_XSETREF(allocations, Py_NewRef(new_allocations));
    Py_XSETREF(own_error, Py_NewRef(new_error));
    Py_XSETREF(classify, Py_NewRef(new_classify));
    Py_XSETREF(element_of, Py_NewRef(new_element_of));
    enabled = PY_LITTLE_ENDIAN && sizeof(void *) == 8;
    Py_RETURN_NONE;
}

static PyObject *disable(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    enabled = 0;
    Py_RETURN_NONE;
}

static PyMethodDef module_methods[] = {
    {"enable", enable, METH_VARARGS, NULL},
    {"disable", disable, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, .m_name = "jitcache.runtime._fast", .m_size = -1, .m_methods = module_methods,
};

PyMODINIT_FUNC PyInit__fast(void)
{
    PyObject *module = PyModule_Create(&definition);
    int ok = module && (dtype_elements = PyDict_New()) && PyModule_AddType(module, &LauncherType) == 0;
#define INTERN(name) ok = ok && (name_##name = PyUnicode_InternFromString(#name));
#define EXPORT(name) ok = ok && PyModule_AddIntConstant(module, #name, name) == 0;
    NAMES(INTERN) NEEDS(EXPORT) READS(EXPORT) EXPORT(MAX_PARAMS) EXPORT(MAX_BYTES)
    if (!ok)
        Py_CLEAR(module);
    return module;
}
