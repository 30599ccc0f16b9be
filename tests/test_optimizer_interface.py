"""What trainers, schedulers, autograd and CUDA graphs expect of an optimizer."""

import copy
import inspect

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
    train,
)
from support import assert_close, assert_same_bits, needs_gpu, occupy_gpu

from apex import optimizers
from apex.contrib.clip_grad import clip_grad_norm_
from apex.multi_tensor_apply import multi_tensor_applier

SIGNATURES = {
    "FusedAdam": "lr=0.001 bias_correction=True betas=(0.9, 0.999) eps=1e-08 adam_w_mode=True "
    "weight_decay=0.0 amsgrad=False set_grad_none=True capturable=False master_weights=True",
    "FusedAdagrad": "lr=0.01 eps=1e-10 weight_decay=0.0 set_grad_none=True adagrad_w_mode=False",
    "FusedSGD": "lr=<required parameter> momentum=0 dampening=0 weight_decay=0 nesterov=False "
    "wd_after_momentum=False materialize_master_grads=True set_grad_none=False",
    "FusedLAMB": "lr=0.001 bias_correction=True betas=(0.9, 0.999) eps=1e-06 weight_decay=0.01 "
    "amsgrad=False adam_w_mode=True grad_averaging=True set_grad_none=True max_grad_norm=1.0 "
    "use_nvlamb=False",
    "FusedNovoGrad": "lr=0.001 bias_correction=True betas=(0.9, 0.999) eps=1e-08 weight_decay=0.0 "
    "amsgrad=False reg_inside_moment=False grad_averaging=True norm_type=2 init_zero=False "
    "set_grad_none=True",
    "FusedMixedPrecisionLamb": "lr=0.001 step=0 bias_correction=True betas=(0.9, 0.999) eps=1e-06 "
    "weight_decay=0.01 amsgrad=False adam_w_mode=True grad_averaging=True max_grad_norm=1.0 "
    "use_nvlamb=False reduced_precision_dtype=None",
}


def positional(cls):
    parameters = list(inspect.signature(cls).parameters.values())[1:]
    return " ".join(f"{p.name}={p.default}" for p in parameters if p.kind is not p.KEYWORD_ONLY)


@pytest.mark.parametrize("name", SIGNATURES)
def test_nvidias_signature(name):
    assert positional(getattr(optimizers, name)) == SIGNATURES[name]


def test_torchs_signature():
    assert positional(optimizers.FusedAdamW) == positional(torch.optim.AdamW)
    ours, theirs = (
        inspect.signature(c).parameters for c in (optimizers.FusedAdamW, torch.optim.AdamW)
    )
    assert all(ours[name].default == theirs[name].default for name in theirs)


@pytest.mark.parametrize(
    ("kind", "options", "error"),
    [
        ("Adam", dict(amsgrad=True), RuntimeError),
        ("Adam", dict(betas=(0.9, 1.0)), ValueError),
        ("AdamW", dict(differentiable=True), ValueError),
        ("Adagrad", dict(lr=-1), ValueError),
        ("LAMB", dict(max_grad_norm=-1), ValueError),
        ("SGD", dict(momentum=-1), ValueError),
        ("SGD", dict(nesterov=True), ValueError),
    ],
)
def test_bad_options_are_named(kind, options, error):
    with pytest.raises(error, match=next(iter(options))):
        build(kind, random_params("cpu"), **options)


@pytest.mark.parametrize(
    ("kind", "option"),
    [
        ("SGD", "maximize"),
        ("SGD", "decoupled_weight_decay"),
        ("Adam", "amsgrad"),
        ("Adagrad", "lr_decay"),
        ("AdamW", "differentiable"),
    ],
)
def test_a_group_cannot_ask_for_a_formula_that_the_class_lacks(kind, option):
    with pytest.raises(ValueError, match=f"a param group has {option}=True"):
        build(kind, [{"params": random_params("cpu"), "weight_decay": 0.1, option: True}])


def test_takes_the_groups_of_a_torch_optimizer_with_the_same_formula():
    groups = torch.optim.Adam(random_params("cpu"), lr=0.5, weight_decay=0.1).param_groups
    with pytest.raises(ValueError, match="has adam_w_mode=True"):
        optimizers.FusedAdam(groups)
    assert optimizers.FusedAdam(groups, adam_w_mode=False).param_groups[0]["lr"] == 0.5


def test_a_group_cannot_have_a_limit_of_its_own():
    with pytest.raises(ValueError, match="max_grad_norm spans all groups"):
        build("Adam", [{"params": random_params("cpu"), "max_grad_norm": 1.0}])


@each_kind
@pytest.mark.parametrize("fault", ["sparse", "ComplexFloat"])
def test_a_bad_tensor_is_named_before_anything_changes(device, kind, fault):
    good, bad = random_params(device, [10, 10])
    bad = bad if fault == "sparse" else bad.cfloat()
    optimizer = build(kind, [("good", good), ("bad", bad)])
    good.grad, bad.grad = good.clone(), bad.to_sparse() if fault == "sparse" else bad.clone()
    before = good.clone()
    with pytest.raises(RuntimeError, match=rf"gradient of .*\[1\] \(bad\) .*{fault}"):
        optimizer.step()
    assert_same_bits(good, before)
    assert optimizer.state[good]["step"] == optimizer.param_groups[0]["step"] == 0


@each_kind_and_muon
def test_groups_count_calls(device, kind):
    mixed = [*params_for(kind, device, [5]), *params_for(kind, device, [5], torch.bfloat16)]
    optimizer = build(kind, [{"params": []}, {"params": mixed, "extra": "kept"}])
    optimizer.step()
    train(optimizer, range(2))
    groups = optimizer.state_dict()["param_groups"]
    assert [int(group["step"]) for group in groups] == [3, 3]
    assert groups[1]["extra"] == "kept"


def test_capturable_groups_keep_their_scalars_with_the_params(device):
    first, second = params_for("Adam", device, [5, 5])
    optimizer = build("Adam", [{"params": []}, {"params": [first]}], capturable=True)
    optimizer.add_param_group({"params": [second]})
    scalars = [group[key] for group in optimizer.param_groups for key in ("lr", "step")]
    assert [scalar.device for scalar in scalars] == [first.device] * 6


@pytest.mark.parametrize("kind", ["Adam", "LAMB", "SGD"])
def test_state_filled_in_by_hand_takes_the_groups_count(device, kind):
    rig = Rig(kind, device)
    keys = ["momentum_buffer"] if kind == "SGD" else ["exp_avg", "exp_avg_sq"]
    for p in rig.params:
        rig.optimizer.state[p] = {key: torch.ones_like(p) for key in keys}
        rig.reference.state[rig.twin(p)] = {"step": 50, **dict.fromkeys(keys, 1)}
    rig.optimizer.param_groups[0]["step"] = 50
    rig.run(1).check()


@each_kind
def test_closure_hooks_and_zero_grad(device, kind):
    p = torch.ones(4, device=device, requires_grad=True)
    optimizer = build(kind, [p])
    calls = []
    optimizer.register_step_pre_hook(lambda *_: calls.append("pre"))
    optimizer.register_step_post_hook(lambda *_: calls.append("post"))

    def closure():
        calls.append("closure")
        p.sum().backward()
        return 4.0

    with torch.no_grad():
        assert optimizer.step(closure) == 4.0
    assert calls == ["pre", "closure", "post"]
    assert (p < 1).all()
    optimizer.zero_grad(set_to_none=False)
    assert (p.grad == 0).all()
    for options in ({}, dict(set_to_none=True)):
        p.grad = torch.ones_like(p)
        optimizer.zero_grad(**options)
        assert p.grad is None


@each_kind
@pytest.mark.parametrize("lr_on", [None, "cpu", "device"])
def test_follows_a_scheduler(device, kind, lr_on):
    rig = Rig(kind, device)
    if lr_on:
        rig.optimizer.param_groups[0]["lr"] = torch.tensor(
            0.05, device=device if lr_on == "device" else "cpu"
        )
    scheduler = torch.optim.lr_scheduler.OneCycleLR(
        rig.optimizer, 0.1, 8, cycle_momentum=kind != "Adagrad"
    )
    for _ in range(5):
        group = rig.optimizer.param_groups[0]
        cycled = {key: group[key] for key in ("betas", "momentum") if key in group}
        rig.reference.param_groups[0].update(cycled, lr=float(group["lr"]))
        rig.run(1)
        scheduler.step()
    rig.check()


@each_kind_and_muon
def test_autograd_sees_the_update_and_gradients_stay(device, kind):
    p = torch.randn(5, 20, device=device, requires_grad=True)
    loss = (p * p).sum()
    grad = p.grad = torch.randn_like(p)
    before = grad.clone()
    build(kind, [p], max_grad_norm=0.1).step()
    assert_same_bits(grad, before)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@each_kind
def test_inside_a_compiled_function(device, kind):
    rig = Rig(kind, device, [torch.nn.Parameter(p) for p in random_params(device)])

    @torch.compile(backend="aot_eager")
    def step(x):
        clip_grad_norm_(rig.params, 1e6)
        rig.optimizer.step()
        return x + 1

    for _ in range(3):
        rig.draw_grads()
        rig.step_reference()
        step(torch.ones(1))
    rig.check()


def test_a_subclass_can_run_the_kernel_itself(device):
    """As fairseq's does."""
    rig = Rig("Adam", device)
    optimizer, group = rig.optimizer, rig.optimizer.param_groups[0]
    rig.draw_grads()
    rig.step_reference()
    moments = [[torch.zeros_like(p) for p in rig.params] for _ in range(2)]
    lists = [[p.grad for p in rig.params], rig.params, *moments]
    options = (
        group["lr"],
        *group["betas"],
        group["eps"],
        1,
        optimizer.adam_w_mode,
        1,
        group["weight_decay"],
    )
    multi_tensor_applier(
        optimizer.multi_tensor_adam, optimizer._dummy_overflow_buf, lists, *options
    )
    for p in rig.params:
        assert_close(p, rig.twin(p))


@needs_gpu
@each_kind
def test_a_group_that_spans_the_cpu_and_the_gpu(kind):
    params = [*random_params("cuda"), *random_params("cpu"), *random_params("cuda")]
    Rig(kind, "cuda", params, max_grad_norm=3.0).run().check()


@needs_gpu
@each_kind
def test_runs_on_the_current_stream(kind):
    rig = Rig(kind, "cuda", max_grad_norm=3.0).run(1)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        occupy_gpu()
        rig.draw_grads()
        rig.optimizer.step()
        rig.step_reference()
        rig.check()


@needs_gpu
@each_kind
def test_allocates_nothing_that_grows_with_the_model(kind):
    optimizer = build(kind, random_params("cuda", [2**23], torch.bfloat16), max_grad_norm=1.0)
    train(optimizer, range(1))
    torch.cuda.reset_peak_memory_stats()
    optimizer.step()
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 2**23 / 32


def capture(optimizer):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        clip_grad_norm_(params_of(optimizer), 20.0)
        optimizer.step()
    return graph


@needs_gpu
@each_kind
def test_graph_replay_equals_eager(kind):
    graphed = build(
        kind, random_params("cuda", dtype=torch.bfloat16), capturable=True, max_grad_norm=9.0
    )
    train(graphed, range(1))
    eager = copy.deepcopy(graphed)
    static_grads = [p.grad for p in params_of(graphed)]
    graph = capture(graphed)
    saved = copy.deepcopy(graphed.state_dict())
    for step in range(10):
        for optimizer in (graphed, eager):
            if step == 4:  # an eager step in between, with other gradient tensors
                train(optimizer, [99])
            if step == 7:
                optimizer.load_state_dict(saved)
            optimizer.param_groups[0]["lr"].mul_(0.9)
        for static, p in zip(static_grads, params_of(eager), strict=True):
            p.grad = static.normal_().clone()
        graph.replay()
        clip_grad_norm_(params_of(eager), 20.0)
        eager.step()
    assert_same_bits(snapshot(graphed), snapshot(eager))
    assert_same_bits(graphed.param_groups[0]["step"], eager.param_groups[0]["step"])


@needs_gpu
@pytest.mark.parametrize(
    "problem", ["capturable=True", "must be a tensor", "step once before capture"]
)
def test_a_capture_that_would_replay_wrongly_is_refused(problem):
    optimizer = build("Adam", random_params("cuda"), capturable=problem != "capturable=True")
    train(optimizer, range(1))
    if problem == "must be a tensor":
        optimizer.param_groups[0]["lr"] = 0.1
    elif problem == "step once before capture":
        optimizer.state.clear()
    with pytest.raises(RuntimeError, match=problem):
        capture(optimizer)
