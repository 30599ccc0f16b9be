"""Turns a saved state dict, ours or another library's, into this optimizer's own."""

from __future__ import annotations

from copy import deepcopy
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim.optimizer import StateDict

from apex._distributed import spread_like
from apex.optimizers._int8 import SCALES
from apex.optimizers._state import MASTERS, Group, State, math_dtype

if TYPE_CHECKING:
    from apex.optimizers._base import FusedOptimizer

# torch.optim's choices of implementation, which do not change the result.
_IMPLEMENTATION_KEYS = ("foreach", "fused", "capturable")
# Options that only torch.optim's Adam and AdamW, Adagrad, and SGD have.
_TORCH_SIGNATURES = {"amsgrad", "lr_decay", "nesterov"}
_MASTER_KEYS = tuple(key for key, _ in MASTERS.values())


@torch.no_grad()
def convert(optimizer: FusedOptimizer, saved: StateDict) -> StateDict:
    """Changes neither argument. Keys the state by param, which torch's loader takes as it is."""
    sizes = [len(group["params"]) for group in optimizer.param_groups]
    saved_sizes = [len(group["params"]) for group in saved["param_groups"]]
    if sizes != saved_sizes:
        raise ValueError(f"the checkpoint has groups of {saved_sizes} params, not of {sizes}")

    unclaimed = dict(saved["state"])
    groups, state = [], {}
    for current, saved_group in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        states = [dict(unclaimed.pop(index, {})) for index in saved_group["params"]]
        group = dict(saved_group)
        optimizer._upgrade_group(group, states)
        _convert_group(optimizer, group, current, states)
        groups.append(group)
        if optimizer._rolls_back_by_group and int(group["step"]) < int(current.get("step", 0)):
            for entries in states:
                if "step" in entries:
                    entries["step"] = min(float(entries["step"]), float(group["step"]))
        for index, param, entries in zip(group["params"], current["params"], states, strict=True):
            if any(value is not None for value in entries.values()):
                state[param] = _convert_state(optimizer, entries, param, group, index)
    return {"state": {**state, **unclaimed}, "param_groups": groups}


def _convert_group(
    optimizer: FusedOptimizer, group: Group, current: Group, states: list[State]
) -> None:
    _check_formula(optimizer, group)
    if group.get("use_muon", "ns_steps" in group) != current.get("use_muon", False):
        raise ValueError("the checkpoint and this optimizer differ in which groups use Muon")
    for key in (*optimizer._modes, *_IMPLEMENTATION_KEYS, "state_dtype"):
        group.pop(key, None)
    if "state_dtype" in current:
        group["state_dtype"] = current["state_dtype"]
    if "step" not in group:
        group["step"] = max((int(state.get("step", 0)) for state in states), default=0)
    for key, default in optimizer.defaults.items():
        # torch.optim has neither option, and always behaves as if they were on.
        group.setdefault(key, True if key in ("bias_correction", "grad_averaging") else default)
    for key, plain in (("lr", float), ("step", int)):
        value, like = plain(group[key]), current.get(key)
        group[key] = torch.full_like(like, value) if isinstance(like, Tensor) else value


def _check_formula(optimizer: FusedOptimizer, group: Group) -> None:
    is_torchs = "foreach" in group
    if is_torchs and not group.keys() & _TORCH_SIGNATURES:
        raise ValueError(
            "of torch.optim's checkpoints, only Adam's, AdamW's, Adagrad's, SGD's and Muon's load"
        )
    if is_torchs and "betas" not in group:  # its SGD and Adagrad know no other kind of decay
        group = {**group, "decoupled_weight_decay": False}
    optimizer._refuse_another_formula(group, "the checkpoint")


def _convert_state(
    optimizer: FusedOptimizer, saved: State, param: Tensor, group: Group, index: int
) -> State:
    layout = optimizer._layout
    others = saved.keys() - {"step", *layout.moments, *layout.statistics, *_MASTER_KEYS}
    if others and layout.moments[0] not in saved:
        raise ValueError(f"the saved state {sorted(others)} is that of another kind of optimizer")

    def copy(key: str, dtype: torch.dtype) -> Tensor:
        if saved[key].shape != param.shape:
            raise ValueError(
                f"the saved '{key}' of param {index} has shape {tuple(saved[key].shape)}, "
                f"but the param has {tuple(param.shape)}"
            )
        return torch.empty_like(param, dtype=dtype).copy_(spread_like(saved[key], param))

    state = {
        key: copy(key, math_dtype(param))
        if key in layout.moments
        else _copy_to(value, param.device)
        for key, value in saved.items()
        if key not in (*_MASTER_KEYS, SCALES) and value is not None
    }
    if optimizer.master_weights and param.dtype in MASTERS:
        key, dtype = MASTERS[param.dtype]
        if key == "remainder" and key in saved and saved[key].dtype == torch.float32:
            # Some trainers widen all state to save it. A cast back would rewrite NaN patterns.
            state[key] = _as_remainder(copy(key, torch.float32).view(torch.int32) >> 16)
        elif key in saved:
            state[key] = copy(key, dtype)
        elif "master_weight" in saved:
            state[key] = _remainder_of(copy("master_weight", torch.float32), param)
    layout.complete(state, param, group, optimizer.master_weights)
    if "step" not in saved and not group["step"]:
        # Megatron loads placeholders first, and gives the group its real count afterwards.
        del state["step"]
    return state


def _copy_to(value: Any, device: torch.device) -> Any:
    return value.to(device, copy=True) if isinstance(value, Tensor) else deepcopy(value)


def _remainder_of(master: Tensor, weight: Tensor) -> Tensor:
    bits = master.view(torch.int32)
    distance = bits - weight.float().view(torch.int32)
    # A weight that came by way of fp16 may be one step past the nearest. One that is further off
    # has not been loaded yet, and will be the nearest, whose remainder is the master's low bits.
    adjacent = distance.abs() <= 2**16
    return _as_remainder(
        torch.where(adjacent, distance.clamp(-(2**15), 2**15 - 1), bits << 16 >> 16)
    )


def _as_remainder(distance: Tensor) -> Tensor:
    return distance.to(torch.int16).view(torch.bfloat16)


@torch.no_grad()
def keep_addresses(
    optimizer: FusedOptimizer, old_groups: list[Group], old_state: dict[Tensor, State]
) -> None:
    """Moves the loaded values into the old tensors, which a CUDA graph may have captured."""
    claimed: dict[int, float] = {}
    for old, new in zip(old_groups, optimizer.param_groups, strict=True):
        for key in ("lr", "step"):
            # Groups that shared one tensor can go on doing so only if their values agree.
            if claimed.setdefault(id(old[key]), float(new[key])) == float(new[key]):
                _move_into(old, new, key)
        for param in new["params"]:
            if old_state.get(param):
                state = optimizer._complete_state(param, new)
                for key in state:
                    _move_into(old_state[param], state, key)


def _move_into(old: dict[str, Any], new: dict[str, Any], key: str) -> None:
    before, after = old.get(key), new[key]
    if not (isinstance(before, Tensor) and isinstance(after, Tensor)):
        return
    if (before.shape, before.dtype, before.device) == (after.shape, after.dtype, after.device):
        new[key] = before.copy_(after)
