"""The norms under NVIDIA's names."""

import inspect

import fused_layer_norm_cuda as raw
import numpy as np
import pytest
import torch
from support import (
    assert_close,
    assert_same_bits,
    each_dtype,
)
from test_norms import each_norm, random, random_norm

from apex._autocast_utils import _cast_if_autocast_enabled
from apex.contrib.layer_norm import FastLayerNorm
from apex.contrib.layer_norm.layer_norm import FastLayerNormFN, _fast_layer_norm
from apex.normalization import FusedLayerNorm, FusedRMSNorm, MixedFusedLayerNorm, MixedFusedRMSNorm
from apex.normalization import fused_layer_norm as forms


def results(function, module, *inputs):
    """The outputs of `function`, and their gradients for the inputs and the module's params."""
    inputs = [t.detach().requires_grad_() for t in inputs]
    outputs = function(*inputs)
    outputs = [outputs] if torch.is_tensor(outputs) else list(outputs)
    upstream = [output.detach().cos() for output in outputs]
    return [*outputs, *torch.autograd.grad(outputs, [*inputs, *module.parameters()], upstream)]


@pytest.mark.parametrize(
    ("cls", "theirs"), [(FusedLayerNorm, torch.nn.LayerNorm), (FusedRMSNorm, torch.nn.RMSNorm)]
)
def test_modules_are_torchs(cls, theirs):
    module = cls((4, 6))
    assert isinstance(module, theirs)
    assert isinstance(module.normalized_shape, torch.Size)
    assert (module.eps, module.memory_efficient) == (1e-5, False)
    assert hasattr(module, "bias") == (cls is FusedLayerNorm)
    assert_same_bits(dict(module.state_dict()), dict(theirs((4, 6)).state_dict()))


@each_dtype()
def test_rms_norm_without_an_eps_equals_torch(device, dtype):
    x = random((4, 64), device, dtype) * 1e-3
    modules = (
        cls(64, eps=None, device=device, dtype=dtype) for cls in (FusedRMSNorm, torch.nn.RMSNorm)
    )
    assert_close(*(module(x) for module in modules), roundings=2)


@pytest.mark.parametrize("cls", [MixedFusedLayerNorm, MixedFusedRMSNorm])
def test_mixed_modules_are_always_affine(cls):
    assert cls(8, sequence_parallel_enabled=True).weight.shape == (8,)
    with pytest.warns(UserWarning, match="elementwise_affine"):
        cls(8, elementwise_affine=True)
    with pytest.raises(RuntimeError, match="elementwise_affine"):
        cls(8, elementwise_affine=False)


FORMS = [
    (FusedLayerNorm, False, forms.fused_layer_norm, forms.FusedLayerNormFunction),
    (FusedLayerNorm, True, forms.fused_layer_norm_affine, forms.FusedLayerNormAffineFunction),
    (
        MixedFusedLayerNorm,
        True,
        forms.mixed_dtype_fused_layer_norm_affine,
        forms.FusedLayerNormAffineMixedDtypesFunction,
    ),
    (FusedRMSNorm, False, forms.fused_rms_norm, forms.FusedRMSNormFunction),
    (FusedRMSNorm, True, forms.fused_rms_norm_affine, forms.FusedRMSNormAffineFunction),
    (
        MixedFusedRMSNorm,
        True,
        forms.mixed_dtype_fused_rms_norm_affine,
        forms.FusedRMSNormAffineMixedDtypesFunction,
    ),
]


@pytest.mark.parametrize(("cls", "affine", "function", "function_class"), FORMS)
def test_functions_equal_modules(device, cls, affine, function, function_class):
    module = random_norm(
        cls, 48, device, eps=1e-6, **({} if affine else dict(elementwise_affine=False))
    )
    x, params = random((5, 48), device, torch.bfloat16), list(module.parameters())
    expected = results(module, module, x)
    for call in (
        lambda x: function(x, *params, (48,)),
        lambda x: function_class.apply(x, *params, (48,), 1e-6),
        lambda x: function_class.apply(x, *params, (48,), 1e-6, False),
    ):
        assert_same_bits(results(call, module, x), expected)
    assert "memory_efficient" in inspect.getfullargspec(function_class.forward).args
    with torch.autocast(device, torch.float16):
        assert function(x, *params, (48,)).dtype == torch.float16
        y = function_class.apply(x, *params, (48,), 1e-6)
    assert y.dtype == expected[0].dtype
    assert y._base is None


def test_fast_layer_norm(device):
    module, x = FastLayerNorm(1001, 1e-3).to(device), random((5, 1001), device, torch.bfloat16)
    expected = MixedFusedLayerNorm(1001, 1e-3, device=device)(x)
    arguments = x, module.weight, module.bias, module.epsilon, False
    assert_same_bits(
        [module(x), FastLayerNormFN.apply(*arguments), _fast_layer_norm(*arguments)], [expected] * 3
    )


def test_manual_rms_norm(device):
    module, x = random_norm(FusedRMSNorm, 48, device, torch.float16), random((5, 48), device)
    assert_close(forms.manual_rms_norm(x, (48,), module.weight, 1e-5), module(x), roundings=3)


def test_cast_if_autocast_enabled(device):
    tensors = torch.ones(1, device=device), torch.ones(1, device=device).double(), 3
    with torch.autocast(device, torch.bfloat16):
        single, double, number = _cast_if_autocast_enabled(*tensors)
    assert single.dtype == (torch.bfloat16 if device == "cuda" else torch.float32)
    assert (double.dtype, number) == (torch.float64, 3)


@each_norm
@pytest.mark.parametrize("affine", [False, True])
@pytest.mark.parametrize("memory_efficient", [False, True])
def test_raw_entry_points(device, cls, affine, memory_efficient):
    module = random_norm(
        cls, (4, 6), device, elementwise_affine=affine, memory_efficient=memory_efficient
    )
    x, arguments = random((2, 5, 4, 6), device), [(4, 6), *module.parameters(), 1e-5]
    name = ("rms_{}" if cls is FusedRMSNorm else "{}") + ("_affine" if affine else "")
    y, *statistics = getattr(raw, name.format("forward"))(x, *arguments)
    assert_close(
        statistics[0],
        x.mean((2, 3)).flatten()
        if cls is FusedLayerNorm
        else (x.square().mean((2, 3)).flatten() + 1e-5).rsqrt(),
    )
    grads = getattr(raw, name.format("backward"))(
        y.cos(), *statistics, y if memory_efficient else x, *arguments, memory_efficient
    )
    assert_same_bits([y, *grads] if affine else [y, grads], results(module, module, x))


def test_raw_results_have_no_history(device):
    x = random((8, 5), device).requires_grad_().T
    weight = random(8, device).requires_grad_()
    y, mean, invvar = raw.forward_affine(x, (8,), weight, weight, 1e-5)
    grads = raw.backward_affine(x, mean, invvar, x, (8,), weight, weight, 1e-5, False)
    assert not any(result.requires_grad for result in (y, mean, invvar, *grads))


def test_raw_mixed_dtypes(device):
    x, weight = random((5, 8), device), random(8, device, torch.float16)
    assert raw.forward_affine_mixed_dtypes(x, (8,), weight, weight, 1e-5)[0].dtype == torch.float16
    assert raw.rms_forward_affine_mixed_dtypes(x, (8,), weight, 1e-5)[0].dtype == torch.float16


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, x: m(x[:, :7]), r"shape \[5, 7\] must end with normalized_shape \[8\]"),
        (lambda m, x: torch.vmap(FusedRMSNorm(8))(x[:, :1]), "must end with normalized_shape"),
        (lambda m, x: m(x.long()), "the input must be a dense float16"),
        (lambda m, x: m(x, x[:2]), "the residual must have shape"),
        (
            lambda m, x: forms.fused_rms_norm_affine(x, m.weight[:7], (8,)),
            "the weight must have shape",
        ),
        (lambda m, x: m.to("meta")(x), "the weight is on meta"),
    ],
)
def test_bad_input_is_named(device, call, message):
    with pytest.raises(RuntimeError, match=message):
        call(FusedLayerNorm(8, device=device), random((5, 8), device))


def test_memory_efficient_refuses_a_residual(device):
    x = random((5, 8), device)
    with pytest.raises(ValueError, match="memory_efficient"):
        FusedRMSNorm(8, memory_efficient=True, device=device)(x, residual=x)


@each_norm
def test_memory_efficient_does_not_keep_the_input(device, cls):
    x, kept = random((5, 8), device).requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.data_ptr()), lambda t: t):
        y = cls(8, memory_efficient=True, device=device)(x)
    assert y.data_ptr() in kept
    assert x.data_ptr() not in kept


@each_norm
def test_a_shared_upstream_gradient_stays_intact(device, cls):
    x, z, upstream = (random((5, 64), device).requires_grad_() for _ in range(3))
    before = upstream.detach().clone()
    (random_norm(cls, 64, device)(x) + z).backward(upstream.detach())
    assert_same_bits([z.grad, upstream], [before, before])


@each_norm
@pytest.mark.parametrize("width", [8, np.prod([2, 4]), [np.int32(8)], np.array([8])], ids=repr)
def test_any_kind_of_integer_is_a_width(cls, width):
    x = random((5, 8), "cpu")
    function = forms.fused_layer_norm if cls is FusedLayerNorm else forms.fused_rms_norm
    assert_same_bits([cls(width)(x), function(x, width, 1e-5)], [cls(8)(x)] * 2)
