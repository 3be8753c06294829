"""What a kernel costs the host inside torch.compile and jax.jit, beside the other ways to run it there.

Each function allocates its output and doubles 1,024 floats. The rows take turns, and each figure is the median of its
batches. The eager rows are measured before and after `import jitcache.torch`, each time beside torch's own `x * 2`.
It needs a GPU, torch, Triton and JAX.
"""

import os
import statistics
import time

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import numpy as np
import torch
import triton
import triton.language as tl

import jitcache

N, BATCH, ROUNDS = 1024, 100, 200
SOURCE = """
__global__ void twice(const float* x, float* out, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) out[i] = 2 * x[i];
}"""
TARGETS = (
    ("torch.compile, jitcache", "torch.compile, Triton", 1),
    ("torch.compile, jitcache", "torch.compile, custom_op", 0.8),
    ("jax.jit, jitcache", "jax.jit, x * 2", 1.2),
)
twice = jitcache.SourceModule(SOURCE).get_function("twice")


@triton.jit
def triton_twice(x, out, n):
    i = tl.program_id(0) * 256 + tl.arange(0, 256)
    tl.store(out + i, 2 * tl.load(x + i, mask=i < n), mask=i < n)


def with_jitcache(x):
    out = torch.empty_like(x)
    twice(x, out, N, block=256, grid=N // 256)
    return out


def with_triton(x):
    out = torch.empty_like(x)
    triton_twice[(N // 256,)](x, out, N)
    return out


def with_jax(x):
    return jitcache.jax.call(twice, x, jax.ShapeDtypeStruct(x.shape, x.dtype), N, block=256, grid=N // 256)


def measure(rows, x, wait):
    """Microseconds for one call of each function on `x`. `wait` takes a result, and returns it once it is ready."""
    samples = {name: [] for name in rows}
    for name, function in rows.items():
        np.testing.assert_array_equal(wait(function(x)), 2 * wait(x), err_msg=name)
    for _ in range(ROUNDS):
        for name, function in rows.items():
            start = time.perf_counter()
            for _ in range(BATCH):
                result = function(x)
            samples[name].append((time.perf_counter() - start) / BATCH * 1e6)
            wait(result)
    return {name: statistics.median(times) for name, times in samples.items()}


def measure_torch():
    x, wait = torch.rand(N, device="cuda"), lambda result: result.cpu().numpy()
    figures = measure({"eager, jitcache": with_jitcache, "eager, x * 2": lambda x: x * 2}, x, wait)
    import jitcache.torch  # noqa: F401

    figures |= measure({"imported, jitcache": with_jitcache, "imported, x * 2": lambda x: x * 2}, x, wait)
    operator = torch.library.custom_op(
        "benchmark::twice", with_jitcache, mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    operator.register_fake(torch.empty_like)
    rows = {"jitcache": with_jitcache, "Triton": with_triton, "custom_op": lambda x: operator(x)}
    return figures | measure(
        {f"torch.compile, {k}": torch.compile(f, fullgraph=True) for k, f in rows.items()}, x, wait
    )


def main():
    rows = {"jax.jit, jitcache": jax.jit(with_jax), "jax.jit, x * 2": jax.jit(lambda x: x * 2)}
    figures = measure_torch() | measure(rows, jax.numpy.arange(N, dtype="float32"), np.asarray)
    print(
        f"{torch.cuda.get_device_name()}; torch {torch.__version__}, Triton {triton.__version__}, JAX {jax.__version__}"
    )
    for name, micros in figures.items():
        print(f"{name:30}{micros:7.2f} µs")
    for ours, peer, target in TARGETS:
        ratio = figures[ours] / figures[peer]
        print(f"{ours} / {peer}: {ratio:.2f}, target {target}, {'met' if ratio <= target else 'MISSED'}")


if __name__ == "__main__":
    main()
