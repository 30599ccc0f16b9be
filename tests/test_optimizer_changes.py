"""Trainers swap tensors, state and options between steps. Every change must be seen."""

import copy
import gc
import pickle
from collections import OrderedDict, defaultdict

import pytest
import torch
from rig import (
    KINDS_AND_MUON,
    Rig,
    build,
    each_kind,
    params_for,
    params_of,
    random_params,
    rig_for,
    snapshot,
    train,
)
from support import assert_same_bits, exact, needs_gpu, occupy_gpu


@pytest.fixture(params=KINDS_AND_MUON)
def kind(request):
    return request.param


@pytest.fixture
def rig(kind, device):
    return rig_for(kind, device).run()


def first_moment(state):
    return next(key for key, value in state.items() if value.dim() > 0)


def test_new_param_storage(rig):
    p = rig.params[1]
    old, before = p.data, p.clone()
    p.data = p.data.clone()
    rig.run(2).check()
    assert_same_bits(old, before)


def test_new_grad_storage(rig):
    for p in rig.params:
        p.grad = None
    sentinels = [torch.full_like(p, 7) for p in rig.params]
    rig.run(1)
    for p in rig.params:
        p.grad.data = torch.randn_like(p)
    rig.step().check()
    assert all((sentinel == 7).all() for sentinel in sentinels)


def test_gradients_come_and_go(rig):
    for present in ({0, 1}, {1, 2}, set(), None):
        rig.run(1, present).check()


@pytest.mark.parametrize("late", [0, 2])
def test_a_late_param_has_its_own_count(device, kind, late):
    rig_for(kind, device).run(10, {0, 1, 2} - {late}).run(2).check()


def test_same_address_with_another_size(rig):
    p = rig.params[2]
    p.data = p.data[:500]
    rig.draw_grads()
    before = snapshot(rig.optimizer)
    with pytest.raises(
        RuntimeError, match=r"state '\w+' of param_groups\[0\]\['params'\]\[2\] has shape \[1000\b"
    ):
        rig.optimizer.step()
    assert_same_bits(snapshot(rig.optimizer), before)

    rig.twin(p).data = rig.twin(p)[:500]
    del rig.optimizer.state[p], rig.reference.state[rig.twin(p)]
    rig.run(2).check()


def test_new_dtype(rig):
    for p in rig.params:
        p.data = p.data.bfloat16()
        rig.twin(p).copy_(exact(p))
    rig.run(2).check()


@each_kind
def test_new_memory_format(device, kind):
    rig = Rig(kind, device, random_params(device, [(8, 4, 3, 3)])).run()
    rig.params[0].data = rig.params[0].data.contiguous(memory_format=torch.channels_last)
    rig.run(2).check()


@pytest.mark.parametrize("how", ["tensor", "data", "entry", "mapping"])
def test_replaced_state(rig, how):
    p, optimizer = rig.params[1], rig.optimizer
    key = first_moment(optimizer.state[p])
    old = optimizer.state[p][key].data
    before, new = old.clone(), old * 2
    if how == "tensor":
        optimizer.state[p][key] = new
    elif how == "data":
        optimizer.state[p][key].data = new
    elif how == "entry":
        optimizer.state[p] = {**optimizer.state[p], key: new}
    else:
        entries = {q: dict(state) for q, state in reversed(optimizer.state.items())}
        optimizer.state = {**entries, p: {**entries[p], key: new}}
    rig.reference.state[rig.twin(p)][key] *= 2
    rig.run(2).check()
    assert_same_bits(old, before)


def test_entries_of_every_make_in_one_long_list(device, kind):
    rig = rig_for(kind, device, params_for(kind, device, [200] * 40)).run(1)
    state, params = rig.optimizer.state, rig.params
    for p in params[0::3]:
        state[p] = dict(reversed(state[p].items()))
    for p in params[1::4]:  # a trainer's own entries, with names of any type
        state[p] = {**dict.fromkeys(range(20)), "notes": torch.ones(3), **state[p]}
    for p in params[2::5]:  # names that are equal to ours, but other objects
        state[p] = OrderedDict((pickle.loads(pickle.dumps(k)), v) for k, v in state[p].items())
    for p in params[3::6]:  # these are converted in the middle of the walk
        state[p]["step"] = 1
    for p in params[4::7]:
        state[p] = state.pop(p)
    rig.run(1, present=set(range(40)) - {9, 10, 30}).run(2).check()


@pytest.mark.parametrize("how", ["del", "clear", "assign"])
def test_removed_state_restarts(rig, how):
    if how == "del":
        del rig.optimizer.state[rig.params[0]], rig.reference.state[rig.twin(rig.params[0])]
    else:
        rig.reference.state.clear()
        if how == "clear":
            rig.optimizer.state.clear()
        else:
            rig.optimizer.state = defaultdict(dict)
    rig.run(2).check()


def test_params_are_added_and_removed(rig, kind, device):
    added, appended = params_for(kind, device, [300, 200])
    rig.optimizer.add_param_group({"params": [added], "lr": 0.25})
    rig.mirror_group({"params": [added], "lr": 0.25})
    removed = rig.params[0]
    before = removed.clone()
    for optimizer, extra in ((rig.optimizer, appended), (rig.reference, rig.twin(appended))):
        optimizer.param_groups[0]["params"] = [*optimizer.param_groups[0]["params"][1:], extra]
    rig.run(2).check()
    assert_same_bits(removed, before)


def test_a_param_grows_and_takes_its_state_along(rig):
    def pad(value):
        return (
            torch.nn.functional.pad(value, (0, 24))
            if torch.is_tensor(value) and value.dim()
            else value
        )

    old = rig.params[1]
    new = pad(old)
    rig.twins[new] = pad(rig.twin(old))
    for optimizer, before, after in (
        (rig.optimizer, old, new),
        (rig.reference, rig.twin(old), rig.twin(new)),
    ):
        optimizer.param_groups[0]["params"][1] = after
        optimizer.state[after] = {k: pad(v) for k, v in optimizer.state.pop(before).items()}
    rig.run(2).check()


def test_edited_options(rig):
    for optimizer in (rig.optimizer, rig.reference):
        optimizer.param_groups[0].update(lr=0.2, weight_decay=0.3)
    rig.run(2).check()


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_copies_keep_their_options(device, kind, clone):
    model = torch.nn.Linear(20, 30, bias=kind != "Muon", device=device, dtype=torch.bfloat16)
    modes = {
        "Adam": dict(adam_w_mode=False, eps_inside_sqrt=True),
        "SGD": dict(wd_after_momentum=True),
    }
    original = build(
        kind, model.parameters(), max_grad_norm=0.5, master_weights=False, **modes.get(kind, {})
    )
    torch.optim.lr_scheduler.StepLR(original, 1)
    train(original, range(3))
    _, twin = clone((model, original))
    before = snapshot(original)
    train(twin, range(3, 5))
    assert_same_bits(snapshot(original), before)
    train(original, range(3, 5))
    assert_same_bits(snapshot(twin), snapshot(original))


def test_storage_is_freed_and_refilled(rig):
    p = rig.params[1]
    values, size = p.clone(), p.untyped_storage().size()
    p.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="resized to 0 bytes"):
        rig.optimizer.step()
    squatter = torch.full_like(values, 7)
    p.untyped_storage().resize_(size)
    p.copy_(values)
    rig.run(2).check()
    assert (squatter == 7).all()


def test_two_params_share_one_gradient(rig):
    rig.params[0].grad = rig.params[1].grad
    rig.step().check()


def test_tied_weights_get_one_update(device, kind):
    model = torch.nn.Sequential(torch.nn.Embedding(20, 10), torch.nn.Linear(10, 20, bias=False))
    model[1].weight = model[0].weight
    rig_for(kind, device, list(model.to(device).parameters())).run().check()


def test_a_param_listed_twice_is_refused(rig):
    before = snapshot(rig.optimizer)
    rig.optimizer.param_groups[0]["params"].append(rig.params[0])
    with pytest.raises(RuntimeError, match=r"\[3\] is listed twice"):
        rig.optimizer.step()
    rig.optimizer.param_groups[0]["params"].pop()
    assert_same_bits(snapshot(rig.optimizer), before)


@needs_gpu
def test_offloaded_state_frees_its_memory(kind):
    rig = rig_for(kind, "cuda", random_params("cuda", [(256, 1024)])).run()
    state = rig.optimizer.state[rig.params[0]]
    gc.collect()
    held = torch.cuda.memory_allocated()
    state.update({key: value.cpu() for key, value in state.items()})
    assert torch.cuda.memory_allocated() <= held - 2**20
    with pytest.raises(RuntimeError, match="is on cpu"):
        rig.optimizer.step()
    torch.cuda.empty_cache()
    state.update({key: value.cuda() for key, value in state.items()})
    rig.run(2).check()

    params = params_of(rig.optimizer)
    del state, rig.optimizer
    assert torch.cuda.memory_allocated() <= held - params[0].nbytes


@needs_gpu
@each_kind
def test_many_steps_queued_behind_a_long_kernel(kind):
    rig = Rig(kind, "cuda", lr=2**-8).run(1)
    grads = torch.randn(50, 3, 1000, device="cuda")
    occupy_gpu()
    for step in (rig.optimizer.step, rig.step_reference):
        for step_grads in grads:
            for p, grad in zip(rig.params, step_grads, strict=True):
                p.grad = grad
            step()
    rig.check()
