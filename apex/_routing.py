"""Decides when a call cannot use our operators."""

import torch
from torch.autograd import forward_ad


# Traced into, torch 2.11's is_exporting() would be true under torch.compile too.
@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_exporting() -> bool:
    return torch.compiler.is_exporting()


def needs_standard_operators() -> bool:
    """Exported graphs must run without us, and torch.func cannot see into a C++ autograd node."""
    return (
        _is_exporting()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch._C._get_tracing_state() is not None
    )


def is_autocast_on(tensor: torch.Tensor) -> bool:
    if not torch._C._is_any_autocast_enabled() or tensor.is_meta:
        return False
    return torch.is_autocast_enabled(tensor.device.type)
