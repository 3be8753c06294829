/* The constants, structs and global state of the compiled launch path. */
#pragma once

#include <Python.h>
#include <stdint.h>

/* For the few functions on the way of the commonest launch, which the compiler would leave as calls. */
#define ALWAYS_INLINE static inline __attribute__((always_inline))

/* A kernel with more parameters or more bytes of them than this is launched by Python. */
enum { MAX_PARAMS = 128, MAX_BYTES = 4096 };
/* How many contexts each function remembers, and how many Python types and NumPy dtypes the module remembers. */
enum { MAX_CONTEXTS = 8, MAX_TYPES = 256, MAX_DTYPES = 256 };
/* The most axes of an array for a view, and the most deduction sites and remembered keys of a template. */
enum { MAX_AXES = 16, MAX_SITES = 32, MAX_INSTANCES = 4096 };
/* The most torch tensors whose description is kept from choosing a template's instance until its launch. */
enum { MAX_DESCRIBED = 8 };
/* DLPack's device type for CUDA, bounds on its type codes and element sizes, and the mark of a type with no bit. */
enum { DL_CUDA = 2, DL_CODES = 32, DL_SIZES = 32, NO_ELEMENT = 255 };
/* The bit that all element types without one of their own share, and what is added to the bit of a structured dtype. */
enum { OTHER_ELEMENT = 63, RECORD = 64 };

/* Values from cuda.h. They are exported, so that a test can compare them with cuda.bindings. */
enum {
    CUDA_SUCCESS = 0,
    CU_STREAM_LEGACY = 1,
    CU_POINTER_ATTRIBUTE_MEMORY_TYPE = 2,
    CU_POINTER_ATTRIBUTE_DEVICE_POINTER = 3,
    CU_LAUNCH_ATTRIBUTE_COOPERATIVE = 2,
    CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION = 4,
    CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION = 6,
};
#define CUDA_CONSTANTS(X) X(CUDA_SUCCESS) X(CU_STREAM_LEGACY) X(CU_POINTER_ATTRIBUTE_DEVICE_POINTER) \
    X(CU_POINTER_ATTRIBUTE_MEMORY_TYPE) X(CU_LAUNCH_ATTRIBUTE_COOPERATIVE) X(CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) \
    X(CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)

/* The values of `Conversion` in rules.py, with the kinds of container in place of "container". */
#define CONVERSIONS(X) X(CONVERT_INTEGER) X(CONVERT_BOOL) X(CONVERT_FLOAT) X(CONVERT_BFLOAT16) X(CONVERT_POINTER) \
    X(CONVERT_VIEW) X(CONVERT_STRUCT) X(CONVERT_LIST) X(CONVERT_UNKNOWN) X(CONVERT_TEXT) X(CONVERT_SEQUENCE) \
    X(CONVERT_OPTIONAL) X(CONVERT_TUPLE)

/* The values of `Order` in type_names.py. */
#define ORDERS(X) X(ORDER_SPAN) X(ORDER_LAYOUT_RIGHT) X(ORDER_LAYOUT_LEFT) X(ORDER_LAYOUT_STRIDE)

/* What is read from a value for a deduction site. Each covers some values of `Aspect` in template.py,
 * but for the last, which is whether an int equals the site's number. */
#define ASPECTS(X) X(ASPECT_VALUE) X(ASPECT_ELEMENT) X(ASPECT_RANK) X(ASPECT_EXTENT) X(ASPECT_LENGTH) X(ASPECT_LAYOUT) \
    X(ASPECT_EQUALS)

/* The ways to read a Python value, each with the meaning of its Reader's `detail`. */
#define READERS(X) \
    X(READ_SIGNED)       /* A NumPy integer. Its size. */ \
    X(READ_UNSIGNED)     /* A NumPy unsigned integer. Its size. */ \
    X(READ_FLOAT)        /* A NumPy float32 or float64. Its size. */ \
    X(READ_BYTES)        /* Bytes, or a ctypes structure. None, or the class ctypes.Structure. */ \
    X(READ_NUMPY_STRUCT) /* NumPy data that is passed by value. Whether the type is ndarray. */ \
    X(READ_TENSOR)       /* A torch tensor. Its DLPack capsule, and what tensors.py has found. */ \
    X(READ_CUPY)         /* A CuPy array. None. */ \
    X(READ_GPUARRAY)     /* A GPUArray. Whether it is jitcache's, and not PyCUDA's. */ \
    X(READ_ALLOCATION)   /* Untyped device memory. Whether it is jitcache's, and not PyCUDA's. */ \
    X(READ_CHECKED)      /* A CheckedArray of shortcut.py. None. */ \
    X(READ_STRIDED)      /* A Strided. None. */ \
    X(READ_TENSOR_MAP)   /* A TensorMap. None. */ \
    X(READ_HANDLE)       /* Another library's tensor map, texture or surface. The function that gives its bytes. */ \
    X(READ_ATTRIBUTES)   /* A named tuple or a dataclass. None. */ \
    X(READ_STREAM)       /* A stream. The name of the attribute that holds its handle. */

/* The keywords, attributes and modules that are looked up. Each `x` is interned once, as `name_x`. */
#define NAMES(X) X(block) X(grid) X(stream) X(shared) X(shared_size) X(time_kernel) X(cluster) X(cooperative) \
    X(data) X(ptr) X(device_id) X(dtype) X(_c_contiguous) X(gpudata) X(flags) X(forc) X(names) \
    X(is_neg) X(_call) X(_prepared_call) X(_prepared_async_call) X(stream_state) X(untracked) X(torch) \
    X(cupy) X(pycuda) X(threads) X(pdl) X(texrefs) X(shape) X(strides) X(itemsize) X(array) X(_address) X(_data) \
    X(_dispatch) X(instance_for) X(users) X(is_shared) X(event) X(has_moved) X(_readonly) X(_memory) X(_view_offset) \
    X(_layout) X(_pointer) X(_context_id) X(_finish) X(nbytes) X(end)

#define ENUMERATE(name) name,
#define DECLARE(name) static PyObject *name_##name;
enum { CONVERSIONS(ENUMERATE) };
enum { READERS(ENUMERATE) };
enum { ORDERS(ENUMERATE) };
enum { ASPECTS(ENUMERATE) };
NAMES(DECLARE)

/* What one parameter or field accepts. rules.py documents the fields, and compiled_path.py packs them. */
typedef struct {
    uint64_t elements; /* One bit for each element type that fits. */
    int64_t minimum, maximum;
    PyObject *name;     /* A field's name. */
    PyObject *fits; /* A `_FitCache` of compiled_path.py. */
    uint32_t size, offset, element_size;
    /* How far on in the plan its members start, or 0 if they are not known, and how many it has. A list that
     * `is_repeated` has one rule for all its items. A view has one for each extent, of size 0 if that is static, and
     * then one for all strides. A struct's members are followed by its `forms`. */
    uint32_t members, count;
    uint8_t conversion, alignment, takes_array, may_hold_address, order, may_write, is_stored, escapes, is_repeated;
    uint8_t forms;
} ParamRule;

/* The rules of a kernel's parameters, followed by those of their members. */
typedef struct {
    PyObject *owner; /* Keeps the rules and their objects alive. NULL sends the calls to Python. */
    const ParamRule *rules;
    Py_ssize_t count;
    PyObject *shapes; /* A list, which shapes.h describes. */
    PyObject *bounds; /* A Bounds, or None. */
    int check;        /* Whether arrays are checked. */
} Plan;

/* The variables that a module has copies of, as `VariableCopies` in cuda/variables.py packs them. */
typedef struct {
    uint64_t count;
    struct {
        uint64_t target, source, size, is_exposed;
    } items[];
} Copies;

/* The shape of an array, and its strides in its own elements. */
typedef struct {
    int ndim;
    int64_t itemsize, shape[MAX_AXES], strides[MAX_AXES];
} Geometry;

/* As in dlpack.h, with the nested structs flattened. */
typedef struct {
    void *data;
    int32_t device_type, device_id, ndim;
    uint8_t code, bits;
    uint16_t lanes;
    int64_t *shape, *strides;
    uint64_t byte_offset;
} DLTensor;

/* DLPackExchangeAPI, the table of functions in the capsule __dlpack_c_exchange_api__. They return 0 on success. */
typedef struct {
    uint32_t major, minor;
    void *older, *allocate, *export_managed, *import_managed;
    int (*describe)(void *object, DLTensor *out);
    int (*current_stream)(int32_t device_type, int32_t device_id, void **out);
} ExchangeApi;

/* How to read the values of one Python type. */
typedef struct {
    PyTypeObject *type;
    int kind; /* One of READERS. */
    PyObject *detail;
    size_t size; /* Of a NumPy number. */
    /* The rest is for torch. `find_negation_bit` in tensors.py explains the three after `exchange`. */
    const ExchangeApi *exchange;
    Py_ssize_t object_index, keys_index;
    unsigned long long negation;
    Py_ssize_t storage[4]; /* See `find_storage` in tensors.py. */
    /* A launch goes to Python while a tracer runs. See `find_tracer_test` in tensors.py. */
    _Bool (*has_dispatch_key)(uint16_t);
    unsigned short tracer_keys[3];
} Reader;

/* How to ask torch or CuPy for its current stream. The first launch that finds the library imported fills this in. */
typedef struct {
    PyObject *source; /* A StreamSource of library_streams.py. */
    int started;      /* Whether the library is known to have started CUDA. */
    /* The contents of the source's capsule, for torch and for CuPy. Either may be NULL. */
    const ExchangeApi *exchange;
    intptr_t (*stream_of_device)(int);
} Library;

/* What a host function's entry gets and gives, as toolchain/host/include/support.cpp has it. We free `data`. */
typedef struct {
    void *stream;
    char *data;
    size_t size;
} HostCall;
typedef int HostEntry(HostCall *call, void **params);
/* In a shape's table, this stands for a default that a host function computes. */
enum { COMPUTED_DEFAULT = INT32_MIN };

/* A kernel's CUfunction or a host function's entry in one context, which is known by its id. */
typedef struct {
    unsigned long long context;
    void *function;
    int device, is_primary, has_pdl, requires_block, grid_counts_clusters, has_variables, is_host;
    unsigned default_blocks[3][3]; /* For threads= with one, two and three sizes. */
    unsigned required_cluster[3];
    const Copies *copies; /* May be NULL. */
} Binding;

/* The Python object that is the base of jitcache.Template. */
typedef struct {
    PyObject_HEAD
    vectorcallfunc vectorcall;
} Dispatcher;

/* The Python object that is the base of jitcache.Function. */
typedef struct {
    Dispatcher base;
    PyObject *name; /* The kernel's, interned. It is set with the first binding. */
    Plan plans[2]; /* For plain calls, and for prepared ones. */
    Binding bindings[MAX_CONTEXTS];
    int is_host; /* It is set with the first binding too. */
    unsigned bound; /* How many bindings were ever made. When the array is full, the oldest is replaced. */
} Launcher;

/* The arguments that torch has described while a template's instance was chosen, so that it is not asked again. */
typedef struct {
    int count;
    PyObject *objects[MAX_DESCRIBED];
    DLTensor tensors[MAX_DESCRIBED];
} Described;

/* Where an array's address was written, and the bytes from there that are taken to be its own. If `array` is not
 * NULL, they may be fewer than its storage has. */
typedef struct {
    const char *place;
    int64_t bytes;
    PyObject *array;
} Extent;

/* The memory of a launch. It has the StreamState of each piece, if the launch may have to wait for other streams. */
typedef struct {
    int count;
    PyObject *states[MAX_PARAMS + 1]; /* Each holds a reference. The last place is for `unknown_state`. */
    char writes[MAX_PARAMS + 1];
    int tensor_count;
    PyObject *tensors[MAX_PARAMS]; /* The torch tensors that the kernel may write. Each holds a reference. */
    int extent_count;
    Extent extents[MAX_PARAMS]; /* Each holds a reference to its array. */
} Uses;

/* One launch, while it is being put together. */
typedef struct {
    unsigned grid[3], block[3], shared, cluster[3];
    uint64_t threads[3];
    int thread_axes; /* How many sizes threads= has, or 0. */
    int cooperative, pdl, device;
    unsigned long long context; /* The current context's id. */
    int check;         /* Whether arrays are checked. */
    int checks_bounds; /* Whether their extents are needed too. */
    void *stream;
    int stream_known;  /* Whether `stream` has been set. */
    int stream_given;  /* Whether the caller passed a stream. */
    int stream_chosen; /* Whether `stream` is the current stream of torch or CuPy. */
    int has_raw_address;
    Uses *uses;
    const Described *described; /* May be NULL. */
    const char *sources;        /* The table of the call's shape, or NULL if it has every argument by position. */
    HostCall host;              /* What a host function gave, and its status. */
    int host_status;
    const Reader *last_asked; /* The type of array whose library's stream was read last, to avoid asking again. */
} Call;

/* CUlaunchAttribute. */
typedef struct {
    int id, padding;
    unsigned value[16];
} LaunchAttribute;

/* CUlaunchConfig. */
typedef struct {
    unsigned grid[3], block[3], shared;
    void *stream;
    LaunchAttribute *attributes;
    unsigned count;
} LaunchConfig;

/* The driver's functions, in the order of `_COMPILED_FUNCTIONS` in cuda/api.py. Each returns a CUresult. */
static struct {
    int (*context_id)(void *, unsigned long long *);
    int (*launch)(void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void *, void **,
                  void **);
    int (*is_capturing)(void *, int *);
    int (*pointer_attributes)(unsigned, int *, void **, uint64_t);
    int (*launch_ex)(const LaunchConfig *, void *, void **, void **);
    int (*current_context)(void **);
    int (*replace_address)(void *, void *);
    int (*error_name)(int, const char **);
    int (*stream_flags)(void *, unsigned *);
    int (*stream_id)(void *, unsigned long long *);
    int (*record_event)(void *, void *);
    int (*copy)(uint64_t, uint64_t, size_t, void *);
} driver;
static int has_driver;

/* What enable() was given. _fast.pyi describes it. */
static int enabled;
static PyObject *check_variable, *classify, *element_bit_of, *stream_source, *allocations, *recent, *jitcache_error;
static PyObject *marks, *busy, *busy_with_unknown, *captures, *foreign_state, *unknown_state, *order_work;
static uint8_t dlpack_bits[DL_CODES][DL_SIZES]; /* The bit of an element type, by DLPack's code and size in bytes. */

static PyObject *version_bumper; /* `version_bumper()` of tensors.py, once a torch tensor has been met. */
static PyObject *modules;    /* sys.modules */
static PyObject *dtype_bits; /* A dict of the answers of element_bit_of. */
