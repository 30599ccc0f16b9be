"""LayerNorm and RMSNorm against the formula, forward and backward."""

import pytest
import reference
import torch
from support import (
    DTYPES,
    HALVES,
    Guarded,
    assert_agrees,
    assert_close,
    assert_same_bits,
    copy_to,
    each_dtype,
    exact,
    needs_gpu,
    recordings,
)

from apex import normalization
from apex.normalization import FusedLayerNorm, FusedRMSNorm, MixedFusedLayerNorm

each_norm = pytest.mark.parametrize("cls", [FusedLayerNorm, FusedRMSNorm])


def random_norm(cls, shape, device, dtype=torch.float32, **options):
    module = cls(shape, device=device, dtype=dtype, **options)
    for p in module.parameters():
        p.data.copy_(torch.rand(p.shape, dtype=torch.float64) + 0.5)
    return module


def random(shape, device, dtype=torch.float32):
    return (torch.randn(shape, dtype=torch.float64) + 0.5).to(device, dtype)


def formula(module, x, params):
    weight, bias = params.get("weight"), params.get("bias")
    weight = weight + 1 if module.zero_centered_gamma else weight
    centered = isinstance(module, torch.nn.LayerNorm)
    return reference.norm(x, weight, bias, len(module.normalized_shape), module.eps, centered)


def check(module, x, residual=None, dy=None, operations=32, arrange=lambda dy: dy, sum_scale=None):
    """Holds the outputs and all gradients against the reference. Returns the outputs.

    `arrange` lays the upstream gradients out, and `sum_scale` is the size of the params' gradients.
    """
    inputs = [t.detach().requires_grad_() for t in (x, residual) if t is not None]
    params = dict(module.named_parameters())
    outputs = [module(*inputs)] if residual is None else module(*inputs)
    upstream = [arrange(torch.randn_like(output)) for output in outputs] if dy is None else [dy]
    grads = torch.autograd.grad(outputs, [*inputs, *params.values()], upstream)

    total = exact(x if residual is None else x + residual).requires_grad_()
    twins = {name: exact(p).requires_grad_() for name, p in params.items()}
    expected = [formula(module, total, twins), total][: len(outputs)]
    dx, *dparams = torch.autograd.grad(
        expected, [total, *twins.values()], list(map(exact, upstream))
    )
    # An fp64 result is only as exact as the maths, which is fp32 unless the input is fp64.
    narrow = torch.float64 not in (t.dtype for t in (*inputs, *outputs))
    # dx is a difference of terms of size rstd * dy, which cancel entirely at the smallest widths.
    rows = total.detach().flatten(-len(module.normalized_shape))
    spread = (
        rows.var(-1, correction=0)
        if isinstance(module, torch.nn.LayerNorm)
        else rows.square().mean(-1)
    )
    dx_scale = 4 * (spread + module.eps).rsqrt().max().item() if rows.numel() else 0
    targets = [*expected, *[dx] * len(inputs), *dparams]
    scales = [None] * len(outputs) + [dx_scale] * len(inputs) + [sum_scale] * len(params)
    for actual, wanted, scale in zip([*outputs, *grads], targets, scales, strict=True):
        actual = actual.float() if narrow and actual.dtype == torch.float64 else actual
        assert_close(actual, wanted, operations, scale=scale)
    assert [g.dtype for g in grads] == [t.dtype for t in (*inputs, *params.values())]
    return outputs


# Both sides of every change of thread layout: sub-warp, warp, block, cluster, and two launches.
SHAPES = [
    (9, 8),
    (1031, 33),
    (300, 64),
    (77, 128),
    (67, 104),
    (35, 300),
    (130, 250),
    (70, 264),
    (45, 700),
    (600, 768),
    (1200, 1001),
    (50, 1030),
    (1, 1032),
    (37, 2048),
    (5, 4096),
    (400, 4100),
    (3, 8192),
    (150, 8200),
    (41, 16385),
    (70, 32768),
    (19, 65537),
    (2, 131072),
    (11, 300_001),
]


@each_norm
@each_dtype()
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_any_width(device, cls, dtype, shape):
    check(random_norm(cls, shape[1], device, dtype), random(shape, device, dtype))


@needs_gpu
@each_dtype()
@pytest.mark.parametrize("width", [10240, 12288, 25001, 40001, 50257, 65542, 100003, 180001])
def test_many_wide_rows_in_small_blocks_or_waves(dtype, width):
    shape = (2**25 // width, width)
    check(random_norm(FusedLayerNorm, width, "cuda", dtype), random(shape, "cuda", dtype))


@each_norm
@pytest.mark.parametrize("form", ["plain", "autocast", "residual", "fp32 residual"])
@pytest.mark.parametrize(
    "shape",
    [(200_003, 9), (129, 15), (1, 25), (777, 50), (20_001, 101), (63, 191), (9001, 257), (17, 511)],
    ids=str,
)
def test_short_rows_of_odd_width(device, cls, form, shape):
    dtype = torch.float32 if form == "autocast" else torch.bfloat16
    residual = random(shape, device, torch.float32 if "fp32" in form else dtype)
    with torch.autocast(device, torch.float16, enabled=form == "autocast"):
        check(
            random_norm(cls, shape[1], device, dtype),
            random(shape, device, dtype),
            residual if "residual" in form else None,
        )


@each_norm
@pytest.mark.parametrize("shape", [(70001, 8), (50, 1), (50, 2), (50, 3), (1, 7)], ids=str)
def test_the_narrowest_rows(device, cls, shape):
    # A large eps keeps rows whose few values nearly agree well conditioned.
    check(random_norm(cls, shape[1], device, eps=0.1), random(shape, device))


@pytest.mark.parametrize("case", recordings("norms"), ids=lambda case: case["given"]["class"])
def test_agrees_with_nvidia(device, case):
    given, got = copy_to(case["given"], device), case["got"]
    module = getattr(normalization, given["class"])(**given["kwargs"]).to(
        device, given["weight_dtype"]
    )
    module.load_state_dict(given["state_dict"])
    x = given["x"].requires_grad_()
    y = module(x)
    y.backward(given["dy"].to(y.dtype))
    assert_agrees(y.detach(), got["y"])
    assert_agrees(x.grad, got["dx"])
    for name, p in module.named_parameters():
        # Working from a 16-bit output, NVIDIA rounds each term of this sum, not just the total.
        rounds_terms = module.memory_efficient and y.dtype in HALVES
        assert_agrees(p.grad, got["grads"][name], p.grad.abs().max().item() if rounds_terms else 1)


@pytest.mark.parametrize("cls", [FusedLayerNorm, FusedRMSNorm, MixedFusedLayerNorm])
@each_dtype("x_dtype")
@each_dtype("weight_dtype")
@pytest.mark.parametrize("width", [256, 75])
def test_any_pair_of_dtypes(device, cls, x_dtype, weight_dtype, width):
    (y,) = check(
        random_norm(cls, width, device, weight_dtype), random((19, width), device, x_dtype)
    )
    follows_weight = cls is MixedFusedLayerNorm or (
        x_dtype == torch.float32 and weight_dtype in HALVES
    )
    assert y.dtype == (weight_dtype if follows_weight else x_dtype)


@each_norm
@each_dtype("x_dtype")
@each_dtype("weight_dtype", [torch.float32, torch.bfloat16])
@each_dtype("autocast_dtype", HALVES)
def test_autocast(device, cls, x_dtype, weight_dtype, autocast_dtype):
    with torch.autocast(device, autocast_dtype):
        (y,) = check(
            random_norm(cls, 520, device, weight_dtype), random((19, 520), device, x_dtype)
        )
    assert y.dtype == (torch.float64 if x_dtype == torch.float64 else autocast_dtype)


@each_norm
@pytest.mark.parametrize(
    ("x_dtype", "residual_dtype"), [(a, b) for a in DTYPES for b in DTYPES], ids=str
)
@pytest.mark.parametrize(
    "shape", [(300, 64), (99, 75), (700, 1001), (9, 20000), (3, 300_001)], ids=str
)
def test_residual(device, cls, x_dtype, residual_dtype, shape):
    x, residual = random(shape, device, x_dtype), random(shape, device, residual_dtype)
    y, total = check(random_norm(cls, shape[1], device, x_dtype), x, residual)
    assert y.dtype == x_dtype
    assert_same_bits(total, x + residual)


@each_norm
@pytest.mark.parametrize("used", [0, 1])
@pytest.mark.parametrize("tracked", ["x", "residual", "weight"])
@pytest.mark.parametrize("width", [40, 41])
def test_only_the_gradients_that_are_needed(device, cls, used, tracked, width):
    module = random_norm(cls, width, device).requires_grad_(False)
    tensors = {
        "x": random((6, width), device, torch.bfloat16),
        "residual": random((6, width), device),
        "weight": module.weight,
    }
    tensors[tracked].requires_grad_()
    module(tensors["x"], tensors["residual"])[used].float().sum().backward()

    twins = {
        name: exact(t).requires_grad_()
        for name, t in {**dict(module.named_parameters()), **tensors}.items()
    }
    total = twins["x"] + twins["residual"]
    (formula(module, total, twins) * (used == 0) + total * used).sum().backward()
    assert_close(tensors[tracked].grad, twins[tracked].grad, operations=32, scale=6)


@pytest.mark.parametrize(
    ("cls", "options"),
    [
        (FusedLayerNorm, dict(elementwise_affine=False)),
        (FusedLayerNorm, dict(bias=False)),
        (FusedLayerNorm, dict(memory_efficient=True)),
        (FusedRMSNorm, dict(elementwise_affine=False, memory_efficient=True)),
        (FusedRMSNorm, dict(zero_centered_gamma=True)),
        (FusedRMSNorm, dict(zero_centered_gamma=True, memory_efficient=True)),
    ],
    ids=str,
)
@pytest.mark.parametrize("shape", [(4, 6), (333,), (9001,)], ids=str)
def test_options(device, cls, options, shape):
    check(random_norm(cls, shape, device, **options), random((5, 31, *shape), device))


def test_zero_centered_gamma_is_added_in_fp32(device):
    module = FusedRMSNorm(512, zero_centered_gamma=True, device=device, dtype=torch.bfloat16)
    assert not module.weight.any()
    module.weight.data.uniform_(0, 2**-8)
    check(module, random((8, 512), device, torch.bfloat16))


@each_norm
@each_dtype(dtypes=[torch.float32, torch.bfloat16])
@pytest.mark.parametrize("width", [96, 97])
@pytest.mark.parametrize("layout", ["offset", "transposed", "sliced", "permuted", "expanded"])
def test_any_layout(device, cls, dtype, width, layout):
    guarded = Guarded()
    arrange = {
        "offset": lambda t: guarded(t, 5),
        "transposed": lambda t: t.mT.contiguous().mT,
        "sliced": lambda t: torch.cat([t, t.new_full((4, 9, 200), torch.nan)], -1)[..., :width],
        "permuted": lambda t: t.transpose(0, 1).contiguous().transpose(0, 1),
        "expanded": lambda t: t[0, 0].expand_as(t),
    }[layout]
    module = random_norm(cls, width, device, dtype)
    for p, offset in zip(module.parameters(), (1, 3), strict=False):
        p.data = guarded(p, offset)
    x, dy = (arrange(random((4, 9, width), device, dtype)) for _ in range(2))
    (y,) = check(module, x, dy=dy)
    assert y.is_contiguous()
    guarded.check()


@each_norm
def test_a_gradient_of_stride_zero(device, cls):
    check(
        random_norm(cls, 50, device),
        random((7, 50), device),
        dy=torch.ones((), device=device).expand(7, 50),
    )


@each_norm
def test_a_nan_stays_in_its_row(device, cls):
    x = random((16, 13), device, torch.bfloat16)
    x[1::2] = torch.nan
    x.requires_grad_()
    y = random_norm(cls, 13, device, torch.bfloat16)(x)
    y.backward(x.detach())
    for result in (y, x.grad):
        assert torch.equal(result.isnan(), x.isnan())


@each_norm
@pytest.mark.parametrize("shape", [(0, 768), (3, 0)], ids=str)
def test_empty_input(device, cls, shape):
    module = random_norm(cls, shape[1], device)
    torch.full((4, 768), torch.nan, device=device)  # leaves dirty memory to be reused
    y = module(torch.empty(shape, device=device, requires_grad=True))
    y.sum().backward()
    assert y.shape == shape
    assert not any(p.grad.any() for p in module.parameters())


@pytest.mark.parametrize("width", [101, 1000, 40000])
def test_rows_far_from_zero(device, width):
    module, x = random_norm(FusedLayerNorm, width, device), random((8, width), device) + 10000
    expected = formula(module, exact(x), {k: exact(p) for k, p in module.named_parameters()})
    torch.testing.assert_close(exact(module(x)), expected, rtol=0, atol=1e-2)


@pytest.mark.parametrize("width", [101, 768, 1001, 40000])
@pytest.mark.parametrize("value", [3.3, 10000.1])
def test_constant_rows_give_the_bias(device, width, value):
    module = random_norm(FusedLayerNorm, width, device, eps=1e-12)
    y = module(torch.full((3, width), value, device=device))
    y.backward(torch.randn_like(y))
    assert_close(y, module.bias.expand(3, -1))
    assert not module.weight.grad.any()


def test_memory_efficient_stays_finite_on_rounding_error_alone(device):
    module = random_norm(FusedLayerNorm, 64, device, eps=1e-12, memory_efficient=True)
    module.weight.data[0] = 0
    x = random((9, 64), device, torch.float16).requires_grad_()
    module(x).backward(torch.randn_like(x))
    assert all(t.grad.isfinite().all() for t in (x, *module.parameters()))


@each_norm
def test_fp16_extremes(device, cls):
    module = random_norm(cls, 768, device, torch.float16, eps=1e-12)
    x = torch.tensor([[0.0], [30000.0]], device=device).half().repeat(1, 768)
    assert_close(
        module(x), formula(module, exact(x), {k: exact(p) for k, p in module.named_parameters()})
    )


@each_norm
@each_dtype(dtypes=[torch.float32, torch.float16])
def test_weights_near_zero(device, cls, dtype):
    module, x = random_norm(cls, 64, device, dtype), random((9, 64), device, dtype).requires_grad_()
    module.weight.data[:3] = torch.tensor([0, 1e-7, -1e-3])
    check(module, x)
    module.memory_efficient = True
    module(x).backward(torch.randn_like(x))
    assert all(t.grad.isfinite().all() for t in (x, *module.parameters()))


def test_the_bias_gradient_is_summed_in_fp32(device):
    module = FusedLayerNorm(64, device=device, dtype=torch.bfloat16)
    y = module(random((200000, 64), device, torch.bfloat16))
    y.backward(torch.ones_like(y))
    assert_same_bits(module.bias.grad, torch.full_like(module.bias, 200000))


@each_norm
@pytest.mark.parametrize("shape", [(30000, 50), (3000, 1001), (100, 20000)], ids=str)
def test_reruns_are_bitwise_equal(device, cls, shape):
    module, x = random_norm(cls, shape[1], device), random(shape, device).requires_grad_()
    runs = [
        torch.autograd.grad(module(x).square().sum(), [x, *module.parameters()]) for _ in range(2)
    ]
    assert_same_bits(*runs)


@needs_gpu
@each_norm
@pytest.mark.huge
@pytest.mark.parametrize(
    ("shape", "input_count"),
    [
        ((21262300, 101), 1),
        ((1048577, 4096), 1),
        ((2145400, 1001), 2),
        ((65537, 32776), 1),
        ((7160, 300_001), 1),
    ],
    ids=str,
)
def test_more_than_two_to_the_31_elements(cls, shape, input_count):
    module, rows = random_norm(cls, shape[1], "cuda", torch.bfloat16), [0, shape[0] // 2, -1]
    inputs = [
        torch.randn(shape, dtype=torch.bfloat16, device="cuda", requires_grad=True)
        for _ in range(input_count)
    ]
    dy = torch.zeros_like(inputs[0])
    dy[rows] = random((3, shape[1]), "cuda", torch.bfloat16)
    y = module(*inputs) if input_count == 1 else module(*inputs)[0]
    y.backward(dy)

    twin = exact(sum(x.detach()[rows] for x in inputs)).requires_grad_()
    twins = {k: exact(p).requires_grad_() for k, p in module.named_parameters()}
    expected = formula(module, twin, twins)
    expected.backward(exact(dy[rows]))
    for actual, wanted in (
        (y[rows], expected),
        *((x.grad[rows], twin.grad) for x in inputs),
        *((p.grad, twins[k].grad) for k, p in module.named_parameters()),
    ):
        assert_close(actual, wanted, operations=32)
