"""Trains a small GPT on real text twice, with stock PyTorch and with apex, and compares them."""

import argparse
import multiprocessing
import resource
import statistics
import sys
import time
import unicodedata
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from apex.normalization import FusedLayerNorm
from apex.optimizers import FusedAdam


@dataclass(frozen=True)
class Config:
    device: str
    width: int
    layers: int
    context: int
    batch: int
    steps: int
    lr: float


CONFIGS = {
    "cpu": Config("cpu", width=128, layers=4, context=64, batch=16, steps=500, lr=2e-3),
    "cuda": Config("cuda", width=512, layers=8, context=256, batch=16, steps=300, lr=5e-4),
}


class Block(nn.Module):
    def __init__(self, width: int, norm: type[nn.LayerNorm]) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = norm(width), norm(width)
        self.qkv, self.projection = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, -1, 32)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.projection(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(self.mlp_norm(x))


class GPT(nn.Module):
    """Its tokens are bytes of UTF-8, so it reads text in any language."""

    def __init__(self, config: Config, norm: type[nn.LayerNorm]) -> None:
        super().__init__()
        self.tokens = nn.Embedding(256, config.width)
        self.positions = nn.Parameter(torch.randn(config.context, config.width))
        blocks = [Block(config.width, norm) for _ in range(config.layers)]
        self.body = nn.Sequential(*blocks, norm(config.width), nn.Linear(config.width, 256))

    def forward(self, windows: Tensor) -> Tensor:
        with torch.autocast("cuda", torch.bfloat16, enabled=windows.is_cuda):
            logits = self.body(self.tokens(windows[:, :-1]) + self.positions)
        return F.cross_entropy(logits.flatten(0, 1).float(), windows[:, 1:].flatten())


def show_progress(name: str, step: int, steps: int, loss: float) -> None:
    if step % 10 == 0 or step == steps:
        line = f"\r{name:8}|{'#' * (30 * step // steps):30}| {step}/{steps}, loss {loss:.3f}"
        print(line, end="\n" if step == steps else "", file=sys.stderr, flush=True)


def read_text(path: Path) -> str:
    """The same text whatever its encoding and line endings."""
    from charset_normalizer import from_bytes  # only --text needs it

    try:
        match = from_bytes(path.read_bytes(), cp_isolation=["utf_8", "utf_16", "cp1252"]).best()
    except OSError as error:
        sys.exit(f"cannot read {path}: {error.strerror}")
    if match is None:
        sys.exit(f"{path} is not text in UTF-8, UTF-16 or Windows-1252")
    return unicodedata.normalize("NFC", "\n".join(str(match).splitlines()))


def train(use_apex: bool, text: bytes, config: Config) -> dict[str, float]:
    torch.manual_seed(0)
    model = GPT(config, FusedLayerNorm if use_apex else nn.LayerNorm).to(config.device)
    options = dict(lr=config.lr, betas=(0.9, 0.95), weight_decay=0.1)
    if use_apex:
        optimizer = FusedAdam(model.parameters(), **options, max_grad_norm=1.0)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), **options, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, config.steps)
    data = torch.frombuffer(bytearray(text), dtype=torch.uint8).to(config.device)
    windows = data.unfold(0, config.context + 1, 1)

    losses, seconds = [], []
    for step in range(1, config.steps + 1):
        batch = windows[torch.randint(len(windows), (config.batch,))].long()
        start = time.perf_counter()
        loss = model(batch)
        loss.backward()
        if not use_apex:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
        schedule.step()
        show_progress("apex" if use_apex else "PyTorch", step, config.steps, losses[-1])

    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    peak = torch.cuda.max_memory_allocated() if config.device == "cuda" else resident
    return {
        "loss (last 20 steps)": statistics.mean(losses[-20:]),
        "step time (ms)": statistics.median(seconds) * 1e3,
        "peak memory (MiB)": peak / 2**20,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="default: the Python language reference")
    parser.add_argument(
        "--device", choices=CONFIGS, default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument("--steps", type=int)
    args = parser.parse_args()

    config = CONFIGS[args.device]
    if args.steps is not None:
        if args.steps < 1:
            parser.error("--steps must be at least 1")
        config = Config(**{**vars(config), "steps": args.steps})
    text = read_text(args.text) if args.text else "\n".join(topics.values())
    if len(text) <= config.context:
        sys.exit(
            f"{args.text} has {len(text)} characters; training needs more than {config.context}"
        )

    results = []
    for use_apex in (False, True):
        # A process each, so that neither inherits the other's peak memory.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            results.append(process.submit(train, use_apex, text.encode(), config).result())
    print(f"\n{'on ' + config.device:22}{'PyTorch':>10}{'apex':>10}")
    for name in results[0]:
        print(f"{name:22}{results[0][name]:10.3f}{results[1][name]:10.3f}")


if __name__ == "__main__":
    main()
