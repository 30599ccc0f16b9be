from typing import ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from apex import _C
from apex._distributed import GradNormGroup
from apex.optimizers._base import FusedOptimizer, refuse_amsgrad
from apex.optimizers._state import Group, State, StateLayout


class FusedNovoGrad(FusedOptimizer):
    """NovoGrad, with NVIDIA apex's signature: the second moment is one running norm per tensor.

    Args:
        reg_inside_moment: Normalise the gradient and add weight decay before the first moment.
        grad_averaging: Weight the gradient by ``1 - beta1`` in the first moment, rather than by 1.
        norm_type: 2 for the L2 norm, 0 for the largest magnitude.
        init_zero: Start the running norm at zero, rather than at the first gradient's.
    """

    _kernel = _C.novograd_step
    _layout = StateLayout(("exp_avg",), statistics=("exp_avg_sq",))
    _needs_whole_tensors = True
    _modes: ClassVar = {"reg_inside_moment": "reg_inside_moment"}

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        reg_inside_moment: bool = False,
        grad_averaging: bool = True,
        norm_type: int = 2,
        init_zero: bool = False,
        set_grad_none: bool = True,
        *,
        max_grad_norm: float | None = None,
        master_weights: bool = True,
        capturable: bool = False,
        grad_norm_group: GradNormGroup = None,
    ) -> None:
        refuse_amsgrad(amsgrad)
        defaults = dict(
            lr=lr,
            bias_correction=bias_correction,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            grad_averaging=grad_averaging,
            norm_type=norm_type,
            init_zero=init_zero,
        )
        self.reg_inside_moment = reg_inside_moment
        super().__init__(
            params, defaults, max_grad_norm, grad_norm_group, master_weights, capturable
        )
        self.set_grad_none = set_grad_none

    def _upgrade_group(self, group: Group, states: list[State]) -> None:
        # NVIDIA keeps the norms in the group: a vector for its fp16 params and one for the rest.
        for norms, is_half in zip(group.pop("exp_avg_sq", ()), (True, False), strict=False):
            owners = [s for s in states if s and (s["exp_avg"].dtype == torch.float16) == is_half]
            for state, norm in zip(owners, norms, strict=True):
                state["exp_avg_sq"] = norm
