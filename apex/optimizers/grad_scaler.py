import inspect
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler, OptState
from torch.optim import Optimizer

from apex.optimizers._base import FusedOptimizer


def _runs_only_our_step(optimizer: Optimizer) -> bool:
    """A subclass's own step or a hook might not know that the gradients are still scaled."""
    return inspect.unwrap(type(optimizer).step) is FusedOptimizer.step and not (
        optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    )


class FusedGradScaler(GradScaler):
    """A ``GradScaler`` that folds unscaling and the overflow check into a fused optimizer's step.

    That step never waits for the GPU, takes fp16 gradients, and leaves the gradients scaled. Clip
    with the optimizer's ``max_grad_norm``. After ``unscale_``, with step hooks and with any other
    optimizer, this behaves as torch's scaler does.
    """

    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> float | None:
        if not (self._enabled and _runs_only_our_step(optimizer)) or args or kwargs:
            return super().step(optimizer, *args, **kwargs)
        record = self._per_optimizer_states[id(optimizer)]
        if record["stage"] is not OptState.READY:
            return super().step(optimizer)

        attributes = vars(optimizer)
        attributes["grad_scale"], _ = self._check_scale_growth_tracker("step")
        try:
            optimizer.step()
        finally:
            del attributes["grad_scale"]
        skipped = attributes["_skipped"]
        record["found_inf_per_device"] = {skipped.device: skipped}
        record["stage"] = OptState.STEPPED
        return None

    def _unscale_grads_(
        self, optimizer: Optimizer, inv_scale: Tensor, found_inf: Tensor, allow_fp16: bool
    ) -> dict[torch.device, Tensor]:
        return super()._unscale_grads_(optimizer, inv_scale, found_inf, allow_fp16=True)
