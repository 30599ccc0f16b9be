import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from apex._distributed import GradNormGroup
from apex.optimizers.fused_lamb import FusedLAMB


class FusedMixedPrecisionLamb(FusedLAMB):
    """`FusedLAMB` that is capturable by default, with NVIDIA apex's signature for this name.

    Args:
        step: Where the step counts start.
        reduced_precision_dtype: Has no effect: ``master_weights`` covers every 16-bit param.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        step: int = 0,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        adam_w_mode: bool = True,
        grad_averaging: bool = True,
        max_grad_norm: float | None = 1.0,
        use_nvlamb: bool = False,
        reduced_precision_dtype: torch.dtype | None = None,
        *,
        master_weights: bool = True,
        capturable: bool = True,
        grad_norm_group: GradNormGroup = "replicated",
        state_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            bias_correction=bias_correction,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            adam_w_mode=adam_w_mode,
            grad_averaging=grad_averaging,
            max_grad_norm=max_grad_norm,
            use_nvlamb=use_nvlamb,
            master_weights=master_weights,
            capturable=capturable,
            grad_norm_group=grad_norm_group,
            state_dtype=state_dtype,
        )
        self.reduced_precision_dtype = reduced_precision_dtype
        self.defaults["step"] = step
        for group in self.param_groups:
            group["step"] += step
