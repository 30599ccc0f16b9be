"""In-place arithmetic over lists of tensors, as ``torch._foreach_*_`` takes them.

Tensors in a list may differ in dtype, layout and device. The maths is in at least fp32.
"""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias, TypeVar, cast

import torch
from torch import Tensor

from apex import _C

__all__ = ["abs_", "add_", "copy_", "div_", "exp_", "lerp_", "mul_", "remainder_", "sub_"]

# One number or 0-dim tensor for all, or a number or a tensor for each.
Operand: TypeAlias = float | Tensor | Iterable[float] | Iterable[Tensor]
_Function = TypeVar("_Function", bound=Callable[..., Any])


def _eager(function: _Function) -> _Function:
    return cast(_Function, torch.compiler.disable(function))


@_eager
def abs_(tensors: Iterable[Tensor]) -> None:
    """``x = |x|``"""
    _C.foreach_abs_(tensors)


@_eager
def exp_(tensors: Iterable[Tensor]) -> None:
    """``x = e ** x``"""
    _C.foreach_exp_(tensors)


@_eager
def add_(tensors: Iterable[Tensor], other: Operand, *, alpha: float = 1) -> None:
    """``x += alpha * other``"""
    _C.foreach_add_(tensors, other, alpha)


@_eager
def sub_(tensors: Iterable[Tensor], other: Operand, *, alpha: float = 1) -> None:
    """``x -= alpha * other``"""
    _C.foreach_sub_(tensors, other, alpha)


@_eager
def mul_(tensors: Iterable[Tensor], other: Operand) -> None:
    """``x *= other``"""
    _C.foreach_mul_(tensors, other)


@_eager
def div_(tensors: Iterable[Tensor], other: Operand) -> None:
    """``x /= other``"""
    _C.foreach_div_(tensors, other)


@_eager
def remainder_(tensors: Iterable[Tensor], other: Operand) -> None:
    """``x %= other``, which has the sign of `other`."""
    _C.foreach_remainder_(tensors, other)


@_eager
def lerp_(tensors: Iterable[Tensor], ends: Iterable[Tensor], weight: Operand) -> None:
    """``x += weight * (end - x)``, as in a moving average of weights."""
    _C.foreach_lerp_(tensors, ends, weight)


@_eager
def copy_(tensors: Iterable[Tensor], sources: Iterable[Tensor], non_blocking: bool = False) -> None:
    """``x = source``, in the dtype of x."""
    _C.foreach_copy_(tensors, sources, non_blocking)
