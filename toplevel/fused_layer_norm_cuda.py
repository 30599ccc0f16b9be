"""NVIDIA apex's raw norm entry points, outside autograd. They take CPU tensors too.

The backward functions take the input as `xy`, or the output if `memory_efficient`.
"""

from collections.abc import Sequence

from torch import Tensor

from apex import _C

Shape = Sequence[int]


def _forward(
    x: Tensor,
    shape: Shape,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    centered: bool,
    like: Tensor,
) -> list[Tensor]:
    y, invvar, *mean = _C.raw_norm(
        x, None, weight, bias, shape, eps, centered, False, False, like.dtype
    )
    return [y, *mean, invvar]


def _backward(
    dy: Tensor,
    mean: Tensor | None,
    invvar: Tensor,
    xy: Tensor,
    shape: Shape,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    memory_efficient: bool,
    centered: bool,
) -> list[Tensor]:
    operands = dy, None, xy, invvar, mean, weight, bias
    wanted = xy.dtype, None, weight is not None, bias is not None
    return _C.raw_norm_backward(*operands, shape, eps, centered, False, memory_efficient, *wanted)


def forward(x: Tensor, shape: Shape, eps: float) -> list[Tensor]:
    return _forward(x, shape, None, None, eps, centered=True, like=x)


def forward_affine(
    x: Tensor, shape: Shape, weight: Tensor, bias: Tensor, eps: float
) -> list[Tensor]:
    return _forward(x, shape, weight, bias, eps, centered=True, like=x)


def forward_affine_mixed_dtypes(
    x: Tensor, shape: Shape, weight: Tensor, bias: Tensor, eps: float
) -> list[Tensor]:
    return _forward(x, shape, weight, bias, eps, centered=True, like=weight)


def rms_forward(x: Tensor, shape: Shape, eps: float) -> list[Tensor]:
    return _forward(x, shape, None, None, eps, centered=False, like=x)


def rms_forward_affine(x: Tensor, shape: Shape, weight: Tensor, eps: float) -> list[Tensor]:
    return _forward(x, shape, weight, None, eps, centered=False, like=x)


def rms_forward_affine_mixed_dtypes(
    x: Tensor, shape: Shape, weight: Tensor, eps: float
) -> list[Tensor]:
    return _forward(x, shape, weight, None, eps, centered=False, like=weight)


def backward(
    dy: Tensor,
    mean: Tensor | None,
    invvar: Tensor,
    xy: Tensor,
    shape: Shape,
    eps: float,
    memory_efficient: bool = False,
) -> Tensor:
    return _backward(dy, mean, invvar, xy, shape, None, None, eps, memory_efficient, True)[0]


def backward_affine(
    dy: Tensor,
    mean: Tensor | None,
    invvar: Tensor,
    xy: Tensor,
    shape: Shape,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    memory_efficient: bool = False,
) -> list[Tensor]:
    return _backward(dy, mean, invvar, xy, shape, weight, bias, eps, memory_efficient, True)


def rms_backward(
    dy: Tensor, invvar: Tensor, xy: Tensor, shape: Shape, eps: float, memory_efficient: bool = False
) -> Tensor:
    return _backward(dy, None, invvar, xy, shape, None, None, eps, memory_efficient, False)[0]


def rms_backward_affine(
    dy: Tensor,
    invvar: Tensor,
    xy: Tensor,
    shape: Shape,
    weight: Tensor,
    eps: float,
    memory_efficient: bool = False,
) -> list[Tensor]:
    return _backward(dy, None, invvar, xy, shape, weight, None, eps, memory_efficient, False)
