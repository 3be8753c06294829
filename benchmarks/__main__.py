"""Every benchmark, in one run. One is left out where the GPU or a library that it needs is missing.

python benchmarks [FOLDER]      # FOLDER gets the figures as JSON, and the chart
"""

import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
folder = Path(sys.argv[1]) if sys.argv[1:] else None
NEEDS = {
    "launch": "torch, cupy",
    "overruns": "torch",
    "debug": "torch",
    "memory": "torch, cupy",
    "arrays": "torch, cupy",
    "operations": "torch, cupy",
    "frameworks": "torch, triton, jax",
    "tuning": "torch, triton",
    "extensions": "torch",
}


def can_run(name):
    probe = f"import {NEEDS[name]}; torch.zeros(1, device='cuda')"
    return subprocess.run([sys.executable, "-c", probe], capture_output=True).returncode == 0


if folder:
    folder.mkdir(parents=True, exist_ok=True)

failed = False
NAMES = (
    "launch",
    "writes",
    "overruns",
    "debug",
    "memory",
    "arrays",
    "operations",
    "frameworks",
    "tuning",
    "builds",
    "host",
)
for name in (*NAMES, "extensions", "scale"):
    print(f"\n== {name}", flush=True)
    if name in NEEDS and not can_run(name):
        print(f"left out: it needs a GPU, {NEEDS[name]}")
        continue
    output = ["--json", folder / f"{name}.json"] if folder and name in ("builds", "launch", "operations") else []
    failed |= bool(subprocess.run([sys.executable, HERE / f"{name}.py", *output]).returncode)
if folder and not failed and can_run("launch"):
    failed = bool(subprocess.run([sys.executable, HERE / "chart.py", folder]).returncode)
sys.exit(failed)
