"""Norms of DTensors: each rank normalises the rows that it holds."""

from collections.abc import Callable

from torch import Tensor
from torch._prims_common import make_contiguous_strides_for
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard


def on_shards(
    normalize: Callable[..., list[Tensor]],
    row_dims: int,
    input: DTensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
) -> list[Tensor]:
    mesh = input.device_mesh
    # Whole rows: what is split within a row, or is yet to be summed, is gathered first.
    rows = [
        p if isinstance(p, Shard) and p.dim < input.dim() - row_dims else Replicate()
        for p in input.placements
    ]
    whole = [Replicate()] * mesh.ndim
    summed_over_rows = [Partial() if p.is_shard() else p for p in rows]

    def local(tensor: Tensor | None, is_param: bool) -> Tensor | None:
        if tensor is None:
            return None
        if not isinstance(tensor, DTensor):
            raise TypeError("a norm of a DTensor needs its weight, bias and residual as DTensors")
        wanted = tuple(whole if is_param else rows)
        if tensor.placements != wanted:  # or the backward pass would sum a weight's gradient
            tensor = tensor.redistribute(mesh, wanted)
        return tensor.to_local(grad_placements=summed_over_rows if is_param else None)

    results = normalize(
        local(input, False), local(weight, True), local(bias, True), residual=local(residual, False)
    )
    stride = make_contiguous_strides_for(input.shape)
    return [
        DTensor.from_local(result, mesh, rows, shape=input.shape, stride=stride)
        for result in results
    ]
