"""NVIDIA apex's functional forms and Function classes.

The classes keep ``apply`` and the signature of ``forward``, which Megatron inspects. They need no
``backward``: autograd is in C++. Unlike the functions, they ignore autocast.
"""

from typing import Any, ClassVar

import torch
from torch import Tensor

from apex.normalization._dispatch import Shape, normalize


def fused_layer_norm(
    input: Tensor, normalized_shape: Shape, eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    return normalize(input, None, None, normalized_shape, eps, memory_efficient, centered=True)[0]


def fused_layer_norm_affine(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    normalized_shape: Shape,
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    return normalize(input, weight, bias, normalized_shape, eps, memory_efficient, centered=True)[0]


def mixed_dtype_fused_layer_norm_affine(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    normalized_shape: Shape,
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    return normalize(
        input, weight, bias, normalized_shape, eps, memory_efficient, centered=True, mixed=True
    )[0]


def fused_rms_norm(
    input: Tensor, normalized_shape: Shape, eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    return fused_rms_norm_affine(input, None, normalized_shape, eps, memory_efficient)


def fused_rms_norm_affine(
    input: Tensor,
    weight: Tensor | None,
    normalized_shape: Shape,
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    return normalize(input, weight, None, normalized_shape, eps, memory_efficient, centered=False)[
        0
    ]


def mixed_dtype_fused_rms_norm_affine(
    input: Tensor,
    weight: Tensor,
    normalized_shape: Shape,
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    return normalize(
        input, weight, None, normalized_shape, eps, memory_efficient, centered=False, mixed=True
    )[0]


def manual_rms_norm(
    input: Tensor, normalized_shape: Shape, weight: Tensor | None, eps: float
) -> Tensor:
    """RMSNorm in standard operators, rounded to a 16-bit weight's dtype before it is scaled."""
    values = input.to(torch.promote_types(input.dtype, torch.float32))
    normalized = torch.nn.functional.rms_norm(values, list(normalized_shape), eps=eps)
    if weight is None:
        return normalized.to(input.dtype)
    return weight * (normalized.to(weight.dtype) if weight.dtype.itemsize == 2 else normalized)


class NormFunction:
    _centered: ClassVar[bool]
    _mixed: ClassVar[bool] = False
    forward: ClassVar[Any]

    @classmethod
    def apply(cls, *args: Any) -> Tensor:
        output: Tensor = cls.forward(None, *args)
        return output

    @classmethod
    def _run(cls, *args: Any) -> Tensor:
        return normalize(*args, centered=cls._centered, mixed=cls._mixed, autocast=False)[0]


class FusedLayerNormFunction(NormFunction):
    _centered = True

    @classmethod
    def forward(
        cls,
        ctx: Any,
        input: Tensor,
        normalized_shape: Shape,
        eps: float,
        memory_efficient: bool = False,
    ) -> Tensor:
        return cls._run(input, None, None, normalized_shape, eps, memory_efficient)


class FusedRMSNormFunction(FusedLayerNormFunction):
    _centered = False


class FusedLayerNormAffineFunction(NormFunction):
    _centered = True

    @classmethod
    def forward(
        cls,
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        normalized_shape: Shape,
        eps: float,
        memory_efficient: bool = False,
    ) -> Tensor:
        return cls._run(input, weight, bias, normalized_shape, eps, memory_efficient)


class FusedLayerNormAffineMixedDtypesFunction(FusedLayerNormAffineFunction):
    _mixed = True


class FusedRMSNormAffineFunction(NormFunction):
    _centered = False

    @classmethod
    def forward(
        cls,
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        normalized_shape: Shape,
        eps: float,
        memory_efficient: bool = False,
    ) -> Tensor:
        return cls._run(input, weight, None, normalized_shape, eps, memory_efficient)


class FusedRMSNormAffineMixedDtypesFunction(FusedRMSNormAffineFunction):
    _mixed = True
