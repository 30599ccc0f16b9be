import inspect
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler, OptState
from torch.optim import Optimizer

from apex.optimizers._base import FusedOptimizer


class FusedGradScaler(GradScaler):
    """A ``GradScaler`` that folds unscaling and the overflow check into a fused optimizer's step.

    That step never waits for the GPU, takes fp16 gradients, and leaves the gradients scaled. Clip
    with the optimizer's ``max_grad_norm``. After ``unscale_``, and with any other optimizer, this
    behaves as torch's scaler does.
    """

    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> float | None:
        # A subclass's own step might not know that its gradients are still scaled.
        runs_our_step = inspect.unwrap(type(optimizer).step) is FusedOptimizer.step
        if not (self._enabled and runs_our_step) or args or kwargs:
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
