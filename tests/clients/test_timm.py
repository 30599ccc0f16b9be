"""timm's fused optimizers and its fast norm, on tiny models with random weights."""

import pytest
import reference
import torch
import torch.nn.functional as F
from comparison import assert_as_accurate, count_calls, flat
from support import distance, exact, needs_gpu
from timm.layers import LayerNorm, RmsNorm, fast_norm
from timm.models import ConvNeXt, VisionTransformer
from timm.optim import create_optimizer_v2

from apex import optimizers

VIT = dict(img_size=32, patch_size=8, embed_dim=32, depth=2, num_heads=4, qkv_bias=False)
CONVNEXT = dict(depths=(1, 1, 1, 1), dims=(8, 16, 24, 32), ls_init_value=1.0)
# A model, and the function of ours that its fast norm calls. ConvNeXt passes permuted inputs.
MODELS = {
    "vit": (VisionTransformer, dict(VIT, norm_layer=LayerNorm), "fused_layer_norm_affine"),
    "vit-rms": (VisionTransformer, dict(VIT, norm_layer=RmsNorm), "fused_rms_norm_affine"),
    "convnext": (ConvNeXt, CONVNEXT, "fused_layer_norm_affine"),
    "convnext-rms": (ConvNeXt, dict(CONVNEXT, norm_layer="rmsnorm2d"), "fused_rms_norm_affine"),
}
HYPERPARAMETERS = dict(lr=1e-2, weight_decay=0.05, eps=1e-6)
# timm's own NovoGrad is this variant of ours.
NOVOGRAD = dict(reg_inside_moment=True, bias_correction=False, grad_averaging=False)


@pytest.fixture(autouse=True)
def exact_convolutions(monkeypatch):
    """cuDNN rounds fp32 operands to ten bits."""
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)


def build(kind, device):
    torch.manual_seed(0)
    architecture, options, _ = MODELS[kind]
    model = architecture(num_classes=10, **options).to(device)
    return model, torch.randn(8, 3, 32, 32).to(device), torch.randint(10, (8,)).to(device)


def train(name, device, **options):
    model, images, labels = build("vit", device)
    start = flat(model.parameters())
    optimizer = create_optimizer_v2(model, name, **HYPERPARAMETERS, **options)
    for _ in range(5):
        optimizer.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()
    return optimizer, flat(model.parameters()) - start


@needs_gpu  # timm refuses these names without one
@pytest.mark.parametrize(
    ("name", "kind", "stock_name", "options"),
    [
        ("fusedadam", optimizers.FusedAdam, "adam", {}),
        ("fusedadamw", optimizers.FusedAdam, "adamw", {}),
        ("fusedlamb", optimizers.FusedLAMB, "lamb", {}),
        ("fusedsgd", optimizers.FusedSGD, "sgd", {}),
        ("fusednovograd", optimizers.FusedNovoGrad, "novograd", NOVOGRAD),
    ],
)
def test_optimizers_train_as_timms_own(name, kind, stock_name, options):
    optimizer, change = train(name, "cuda", **options)
    assert type(optimizer) is kind
    assert distance(change, train(stock_name, "cuda")[1]) < 1e-3


@needs_gpu
def test_fusednovograd_with_its_defaults():
    """Neither timm nor torch has this formula, so it is compared with the one written out."""
    model, images, labels = build("vit", "cuda")
    optimizer = create_optimizer_v2(model, "fusednovograd", **HYPERPARAMETERS)
    copies = {param: exact(param) for param in model.parameters()}
    expected = reference.Optimizer(reference.novograd_update, dict(betas=(0.95, 0.98), eps=1e-6))
    expected.param_groups = [
        dict(params=[copies[p] for p in g["params"]], lr=g["lr"], weight_decay=g["weight_decay"])
        for g in optimizer.param_groups
    ]
    start = flat(copies)
    for _ in range(5):
        optimizer.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        for param, twin in copies.items():
            twin.grad = exact(param.grad)
        optimizer.step()
        expected.step()
    assert distance(flat(copies) - start, flat(copies.values()) - start) < 1e-3


@pytest.mark.parametrize("kind", MODELS)
def test_fast_norm(device, kind, monkeypatch):
    def run(autocast):
        model, images, labels = build(kind, device)
        with torch.autocast(device, torch.bfloat16, autocast):
            logits = model(images)
        F.cross_entropy(logits, labels).backward()
        return logits, flat(param.grad for param in model.parameters())

    calls = count_calls(monkeypatch, fast_norm, MODELS[kind][2])
    monkeypatch.setattr(fast_norm, "_USE_FAST_NORM", True)
    ours, ours_16 = run(False), run(True)
    assert calls
    monkeypatch.setattr(fast_norm, "has_apex", False)
    monkeypatch.setattr(fast_norm, "has_apex_rmsnorm", False)
    stock, stock_16 = run(False), run(True)
    for index in range(2):
        assert distance(ours[index], stock[index]) < 1e-5
        assert_as_accurate(ours_16[index], stock_16[index], stock[index])
