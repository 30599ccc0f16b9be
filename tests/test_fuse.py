"""apex.fuse on torch's own modules. tests/clients has the models of transformers."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from support import (
    HALVES,
    assert_close,
    assert_same_bits,
    each_dtype,
    exact,
    needs_torchscript,
    output_of,
)
from torch import nn

import apex
from apex._fuse.loss import causal_lm_loss

NORMS = {
    "layer": lambda: nn.LayerNorm(24, eps=0.1),
    "layer-2d": lambda: nn.LayerNorm((5, 24)),
    "layer-no-bias": lambda: nn.LayerNorm(24, bias=False),
    "layer-plain": lambda: nn.LayerNorm(24, elementwise_affine=False),
    "rms": lambda: nn.RMSNorm(24, eps=0.1),
    "rms-default-eps": lambda: nn.RMSNorm(24),
    "rms-plain": lambda: nn.RMSNorm(24, elementwise_affine=False),
}
each_norm = pytest.mark.parametrize("kind", NORMS)


def randomized(module):
    for param in module.parameters():
        nn.init.normal_(param)
    return module


def small_model(device="cpu"):
    layers = nn.Linear(8, 8), nn.LayerNorm(8), nn.Sequential(nn.Linear(8, 8), nn.RMSNorm(8))
    return randomized(nn.Sequential(*layers)).to(device)


def fused(model):
    model = copy.deepcopy(model)
    apex.fuse(model)
    return model


def runs_our_kernel(output):
    return "apex" in output.grad_fn.name()


@each_norm
@each_dtype()
def test_values_and_gradients(device, kind, dtype):
    norm = randomized(NORMS[kind]()).to(device, dtype)
    reference = copy.deepcopy(norm).to("cpu", torch.float64)
    if reference.eps is None:
        reference.eps = torch.finfo(torch.promote_types(dtype, torch.float32)).eps
    apex.fuse(norm)
    x, dy = torch.randn(2, 3, 5, 24).to(device, dtype)
    exact_x = exact(x).requires_grad_()
    y, expected = norm(x.requires_grad_()), reference(exact_x)
    assert runs_our_kernel(y)
    assert y.dtype == dtype
    assert_close(y, expected)
    gradients = torch.autograd.grad(y, [x, *norm.parameters()], dy)
    wanted = torch.autograd.grad(expected, [exact_x, *reference.parameters()], exact(dy))
    for pair in zip(gradients, wanted, strict=True):
        assert_close(*pair, operations=16)


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
@each_norm
@each_dtype("half", HALVES)
def test_autocast_gives_the_dtype_that_torch_gives(device, kind, half):
    pairs = [(torch.float32,) * 2, (half, torch.float32), (half, half), (torch.float64,) * 2]
    if device == "cuda" or kind.startswith("rms"):
        pairs.append((torch.float32, half))
    for input_dtype, weight_dtype in pairs:
        stock = randomized(NORMS[kind]()).to(device, weight_dtype)
        x = torch.randn(5, 24).to(device, input_dtype)
        with torch.autocast(device, half):
            y = fused(stock)(x)
            assert y.dtype == stock(x).dtype, (input_dtype, weight_dtype)
        assert_close(y, fused(stock).double()(x.double()), operations=16)


def test_keeps_modules_parameters_keys_and_hooks(device):
    model = small_model(device)
    modules, params = list(model.modules()), list(model.parameters())
    state = copy.deepcopy(model.state_dict())
    calls = []
    model[1].register_forward_pre_hook(lambda *_: calls.append("before"))
    handle = model[1].register_forward_hook(lambda *_: calls.append("after"))
    model[1].register_full_backward_hook(lambda *_: calls.append("backward"))
    model[1].bias.requires_grad_(False)
    model[2].eval()

    apex.fuse(model)
    assert list(model.modules()) == modules
    assert all(a is b for a, b in zip(model.parameters(), params, strict=True))
    assert_same_bits(model.state_dict(), state)
    assert isinstance(model[1], nn.LayerNorm)
    assert isinstance(model[2][1], nn.RMSNorm)
    assert not model[2][1].training

    x = torch.randn(3, 8, device=device)
    model(x).sum().backward()
    assert model[1].bias.grad is None
    handle.remove()
    model(x)
    assert calls == ["before", "after", "backward", "before"]


def test_a_later_change_of_eps_counts():
    norm = fused(nn.RMSNorm(2))
    norm.eps = 3.0
    assert_close(norm(torch.ones(2)), torch.full((2,), 0.5))


def test_the_summary_and_a_second_call():
    model = small_model()
    summary = apex.fuse(model)
    assert summary.norms == {"1": "LayerNorm", "2.1": "RMSNorm"}
    assert (summary.narrowed, summary.losses, summary.skipped) == ([], [], {})
    assert str(summary) == "fused 1 LayerNorm, 1 RMSNorm"
    classes = [type(module) for module in model.modules()]
    assert str(apex.fuse(model)) == "fused nothing"
    assert [type(module) for module in model.modules()] == classes


def test_leaves_alone_what_it_does_not_know():
    class Derived(nn.LayerNorm):
        pass

    class LlamaRMSNorm(nn.Module):
        def forward(self, x):
            return -x

    patched = nn.LayerNorm(8)
    patched.forward = torch.neg
    ours = apex.normalization.FusedLayerNorm(8)
    model = nn.Sequential(Derived(8), LlamaRMSNorm(), patched, nn.GroupNorm(2, 8), ours)
    classes = [type(module) for module in model]
    summary = apex.fuse(model)
    assert [type(module) for module in model] == classes
    assert summary.skipped == {"0": "Derived", "1": "LlamaRMSNorm", "2": "LayerNorm"}
    assert str(summary) == "fused nothing; left alone 1 Derived, 1 LlamaRMSNorm, 1 LayerNorm"


def test_refuses_what_is_not_a_module():
    with pytest.raises(TypeError, match="not generator"):
        apex.fuse(small_model().parameters())


def test_a_model_on_the_meta_device_can_be_filled_later(device):
    stock = small_model(device)
    model = fused(small_model("meta")).to_empty(device=device)
    model.load_state_dict(stock.state_dict())
    x = torch.randn(3, 8, device=device)
    assert_same_bits(model(x), fused(stock)(x))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_fused_and_has_its_own_weights(clone):
    model, x = fused(small_model()), torch.randn(3, 8)
    twin, expected = clone(model), model(x)
    randomized(model)
    assert runs_our_kernel(twin(x))
    assert_same_bits(twin(x), expected)


def test_compiles_into_one_graph(device):
    model, x = fused(small_model(device)), torch.randn(3, 8, device=device)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    results = [f(x) for f in (compiled, model)]
    assert_same_bits(*results)
    assert_same_bits(*(torch.autograd.grad(y.sum(), model[1].weight) for y in results))


@needs_torchscript
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_gets_torchs_operators():
    stock, x = small_model(), torch.randn(3, 8)
    assert_same_bits(torch.jit.script(fused(stock))(x), stock(x))


def test_fx_gets_torchs_operators():
    stock, x = small_model(), torch.randn(3, 8)
    assert_same_bits(torch.fx.symbolic_trace(fused(stock))(x), stock(x))


def test_nested_tensors():
    stock = randomized(nn.LayerNorm(8))
    x = torch.nested.nested_tensor([torch.randn(2, 8), torch.randn(3, 8)], layout=torch.jagged)
    assert_close(fused(stock)(x).values(), stock(x).values(), operations=32)
    assert_same_bits(fused(stock)(x).values(), fused(stock)(x.values()))


def test_does_not_import_transformers(tmp_path):
    (tmp_path / "transformers.py").write_text("raise SystemExit('transformers was imported')")
    code = f"""
import sys
sys.path.insert(0, {str(tmp_path)!r})
import apex, torch
print(apex.fuse(torch.nn.TransformerEncoderLayer(8, 2)))
"""
    assert output_of("-c", code).strip() == "fused 2 LayerNorm"


@each_dtype(dtypes=[torch.float32, *HALVES])
@pytest.mark.parametrize("count", [None, 7, torch.tensor(7)], ids=["mean", "int", "tensor"])
@pytest.mark.parametrize("shifted", [False, True])
def test_the_causal_loss(device, dtype, count, shifted):
    logits = torch.randn(2, 6, 11).to(device, dtype).requires_grad_()
    labels = torch.randint(11, (2, 6))
    labels[0, 2] = 3
    given = dict(labels=None, shift_labels=labels) if shifted else dict(labels=labels)
    loss = causal_lm_loss(
        logits, vocab_size=11, num_items_in_batch=count, ignore_index=3, unrelated=1, **given
    )

    exact_logits = exact(logits).requires_grad_()
    scores, targets = (exact_logits, labels) if shifted else (exact_logits[:, :-1], labels[:, 1:])
    total = F.cross_entropy(scores.transpose(1, 2), targets, ignore_index=3, reduction="sum")
    expected = total / ((targets != 3).sum() if count is None else 7)
    assert loss.dtype == torch.float32
    assert_close(loss, expected)
    assert_close(*torch.autograd.grad(loss, logits), *torch.autograd.grad(expected, exact_logits))


def test_the_causal_loss_keeps_no_copy_of_the_logits(device):
    logits = torch.randn(2, 6, 99, device=device, dtype=torch.bfloat16, requires_grad=True)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        causal_lm_loss(logits, torch.randint(99, (2, 6)), 99)
    assert [t.data_ptr() for t in saved if t.numel() > 99] == [logits.data_ptr()]
