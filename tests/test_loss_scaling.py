import copy

import pytest
import torch
from rig import (
    Rig,
    build,
    each_kind,
    each_kind_and_muon,
    params_for,
    params_of,
    random_params,
    snapshot,
)
from support import assert_close, assert_same_bits, each_dtype, forbid_sync, needs_gpu

from apex.contrib.clip_grad import clip_grad_norm_
from apex.optimizers import FusedAdam, FusedGradScaler

SCALE = 256.0
each_scaler = pytest.mark.parametrize("scaler_class", [torch.amp.GradScaler, FusedGradScaler])


def new_scaler(scaler_class, device):
    scaler = scaler_class(device, init_scale=SCALE)
    scaler.scale(torch.ones((), device=device))
    return scaler


def scale_grads(rig, scaler):
    for p in rig.params:
        p.grad *= scaler.get_scale()


@each_kind
@each_scaler
@pytest.mark.parametrize("capturable", [False, True])
@pytest.mark.parametrize("unscale_first", [False, True])
def test_gradients_are_unscaled_exactly_once(device, kind, scaler_class, capturable, unscale_first):
    rig = Rig(kind, device, capturable=capturable, max_grad_norm=10.0, lr=2**-4)
    scaler = new_scaler(scaler_class, device)
    stay_scaled = scaler_class is FusedGradScaler and not unscale_first
    for _ in range(3):
        rig.draw_grads()
        expected = [p.grad * (SCALE if stay_scaled else 1) for p in rig.params]
        rig.step_reference()
        scale_grads(rig, scaler)
        if unscale_first:
            scaler.unscale_(rig.optimizer)
            clip_grad_norm_(rig.params, 1e6)
        scaler.step(rig.optimizer)
        scaler.update()
        assert_same_bits([p.grad for p in rig.params], expected)
        assert_close(rig.optimizer.grad_norm, rig.reference.grad_norm)
    rig.check()


@each_kind_and_muon
@each_scaler
@pytest.mark.parametrize("capturable", [False, True])
def test_clipping_between_unscaling_and_the_step(device, kind, scaler_class, capturable):
    scaled = build(kind, params_for(kind, device), capturable=capturable)
    plain, scaler = copy.deepcopy(scaled), new_scaler(scaler_class, device)
    for _ in range(3):
        for p, twin in zip(params_of(scaled), params_of(plain), strict=True):
            twin.grad = torch.randn_like(p)
            p.grad = twin.grad * SCALE
        scaler.unscale_(scaled)
        for optimizer in (scaled, plain):
            assert clip_grad_norm_(params_of(optimizer), 2.0) > 2
        scaler.step(scaled)
        scaler.update()
        plain.step()
    assert_same_bits(snapshot(scaled), snapshot(plain))


@each_kind
@each_scaler
@pytest.mark.parametrize("capturable", [False, True])
def test_an_overflow_changes_nothing_in_any_group(device, kind, scaler_class, capturable):
    dtypes = (
        [torch.float32] if scaler_class is torch.amp.GradScaler else [torch.float16, torch.bfloat16]
    )
    groups = [{"params": random_params(device, [1000, 77], d)} for d in (*dtypes, torch.float32)]
    rig = Rig(kind, device, groups, capturable=capturable, lr=2**-4)
    scaler = new_scaler(scaler_class, device)
    for step in range(4):
        rig.draw_grads()
        if step == 2:
            rig.params[-1].grad[-1] = torch.inf
            before = snapshot(rig.optimizer)
        else:
            rig.step_reference()
        scale_grads(rig, scaler)
        scaler.step(rig.optimizer)
        scaler.update()
        if step == 2:
            assert_same_bits(snapshot(rig.optimizer), before)
    assert scaler.get_scale() == SCALE / 2
    rig.check()


@each_kind
@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
def test_clipping_skips_a_step_with_a_non_finite_norm(device, kind, bad):
    rig = Rig(kind, device, max_grad_norm=1.0).run(2)
    before = snapshot(rig.optimizer)
    rig.params[1].grad[500] = bad
    rig.step()
    assert not rig.optimizer.grad_norm.isfinite()
    assert_same_bits(snapshot(rig.optimizer), before)
    rig.run(1).check()


def test_a_shared_gradient_is_unscaled_once(device):
    params = random_params(device)
    grad = torch.full_like(params[0], SCALE)
    for p in params:
        p.grad = grad
    new_scaler(torch.amp.GradScaler, device).step(FusedAdam(params, capturable=True))
    assert (grad == 1).all()


def test_a_subclass_with_its_own_step_gets_unscaled_gradients(device):
    class Custom(FusedAdam):
        def step(self):
            return self.param_groups[0]["params"][0].grad.max().item()

    p = torch.zeros(3, device=device, dtype=torch.float16)
    p.grad = torch.full_like(p, SCALE)
    assert new_scaler(FusedGradScaler, device).step(Custom([p])) == 1


def test_the_fused_scaler_without_any_gradient(device):
    scaler = new_scaler(FusedGradScaler, device)
    scaler.step(FusedAdam(random_params(device)))
    scaler.update()
    assert scaler.get_scale() == SCALE


def test_sgd_divides_by_most_recent_scale(device):
    rig = Rig("SGD", device)
    rig.draw_grads()
    rig.step_reference()
    for p in rig.params:
        p.grad *= 8
    rig.optimizer.most_recent_scale = 8.0
    rig.optimizer.step()
    rig.run(1).check()


@each_kind
def test_only_capturable_optimizers_claim_amp_support(kind):
    assert build(kind, random_params("cpu"))._step_supports_amp_scaling == (kind == "MixedLamb")


@needs_gpu
@each_kind
@each_dtype(dtypes=[torch.float32, torch.float16])
def test_never_waits_for_the_gpu(kind, dtype):
    rig = Rig(kind, "cuda", random_params("cuda", dtype=dtype), max_grad_norm=1.0).run(1)
    scaler = new_scaler(FusedGradScaler, "cuda")
    with forbid_sync():
        clip_grad_norm_(rig.params, 1.0)
        rig.optimizer.step()
        scaler.step(rig.optimizer)
        scaler.update()
    assert rig.optimizer.state[rig.params[0]]["step"] == 3
