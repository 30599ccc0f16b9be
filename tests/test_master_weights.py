import pytest
import torch
from rig import (
    Rig,
    build,
    each_kind,
    each_kind_and_muon,
    full_weight,
    params_for,
    random_params,
    rig_for,
    train,
)
from support import HALVES, assert_close, assert_same_bits, each_dtype, exact

from apex.optimizers import FusedAdam, FusedSGD

each_half = each_dtype(dtypes=HALVES)


@each_half
def test_small_updates_add_up(device, dtype):
    first, later, wide = (
        torch.ones(9, device=device, dtype=d) for d in (dtype, dtype, torch.float32)
    )
    optimizer = FusedAdam([first, wide], lr=1e-4)
    optimizer.add_param_group({"params": [later]})
    for p in (first, later, wide):
        p.grad = torch.ones_like(p)
    for _ in range(1000):
        optimizer.step()
    assert wide[0].item() == pytest.approx(0.9, abs=1e-4)
    for p in (first, later):
        assert_same_bits(full_weight(optimizer, p), wide)
        assert_close(p, wide)


@each_kind
@each_half
def test_without_masters_each_step_rounds_to_nearest(device, kind, dtype):
    rig = Rig(kind, device, random_params(device, [3000], dtype), master_weights=False)
    (p,) = rig.params
    for _ in range(3):
        rig.run(1).check()
        rig.twin(p).copy_(exact(p))
    assert not {"remainder", "master_weight"} & rig.optimizer.state[p].keys()


@each_kind
@each_half
@pytest.mark.parametrize("warm_up", [0, 10])
def test_an_overwritten_weight_wins(device, kind, dtype, warm_up):
    rig = Rig(kind, device, random_params(device, [3000], dtype)).run(warm_up)
    (p,) = rig.params
    p.data.copy_(p.float() + 5)
    loaded = exact(p)
    rig.optimizer.param_groups[0]["lr"] = 0.0
    p.grad = torch.randn_like(p)
    rig.optimizer.step()
    half_ulp = torch.finfo(dtype).eps / 2 if dtype == torch.bfloat16 and warm_up else 0
    torch.testing.assert_close(exact(full_weight(rig.optimizer, p)), loaded, rtol=half_ulp, atol=0)


@each_kind_and_muon
@each_half
@pytest.mark.parametrize("warm_up", [0, 10])
def test_training_goes_on_from_a_loaded_model(device, kind, dtype, warm_up):
    model, loaded = (torch.nn.Linear(90, 30, False, device, dtype) for _ in range(2))
    rig, p = rig_for(kind, device, [model.weight]).run(warm_up), model.weight
    loaded.weight.data += 5  # so that no value equals the one that it replaces
    model.load_state_dict(loaded.state_dict())
    # A bf16 weight keeps its remainder, which is less than half an ulp of the loaded value.
    start = full_weight(rig.optimizer, p) if dtype == torch.bfloat16 else p
    assert_close(loaded.weight, start, operations=0, roundings=1.01)
    rig.twin(p).copy_(exact(start))
    rig.run(1).check()


@each_kind_and_muon
@each_half
def test_pruned_weights_stay_zero(device, kind, dtype):
    (p,) = params_for(kind, device, [3000], dtype)
    optimizer = build(kind, [p])
    train(optimizer, range(10))
    p.data[::2] = 0
    p.grad.zero_()
    for key, value in optimizer.state[p].items():
        if key not in ("step", "remainder", "master_weight"):
            value.zero_()
    optimizer.step()
    assert (p[::2].float().abs() < 1e-38).all()


def through_the_remainder(bits, device):
    """Makes each fp32 pattern a master (0 - 1 * -x is x), and then joins and splits it again."""
    values = torch.tensor(bits, dtype=torch.int64).to(torch.int32).view(torch.float32).to(device)
    p = torch.zeros_like(values, dtype=torch.bfloat16).copysign(values.bfloat16())
    p.grad_dtype = torch.float32
    p.grad = -values
    optimizer = FusedSGD([p], lr=1.0)
    optimizer.step()
    return values, p, optimizer


def test_the_remainder_is_lossless(device):
    ties = [0x3F808000, 0x3F818000]
    bits = [*ties, 0x3F7FFFFF, 0x3F807FFF, 0x00000001, 0x00008000, 0x007FFFFF, 0x7F7F7FFF]
    bits += torch.randint(1, 0x7F7F0000, (3000,)).tolist()
    values, p, optimizer = through_the_remainder([*bits, *(b | 2**31 for b in bits)], device)
    p.grad.zero_()
    for _ in range(2):
        assert_same_bits(full_weight(optimizer, p), values)
        assert (
            (exact(p) - exact(values)).abs() <= (exact(values.bfloat16()) - exact(values)).abs()
        ).all()
        assert p[:2].view(torch.int16).tolist() == [0x3F81, 0x3F82]  # ties go away from zero
        optimizer.step()


def test_zeros_and_non_finite_masters_show_in_the_weight(device):
    values, p, _ = through_the_remainder([0, 2**31, 0x7FFFFFFF, 0xFFFFFFFF], device)
    assert_close(p, values)


def test_both_zeros_and_both_infinities_keep_their_bits(device):
    values = torch.tensor([0.0, -0.0, torch.inf, -torch.inf], device=device)
    p = values.bfloat16()
    p.grad = torch.zeros_like(p)
    optimizer = FusedSGD([p], lr=1.0)
    for _ in range(2):
        optimizer.step()
        assert_same_bits([p.float(), full_weight(optimizer, p)], [values, values])


def test_infinite_masters_show_in_the_weight(device):
    p = torch.tensor([3e38, -3e38], dtype=torch.bfloat16, device=device)
    p.grad = -p
    optimizer = FusedSGD([p], lr=1.0)
    optimizer.step()
    assert p.tolist() == full_weight(optimizer, p).tolist() == [torch.inf, -torch.inf]
