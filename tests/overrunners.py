"""Kernels for the tests of the overrun check. g++ compiles the random ones for the CPU too, to list their stores."""

import ctypes
import functools
import itertools
import operator
import random
import subprocess
from typing import NamedTuple

import numpy as np

import jitcache

USUAL = r"""
#include <cassert>
#include <cuda_fp16.h>
#include <cuda/std/mdspan>
#include <cuda/std/span>
#define I (int)(blockIdx.x * blockDim.x + threadIdx.x)
__global__ void guarded(XY, int n) { if (I < n) y[I] = x[I]; }
__global__ void inclusive(XY, int n) { if (I <= n) y[I] = x[I]; }
__global__ void previous(XY, int n, int first) { if (I >= first && I < n) y[I] = x[I] - x[I - 1]; }
__global__ void stencil(XY, int n) { if (I > 0 && I < n - 1) y[I] = x[I - 1] + x[I + 1]; }
__global__ void reversed(XY, int n, int from) { if (I < n) y[I] = x[from - I]; }
__global__ void strided(XY, size_t n) { for (size_t i = I; i < n; i += gridDim.x * blockDim.x) y[i] = x[i]; }
__global__ void unrolled(XY, int n) {
    #pragma unroll 4
    for (int i = I; i < n; i += gridDim.x * blockDim.x) y[i] = x[i];
}
__global__ void matrix(float *y, int rows, int columns, int pitch) {
    int row = blockIdx.y * blockDim.y + threadIdx.y;
    if (row < rows && I < columns) y[row * pitch + I] = 1;
}
__global__ void volume(float *y, int d, int h, int w) {
    int j = blockIdx.y * blockDim.y + threadIdx.y, k = blockIdx.z * blockDim.z + threadIdx.z;
    if (k < d && j < h && I < w) y[(k * h + j) * w + I] = 1;
}
__global__ void row_sums(XY, int rows, int n) {
    float sum = 0;
    if (I >= rows) return;
    for (int k = 0; k < n; k++) sum += x[I * n + k];
    y[I] = sum;
}
__global__ void warp_sums(XY, int rows) {
    if (I / 32 >= rows) return;
    float sum = x[I];
    for (int step = 16; step; step /= 2) sum += __shfl_down_sync(~0u, sum, step);
    if (threadIdx.x % 32 == 0) y[I / 32] = sum;
}
__global__ void tiles(float *y, int n) {
    for (int tile = 0; tile < (n + 31) / 32; tile++)
        if (tile * 32 + threadIdx.x < n) y[blockIdx.x * n + tile * 32 + threadIdx.x] = 1;
}
__global__ void padded(XY, int n, int end) {
    float sum = 0;
    if (I >= n) return;
    for (int k = I - n / 100; k <= I + n / 100; k++) if (k >= 0 && k < end) sum += x[k];
    y[I] = sum;
}
__global__ void walk(float *y, int n) { for (float *p = y, *end = y + n; p != end; p++) *p = 1; }
__global__ void vectors(XY, int n) { if (4 * I < n) ((float4 *)y)[I] = ((const float4 *)x)[I]; }
__global__ void counts(float *y, int n) { atomicAdd(y + I % n, 1); }
__global__ void clamp(XY) { if (x[0] < 0) y[I] = 0; else if (x[1] > 0) y[I] = sinf(x[1]); else y[I] = 2; }
__global__ void spans(cuda::std::span<const float> x, cuda::std::span<float> y) { if (I < x.size()) y[I] = x[I]; }
struct Job { const float *x; float *rows[2]; short n; };
__global__ void job(Job job) { if (I < job.n) job.rows[1][I] = job.x[I]; }
__global__ void staged(float *y) {
    extern __shared__ float stage[];
    stage[threadIdx.x] = I;
    __syncthreads();
    y[I] = stage[blockDim.x - 1 - threadIdx.x];
}
__global__ void printing(float *y, int n) { if (n < 0) printf("%d", n); y[I] = pow(n, 0.1); }
__global__ void total(float *y, int n) { if (I == n - 1) y[I + 1] = 1; }
__global__ void either(float *a, float *b, int flag) { (flag ? a : b)[I] = 1; }
__global__ void optional(XY) { y[I] = x ? x[I] : 0; }

// None of these goes outside its arrays if they hold zeros, and no launch can tell.
__global__ void gather(XY) { y[I + (int)x[0] - (x[1] ? 0 : I)] = 1; }
__global__ void flagged(XY) { if (x[0]) y[I] = 1; }
__global__ void leaves(XY) { if (!x[0]) return; y[I] = 1; }
__global__ void searches(XY, int n) { for (int i = 0; i < n; i++) { y[i] = 1; if (!x[0]) break; } }
__global__ void loaded_limit(XY) { for (int i = 0; i < x[0]; i++) y[I + i] = 1; }
__noinline__ __device__ void stop(const float *x) { if (!x[0]) asm("exit;"); }
__global__ void calls(XY) { stop(x); y[I] = 1; }
__global__ void timed(float *y) { if (clock64() < 0) y[I] = 1; }
__global__ void relocated(XY) { ((float *)x)[(size_t)(y - x)] = 1; }
// These fault before they overrun.
__global__ void asserts(float *y, int n) { assert(I < n); y[I] = 1; }
__global__ void traps(XY) { if (!x[0]) __trap(); y[I] = 1; }

// These read outside `x` on purpose.
__global__ void prefetch(const volatile float *x, float *y, int n) {
    float next = x[0];
    for (int i = 0; i < n; i++) { float now = next; next = x[i + 1]; y[i] = now; }
}
__global__ void masked(const volatile float *x, float *y, int n) { float v = x[I]; y[min(I, n - 1)] = I < n ? v : 0; }
__global__ void tile_in_part(XY, int n) {
    __shared__ float tile[128];
    tile[threadIdx.x] = x[I];
    __syncthreads();
    if (I < n) y[I] = tile[n - 1 - threadIdx.x];
}
__global__ void low_half(XY, int n) {
    __half2 pair = __floats2half2_rn(*(const volatile float *)&x[min(I, n - 1)], *(const volatile float *)&x[I]);
    if (I < n) ((__half2 *)y)[I] = pair; else *(__half *)y = pair.x;
}
__global__ void replaced(const volatile float *x, float *y, int n) {
    float v = x[I];
    for (int k = 0;; k++) { __syncthreads(); if (k >= n / 50) break; if (I >= n) v = x[k]; }
    y[min(I, n - 1)] = v;
}
__global__ void scratch(XY, int n) {
    __shared__ float tile[128];
    (n > 1024 ? y : tile)[I] = x[I];
    __syncthreads();
    if (I < n) y[I] = tile[n - 1 - I];
}
__global__ void capped(const volatile float *x, float *y, int n) { y[min(I, n - 1)] = fminf(x[I], I < n ? 9 : -INFINITY); }
__global__ void last_word(const char *x, float *y, int n) { if (I < n) y[I] = ((const int *)x)[I]; }
""".replace("XY", "const float *x, float *y")
_ONE, _FOUR, _PLANE = {"block": 64}, {"block": 256, "grid": 4}, {"block": (16, 16), "grid": (5, 5)}
#: A kernel of `USUAL`, its arguments, its sizes, and what its refusal says. A string is an array of so many floats.
LAUNCHES = [
    ("guarded", ["1000", "1000", 1000], _FOUR, None),
    ("guarded", ["1000", "1000", 1000], {"block": 256, "grid": 100_000}, None),
    (
        "guarded",
        ["1000", "1000", 1001],
        {"block": 256, "grid": 100_000},
        r"y\[1000\].*block \(3, 0, 0\), thread \(232,",
    ),
    ("guarded", ["999", "1000", 1000], _FOUR, r"read x\[999\], but x has 999 elements"),
    ("guarded", ["1", "1", -5], _FOUR, None),
    ("inclusive", ["1000", "1000", 1000], _FOUR, r"write y\[1000\]"),
    ("inclusive", ["1024", "1024", 1024], _FOUR, None),
    ("previous", ["1000", "1000", 1000, 0], _FOUR, r"read x\[-1\]"),
    ("previous", ["1000", "1000", 1000, 1], _FOUR, None),
    ("stencil", ["770", "770", 770], _FOUR, None),
    ("stencil", ["769", "770", 770], _FOUR, r"x\[769\].*block \(3, 0, 0\), thread \(0,"),
    ("reversed", ["900", "900", 900, 899], _FOUR, None),
    ("reversed", ["900", "900", 900, 900], _FOUR, r"x\[900\]"),
    ("reversed", ["900", "900", 900, 898], _FOUR, r"x\[-1\]"),
    *((name, [str(n), str(n), n], _FOUR, None) for name in ("strided", "unrolled") for n in (5, 4096, 7777, 10**6)),
    *(
        (name, [str(n), str(n - 1), n], _FOUR, rf"y\[{n - 1}\]")
        for name in ("strided", "unrolled")
        for n in (5, 4096, 4097, 7777, 10**6)
    ),
    ("matrix", ["2100", 30, 70, 70], _PLANE, None),
    ("matrix", ["2100", 70, 30, 70], _PLANE, r"write y\[\d+\]"),
    ("matrix", ["2100", 30, 71, 70], _PLANE, r"y\[2100\].*block \(4, 1, 0\), thread \(6, 13, 0\)"),
    ("volume", ["990", 9, 10, 11], {"block": (4, 4, 4), "grid": (3, 3, 3)}, None),
    ("volume", ["989", 9, 10, 11], {"block": (4, 4, 4), "grid": (3, 3, 3)}, r"block \(2, 2, 2\), thread \(2, 1, 0\)"),
    *(("row_sums", [str(50 * n), "50", 50, n], _ONE, None) for n in (1, 16, 99)),
    *(("row_sums", [str(50 * n - 1), "50", 50, n], _ONE, rf"x\[{50 * n - 1}\]") for n in (1, 16, 99)),
    ("warp_sums", ["896", "28", 28], _FOUR, None),
    ("warp_sums", ["896", "27", 28], _FOUR, r"y\[27\]"),
    ("warp_sums", ["864", "28", 28], _FOUR, r"read x\[864\]"),
    ("tiles", ["3000", 1000], {"block": 32, "grid": 3}, None),
    ("tiles", ["2999", 1000], {"block": 32, "grid": 3}, r"y\[2999\]"),
    ("padded", ["900", "900", 900, 900], _FOUR, None),
    ("padded", ["900", "900", 900, 901], _FOUR, r"x\[900\]"),
    ("walk", ["77", 77], _ONE, None),
    ("walk", ["77", 78], _ONE, r"y\[77\]"),
    ("vectors", ["1000", "1000", 1000], _FOUR, None),
    ("vectors", ["1004", "1001", 1001], _FOUR, r"write y\[100[123]\]"),
    ("counts", ["64", 64], _FOUR, None),
    ("counts", ["63", 64], _FOUR, r"y\[63\]"),
    ("clamp", ["2", "64"], _ONE, None),
    ("clamp", ["2", "63"], _ONE, r"y\[63\]"),
    ("spans", ["1000", "1000"], _FOUR, None),
    ("spans", ["1000", "999"], _FOUR, r"y\[999\]"),
    ("job", [["9", ["1", "9"], 9]], _ONE, None),
    ("job", [["9", ["9", "8"], 9]], _ONE, r"job.rows\[1\]\[8\], but job.rows\[1\] has 8"),
    ("staged", ["64"], {"block": 64, "shared": 256}, None),
    ("staged", ["64"], {"block": 64, "shared": 64}, "byte 252 of dynamic shared memory, but the launch has shared=64"),
    ("staged", ["64"], _ONE, "shared=0"),
    ("printing", ["63", 1], _ONE, r"y\[63\]"),
    ("total", ["701", 700], _FOUR, None),
    ("total", ["700", 700], _FOUR, r"y\[700\].*block \(2, 0, 0\), thread \(187,"),
    *(("either", [*sizes, flag], _ONE, None) for sizes, flag in ((["64", "1"], 1), (["1", "64"], 0))),
    ("either", ["63", "64", 1], _ONE, r"a\[63\]"),
    ("either", ["64", "63", 0], _ONE, r"b\[63\]"),
    ("optional", [None, "64"], _ONE, None),
    ("optional", ["63", "64"], _ONE, r"x\[63\]"),
    *((name, ["2", "1"], _ONE, None) for name in ("gather", "flagged", "leaves", "loaded_limit", "calls", "relocated")),
    ("searches", ["1", "1", 100], _ONE, None),
    ("timed", ["1"], _ONE, None),
    ("asserts", ["9", 9], _ONE, None),
    ("asserts", ["9", 10], _ONE, r"y\[9\]"),
    ("traps", ["1", "1"], _ONE, None),
]


def with_arrays(value, make):
    """The arguments of one of `LAUNCHES`, where `make` gives an array of some length."""
    if isinstance(value, list):
        return [with_arrays(each, make) for each in value]
    return make(int(value)) if isinstance(value, str) else value


def _signed(value, bits):
    return (value + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)


def _quotient(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def _instructions():
    """Yield PTX that sets `d` from `a`, `b` and `c`, the bits and the sign of those, the bits of `d`, and its value."""
    for bits, sign in itertools.product((16, 32, 64), "su"):
        kind, both = f"{sign}{bits}", functools.partial(lambda *row: row, bits, sign)
        plain = {"add": operator.add, "sub": operator.sub, "mul.lo": operator.mul, "min": min, "max": max}
        plain |= {
            "div": _quotient,
            "rem": lambda a, b: a - b * _quotient(a, b),
            "mul.hi": lambda a, b, n=bits: a * b >> n,
        }
        yield from (both(f"{name}.{kind} d, a, b;", bits, lambda a, b, c, f=f: f(a, b)) for name, f in plain.items())
        yield both(f"mad.lo.{kind} d, a, b, c;", bits, lambda a, b, c: a * b + c)
        yield both(f"mad.hi.{kind} d, a, b, c;", bits, lambda a, b, c, n=bits: (a * b >> n) + c)
        yield both(f"shr.{kind} d, a, s;", bits, lambda a, b, c: a >> b % 128)
        for name in ("lt", "le", "gt", "ge", "eq", "ne"):
            test = getattr(operator, name)
            yield both(
                f"setp.{name}.{kind} p, a, b; selp.{kind} d, a, c, p;",
                bits,
                lambda a, b, c, f=test: a if f(a, b) else c,
            )
        text = f"setp.lt.{kind} p, a, b; setp.gt.xor.{kind} p, a, c, !p; selp.{kind} d, 1, 0, p;"
        yield both(text, bits, lambda a, b, c: (a > c) ^ (a >= b))
        for width, other in itertools.product((8, 16, 32, 64), "su"):
            narrow = (lambda x, n=width: _signed(x, n)) if other == "s" else (lambda x, n=width: x % (1 << n))
            yield both(f"cvt.{other}{width}.{kind} d, a;", max(width, 16), lambda a, b, c, f=narrow: f(a))
        if bits < 64:
            yield both(f"mul.wide.{kind} d, a, b;", 2 * bits, lambda a, b, c: a * b)
        if bits > 16:
            field = (lambda a, b, c: _signed(a >> 5, 9)) if sign == "s" else (lambda a, b, c: (a >> 5) % 512)
            yield both(f"bfe.{kind} d, a, 5, 9;", bits, field)
    for bits in (16, 32, 64):
        for name, f in {"and": operator.and_, "or": operator.or_, "xor": operator.xor}.items():
            yield bits, "u", f"{name}.b{bits} d, a, b;", bits, lambda a, b, c, f=f: f(a, b)
        for name, f in {"not.b": operator.invert, "neg.s": operator.neg, "abs.s": abs}.items():
            yield bits, "s", f"{name}{bits} d, a;", bits, lambda a, b, c, f=f: f(a)
        yield bits, "u", f"shl.b{bits} d, a, s;", bits, lambda a, b, c: a << b % 128
    yield 32, "u", "bfi.b32 d, a, b, 4, 8;", 32, lambda a, b, c: b & ~0xFF0 | a % 256 << 4
    yield 32, "s", "mul24.lo.s32 d, a, b;", 32, lambda a, b, c: _signed(a, 24) * _signed(b, 24)
    yield 32, "u", "mad24.lo.u32 d, a, b, c;", 32, lambda a, b, c: a % 2**24 * (b % 2**24) + c
    yield 64, "u", "mov.b64 {s, d}, a;", 32, lambda a, b, c: a >> 32


def instruction_cases(count=12):
    """Return a source, and for each call of its kernels, a name, the three numbers and the result.

    A kernel stores its result in `*out`, or if that is null, uses it as an index of `y`.
    """
    generator, source, calls = random.Random(0), "", []
    edges = [
        0,
        1,
        2,
        31,
        32,
        64,
        *(sign * (1 << n) + step for n in (7, 15, 31, 63) for sign in (1, -1) for step in (0, -1)),
    ]
    for number, (bits, sign, text, width, formula) in enumerate(_instructions()):
        source += f"""
        __global__ void op{number}(char *y, long *out, size_t a, size_t b, size_t c) {{
            long d;
            asm("{{.reg .b{bits} a, b, c; .reg .b{width} d; .reg .b32 s; .reg .pred p; cvt.u{bits}.u64 a, %1;"
                "cvt.u{bits}.u64 b, %2; cvt.u{bits}.u64 c, %3; cvt.u32.u64 s, %2; and.b32 s, s, 127;"
                "{text} cvt.s64.s{width} %0, d;}}" : "=l"(d) : "l"(a), "l"(b), "l"(c));
            if (out) *out = d; else y[d] = 1;
        }}"""
        for attempt in range(count):
            numbers = [
                generator.choice([generator.choice(edges), generator.getrandbits(64), -1]) % 2**64 for _ in "abc"
            ]
            numbers[0] = numbers[0] if attempt else 1 << bits - 1
            a, b, c = (_signed(each, bits) if sign == "s" else each % (1 << bits) for each in numbers)
            is_open = text.startswith(("div", "rem")) and (b == 0 or (a, b) == (-(1 << bits - 1), -1))
            if not (is_open or (text.startswith(("neg", "abs")) and bits == 16 and a == -32768)):
                calls.append((f"op{number}", numbers, _signed(int(formula(a, b, c)), width)))
    return source, calls


_HOST = r"""
#include <algorithm>
#include <cstddef>
using std::max;
using std::min;
#define __global__ extern "C"
#define STORE(i) (rows[0] = blockIdx.x, rows[1] = blockIdx.y, rows[2] = threadIdx.x, rows[3] = threadIdx.y, \
                  rows[4] = (long)(i), rows += rows < end ? 5 : 0)
struct { unsigned x, y; } blockIdx, threadIdx, blockDim, gridDim;
long *rows, *end;
extern "C" long run(void (*kernel)(float *, const int *, int, int), const int *flags, int n, int m, const int *sizes,
                    long *out, long room)
{
    rows = out, end = out + 5 * (room - 1);
    gridDim = {(unsigned)sizes[0], (unsigned)sizes[1]}, blockDim = {(unsigned)sizes[2], (unsigned)sizes[3]};
    for (blockIdx.y = 0; blockIdx.y < gridDim.y; blockIdx.y++)
        for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++)
            for (threadIdx.y = 0; threadIdx.y < blockDim.y; threadIdx.y++)
                for (threadIdx.x = 0; threadIdx.x < blockDim.x; threadIdx.x++)
                    kernel(0, flags, n, m);
    return rows < end ? (rows - out) / 5 : -1;
}
"""
_ROOM = 400_000
#: Every index is nearer to 0 than this, which is within debug mode's guard bands.
_FARTHEST = 15_000


class _Writer:
    def __init__(self, seed):
        self._random, self._count = random.Random(seed), 0

    def _term(self, names):
        pick = self._random.choice
        a, b, small = pick(names[-3:]), pick([*names, "n", "m"]), self._random.randint(2, 9)
        plain = [a, f"{a} + {b}", f"{a} + {pick(names)}", f"{a} + {small}", f"{a} - 1", f"{small} * {a}"]
        rare = [f"{a} / {small}", f"{a} % m", f"{a} / m", f"({a} & {small})", f"({a} >> 1)", f"n - 1 - {a}"]
        rare += [f"min({a}, {b})", f"max({a}, {b})", f"({self._test(names)} ? {a} : {b})", f"(signed char){a}"]
        return pick([*plain, *plain, f"{a} % 50 * m + {b}", *rare])

    def _test(self, names):
        pick = self._random.choice
        a, b = pick(names[-3:]), pick(["n", "n", "m", "n - 1", "n * m", pick(names)])
        usual = [f"{a} < {b}", f"{a} < {b}", f"{a} <= {b}", f"{a} + 3 < {b}", f"(unsigned){a} < (unsigned)({b})"]
        rare = [f"{a} > 0", f"{a} % 32 == 0", f"{a} != {b}", f"{a} >= {b}", f"flags[{a} & 63]", "m > 20"]
        return pick([*usual, *usual, *rare])

    def _loop(self, names, k):
        pick = self._random.choice
        start, limit = pick(names), pick(["n", "m", "m", "5"])
        heads = [
            f"int {k} = 0; {k} < {limit}; {k}++",
            f"int {k} = 1; {k} <= {limit}; {k} += 3",
            f"int {k} = {start}; {k} < {limit} * 3; {k} += blockDim.x * gridDim.x",
            f"int {k} = threadIdx.x; {k} < {limit}; {k} += blockDim.x",
            f"int {k} = {limit}; {k} >= 0; {k} -= 2",
            f"int {k} = 0; {k} < (size_t){limit}; {k}++",
            f"int {k} = {limit}; {k} != 0; {k}--",
            f"int {k} = {limit}; {k} > 0; {k} >>= 1",
            f"int {k} = 0; {k} < flags[{start} & 63]; {k}++",
        ]
        return f"{pick(['', '', '_Pragma(NO_UNROLL) '])}for ({pick(heads)})"

    def block(self, names, depth=0, loops=0):
        random, lines, names = self._random, [], list(names)
        for _ in range(random.randint(0, 3)):
            self._count += 1
            kind, name = random.random(), f"v{self._count}"
            if kind < 0.2:
                lines.append(f"int {name} = {self._term(names)};")
                names.append(name)
            elif kind < 0.3:
                lines.append(f"p += {random.choice(['1', 'm', '-1', 'g'])};")
            elif kind < 0.45:
                leave = random.choice(["return", "break", "continue"]) if loops else "return"
                lines.append(f"if (!({self._test(names)})) {leave};")
            elif kind < 0.7 and depth < 3:
                test = self._test(names) + random.choice(
                    ["", "", f" && {self._test(names)}", f" || {self._test(names)}"]
                )
                lines.append(f"if ({test}) {self.block(names, depth + 1, loops)}")
                lines += [f"else {self.block(names, depth + 1, loops)}"] if random.random() < 0.3 else []
            elif depth < 3 and loops < 2:
                lines.append(f"{self._loop(names, name)} {self.block([*names, name], depth + 1, loops + 1)}")
        if not depth or not lines or random.random() < 0.6:
            lines.append(f"STORE({random.choice(['', '', 'p + '])}{self._term(names)});")
        return "{\n" + "\n".join(lines) + "\n}"


def kernel_source(seed):
    return f"""
__global__ void k{seed}(float *y, const int *flags, int n, int m) {{
int r = blockIdx.y * blockDim.y + threadIdx.y, t = threadIdx.x, g = blockIdx.x * blockDim.x + t, p = 0;
{_Writer(seed).block(["r", "t", "g"])}
}}"""


class Case(NamedTuple):
    """A launch of the kernel `name`, with an array of `length` floats for `y`."""

    name: str
    length: int
    flags: np.ndarray
    n: int
    m: int
    grid: tuple
    block: tuple
    #: A row for each store outside the array: the block's x and y, the thread's x and y, and the index.
    outside: np.ndarray


def device_source(seeds):
    return '#define NO_UNROLL "unroll 1"\n#define STORE(i) y[i] = 1\n' + "".join(map(kernel_source, seeds))


def cases(seeds, folder, launches=6):
    """Launches of each kernel, for which its array is just long enough or a little too short."""
    text = _HOST + '#define NO_UNROLL "GCC unroll 1"\n' + "".join(map(kernel_source, seeds))
    path = folder / f"twins{seeds[0]}.so"
    subprocess.run(["g++", "-w", "-shared", "-fPIC", "-o", path, "-xc++", "-"], input=text.encode(), check=True)
    twins, rows = ctypes.CDLL(str(path)), np.empty((_ROOM, 5), np.int64)
    for seed in seeds:
        generator = np.random.default_rng(seed)
        for _ in range(launches):
            n, m, *sizes = (int(generator.integers(1, most)) for most in (200, 40, 6, 3, 70, 4))
            flags = generator.integers(0, generator.integers(1, 4), 64, np.int32)
            arguments = (flags.ctypes, n, m, np.array(sizes, np.int32).ctypes, rows.ctypes, ctypes.c_long(_ROOM))
            count = twins.run(twins[f"k{seed}"], *arguments)
            indices = rows[: max(count, 0), 4]
            if count >= 0 and np.all(abs(indices) < _FARTHEST):
                length = max(int(indices.max(initial=0)) + 1 - int(generator.choice([0, 0, 0, 1, 1, 20])), 1)
                outside = rows[:count][(indices < 0) | (indices >= length)]
                yield Case(f"k{seed}", length, flags, n, m, tuple(sizes[:2]), tuple(sizes[2:]), outside)


def refusal(function, *args, **options):
    """The message with which a launch is refused as an overrun, or None if it runs."""
    try:
        function(*args, **options)
    except jitcache.ArgumentError as error:
        assert "Nothing was launched" in str(error)
        return str(error)
    return None
