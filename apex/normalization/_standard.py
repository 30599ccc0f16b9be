"""The norms in standard operators, for export and torch.func. TorchScript compiles this file."""

import torch
import torch.nn.functional as F
from torch import Tensor


def output_dtype(input: Tensor, weight: Tensor | None, mixed: bool) -> torch.dtype:
    dtype = input.dtype
    # transformers' fp16 T5 feeds fp32 activations to 16-bit norms, and needs 16 bits back.
    if weight is not None and (mixed or (dtype == torch.float32 and weight.element_size() == 2)):
        dtype = weight.dtype
    return dtype


def resolve_eps(eps: float | None, input: Tensor) -> float:
    """None stands for the machine epsilon of the maths type, as in ``torch.nn.RMSNorm``."""
    if eps is not None:
        return eps
    return 2.0**-52 if input.dtype == torch.float64 else 2.0**-23


def decomposed(
    input: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    shape: list[int],
    eps: float,
    centered: bool,
    zero_centered: bool,
    dtype: torch.dtype,
) -> list[Tensor]:
    # Broadcasting would hide what the fused operator reports.
    if list(input.shape[-len(shape) :]) != shape:
        raise RuntimeError(
            f"the input's shape {input.shape} must end with normalized_shape {shape}"
        )
    if residual is not None and residual.shape != input.shape:
        raise RuntimeError(f"the residual must have shape {input.shape}, but has {residual.shape}")
    total = input if residual is None else input + residual
    math = torch.promote_types(total.dtype, torch.float32)
    values = total.to(math)
    if weight is not None:
        weight = weight.to(math) + 1 if zero_centered else weight.to(math)
    if centered:
        output = F.layer_norm(values, shape, weight, None if bias is None else bias.to(math), eps)
    else:
        dims = [dim - len(shape) for dim in range(len(shape))]
        output = values * (values.square().mean(dims, True) + eps).rsqrt()
        output = output if weight is None else output * weight
    return [output.to(dtype), total]
