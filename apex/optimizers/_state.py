"""Which tensors a param's state holds. docs/checkpoints.md has the table."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from apex.optimizers import _int8

Group = dict[str, Any]
State = dict[str, Any]

# The key and dtype of what completes a 16-bit weight to fp32. The remainder is 16 opaque bits, in
# a bf16 tensor because gloo and NCCL do not send int16.
MASTERS = {
    torch.bfloat16: ("remainder", torch.bfloat16),
    torch.float16: ("master_weight", torch.float32),
}


def math_dtype(param: Tensor) -> torch.dtype:
    return torch.promote_types(param.dtype, torch.float32)


@dataclass(frozen=True)
class StateLayout:
    """
    Attributes:
        moments: Keys of the tensors that have the param's shape, in the rule's order.
        statistics: Key of the one number per tensor, if the rule has one.
        enabled_by: For a moment that is optional, the group option that turns it on.
        least_count: The step count of a param that has state but no record of its steps.
        compact_dtypes: What ``state_dtype`` may be, besides fp32.
    """

    moments: tuple[str, ...]
    statistics: tuple[str, ...] = ()
    enabled_by: Mapping[str, str] = field(default_factory=dict)
    least_count: int = 0
    compact_dtypes: tuple[torch.dtype, ...] = ()

    def moments_of(self, group: Group) -> tuple[str, ...]:
        switches = self.enabled_by
        return tuple(key for key in self.moments if key not in switches or group.get(switches[key]))

    @torch.no_grad()
    def complete(self, state: State, param: Tensor, group: Group, master_weights: bool) -> None:
        """Adds what `state` lacks, and converts what has the wrong dtype."""
        has_history = any(state.get(key) is not None for key in self.moments)
        count = max(float(group.get("step", 0)), self.least_count) if has_history else 0
        _complete_scalar(state, "step", count, param.device, torch.float32)
        for key in self.statistics:
            _complete_scalar(state, key, 0, param.device, math_dtype(param))
        self._complete_moments(state, param, group)
        if master_weights and param.dtype in MASTERS:
            key, dtype = MASTERS[param.dtype]
            if param.dtype == torch.float16:
                state.setdefault(key, param.to(dtype))
            _complete_like(state, key, param, dtype)

    def _complete_moments(self, state: State, param: Tensor, group: Group) -> None:
        dtype = math_dtype(param)
        if dtype == torch.float32:
            dtype = group.get("state_dtype") or dtype
        if _int8.SCALES in state:
            state.update(_int8.decoded(state, self.moments))
            del state[_int8.SCALES]
        for key in self.moments_of(group):
            _complete_like(state, key, param, torch.float32 if dtype == torch.int8 else dtype)
        if dtype == torch.int8:
            _int8.encode(state, self.moments, param)


def _complete_like(state: State, key: str, param: Tensor, dtype: torch.dtype) -> None:
    value = state.get(key)
    state[key] = torch.zeros_like(param, dtype=dtype) if value is None else value.to(dtype)


def _complete_scalar(
    state: State, key: str, default: float, device: torch.device, dtype: torch.dtype
) -> None:
    value = state.get(key, default)
    if not isinstance(value, Tensor):
        value = torch.full((), value, dtype=dtype, device=device)
    if value.numel() != 1:
        raise ValueError(f"state '{key}' must be one number, but has shape {tuple(value.shape)}")
    state[key] = value.to(device, dtype)
