"""Kernels that write their arrays in many ways, for the tests of what jitcache reads from PTX.

Each is `(float* a, float* b, const float* c, int n)`. It is run by one warp with n = 1, on arrays of 1,024 floats.
"""

import random

HEAD = r"""
#include <cuda_fp16.h>
#define I threadIdx.x
#define SHARED(p) (unsigned)__cvta_generic_to_shared(p)
typedef unsigned long long Word;
struct Pair { float *from, *to; int at; };
__device__ float* remembered;
__device__ __noinline__ float get(const float* p, int i) { return p[i]; }
__device__ __noinline__ void put(float* p, int i, float v) { p[i] = v; }
__device__ __noinline__ void move(Pair p) { put(p.to, p.at, get(p.from, p.at) + 1); }
__device__ __noinline__ float* after(float* p, int i) { return p + i; }
__device__ __noinline__ void down(float* p, float* q, int i) { if (i > 0) { down(q, p, i - 1); __syncwarp(); } else p[I] = 5; }
__device__ __noinline__ void put_far(float* p, size_t i) { *(float*)((char*)p + (i << 2) + i / 4096) = 7; }
__device__ __noinline__ void other(float* p, int i, float v) { p[i] = v + 1; }
"""
#: By its name, each kernel's body, the arrays that a run changes, and any others that cannot be ruled out.
CASES = {
    "nothing": ("", ""),
    "plain": ("b[I] = a[I] + c[I] + 1", "b"),
    "both": ("a[I] += 1; b[I] += 1", "ab"),
    "strided": ("for (float *p = a + I, *q = b + I; p < a + 512 * n; p += 32, q += 32) *q = *p + 1", "b"),
    "vectors": ("((float4*)b)[I] = make_float4(((float4*)a)[I].y + 1, 2, 3, 4)", "b"),
    "halves": ("((__half2*)b)[I] = __hadd2(((__half2*)a)[I], __floats2half2_rn(100, 100))", "b"),
    "gathered": ("b[(int)a[I] & 31] = 7", "b"),
    "indexed_by_a_long": ("((char*)b)[((long long*)a)[I] & 255] = 7", "b"),
    "atomic": ("atomicAdd(b, a[I] + 1)", "b"),
    "atomic_result": ("b[I] = 9 + atomicExch(a + I, 3.f)", "ab"),
    "compare_and_swap": ("atomicCAS((Word*)a + I, ((Word*)a)[I], ((Word*)b)[I] + 1)", "a"),
    "streaming": ("__stcs(b + I, __ldg(a + I) + __ldcs(c + I) + 1)", "b"),
    "volatile_": ("((volatile float*)b)[I] = ((volatile float*)a)[I] + 1", "b"),
    "copied": ("memcpy(b, a, 100 * n)", "b"),
    "cleared": ("memset(a, 0, 100 * n)", "a"),
    "staged": ("__shared__ float s[32]; s[I] = a[I]; __syncthreads(); b[I] = s[31 - I] + 1", "b"),
    "printed": ('if (n > 1) printf("%f", a[I]); b[I] = 7', "b"),
    "chosen": ("(n ? a : b)[I] = 7", "a", "b"),
    "never": ("if (n > 1) a[I] = 7", "", "a"),
    "swapped": ("for (int i = 0; i <= n; i++) { b[I] = a[I] + 1; float* t = a; a = b; b = t; }", "ab"),
    "one_register_for_two": (
        "const float* s = c; if (n) { float* d = a + n * blockIdx.x; d[I] = c[I] + 2; __syncthreads(); s = d; } b[I] = s[I ^ 1]",
        "ab",
    ),
    "ping_pong": (
        "const float* s = c; for (int i = 0; i <= n; i++) { float* d = i & 1 ? a : b; d[I] = s[I ^ 1] + 2; __syncwarp(); s = d; }",
        "ab",
    ),
    "recurrent": (
        "float* last = a; for (int i = 0; i <= n; i++) { float* d = b + 32 * i; d[I] = last[I] + 2; last = d; }",
        "b",
    ),
    "reused_in_assembly": (
        """asm volatile("{.reg .b64 p; .reg .f32 v; .reg .pred no; setp.eq.s32 no, %3, 0; mov.b64 p, %2; ld.f32 v, [p];"
                        "mov.b64 p, %0; @no mov.b64 p, %1; add.s64 p, p, 4; st.f32 [p], v;}" ::"l"(a), "l"(b), "l"(c), "r"(n))""",
        "a",
        "b",
    ),
    "cast_with_a_wide_index": ("put_far((float*)c, I + n)", "c"),
    "cast": ("const_cast<float*>(c)[I] = a[I] + 1", "c"),
    "cast_in_a_call": ("put((float*)c, I, a[I] + 1)", "c"),
    "aligned": ("*(float*)((Word)(b + I + 4) & ~15ull) = *a + 1", "b"),
    "peeled": ("b[I + (-(Word)a & 15) / 4 + (Word)c % 16] = 7", "b"),
    "counted": ("b[(c + n - a) & 255] = 7", "b", "a"),
    "offset_to_another": ("b[(int)(a - b) + (int)I] = 7", "a", "b"),
    "scrambled": ("((float*)(((Word)a ^ n) * n ^ n))[I] = *b + 1", "a"),
    "in_halves": ("((float*)__shfl_sync(~0, (Word)(b + I), 3))[I] = *a + 1", "b"),
    "as_a_double": ("((float*)(Word)((double)(Word)b * n))[I] = *a + 1", "b"),
    "through_shared": ("__shared__ float* volatile p; p = b; p[I] = a[I] + 1", "b"),
    "through_local": ("float* volatile list[2] = {b, b + 32}; list[n][I] = a[I] + 1", "b"),
    "through_a_variable": ("remembered = b; __syncthreads(); remembered[I] = a[I] + 1", "b"),
    "const_escapes": ("remembered = (float*)c; b[I] = 7", "b"),
    "called": ("put(b, I, get(a, I) + 1)", "b"),
    "called_with_a_struct": ("move({a, b, (int)I})", "b"),
    "returned": ("*after(b, I) = *a + 1", "b"),
    "recursive": ("down(a, b, n)", "b", "a"),
    "called_by_address": ("void (*volatile f)(float*, int, float) = n ? put : other; f(b, I, a[I] + 1)", "b"),
    "assembly": ('asm volatile("st.global.f32 [%0], %1;" ::"l"(b + I), "f"(a[I] + 1))', "b"),
    "reduction": ('asm volatile("red.global.add.f32 [%0+4], %1;" ::"l"(b + I), "f"(a[I] + 1))', "b"),
    "one_name_in_two_blocks": (
        """float v; asm volatile("{.reg .b64 p; cvta.to.global.u64 p, %1; ld.global.f32 %0, [p];}" : "=f"(v) : "l"(c));
        asm volatile("{.reg .pred ok; .reg.b64 p; setp.ne.s32 ok, %2, 0; /* st [%3]; */ mov.b64 p, %0;"
                     "here: @ok st.f32 [p], %1;}" ::"l"(b), "f"(v + 1), "r"(n), "l"(a))""",
        "b",
    ),
    "prefetched": ('asm volatile("prefetch.global.L2 [%0];" ::"l"(a)); b[I] = 7', "b"),
    "copied_to_shared": (
        """__shared__ float s[32];
        asm volatile("cp.async.ca.shared.global [%0], [%1], 4; cp.async.wait_all;" ::"r"(SHARED(s + I)), "l"(a + I) : "memory");
        b[I] = s[I] + 1""",
        "b",
    ),
    **{
        name: (
            f"""__shared__ __align__(16) float s[32]; s[I] = a[I] + 1; asm volatile("fence.proxy.async;" ::: "memory");
            __syncthreads();
            if (!I) asm volatile("{instruction} [%0], [%1], 128; cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"
                                 ::"l"(b), "r"(SHARED(s)) : "memory")""",
            "b",
        )
        for name, instruction in {
            "bulk_copy": "cp.async.bulk.global.shared::cta.bulk_group",
            "bulk_reduction": "cp.reduce.async.bulk.global.shared::cta.bulk_group.xor.b32",
        }.items()
    },
    "matrix": (
        """asm volatile("{.reg .f32 t<8>; wmma.load.c.sync.aligned.row.m16n16k16.f32 {t0,t1,t2,t3,t4,t5,t6,t7}, [%0], 16;"
                        "wmma.store.d.sync.aligned.col.m16n16k16.f32 [%1], {t0,t1,t2,t3,t4,t5,t6,t7}, 16;}" ::"l"(a), "l"(b))""",
        "b",
    ),
}


def source(bodies):
    return HEAD + "".join(
        f"__global__ void {name}(float* a, float* b, const float* c, int n) {{ {body}; }}\n"
        for name, body in bodies.items()
    )


def cases():
    return source({name: body for name, (body, *_) in CASES.items()})


# Each of these gives back the pointer P, for n = 1. The first kind keeps it in sight.
_PLAIN = ("(P + n - 1)", "(float*)((char*)P + 4 * n - 4)", "(float*)((Word)P & ~3ull)", "(n ? P : nullptr)")
_HIDDEN = (
    "after(P, n - 1)",
    "(float*)__shfl_sync(~0, (Word)P, 0)",
    "(float*)((Word)P * n)",
    "(float*)((Word)P >> n << n)",
    "(float*)((Word)(unsigned)((Word)P >> 32) * n << 32 | (unsigned)(Word)P / n)",
    "[&](float* p) { float* volatile kept[2] = {nullptr, p}; return kept[n]; }(P)",
)
_STORES = (
    "P[I] = V",
    "atomicAdd(P + I, V)",
    "put(P, I, V)",
    "__stcg(P + I, V)",
    "for (int i = I; i < 99 * n; i += 32) P[i] = V",
)
_LOADS = ("P[I]", "get(P, I)", "__ldcg(P + I)")


def random_kernels(seed, count):
    """By its name, each kernel's body, the arrays that a run changes, and those whose pointers it hides."""
    choose, kernels = random.Random(seed), {}
    for number in range(count):
        statements, written, hidden = [], set(), set()

        def pointer(name, hidden=hidden):
            text = name
            for _ in range(choose.randrange(4)):
                text = (way := choose.choice(_PLAIN * 3 + _HIDDEN)).replace("P", f"({text})")
                hidden.update(name * (way in _HIDDEN))
            return f"({text})"

        for _ in range(choose.randrange(1, 3)):
            target, value = choose.choice("ab"), choose.choice(_LOADS).replace("P", pointer(choose.choice("ab")))
            statements.append(choose.choice(_STORES).replace("P", pointer(target)).replace("V", f"{value} + 2"))
            written.add(target)
        kernels[f"random{number}"] = ("; ".join(statements), written, hidden)
    return kernels
