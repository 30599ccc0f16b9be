"""The norm modules. NVIDIA apex keeps its functional forms here too, so they are re-exported."""

import warnings
from collections.abc import Sequence
from typing import Any, overload

import torch
from torch import Tensor, nn
from torch.types import Device

from apex.normalization._dispatch import as_size, normalize
from apex.normalization._functional import (
    FusedLayerNormAffineFunction,
    FusedLayerNormAffineMixedDtypesFunction,
    FusedLayerNormFunction,
    FusedRMSNormAffineFunction,
    FusedRMSNormAffineMixedDtypesFunction,
    FusedRMSNormFunction,
    fused_layer_norm,
    fused_layer_norm_affine,
    fused_rms_norm,
    fused_rms_norm_affine,
    manual_rms_norm,
    mixed_dtype_fused_layer_norm_affine,
    mixed_dtype_fused_rms_norm_affine,
)
from apex.normalization._standard import decomposed, output_dtype, resolve_eps

__all__ = [
    "FusedLayerNorm",
    "FusedLayerNormAffineFunction",
    "FusedLayerNormAffineMixedDtypesFunction",
    "FusedLayerNormFunction",
    "FusedRMSNorm",
    "FusedRMSNormAffineFunction",
    "FusedRMSNormAffineMixedDtypesFunction",
    "FusedRMSNormFunction",
    "MixedFusedLayerNorm",
    "MixedFusedRMSNorm",
    "fused_layer_norm",
    "fused_layer_norm_affine",
    "fused_rms_norm",
    "fused_rms_norm_affine",
    "manual_rms_norm",
    "mixed_dtype_fused_layer_norm_affine",
    "mixed_dtype_fused_rms_norm_affine",
]


class _FusedNorm(nn.Module):
    __constants__ = ["_centered", "_mixed", "eps", "normalized_shape", "zero_centered_gamma"]  # noqa: RUF012

    _centered = True
    _mixed = False
    memory_efficient: bool
    zero_centered_gamma = False

    @overload
    def forward(self, input: Tensor, residual: None = None) -> Tensor: ...
    @overload
    def forward(self, input: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]: ...
    def forward(self: Any, input: Tensor, residual: Tensor | None = None):  # type: ignore[no-untyped-def]
        """Returns ``norm(input)``, or ``(norm(input + residual), input + residual)``."""
        # TorchScript compiles only this branch, and infers the return type from it.
        if torch.jit.is_scripting():  # type: ignore[attr-defined]
            assert residual is None, "a scripted norm takes no residual"
            return decomposed(
                input,
                None,
                self.weight,
                self.bias if hasattr(self, "bias") else None,
                list(self.normalized_shape),
                resolve_eps(self.eps, input),
                self._centered,
                self.zero_centered_gamma,
                output_dtype(input, self.weight, self._mixed),
            )[0]
        results = normalize(
            input,
            self.weight,
            self.bias if self._centered else None,
            self.normalized_shape,
            self.eps,
            self.memory_efficient,
            centered=self._centered,
            residual=residual,
            zero_centered=self.zero_centered_gamma,
            mixed=self._mixed,
        )
        return results[0] if residual is None else (results[0], results[-1])


class FusedLayerNorm(_FusedNorm, nn.LayerNorm):
    """``torch.nn.LayerNorm``, fused. docs/norms.md has the dtype rules.

    Args:
        memory_efficient: Keep the output for the backward pass instead of the input. Gradients
            lose accuracy where a weight is near zero, though they stay finite.
    """

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        memory_efficient: bool = False,
        *,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        shape = as_size(normalized_shape)
        nn.LayerNorm.__init__(self, shape, eps, elementwise_affine, bias, device, dtype)
        self.normalized_shape = shape
        self.memory_efficient = memory_efficient


class FusedRMSNorm(_FusedNorm, nn.RMSNorm):
    """``torch.nn.RMSNorm``, fused, with NVIDIA apex's default for eps.

    Args:
        memory_efficient: As for `FusedLayerNorm`.
        zero_centered_gamma: The weight starts at zero, and the scale is ``1 + weight`` in fp32.
    """

    _centered = False

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = 1e-5,
        elementwise_affine: bool = True,
        memory_efficient: bool = False,
        *,
        zero_centered_gamma: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        shape = as_size(normalized_shape)
        nn.RMSNorm.__init__(self, shape, eps, elementwise_affine, device, dtype)
        self.normalized_shape = shape
        self.memory_efficient = memory_efficient
        self.zero_centered_gamma = zero_centered_gamma
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.elementwise_affine:
            nn.init.constant_(self.weight, 0 if self.zero_centered_gamma else 1)


class _Mixed(_FusedNorm):
    _mixed = True
    _options: tuple[str, ...] = ()

    def __init__(
        self: Any,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        *,
        memory_efficient: bool = False,
        **kwargs: Any,
    ) -> None:
        if "elementwise_affine" in kwargs:
            if not kwargs["elementwise_affine"]:
                raise RuntimeError(f"{type(self).__name__} needs elementwise_affine=True")
            warnings.warn(f"{type(self).__name__} is always elementwise_affine", stacklevel=2)
        known = {key: kwargs[key] for key in ("device", "dtype", *self._options) if key in kwargs}
        super().__init__(normalized_shape, eps, True, memory_efficient, **known)


class MixedFusedLayerNorm(_Mixed, FusedLayerNorm):
    """`FusedLayerNorm` whose output has the weight's dtype. Unknown keywords are ignored."""

    _options = ("bias",)


class MixedFusedRMSNorm(_Mixed, FusedRMSNorm):
    """`FusedRMSNorm` whose output has the weight's dtype. Unknown keywords are ignored."""

    _options = ("zero_centered_gamma",)
