"""A step that runs out of memory changes nothing, so that a trainer can free some and retry."""

import copy
import functools
import gc
import itertools

import pytest
import torch
from rig import KINDS_AND_MUON, build, params_of, random_params, snapshot, train
from scarcity import runs_out
from support import assert_same_bits, needs_gpu

from apex.optimizers import FusedGradScaler

CASES = [(kind, {}) for kind in KINDS_AND_MUON]
CASES += [("AdamW", dict(state_dtype=torch.int8)), ("LAMB", dict(state_dtype=torch.bfloat16))]


@pytest.fixture(autouse=True, scope="module")
def no_garbage():
    """Tensors of earlier tests would otherwise be freed in the middle of a step."""
    gc.collect()
    torch.cuda.empty_cache()


def prepared(kind, params, steps=1, **options):
    """An optimizer that is about to step on gradients which need copies to line up."""
    optimizer = build(kind, params, **options)
    train(optimizer, range(steps))
    for p in params_of(optimizer):
        p.grad = torch.randn(p.shape[::-1]).to(p).T
    return optimizer


def step_counts(optimizer):
    return [int(group["step"]) for group in optimizer.param_groups]


def assert_unchanged(optimizer, before):
    assert step_counts(optimizer) == step_counts(before)
    assert_same_bits(params_of(optimizer), params_of(before))
    for p, twin in zip(params_of(optimizer), params_of(before), strict=True):
        assert_same_bits(p.grad, twin.grad)
        if twin in before.state:
            assert_same_bits(optimizer.state[p], before.state[twin])
        else:  # the state of a param that has never stepped may have been set up already
            assert optimizer.state.get(p, {}).get("step", 0) == 0


def check_each_failure(start, device, step=lambda optimizer: optimizer.step()):
    """Allows more and more memory, so that the step's allocations fail in turn."""
    expected = copy.deepcopy(start)
    step(expected)
    for allowance in itertools.count():
        optimizer = copy.deepcopy(start)
        failed = runs_out(functools.partial(step, optimizer), device, allowance)
        if failed:
            assert_unchanged(optimizer, start)
            step(optimizer)
        assert_same_bits(snapshot(optimizer), snapshot(expected))
        assert step_counts(optimizer) == step_counts(expected)
        if not failed:
            break
    assert allowance > 0, "the step never ran out"


@pytest.mark.parametrize(("kind", "options"), CASES, ids=str)
@pytest.mark.parametrize("steps", [0, 2], ids=["first", "later"])
def test_a_failed_step_can_be_retried(device, kind, options, steps):
    dense, strided = (random_params(device, [(6, 8)], d)[0] for d in (torch.half, torch.bfloat16))
    groups = [{"params": [dense]}, {"params": [strided[:, ::2]]}]
    if kind == "Muon":
        groups.append({"params": random_params(device, [(3, 5)]), "use_muon": False})
    optimizer = prepared(kind, groups, steps, max_grad_norm=1.0, **options)
    check_each_failure(optimizer, device)


def test_under_the_fused_scaler(device):
    scaler = FusedGradScaler(device)
    scaler.scale(torch.ones((), device=device))
    optimizer = prepared("Adam", random_params(device, [(6, 8)], torch.half))
    # The scaler remembers optimizers by id, which a later copy would reuse.
    stepped = []

    def step(optimizer):
        stepped.append(optimizer)
        scaler.step(optimizer)

    check_each_failure(optimizer, device, step)


def test_sgd_keeps_its_most_recent_scale(device):
    optimizer = prepared("SGD", random_params(device, [(6, 8)]))
    optimizer.most_recent_scale = 8.0
    check_each_failure(optimizer, device)


@needs_gpu
def test_the_cpus_params_wait_for_the_gpus_memory():
    params = [*random_params("cpu", [(6, 8)]), *random_params("cuda", [(6, 8)])]
    check_each_failure(prepared("Adam", params), "cuda")
