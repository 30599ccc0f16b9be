"""Norms of nested tensors: all components' rows lie in one buffer, and are normalised at once."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def _structure(nested: Tensor) -> object:
    return nested.shape if nested.layout == torch.jagged else nested._nested_tensor_size().tolist()


def _rows(nested: Tensor, shape: Sequence[int]) -> Tensor:
    if nested.layout == torch.jagged:
        return nested.values()
    # The buffer of a slice goes on past its components.
    return nested.contiguous().values()[: nested.numel()].view(-1, *shape)


def _nested_like(model: Any, rows: Tensor) -> Tensor:
    if model.layout == torch.jagged:
        # Attention would wait for the GPU to find the extreme lengths again.
        extremes = model._maybe_min_seqlen, model._maybe_max_seqlen
        return torch.nested.nested_tensor_from_jagged(
            rows, model.offsets(), model.lengths(), model._ragged_idx, *extremes
        )
    sizes = model._nested_tensor_size()
    layout = torch._nested_compute_contiguous_strides_offsets(sizes)
    view = torch._nested_view_from_buffer(rows.flatten(), sizes, *layout)
    # Autograd cannot follow a change in place to such a view.
    return view.clone() if view.requires_grad else view


def on_components(
    normalize: Callable[..., list[Tensor]],
    shape: Sequence[int],
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
) -> list[Tensor]:
    if [input.size(dim) for dim in range(-len(shape), 0)] != list(shape):
        raise RuntimeError(f"every component's shape must end with normalized_shape {list(shape)}")
    if residual is not None:
        if not residual.is_nested or _structure(residual) != _structure(input):
            raise RuntimeError("the residual must be nested as the input is")
        residual = _rows(residual, shape)
    results = normalize(_rows(input, shape), weight, bias, residual=residual)
    return [_nested_like(input, rows) for rows in results]
