from functools import cached_property
from typing import ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from apex import _C
from apex._distributed import GradNormGroup
from apex.optimizers._base import FusedOptimizer, refuse_amsgrad
from apex.optimizers._state import StateLayout


class _Adam(FusedOptimizer):
    _kernel = _C.adam_step
    _layout = StateLayout(
        ("exp_avg", "exp_avg_sq", "max_exp_avg_sq"),
        enabled_by={"max_exp_avg_sq": "amsgrad"},
        compact_dtypes=(torch.bfloat16, torch.int8),
    )
    _modes: ClassVar = {
        "decoupled_weight_decay": "adam_w_mode",
        "eps_inside_sqrt": "eps_inside_sqrt",
    }

    adam_w_mode = 1
    eps_inside_sqrt = False


class FusedAdam(_Adam):
    """Adam, with NVIDIA apex's signature.

    Args:
        adam_w_mode: Decoupled weight decay (AdamW) if true, L2 regularisation if false.
        set_grad_none: Has no effect, as in NVIDIA apex: use ``zero_grad(set_to_none=...)``.
        eps_inside_sqrt: Divide by ``sqrt(v + eps)`` instead of ``sqrt(v) + eps``.
    """

    # Megatron rolls back by giving us our own state again, under the saved group's count.
    _rolls_back_by_group = True
    # For subclasses that run a step of their own, as fairseq's does.
    multi_tensor_adam = staticmethod(_C.multi_tensor_adam)
    multi_tensor_adam_capturable = staticmethod(_C.multi_tensor_adam_capturable)
    multi_tensor_adam_capturable_master = staticmethod(_C.multi_tensor_adam_capturable_master)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
        capturable: bool = False,
        master_weights: bool = True,
        *,
        max_grad_norm: float | None = None,
        eps_inside_sqrt: bool = False,
        grad_norm_group: GradNormGroup = None,
        state_dtype: torch.dtype | None = None,
    ) -> None:
        refuse_amsgrad(amsgrad)
        defaults = dict(
            lr=lr, bias_correction=bias_correction, betas=betas, eps=eps, weight_decay=weight_decay
        )
        self.adam_w_mode = int(adam_w_mode)
        self.eps_inside_sqrt = eps_inside_sqrt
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

    @cached_property
    def _dummy_overflow_buf(self) -> Tensor:
        return torch.zeros(1, dtype=torch.int32, device=self._device)


class FusedAdamW(_Adam):
    """``torch.optim.AdamW``, with its signature and defaults.

    ``foreach`` and ``fused`` are accepted and ignored; ``differentiable=True`` is refused.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        master_weights: bool = True,
        max_grad_norm: float | None = None,
        grad_norm_group: GradNormGroup = None,
        state_dtype: torch.dtype | None = None,
    ) -> None:
        if differentiable:
            raise ValueError("FusedAdamW cannot be differentiable: use torch.optim.AdamW")
        defaults = dict(
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            maximize=maximize,
        )
        super().__init__(
            params,
            defaults,
            max_grad_norm,
            grad_norm_group,
            master_weights,
            capturable,
            state_dtype,
        )
