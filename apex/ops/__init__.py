"""Reductions, losses and list arithmetic, with the results of torch's. See docs/ops.md."""

from apex.ops import foreach
from apex.ops._functions import argmax, argmin, cross_entropy, dot, smooth_l1_loss

__all__ = ["argmax", "argmin", "cross_entropy", "dot", "foreach", "smooth_l1_loss"]
