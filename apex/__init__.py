"""Fused optimizers, gradient clipping and norms for PyTorch."""

from apex import _build  # noqa: F401  # isort: skip  (must come before apex._C is loaded)
from apex import multi_tensor_apply, normalization, ops, optimizers
from apex._fuse import fuse

__all__ = ["fuse", "multi_tensor_apply", "normalization", "ops", "optimizers"]
