import copy
import io
import math

import pytest
import torch
from rig import Rig, build, full_weight, random_params, snapshot, train
from support import (
    DTYPES,
    PERIOD,
    Guarded,
    assert_close,
    assert_repeats,
    assert_same_bits,
    each_dtype,
    needs_gpu,
    repeated,
)

from apex.optimizers import FusedAdam, FusedGradScaler

BF16, INT8 = torch.bfloat16, torch.int8
# The most by which rounding changes a value, as a share of it.
STEP = {BF16: 2**-7, INT8: 2**-3}
SHAPES = [(), (0,), (31,), (33, 100), (4096,)]
USES = [("Adam", BF16), ("Adam", INT8), ("AdamW", BF16), ("AdamW", INT8), ("SGD", BF16)]
USES += [("LAMB", BF16), ("MixedLamb", BF16)]

each_format = each_dtype("state_dtype", [BF16, INT8])
each_use = pytest.mark.parametrize(("kind", "state_dtype"), USES, ids=str)


def moments(optimizer, index=0):
    state = optimizer.state_dict()["state"][index]
    return {key: state[key].float() for key in optimizer._layout.moments if key in state}


def assert_rounded(actual, expected, state_dtype):
    for key, wanted in expected.items():
        largest = wanted.abs().max().item() if wanted.numel() else 0
        # The first moment cancels, and in 8 bits it ends 2^-15 below its block's largest.
        floor = largest * (2**-15 if state_dtype == INT8 and key == "exp_avg" else 2**-22)
        torch.testing.assert_close(actual[key], wanted, rtol=STEP[state_dtype], atol=floor)


def exact_twin(kind, optimizer, **options):
    twin = build(kind, [p.clone() for p in optimizer._params], **options)
    twin.load_state_dict(optimizer.state_dict())
    return twin


def check_against_exact_moments(kind, state_dtype, params):
    optimizer = build(kind, params, state_dtype=state_dtype, max_grad_norm=30.0)
    for step in range(3):
        twin = exact_twin(kind, optimizer, max_grad_norm=30.0)
        train(optimizer, [step])
        train(twin, [step])
        for i, (ours, theirs) in enumerate(zip(params, twin._params, strict=True)):
            assert optimizer.state[ours][optimizer._layout.moments[0]].dtype == state_dtype
            assert_rounded(moments(optimizer, i), moments(twin, i), state_dtype)
            if "lamb" in kind.lower():  # whose second pass reads the rounded moments
                rounding = torch.finfo(ours.dtype).eps
                torch.testing.assert_close(ours, theirs, rtol=rounding, atol=0.25 * STEP[BF16])
            else:
                assert_close(ours, theirs, roundings=2)


@each_use
@each_dtype(dtypes=DTYPES[:3])
def test_a_step_is_the_exact_one_but_for_rounding_the_moments(device, kind, state_dtype, dtype):
    check_against_exact_moments(kind, state_dtype, random_params(device, SHAPES, dtype))


@each_use
def test_more_tensors_than_one_launch_holds(device, kind, state_dtype):
    def weights_after_steps(copies):
        torch.manual_seed(0)
        originals = random_params(device, [(2100,), (40,)], torch.bfloat16)
        params = [p.clone() for p in originals * copies]
        for p, grad in zip(params, [torch.randn_like(p) for p in originals] * copies, strict=True):
            p.grad = grad
        optimizer = build(kind, params, state_dtype=state_dtype, max_grad_norm=None)
        for _ in range(3):
            optimizer.step()
        return torch.cat([full_weight(optimizer, p) for p in params])

    assert_same_bits(weights_after_steps(300), weights_after_steps(1).repeat(300))


@each_format
def test_the_second_moment_decays_at_its_rate(device, state_dtype):
    p = torch.zeros(20_000, device=device)
    optimizer = FusedAdam([p], state_dtype=state_dtype)
    p.grad = torch.rand_like(p) + 0.5
    optimizer.step()
    start = moments(optimizer)["exp_avg_sq"]
    p.grad.zero_()
    for _ in range(1000):
        optimizer.step()
    ratios = moments(optimizer)["exp_avg_sq"] / start / 0.999**1000
    # Each step adds a variance of at most 0.001 STEP, so the thousand add STEP.
    assert ratios.std() < STEP[state_dtype] ** 0.5
    assert abs(ratios.mean() - 1) < 4 * (STEP[state_dtype] / len(p)) ** 0.5


@each_format
@pytest.mark.parametrize("size", [1e-12, 1e-4, 1, 1e4])
def test_gradients_of_any_size_beside_an_outlier(device, state_dtype, size):
    params = [torch.zeros(3000, device=device) for _ in range(2)]
    options = dict(eps=size * 1e-9, lr=1.0, betas=(0.9, 0.95))
    grad = size * (torch.rand(3000, device=device) + 1) / 2
    grad[::32] *= 1e4
    for p, dtype in zip(params, (None, state_dtype), strict=True):
        optimizer, p.grad = FusedAdam([p], **options, state_dtype=dtype), grad
        for _ in range(100):
            optimizer.step()
    ratios = params[1] / params[0]
    assert abs(ratios.mean() - 1) < STEP[state_dtype] / 4
    assert (ratios - 1).abs().max() < 4 * STEP[state_dtype]


def test_a_live_first_moment_never_has_a_zero_second_one(device):
    p = torch.zeros(64, 32, device=device)
    optimizer = FusedAdam([p], lr=1.0, eps=1e-30, state_dtype=INT8)
    p.grad = 10 ** (torch.rand_like(p) * 16 - 12)
    p.grad[0], p.grad[1], p.grad[2, ::2] = 0, 1e-17, 0
    for _ in range(20):
        optimizer.step()
        first, second = moments(optimizer).values()
        assert second[1:].all()
    assert not first[p.grad == 0].any()
    assert not p[p.grad == 0].any()
    assert p.abs().max() < 2 * 20


@each_format
@pytest.mark.parametrize("value", [math.inf, math.nan])
def test_a_non_finite_gradient_does_not_vanish(device, state_dtype, value):
    p = torch.zeros(2048, device=device)
    optimizer, p.grad = FusedAdam([p], state_dtype=state_dtype), torch.ones_like(p)
    p.grad[40] = value
    optimizer.step()
    for values in (p, *moments(optimizer).values()):
        assert (~values.isfinite()).nonzero().tolist() == [[40]]


@each_use
def test_resumes_bit_for_bit_whatever_the_random_state(device, kind, state_dtype):
    whole = build(kind, random_params(device, SHAPES, BF16), state_dtype=state_dtype)
    train(whole, range(4))
    file = io.BytesIO()
    torch.save(whole.state_dict(), file)
    file.seek(0)
    resumed = build(kind, [p.clone() for p in whole._params], state_dtype=state_dtype)
    resumed.load_state_dict(torch.load(file, "cpu", weights_only=True))
    copied = copy.deepcopy(whole)
    for seed, optimizer in enumerate((whole, resumed, copied)):
        torch.manual_seed(seed)
        train(optimizer, range(4, 8))
        assert_same_bits(snapshot(optimizer), snapshot(whole))


@each_dtype("saved", [torch.float32, BF16, INT8])
@each_dtype("loaded", [torch.float32, BF16, INT8])
def test_a_checkpoint_loads_into_any_format(device, saved, loaded):
    source, target = (build("AdamW", random_params(device), state_dtype=d) for d in (saved, loaded))
    train(source, range(3))
    target.load_state_dict(source.state_dict())
    assert target.param_groups[0]["state_dtype"] == loaded
    assert next(iter(target.state.values()))["exp_avg"].dtype == loaded
    if loaded.itemsize >= saved.itemsize:
        assert_same_bits(moments(target), moments(source))
    else:
        assert_rounded(moments(target), moments(source), loaded)


def test_groups_of_each_format_step_as_they_would_alone(device):
    formats = [INT8, None, BF16, INT8]
    params = [random_params(device, [(2100,), (5,)]) for _ in formats]
    params[0].append(torch.randn(9, device=device, dtype=torch.float64))
    alone = [
        build("AdamW", copy.deepcopy(p), state_dtype=d)
        for p, d in zip(params, formats, strict=True)
    ]
    groups = [{"params": p, "state_dtype": d} for p, d in zip(params, formats, strict=True)]
    groups[0]["amsgrad"] = alone[0].param_groups[0]["amsgrad"] = True
    together = build("AdamW", groups)
    twins = [p for optimizer in alone for p in optimizer._params]
    for _ in range(3):
        for p, twin in zip(together._params, twins, strict=True):
            p.grad = twin.grad = torch.randn_like(p)
        for optimizer in (together, *alone):
            optimizer.step()
    assert_same_bits(list(together._params), twins)
    assert together.state[params[0][-1]]["exp_avg"].dtype == torch.float64


@each_format
@pytest.mark.parametrize("change", ["offset", "channels last", "format", "moment"])
def test_changes_between_steps(device, state_dtype, change):
    (p,), guarded = random_params(device, [(40, 16, 3, 3)]), Guarded()
    optimizer = build("Adam", [p], state_dtype=state_dtype)
    train(optimizer, range(2))
    twin = exact_twin("Adam", optimizer)
    if change == "offset":
        p.data = guarded(p, 3)
    elif change == "channels last":
        p.data = p.to(memory_format=torch.channels_last)
    elif change == "format":
        optimizer.param_groups[0]["state_dtype"] = None
    else:
        for o in (optimizer, twin):
            next(iter(o.state.values()))["exp_avg"] = torch.ones_like(p)
    for o in (optimizer, twin):
        train(o, [2])
    guarded.check()
    assert_close(p, next(twin._params))
    assert_rounded(moments(optimizer), moments(twin), state_dtype)


@each_format
def test_an_overflow_changes_nothing(device, state_dtype):
    optimizer = build("Adam", random_params(device), state_dtype=state_dtype)
    train(optimizer, range(2))
    before, scaler = snapshot(optimizer), FusedGradScaler(device)
    scaler.scale(torch.ones((), device=device))
    next(optimizer._params).grad[7] = math.inf
    scaler.step(optimizer)
    assert_same_bits(snapshot(optimizer), before)


@pytest.mark.parametrize(("state_dtype", "size"), [(BF16, 6), (INT8, 4.125)], ids=str)
def test_bytes_of_state_per_bf16_param(device, state_dtype, size):
    optimizer = build("Adam", random_params(device, [4096], BF16), state_dtype=state_dtype)
    train(optimizer, [0])
    (state,) = optimizer.state.values()
    assert sum(t.nbytes for key, t in state.items() if key != "step") == size * 4096


@pytest.mark.parametrize(
    ("kind", "state_dtype"),
    [("Adam", torch.float16), ("SGD", INT8), ("LAMB", INT8), ("Adagrad", BF16), ("NovoGrad", BF16)],
    ids=str,
)
def test_other_formats_are_refused(kind, state_dtype):
    with pytest.raises(ValueError, match="state_dtype must be"):
        build(kind, [{"params": random_params("cpu"), "state_dtype": state_dtype}])
    optimizer = build(kind, random_params("cpu"))
    optimizer.param_groups[0]["state_dtype"] = state_dtype
    with pytest.raises(ValueError, match="state_dtype must be"):
        train(optimizer, [0])


@needs_gpu
@each_format
def test_a_graph_draws_new_random_bits_in_each_replay(state_dtype):
    params = random_params("cuda", SHAPES, BF16)
    captured = build("Adam", params, state_dtype=state_dtype, capturable=True, max_grad_norm=1.0)
    train(captured, [0])
    eager, graph = copy.deepcopy(captured), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured.step()
    for _ in range(4):
        graph.replay()
        train(eager, [0])
    assert_same_bits(snapshot(captured), snapshot(eager))


@needs_gpu
@pytest.mark.huge
@each_format
def test_more_than_2_to_the_31_elements(state_dtype):
    p = torch.zeros(2**31 + 9, device="cuda", dtype=BF16)
    optimizer, p.grad = FusedAdam([p], lr=1.0, state_dtype=state_dtype), torch.ones_like(p)
    p.grad[-9:] = -1000
    for _ in range(2):
        optimizer.step()
    assert p[[0, 2**30, -1]].tolist() == pytest.approx([-2, -2, 2], abs=STEP[state_dtype] + 0.02)


@needs_gpu
@pytest.mark.huge
@pytest.mark.parametrize(("kind", "state_dtype"), USES[2:], ids=str)
def test_the_other_optimizers_past_2_to_the_31_elements(kind, state_dtype):
    weight, grad = torch.zeros(PERIOD), torch.linspace(1, 2, PERIOD).bfloat16()
    p = repeated(weight.bfloat16())
    p.grad = repeated(grad)
    options = dict(max_grad_norm=None, weight_decay=0)
    optimizer = build(kind, [p], state_dtype=state_dtype, **options)
    rig = Rig(kind, "cpu", [weight], **options)
    weight.grad = grad.float()
    for _ in range(2):  # the second step reads the moments back
        optimizer.step()
        rig.step_reference()
    # Nothing cancels, so the weights are as close as the rounded moments, and then bf16.
    assert_repeats(p, rig.twin(weight), roundings=1 + 2 * STEP[state_dtype] / 2**-8)
