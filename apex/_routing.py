"""Decides when a call cannot use our operators."""

import torch

# By name: each lookup through `torch.` would show in a small call's time.
from torch._C import _are_functorch_transforms_active, _get_tracing_state, _is_any_autocast_enabled
from torch.autograd import forward_ad
from torch.compiler import is_exporting


# Traced into, torch 2.11's is_exporting() would be true under torch.compile too.
@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_exporting() -> bool:
    return is_exporting()


def needs_standard_operators() -> bool:
    """Exported graphs must run without us, and torch.func cannot see into a C++ autograd node."""
    return (
        _is_exporting()
        or _are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or _get_tracing_state() is not None
    )


def is_autocast_on(tensor: torch.Tensor) -> bool:
    if not _is_any_autocast_enabled() or tensor.is_meta:
        return False
    return torch.is_autocast_enabled(tensor.device.type)
