"""Trains the example GPT with each state_dtype and three seeds, and plots the held-out loss.

python -m benchmarks.state_quality SVG
"""

import argparse
import itertools
import multiprocessing
import os
import statistics
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import matplotlib.pyplot as plt
import torch

from apex.normalization import FusedLayerNorm
from apex.optimizers import FusedAdamW
from examples.train_gpt import CONFIGS, GPT

CONFIG = CONFIGS["cpu"]
FORMATS = {"fp32": torch.float32, "bf16": torch.bfloat16, "8-bit": torch.int8}
SEEDS = range(3)
INTERVAL = 100
PAGE_BYTES = 2048


def split_text(device: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Windows to train on, and disjoint ones from every twentieth page."""
    text = torch.tensor(list("\n".join(dict.fromkeys(topics.values())).encode()), device=device)
    pages = text.unfold(0, PAGE_BYTES, PAGE_BYTES)
    held_out = torch.arange(len(pages), device=device) % 20 == 0
    size = CONFIG.context + 1
    return pages[~held_out].flatten().unfold(0, size, 1), pages[held_out].flatten().unfold(
        0, size, size
    )


def curve(name: str, seed: int, steps: int, device: str) -> list[float]:
    torch.set_num_threads(1)
    training, held_out = split_text(device)
    torch.manual_seed(seed)
    model = GPT(CONFIG, FusedLayerNorm).to(device)
    # With the default beta2 of 0.999, which is the hard case for a rounded second moment.
    optimizer = FusedAdamW(
        model.parameters(),
        CONFIG.lr,
        weight_decay=0.1,
        max_grad_norm=1.0,
        state_dtype=FORMATS[name],
    )
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    losses = []
    for step in range(1, steps + 1):
        model(training[torch.randint(len(training), (CONFIG.batch,))]).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step % INTERVAL == 0:
            with torch.no_grad():
                losses.append(model(held_out).item())
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plot", type=Path)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()

    runs = list(itertools.product(FORMATS, SEEDS))
    with ProcessPoolExecutor(
        min(len(runs), os.cpu_count()), multiprocessing.get_context("spawn")
    ) as pool:
        results = pool.map(
            partial(curve, steps=args.steps, device=args.device), *zip(*runs, strict=True)
        )
        curves = {name: [next(results) for _ in SEEDS] for name in FORMATS}
    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(figsize=(7, 4), layout="constrained")
    baseline = statistics.mean(losses[-1] for losses in curves["fp32"])
    for color, (name, runs) in enumerate(curves.items()):
        lines = axes.plot(
            range(INTERVAL, args.steps + 1, INTERVAL), torch.tensor(runs).T, f"C{color}", lw=1
        )
        lines[0].set_label(name)
        finals = [losses[-1] for losses in runs]
        mean = statistics.mean(finals)
        print(
            f"{name:6}{mean:.4f} ({mean / baseline - 1:+.2%}); by seed",
            *(f"{x:.4f}" for x in finals),
        )
    axes.set(xlabel="step", ylabel="held-out loss, nats per byte")
    axes.legend(title="moments (a line per seed)")
    figure.savefig(args.plot, metadata={"Date": None})


if __name__ == "__main__":
    main()
