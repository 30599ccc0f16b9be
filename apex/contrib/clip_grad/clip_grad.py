from collections.abc import Iterable

import torch
from torch import Tensor

from apex import _C
from apex._distributed import GradNormGroup, checked_group, is_flat_shard


@torch.compiler.disable  # type: ignore[untyped-decorator]
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float | Tensor,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
    *,
    grad_norm_group: GradNormGroup = None,
) -> Tensor:
    """``torch.nn.utils.clip_grad_norm_``, with the norm in at least fp32.

    Returns the norm before clipping. Only ``error_if_nonfinite`` waits for the GPU. The norm of
    DTensors is global, and a plain tensor; docs/distributed.md explains `grad_norm_group`.
    `foreach` is ignored.
    """
    parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    # Plain tensors are whole unless said otherwise, as in torch; but FSDP1's are known not to be.
    if grad_norm_group is None and not (parameters and is_flat_shard(parameters[0])):
        grad_norm_group = "replicated"
    group = checked_group(grad_norm_group)
    return _C.clip_grad_norm_(parameters, max_norm, float(norm_type), error_if_nonfinite, group)
