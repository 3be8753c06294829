/* What every library is linked with. It runs a call, and sends the call's work on the default stream to its own stream.
 *
 * The linker sends each use of NAME in the user's code to `__wrap_NAME` here, which reaches the original as
 * `__real_NAME`. toolchain/host/linking.py takes the list of names from this file's symbols.
 */
#include <cuda_runtime_api.h>
#include <cxxabi.h>
#include <dlfcn.h>
#include <execinfo.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <exception>
#include <stdexcept>
#include <string>
#include <typeinfo>

/* All else is hidden, so that the linker drops the wrappers that a library does not use. */
#define EXPORTED __attribute__((visibility("default")))

/* A function's type, without the default arguments that gcc keeps in `decltype`. */
template <class R, class... A> auto type_of(R (*)(A...)) -> R (&)(A...);
template <class F> struct Pointee;
template <class F> struct Pointee<F&> { typedef F type; };
#define TYPE_OF(name) Pointee<decltype(type_of(name))>::type
#define REAL(name) extern "C" TYPE_OF(name) __real_##name;
REAL(cudaEventRecord) REAL(cudaStreamWaitEvent) REAL(cudaStreamIsCapturing) REAL(cudaStreamSynchronize)

/* Python sets these. The library does work on the default stream that cannot be sent elsewhere, or has variables. */
extern "C" {
EXPORTED volatile bool jitcache_keeps_default_stream;
EXPORTED bool jitcache_has_state;

/* Only a torch extension has these: the stream that its work follows, and the words for a status. The linker adds the
 * last if the code never asks CUDA for an error. */
__attribute__((weak, visibility("hidden"))) cudaStream_t jitcache_current_stream();
__attribute__((weak, visibility("hidden"))) const char* jitcache_problem(int status);
__attribute__((weak, visibility("hidden"))) extern const char jitcache_ignores_errors;
}

namespace {

/* The struct `HostCall` of runtime/csrc/types.h. The caller frees `data`. */
struct Call {
    cudaStream_t stream;
    char* data;
    size_t size;
};

/* What an entry returns, beside 0 and the runtime's errors. runtime/host_code/results.py reads them. */
enum { THREW = -1, CANNOT_CAPTURE = -2, FREED_IN_CAPTURE = -3, PAGEABLE_IN_CAPTURE = -4, RETURNED = 1 << 16 };

struct State {
    cudaStream_t stream;
    bool takes_stream;
    /* Whether the call runs on the default stream as it is written, with its own stream waiting for that. */
    bool is_as_written = false;
    bool has_used_runtime = false, has_followed = false, has_failed_launch = false;
    int status = 0;
    /* The context that was current before the code chose another device. */
    void* context = nullptr;
};

thread_local State* active;

void order(cudaStream_t first, cudaStream_t second)
{
    cudaEvent_t event;
    if (cudaEventCreateWithFlags(&event, cudaEventDisableTiming) == cudaSuccess) {
        __real_cudaEventRecord(event, first);
        __real_cudaStreamWaitEvent(second, event, 0);
        cudaEventDestroy(event);
    }
}

bool is_capturing()
{
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    return active && active->stream && __real_cudaStreamIsCapturing(active->stream, &status) == cudaSuccess && status;
}

/* Leaves the default stream's work where it is from now on. In a capture, a function that takes a stream is trusted to
 * use it. */
void keep_default_stream()
{
    jitcache_keeps_default_stream = true;
    if (!active || active->is_as_written)
        return;
    if (is_capturing()) {
        active->status = active->takes_stream ? active->status : CANNOT_CAPTURE;
        return;
    }
    active->is_as_written = true;
    if (active->stream)
        order(active->stream, nullptr);
}

template <class F> F* driver_function(const char* name)
{
    void* driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    return driver ? reinterpret_cast<F*>(dlsym(driver, name)) : nullptr;
}

unsigned long long context_id()
{
    static auto* const get = driver_function<int(void*, unsigned long long*)>("cuCtxGetId");
    unsigned long long id = 0;
    return get && !get(nullptr, &id) ? id : 0;
}

/* As it is written, all of a library's work on the default stream is in order, and calls that share a variable may count
 * on that. So a call on another stream than the latest one waits for that one's work. */
struct {
    pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    unsigned long long context = 0;
    cudaStream_t stream = nullptr;
    cudaEvent_t event = nullptr;
} latest;

void follow_latest_call()
{
    if (!jitcache_has_state || active->has_followed || is_capturing())
        return;
    active->has_followed = true;
    pthread_mutex_lock(&latest.lock);
    if (latest.stream != active->stream && latest.context == context_id()) {
        if (latest.stream)
            __real_cudaStreamWaitEvent(active->stream, latest.event, 0);
        else
            order(nullptr, active->stream);
    }
    pthread_mutex_unlock(&latest.lock);
}

void note_latest_call()
{
    pthread_mutex_lock(&latest.lock);
    if (latest.context != context_id()) /* The old event may have ended with its context, so it is left alone. */
        latest.event = nullptr;
    latest.context = context_id();
    latest.stream = active->stream;
    if (latest.stream && (latest.event || !cudaEventCreateWithFlags(&latest.event, cudaEventDisableTiming)))
        __real_cudaEventRecord(latest.event, latest.stream);
    pthread_mutex_unlock(&latest.lock);
}

/* The stream to use in place of the default one. */
cudaStream_t own_stream()
{
    if (!active || active->is_as_written)
        return nullptr;
    follow_latest_call();
    return active->stream;
}

template <class T> inline T redirected(T value) { return value; }
inline cudaStream_t redirected(cudaStream_t stream)
{
    if (stream == cudaStreamPerThread)
        keep_default_stream();
    if (!active || active->is_as_written || (stream && stream != cudaStreamLegacy))
        return stream;
    return own_stream() ? active->stream : cudaStreamLegacy;
}

/* A launch's configuration lives until the end of the call that it is made for. */
struct Config {
    cudaLaunchConfig_t copy;
    operator const cudaLaunchConfig_t*() const { return &copy; }
};
inline Config redirected(const cudaLaunchConfig_t* config)
{
    Config result = {*config};
    result.copy.stream = redirected(config->stream);
    return result;
}

/* Whether torch is among the callers, and so would catch an exception. */
bool is_called_by_torch()
{
    void* frames[64];
    Dl_info place;
    for (int count = backtrace(frames, 64); count--;)
        if (dladdr(frames[count], &place) && strstr(place.dli_fname, "/libtorch_"))
            return true;
    return false;
}

/* Lasts for one wrapped call of CUDA.
 *
 * In an extension, torch may queue work or change its stream between any two of these, so each looks the stream up and is
 * fenced alone. torch also runs an extension's code with no `jitcache_run`, and then each is a call of its own. */
struct Use {
    Use()
    {
        if (jitcache_current_stream) {
            cudaStream_t stream = jitcache_current_stream();
            active = active ? active : &own;
            active->stream = stream;
            active->is_as_written = false;
            if (jitcache_keeps_default_stream)
                keep_default_stream();
        }
        if (active)
            active->has_used_runtime = true;
    }
    ~Use() noexcept(false)
    {
        if (jitcache_current_stream && active->is_as_written && active->stream)
            order(nullptr, active->stream);
        if (active != &own)
            return;
        if (own.has_followed)
            note_latest_call();
        active = nullptr;
        bool is_ignored = own.has_failed_launch && &jitcache_ignores_errors;
        if ((own.status || is_ignored) && is_called_by_torch())
            throw std::runtime_error(jitcache_problem(own.status ? own.status : cudaGetLastError()));
    }
    cudaError_t launched(cudaError_t status)
    {
        if (active && status)
            active->has_failed_launch = true;
        return status;
    }
    State own{nullptr, true};
};

/* The runtime knows a graph's own allocations no better than it knows ordinary memory, but the CPU cannot read them. */
bool is_readable(const void* address)
{
    int ends[2];
    if (pipe(ends))
        return true;
    bool result = write(ends[1], address, 1) == 1;
    close(ends[0]);
    close(ends[1]);
    return result;
}

/* A graph would copy from or to this address at each replay, when ordinary memory has long been used for other data. */
void refuse_pageable(const void* address)
{
    cudaPointerAttributes attributes;
    if (is_capturing() && !cudaPointerGetAttributes(&attributes, address) && !attributes.type && is_readable(address))
        active->status = PAGEABLE_IN_CAPTURE;
}
template <class... A> void check_copy(void* target, const void* source, A...)
{
    refuse_pageable(target);
    refuse_pageable(source);
}
template <class... A> void check_copy(void* target, size_t, const void* source, A...) { check_copy(target, source); }
template <class... A> void check_source(const void*, const void* source, A...) { refuse_pageable(source); }
template <class... A> void check_target(void* target, A...) { refuse_pageable(target); }
template <class... A> void check_nothing(A...) {}

inline bool stays_on_device() { return false; }
template <class... A> bool stays_on_device(cudaMemcpyKind kind, A...) { return kind == cudaMemcpyDeviceToDevice; }
template <class T, class... A> bool stays_on_device(T, A... rest) { return stays_on_device(rest...); }

/* The kernels and variables, as they were registered with the runtime. */
struct Symbol {
    const char* name;
    const void* address;
    const Symbol* next;
    /* For a `__managed__` variable, `address` is that of a pointer to it, which is set when its binary is loaded. */
    void** managed_in = nullptr;
    size_t size = 0;
};
const Symbol* symbols;

const Symbol* symbol_named(const char* name)
{
    const Symbol* found = symbols;
    while (found && strcmp(found->name, name))
        found = found->next;
    return found;
}

/* Makes the exception that is being handled the call's data: its type, a NUL, and its message. */
void describe_exception(Call* call, const char* message)
{
    const std::type_info* type = abi::__cxa_current_exception_type();
    char* name = type ? abi::__cxa_demangle(type->name(), nullptr, nullptr, nullptr) : nullptr;
    size_t name_size = name ? strlen(name) : 0, size = name_size + 1 + strlen(message);
    free(call->data);
    call->data = static_cast<char*>(calloc(size + 1, 1));
    call->size = call->data ? size : 0;
    if (call->data) {
        strcpy(call->data, name ? name : "");
        strcpy(call->data + name_size + 1, message);
    }
    free(name);
    active->status = THREW;
}

}

/* Each macro defines `__wrap_NAME` with the type of `like`, as the friend of a class that knows its parameters. */
#define WRAP(name, like, ...)                                                                        \
    extern "C" TYPE_OF(like) __real_##name, __wrap_##name;                                           \
    template <class> struct Wrapper_##name;                                                          \
    template <class R, class... A> struct Wrapper_##name<R(A...)> {                                  \
        friend __attribute__((used)) R __wrap_##name(A... arguments) { Use use; __VA_ARGS__ }        \
    };                                                                                               \
    template struct Wrapper_##name<TYPE_OF(like)>;                                                   \
    __attribute__((used)) static auto* const instance_##name = __wrap_##name;
#define WATCH(name) WRAP(name, name, return __real_##name(arguments...);)
#define REDIRECT_AS(name, like) WRAP(name, like, return __real_##name(redirected(arguments)...);)
/* `_ptsz` and `_ptds` end the names that code gets when its default stream is the thread's. */
#define REDIRECT(name) REDIRECT_AS(name, name) REDIRECT_AS(name##_ptsz, name)
#define LAUNCH_AS(name, like) WRAP(name, like, return use.launched(__real_##name(redirected(arguments)...));)
#define LAUNCH(name) LAUNCH_AS(name, name) LAUNCH_AS(name##_ptsz, name)
#define SYNCHRONOUS_AS(name, like, waits)                                                            \
    WRAP(name, like, if (!own_stream()) return __real_##name(arguments...);                          \
         cudaError_t status = __real_##like##Async(arguments..., own_stream());                      \
         return status || !(waits) ? status : __real_cudaStreamSynchronize(own_stream());)
#define CHECKED_AS(name, like, check) WRAP(name, like, check(arguments...); return __real_##name(redirected(arguments)...);)
#define SYNCHRONOUS(name, waits, check)                                                              \
    CHECKED_AS(name##Async, name##Async, check) CHECKED_AS(name##Async_ptsz, name##Async, check)     \
    SYNCHRONOUS_AS(name, name, waits) SYNCHRONOUS_AS(name##_ptds, name, waits)
#define COPY(name, check) SYNCHRONOUS(name, !stays_on_device(arguments...), check)

extern "C" {
cudaError_t __cudaLaunchKernel(cudaKernel_t, dim3, dim3, void**, size_t, cudaStream_t);
int cublasLtMatmul(void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, void*,
                   size_t, cudaStream_t);
int cublasLtMatrixTransform(void*, void*, void*, void*, void*, void*, void*, void*, void*, void*, cudaStream_t);
}

LAUNCH(__cudaLaunchKernel) LAUNCH(cudaLaunchKernel) LAUNCH(cudaLaunchKernelExC) LAUNCH(cudaLaunchCooperativeKernel)
REDIRECT(cudaLaunchHostFunc) REDIRECT(cudaGraphLaunch)
REDIRECT(cudaEventRecord) REDIRECT(cudaEventRecordWithFlags) REDIRECT(cudaStreamWaitEvent)
REDIRECT(cudaStreamSynchronize) REDIRECT(cudaStreamQuery) REDIRECT(cudaStreamIsCapturing)
REDIRECT(cudaMallocAsync) REDIRECT(cudaMallocFromPoolAsync) REDIRECT(cudaFreeAsync)
REDIRECT_AS(cublasLtMatmul, cublasLtMatmul) REDIRECT_AS(cublasLtMatrixTransform, cublasLtMatrixTransform)
COPY(cudaMemcpy, check_copy) COPY(cudaMemcpy2D, check_copy)
COPY(cudaMemcpyToSymbol, check_source) COPY(cudaMemcpyFromSymbol, check_target)
SYNCHRONOUS(cudaMemset, false, check_nothing) SYNCHRONOUS(cudaMemset2D, false, check_nothing)
WATCH(cudaMalloc) WATCH(cudaFuncSetAttribute) WATCH(cudaDeviceSynchronize)

REAL(cudaFree) REAL(cudaSetDevice) REAL(cudaStreamCreateWithFlags) REAL(cudaStreamCreateWithPriority)
REAL(cudaStreamCreate)

extern "C" {

cudaError_t __wrap_cudaFree(void* memory)
{
    Use use;
    if (!memory || active == &use.own || !is_capturing())
        return __real_cudaFree(memory);
    active->status = FREED_IN_CAPTURE; /* The graph would go on using the memory. */
    return cudaSuccess;
}

cudaError_t __wrap_cudaSetDevice(int device)
{
    int current = device;
    if (jitcache_current_stream) /* An extension follows torch's stream on any device. */
        return __real_cudaSetDevice(device);
    if (active && !active->context)
        if (auto* get = driver_function<int(void**)>("cuCtxGetCurrent"))
            get(&active->context);
    if (active && cudaGetDevice(&current) == cudaSuccess && current != device)
        keep_default_stream();
    return __real_cudaSetDevice(device);
}

/* A blocking stream is ordered with the default stream, and the code may count on that. */

cudaError_t __wrap_cudaStreamCreate(cudaStream_t* stream)
{
    keep_default_stream();
    return __real_cudaStreamCreate(stream);
}

cudaError_t __wrap_cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags)
{
    if (!(flags & cudaStreamNonBlocking))
        keep_default_stream();
    return __real_cudaStreamCreateWithFlags(stream, flags);
}

cudaError_t __wrap_cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int priority)
{
    if (!(flags & cudaStreamNonBlocking))
        keep_default_stream();
    return __real_cudaStreamCreateWithPriority(stream, flags, priority);
}

char __cudaInitModule(void**);
void __real___cudaRegisterFunction(void**, const char*, char*, const char*, int, void*, void*, void*, void*, int*);
void __real___cudaRegisterVar(void**, char*, char*, const char*, int, size_t, int, int);
void __real___cudaRegisterManagedVar(void**, void**, char*, const char*, int, size_t, int, int);

void __wrap___cudaRegisterFunction(void** binary, const char* stub, char* device, const char* name, int limit,
                                   void* thread, void* block, void* block_size, void* grid_size, int* warp)
{
    symbols = new Symbol{name, stub, symbols};
    __real___cudaRegisterFunction(binary, stub, device, name, limit, thread, block, block_size, grid_size, warp);
}

void __wrap___cudaRegisterVar(void** binary, char* shadow, char* device, const char* name, int is_extern, size_t size,
                              int is_constant, int is_global)
{
    symbols = new Symbol{name, shadow, symbols};
    __real___cudaRegisterVar(binary, shadow, device, name, is_extern, size, is_constant, is_global);
}

void __wrap___cudaRegisterManagedVar(void** binary, void** shadow, char* device, const char* name, int is_extern,
                                     size_t size, int is_constant, int is_global)
{
    symbols = new Symbol{name, shadow, symbols, binary, size};
    __real___cudaRegisterManagedVar(binary, shadow, device, name, is_extern, size, is_constant, is_global);
}

/* These two find a kernel's CUfunction and a variable's memory in the current context. */

EXPORTED int jitcache_find_kernel(const char* name, cudaFunction_t* function, size_t*)
{
    const Symbol* found = symbol_named(name);
    cudaError_t status = found ? cudaGetFuncBySymbol(function, found->address) : cudaErrorSymbolNotFound;
    cudaGetLastError();
    return status;
}

EXPORTED int jitcache_find_variable(const char* name, void** memory, size_t* size)
{
    const Symbol* found = symbol_named(name);
    if (!found)
        return cudaErrorSymbolNotFound;
    cudaError_t status;
    if (found->managed_in) {
        status = __cudaInitModule(found->managed_in) ? cudaSuccess : cudaErrorInitializationError;
        *memory = *static_cast<void* const*>(found->address);
        *size = found->size;
    } else if (!(status = cudaGetSymbolAddress(memory, found->address))) {
        status = cudaGetSymbolSize(size, found->address);
    }
    cudaGetLastError();
    return status;
}

/* This is for cublas.cpp. */
cudaStream_t jitcache_stream_for(cudaStream_t stream)
{
    Use use;
    cudaStream_t wanted = redirected(stream);
    return wanted == cudaStreamLegacy ? stream : wanted;
}

/* entries.hpp declares the rest. */

void jitcache_write(Call* call, const void* data, size_t size)
{
    auto room = [](size_t used) { return used <= 64 ? 64 : size_t(2) << (63 - __builtin_clzl(used - 1)); };
    if (!call->data || room(call->size + size) > room(call->size)) {
        char* larger = static_cast<char*>(realloc(call->data, room(call->size + size)));
        if (!larger)
            throw std::bad_alloc();
        call->data = larger;
    }
    if (size)
        memcpy(call->data + call->size, data, size);
    call->size += size;
}

void jitcache_return_status(int status)
{
    active->has_used_runtime |= status != 0;
    if (status && !active->status)
        active->status = RETURNED + status;
}

int jitcache_run(Call* call, void** params, void (*body)(Call*, void**, cudaStream_t), bool takes_stream)
{
    State state{call->stream, takes_stream}, *outer = active;
    active = &state;
    try {
        if (jitcache_keeps_default_stream) {
            state.stream = jitcache_current_stream ? jitcache_current_stream() : state.stream;
            keep_default_stream();
        }
        if (!state.status)
            body(call, params, state.is_as_written ? nullptr : state.stream);
    } catch (const std::exception& error) {
        describe_exception(call, error.what());
    } catch (const std::string& message) {
        describe_exception(call, message.c_str());
    } catch (const char* message) {
        describe_exception(call, message ? message : "");
    } catch (abi::__forced_unwind&) {
        throw;
    } catch (...) {
        describe_exception(call, "");
    }
    if (state.context)
        driver_function<int(void*)>("cuCtxSetCurrent")(state.context);
    if (state.is_as_written && state.stream)
        order(nullptr, state.stream);
    /* An extension shares the runtime with torch, and its other errors are left there, as they are in torch's build. */
    cudaError_t ignored = state.has_failed_launch || !jitcache_current_stream ? cudaGetLastError() : cudaSuccess;
    if (ignored && !state.has_used_runtime && cudaGetLastError())
        ignored = cudaSuccess; /* The runtime cannot start, as with no GPU, and this call did not need it. */
    if (state.has_followed)
        note_latest_call();
    active = outer;
    return state.status ? state.status : ignored == cudaErrorNotReady ? 0 : ignored;
}

EXPORTED const char* jitcache_error_text(int status, bool is_name)
{
    return (is_name ? cudaGetErrorName : cudaGetErrorString)(static_cast<cudaError_t>(status));
}

}
