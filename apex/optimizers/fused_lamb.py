from typing import ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from apex import _C
from apex._distributed import GradNormGroup
from apex.optimizers._base import FusedOptimizer, refuse_amsgrad
from apex.optimizers._state import StateLayout


class FusedLAMB(FusedOptimizer):
    """LAMB, with NVIDIA apex's signature: Adam, with each tensor's update scaled to its weight.

    Args:
        grad_averaging: Weight the gradient by ``1 - beta1`` in the first moment, rather than by 1.
        max_grad_norm: The limit of the norm over all groups; None turns clipping off. A group's
            own value is ignored.
        use_nvlamb: Scale the update also in groups without weight decay.
    """

    _kernel = _C.lamb_step
    _layout = StateLayout(("exp_avg", "exp_avg_sq"), compact_dtypes=(torch.bfloat16,))
    _needs_whole_tensors = True
    _modes: ClassVar = {"decoupled_weight_decay": "adam_w_mode", "use_nvlamb": "use_nvlamb"}

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        adam_w_mode: bool = True,
        grad_averaging: bool = True,
        set_grad_none: bool = True,
        max_grad_norm: float | None = 1.0,
        use_nvlamb: bool = False,
        *,
        master_weights: bool = True,
        capturable: bool = False,
        grad_norm_group: GradNormGroup = "replicated",
        state_dtype: torch.dtype | None = None,
    ) -> None:
        refuse_amsgrad(amsgrad)
        defaults = dict(
            lr=lr,
            bias_correction=bias_correction,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            grad_averaging=grad_averaging,
            max_grad_norm=max_grad_norm,
        )
        self.adam_w_mode = int(adam_w_mode)
        self.use_nvlamb = use_nvlamb
        super().__init__(
            params,
            defaults,
            max_grad_norm,
            grad_norm_group,
            master_weights,
            capturable,
            state_dtype,
        )
        self.set_grad_none = set_grad_none

    @property
    def max_grad_norm(self) -> float | None:
        limit: float | None = self.defaults["max_grad_norm"]
        return limit

    @max_grad_norm.setter
    def max_grad_norm(self, limit: float | None) -> None:
        self.defaults["max_grad_norm"] = limit
