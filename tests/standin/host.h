// Enough of CUDA C++ for g++ to compile a generated kernel, and for the CPU to run it. See host.py.
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <math.h>
#include <utility>

#define __global__
#define __device__
#define __host__
#define __shared__ static
#define __launch_bounds__(...)
#include <vector_types.h>
#include <vector_functions.h>

static uint3 threadIdx_, blockIdx, gridDim;
static dim3 blockDim_;
// cuRAND declares two of these as constants. With the macros, it declares these functions again instead.
static const uint3 *thread_index() { return &threadIdx_; }
static const dim3 *block_size() { return &blockDim_; }
#define threadIdx (*thread_index())
#define blockDim (*block_size())

template <class T, class U> auto min(T x, U y) { return y < x ? y : x; }
template <class T, class U> auto max(T x, U y) { return x < y ? y : x; }
inline float __int_as_float(int bits) { float x; memcpy(&x, &bits, 4); return x; }

// Each thread of a block is a coroutine. One that waits lets all the others run up to the same point.
namespace host {
constexpr size_t STACK = 1 << 16;
static void *scheduler[5], *threads[1024][5];
static bool has_ended[1024];
static unsigned lanes[2][1024], shuffles[1024];
static void (*body)();
static void **params;

[[noreturn, gnu::noinline]] static void jump(void **to) { __builtin_longjmp(to, 1); }
[[gnu::noinline]] static void wait()
{
    if (!__builtin_setjmp(threads[threadIdx.x]))
        jump(scheduler);
}
static void start()
{
    body();
    has_ended[threadIdx.x] = true;
    jump(scheduler);
}
[[gnu::noinline]] static void resume(bool is_new)
{
    alignas(64) static char stacks[1024][STACK];
    if (__builtin_setjmp(scheduler))
        return;
    if (!is_new)
        jump(threads[threadIdx.x]);
#ifdef __x86_64__
    asm volatile("mov %0, %%rsp; call *%1" ::"r"(stacks[threadIdx.x] + STACK), "r"(start) : "memory");
#else
    asm volatile("mov sp, %0; blr %1" ::"r"(stacks[threadIdx.x] + STACK), "r"(start) : "memory");
#endif
}

template <class... Params, size_t... At>
void call(void (*kernel)(Params...), std::index_sequence<At...>)
{
    auto load = [](auto *type, void *bytes) {
        alignas(16) char aligned[sizeof *type];
        return *(decltype(type))memcpy(aligned, bytes, sizeof aligned);
    };
    kernel(load((Params *)nullptr, params[At])...);
}
template <class... Params> void call(void (*kernel)(Params...)) { call(kernel, std::index_sequence_for<Params...>()); }

template <auto Kernel>
void run(const unsigned *sizes, void **arguments)
{
    gridDim = {sizes[0], 1, 1}, blockDim_ = {sizes[3], 1, 1}, params = arguments, body = [] { call(Kernel); };
    for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++) {
        memset(has_ended, 0, sizeof has_ended), memset(shuffles, 0, sizeof shuffles);
        for (bool is_new = true, goes_on = true; goes_on; is_new = false)
            for (goes_on = false, threadIdx_.x = 0; threadIdx.x < blockDim.x; threadIdx_.x++)
                if (!has_ended[threadIdx.x])
                    resume(is_new), goes_on |= !has_ended[threadIdx.x];
    }
}
}  // namespace host

inline void __trap() { abort(); }
inline void __syncthreads() { host::wait(); }
inline unsigned __shfl_sync(unsigned, unsigned word, unsigned lane)
{
    unsigned *words = host::lanes[host::shuffles[threadIdx.x]++ % 2];
    words[threadIdx.x] = word;
    host::wait();
    return words[threadIdx.x / 32 * 32 + lane];
}
