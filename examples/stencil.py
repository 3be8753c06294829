"""Heat spreads over a plate. A graph replays a hundred small time steps with one call."""

import time

import numpy as np

import jitcache
from jitcache import gpuarray

SOURCE = """
__global__ void laplacian(const float *u, float *out, int n) {
    int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y, at = y * n + x;
    if (x > 0 && y > 0 && x < n - 1 && y < n - 1)
        out[at] = u[at - 1] + u[at + 1] + u[at - n] + u[at + n] - 4 * u[at];
}
"""
N, STEPS, ROUNDS = 256, 100, 20

laplacian = jitcache.SourceModule(SOURCE).get_function("laplacian")
start = np.zeros((N, N), np.float32)
start[0] = 100  # One edge is kept hot.
u, change = gpuarray.to_gpu(start), gpuarray.zeros((N, N), np.float32)


def advance(u):
    for _ in range(STEPS):
        laplacian(u, change, N, threads=(N, N))
        u += 0.2 * change  # In place, so that each replay goes on from the last one's result.


def solve(run):
    u.set(start)
    began = time.perf_counter()
    for _ in range(ROUNDS):
        run()
    return u.get(), time.perf_counter() - began


with jitcache.Graph() as graph:
    advance(u)

expected, call_seconds = solve(lambda: advance(u))
found, graph_seconds = solve(graph.replay)
assert (found == expected).all() and found[10, N // 2] > 50
print(
    f"{STEPS * ROUNDS} steps took {1000 * call_seconds:.1f} ms as calls, and {1000 * graph_seconds:.1f} ms as a graph"
)
