from typing import Any

import torch
from torch import Tensor

from apex.ops import cross_entropy


class SoftmaxCrossEntropyLoss(torch.autograd.Function):
    """NVIDIA apex's name for `apex.ops.cross_entropy`, which brings its own backward pass."""

    @classmethod
    def apply(
        cls,
        logits: Tensor,
        labels: Tensor,
        smoothing: float = 0.0,
        padding_idx: int = 0,
        half_to_float: bool = False,
    ) -> Any:
        """Returns each row's loss, in at least fp32 whatever `half_to_float` says."""
        return cross_entropy(
            logits, labels, ignore_index=padding_idx, reduction="none", label_smoothing=smoothing
        )
