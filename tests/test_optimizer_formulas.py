"""Each optimizer against its formula, in every dtype, layout and size."""

import pytest
import torch
from rig import KINDS, Rig, build, each_kind, full_weight, random_params, snapshot, train
from support import (
    DTYPES,
    HALVES,
    HUGE,
    PERIOD,
    Guarded,
    assert_agrees,
    assert_close,
    assert_repeats,
    assert_same_bits,
    copy_to,
    each_dtype,
    exact,
    needs_gpu,
    recordings,
    repeated,
)

from apex import optimizers

VARIANTS = [
    *((kind, {}) for kind in KINDS),
    *((kind, dict(max_grad_norm=limit)) for kind in KINDS for limit in (2.0, 1e4)),
    ("Adam", dict(adam_w_mode=False)),
    ("Adam", dict(bias_correction=False)),
    ("Adam", dict(eps_inside_sqrt=True)),
    ("AdamW", dict(amsgrad=False, maximize=True)),
    ("Adagrad", dict(adagrad_w_mode=True, eps=0.5)),
    ("SGD", dict(momentum=0)),
    ("SGD", dict(nesterov=True, dampening=0)),
    ("SGD", dict(wd_after_momentum=True)),
    ("LAMB", dict(adam_w_mode=False, grad_averaging=False, max_grad_norm=None)),
    ("LAMB", dict(weight_decay=0)),
    ("LAMB", dict(weight_decay=0, use_nvlamb=True)),
    ("NovoGrad", dict(reg_inside_moment=True, bias_correction=False)),
    ("NovoGrad", dict(norm_type=0, init_zero=True, grad_averaging=False, max_grad_norm=2.0)),
]


@each_dtype()
@pytest.mark.parametrize(("kind", "options"), VARIANTS, ids=str)
def test_follows_the_formula(device, dtype, kind, options):
    if kind == "Adagrad":
        # With L2 decay the gradient can cancel, and its rounding is then amplified by 1 / eps.
        options = dict(options, eps=0.5)
    rig = (
        Rig(kind, device, random_params(device, [5000, (33, 7), 130], dtype), **options)
        .run(5)
        .check()
    )
    if rig.optimizer.max_grad_norm is None:
        assert rig.optimizer.grad_norm is None
    else:
        assert_close(rig.optimizer.grad_norm, rig.reference.grad_norm)


@pytest.mark.parametrize("case", recordings("optimizers"), ids=lambda case: case["given"]["class"])
@pytest.mark.parametrize("start", [0, 3], ids=["fresh", "from_its_checkpoint"])
def test_agrees_with_nvidia(device, case, start):
    given, got = copy_to(case["given"], device), case["got"]
    params = copy_to(got[f"params_after_{start}"], device) if start else given["params"]
    groups = [{"params": params[:2]}, {"params": params[2:], "weight_decay": 0.0}]
    optimizer = getattr(optimizers, given["class"])(groups, **given["kwargs"])
    if start:
        optimizer.load_state_dict(got["state_dict_after_3"])
    for step in range(start, 6):
        for p, grad in zip(params, given["grads"][step], strict=True):
            p.grad = grad
        optimizer.step()
        for p, expected in zip(params, got[f"params_after_{step + 1}"], strict=True):
            assert_agrees(p, expected)


@pytest.mark.parametrize("options", [{}, dict(amsgrad=True), dict(maximize=True)], ids=str)
def test_adamw_equals_torch_with_its_defaults(device, options):
    ours = random_params(device, dtype=torch.float64)
    theirs = [p.clone() for p in ours]
    train(optimizers.FusedAdamW(ours, **options), range(5))
    train(torch.optim.AdamW(theirs, **options), range(5))
    assert_close(torch.stack(ours), torch.stack(theirs))


@each_kind
def test_one_group_of_every_dtype(device, kind):
    params = [p for dtype in DTYPES * 2 for p in random_params(device, [2500], dtype)]
    Rig(kind, device, params, max_grad_norm=None).run().check()


@each_kind
@each_dtype(dtypes=HALVES)
@each_dtype("grad_dtype", [torch.float32, torch.float64])
def test_wider_gradients(device, kind, dtype, grad_dtype):
    rig = Rig(kind, device, random_params(device, [3000, 5], dtype))
    for _ in range(3):
        for p in rig.params:
            p.grad_dtype = grad_dtype
            p.grad = torch.randn_like(p, dtype=grad_dtype)
        rig.step()
    rig.check()


@each_kind
@pytest.mark.parametrize(
    "shapes",
    [[7, 0], [0, 7], [0, 0], [1, 7, 65535, 65536, 65537, ()], [3] * 5000],
    ids=lambda shapes: f"{len(shapes)}x{shapes[0]}",
)
def test_sizes(device, kind, shapes):
    groups = [{"params": []}, {"params": random_params(device, shapes)}]
    Rig(kind, device, groups, max_grad_norm=3.0).run(2).check()


@each_kind
def test_an_empty_param_at_each_position(device, kind):
    empty, *params = random_params(device, [0, *[3] * 399])
    plain, holed = (build(kind, copy_to(params, device), max_grad_norm=None) for _ in range(2))
    for optimizer in (plain, holed):
        train(optimizer, [0])
    empty.grad, listed = empty.clone(), holed.param_groups[0]["params"]
    for position in range(400):
        listed.insert(position, empty)
        plain.step()
        holed.step()
        del listed[position]
    assert_same_bits(torch.cat(listed), torch.cat(plain.param_groups[0]["params"]))


@each_kind
def test_a_group_for_each_tensor(device, kind):
    params = random_params(device, [40] * 300)
    groups = [
        {"params": [p], "lr": i / 4096, "weight_decay": i % 3 / 10} for i, p in enumerate(params)
    ]
    Rig(kind, device, groups).run(2).check()


def channels_last(tensor):
    return tensor.contiguous(memory_format=torch.channels_last)


@each_kind
@pytest.mark.parametrize(
    "param_layout", [torch.clone, channels_last, lambda t: t.mT.contiguous().mT]
)
@pytest.mark.parametrize("grad_layout", [torch.clone, channels_last, lambda t: t[:1].expand_as(t)])
def test_elements_pair_by_index(device, kind, param_layout, grad_layout):
    p = param_layout(torch.randn(8, 4, 3, 3, device=device))
    rig = Rig(kind, device, [p], max_grad_norm=3.0)
    for _ in range(3):
        p.grad = grad_layout(torch.randn(p.shape, device=device))
        rig.step()
    rig.check()


@each_kind
@each_dtype(dtypes=[torch.float32, torch.bfloat16])
def test_strided_param_leaves_its_gaps(device, kind, dtype):
    base = torch.randn(30, 40, device=device).to(dtype)
    gaps = base[:, 1::2].clone()
    Rig(kind, device, [base[:, ::2]]).run().check()
    assert_same_bits(base[:, 1::2], gaps)


@each_kind
@each_dtype()
def test_views_of_flat_buffers(device, kind, dtype):
    guarded = Guarded()
    params = random_params(device, [4099, 9000], dtype)
    rig = Rig(kind, device, [guarded(params[0], 1), guarded(params[1], 0)]).run(1)
    state = rig.optimizer.state[rig.params[0]]
    state.update({key: guarded(value, 5) for key, value in state.items()})
    for offset in (0, 3):
        for p in rig.params:
            p.grad = guarded(torch.randn_like(p), offset)
        rig.step()
    rig.check()
    guarded.check()


@each_kind
def test_fp16_squares_do_not_underflow(device, kind):
    p = torch.randn(1000, device=device).half()
    rig = Rig(kind, device, [p], **({} if kind == "SGD" else dict(eps=1e-8)), weight_decay=0)
    for _ in range(3):
        p.grad = (torch.arange(1000, device=device) % 2 * 1e-4).half()
        rig.step()
    rig.check()


@pytest.mark.parametrize("kind", ["Adam", "AdamW", "Adagrad", "SGD", "NovoGrad"])
@each_dtype()
def test_a_masked_logit_stays_masked(device, kind, dtype):
    p = torch.tensor([-torch.inf, 1], device=device, dtype=dtype)
    train(build(kind, [p]), range(2))
    assert p[0] == -torch.inf


def test_an_fp64_gradient_in_another_layout(device):
    p = channels_last(torch.randn(8, 4, 3, 3, device=device))
    p.grad_dtype = torch.float64
    p.grad = torch.randn(p.shape, device=device, dtype=torch.float64)
    Rig("Adam", device, [p]).step().check()


def test_mixed_precision_lamb_starts_at_its_step(device):
    rig = Rig("MixedLamb", device, step=40)
    for p in rig.params:
        rig.reference.state[rig.twin(p)]["step"] = 40
    rig.run(2).check()


def test_one_minus_beta_is_formed_exactly(device):
    p = torch.zeros(5, device=device)
    p.grad = torch.ones_like(p)
    optimizer = optimizers.FusedAdam([p], betas=(0.9, 0.99999))
    optimizer.step()
    assert_close(
        optimizer.state[p]["exp_avg_sq"], torch.full((5,), 1e-5, dtype=float), operations=2
    )


@pytest.mark.parametrize("zero", ["param", "update"])
def test_lamb_trust_ratio_is_one_beside_a_zero_norm(device, zero):
    p = torch.full((100,), float(zero == "update"), device=device)
    p.grad = torch.full_like(p, float(zero == "param"))
    Rig("LAMB", device, [p], weight_decay=0, use_nvlamb=True).step().check()


def test_lamb_clips_over_all_groups_and_dtypes(device):
    groups = [{"params": random_params(device, [900], dtype)} for dtype in (torch.float32, *HALVES)]
    Rig("LAMB", device, groups, max_grad_norm=0.5).run().check()


@each_kind
def test_reruns_are_bitwise_equal(device, kind):
    start = random_params(device, [300_000, 17, 40_000])
    runs = [build(kind, [p.clone() for p in start], max_grad_norm=1.0) for _ in range(2)]
    for optimizer in runs:
        train(optimizer, range(2))
    assert_same_bits(*map(snapshot, runs))


@needs_gpu
@each_kind
@pytest.mark.huge
def test_more_than_two_to_the_31_elements(kind):
    pattern = torch.randn(2, PERIOD).bfloat16()
    p, grad = map(repeated, pattern)
    p.grad = grad
    optimizer = build(kind, [p], max_grad_norm=1e6)
    optimizer.step()

    # Every element stands for HUGE / PERIOD others, which scales every norm by the root of that.
    growth = (HUGE / PERIOD) ** 0.5
    rig = Rig(
        kind,
        "cpu",
        [exact(pattern[0])],
        max_grad_norm=1e6,
        **(dict(eps=1e-3 / growth) if kind == "NovoGrad" else {}),
    )
    if kind == "NovoGrad":
        rig.reference.options.update(lr=0.05 / growth, weight_decay=0.1 * growth)
    rig.params[0].grad = exact(pattern[1])
    rig.step_reference()
    assert_close(optimizer.grad_norm, rig.reference.grad_norm * growth, operations=32)
    assert_repeats(full_weight(optimizer, p), rig.twin(rig.params[0]), operations=32)
