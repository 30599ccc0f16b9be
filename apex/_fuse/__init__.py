"""``apex.fuse``: gives a finished model our norms and our cross-entropy."""

from collections import Counter
from dataclasses import dataclass, field

from torch import nn

from apex._fuse import families, loss
from apex._fuse.norms import SwappedNorm
from apex.normalization import FusedLayerNorm, FusedRMSNorm


@dataclass
class Summary:
    """What one call of `fuse` changed. Modules go by their names in ``named_modules()``.

    Attributes:
        norms: The norms that were swapped, each with the name of its former class.
        narrowed: Those of them whose output has the autocast dtype under autocast.
        losses: The language models that now use our cross-entropy.
        skipped: What looks like a norm but was left alone, each with the name of its class.
    """

    norms: dict[str, str] = field(default_factory=dict)
    narrowed: list[str] = field(default_factory=list)
    losses: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        changes = _tally(self.norms)
        if self.narrowed:
            changes += f" ({len(self.narrowed)} narrowed under autocast)"
        if self.losses:
            changes += " and the loss" if changes else "the loss"
        text = f"fused {changes or 'nothing'}"
        return f"{text}; left alone {_tally(self.skipped)}" if self.skipped else text


def _tally(classes: dict[str, str]) -> str:
    return ", ".join(f"{count} {name}" for name, count in Counter(classes.values()).items())


def _looks_like_a_norm(module: nn.Module) -> bool:
    return any(
        "LayerNorm" in base.__name__ or "RMSNorm" in base.__name__ for base in type(module).__mro__
    )


def fuse(model: nn.Module) -> Summary:
    """Swaps the norms of `model`, and the loss of a transformers causal LM, in place.

    Every module stays the same object, with its parameters, hooks and state-dict keys. A class
    whose formula is not known is left alone, and so is a subclass. See docs/fuse.md.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"fuse takes a torch.nn.Module, not {type(model).__name__}")
    summary = Summary()
    narrowable = families.narrowable_norms(model)
    for name, module in model.named_modules():
        if isinstance(module, SwappedNorm | FusedLayerNorm | FusedRMSNorm):
            continue
        if swapped := families.swapped_class(module):
            summary.norms[name] = type(module).__name__
            module.__class__ = swapped
            if module in narrowable:
                vars(module)["narrowed"] = True
                summary.narrowed.append(name)
        elif _looks_like_a_norm(module):
            summary.skipped[name] = type(module).__name__
        elif loss.has_stock_loss(module):
            module.loss_function = loss.causal_lm_loss
            summary.losses.append(name)
    return summary
