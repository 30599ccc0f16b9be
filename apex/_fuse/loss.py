"""The loss of transformers' causal language models, on our cross-entropy."""

import inspect
import sys

import torch.nn.functional as F
from torch import Tensor, nn

from apex.ops import cross_entropy


def causal_lm_loss(
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **_: object,
) -> Tensor:
    """transformers' ``ForCausalLMLoss``, without its fp32 copy of the logits."""
    if shift_labels is None:
        # Ignoring the last position, rather than cutting it off, leaves the logits where they are.
        shift_labels = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
    loss = cross_entropy(
        logits.reshape(-1, vocab_size),
        shift_labels.reshape(-1).to(logits.device),
        ignore_index=ignore_index,
        reduction="mean" if num_items_in_batch is None else "sum",
    ).float()
    if isinstance(num_items_in_batch, Tensor):
        num_items_in_batch = num_items_in_batch.to(loss.device)
    return loss if num_items_in_batch is None else loss / num_items_in_batch


def _calls_loss_function(kind: type) -> bool:
    """Every model has the property, but backbones, T5 and others never read it."""
    forwards = (inspect.unwrap(vars(b)["forward"]) for b in kind.__mro__ if "forward" in vars(b))
    return any(inspect.isfunction(f) and "loss_function" in f.__code__.co_names for f in forwards)


def has_stock_loss(module: nn.Module) -> bool:
    """Whether it is a model of transformers that computes ``ForCausalLMLoss``."""
    modeling = sys.modules.get("transformers.modeling_utils")
    if modeling is None or not isinstance(module, modeling.PreTrainedModel):
        return False
    kind = type(module)
    inherits_property = kind.loss_function is modeling.PreTrainedModel.loss_function
    if not inherits_property or hasattr(module, "_loss_function"):
        return False
    # As the property resolves it, but without its warning about GPT-2's lack of a loss_type.
    losses = modeling.LOSS_MAPPING
    function = losses.get(getattr(module, "loss_type", None), losses["ForCausalLM"])
    stock = sys.modules["transformers.loss.loss_utils"].ForCausalLMLoss
    return function is stock and _calls_loss_function(kind)
