"""Draws the manual's charts from a run's results: python -m benchmarks.plot CHART JSON SVG"""

import argparse
import itertools
import json
import re
from pathlib import Path

import matplotlib.pyplot as plt

HEADLINE = {
    "training llama 2x2048 bf16": "Training step, Llama 1B in bf16",
    "bf16 clip+adamw llama": "Its clipping and AdamW, fp32-exact",
    "clip+adamw lora": "Clipping and AdamW, 448 LoRA tensors",
    "muon gpt2": "Muon, GPT-2",
    "layernorm 32768x1024 bf16 fwd+bwd": "LayerNorm 32768 x 1024, both passes",
    "rmsnorm 16384x4096 bf16 fwd+bwd": "RMSNorm 16384 x 4096, both passes",
    "cross_entropy 8192x128256 bf16 fwd+bwd": "Cross-entropy 8192 x 128256, both passes",
}
COLOURS = {"apex": "tab:blue", "compiled": "tab:orange", "torch": "tab:grey", "liger": "tab:green"}


def headline(report: dict) -> plt.Figure:
    results = {result["name"]: result for result in report["results"]}
    figure, axes = plt.subplots(figsize=(9, 5), layout="constrained")
    for row, name in enumerate(HEADLINE):
        result = results[name]
        times = {who: each[result["metric"]] for who, each in result["times"].items()}
        shown = [who for who in ("apex", "compiled", "torch") if who in times]
        for place, who in enumerate(shown):
            middle = row + (place - (len(shown) - 1) / 2) * 0.27
            bar = axes.barh(middle, times[who] / times["torch"], 0.25, color=COLOURS[who])
            axes.bar_label(bar, [f"{times[who] / 1e3:.3g} ms"], padding=3, fontsize=8)
    axes.set_yticks(range(len(HEADLINE)), HEADLINE.values())
    axes.set(xlim=(0, 1.12), xlabel=f"time, as a share of PyTorch's, on one {report['machine']}")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    labels = {"apex": "apex", "compiled": "torch.compile", "torch": "PyTorch"}
    patches = [plt.Rectangle((0, 0), 1, 1, color=COLOURS[who]) for who in labels]
    figure.legend(patches, labels.values(), loc="outside upper right", ncols=3, frameon=False)
    return figure


def widths(report: dict) -> plt.Figure:
    copy = report["bytes_per_us"] / 1e6
    figure, grid = plt.subplots(
        2, 2, figsize=(11, 8), sharex=True, sharey=True, layout="constrained"
    )
    panels = itertools.product(("layernorm", "rmsnorm"), ("fwd", "fwd+bwd"))
    for axes, (kind, passes) in zip(grid.flat, panels, strict=True):
        curves: dict[str, list[tuple[int, float]]] = {}
        pattern = rf"sweep width {kind} \d+x(\d+) bf16 {re.escape(passes)}"
        for result in report["results"]:
            if match := re.fullmatch(pattern, result["name"]):
                for who, times in result["times"].items():
                    point = int(match[1]), copy * result["floor"] / times["device"]
                    curves.setdefault(who, []).append(point)
        for who, points in curves.items():
            axes.plot(*zip(*points, strict=True), marker=".", label=who, color=COLOURS[who])
        axes.axhline(copy, color="black", linestyle=":", label="copy")
        axes.set(title=f"{kind} {passes}", ylim=(0, 1.1 * copy))
        axes.set_xscale("log", base=2)
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside right upper", frameon=False)
    figure.suptitle(f"bf16, 2^26 elements, {report['machine']}")
    figure.supxlabel("width")
    figure.supylabel("TB/s of the bytes that must move")
    return figure


def main() -> None:
    charts = {"headline": headline, "widths": widths}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chart", choices=charts)
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path)
    args = parser.parse_args()
    plt.rcParams["svg.fonttype"] = "none"
    figure = charts[args.chart](json.loads(args.results.read_text()))
    figure.savefig(args.picture, metadata={"Date": None})


main()
