"""What sharded tensors need of torch.distributed. Most of it serves csrc/bindings/shards.cpp."""

from __future__ import annotations

import functools
import itertools
import math
import weakref
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import Placement

# The ranks that hold different params, or different parts of plain ones.
GradNormGroup: TypeAlias = "ProcessGroup | Literal['world', 'replicated'] | None"
Spread: TypeAlias = "tuple[DeviceMesh, tuple[Placement, ...]]"

_UNNAMED = (
    "a gradient norm over {} ranks needs grad_norm_group=, since the params do not say what the "
    'other ranks hold. Give "replicated" if they hold the same (DDP), "world" if each holds a '
    "part (ZeroRedundancyOptimizer, FSDP1, pipeline stages), or the process group of those that do."
)
_AMBIGUOUS = (
    "grad_norm_group spans the DTensors' mesh, and there are plain params too, which may or may "
    "not be the same along that mesh. Make them DTensors; or if they are the same, give "
    '"replicated", or the process group along the pipeline.'
)


class Plan(NamedTuple):
    """
    Attributes:
        groups: The names of those to combine over, one after another.
        copies: How many of their ranks hold each value: of a plain tensor, then of each spread.
    """

    groups: tuple[str, ...] = ()
    copies: tuple[float, ...] = ()


def checked_group(group: GradNormGroup) -> GradNormGroup:
    if isinstance(group, dist.ProcessGroup):
        return "world" if group is dist.group.WORLD else group  # a name can be pickled
    if group not in (None, "world", "replicated"):
        raise ValueError(
            f'grad_norm_group must be a process group, "world" or "replicated", not {group!r}'
        )
    return group


def plan_exchange(spreads: Sequence[Spread], has_plain: bool, group: GradNormGroup) -> Plan:
    world = dist.group.WORLD
    if world is None:
        return Plan()
    key = weakref.ref(group) if isinstance(group, dist.ProcessGroup) else group
    return _cached_plan(tuple(spreads), has_plain, key, weakref.ref(world))


@functools.lru_cache(maxsize=16)
def _cached_plan(spreads: tuple[Spread, ...], has_plain: bool, group: Any, world: Any) -> Plan:
    """Takes weak references: a destroyed group keeps its threads and sockets while it is held."""
    return _plan(spreads, has_plain, group() if callable(group) else group, world())


def _plan(
    spreads: tuple[Spread, ...], has_plain: bool, group: GradNormGroup, world: ProcessGroup
) -> Plan:
    axes, splits = _mesh_axes(spreads)
    spans_world = math.prod(map(len, axes)) == world.size()
    if group is None and world.size() > 1 and (has_plain or not spans_world):
        raise ValueError(_UNNAMED.format(world.size()))

    needed = [axis for axis in axes if any(split <= axis for each in splits for split in each)]
    says_parts = group not in (None, "replicated")
    if group == "world" or (not says_parts and len(needed) > 1 and spans_world):
        group = world  # one collective instead of one per axis
    chosen = {axis: axes[axis] for axis in needed}
    holders = set(needed)
    if isinstance(group, dist.ProcessGroup):
        members = _ranks(group)
        inside = {axis for axis in axes if axis <= members}
        if inside and has_plain and says_parts:
            raise ValueError(_AMBIGUOUS)
        holders |= inside
        chosen = {axis: axes[axis] for axis in needed if not axis <= members} | {members: group}
    if any(len(a & b) > 1 for a, b in itertools.combinations(chosen, 2)):
        raise ValueError("the params' mesh axes and grad_norm_group must nest or be orthogonal")

    same_params = math.prod(map(len, holders))
    copies = (same_params / math.prod(map(len, each)) for each in [[], *splits])
    return Plan(tuple(each.group_name for each in chosen.values()), tuple(copies))


def _ranks(group: ProcessGroup) -> frozenset[int]:
    return frozenset(dist.get_process_group_ranks(group))


def _mesh_axes(
    spreads: Iterable[Spread],
) -> tuple[dict[frozenset[int], ProcessGroup], list[list[frozenset[int]]]]:
    """The ranks along each axis that lies in no other, and the axes that split each spread."""
    axes, splits = {}, []
    for mesh, placements in spreads:
        groups = mesh.get_all_groups()
        axes.update({_ranks(group): group for group in groups if group.size() > 1})
        pairs = zip(groups, placements, strict=True)
        splits.append([_ranks(g) for g, p in pairs if g.size() > 1 and not p.is_replicate()])
    return {a: group for a, group in axes.items() if not any(a < b for b in axes)}, splits


def is_flat_shard(param: Tensor) -> bool:
    """Whether FSDP1 manages it."""
    return getattr(param, "_fsdp_flattened", False)


def is_sharded(param: Any) -> bool:
    placements = getattr(param, "placements", ())
    return is_flat_shard(param) or any(
        not p.is_replicate() and param.device_mesh.size(dim) > 1 for dim, p in enumerate(placements)
    )


def spread_like(tensor: Any, param: Any) -> Any:
    """`tensor` as a DTensor if `param` is one, and whole if it is not."""
    if hasattr(tensor, "placements") == hasattr(param, "placements"):
        return tensor
    if hasattr(tensor, "placements"):
        return tensor.full_tensor()
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(
        tensor.to(param.device), param.device_mesh, param.placements, src_data_rank=None
    )


@torch.no_grad()
def align_gradients(params: Iterable[Any]) -> None:
    """Spreads each DTensor's gradient as its param is spread. No gradient's value changes."""
    from torch.distributed._functional_collectives import AsyncCollectiveTensor
    from torch.distributed.tensor import DTensor, Replicate

    def replace(param: Any, shard: Tensor) -> None:
        param.grad = DTensor.from_local(
            shard, param.device_mesh, param.placements, shape=param.shape, stride=param.stride()
        )

    # Sequence parallelism leaves a partial sum for every norm weight. They share a collective.
    partial_sums: dict[Any, list[Any]] = defaultdict(list)
    for param in params:
        if not isinstance(param, DTensor) or param.grad is None:
            continue
        grad = param.grad
        if not isinstance(grad, DTensor):
            raise TypeError("the gradient of a DTensor param must be a DTensor")
        pairs = list(zip(grad.placements, param.placements, strict=True))
        if any(g != p and not (g.is_partial() and p.is_replicate()) for g, p in pairs):
            replace(param, grad.redistribute(placements=param.placements).to_local())
        elif grad.placements != param.placements:
            pending = tuple(g if g.is_partial() else Replicate() for g in grad.placements)
            partial_sums[param.device_mesh, pending, grad.dtype].append(param)
        elif isinstance(shard := grad.to_local(), AsyncCollectiveTensor):
            replace(param, shard.wait())

    for (mesh, pending, _), members in partial_sums.items():
        shards = [param.grad.to_local() for param in members]
        flat = torch.cat([shard.flatten() for shard in shards])
        pieces = (
            DTensor.from_local(flat, mesh, pending).full_tensor().split([s.numel() for s in shards])
        )
        for param, shard, piece in zip(members, shards, pieces, strict=True):
            replace(param, piece.view(shard.shape))
