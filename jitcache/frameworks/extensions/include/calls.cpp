/* What every extension is linked with, on either path. It runs each call as support.cpp runs a host function's.
 *
 * With JITCACHE_CUDA, the call's work on the default stream follows torch's current one, and a launch error that the
 * code ignores is raised.
 */
#include <Python.h>
#include <dlfcn.h>

#include <exception>
#include <utility>

#ifdef JITCACHE_CUDA
struct CUstream_st;
/* These are declared as torch exports them. They are weak, since a torch for the CPU has none. */
namespace c10::cuda {
struct CUDAStream {
    __attribute__((weak)) CUstream_st* stream() const;
    bool operator==(CUDAStream other) const { return device == other.device && id == other.id; }
    signed char device_type, device;
    int64_t id;
};
__attribute__((weak)) CUDAStream getCurrentCUDAStream(signed char);
__attribute__((weak)) signed char device_count() noexcept;
}

using c10::cuda::CUDAStream;

/* While the extension's own code has changed a device's current stream, the default stream still stands for its caller's.
 * Such code passes the default stream on purpose, as to wait for it. */
static thread_local struct {
    CUDAStream callers, own;
    bool is_changed;
} changes[128];
static thread_local bool has_changes;

static CUDAStream callers_stream(signed char device)
{
    CUDAStream current = c10::cuda::getCurrentCUDAStream(device);
    auto& change = changes[current.device];
    change.is_changed &= change.own == current;
    return change.is_changed ? change.callers : current;
}

extern "C" {

/* This is `c10::cuda::setCurrentCUDAStream`. */
void __real__ZN3c104cuda20setCurrentCUDAStreamENS0_10CUDAStreamE(CUDAStream);
void __wrap__ZN3c104cuda20setCurrentCUDAStreamENS0_10CUDAStreamE(CUDAStream stream)
{
    CUDAStream callers = callers_stream(stream.device);
    has_changes = true;
    changes[stream.device] = {callers, stream, !(stream == callers)};
    __real__ZN3c104cuda20setCurrentCUDAStreamENS0_10CUDAStreamE(stream);
}

/* These two are in support.cpp, which uses the next two. */
int jitcache_run(void* call, void** params, void (*body)(void*, void**, CUstream_st*), bool takes_stream);
const char* jitcache_error_text(int status, bool is_name);

CUstream_st* jitcache_current_stream()
{
    try {
        return c10::cuda::device_count && c10::cuda::device_count() ? callers_stream(-1).stream() : nullptr;
    } catch (const std::exception&) { /* As the process ends, or after a fault. The call of CUDA then fails too. */
        return nullptr;
    }
}

const char* jitcache_problem(int status)
{
    static thread_local char text[300];
    if (status < 0)
        return "a CUDA graph cannot capture this call, since it frees device memory or copies memory that is not pinned";
    snprintf(text, sizeof text, "CUDA error: %s (%s), from a launch that the extension did not check",
             jitcache_error_text(status, false), jitcache_error_text(status, true));
    return text;
}

}
#endif

/* Runs `body`, which throws nothing. Returns what went wrong with its use of CUDA, or null. */
extern "C" const char* jitcache_call(void (*body)(void*), void* data)
{
#ifdef JITCACHE_CUDA
    void *call[3] = {}, *params[] = {reinterpret_cast<void*>(body), data};
    auto run = [](void*, void** params, CUstream_st*) { reinterpret_cast<void (*)(void*)>(params[0])(params[1]); };
    int status = jitcache_run(call, params, run, true);
    if (std::exchange(has_changes, false)) /* A change that the call leaves behind is its next caller's. */
        memset(changes, 0, sizeof changes);
    return status ? jitcache_problem(status) : nullptr;
#else
    return body(data), nullptr;
#endif
}

namespace {

/* Any of Python's conventions for a C function takes at most five words. */
typedef PyObject* Method(void*, void*, void*, void*, void*);
constexpr int MAX_METHODS = 32;
/* pybind11 has one for all of its functions, and so has functions.hpp. */
Method* originals[MAX_METHODS];
PyObject* error_type;

__attribute__((noinline)) PyObject* call_method(void* a, void* b, void* c, void* d, void* e, Method* method)
{
    PyObject* result = nullptr;
    auto body = [&] { result = method(a, b, c, d, e); };
    const char* problem = jitcache_call([](void* data) { (*static_cast<decltype(body)*>(data))(); }, &body);
    if (problem && !PyErr_Occurred()) {
        Py_CLEAR(result);
        PyErr_SetString(error_type, problem);
    }
    return result;
}

template <int... I> void replace(PyCFunction& slot, std::integer_sequence<int, I...>)
{
    static Method* const replacements[] = {
        [](void* a, void* b, void* c, void* d, void* e) { return call_method(a, b, c, d, e, originals[I]); }...};
    Method* method = reinterpret_cast<Method*>(slot);
    for (int at = 0; at < MAX_METHODS && method != replacements[at]; ++at) {
        if (!originals[at] || originals[at] == method) {
            originals[at] = method;
            slot = reinterpret_cast<PyCFunction>(replacements[at]);
            return;
        }
    }
}

}

/* If `object` is a function of this library, makes its calls go through `jitcache_call`, and raise `error`. */
extern "C" __attribute__((visibility("default"))) void jitcache_watch(PyObject* object, PyObject* error)
{
    Dl_info ours, its;
    error_type = error;
    if (!PyCFunction_Check(object))
        return;
    PyCFunction& slot = reinterpret_cast<PyCFunctionObject*>(object)->m_ml->ml_meth;
    if (dladdr(&error_type, &ours) && dladdr(reinterpret_cast<void*>(slot), &its) && its.dli_fbase == ours.dli_fbase)
        replace(slot, std::make_integer_sequence<int, MAX_METHODS>());
}
