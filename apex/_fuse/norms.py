"""The classes that `fuse` gives to norms: one per formula, each with the original's dtype rule.

They read the original's attributes at every call, so a later change of eps or weight counts.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from apex._routing import is_autocast_on
from apex.normalization._dispatch import Shape, normalize
from apex.normalization._standard import output_dtype


class SwappedNorm(nn.Module):
    """
    Attributes:
        narrowed: Under autocast, the output has the autocast dtype.
    """

    narrowed = False

    def _normalize(
        self,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        shape: Shape,
        eps: float | None,
        dtype: torch.dtype,
        centered: bool = False,
        zero_centered: bool = False,
    ) -> Tensor:
        """The output has `dtype`, which is one operand's or wider than both."""
        if weight is None:
            input = input.to(dtype)
        mixed = dtype != output_dtype(input, weight, False)
        if mixed and weight is not None:
            weight = weight.to(dtype)
        return normalize(
            input,
            weight,
            bias,
            shape,
            eps,
            centered=centered,
            zero_centered=zero_centered,
            mixed=mixed,
            autocast=self.narrowed,
        )[0]


def _devices_where_autocast_widens(operator: str) -> tuple[str, ...]:
    """This differs between devices and between releases of torch, so its dispatcher is asked."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return tuple(d for d in ("cpu", "cuda") if has_kernel(operator, f"Autocast{d.upper()}"))


_LAYER_NORM_WIDENS = _devices_where_autocast_widens("aten::layer_norm")
_RMS_NORM_WIDENS = _devices_where_autocast_widens("aten::rms_norm")


def _torch_dtype(input: Tensor, widening_devices: tuple[str, ...]) -> torch.dtype:
    widens = input.element_size() == 2 and is_autocast_on(input)
    return torch.float32 if widens and input.device.type in widening_devices else input.dtype


def _is_fx_proxy(input: Tensor) -> bool:
    return not isinstance(input, Tensor)


class ApexLayerNorm(SwappedNorm, nn.LayerNorm):
    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting() or _is_fx_proxy(input):  # type: ignore[attr-defined]
            return F.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)
        dtype = _torch_dtype(input, _LAYER_NORM_WIDENS)
        return self._normalize(
            input, self.weight, self.bias, self.normalized_shape, self.eps, dtype, centered=True
        )


class ApexRMSNorm(SwappedNorm, nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        if torch.jit.is_scripting() or _is_fx_proxy(x):  # type: ignore[attr-defined]
            return F.rms_norm(x, self.normalized_shape, self.weight, self.eps)
        dtype = _torch_dtype(x, _RMS_NORM_WIDENS)
        return self._normalize(x, self.weight, None, self.normalized_shape, self.eps, dtype)


class TransformersNorm(SwappedNorm):
    """Comes before one of transformers' own classes in a subclass of both."""

    weight: Tensor

    @property
    def _eps(self) -> Any:
        # Some classes have changed from one name to the other between releases.
        attributes = self.__dict__
        return attributes["eps" if "eps" in attributes else "variance_epsilon"]


class LlamaFormula(TransformersNorm):
    """The weight multiplies a result that is back in the input's dtype."""

    def forward(self, hidden_states: Tensor) -> Tensor:
        weight = self.weight
        dtype = torch.promote_types(hidden_states.dtype, weight.dtype)
        return self._normalize(hidden_states, weight, None, weight.shape, self._eps, dtype)


class GemmaFormula(TransformersNorm):
    """The scale is ``1 + weight``, and the output has the input's dtype."""

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight
        return self._normalize(
            x, weight, None, weight.shape, self._eps, x.dtype, zero_centered=True
        )


class Gemma3nFormula(TransformersNorm):
    """The scale is the weight or absent, and the output has the input's dtype."""

    with_scale: bool

    def forward(self, hidden_states: Tensor) -> Tensor:
        weight = self.weight if self.with_scale else None
        shape = hidden_states.shape[-1:]
        return self._normalize(hidden_states, weight, None, shape, self._eps, hidden_states.dtype)


class T5Formula(TransformersNorm):
    """A 16-bit weight gives the output its dtype, whatever the input's."""

    def forward(self, hidden_states: Tensor) -> Tensor:
        weight = self.weight
        dtype = weight.dtype
        if weight.element_size() > 2:
            dtype = torch.promote_types(hidden_states.dtype, dtype)
        return self._normalize(hidden_states, weight, None, weight.shape, self._eps, dtype)
