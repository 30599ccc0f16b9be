"""Plots bandwidth against width from a "sweep width" run: python -m benchmarks.plot JSON SVG"""

import argparse
import json
import re
from pathlib import Path

import matplotlib.pyplot as plt

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("results", type=Path)
parser.add_argument("picture", type=Path)
args = parser.parse_args()

report = json.loads(args.results.read_text())
copy = report["bytes_per_us"] / 1e6
plt.rcParams["svg.fonttype"] = "none"
kinds = sorted({r["name"].split()[2] for r in report["results"] if "sweep width" in r["name"]})
figure, grid = plt.subplots(
    len(kinds),
    2,
    figsize=(11, 4 * len(kinds)),
    sharex=True,
    sharey=True,
    squeeze=False,
    layout="constrained",
)
for axes_row, kind in zip(grid, kinds, strict=True):
    for axes, passes in zip(axes_row, ("fwd", "fwd+bwd"), strict=True):
        curves: dict[str, list[tuple[int, float]]] = {}
        pattern = rf"sweep width {kind} \d+x(\d+) bf16 {re.escape(passes)}"
        for result in report["results"]:
            if match := re.fullmatch(pattern, result["name"]):
                for name, times in result["times"].items():
                    point = int(match[1]), copy * result["floor"] / times["device"]
                    curves.setdefault(name, []).append(point)
        for name, points in curves.items():
            axes.plot(*zip(*points, strict=True), marker=".", label=name, lw=1 + (name == "apex"))
        axes.axhline(copy, color="grey", linestyle=":", label="copy")
        axes.set(title=f"{kind} {passes}", ylim=(0, 1.1 * copy))
        axes.set_xscale("log", base=2)
grid[0, 0].legend()
figure.suptitle(f"bf16, 2^26 elements, {report['machine']}")
figure.supxlabel("width")
figure.supylabel("TB/s of the bytes that must move")
figure.savefig(args.picture, metadata={"Date": None})
