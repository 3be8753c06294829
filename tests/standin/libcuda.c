/* A stand-in for libcuda.so.1 that runs no kernels and writes down what it is asked to do. See __init__.py.
 *
 * Device memory is host memory. Parameter sizes come from the image itself, as they do in the real driver.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <elf.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    OK,
    INVALID_VALUE,
    OUT_OF_MEMORY,
    NOT_INITIALIZED,
    INVALID_IMAGE = 200,
    INVALID_CONTEXT,
    NO_BINARY = 209,
    INVALID_HANDLE = 400,
    NOT_FOUND = 500,
    NOT_READY = 600,
    OUT_OF_RESOURCES = 701,
    CONTEXT_IS_DESTROYED = 709,
    COOPERATIVE_LAUNCH_TOO_LARGE = 720,
    CAPTURE_IMPLICIT = 906,
    INVALID_CLUSTER_SIZE = 912,
    UNKNOWN = 999
};
enum { DEVICES = 2, MULTIPROCESSORS = 4, CAPTURING = 0xCA000, MAX_PARAMS = 256, MAX_RANGES = 4096 };

typedef struct {
    unsigned long long id;
    int device, alive;
    size_t limits[16];
    int cache, has_peer;
} Context;
typedef struct Function {
    char name[1024];
    int count, sizes[MAX_PARAMS], attributes[32];
    Context *context;
    const char *image;
    struct Function *next;
} Function;
typedef struct {
    char *image;
    size_t size;
    Context *context;
    Function *functions;
    char *variables;
} Module;
typedef struct {
    char *start;
    size_t size;
    int device;
} Range; /* The device is -1 for what all can reach. */

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pid_t started;
static int sticky, refusals;
static uintptr_t clock_microseconds; /* The device's clock, which only kernels advance. */
static unsigned long long counter = 0x1000;
static Context primaries[DEVICES];
static void *captured_stream; /* An ordinary stream that is capturing, during which the default one cannot be used. */
static Range ranges[MAX_RANGES];
static __thread Context *stack[64];
static __thread int depth, capture_mode;

static int setting(const char *name, int fallback) { return getenv(name) ? atoi(getenv(name)) : fallback; }
static unsigned long long fresh(void) { return __sync_add_and_fetch(&counter, 16); }
static Context *current(void) { return depth ? stack[depth - 1] : NULL; }

static void record(const char *call, const char *format, ...)
{
    FILE *log = getenv("STANDIN_LOG") ? fopen(getenv("STANDIN_LOG"), "a") : NULL;
    if (!log) return;
    char *fields;
    va_list args;
    va_start(args, format);
    if (vasprintf(&fields, format, args) < 0) abort();
    va_end(args);
    pthread_mutex_lock(&lock);
    fprintf(log, "{\"call\": \"%s\", \"context\": %llu%s%s}\n", call, current() ? current()->id : 0,
            *fields ? ", " : "", fields);
    fclose(log);
    pthread_mutex_unlock(&lock);
    free(fields);
}

#define STARTED                                                                                                        \
    if (started != getpid()) return NOT_INITIALIZED
#define IN_CONTEXT                                                                                                     \
    STARTED;                                                                                                           \
    if (sticky) return sticky;                                                                                         \
    if (!current()) return INVALID_CONTEXT;                                                                            \
    if (!current()->alive) return CONTEXT_IS_DESTROYED

/* The driver and devices */

int cuInit(unsigned flags)
{
    if (setting("STANDIN_INIT", 0)) return setting("STANDIN_INIT", 0);
    if (!started) {
        started = getpid();
        record("init", "");
    }
    STARTED;
    return OK;
}
int cuDriverGetVersion(int *out)
{
    *out = setting("STANDIN_DRIVER", 13000);
    return OK;
}
int cuGetErrorString(int code, const char **out)
{
    *out = "stand-in error";
    return OK;
}
int cuDeviceGetCount(int *out)
{
    STARTED;
    *out = DEVICES;
    return OK;
}
int cuDeviceGetName(char *out, int size, int device)
{
    snprintf(out, size, "Stand-in GPU");
    return OK;
}
int cuDeviceTotalMem(size_t *out, int device)
{
    *out = setting("STANDIN_MEMORY", 1 << 30);
    return OK;
}
int cuDeviceGetAttribute(int *out, int attribute, int device)
{
    static const int values[] = {[1] = 1024, 1024,  1024, 64,           2147483647, 65535,        65535,
                                 49152,      65536, 32,   [12] = 65536, [16] = 4,   [38] = 4096,
                                 [39] = 2048,  [81] = 233472, 65536, [97] = 232448,
                                 [106] = 32, [111] = 1024};
    int capability = setting("STANDIN_CAPABILITY", 90);
    if (attribute > 120) return INVALID_VALUE;
    *out = attribute == 75    ? capability / 10
           : attribute == 76  ? capability % 10
           : attribute == 120 ? capability >= 90
           : attribute <= 111 ? values[attribute]
                              : 0;
    return OK;
}

/* Contexts */

int cuDevicePrimaryCtxRetain(Context **out, int device)
{
    STARTED;
    pthread_mutex_lock(&lock);
    int first = !primaries[device].alive;
    if (first) primaries[device] = (Context){fresh(), device, 1};
    pthread_mutex_unlock(&lock);
    if (first) record("create_context", "\"primary\": true, \"device\": %d", device);
    *out = &primaries[device];
    return OK;
}
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active)
{
    *flags = 0;
    *active = primaries[device].alive;
    return OK;
}
static int create_v2(Context **out, unsigned flags, int device)
{
    static Context pool[256]; /* A destroyed context's handle is used again, as the real driver's are. */
    STARTED;
    for (*out = pool; (*out)->alive;)
        ++*out;
    **out = (Context){fresh(), device, 1};
    stack[depth++] = *out;
    record("create_context", "\"primary\": false, \"device\": %d", device);
    return OK;
}
static int create_v4(Context **out, void *params, unsigned flags, int device) { return create_v2(out, flags, device); }
int cuCtxDestroy(Context *context)
{
    record("destroy_context", "\"id\": %llu", context->id);
    context->alive = 0;
    depth -= current() == context;
    return OK;
}
int cuCtxGetCurrent(Context **out)
{
    STARTED;
    *out = current();
    return OK;
}
int cuCtxSetCurrent(Context *context)
{
    STARTED;
    depth -= depth > 0;
    if (context) stack[depth++] = context;
    return OK;
}
int cuCtxPushCurrent(Context *context)
{
    STARTED;
    if (!context->alive) abort();
    stack[depth++] = context;
    return OK;
}
int cuCtxPopCurrent(Context **out)
{
    if (!depth) return INVALID_CONTEXT;
    *out = stack[--depth];
    return OK;
}
int cuCtxGetId(Context *context, unsigned long long *out)
{
    STARTED;
    if (!context && !(context = current())) {
        record("failure", "");
        return INVALID_CONTEXT;
    }
    if (sticky) return sticky;
    *out = context->id;
    return context->alive ? OK : CONTEXT_IS_DESTROYED;
}
int cuCtxGetDevice(int *out)
{
    if (!current()) record("failure", "");
    IN_CONTEXT;
    *out = current()->device;
    return OK;
}
int cuCtxSynchronize(void)
{
    IN_CONTEXT;
    record("synchronize", "");
    return OK;
}
int cuCtxSetLimit(int limit, size_t value)
{
    IN_CONTEXT;
    current()->limits[limit] = value;
    return OK;
}
int cuCtxGetLimit(size_t *out, int limit)
{
    IN_CONTEXT;
    *out = current()->limits[limit];
    return OK;
}
int cuCtxSetCacheConfig(int config)
{
    IN_CONTEXT;
    current()->cache = config;
    return OK;
}
int cuCtxGetCacheConfig(int *out)
{
    IN_CONTEXT;
    *out = current()->cache;
    return OK;
}
int cuDeviceCanAccessPeer(int *out, int device, int peer)
{
    *out = device != peer;
    return OK;
}
int cuCtxEnablePeerAccess(Context *peer, unsigned flags)
{
    IN_CONTEXT;
    current()->has_peer = 1;
    record("enable_peer", "\"peer\": %llu", peer->id);
    return OK;
}
int cuCtxDisablePeerAccess(Context *peer)
{
    IN_CONTEXT;
    record("disable_peer", "\"peer\": %llu", peer->id);
    return OK;
}
int cuThreadExchangeStreamCaptureMode(int *mode)
{
    int previous = capture_mode;
    capture_mode = *mode;
    *mode = previous;
    return OK;
}

/* Memory */

static void *track(void *start, size_t size, int device)
{
    pthread_mutex_lock(&lock);
    Range *range = ranges;
    while (range->start)
        if (++range == ranges + MAX_RANGES) abort();
    *range = (Range){start, size, device};
    pthread_mutex_unlock(&lock);
    return start;
}
static Range *range_of(const void *pointer)
{
    for (Range *range = ranges; range < ranges + MAX_RANGES; range++)
        if (range->start && range->start <= (char *)pointer && (char *)pointer < range->start + range->size)
            return range;
    return NULL;
}
static int holds(const void *pointer, size_t size)
{
    Range *range = range_of(pointer);
    return range && (char *)pointer + size <= range->start + range->size;
}
static size_t free_bytes(void)
{
    size_t total = setting("STANDIN_MEMORY", 0), used = 0;
    for (Range *range = ranges; total && range < ranges + MAX_RANGES; range++) used += range->start ? range->size : 0;
    return !total ? 1 << 30 : used < total ? total - used : 0;
}
static int allocate(void **out, size_t size, int device)
{
    if (size > free_bytes()) return OUT_OF_MEMORY;
    if (!size || posix_memalign(out, 256, size)) return INVALID_VALUE;
    track(memset(*out, 0xAB, size), size, device);
    return OK;
}
int cuMemAlloc(void **out, size_t size)
{
    IN_CONTEXT;
    return allocate(out, size, current()->device);
}
int cuMemHostAlloc(void **out, size_t size, unsigned flags)
{
    IN_CONTEXT;
    return allocate(out, size, -1);
}
int cuMemAllocManaged(void **out, size_t size, unsigned flags)
{
    IN_CONTEXT;
    return allocate(out, size, -1);
}
int cuMemAllocPitch(void **out, size_t *pitch, size_t width, size_t height, unsigned access)
{
    *pitch = (width + 511) / 512 * 512;
    return cuMemAlloc(out, *pitch * height);
}
int cuMemHostRegister(void *pointer, size_t size, unsigned flags)
{
    IN_CONTEXT;
    track(pointer, size, -1);
    return OK;
}
int cuMemHostUnregister(void *pointer)
{
    IN_CONTEXT;
    if (!range_of(pointer)) return INVALID_VALUE;
    record("free", "\"pointer\": %lu", pointer);
    range_of(pointer)->start = NULL;
    return OK;
}
int cuMemFree(void *pointer)
{
    int status = cuMemHostUnregister(pointer);
    if (!status) free(pointer);
    return status;
}
int cuMemAllocAsync(void **out, size_t size, void *stream)
{
    record("allocate_on_stream", "\"stream\": %lu", stream);
    return cuMemAlloc(out, size);
}
int cuMemFreeAsync(void *pointer, void *stream) { return cuMemFree(pointer); }
int cuMemFreeHost(void *pointer) { return cuMemFree(pointer); }
int cuMemGetInfo(size_t *free, size_t *total)
{
    IN_CONTEXT;
    *free = free_bytes();
    *total = setting("STANDIN_MEMORY", 1 << 30);
    return OK;
}
static int is_all_managed(void) { return setting("STANDIN_MANAGED", 0); }
static int reaches(const Range *range)
{
    if (!range) return setting("STANDIN_PAGEABLE", 0) || is_all_managed();
    return range->device < 0 || range->device == current()->device || current()->has_peer;
}
int cuPointerGetAttribute(void **out, int attribute, void *pointer)
{
    IN_CONTEXT;
    Range *range = range_of(pointer);
    if (attribute != 3 || !reaches(range)) {
        record("failure", "");
        return INVALID_VALUE;
    }
    *out = pointer;
    return OK;
}
int cuPointerGetAttributes(unsigned count, int *attributes, void **out, void *pointer)
{
    STARTED;
    Range *range = range_of(pointer);
    for (unsigned i = 0; i < count; i++) {
        if (attributes[i] == 3)
            *(void **)out[i] = current() && reaches(range) ? pointer : NULL;
        else if (attributes[i] == 2)
            *(int *)out[i] = !range ? 2 * is_all_managed() : range->device < 0 ? 1 : 2;
        else if (attributes[i] == 8)
            *(char *)out[i] = !range && is_all_managed();
        else if (attributes[i] == 9)
            *(int *)out[i] = range ? range->device : -2;
        else if (attributes[i] == 11)
            *(void **)out[i] = range ? range->start : NULL;
        else if (attributes[i] == 12)
            *(size_t *)out[i] = range ? range->size : 0;
        else
            return INVALID_VALUE;
    }
    return OK;
}
int cuMemGetAddressRange(void **start, size_t *size, void *pointer)
{
    IN_CONTEXT;
    Range *range = range_of(pointer);
    return range ? (*start = range->start, *size = range->size, OK) : NOT_FOUND;
}
int cuMemHostGetDevicePointer(void **out, void *pointer, unsigned flags)
{
    return cuPointerGetAttribute(out, 3, pointer);
}
static int copy(void *to, const void *from, size_t size, int valid, void *stream)
{
    IN_CONTEXT;
    if (!valid) return INVALID_VALUE;
    if (!stream && captured_stream) return CAPTURE_IMPLICIT;
    record("copy", "\"size\": %zu, \"stream\": %lu", size, stream);
    memmove(to, from, size);
    return OK;
}
#define COPY(name, valid)                                                                                              \
    int name##Async(void *to, void *from, size_t size, void *stream) { return copy(to, from, size, valid, stream); }   \
    int name(void *to, void *from, size_t size) { return name##Async(to, from, size, NULL); }
COPY(cuMemcpyHtoD, holds(to, size))
COPY(cuMemcpyDtoH, holds(from, size))
COPY(cuMemcpyDtoD, holds(to, size) && holds(from, size))
COPY(cuMemcpy, reaches(NULL) || (holds(to, size) && holds(from, size)))
typedef struct {
    size_t x, y;
    int type;
    void *host;
    char *device;
    void *array;
    size_t pitch;
} Side;
typedef struct {
    Side from, to;
    size_t width, height;
} Copy2D;
static char *row_of(const Side *side, size_t row)
{
    return (side->type == 1 ? (char *)side->host : side->device) + (side->y + row) * side->pitch + side->x;
}
int cuMemcpy2DAsync(const Copy2D *rows, void *stream)
{
    IN_CONTEXT;
    if (rows->width > rows->from.pitch || rows->width > rows->to.pitch) return INVALID_VALUE;
    for (size_t row = 0; row < rows->height; row++) memmove(row_of(&rows->to, row), row_of(&rows->from, row), rows->width);
    return OK;
}
int cuMemcpy2DUnaligned(const Copy2D *rows) { return cuMemcpy2DAsync(rows, NULL); }
#define FILL(bits)                                                                                                     \
    int cuMemsetD2D##bits##Async(char *to, size_t pitch, uint##bits##_t value, size_t width, size_t height,            \
                                 void *stream)                                                                         \
    {                                                                                                                  \
        IN_CONTEXT;                                                                                                    \
        if (!holds(to, pitch * (height - 1) + width * sizeof value) || (uintptr_t)to % sizeof value)                   \
            return INVALID_VALUE;                                                                                      \
        record("fill", "\"stream\": %lu", stream);                                                                     \
        for (size_t i = 0; i < width * height; i++)                                                                    \
            ((uint##bits##_t *)(to + i / width * pitch))[i % width] = value;                                           \
        return OK;                                                                                                     \
    }                                                                                                                  \
    int cuMemsetD2D##bits(char *to, size_t pitch, uint##bits##_t value, size_t width, size_t height)                   \
    {                                                                                                                  \
        return cuMemsetD2D##bits##Async(to, pitch, value, width, height, NULL);                                        \
    }                                                                                                                  \
    int cuMemsetD##bits##Async(char *to, uint##bits##_t value, size_t count, void *stream)                             \
    {                                                                                                                  \
        return cuMemsetD2D##bits##Async(to, 0, value, count, 1, stream);                                               \
    }                                                                                                                  \
    int cuMemsetD##bits(char *to, uint##bits##_t value, size_t count)                                                  \
    {                                                                                                                  \
        return cuMemsetD##bits##Async(to, value, count, NULL);                                                         \
    }
FILL(8)
FILL(16)
FILL(32)

/* Streams and events. An event holds its stream, its context, and the clock when it was recorded. */

int cuStreamCreate(void **out, unsigned flags)
{
    IN_CONTEXT;
    *out = (void *)(fresh() << 32 | flags << 4);
    return OK;
}
int cuStreamGetId(void *stream, unsigned long long *out)
{
    *out = (uintptr_t)stream + setting("STANDIN_STREAM_GENERATION", 0);
    return OK;
}
int cuStreamGetFlags(void *stream, unsigned *out)
{
    if ((uintptr_t)stream == CAPTURING) abort(); /* The real driver ends the capture. */
    *out = (uintptr_t)stream >> 4 & 1;
    return OK;
}
int cuStreamDestroy(void *stream)
{
    IN_CONTEXT;
    record("destroy_stream", "\"stream\": %lu", stream);
    return OK;
}
int cuStreamSynchronize(void *stream)
{
    IN_CONTEXT;
    record("synchronize", "\"stream\": %lu", stream);
    return OK;
}
int cuStreamQuery(void *stream)
{
    IN_CONTEXT;
    return setting("STANDIN_BUSY", 0) ? NOT_READY : OK;
}
int cuStreamAttachMemAsync(void *stream, void *pointer, size_t size, unsigned flags)
{
    IN_CONTEXT;
    record("attach", "\"stream\": %lu, \"pointer\": %lu, \"flags\": %u", stream, pointer, flags);
    return OK;
}
int cuStreamIsCapturing(void *stream, int *out)
{
    IN_CONTEXT;
    *out = (uintptr_t)stream == CAPTURING || (stream && stream == captured_stream);
    return !stream && captured_stream ? CAPTURE_IMPLICIT : OK;
}
/* The stream that always captures has one graph at a time, which a test can end. */
static struct { void (*destroy)(void *), *data; } user_object;
static unsigned long long capture_id = 1;
int cuStreamGetCaptureInfo(void *stream, int *status, unsigned long long *id, void **graph)
{
    return *status = 1, *id = capture_id, *graph = stream, OK;
}
int cuUserObjectCreate(void **out, void *data, void (*destroy)(void *), unsigned count, unsigned flags)
{
    return user_object.destroy = destroy, user_object.data = data, *out = &user_object, OK;
}
int cuGraphRetainUserObject(void *graph, void *object, unsigned count, unsigned flags) { return OK; }
void standin_end_graph(void) { user_object.destroy(user_object.data), capture_id++; }
int cuEventCreate(void ***out, unsigned flags)
{
    IN_CONTEXT;
    *out = calloc(3, sizeof(void *));
    (*out)[1] = current();
    return OK;
}
int cuEventDestroy(void **event)
{
    free(event);
    return OK;
}
int cuEventRecord(void **event, void *stream)
{
    IN_CONTEXT;
    if (event[1] != current()) return INVALID_HANDLE;
    if (setting("STANDIN_LOG_EVENTS", 0)) record("record", "\"stream\": %lu, \"event\": %lu", stream, event);
    *event = stream;
    event[2] = (void *)clock_microseconds;
    return OK;
}
/* Captured work is done at once, so launching a graph has nothing left to do, and its events keep their times. */
int cuEventRecordWithFlags(void **event, void *stream, unsigned flags) { return cuEventRecord(event, stream); }
int cuStreamBeginCapture(void *stream, int mode)
{
    if (!captured_stream && !((uintptr_t)stream >> 4 & 1)) captured_stream = stream;
    return OK;
}
int cuStreamEndCapture(void *stream, void **graph)
{
    if (stream == captured_stream) captured_stream = NULL;
    return *graph = stream, OK;
}
int cuGraphGetNodes(void *graph, void **nodes, size_t *count) { return *count = setting("STANDIN_NODES", 0), OK; }
int cuGraphInstantiateWithFlags(void **out, void *graph, unsigned long long flags) { return *out = graph, OK; }
int cuGraphInstantiate(void **out, void *graph, unsigned long long flags) { return *out = graph, OK; }
int cuGraphDestroy(void *graph) { return OK; }
int cuGraphExecDestroy(void *graph) { return OK; }
int cuGraphLaunch(void *graph, void *stream)
{
    IN_CONTEXT;
    record("graph", "\"stream\": %lu", stream);
    return OK;
}
int cuEventQuery(void **event)
{
    IN_CONTEXT;
    record("query", "\"relaxed\": %d", capture_mode == 2);
    return setting("STANDIN_BUSY", 0) ? NOT_READY : OK;
}
int cuEventSynchronize(void **event)
{
    IN_CONTEXT;
    return OK;
}
int cuEventElapsedTime(float *out, intptr_t *start, intptr_t *end)
{
    IN_CONTEXT;
    *out = (end[2] - start[2]) / 1000.0f;
    return OK;
}
int cuStreamWaitEvent(void *stream, void **event, unsigned flags)
{
    IN_CONTEXT;
    record("wait", "\"stream\": %lu, \"after\": %lu, \"devices\": [%d, %d], \"event\": %lu", stream, *event,
           current()->device, ((Context *)event[1])->device, event);
    return OK;
}

/* Modules */

static const Elf64_Shdr *section(const char *elf, int index)
{
    return (const Elf64_Shdr *)(elf + ((const Elf64_Ehdr *)elf)->e_shoff) + index;
}
static int sections(const char *elf) { return ((const Elf64_Ehdr *)elf)->e_shnum; }
static int is_elf(const char *image) { return !strncmp(image, ELFMAG, SELFMAG); }
static size_t elf_size(const char *elf)
{
    const Elf64_Ehdr *header = (const Elf64_Ehdr *)elf;
    size_t a = header->e_shoff + header->e_shnum * header->e_shentsize;
    size_t b = header->e_phoff + header->e_phnum * header->e_phentsize;
    return a > b ? a : b;
}

int cuModuleLoadDataEx(Module **out, const char *image, unsigned count, int *options, void **values)
{
    IN_CONTEXT;
    int refusal = setting("STANDIN_REFUSE", 0);
    if (refusal && refusals++ < setting("STANDIN_REFUSE_TIMES", 1 << 30)) {
        for (unsigned i = 0; i < count; i++)
            if (options[i] == 5) strcpy(values[i], "the stand-in's log");
        record("refuse", "\"code\": %d", refusal);
        return refusal;
    }
    if (!strncmp(image, "\x50\xed\x55\xba", 4)) { /* A fatbin: take its first uncompressed cubin or PTX. */
        size_t size = 16 + *(const uint64_t *)(image + 8);
        const char *found = memmem(image, size, ELFMAG, SELFMAG);
        if (!found && !(found = memmem(image, size, ".version", 8))) return NO_BINARY;
        image = found;
    }
    if (!is_elf(image) && !strstr(image, ".version")) return INVALID_IMAGE;
    size_t size = is_elf(image) ? elf_size(image) : strlen(image) + 1;
    *out = calloc(1, sizeof(Module));
    **out = (Module){memcpy(malloc(size), image, size), size, current()};
    record("load", "\"module\": %lu, \"size\": %zu", *out, size);
    return OK;
}
int cuModuleUnload(Module *module)
{
    IN_CONTEXT;
    if (module->context != current()) abort();
    record("unload", "\"module\": %lu", module);
    for (Function *next, *function = module->functions; function; function = next) {
        next = function->next;
        free(function);
    }
    if (module->variables) {
        range_of(module->variables)->start = NULL;
        free(module->variables);
    }
    free(module->image);
    free(module);
    return OK;
}

/* Each kernel has a section of attributes, with one KPARAM_INFO (0x17, or 0x45 for large ones) for each parameter. */
static int read_elf_params(const char *elf, Function *function)
{
    const char *names = elf + section(elf, ((const Elf64_Ehdr *)elf)->e_shstrndx)->sh_offset;
    for (int i = 0; i < sections(elf); i++) {
        const char *name = names + section(elf, i)->sh_name;
        if (strncmp(name, ".nv.info.", 9) || strcmp(name + 9, function->name)) continue;
        const uint8_t *at = (const uint8_t *)elf + section(elf, i)->sh_offset, *end = at + section(elf, i)->sh_size;
        for (; at < end; at += 4 + (at[0] == 4 ? *(uint16_t *)(at + 2) : 0)) {
            if (at[0] != 4 || (at[1] != 0x17 && at[1] != 0x45)) continue;
            uint32_t bits = *(uint32_t *)(at + 12);
            function->sizes[*(uint16_t *)(at + 8)] = at[1] == 0x17 ? bits >> 18 : bits & 0xFFFF;
            function->count++;
        }
        return 1;
    }
    return 0;
}
static int read_ptx_params(const char *ptx, Function *function)
{
    size_t length = strlen(function->name);
    for (const char *at = ptx; (at = strstr(at, ".entry "));) {
        at += 7;
        if (strncmp(at, function->name, length) || !strchr("( \n", at[length])) continue;
        for (const char *end = strpbrk(at, "){"); (at = strstr(at, ".param")) && at < end;) {
            const char *stop = strpbrk(at, ",)"), *type = strchr(at + 1, '.'), *bracket = memchr(at, '[', stop - at);
            if (!strncmp(type, ".align", 6)) type = strchr(type + 1, '.');
            function->sizes[function->count++] = atoi(type + 2) / 8 * (bracket ? atoi(bracket + 1) : 1);
            at = stop;
        }
        return 1;
    }
    return 0;
}
int cuModuleGetFunction(Function **out, Module *module, const char *name)
{
    IN_CONTEXT;
    Function *function = calloc(1, sizeof(Function));
    snprintf(function->name, sizeof function->name, "%s", name);
    if (!(is_elf(module->image) ? read_elf_params : read_ptx_params)(module->image, function)) {
        free(function);
        return NOT_FOUND;
    }
    int registers = setting("STANDIN_REGISTERS", 32), shared = setting("STANDIN_STATIC_SHARED", 0);
    int threads = 65536 / registers / 128 * 128;
    function->attributes[0] = setting("STANDIN_LAUNCH_BOUNDS", threads < 1024 ? threads : 1024);
    function->attributes[1] = shared;
    function->attributes[4] = registers;
    function->attributes[8] = 49152 - shared;
    function->attributes[11] = setting("STANDIN_REQUIRED_CLUSTER", 0);
    function->attributes[12] = function->attributes[13] = function->attributes[11] > 0;
    function->attributes[10] = function->attributes[11] && !setting("STANDIN_BLOCK_SIZE", 0);
    function->attributes[5] = function->attributes[6] = setting("STANDIN_CAPABILITY", 90);
    function->context = module->context;
    function->image = module->image;
    pthread_mutex_lock(&lock);
    function->next = module->functions;
    *out = module->functions = function;
    pthread_mutex_unlock(&lock);
    return OK;
}
int cuModuleGetGlobal(char **out, size_t *size, Module *module, const char *name)
{
    IN_CONTEXT;
    const char *elf = module->image;
    for (int i = 0; is_elf(elf) && i < sections(elf); i++) {
        if (section(elf, i)->sh_type != SHT_SYMTAB) continue;
        const Elf64_Sym *symbols = (const Elf64_Sym *)(elf + section(elf, i)->sh_offset);
        const char *names = elf + section(elf, section(elf, i)->sh_link)->sh_offset;
        size_t offset = 0;
        for (size_t j = 0; j < section(elf, i)->sh_size / sizeof *symbols; j++) {
            if (ELF64_ST_TYPE(symbols[j].st_info) == STT_FUNC) continue;
            if (!strcmp(names + symbols[j].st_name, name)) {
                if (!module->variables && !allocate((void **)&module->variables, 1 << 20, current()->device))
                    memset(module->variables, 0, 1 << 20);
                *out = module->variables + offset;
                *size = symbols[j].st_size;
                return OK;
            }
            offset += (symbols[j].st_size + 255) / 256 * 256;
        }
    }
    return NOT_FOUND;
}
int cuFuncGetAttribute(int *out, int attribute, Function *function)
{
    IN_CONTEXT;
    *out = function->attributes[attribute];
    return OK;
}
int cuFuncSetAttribute(Function *function, int attribute, int value)
{
    IN_CONTEXT;
    if (attribute == 8 && value + function->attributes[1] > 232448) return INVALID_VALUE;
    function->attributes[attribute] = value;
    return OK;
}
int cuFuncSetCacheConfig(Function *function, int config)
{
    IN_CONTEXT;
    record("cache_config", "\"value\": %d", config);
    return OK;
}
int cuFuncGetParamInfo(Function *function, size_t index, size_t *offset, size_t *size)
{
    if (index >= (size_t)function->count) return INVALID_VALUE;
    *offset = 0;
    *size = function->sizes[index];
    return OK;
}
/* A multiprocessor holds 32 blocks, 2048 threads, 65536 registers and 233472 bytes of shared memory. */
static int resident_blocks(const Function *function, int threads, size_t dynamic_shared)
{
    int whole_warps = (threads + 31) / 32 * 32, shared = function->attributes[1] + dynamic_shared;
    int limits[] = {2048 / whole_warps, 65536 / (function->attributes[4] * whole_warps), shared ? 233472 / shared : 32};
    int blocks = dynamic_shared > (size_t)function->attributes[8] ? 0 : 32; /* More needs the opt-in. */
    for (int i = 0; i < 3; i++)
        if (limits[i] < blocks) blocks = limits[i];
    return blocks;
}
int cuOccupancyMaxActiveBlocksPerMultiprocessor(int *out, Function *function, int threads, size_t shared)
{
    *out = resident_blocks(function, threads, shared);
    return OK;
}
/* The largest block among those that keep the most threads resident. */
int cuOccupancyMaxPotentialBlockSize(int *grid, int *block, Function *function, void *callback, size_t shared,
                                     int limit)
{
    int most = limit && limit < function->attributes[0] ? limit : function->attributes[0], best = 0;
    *grid = *block = 0;
    for (int threads = most; threads > 0; threads = (threads - 1) / 32 * 32) {
        int blocks = resident_blocks(function, threads, shared);
        if (blocks * threads > best) {
            best = blocks * threads;
            *block = threads;
            *grid = MULTIPROCESSORS * blocks;
        }
    }
    return OK;
}

/* Launching */

/* Each launch takes the first of the times in STANDIN_MICROSECONDS, and removes it unless it is the last. */
static void run_clock(void)
{
    const char *times = getenv("STANDIN_MICROSECONDS");
    __sync_add_and_fetch(&clock_microseconds, times ? atoi(times) : 250);
    if (times && strchr(times, ',')) setenv("STANDIN_MICROSECONDS", strchr(times, ',') + 1, 1);
}

/* A test may set this to a function that does a kernel's work on the host. */
void (*standin_on_launch)(const char *name, const unsigned *size, void **params);
/* The image that holds the kernel which this thread launches. */
static __thread const char *launched_image;
const char *standin_image(void) { return launched_image; }

/* The work of debug mode's own kernel, which is not recorded. */
static int find_differences(void **params)
{
    char *before = *(char **)params[0], *after = *(char **)params[1], *target = *(char **)params[3];
    for (size_t i = 0; i < *(size_t *)params[2]; i++) {
        if (before[i] == after[i]) continue;
        if (!target) return **(size_t **)params[4] = i, OK;
        target[i] = after[i];
    }
    return OK;
}

/* The work of the kernel in fill.ptx, which is recorded as a fill. */
static int fill_words(void **params, void *stream)
{
    record("fill", "\"stream\": %lu", stream);
    for (size_t i = 0; i < *(size_t *)params[3]; i++) (*(uint64_t **)params[0])[i] = *(uint64_t *)params[1 + i % 2];
    return OK;
}

static int launch(Function *function, const unsigned *size, unsigned shared, void *stream, void **params,
                  const unsigned *cluster, int cooperative, int pdl)
{
    IN_CONTEXT;
    unsigned long threads = (unsigned long)size[3] * size[4] * size[5];
    if (function->context != current()) return INVALID_HANDLE;
    if (!stream && captured_stream) return CAPTURE_IMPLICIT;
    if (!size[0] || !size[1] || !size[2] || size[1] > 65535 || size[2] > 65535 || !threads || threads > 1024 ||
        size[5] > 64 || shared > (unsigned)function->attributes[8])
        return INVALID_VALUE;
    if (threads > (unsigned)function->attributes[0]) return OUT_OF_RESOURCES;
    if (cluster[0] && (setting("STANDIN_CAPABILITY", 90) < 90 || size[0] % cluster[0] || size[1] % cluster[1]))
        return INVALID_CLUSTER_SIZE;
    if ((cluster[0] > 8 || function->attributes[11] > 8) && !function->attributes[14]) return INVALID_CLUSTER_SIZE;
    if (cooperative && size[0] * size[1] * size[2] > MULTIPROCESSORS * resident_blocks(function, threads, shared))
        return COOPERATIVE_LAUNCH_TOO_LARGE;
    if (!strcmp(function->name, "jitcache_difference")) return find_differences(params);
    if (!strcmp(function->name, "jitcache_fill")) return fill_words(params, stream);
    launched_image = function->image;
    if (standin_on_launch) standin_on_launch(function->name, size, params);
    run_clock();
    sticky = setting("STANDIN_FAULT", 0);
    if (!getenv("STANDIN_LOG")) return OK;
    char *text;
    size_t length;
    FILE *hex = open_memstream(&text, &length);
    for (int i = 0; i < function->count; i++) {
        fputs(i ? ", \"" : "\"", hex);
        for (int j = 0; j < function->sizes[i]; j++)
            fprintf(hex, "%02x", ((uint8_t *)params[i])[j]);
        fputc('"', hex);
    }
    fclose(hex);
    record("launch",
           "\"kernel\": \"%s\", \"grid\": [%u, %u, %u], \"block\": [%u, %u, %u], \"shared\": %u, "
           "\"stream\": %lu, \"cluster\": [%u, %u, %u], \"cooperative\": %d, \"pdl\": %d, \"params\": [%s]",
           function->name, size[0], size[1], size[2], size[3], size[4], size[5], shared, stream, cluster[0], cluster[1],
           cluster[2], cooperative, pdl, text);
    free(text);
    return OK;
}
int cuLaunchKernel(Function *function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                   unsigned shared, void *stream, void **params, void **extra)
{
    return launch(function, (unsigned[]){gx, gy, gz, bx, by, bz}, shared, stream, params, (unsigned[3]){0}, 0, 0);
}
typedef struct {
    int id, padding;
    unsigned value[16];
} Attribute;
typedef struct {
    unsigned size[6], shared;
    void *stream;
    Attribute *attributes;
    unsigned count;
} Config;
int cuLaunchKernelEx(const Config *config, Function *function, void **params, void **extra)
{
    unsigned cluster[3] = {0}, cooperative = 0, pdl = 0;
    for (Attribute *each = config->attributes; each < config->attributes + config->count; each++) {
        if (each->id == 4) memcpy(cluster, each->value, sizeof cluster);
        if (each->id == 2) cooperative = each->value[0];
        if (each->id == 6) pdl = each->value[0];
    }
    return launch(function, config->size, config->shared, config->stream, params, cluster, cooperative, pdl);
}

/* A tensor map holds its address here, and from Blackwell on has bit 85 set, whatever the array's size. */
int cuTensorMapEncodeTiled(void *out, int type, unsigned rank, void *address, const uint64_t *shape,
                           const uint64_t *strides, const unsigned *box, const unsigned *steps, int interleave,
                           int swizzle, int promotion, int fill)
{
    IN_CONTEXT;
    char axes[512] = "";
    for (unsigned i = 0; i < rank; i++)
        sprintf(axes + strlen(axes), "%s[%lu, %lu, %u, %u]", i ? ", " : "", shape[i], i ? strides[i - 1] : 0, box[i],
                steps[i]);
    record("tensor_map", "\"type\": %d, \"axes\": [%s], \"options\": [%d, %d, %d, %d]", type, axes, interleave,
           swizzle, promotion, fill);
    memcpy(memset(out, 0, 128), &address, sizeof address);
    ((char *)out)[10] = (setting("STANDIN_CAPABILITY", 90) >= 100) << 5;
    return OK;
}

int cuGetErrorName(int status, const char **name)
{
    *name = status == INVALID_VALUE ? "CUDA_ERROR_INVALID_VALUE" : NULL;
    return *name ? OK : INVALID_VALUE;
}
int cuTensorMapReplaceAddress(void *map, void *address)
{
    if ((uintptr_t)map % 64 || (uintptr_t)address % 16) return INVALID_VALUE;
    memcpy(map, &address, sizeof address);
    return OK;
}

/* The linker hands back its last input, and refuses one that holds the word "unresolved". */

typedef struct {
    char *info, *errors, *image;
    size_t size;
} Link;
int cuLinkCreate(unsigned count, int *options, void **values, Link **out)
{
    IN_CONTEXT;
    *out = calloc(1, sizeof(Link));
    for (unsigned i = 0; i < count; i++) {
        if (options[i] == 3)
            (*out)->info = values[i];
        else if (options[i] == 5)
            (*out)->errors = values[i];
        else
            record("link_option", "\"option\": %d, \"value\": %u", options[i], (unsigned)(uintptr_t)values[i]);
    }
    return OK;
}
int cuLinkAddData(Link *link, int kind, const char *data, size_t size, const char *name, unsigned count, int *options,
                  void **values)
{
    record("link_input", "\"kind\": %d, \"name\": \"%s\", \"size\": %zu", kind, name, size);
    link->image = memcpy(realloc(link->image, size), data, link->size = size);
    return OK;
}
int cuLinkComplete(Link *link, void **image, size_t *size)
{
    if (memmem(link->image, link->size, "unresolved", 10)) {
        strcpy(link->errors, "Undefined reference to 'unresolved'");
        return UNKNOWN;
    }
    strcpy(link->info, "linked");
    *image = link->image;
    *size = link->size;
    return OK;
}
int cuLinkDestroy(Link *link)
{
    free(link->image);
    free(link);
    return OK;
}

/* cuda.bindings finds every function through this one. */
int cuGetProcAddress_v2(const char *name, void **out, int version, uint64_t flags, int *status)
{
    Dl_info self;
    dladdr((void *)create_v2, &self);
    if (!strcmp(name, "cuCtxCreate"))
        *out = version >= 12050 ? (void *)create_v4 : version < 11040 ? (void *)create_v2 : NULL;
    else if (!strcmp(name, "cuGetProcAddress"))
        *out = (void *)cuGetProcAddress_v2;
    else
        *out = dlsym(dlopen(self.dli_fname, RTLD_NOW | RTLD_NOLOAD), name);
    if (status) *status = !*out;
    return OK;
}
