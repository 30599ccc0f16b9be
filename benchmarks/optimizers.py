"""Optimizer steps and list operations, through the public Python methods."""

import atexit
import importlib.util
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import amp_C
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from apex import optimizers
from apex.contrib.clip_grad import clip_grad_norm_
from apex.multi_tensor_apply import multi_tensor_applier
from benchmarks.harness import Call, Case, Result
from benchmarks.models import MODELS, Shapes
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
# How many times as fast as torch a step on the CPU must be.
CPU_TARGETS = {
    "adamw tiny": 8,
    "adamw resnet": 1,
    "adamw lora": 1,
    "adamw gpt2": 1,
    "clip+adamw gpt2": 1.3,
}


def random_tensors(shapes: Shapes, device: str, dtype: torch.dtype = torch.float32) -> list:
    return [torch.rand(shape, device=device, dtype=dtype).sub_(0.5) for shape in shapes]


def random_params(shapes: Shapes, device: str, dtype: torch.dtype = torch.float32) -> list:
    params = random_tensors(shapes, device, dtype)
    for p, grad in zip(params, random_tensors(shapes, device, dtype), strict=True):
        p.grad = grad
    return params


def as_fsdp2_leaves_them(params: list, device: str) -> list:
    """One rank's DTensors, which cost the host what any rank's do, but for the collective."""
    if not dist.is_initialized():
        backend = "nccl" if device == "cuda" else "gloo"
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        atexit.register(dist.destroy_process_group)
    mesh = init_device_mesh(device, (1,))
    shards = [DTensor.from_local(p, mesh, [Shard(0)]) for p in params]
    for shard, p in zip(shards, params, strict=True):
        shard.grad = DTensor.from_local(p.grad, mesh, [Shard(0)])
    return shards


def total_norm(tensors: list) -> float:
    return torch.stack(torch._foreach_norm(tensors, 2, torch.float64)).norm().item()


def started_scaler(cls: type, device: str, scale: float) -> torch.amp.GradScaler:
    scaler = cls(device, init_scale=scale, growth_interval=10**9)
    scaler.scale(torch.ones((), device=device))
    return scaler


def our_step(recipe: Recipe, shapes: Shapes, device: str) -> Call:
    params = random_params(shapes, device, recipe.dtype)
    groups = [{"params": [p]} for p in params] if recipe.group_each else params
    optimizer = recipe.ours(
        as_fsdp2_leaves_them(params, device) if recipe.sharded else groups,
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
        factor *= min(1, 1 / (factor * total_norm([p.grad for p in params])))
    samples = [(p, p.double()) for p in params[1 :: len(params) // 4]]
    step = scaled_step if recipe.scaler else optimizer.step
    step()
    for p, before in samples:
        update = recipe.formula(before, p.grad.double() * factor, {"step": 1}, recipe.options)
        torch.testing.assert_close(p, (before - recipe.options["lr"] * update).to(p.dtype))
    return step


def torch_step(recipe: Recipe, shapes: Shapes, device: str) -> Call:
    params = random_params(shapes, device, recipe.dtype)
    has_masters = recipe.dtype != torch.float32
    masters = random_params(shapes, device) if has_masters else params
    if recipe.sharded:
        masters = as_fsdp2_leaves_them(masters, device)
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


def flashoptim_step(recipe: Recipe, shapes: Shapes, device: str) -> Call:
    from flashoptim import FlashAdamW

    params, quantize = random_params(shapes, device, recipe.dtype), recipe.state_dtype == torch.int8
    optimizer = FlashAdamW(
        params,
        **recipe.options,
        quantize=quantize,
        compress_state_dict=quantize,
        master_weight_bits=24 if quantize else 32,
    )

    def step() -> None:
        torch.nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()

    return step


def our_l2norm(shapes: Shapes, device: str) -> Call:
    tensors, flag = random_tensors(shapes, device), torch.zeros(1, dtype=torch.int32, device=device)
    call = partial(multi_tensor_applier, amp_C.multi_tensor_l2norm, flag, [tensors], False)
    assert math.isclose(call()[0].item(), total_norm(tensors), rel_tol=1e-5)
    return call


def torch_l2norm(shapes: Shapes, device: str) -> Call:
    return partial(torch.nn.utils.get_total_norm, random_tensors(shapes, device))


def our_scale(shapes: Shapes, device: str) -> Call:
    lists = [random_tensors(shapes, device) for _ in range(2)]
    flag = torch.zeros(1, dtype=torch.int32, device=device)
    call = partial(multi_tensor_applier, amp_C.multi_tensor_scale, flag, lists, 0.5)
    call()
    assert all(torch.equal(x / 2, y) for x, y in list(zip(*lists, strict=True))[::7])
    return call


def torch_scale(shapes: Shapes, device: str) -> Call:
    flag, one = torch.zeros(1, device=device), torch.ones(1, device=device)
    return partial(
        torch._amp_foreach_non_finite_check_and_unscale_, random_tensors(shapes, device), flag, one
    )


def clip(function: Callable, shapes: Shapes, device: str) -> Call:
    params = random_params(shapes, device)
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


def cases(device: str) -> Iterator[Case]:
    def case(name: str, model: str, size: int, allowance: float | None, ours, theirs) -> Case:
        shapes, name = MODELS[model], f"{name} {model}"
        contenders = {"apex": ours, "torch": theirs}
        limit = None
        if device == "cuda" and allowance:
            limit = partial(gpu_limit, allowance)
        elif device == "cpu" and name in CPU_TARGETS:
            limit = partial(Result.peer_limit, speedup=CPU_TARGETS[name])
        return Case(
            name,
            {who: partial(set_up, shapes, device) for who, set_up in contenders.items() if set_up},
            size * sum(map(math.prod, shapes)),
            limit=limit,
        )

    def step_case(name: str, model: str, recipe: Recipe, allowance: float | None) -> Case:
        theirs = recipe.theirs and partial(torch_step, recipe)
        result = case(
            name, model, recipe.bytes_per_element, allowance, partial(our_step, recipe), theirs
        )
        if recipe.state_dtype and device == "cuda" and importlib.util.find_spec("flashoptim"):
            result.contenders["flashoptim"] = partial(
                flashoptim_step, recipe, MODELS[model], device
            )
        if recipe.state_dtype == torch.int8 and device == "cuda":
            result.limit = partial(gpu_limit, allowance, share=0.88)
        return result

    models = [model for model in MODELS if device == "cuda" or model != "llama"]
    for name, recipe in RECIPES.items():
        for model in models:
            yield step_case(name, model, recipe, 40 + 0.35 * len(MODELS[model]))
    yield step_case(
        "adamw, a group per tensor", "resnet", Recipe(28, *_adamw, group_each=True), None
    )
    for model in models:
        recipe = Recipe(32, *_adamw, clip=True, sharded=True)
        yield step_case("dtensor clip+adamw", model, recipe, 2 * (40 + 0.35 * len(MODELS[model])))
    for name, (size, lists, ours, theirs) in LIST_OPERATIONS.items():
        for model in models:
            yield case(
                name, model, size, lists and 20 + 0.05 * lists * len(MODELS[model]), ours, theirs
            )
