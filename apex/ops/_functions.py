from collections.abc import Callable
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling

from apex import _C
from apex._routing import is_autocast_on, needs_standard_operators

# at::Reduction
_REDUCTIONS = {"none": 0, "mean": 1, "sum": 2}
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


class _Operators(Protocol):
    argmax: Callable[..., Tensor]
    dot: Callable[..., Tensor]
    smooth_l1: Callable[..., Tensor]
    cross_entropy: Callable[..., tuple[Tensor, Tensor]]


def _operators() -> _Operators:
    """Only torch.ops can be traced. apex._C has the same operators, without the cost of boxing."""
    return torch.ops.apex if is_compiling() else _C


def _goes_to_torch(x: Tensor, y: Tensor) -> bool:
    """A subclass, such as DTensor, knows torch's functions and not ours."""
    return type(x) not in _PLAIN_TYPES or type(y) not in _PLAIN_TYPES or needs_standard_operators()


def _reduction_code(reduction: str) -> int:
    if reduction not in _REDUCTIONS:
        raise ValueError(f"reduction must be 'none', 'mean' or 'sum', not {reduction!r}")
    return _REDUCTIONS[reduction]


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _arg_extreme(x: Tensor, dim: int | None, keepdim: bool, least: bool) -> Tensor:
    if _goes_to_torch(x, x) or not x.is_floating_point():
        return (torch.argmin if least else torch.argmax)(x, dim, keepdim)
    return _operators().argmax(x, dim, keepdim, least)


def argmax(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """``torch.argmax``. Ties give the first index, and NaN wins."""
    return _arg_extreme(x, dim, keepdim, False)


def argmin(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """``torch.argmin``. Ties give the first index, and NaN wins."""
    return _arg_extreme(x, dim, keepdim, True)


def dot(x: Tensor, y: Tensor, *, out_dtype: torch.dtype | None = None) -> Tensor:
    """``torch.dot``, summed in at least fp32.

    Args:
        out_dtype: By default the wider of the two dtypes. fp32 holds sums beyond fp16's range.
    """
    dtype = out_dtype or torch.promote_types(x.dtype, y.dtype)
    if _goes_to_torch(x, y) or not (x.is_floating_point() and y.is_floating_point()):
        math = torch.promote_types(x.dtype, y.dtype)
        if dtype.is_floating_point:
            math = torch.promote_types(math, torch.float32)
        return torch.dot(x.to(math), y.to(math)).to(dtype)
    return _operators().dot(x, y, dtype)


def smooth_l1_loss(
    input: Tensor, target: Tensor, reduction: str = "mean", beta: float = 1.0
) -> Tensor:
    """``torch.nn.functional.smooth_l1_loss``, with the reduction in the same pass."""
    code = _reduction_code(reduction)
    dtype = torch.promote_types(input.dtype, target.dtype)
    if is_autocast_on(input):
        dtype = torch.promote_types(dtype, torch.float32)
    # torch broadcasts with a warning, since unequal shapes are nearly always a mistake.
    unusual = input.shape != target.shape or not target.is_floating_point()
    if unusual or _goes_to_torch(input, target):
        loss = F.smooth_l1_loss(_widened(input), _widened(target), reduction=reduction, beta=beta)
        return loss.to(dtype)
    return _operators().smooth_l1(input, target, code, beta, dtype)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """``torch.nn.functional.cross_entropy`` for (N, C) logits and N class indices.

    The loss is fp32 for 16-bit logits too, of which no fp32 copy is made. The backward pass keeps
    the logits and each row's log-sum-exp.
    """
    code = _reduction_code(reduction)
    if _goes_to_torch(input, target):
        return F.cross_entropy(
            _widened(input),
            target,
            ignore_index=ignore_index,
            reduction=reduction,
            label_smoothing=label_smoothing,
        )
    return _operators().cross_entropy(input, target, ignore_index, code, label_smoothing)[0]
