"""A CUTLASS 3 GEMM for Hopper, called as C++ would call it. The headers come from NVIDIA's package nvidia-cutlass."""

import importlib.metadata
from pathlib import Path

import torch

import jitcache

module = jitcache.HostModule(
    Path(__file__).with_suffix(".cu"),
    arch="sm_90a",
    include_dirs=[importlib.metadata.distribution("nvidia-cutlass").locate_file("cutlass_library/source/include")],
    options=["-O2", "--expt-relaxed-constexpr", "-DNDEBUG", "-Wno-deprecated-declarations"],
)
gemm = module.get_function("gemm")

a, b = (torch.randn(rows, 512, dtype=torch.half, device="cuda") for rows in (1024, 768))
d = torch.empty(1024, 768, dtype=torch.half, device="cuda")
gemm(a, b, d, scale=0.5)

torch.testing.assert_close(d.float(), 0.5 * a.float() @ b.float().T, rtol=1e-2, atol=1e-2)
print(f"multiplied {tuple(a.shape)} by {tuple(b.T.shape)}")
