"""Each way into the norms, reductions and losses, on inputs so small that the host's time shows."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial

import fused_layer_norm_cuda as raw
import torch
import torch.nn.functional as F
import xentropy_cuda

from apex import normalization, ops
from apex.contrib.layer_norm import FastLayerNorm
from apex.contrib.xentropy import SoftmaxCrossEntropyLoss
from apex.normalization import fused_layer_norm as functional
from benchmarks.harness import DTYPES, Call, Case, within_host_allowance

EPS = 1e-5
# A decoding step, the tokens that reach one expert, and a batch for ViT-S.
SHAPES = [(1, 2048), (37, 1024), (8 * 197, 384)]


def modules(*classes: type) -> list[Callable]:
    def bind(cls: type, x: torch.Tensor, *_) -> Call:
        return partial(cls(x.shape[1], EPS).to(x), x)

    return [partial(bind, cls) for cls in classes]


def functions(*bodies: Callable) -> list[Callable]:
    return [partial(partial, body) for body in bodies]


def torch_layer_norm(x, w, *_):
    return F.layer_norm(x, w.shape, w, w, EPS)


def torch_rms_norm(x, w, *_):
    return F.rms_norm(x, w.shape, w, EPS)


def torch_losses(x, _, __, labels):
    return F.cross_entropy(x, labels, reduction="none")


# Ours and torch's. Each binds (a matrix, a row, a second matrix, labels) and returns the call.
DIFFERENTIABLE = {
    "FusedLayerNorm": modules(normalization.FusedLayerNorm, torch.nn.LayerNorm),
    "FusedRMSNorm": modules(normalization.FusedRMSNorm, torch.nn.RMSNorm),
    "MixedFusedLayerNorm": modules(normalization.MixedFusedLayerNorm, torch.nn.LayerNorm),
    "MixedFusedRMSNorm": modules(normalization.MixedFusedRMSNorm, torch.nn.RMSNorm),
    "FastLayerNorm": modules(FastLayerNorm, torch.nn.LayerNorm),
    "fused_layer_norm_affine": functions(
        lambda x, w, *_: functional.fused_layer_norm_affine(x, w, w, w.shape, EPS), torch_layer_norm
    ),
    "fused_rms_norm_affine": functions(
        lambda x, w, *_: functional.fused_rms_norm_affine(x, w, w.shape, EPS), torch_rms_norm
    ),
    "FusedLayerNormAffineFunction": functions(
        lambda x, w, *_: functional.FusedLayerNormAffineFunction.apply(x, w, w, w.shape, EPS),
        torch_layer_norm,
    ),
    "smooth_l1_loss": functions(
        lambda x, _, y, __: ops.smooth_l1_loss(x, y), lambda x, _, y, __: F.smooth_l1_loss(x, y)
    ),
    "dot": functions(lambda _, w, *__: ops.dot(w, w), lambda _, w, *__: torch.dot(w, w)),
    "cross_entropy": functions(
        lambda x, *rest: ops.cross_entropy(x, rest[-1]),
        lambda x, *rest: F.cross_entropy(x, rest[-1]),
    ),
    "SoftmaxCrossEntropyLoss": functions(
        lambda x, *rest: SoftmaxCrossEntropyLoss.apply(x, rest[-1], 0.0, -1), torch_losses
    ),
}
FORWARD_ONLY = {
    "argmax": functions(lambda x, *_: ops.argmax(x, 1), lambda x, *_: torch.argmax(x, 1)),
    "argmin": functions(lambda x, *_: ops.argmin(x, 0), lambda x, *_: torch.argmin(x, 0)),
    "fused_layer_norm_cuda.forward_affine": functions(
        lambda x, w, *_: raw.forward_affine(x, w.shape, w, w, EPS)[0], torch_layer_norm
    ),
    "fused_layer_norm_cuda.rms_forward_affine": functions(
        lambda x, w, *_: raw.rms_forward_affine(x, w.shape, w, EPS)[0], torch_rms_norm
    ),
    "xentropy_cuda.forward": functions(
        lambda x, *rest: xentropy_cuda.forward(x, rest[-1], 0.0, False)[0], torch_losses
    ),
}


def set_up(bind: Callable, check: Callable | None, shape, dtype, device: str, backward) -> Call:
    draw = partial(torch.rand, device=device, dtype=dtype, requires_grad=backward)
    labels = torch.randint(shape[1], shape[:1], device=device)
    inputs = draw(shape), draw(shape[1]), draw(shape).detach(), labels
    forward = bind(*inputs)
    result = forward()
    if check:
        expected = check(*(t.double() if t.is_floating_point() else t for t in inputs))()
        torch.testing.assert_close(result, expected.to(result.dtype))
    if not backward:
        return forward
    upstream = torch.rand_like(result)
    return lambda: forward().backward(upstream)


def cases(device: str) -> Iterator[Case]:
    for name, (ours, theirs) in (DIFFERENTIABLE | FORWARD_ONLY).items():
        passes = (False, True) if name in DIFFERENTIABLE else (False,)
        for shape, (label, dtype), backward in itertools.product(SHAPES, DTYPES.items(), passes):
            inputs = shape, dtype, device, backward
            yield Case(
                f"sweep calls {name} {shape[0]}x{shape[1]} {label} fwd{'+bwd' * backward}",
                {
                    "apex": partial(set_up, ours, theirs, *inputs),
                    "torch": partial(set_up, theirs, None, *inputs),
                },
                limit=within_host_allowance,
                takes_turns=True,
            )
