"""Draws the figures that `python benchmarks FOLDER` left in FOLDER. Needs matplotlib.

python benchmarks/chart.py FOLDER
"""

import json
import re
import sys
from pathlib import Path

from matplotlib.figure import Figure

#: The rows that only the tables show.
_DETAILS = "asking|threads|JSON|get_function|turned off|TensorMap|CUtensorMap"

folder = Path(sys.argv[1])
builds = json.loads((folder / "builds.json").read_text())["milliseconds"]
launch = json.loads((folder / "launch.json").read_text())
panels = {
    "First hit in a new process, fp16 (ms)": builds["first hit in a new process"]["fp16"],
    "Miss after an edit, CUB (ms)": builds["miss after an edit"]["cub"],
    "One launch (µs)": {k: v for k, v in launch["microseconds"].items() if not re.search(_DETAILS, k)},
}

figure = Figure(figsize=(8, 8), layout="constrained")
heights = [len(bars) + 1 for bars in panels.values()]
for axes, (title, bars) in zip(figure.subplots(len(panels), height_ratios=heights), panels.items(), strict=True):
    names = sorted(bars, key=bars.get, reverse=True)
    colours = ["#2a7ab9" if name.startswith("jitcache") else "#b4b4b4" for name in names]
    drawn = axes.barh(names, [bars[name] for name in names], color=colours)
    axes.bar_label(drawn, [f"{bars[name]:,.{0 if bars[name] >= 100 else 1}f}" for name in names], padding=3)
    axes.set_title(title, loc="left", fontweight="bold")
    axes.set_xticks([])
    axes.margins(x=0.1)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
figure.supxlabel(f"{launch['gpu']}. Shorter is better.", fontsize=9)
figure.savefig(folder / "performance.png", dpi=100)
