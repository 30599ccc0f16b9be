from collections.abc import Iterable

import torch
from torch import Tensor

from apex import _C
from apex._distributed import GradNormGroup, checked_group


@torch.compiler.disable  # type: ignore[untyped-decorator]
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float | Tensor,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    *,
    grad_norm_group: GradNormGroup = "replicated",
) -> Tensor:
    """``torch.nn.utils.clip_grad_norm_``, with the norm in at least fp32.

    Returns the norm before clipping. Only ``error_if_nonfinite`` waits for the GPU. The norm of
    DTensors is global, and a plain tensor; docs/distributed.md explains `grad_norm_group`.
    """
    if isinstance(parameters, Tensor):
        parameters = [parameters]
    group = checked_group(grad_norm_group)
    return _C.clip_grad_norm_(parameters, max_norm, float(norm_type), error_if_nonfinite, group)
