"""What all fused optimizers share. The step itself is one call into C++."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, TypeVar, overload

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT, StateDict

from apex._distributed import GradNormGroup, checked_group, is_flat_shard
from apex.optimizers import _checkpoint, _int8
from apex.optimizers._state import Group, State, StateLayout

Loss = TypeVar("Loss")
StepKernel = Callable[
    [Optimizer, Tensor | None, Tensor | None], tuple[Tensor | None, Tensor | None]
]
# torch.optim's options that only an optimizer with a default for them can honour.
_FORMULA_KEYS = ("amsgrad", "maximize", "lr_decay", "differentiable")


def _check_options(group: Group) -> None:
    for name in ("lr", "eps", "weight_decay", "momentum"):
        if name in group and not group[name] >= 0:
            raise ValueError(f"{name} must not be negative, but is {group[name]}")
    if "betas" in group and not all(0 <= beta < 1 for beta in group["betas"]):
        raise ValueError(f"betas must lie in [0, 1), but are {group['betas']}")


def refuse_amsgrad(amsgrad: bool) -> None:
    if amsgrad:
        raise RuntimeError("amsgrad is supported by FusedAdamW only")


class FusedOptimizer(Optimizer):
    """The base of every optimizer here. docs/optimizers.md describes the common options.

    Attributes:
        grad_norm: The last step's gradient norm, unscaled and before clipping, on the device.
            None unless that step clipped or ran under ``FusedGradScaler``.
    """

    _kernel: ClassVar[StepKernel]
    _layout: ClassVar[StateLayout]
    # Attributes that change the formula, by the key under which a checkpoint records each. They
    # are set before __init__ adds the groups.
    _modes: ClassVar[Mapping[str, str]]
    _needs_whole_tensors: ClassVar[bool] = False
    # A load that turns a group's count back lowers its params' counts too.
    _rolls_back_by_group: ClassVar[bool] = False

    grad_norm: Tensor | None = None
    _skipped: Tensor | None = None

    def __init__(
        self,
        params: ParamsT,
        defaults: Group,
        max_grad_norm: float | None,
        grad_norm_group: GradNormGroup,
        master_weights: bool,
        capturable: bool,
        state_dtype: torch.dtype | None = None,
    ) -> None:
        if state_dtype is not None:
            defaults = {**defaults, "state_dtype": state_dtype}
        if max_grad_norm is not None and not max_grad_norm >= 0:
            raise ValueError(f"max_grad_norm must not be negative, but is {max_grad_norm}")
        self.grad_norm_group = checked_group(grad_norm_group)
        self.master_weights = master_weights
        self.capturable = capturable
        if "max_grad_norm" not in defaults:  # where LAMB keeps it
            self.max_grad_norm = max_grad_norm
        super().__init__(params, defaults)

    @property
    def _step_supports_amp_scaling(self) -> bool:
        # Not always: Lightning refuses to clip the gradients of an optimizer that says so.
        return self.capturable

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], Loss]) -> Loss: ...
    def step(self, closure: Callable[[], Loss] | None = None) -> Loss | None:
        """Updates every param that has a gradient, and returns the closure's loss."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._fused_step(getattr(self, "grad_scale", None), getattr(self, "found_inf", None))
        return loss

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _fused_step(self, grad_scale: Tensor | None, found_inf: Tensor | None) -> None:
        self.grad_norm, self._skipped = type(self)._kernel(self, grad_scale, found_inf)

    def add_param_group(self, param_group: Group) -> None:
        self._check_group({**self.defaults, **param_group})
        super().add_param_group(param_group)
        try:
            for param in param_group["params"]:
                self._check_param(param, param_group)
        except ValueError:
            del self.param_groups[-1]
            raise
        param_group.setdefault("step", 0)
        if self.capturable:
            self._move_scalars_to_device()

    def _check_group(self, group: Group) -> None:
        _check_options(group)
        self._check_state_dtype(group)
        self._refuse_another_formula(group, "a param group")
        # NVIDIA's LAMB has the key in every group, and ignores it there.
        is_stray = "max_grad_norm" not in self.defaults and group.get("max_grad_norm") is not None
        if is_stray and group["max_grad_norm"] != self.max_grad_norm:
            raise ValueError("max_grad_norm spans all groups: give it to the optimizer")

    def _refuse_another_formula(self, group: Group, source: str) -> None:
        name = type(self).__name__
        for key in _FORMULA_KEYS:
            if group.get(key) and key not in self.defaults:
                raise ValueError(f"{source} has {key}={group[key]}, which {name} cannot honour")
        for key, option in self._modes.items():
            is_moot = key == "decoupled_weight_decay" and not group.get("weight_decay")
            if key in group and not is_moot and group[key] != bool(getattr(self, option)):
                setting = f"has {option}" if option in vars(self) else f"always has {key}"
                raise ValueError(
                    f"{source} has {key}={group[key]}, but this {name} {setting}={not group[key]}"
                )

    def _check_state_dtype(self, group: Group) -> None:
        """Also called from C++, since a group's options can change between steps."""
        dtype, known = group.get("state_dtype"), (torch.float32, *self._layout.compact_dtypes)
        if dtype is not None and dtype not in known:
            raise ValueError(
                f"{type(self).__name__}'s state_dtype must be in {known}, not {dtype!r}"
            )

    def _check_param(self, param: Tensor, group: Group) -> None:
        if self._needs_whole_tensors and is_flat_shard(param):
            raise ValueError(
                f"{type(self).__name__} needs each tensor's own norm, which FSDP1's flat shards "
                "hide: use torch.distributed.fsdp.fully_shard"
            )

    @property
    def _params(self) -> Iterator[Tensor]:
        return (param for group in self.param_groups for param in group["params"])

    @property
    def _device(self) -> torch.device | None:
        return next((param.device for param in self._params), None)

    def _move_scalars_to_device(self) -> None:
        device = self._device
        *earlier, newest = self.param_groups
        # Until some group had a param, the device was unknown.
        for group in [newest] if any(group["params"] for group in earlier) else self.param_groups:
            for key, dtype, shape in (("lr", torch.float32, ()), ("step", torch.int32, (1,))):
                if not isinstance(group[key], Tensor):
                    group[key] = torch.full(shape, group[key], dtype=dtype)
                group[key] = group[key].to(device)

    def _complete_state(self, param: Tensor, group: Group) -> State:
        """Called from C++ for a param whose state lacks an entry, or has one of the wrong kind."""
        state: State = self.state.setdefault(param, {})
        if not state and "step" in self.defaults:
            state["step"] = self.defaults["step"]
        self._layout.complete(state, param, group, self.master_weights)
        return state

    def _upgrade_group(self, group: Group, states: list[State]) -> None:
        """Rewrites another library's saved group, and its params' states, in our terms."""

    def state_dict(self) -> StateDict:
        def make_portable(_: Optimizer, saved: StateDict) -> None:
            for index, state in saved["state"].items():
                if isinstance(state, dict) and _int8.SCALES in state:
                    saved["state"][index] = _int8.decoded(state, self._layout.moments)
            for group in saved["param_groups"]:
                group.update({key: bool(getattr(self, name)) for key, name in self._modes.items()})
                # torch.distributed.checkpoint wants the same keys on both sides, and no dtypes.
                group["state_dtype"] = str(group.get("state_dtype") or torch.float32)
                # Hydra gives these as its own kind of list, which torch.load would refuse.
                for key in group.keys() & {"betas", "ns_coefficients"}:
                    group[key] = tuple(group[key])
                # ZeroRedundancyOptimizer copies all our arguments into the groups.
                group.pop("grad_norm_group", None)

        with self.register_state_dict_post_hook(make_portable, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Loads a copy of a checkpoint of ours, of NVIDIA apex or of ``torch.optim``."""
        groups, state = self.param_groups, self.state

        def adopt_scalars(_: Optimizer) -> None:
            if self.capturable:
                _checkpoint.keep_addresses(self, groups, state)

        # As hooks, so that a user's own pre-hooks come first and post-hooks last.
        with (
            self.register_load_state_dict_pre_hook(
                lambda _, saved: _checkpoint.convert(self, saved)
            ),
            self.register_load_state_dict_post_hook(adopt_scalars, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        # `step` is there when a scheduler has wrapped it, and is bound to this very object.
        return {k: v for k, v in vars(self).items() if not k.startswith("_") and k != "step"}
