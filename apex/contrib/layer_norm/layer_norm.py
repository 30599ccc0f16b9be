"""NVIDIA apex's names for its faster LayerNorm. Here they run the same kernels, at any width."""

from typing import Any

from torch import Tensor

from apex.normalization._functional import NormFunction, mixed_dtype_fused_layer_norm_affine
from apex.normalization.fused_layer_norm import MixedFusedLayerNorm


class FastLayerNormFN(NormFunction):
    _centered = True
    _mixed = True

    @classmethod
    def forward(
        cls,
        ctx: Any,
        x: Tensor,
        gamma: Tensor,
        beta: Tensor,
        epsilon: float,
        memory_efficient: bool = False,
    ) -> Tensor:
        return cls._run(x, gamma, beta, gamma.shape, epsilon, memory_efficient)


def _fast_layer_norm(
    x: Tensor, weight: Tensor, bias: Tensor, epsilon: float, memory_efficient: bool
) -> Tensor:
    return mixed_dtype_fused_layer_norm_affine(
        x, weight, bias, weight.shape, epsilon, memory_efficient
    )


class FastLayerNorm(MixedFusedLayerNorm):
    def __init__(self, hidden_size: int, eps: float = 1e-5, memory_efficient: bool = False) -> None:
        super().__init__(hidden_size, eps, memory_efficient=memory_efficient)

    @property
    def epsilon(self) -> float:
        return self.eps

    @epsilon.setter
    def epsilon(self, value: float) -> None:
        self.eps = value
