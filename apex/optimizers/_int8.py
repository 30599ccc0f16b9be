"""Moves a param's moments into and out of the 8-bit format of csrc/optim/moments.h."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from apex import _C

SCALES = "scales"


def encode(state: dict[str, Any], keys: Sequence[str], param: Tensor) -> None:
    numbers = tuple(state.get(key) for key in keys)
    codes = tuple(None if n is None else torch.empty_like(param, dtype=torch.int8) for n in numbers)
    # A DTensor's blocks lie within its shard, so their scales are this rank's alone.
    shard = getattr(param, "_local_tensor", param)
    blocks = -(-shard.numel() // _C.BLOCK_SIZE)
    scales = torch.empty(blocks, 2, dtype=torch.bfloat16, device=shard.device)
    _C.recode_moments(numbers, codes, scales, True)
    state.update({k: code for k, code in zip(keys, codes, strict=True) if code is not None})
    state[SCALES] = scales


def decoded(state: dict[str, Any], keys: Sequence[str]) -> dict[str, Any]:
    """A new dict, whose moments are the same numbers exactly, in bf16."""
    result = dict(state)
    scales = result.pop(SCALES)
    codes = tuple(state[k] if k in state and state[k].dtype == torch.int8 else None for k in keys)
    numbers = tuple(None if c is None else torch.empty_like(c, dtype=torch.bfloat16) for c in codes)
    _C.recode_moments(numbers, codes, scales, False)
    result.update(
        {k: number for k, number in zip(keys, numbers, strict=True) if number is not None}
    )
    return result
