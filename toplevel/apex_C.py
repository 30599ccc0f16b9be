"""NVIDIA apex's names for flattening lists of tensors, which ATen already does in C++."""

from collections.abc import Sequence

import torch
from torch import Tensor


def flatten(tensors: Sequence[Tensor]) -> Tensor:
    """Concatenates the tensors' elements into one vector."""
    flat: Tensor = torch._utils._flatten_dense_tensors(tensors)
    return flat


def unflatten(flat: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Cuts `flat` into views shaped like `tensors`."""
    return list(torch._utils._unflatten_dense_tensors(flat, tensors))
