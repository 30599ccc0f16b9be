"""The one way into the norm kernels, for every module, function and adapter."""

import operator
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch
from torch import Size, Tensor
from torch.compiler import is_compiling
from torch.overrides import handle_torch_function, has_torch_function_variadic

from apex import _C
from apex._routing import is_autocast_on, needs_standard_operators
from apex.normalization._nested import on_components
from apex.normalization._standard import decomposed, output_dtype, resolve_eps

Shape = Sequence[int]


def as_size(shape: int | Iterable[int]) -> Size:
    """Of Python's own integers: `np.prod` gives a width as numpy's."""
    return Size([operator.index(n) for n in (shape if isinstance(shape, Iterable) else [shape])])


def _without_statistics(
    run: Callable[..., list[Tensor]], *operands: Tensor | None, residual: Tensor | None
) -> list[Tensor]:
    results = run(*operands, residual=residual)
    return results[:1] if residual is None else [results[0], results[-1]]


def normalize(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    shape: Shape,
    eps: float | None,
    memory_efficient: bool = False,
    *,
    centered: bool,
    residual: Tensor | None = None,
    zero_centered: bool = False,
    mixed: bool = False,
    autocast: bool = True,
) -> list[Tensor]:
    """Returns the output first and, if there is a residual, the sum last.

    Args:
        centered: LayerNorm if true, RMSNorm if false.
        mixed: The output has the weight's dtype.
        autocast: Under autocast, the output has its dtype.
    """
    if has_torch_function_variadic(input, weight, bias, residual):
        results: list[Tensor] = handle_torch_function(
            normalize,
            (input, weight, bias, residual),
            *(input, weight, bias, shape, eps, memory_efficient),
            centered=centered,
            residual=residual,
            zero_centered=zero_centered,
            mixed=mixed,
            autocast=autocast,
        )
        return results

    if type(shape) is not Size:
        shape = as_size(shape)
    if input.is_nested or (type(input) is not Tensor and hasattr(input, "placements")):
        on_plain_tensors = partial(
            normalize,
            shape=shape,
            eps=eps,
            memory_efficient=memory_efficient,
            centered=centered,
            zero_centered=zero_centered,
            mixed=mixed,
            autocast=autocast,
        )
        local = partial(_without_statistics, on_plain_tensors)
        if input.is_nested:
            return on_components(local, shape, input, weight, bias, residual)
        from apex.normalization._sharded import on_shards  # DTensor is slow to import

        return on_shards(local, len(shape), input, weight, bias, residual)  # type: ignore[arg-type]

    dtype = output_dtype(input, weight, mixed)
    if autocast and is_autocast_on(input) and input.dtype != torch.float64:
        dtype = torch.get_autocast_dtype(input.device.type)
    eps = resolve_eps(eps, input)
    if needs_standard_operators():
        return decomposed(
            input, residual, weight, bias, list(shape), eps, centered, zero_centered, dtype
        )
    op = torch.ops.apex.norm.default if is_compiling() else _C.norm
    return op(
        input, residual, weight, bias, shape, eps, centered, zero_centered, memory_efficient, dtype
    )
