"""NVIDIA apex's raw cross-entropy entry points, outside autograd. They take CPU tensors too.

Callers mask padded rows afterwards, so a label of -100 is no error: its row gives zeros.
"""

import torch
from torch import Tensor

from apex import _C

_IGNORED = -100
_UNREDUCED = 0


def forward(logits: Tensor, labels: Tensor, smoothing: float, half_to_float: bool) -> list[Tensor]:
    """Returns each row's loss and log-sum-exp, in at least fp32 whatever `half_to_float` says."""
    losses, terms = _C.raw_cross_entropy(logits, labels, _IGNORED, _UNREDUCED, smoothing)
    return [losses, terms.sum(1)]


def backward(
    dlosses: Tensor, logits: Tensor, log_sum_exp: Tensor, labels: Tensor, smoothing: float
) -> Tensor:
    terms = torch.constant_pad_nd(log_sum_exp.unsqueeze(-1), (0, 1))
    return _C.raw_cross_entropy_backward(
        dlosses, logits, labels, terms, _IGNORED, _UNREDUCED, smoothing
    )
