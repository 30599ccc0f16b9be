"""Fused optimizers, gradient clipping and norms for PyTorch."""

import torch  # noqa: F401  (loads the libraries that apex._C links against)

from apex import multi_tensor_apply, normalization, optimizers

__all__ = ["multi_tensor_apply", "normalization", "optimizers"]
