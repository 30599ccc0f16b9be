import collections
import copy
import io

import pytest
import torch
from rig import (
    KINDS,
    Rig,
    build,
    each_kind,
    each_kind_and_muon,
    full_weight,
    params_for,
    params_of,
    random_params,
    rig_for,
    snapshot,
    train,
)
from support import DATA, assert_close, assert_same_bits, copy_to, each_dtype, exact

from apex import optimizers


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=True, map_location="cpu")


def load_weights(optimizer, weights):
    for p, weight in zip(params_of(optimizer), weights, strict=True):
        p.data.copy_(weight)


@each_kind_and_muon
@each_dtype()
@pytest.mark.parametrize("capturable", [False, True])
@pytest.mark.parametrize("model_first", [False, True])
def test_resumes_bit_for_bit(device, kind, dtype, capturable, model_first):
    original, resumed = (
        build(kind, random_params(device, [(30, 50), (3, 5)], dtype), capturable=capturable)
        for _ in range(2)
    )
    train(original, range(5))
    weights, saved = through_a_file((params_of(original), original.state_dict()))
    loads = [lambda: load_weights(resumed, weights), lambda: resumed.load_state_dict(saved)]
    for load in loads if model_first else reversed(loads):
        load()
    for optimizer in (original, resumed):
        train(optimizer, range(5, 10))
    assert_same_bits(params_of(resumed), params_of(original))
    assert_same_bits(resumed.state_dict(), original.state_dict())
    assert torch.is_tensor(resumed.param_groups[0]["lr"]) == capturable


@each_kind_and_muon
def test_rolls_back_in_place(device, kind):
    optimizer = build(kind, params_for(kind, device, dtype=torch.bfloat16))
    train(optimizer, range(3))
    weights, saved = copy.deepcopy((params_of(optimizer), optimizer.state_dict()))
    train(optimizer, range(3, 6))
    expected = snapshot(optimizer)
    load_weights(optimizer, weights)
    optimizer.load_state_dict(saved)
    train(optimizer, range(3, 6))
    assert_same_bits(snapshot(optimizer), expected)


@each_kind_and_muon
def test_loading_shares_nothing(device, kind):
    source, target = (build(kind, params_for(kind, device)) for _ in range(2))
    train(source, range(2))
    saved = source.state_dict()
    before = copy.deepcopy(saved)
    target.load_state_dict(saved)
    train(target, range(2))
    assert_same_bits(saved, before)
    assert_same_bits(source.state_dict(), before)


@each_kind
def test_state_saved_in_another_memory_format(device, kind):
    rig = Rig(kind, device, random_params(device, [(8, 4, 3, 3)])).run()
    saved = rig.optimizer.state_dict()
    saved["state"] = {
        0: {
            k: v.to(memory_format=torch.channels_last) if v.dim() else v
            for k, v in saved["state"][0].items()
        }
    }
    rig.optimizer.load_state_dict(saved)
    rig.run(2).check()


@each_kind_and_muon
def test_a_checkpoint_from_before_the_first_step(device, kind):
    rig = rig_for(kind, device)
    rig.optimizer.load_state_dict(build(kind, params_for(kind, device)).state_dict())
    rig.run().check()


@each_kind
def test_a_wrong_shape_is_refused(device, kind):
    small, large = (build(kind, random_params(device, [size])) for size in (10, 1000))
    for optimizer in (small, large):
        train(optimizer, range(1))
    before = snapshot(large)
    with pytest.raises(ValueError, match=r"shape \(10,\), but the param has \(1000,\)"):
        large.load_state_dict(small.state_dict())
    assert_same_bits(snapshot(large), before)


DECAY = dict(lr=0.05, weight_decay=0.1)


@pytest.mark.parametrize(
    ("theirs", "options", "ours", "mode"),
    [
        ("AdamW", DECAY, "FusedAdam", dict(bias_correction=False)),
        ("AdamW", dict(DECAY, amsgrad=True, maximize=True), "FusedAdamW", {}),
        ("AdamW", dict(DECAY, fused=True), "FusedAdamW", {}),
        ("Adam", DECAY, "FusedAdam", dict(adam_w_mode=False)),
        ("Adam", {}, "FusedAdamW", {}),
        ("Adagrad", dict(DECAY, initial_accumulator_value=0.3), "FusedAdagrad", {}),
        ("SGD", dict(DECAY, momentum=0.9, dampening=0.5), "FusedSGD", dict(lr=1.0)),
        ("SGD", DECAY, "FusedSGD", dict(lr=1.0)),
    ],
    ids=str,
)
def test_continues_a_torch_checkpoint(device, theirs, options, ours, mode):
    source = getattr(torch.optim, theirs)(random_params(device, dtype=torch.float64), **options)
    train(source, range(3))
    target = getattr(optimizers, ours)([p.clone() for p in params_of(source)], **mode)
    target.load_state_dict(through_a_file(source.state_dict()))
    for optimizer in (source, target):
        train(optimizer, range(3, 6))
    assert_close(torch.stack(params_of(target)), torch.stack(params_of(source)), operations=32)


@pytest.mark.parametrize(
    ("theirs", "options", "ours", "mode", "named"),
    [
        (
            torch.optim.Adam,
            DECAY,
            "FusedAdam",
            {},
            "decoupled_weight_decay=False.*adam_w_mode=True",
        ),
        (torch.optim.AdamW, DECAY, "FusedAdam", dict(adam_w_mode=False), "adam_w_mode=False"),
        (torch.optim.Adam, DECAY, "FusedAdamW", {}, "always has decoupled_weight_decay=True"),
        (torch.optim.AdamW, dict(amsgrad=True), "FusedAdam", {}, "amsgrad"),
        (torch.optim.SGD, dict(maximize=True), "FusedSGD", dict(lr=1), "maximize"),
        (
            torch.optim.SGD,
            DECAY,
            "FusedSGD",
            dict(lr=1, wd_after_momentum=True),
            "wd_after_momentum",
        ),
        (torch.optim.Adagrad, dict(lr_decay=0.1), "FusedAdagrad", {}, "lr_decay"),
        (torch.optim.Adagrad, DECAY, "FusedAdagrad", dict(adagrad_w_mode=True), "adagrad_w_mode"),
        (torch.optim.Adamax, {}, "FusedAdam", {}, "only Adam's"),
        (torch.optim.SGD, dict(momentum=0.9), "FusedAdam", {}, "momentum_buffer.*another kind"),
        (optimizers.FusedAdam, dict(eps_inside_sqrt=True), "FusedAdam", {}, "eps_inside_sqrt"),
    ],
)
def test_refuses_to_change_the_maths(theirs, options, ours, mode, named):
    source = theirs(random_params("cpu"), **options)
    train(source, range(1))
    with pytest.raises(ValueError, match=named):
        getattr(optimizers, ours)(random_params("cpu"), **mode).load_state_dict(source.state_dict())


@pytest.mark.parametrize("model_first", [False, True])
def test_an_fp32_master_becomes_a_remainder(device, model_first):
    source = build("Adam", random_params(device, [5000], torch.float16))
    train(source, range(3))
    master = full_weight(source, params_of(source)[0])
    weight = params_of(source)[0] if model_first else master
    p = weight.bfloat16() if model_first else torch.zeros_like(master, dtype=torch.bfloat16)
    target = build("Adam", [p])
    target.load_state_dict(source.state_dict())
    p.copy_(weight)
    assert "master_weight" not in target.state[p]
    # By way of fp16 the weight may be half an fp16 ulp further off than a remainder can span.
    torch.testing.assert_close(
        full_weight(target, p), master, rtol=2**-11 if model_first else 0, atol=2**-25
    )


@pytest.mark.parametrize(
    ("saved", "loading", "masters", "keys"),
    [
        (torch.bfloat16, torch.float16, True, {"master_weight"}),
        (torch.float32, torch.bfloat16, True, {"remainder"}),
        (torch.bfloat16, torch.float32, True, set()),
        (torch.bfloat16, torch.bfloat16, False, set()),
    ],
)
def test_the_loader_decides_the_master_format(device, saved, loading, masters, keys):
    source = build("Adam", random_params(device, [500], saved))
    train(source, range(3))
    p = params_of(source)[0].to(loading, copy=True)
    target = build("Adam", [p], master_weights=masters)
    target.load_state_dict(source.state_dict())
    assert target.state[p].keys() == {"step", "exp_avg", "exp_avg_sq"} | keys
    assert torch.equal(exact(full_weight(target, p)), exact(p))
    assert_same_bits(target.state[p]["exp_avg"], source.state[params_of(source)[0]]["exp_avg"])


def test_a_remainder_that_was_widened_for_saving(device):
    optimizer = build("Adam", random_params(device, [20000], torch.bfloat16))
    train(optimizer, range(2))
    before, saved = snapshot(optimizer), optimizer.state_dict()
    saved["state"] = {0: {key: value.cpu().float() for key, value in saved["state"][0].items()}}
    optimizer.load_state_dict(saved)
    assert_same_bits(snapshot(optimizer), before)


def test_placeholder_state_takes_the_count_that_comes_later(device):
    """Megatron's order of loading."""
    (p,) = random_params(device, [10])
    optimizer = build("Adam", [p])
    placeholders = {0: {key: torch.zeros_like(p) for key in ("exp_avg", "exp_avg_sq")}}
    optimizer.load_state_dict({**optimizer.state_dict(), "state": placeholders})
    saved = optimizer.state_dict()
    saved["param_groups"][0]["step"] = 1000
    optimizer.load_state_dict(saved)
    train(optimizer, range(1))
    assert optimizer.state[p]["step"] == 1001


@pytest.mark.parametrize(("kind", "key"), [("AdamW", "betas"), ("Muon", "ns_coefficients")])
def test_a_configurations_own_kind_of_list_is_saved_as_a_tuple(kind, key):
    values = build(kind, params_for(kind, "cpu")).defaults[key]
    optimizer = build(kind, params_for(kind, "cpu"), **{key: collections.UserList(values)})
    file = io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    file.seek(0)
    assert torch.load(file, weights_only=True)["param_groups"][0][key] == values


def test_hooks_see_the_saved_and_the_loaded_form():
    optimizer = build("Adam", random_params("cpu"))
    train(optimizer, range(1))
    seen = []
    optimizer.register_load_state_dict_pre_hook(lambda _, saved: seen.append(list(saved["state"])))
    optimizer.register_load_state_dict_post_hook(lambda loaded: seen.append(len(loaded.state)))
    optimizer.load_state_dict(optimizer.state_dict())
    assert seen == [[0, 1, 2], 3]


@pytest.mark.parametrize("kind", KINDS)
def test_a_rollback_of_the_groups_count_reaches_only_the_params_of_adam(device, kind):
    optimizer = build(kind, random_params(device))
    train(optimizer, range(4))
    saved = optimizer.state_dict()
    saved["param_groups"][0]["step"] = 2
    optimizer.load_state_dict(saved)
    expected = 2 if isinstance(optimizer, optimizers.FusedAdam) else 4
    assert [state["step"].item() for state in optimizer.state.values()] == [expected] * 3


@pytest.mark.parametrize("kind", KINDS)
def test_opens_the_checkpoint_of_version_0_1(device, kind):
    record = torch.load(DATA / "checkpoint-0.1.pt", weights_only=True)[kind]
    optimizer = build(kind, copy_to(record["params"], device))
    optimizer.load_state_dict(record["state_dict"])
    assert_same_bits(optimizer.state_dict(), record["state_dict"])
    for p, grad in zip(params_of(optimizer), record["grads"], strict=True):
        p.grad = grad.to(device)
    optimizer.step()
    for p, expected in zip(params_of(optimizer), record["next_weights"], strict=True):
        assert_close(full_weight(optimizer, p).float(), expected)
