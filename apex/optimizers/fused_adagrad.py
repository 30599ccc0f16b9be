from typing import ClassVar

from torch import Tensor
from torch.optim.optimizer import ParamsT

from apex import _C
from apex._distributed import GradNormGroup
from apex.optimizers._base import FusedOptimizer
from apex.optimizers._state import StateLayout


class FusedAdagrad(FusedOptimizer):
    """Adagrad, with NVIDIA apex's signature.

    Args:
        adagrad_w_mode: Decoupled weight decay if true, L2 regularisation if false.
    """

    _kernel = _C.adagrad_step
    _layout = StateLayout(("sum",))
    _modes: ClassVar = {"decoupled_weight_decay": "adagrad_w_mode"}

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        eps: float = 1e-10,
        weight_decay: float = 0.0,
        set_grad_none: bool = True,
        adagrad_w_mode: bool = False,
        *,
        max_grad_norm: float | None = None,
        master_weights: bool = True,
        capturable: bool = False,
        grad_norm_group: GradNormGroup = None,
    ) -> None:
        defaults = dict(lr=lr, eps=eps, weight_decay=weight_decay)
        self.adagrad_w_mode = int(adagrad_w_mode)
        super().__init__(
            params, defaults, max_grad_norm, grad_norm_group, master_weights, capturable
        )
        self.set_grad_none = set_grad_none
