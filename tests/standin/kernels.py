"""One real module for the runtime's tests, and a way to send a call down each launch path."""

import functools

import jitcache
import standin
from jitcache.runtime.launcher import COMPILED

#: Each of these is the one parameter of the kernel `take_<key>`.
TYPES = {
    "i8": "signed char",
    "u8": "unsigned char",
    "i16": "short",
    "i32": "int",
    "u32": "unsigned",
    "i64": "long long",
    "u64": "size_t",
    "bool": "bool",
    "half": "__half",
    "bf16": "__nv_bfloat16",
    "f32": "float",
    "f64": "double",
    "float2": "float2",
    "mixed": "Mixed",
    "floats": "float *",
    "const_floats": "const float *",
    "doubles": "double *",
    "ints": "int *",
    "halves": "__half *",
    "bf16s": "__nv_bfloat16 *",
    "float4s": "float4 *",
    "bytes": "unsigned char *",
    "void": "void *",
    "structs": "Mixed *",
    "pointers": "float **",
    "longs": "long long *",
    "uchar4s": "uchar4 *",
    "uchar4": "uchar4",
    "half2": "__half2",
    "float4": "float4",
    "double2": "double2",
    "complex": "cuda::std::complex<float>",
    "pair": "Pair",
}
#: `LEAK` lets a parameter escape, so that only `const` says whether the kernel writes through it.
LEAK = "\n#define LEAK(x) { __shared__ char sink[sizeof x]; memcpy(sink, &x, sizeof x); KEEP(sink); }\n"
LEAK += '#define KEEP(sink) asm volatile("" :: "l"(sink) : "memory")\n'
SOURCE = (
    LEAK
    + """
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda/std/complex>
struct Pair { int a, b; };
struct Mixed { char tag; double weight; };
struct Large { char data[5000]; };
__global__ void nothing() {}
__global__ void saxpy(float a, const float *x, float *y, size_t n) { *y = a * *x; }
__global__ void awkward(int block, int, int lambda) {}
__global__ void large(char c, Large value) {}
"""
    + "".join(f"__global__ void take_{key}({kind} value) LEAK(value)\n" for key, kind in TYPES.items())
)


@functools.cache
def module():
    return jitcache.Module(jitcache.build(SOURCE, arch="sm_90"))


@functools.cache
def module_with_variable():
    source = SOURCE + "__device__ int counter[3]; __global__ void count(int *x) { *x = counter[0]++; }"
    return jitcache.Module(jitcache.build(source, arch="sm_90"))


class BothPaths:
    """Calls a function through Python and through the compiled path, and insists that the driver sees no difference.

    It returns the launch, with the waits between streams under "waits", or raises the error that both gave.
    `compiled` then says whether the compiled path did the work itself; where it is not built, that is always None.
    """

    def __init__(self, function, check=True):
        self.function = module().get_function(function, check) if isinstance(function, str) else function
        self._python = self.function._call
        self.function._call = self._handed_back
        self.compiled = None

    def _handed_back(self, *args, **options):
        self.compiled = False if COMPILED else None
        return self._python(*args, **options)

    def __call__(self, *args, block=1, **options):
        outcomes = []
        for call in (self._python, self.function):
            standin.calls()
            self.compiled = True
            try:
                call(*args, block=block, **options)
            except jitcache.Error as error:
                assert not standin.calls("launch")
                outcomes.append((type(error), str(error)))
                continue
            calls = standin.calls("launch", "wait")
            (launch,) = (call for call in calls if call["call"] == "launch")
            waits = [(call["stream"], call["after"]) if call is not launch else "launch" for call in calls]
            outcomes.append({**launch, "waits": waits})
        assert outcomes[0] == outcomes[1], (args, outcomes)
        if isinstance(outcomes[0], tuple):
            raise outcomes[0][0](outcomes[0][1])
        return outcomes[0]


def address(value):
    return int(value).to_bytes(8, "little")
