from typing import ClassVar

from torch import Tensor
from torch.optim.optimizer import ParamsT

from apex import _C
from apex._distributed import GradNormGroup, is_sharded
from apex.optimizers._base import FusedOptimizer
from apex.optimizers._state import Group, StateLayout

_ADAMW_DEFAULTS = {"betas": (0.9, 0.999), "eps": 1e-8}


class _Layout(StateLayout):
    def moments_of(self, group: Group) -> tuple[str, ...]:
        return self.moments[2:] if group["use_muon"] else self.moments[:2]


class FusedMuon(FusedOptimizer):
    """``torch.optim.Muon``, with its signature and defaults.

    A group with ``use_muon=False`` gets AdamW, with the group's ``lr`` and ``weight_decay``, and
    AdamW's ``betas`` and ``eps`` unless it names its own. Every other param must be a whole matrix.
    """

    _kernel = _C.muon_step
    _layout = _Layout(("exp_avg", "exp_avg_sq", "momentum_buffer"))
    _modes: ClassVar = {}

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        max_grad_norm: float | None = None,
        master_weights: bool = True,
        capturable: bool = False,
        grad_norm_group: GradNormGroup = None,
    ) -> None:
        defaults = dict(
            lr=lr,
            weight_decay=weight_decay,
            momentum=momentum,
            nesterov=nesterov,
            ns_coefficients=ns_coefficients,
            eps=eps,
            ns_steps=ns_steps,
            adjust_lr_fn=adjust_lr_fn,
            use_muon=True,
        )
        super().__init__(
            params, defaults, max_grad_norm, grad_norm_group, master_weights, capturable
        )

    def add_param_group(self, param_group: Group) -> None:
        if not param_group.get("use_muon", True):
            param_group.update({**_ADAMW_DEFAULTS, **param_group})
        super().add_param_group(param_group)

    def _check_group(self, group: Group) -> None:
        super()._check_group(group)
        if group["adjust_lr_fn"] not in (None, "original", "match_rms_adamw"):
            raise ValueError("adjust_lr_fn must be None, 'original' or 'match_rms_adamw'")
        if len(group["ns_coefficients"]) != 3 or group["ns_steps"] < 0:
            raise ValueError("ns_coefficients must be three numbers, and ns_steps not negative")

    def _check_param(self, param: Tensor, group: Group) -> None:
        if not group["use_muon"]:
            return
        if is_sharded(param):
            raise ValueError(
                "Muon needs whole matrices: put sharded ones in a group with use_muon=False"
            )
        if param.dim() != 2:
            raise ValueError(
                f"Muon takes matrices, not shape {tuple(param.shape)}: put other params in a group "
                "with use_muon=False"
            )
