"""Optimizer steps and list operations, through the public Python methods."""

import atexit
import importlib.util
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import amp_C
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from apex import optimizers
from apex.contrib.clip_grad import clip_grad_norm_
from apex.multi_tensor_apply import multi_tensor_applier
from benchmarks.harness import Call, Case, Limit, Result, level_with_peers
from benchmarks.models import CORNERS, MODELS, TensorSet
from tests import reference

ADAM = dict(lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.01)
LOSS_SCALE = 1024.0


@dataclass
class Recipe:
    bytes_per_element: float
    ours: type
    formula: Callable
    options: dict
    theirs: Callable | None = None
    clip: bool = False
    scaler: bool = False
    dtype: torch.dtype = torch.float32
    group_each: bool = False
    sharded: bool = False
    state_dtype: torch.dtype | None = None


_adamw = (
    optimizers.FusedAdamW,
    reference.adam_update,
    ADAM,
    partial(torch.optim.AdamW, fused=True),
)
RECIPES = {
    "adamw": Recipe(28, *_adamw),
    "clip+adamw": Recipe(32, *_adamw, clip=True),
    "scaler+clip+adamw": Recipe(32, *_adamw, clip=True, scaler=True),
    "bf16 clip+adamw": Recipe(28, *_adamw, clip=True, dtype=torch.bfloat16),
    "bf16 clip+adamw, bf16 state": Recipe(
        20, *_adamw[:3], clip=True, dtype=torch.bfloat16, state_dtype=torch.bfloat16
    ),
    "bf16 clip+adamw, int8 state": Recipe(
        16.25, *_adamw[:3], clip=True, dtype=torch.bfloat16, state_dtype=torch.int8
    ),
    "adagrad": Recipe(
        20,
        optimizers.FusedAdagrad,
        reference.adagrad_update,
        dict(lr=1e-2, eps=1e-10, weight_decay=0),
        partial(torch.optim.Adagrad, foreach=True),
    ),
    "sgd": Recipe(
        20,
        optimizers.FusedSGD,
        reference.sgd_update,
        dict(lr=1e-2, momentum=0.9, weight_decay=0),
        partial(torch.optim.SGD, fused=True),
    ),
    "lamb": Recipe(44, optimizers.FusedLAMB, reference.lamb_update, ADAM, clip=True),
    "novograd": Recipe(24, optimizers.FusedNovoGrad, reference.novograd_update, ADAM),
}
GROUP_EACH = Recipe(28, *_adamw, group_each=True)
# How many times as fast as torch a step on the CPU must be, where that is more than once.
CPU_TARGETS = {
    "adamw tiny": 8,
    "clip+adamw gpt2": 1.3,
}


class Weights(torch.nn.Module):
    def __init__(self, params: list) -> None:
        super().__init__()
        self.weights = torch.nn.ParameterList(torch.nn.Parameter(p) for p in params)

    def forward(self, grads: list) -> torch.Tensor:
        pairs = zip(self.weights, grads, strict=True)
        return torch.stack([(p * grad).sum() for p, grad in pairs]).sum()


def under_fsdp2(params: list, device: str) -> list:
    """One rank's DTensors, which cost the host what any rank's do, but for the collective."""
    if not dist.is_initialized():
        backend = "nccl" if device == "cuda" else "gloo"
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        atexit.register(dist.destroy_process_group)
    model = fully_shard(Weights(params), mesh=init_device_mesh(device, (1,)))
    model([p.grad for p in params]).backward()
    return list(model.parameters())


def local(tensor: torch.Tensor) -> torch.Tensor:
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def total_norm(tensors: list) -> float:
    return torch.stack(torch._foreach_norm(tensors, 2, torch.float64)).norm().item()


def started_scaler(cls: type, device: str, scale: float) -> torch.amp.GradScaler:
    scaler = cls(device, init_scale=scale, growth_interval=10**9)
    scaler.scale(torch.ones((), device=device))
    return scaler


def our_step(recipe: Recipe, model: TensorSet, device: str) -> Call:
    params = model.params(device, recipe.dtype)
    if recipe.sharded:
        params = under_fsdp2(params, device)
    optimizer = recipe.ours(
        [{"params": [p]} for p in params] if recipe.group_each else params,
        **recipe.options,
        max_grad_norm=1.0 if recipe.clip else None,
        grad_norm_group="world" if recipe.sharded else None,  # a collective even on one rank
        **({"state_dtype": recipe.state_dtype} if recipe.state_dtype else {}),
    )
    scaler = started_scaler(optimizers.FusedGradScaler, device, LOSS_SCALE)

    def scaled_step() -> None:
        scaler.step(optimizer)
        scaler.update()

    factor = 1 / LOSS_SCALE if recipe.scaler else 1
    if recipe.clip:
        factor *= min(1, 1 / (factor * total_norm([local(p.grad) for p in params])))
    sampled = params[:: -max(len(params) // 4, 1)]
    samples = [(local(p), local(p.grad), local(p).to(torch.float64, copy=True)) for p in sampled]
    step = scaled_step if recipe.scaler else optimizer.step
    step()
    for p, grad, before in samples:
        update = recipe.formula(before, grad.double() * factor, {"step": 1}, recipe.options)
        torch.testing.assert_close(p, (before - recipe.options["lr"] * update).to(p.dtype))
    return step


def torch_step(recipe: Recipe, model: TensorSet, device: str) -> Call:
    params = model.params(device, recipe.dtype)
    has_masters = recipe.dtype.itemsize == 2
    masters = model.params(device) if has_masters else params
    if recipe.sharded:
        masters = under_fsdp2(masters, device)
    groups = [{"params": [p]} for p in masters] if recipe.group_each else masters
    optimizer = recipe.theirs(groups, **recipe.options)
    # A scale of 1, or unscaling the same gradients again and again would leave only zeros.
    scaler = started_scaler(torch.amp.GradScaler, device, 1.0)

    def step() -> None:
        if has_masters:
            torch._foreach_copy_([p.grad for p in masters], [p.grad for p in params])
        if recipe.scaler:
            scaler.unscale_(optimizer)
        if recipe.clip:
            torch.nn.utils.clip_grad_norm_(masters, 1.0)
        if recipe.scaler:
            scaler.step(optimizer)
            scaler.update()
        else:
            optimizer.step()
        if has_masters:
            torch._foreach_copy_(params, masters)

    return step


def flashoptim_step(recipe: Recipe, model: TensorSet, device: str) -> Call:
    from flashoptim import FlashAdamW

    params, quantize = model.params(device, recipe.dtype), recipe.state_dtype == torch.int8
    optimizer = FlashAdamW(
        [p.requires_grad_() for p in params],  # or it would skip them
        **recipe.options,
        quantize=quantize,
        compress_state_dict=quantize,
        master_weight_bits=24 if quantize else 32,
    )

    def step() -> None:
        torch.nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()

    return step


def our_l2norm(model: TensorSet, device: str) -> Call:
    tensors, flag = model.tensors(device), torch.zeros(1, dtype=torch.int32, device=device)
    call = partial(multi_tensor_applier, amp_C.multi_tensor_l2norm, flag, [tensors], False)
    assert math.isclose(call()[0].item(), total_norm(tensors), rel_tol=1e-5)
    return call


def torch_l2norm(model: TensorSet, device: str) -> Call:
    return partial(torch.nn.utils.get_total_norm, model.tensors(device))


def our_scale(model: TensorSet, device: str) -> Call:
    lists = [model.tensors(device) for _ in range(2)]
    flag = torch.zeros(1, dtype=torch.int32, device=device)
    call = partial(multi_tensor_applier, amp_C.multi_tensor_scale, flag, lists, 0.5)
    call()
    assert all(torch.equal(x / 2, y) for x, y in list(zip(*lists, strict=True))[::7])
    return call


def torch_scale(model: TensorSet, device: str) -> Call:
    flag, one = torch.zeros(1, device=device), torch.ones(1, device=device)
    return partial(
        torch._amp_foreach_non_finite_check_and_unscale_, model.tensors(device), flag, one
    )


def clip(function: Callable, model: TensorSet, device: str) -> Call:
    params = model.params(device)
    function(params, 1.0)
    assert math.isclose(total_norm([p.grad for p in params]), 1, rel_tol=1e-2)
    # A limit that keeps falling, so that every call has to scale.
    limits = (0.999**i for i in range(1, 10**6))
    return lambda: function(params, next(limits))


# Bytes per element, the number of lists (None: there is no target), ours and torch's.
LIST_OPERATIONS = {
    "l2norm": (4, 1, our_l2norm, torch_l2norm),
    "scale": (8, 2, our_scale, torch_scale),
    "clip_grad_norm_": (
        12,
        None,
        partial(clip, clip_grad_norm_),
        partial(clip, torch.nn.utils.clip_grad_norm_),
    ),
}


def gpu_limit(host_allowance: float, result: Result, share: float = 0.95) -> float:
    return max(result.floor / share + 15, host_allowance)


def case(name: str, model: TensorSet, device: str, size: float, limit: Limit, **set_ups) -> Case:
    contenders = {who: partial(set_up, model, device) for who, set_up in set_ups.items() if set_up}
    return Case(name, contenders, size * model.elements, limit=limit)


def step_case(name: str, model: TensorSet, device: str, recipe: Recipe, limit: Limit) -> Case:
    has_flash = recipe.state_dtype and device == "cuda" and importlib.util.find_spec("flashoptim")
    return case(
        *(name, model, device, recipe.bytes_per_element, limit),
        apex=partial(our_step, recipe),
        torch=recipe.theirs and partial(torch_step, recipe),
        flashoptim=has_flash and partial(flashoptim_step, recipe),
    )


def targets(device: str, label: str, model: TensorSet) -> Iterator[Case]:
    def limit(name: str, allowance: float, share: float = 0.95) -> Limit:
        if device == "cuda":
            return partial(gpu_limit, allowance, share=share)
        return partial(Result.peer_limit, speedup=CPU_TARGETS.get(name, 1))

    allowance = 40 + 0.35 * len(model)
    recipes = {**RECIPES, "dtensor clip+adamw": Recipe(32, *_adamw, clip=True, sharded=True)}
    for kind, recipe in recipes.items():
        name, share = f"{kind} {label}", 0.88 if recipe.state_dtype == torch.int8 else 0.95
        yield step_case(
            name, model, device, recipe, limit(name, allowance * (1 + recipe.sharded), share)
        )
    for kind, (size, lists, ours, theirs) in LIST_OPERATIONS.items():
        name = f"{kind} {label}"
        bound = limit(name, 20 + 0.05 * lists * len(model)) if lists else level_with_peers
        yield case(name, model, device, size, bound, apex=ours, torch=theirs)


def corners(device: str, label: str, model: TensorSet) -> Iterator[Case]:
    recipes = {
        **RECIPES,
        "fp16 clip+adamw": replace(
            RECIPES["bf16 clip+adamw"], bytes_per_element=32, dtype=torch.half
        ),
        "fp64 adamw": Recipe(56, *_adamw, dtype=torch.float64),
        "adamw, a group per tensor": GROUP_EACH,
    }
    for kind, recipe in recipes.items():
        yield step_case(f"sweep sets {kind} {label}", model, device, recipe, level_with_peers)
    for kind in ("l2norm", "clip_grad_norm_"):  # torch scales in place only; lists.py has that
        size, _, ours, theirs = LIST_OPERATIONS[kind]
        name = f"sweep sets {kind} {label}"
        yield case(name, model, device, size, level_with_peers, apex=ours, torch=theirs)


def cases(device: str) -> Iterator[Case]:
    for label, model in MODELS.items():
        if device == "cuda" or label != "llama":
            yield from targets(device, label, model)
    name = "adamw, a group per tensor resnet"
    yield step_case(name, MODELS["resnet"], device, GROUP_EACH, level_with_peers)
    for label, model in CORNERS.items():
        yield from corners(device, label, model)
