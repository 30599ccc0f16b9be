"""The one way into the norm kernels, for every module, function and adapter."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import forward_ad
from torch.overrides import handle_torch_function, has_torch_function_variadic

from apex import _C

Shape = Sequence[int]


def normalize(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    shape: Shape,
    eps: float | None,
    memory_efficient: bool = False,
    *,
    centered: bool,
    residual: Tensor | None = None,
    zero_centered: bool = False,
    mixed: bool = False,
    autocast: bool = True,
) -> list[Tensor]:
    """Returns the output first and, if there is a residual, the sum last.

    Args:
        centered: LayerNorm if true, RMSNorm if false.
        mixed: The output has the weight's dtype.
        autocast: Under autocast, the output has its dtype.
    """
    if has_torch_function_variadic(input, weight, bias, residual):
        results: list[Tensor] = handle_torch_function(
            normalize,
            (input, weight, bias, residual),
            *(input, weight, bias, shape, eps, memory_efficient),
            centered=centered,
            residual=residual,
            zero_centered=zero_centered,
            mixed=mixed,
            autocast=autocast,
        )
        return results

    dtype = _output_dtype(input, weight, mixed, autocast)
    if eps is None:
        eps = torch.finfo(torch.promote_types(input.dtype, torch.float32)).eps
    if _needs_standard_operators():
        return _decomposed(
            input, residual, weight, bias, shape, eps, centered, zero_centered, dtype
        )
    op = torch.ops.apex.norm.default if torch.compiler.is_compiling() else _C.norm
    return op(
        input, residual, weight, bias, shape, eps, centered, zero_centered, memory_efficient, dtype
    )


def _output_dtype(input: Tensor, weight: Tensor | None, mixed: bool, autocast: bool) -> torch.dtype:
    dtype = input.dtype
    if autocast and dtype != torch.float64 and torch._C._is_any_autocast_enabled():
        device = input.device.type
        if device != "meta" and torch.is_autocast_enabled(device):
            return torch.get_autocast_dtype(device)
    # transformers' fp16 T5 feeds fp32 activations to 16-bit norms, and needs 16 bits back.
    if weight is not None and (mixed or (dtype == torch.float32 and weight.dtype.itemsize == 2)):
        return weight.dtype
    return dtype


# Traced into, torch 2.11's is_exporting() would be true under torch.compile too.
@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_exporting() -> bool:
    return torch.compiler.is_exporting()


def _needs_standard_operators() -> bool:
    """Exported graphs must run without us, and torch.func cannot see into a C++ autograd node."""
    return (
        _is_exporting()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch._C._get_tracing_state() is not None
    )


def _decomposed(
    input: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    shape: Shape,
    eps: float,
    centered: bool,
    zero_centered: bool,
    dtype: torch.dtype,
) -> list[Tensor]:
    total = input if residual is None else input + residual
    math = torch.promote_types(total.dtype, torch.float32)
    values = total.to(math)
    if weight is not None:
        weight = weight.to(math) + 1 if zero_centered else weight.to(math)
    if centered:
        output = F.layer_norm(values, shape, weight, None if bias is None else bias.to(math), eps)
    else:
        output = values * (values.square().mean(tuple(range(-len(shape), 0)), True) + eps).rsqrt()
        output = output if weight is None else output * weight
    return [output.to(dtype), total]
