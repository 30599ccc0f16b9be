"""LayerNorm and RMSNorm, through their modules."""

import importlib.util
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch

from apex.normalization import FusedLayerNorm, FusedRMSNorm
from benchmarks.harness import Call, Case, Result, level_with_peers, within_host_allowance
from tests import reference

EPS = 1e-5
ROTATION_BYTES = 200_000_000  # four times an H100's L2 cache

# The share of the floor to reach: forward, and forward plus backward.
TARGETS = {
    (8192, 768): (0.80, 0.72),
    (262144, 128): (0.92, 0.90),
    (32768, 1024): (0.92, 0.90),
    (16384, 4096): (0.96, 0.90),
    (8192, 8192): (0.96, 0.90),
    (4096, 32768): (0.94, 0.82),
    (16384, 1001): (0.80, 0.72),
}
SWEEP_WIDTHS = [50, 64, 72, 96, 100, 150, 200, 300, 384, 768, 1001, 1030, 1536, 2560]
SWEEP_WIDTHS += [4100, 5120, 8200, 12288, 20001, 32768, 50257, 65536, 100003, 131072, 262144]
SWEEP_ELEMENTS = 2**26


@dataclass(frozen=True)
class Workload:
    centered: bool
    rows: int
    width: int
    backward: bool = False
    form: str = "bf16"  # a dtype, "autocast" (from fp32), "residual" or "fp32 residual"
    layers: int = 1

    @property
    def dtypes(self) -> tuple[torch.dtype, torch.dtype, torch.dtype | None]:
        """Of the input and weight, the output, and the residual."""
        bf16, fp16, fp32 = torch.bfloat16, torch.float16, torch.float32
        return {
            "bf16": (bf16, bf16, None),
            "fp16": (fp16, fp16, None),
            "fp32": (fp32, fp32, None),
            "autocast": (fp32, bf16, None),
            "residual": (bf16, bf16, bf16),
            "fp32 residual": (bf16, bf16, fp32),
        }[self.form]

    @property
    def floor_bytes(self) -> int:
        x, y, r = (dtype.itemsize if dtype else 0 for dtype in self.dtypes)
        # Backward reads what was normalised, dy and dsum, and writes dx in each input's dtype.
        backward = (r or x) + y + r + x + (r if r != x else 0)
        return self.rows * self.width * (x + y + 2 * r + self.backward * backward)

    @property
    def name(self) -> str:
        kind, passes = (
            "layernorm" if self.centered else "rmsnorm",
            "fwd+bwd" if self.backward else "fwd",
        )
        return f"{kind} {self.rows}x{self.width} {self.form} {passes}"


class AddThenNorm(torch.nn.Module):
    def __init__(self, norm: torch.nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        self.norm, self.dtype = norm, dtype

    def forward(self, x, residual=None):
        total = x if residual is None else x + residual
        y = self.norm(total.to(x.dtype)).to(self.dtype)
        return y if residual is None else (y, total)


def apex_module(work: Workload) -> torch.nn.Module:
    return (FusedLayerNorm if work.centered else FusedRMSNorm)(work.width, EPS)


def adapted(norm: torch.nn.Module, work: Workload) -> torch.nn.Module:
    x, y, residual = work.dtypes
    return norm if x == y and residual is None else AddThenNorm(norm, y)


def torch_module(work: Workload) -> torch.nn.Module:
    return adapted(
        (torch.nn.LayerNorm if work.centered else torch.nn.RMSNorm)(work.width, EPS), work
    )


def compiled_module(work: Workload) -> torch.nn.Module:
    torch.compiler.reset()
    return torch.compile(torch_module(work), dynamic=False)


def liger_module(work: Workload) -> torch.nn.Module:
    from liger_kernel.transformers import LigerLayerNorm, LigerRMSNorm

    norm = (
        LigerLayerNorm(work.width, EPS, bias=True)
        if work.centered
        else LigerRMSNorm(work.width, EPS)
    )
    return adapted(norm, work)


def check(
    work: Workload, module: torch.nn.Module, inputs: list, upstream: list, results: list
) -> None:
    rows = slice(None, None, max(work.rows // 8, 1))
    total = sum(t.detach()[rows] for t in inputs).double().requires_grad_()
    y = reference.norm(total, module.weight, getattr(module, "bias", None), 1, EPS, work.centered)
    outputs = [y, total][: len(inputs)]
    expected = [
        *outputs,
        *torch.autograd.grad(outputs, total, [g[rows].double() for g in upstream]),
    ]
    for actual, wanted in zip(results, expected, strict=False):
        torch.testing.assert_close(actual[rows], wanted.to(actual.dtype))


def set_up(make: Callable[[Workload], torch.nn.Module], work: Workload, device: str) -> Call:
    x_dtype, y_dtype, residual_dtype = work.dtypes
    layers = [make(work).to(device, x_dtype) for _ in range(work.layers)]
    params = [p for layer in layers for p in layer.parameters()]
    for p in params:
        p.data.uniform_(0.5, 1.5)

    def draw(*dtypes: torch.dtype | None) -> list:
        return [torch.randn(work.rows, work.width, device=device, dtype=d) for d in dtypes if d]

    count = min(ROTATION_BYTES // (work.rows * work.width * x_dtype.itemsize) + 1, 16)
    samples = [
        ([t.requires_grad_() for t in draw(x_dtype, residual_dtype)], draw(y_dtype, residual_dtype))
        for _ in range(count if device == "cuda" else 1)
    ]
    rotation = itertools.cycle(samples)

    def forward(inputs: list) -> list:
        for layer in layers:
            outputs = layer(*inputs)
            inputs = [outputs] if residual_dtype is None else outputs
        return list(inputs)

    if work.form == "autocast":
        forward = torch.autocast(device, y_dtype)(forward)

    def call() -> list:
        inputs, upstream = next(rotation)
        outputs = forward(inputs)
        if not work.backward:
            return outputs
        return [*outputs, *torch.autograd.grad(outputs, [*inputs, *params], upstream)]

    if make is apex_module and work.layers == 1:
        check(work, layers[0], *samples[0], call())
    return call


def case(work: Workload, device: str, prefix: str = "", **details) -> Case:
    makers = {"apex": apex_module, "torch": torch_module}
    if details.get("metric") == "device":
        makers["compiled"] = compiled_module
        if importlib.util.find_spec("liger_kernel") and work.width <= 65536:
            makers["liger"] = liger_module
    contenders = {name: partial(set_up, make, work, device) for name, make in makers.items()}
    return Case(prefix + work.name, contenders, **details)


def shares_for(work: Workload) -> tuple[float, float] | None:
    """Those of the nearest case in TARGETS that is no larger. Unaligned widths go together."""
    neighbours = [
        (abs(math.log(width / work.width)), -rows, shares)
        for (rows, width), shares in TARGETS.items()
        if rows * width <= work.rows * work.width
        and (
            width % 8 != 0 if work.width % 8 else width % 8 == 0 and 0.5 <= width / work.width <= 2
        )
    ]
    return min(neighbours)[-1] if neighbours else None


def device_case(work: Workload, prefix: str = "") -> Case:
    def limit(result: Result) -> float:
        level = level_with_peers(result)
        shares = shares_for(work)
        return min(level, result.floor / shares[work.backward]) if shares else level

    return case(work, "cuda", prefix, floor_bytes=work.floor_bytes, metric="device", limit=limit)


def cases(device: str) -> Iterator[Case]:
    kinds, passes = (True, False), (False, True)
    if device == "cpu":
        for centered, form in itertools.product(kinds, ("fp32", "bf16")):
            work = Workload(centered, 4096, 1024, True, form)
            limit = partial(Result.peer_limit, speedup=1 if centered else 4)
            yield case(work, device, floor_bytes=work.floor_bytes, limit=limit)
        return

    for centered, shape, backward in itertools.product(kinds, TARGETS, passes):
        yield device_case(Workload(centered, *shape, backward))
    decoding = Workload(True, 8, 4096)
    on_host = dict(limit=within_host_allowance, takes_turns=True)
    yield case(decoding, device, "host ", **on_host)
    yield case(replace(decoding, backward=True, layers=32), device, "host 32 x ", **on_host)

    forms = ("fp16", "fp32", "autocast", "residual", "fp32 residual")
    for form, shape, backward in itertools.product(forms, TARGETS, passes):
        yield device_case(Workload(True, *shape, backward, form), "sweep form ")
    for centered, width, backward in itertools.product(kinds, SWEEP_WIDTHS, passes):
        work = Workload(centered, SWEEP_ELEMENTS // width + 1, width, backward)
        yield device_case(work, "sweep width ")
    for width, rows, backward in itertools.product((768, 5120), (1, 16, 128, 600, 2500), passes):
        yield device_case(Workload(True, rows, width, backward), "sweep rows ")
