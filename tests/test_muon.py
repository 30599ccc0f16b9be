import copy
import math

import pytest
import reference
import torch
from rig import MuonRig, random_params, snapshot, train
from support import (
    assert_close,
    assert_same_bits,
    distance,
    each_dtype,
    exact,
    forbid_sync,
    needs_gpu,
    occupy_gpu,
)

from apex.optimizers import FusedAdamW, FusedGradScaler, FusedMuon

OPTIONS = dict(lr=0.5, weight_decay=0.1)
MATRICES = [(64, 64), (48, 200), (200, 48), (64, 64), (33, 41), (1, 9), (200, 48), (130, 7)]
TOLERANCE = MuonRig.TOLERANCE


def check_against_reference(device, groups, **options):
    MuonRig(device, groups, **{**OPTIONS, "ns_steps": 5, **options}).run().check()


@each_dtype()
def test_every_dtype(device, dtype):
    check_against_reference(device, random_params(device, MATRICES, dtype))


@pytest.mark.parametrize(
    "options",
    [
        dict(nesterov=False, momentum=0.5),
        dict(adjust_lr_fn="match_rms_adamw"),
        dict(max_grad_norm=1.0),
        dict(ns_steps=0),
        dict(ns_steps=1),
        dict(ns_steps=9, ns_coefficients=(1.5, -0.5, 0)),
    ],
    ids=str,
)
def test_every_option(device, options):
    check_against_reference(device, random_params(device, MATRICES), **options)


def test_groups_layouts_and_adamw_beside(device):
    a, b, c, d = random_params(device, [(48, 200)] * 4)
    groups = [
        {"params": [a, b.T]},
        {"params": random_params(device, [(9,), (30, 4), (2, 3, 4)]), "use_muon": False},
        {"params": [c[:, ::2], d], "lr": 0.1, "weight_decay": 0},
        {"params": random_params(device, [(5,)]), "use_muon": False, "betas": (0.5, 0.6)},
    ]
    check_against_reference(device, groups, max_grad_norm=20.0)


def test_a_group_without_muon_is_adamw(device):
    params = random_params(device, dtype=torch.bfloat16)
    adamw = FusedAdamW(copy.deepcopy(params), **OPTIONS)
    muon = FusedMuon([{"params": params, "use_muon": False}], **OPTIONS)
    for optimizer in (adamw, muon):
        train(optimizer, range(3))
    assert_same_bits(snapshot(muon), snapshot(adamw))


def with_spectrum(shape, decay):
    left, right = (torch.linalg.qr(torch.randn(side, min(shape)).double()).Q for side in shape)
    return (left * torch.arange(1.0, min(shape) + 1) ** -decay @ right.T).float()


@pytest.mark.parametrize("shape", [(256, 256), (128, 512), (768, 96), (1100, 2200)], ids=str)
@pytest.mark.parametrize("decay", [0, 0.5, 1, 2, 9])
def test_is_as_close_to_fp64_as_torch_is(device, shape, decay):
    if device == "cpu" and shape[0] > 1000:
        pytest.skip("torch's bf16 products are slow on a CPU")
    grad = with_spectrum(shape, decay)
    expected = -reference.orthogonalize(exact(grad)) * max(1, shape[0] / shape[1]) ** 0.5
    errors = []
    for cls in (FusedMuon, torch.optim.Muon):
        p = torch.zeros(shape, device=device)
        p.grad = grad.to(device, copy=True)
        cls([p], lr=1.0).step()
        errors.append(distance(p, expected))
    assert errors[0] < 1.25 * errors[1]


def test_products_in_strips(device):
    grads = [torch.randn(1090, 1700, device=device) for _ in range(8)]
    params = [torch.zeros_like(grad) for grad in grads]
    for p, grad in zip(params, grads, strict=True):
        p.grad = grad
    FusedMuon(params, lr=1.0).step()
    expected = -reference.orthogonalize(grads[-1].double()).cpu()
    assert distance(params[-1], expected) < TOLERANCE[device]


@pytest.mark.parametrize("size", [0, 1e-5, 1e12])
def test_gradients_of_any_size(device, size):
    p, empty = torch.zeros(40, 100, device=device), torch.zeros(0, 3, device=device)
    p.grad, empty.grad = size * torch.randn_like(p), torch.zeros_like(empty)
    FusedMuon([p, empty], lr=1.0).step()
    if size:
        assert distance(p, -reference.orthogonalize(exact(p.grad))) < TOLERANCE[device]
    else:
        assert not p.any()


def model_like(device, **options):
    matrices, others = (random_params(device, s, torch.bfloat16) for s in (MATRICES, [7, 2048]))
    return FusedMuon([{"params": matrices}, {"params": others, "use_muon": False}], **options)


def test_an_overflow_changes_nothing(device):
    optimizer, scaler = model_like(device), FusedGradScaler(device, init_scale=8)
    train(optimizer, [0])
    before = snapshot(optimizer)
    scaler.scale(torch.ones((), device=device))
    optimizer.param_groups[1]["params"][0].grad[0] = math.nan
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 4
    assert_same_bits(snapshot(optimizer), before)


def test_resumes_bit_for_bit(device):
    whole, resumed = model_like(device), model_like(device)
    train(whole, range(2))
    torch._foreach_copy_(list(resumed._params), list(whole._params))
    resumed.load_state_dict(whole.state_dict())
    for optimizer in (whole, resumed):
        train(optimizer, range(2, 4))
    assert_same_bits(snapshot(resumed), snapshot(whole))


def test_checkpoints_of_torch(device):
    params = random_params(device, MATRICES[:2])
    theirs, ours = torch.optim.Muon(params, momentum=0.5), FusedMuon(copy.deepcopy(params))
    train(theirs, range(2))
    ours.load_state_dict(theirs.state_dict())
    for optimizer in (theirs, ours):
        train(optimizer, [2])
    for pair in zip(ours.state.values(), theirs.state.values(), strict=True):
        assert_close(*(state["momentum_buffer"] for state in pair))
    with pytest.raises(ValueError, match="which groups use Muon"):
        ours.load_state_dict(torch.optim.AdamW(params).state_dict())


def test_bad_arguments():
    matrix = torch.zeros(2, 2)
    for params, options, message in [
        ([torch.zeros(3)], {}, "use_muon=False"),
        ([matrix], dict(adjust_lr_fn="other"), "adjust_lr_fn"),
        ([matrix], dict(ns_coefficients=(1, 2)), "three numbers"),
        ([{"params": [matrix], "state_dtype": torch.int8}], {}, "state_dtype"),
    ]:
        with pytest.raises(ValueError, match=message):
            FusedMuon(params, **options)
    optimizer = FusedMuon([matrix])
    matrix.data = torch.zeros(4)
    with pytest.raises(RuntimeError, match="is not a matrix"):
        train(optimizer, [0])


@needs_gpu
def test_a_graph_follows_the_learning_rate():
    captured = model_like("cuda", capturable=True, max_grad_norm=1.0)
    train(captured, [0])
    eager, graph = copy.deepcopy(captured), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured.step()
    for lr in (0.1, 0.02):
        for group in (*captured.param_groups, *eager.param_groups):
            group["lr"].fill_(lr)
        graph.replay()
        with forbid_sync():
            eager.step()
    assert_same_bits(snapshot(captured), snapshot(eager))


@needs_gpu
def test_runs_on_the_current_stream():
    late = model_like("cuda", max_grad_norm=1.0)
    train(late, [0])
    expected = copy.deepcopy(late)
    train(expected, [1])
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        occupy_gpu()
        for p, twin in zip(late._params, expected._params, strict=True):
            p.grad.copy_(twin.grad)
        late.step()
        assert_same_bits(snapshot(late), snapshot(expected))


@needs_gpu
def test_scratch_is_bounded():
    params = [torch.zeros(1024, 4096, device="cuda") for _ in range(120)]
    grad, optimizer = torch.randn(1024, 4096, device="cuda"), FusedMuon(params, lr=1.0)
    for p in params:
        p.grad = grad
    optimizer.step()
    torch.cuda.reset_peak_memory_stats()
    optimizer.step()
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 1.01 * 2**30
    expected = -1.9 * reference.orthogonalize(grad.double()).cpu()
    assert max(distance(p, expected) for p in params[::17]) < TOLERANCE["cuda"]


@needs_gpu
@pytest.mark.huge
def test_more_than_2_to_the_31_elements():
    """A matrix with one block all along its diagonal is orthogonalised block by block."""
    count, block = 64, torch.randn(64, 8200)
    p = torch.zeros(count * 64, count * 8200, device="cuda")
    p.grad = torch.zeros_like(p)
    moved, grads = (
        t.view(count, 64, count, 8200).diagonal(0, 0, 2).permute(2, 0, 1) for t in (p, p.grad)
    )
    grads.copy_(block.cuda())
    FusedMuon([p], lr=1.0).step()
    whole_norm = exact(block).norm().item() * count**0.5
    expected = -reference.orthogonalize(exact(block), eps=whole_norm)
    assert max(distance(moved[i], expected) for i in (0, count // 2, -1)) < TOLERANCE["cuda"]
    moved.zero_()
    assert not p.any()
