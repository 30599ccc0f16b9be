from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT, required

from apex import _C
from apex._distributed import GradNormGroup
from apex.optimizers._base import FusedOptimizer
from apex.optimizers._state import Group, StateLayout


class FusedSGD(FusedOptimizer):
    """SGD with momentum, with NVIDIA apex's signature.

    Args:
        lr: Required, here or in every group.
        wd_after_momentum: Keep weight decay out of the momentum buffer.
        materialize_master_grads: Has no effect, as in NVIDIA apex.

    Attributes:
        most_recent_scale: The next step divides the gradients by this, and resets it to 1.
    """

    _kernel = _C.sgd_step
    _layout = StateLayout(("momentum_buffer",), least_count=1, compact_dtypes=(torch.bfloat16,))
    _modes: ClassVar = {"decoupled_weight_decay": "wd_after_momentum"}

    def __init__(
        self,
        params: ParamsT,
        lr: Any = required,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        wd_after_momentum: bool = False,
        materialize_master_grads: bool = True,
        set_grad_none: bool = False,
        *,
        max_grad_norm: float | None = None,
        master_weights: bool = True,
        capturable: bool = False,
        grad_norm_group: GradNormGroup = None,
        state_dtype: torch.dtype | None = None,
    ) -> None:
        defaults = dict(
            lr=lr,
            momentum=momentum,
            dampening=dampening,
            weight_decay=weight_decay,
            nesterov=nesterov,
        )
        self.wd_after_momentum = wd_after_momentum
        super().__init__(
            params,
            defaults,
            max_grad_norm,
            grad_norm_group,
            master_weights,
            capturable,
            state_dtype,
        )
        self.materialize_master_grads = materialize_master_grads
        self.set_grad_none = set_grad_none
        self.most_recent_scale = 1.0

    def _check_group(self, group: Group) -> None:
        if group["lr"] is required:
            raise ValueError("FusedSGD needs an lr, as an argument or in every group")
        super()._check_group(group)
        if group["nesterov"] and (group["momentum"] <= 0 or group["dampening"] != 0):
            raise ValueError("nesterov needs a positive momentum and no dampening")

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _fused_step(self, grad_scale: Tensor | None, found_inf: Tensor | None) -> None:
        if self.most_recent_scale != 1:
            scale = torch.tensor(self.most_recent_scale, dtype=torch.float64)
            grad_scale = scale if grad_scale is None else grad_scale * scale
        super()._fused_step(grad_scale, found_inf)
        self.most_recent_scale = 1.0
