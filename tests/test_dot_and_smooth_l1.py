import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import (
    HALVES,
    HUGE,
    PERIOD,
    Guarded,
    assert_close,
    assert_repeats,
    assert_same_bits,
    each_dtype,
    exact,
    needs_gpu,
    repeated,
)
from torch.fx.experimental.proxy_tensor import make_fx

from apex import ops

SIZES = [0, 1, 7, 4096, 70_001]


def pair(shape, device, dtype, other_dtype=None):
    return [torch.randn(shape, device=device, dtype=d) for d in (dtype, other_dtype or dtype)]


def check(ours, theirs, inputs, scale=None, needs_grad=(True, True)):
    inputs = [x.detach().requires_grad_(n) for x, n in zip(inputs, needs_grad, strict=True)]
    copies = [exact(x).requires_grad_() for x in inputs]
    actual, expected = ours(*inputs), theirs(*copies)
    assert_close(actual, expected, scale=scale)
    assert_same_bits(ours(*inputs), actual)
    upstream = torch.rand_like(actual) + 1
    actual.backward(upstream)
    expected.backward(exact(upstream))
    for x, copy in zip(inputs, copies, strict=True):
        if x.requires_grad:
            assert_close(x.grad, copy.grad)
    return actual


def check_dot(x, y, **options):
    terms = (exact(x) * exact(y)).abs().sum().item()
    return check(partial(ops.dot, **options), torch.dot, [x, y], scale=terms)


def check_smooth_l1(inputs, needs_grad=(True, True), **options):
    ours, theirs = (partial(f, **options) for f in (ops.smooth_l1_loss, F.smooth_l1_loss))
    return check(ours, theirs, inputs, needs_grad=needs_grad)


@each_dtype()
@pytest.mark.parametrize("size", SIZES)
def test_dot(device, dtype, size):
    assert check_dot(*pair(size, device, dtype)).dtype == dtype


@each_dtype("first")
@each_dtype("second")
def test_mixed_dtypes_promote(device, first, second):
    inputs = pair(9000, device, first, second)
    assert check_dot(*inputs).dtype == torch.promote_types(first, second)
    assert check_smooth_l1(inputs, reduction="sum").dtype == torch.promote_types(first, second)


@each_dtype()
def test_strided_and_unaligned_operands(device, dtype):
    x, y = pair(15_000, device, dtype)
    for inputs in [(x[::3], y[:5000]), (Guarded()(x, 1), y), (x[:1].expand(15_000), y), (x, x)]:
        check_dot(*inputs)
        check_smooth_l1(inputs)
    a, b = x.view(100, 150).T, y.view(150, 100)
    for inputs in [(a, b), (b, a), (a, y.view(100, 150).T)]:
        check_smooth_l1(inputs, reduction="none")
        check_smooth_l1(inputs, reduction="sum")


VIEWS = {
    "boxes": lambda x: x.view(-1, 6)[:, :4],
    "long lines": lambda x: x.view(9, -1)[:, 3:],
    "every other": lambda x: x.view(54, -1)[::2, 1::2],
    "crop": lambda x: x.view(3, 3, 36, -1)[:, 1:, 1:-1, 2:-1],
    "channels last": lambda x: x.view(6, 6, -1, 3).permute(0, 3, 1, 2),
    "repeated rows": lambda x: x[:700].expand(31, 1, -1),
    "five axes": lambda x: x.view(3, 3, 6, 6, -1)[1:, 1:, 1:, 1:, 1:],
    "six axes": lambda x: x.view(3, 3, 3, 3, 4, -1)[1:, 1:, 1:, 1:, 1:, 1:],
}


@each_dtype()
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_smooth_l1_on_views(device, dtype, view, reduction):
    x, y = (VIEWS[view](Guarded()(base, 1)) for base in pair(324 * 111, device, dtype))
    for inputs in [(x, y), (x, y.contiguous()), (x.contiguous(), y.float())]:
        loss = check_smooth_l1(inputs, reduction=reduction)
        if reduction == "none":
            assert_same_bits(loss, ops.smooth_l1_loss(*(t.contiguous() for t in inputs), "none"))


@pytest.mark.parametrize("view", VIEWS)
def test_traced_results_have_the_real_strides(device, view):
    x, y = (VIEWS[view](base) for base in pair(324 * 111, device, torch.float32))
    calls = [
        lambda x, y: torch.ops.apex.smooth_l1(x, y, 0, 1.0, x.dtype),
        lambda x, y: torch.ops.apex.smooth_l1_backward(y, x, y, 0, 1.0, False, True)[0],
    ]
    for call in calls:
        for mode in ("fake", "symbolic"):
            result = make_fx(call, tracing_mode=mode)(x, y).graph.output_node().args[0]
            assert result.meta["val"].stride() == call(x, y).stride()


def test_smooth_l1_keeps_channels_last(device):
    x, y = (t.to(memory_format=torch.channels_last) for t in pair((2, 3, 4, 5), device, None))
    loss = ops.smooth_l1_loss(x.requires_grad_(), y, "none")
    (gradient,) = torch.autograd.grad(loss.sum(), x)
    assert loss.stride() == gradient.stride() == x.stride()


@needs_gpu
def test_strided_inputs_are_not_copied():
    x, y = (t[:, 1:] for t in pair((1024, 1024), "cuda", torch.float32))
    torch.cuda.reset_peak_memory_stats()
    ops.smooth_l1_loss(x, y)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < x.numel()


def test_dot_beyond_the_range_of_fp16(device):
    x = torch.full((100_000,), 0.5, device=device, dtype=torch.float16, requires_grad=True)
    result = ops.dot(x, x.detach() * 8, out_dtype=torch.float32)
    assert (result.dtype, result.item()) == (torch.float32, 200_000)
    (ops.dot(x, x.detach() / 2, out_dtype=torch.float32) * 2**17).backward()
    assert x.grad.unique().tolist() == [2**15]


@needs_gpu
@each_dtype(dtypes=HALVES)
@pytest.mark.parametrize("view", [slice(1, None), slice(None, None, 2)], ids=str)
def test_long_unaligned_or_strided_halves_are_summed_in_fp32(dtype, view):
    x, y = (torch.zeros(2**24 + 2, device="cuda", dtype=dtype)[view] for _ in range(2))
    # All but the last product cancel, and each alone is beyond fp16.
    x[:64], x[-65:-1], x[-1] = 256, -256, 3
    assert ops.dot(x, y.fill_(512)).item() == 1536


def test_dot_of_integers(device):
    x = torch.tensor([2**40 + 1, 3])
    assert ops.dot(x, torch.tensor([1, 2])).item() == 2**40 + 7
    assert ops.dot(torch.arange(4, device=device), torch.ones(4, device=device)).item() == 6


@each_dtype()
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("beta", [0, 0.25, 1.0])
def test_smooth_l1(device, dtype, reduction, beta):
    for shape in [(), (1,), (7, 3), (4096,), (3, 11_001)]:
        inputs = pair(shape, device, dtype)
        inputs[1].view(-1)[1::5] = inputs[0].view(-1)[1::5]
        assert check_smooth_l1(inputs, reduction=reduction, beta=beta).dtype == dtype


@pytest.mark.parametrize("needs_grad", [(True, False), (False, True)])
def test_smooth_l1_with_one_gradient(device, needs_grad):
    check_smooth_l1(pair(5000, device, torch.bfloat16), needs_grad)


def test_smooth_l1_of_nothing_and_of_non_finite_errors(device):
    empty = torch.empty(0, 3, device=device)
    assert ops.smooth_l1_loss(empty, empty).isnan()
    assert ops.smooth_l1_loss(empty, empty, "sum") == 0
    errors = torch.tensor([math.inf, -math.inf, math.nan, 1e30], device=device)
    check_smooth_l1([errors, torch.zeros_like(errors)], reduction="none")


def test_a_mean_whose_sum_is_beyond_fp16(device):
    x = torch.full((100_000,), 10.5, device=device, dtype=torch.float16)
    assert ops.smooth_l1_loss(x, torch.zeros_like(x)) == 10


def test_smooth_l1_broadcasts_with_a_warning(device):
    with pytest.warns(UserWarning, match="target size"):
        check_smooth_l1([torch.randn(shape, device=device) for shape in [(5, 3), (3,)]])


@each_dtype(dtypes=HALVES)
def test_autocast_gives_an_fp32_loss(device, dtype):
    with torch.autocast(device, dtype):
        assert check_smooth_l1(pair(5000, device, dtype), reduction="none").dtype == torch.float32
        assert check_dot(*pair(5000, device, dtype)).dtype == dtype


def test_bad_arguments(device):
    x = torch.ones(4, device=device)
    with pytest.raises(RuntimeError, match=r"y must have shape \[4\]"):
        ops.dot(x, x[:3])
    with pytest.raises(RuntimeError, match="takes vectors"):
        ops.dot(x.view(2, 2), x.view(2, 2))
    with pytest.raises(ValueError, match="beta"):
        ops.smooth_l1_loss(x, x, beta=-1)
    with pytest.raises(ValueError, match="reduction"):
        ops.smooth_l1_loss(x, x, "average")


@needs_gpu
@pytest.mark.huge
def test_more_than_2_to_the_31_elements():
    x = torch.zeros(2**31 + 9, device="cuda", dtype=torch.float16)
    places = [0, 2**30, 2**31 + 8]
    x[places] = 3
    y = x.neg()
    x.requires_grad_()
    product, loss = ops.dot(x, y), ops.smooth_l1_loss(x, y, "sum")
    assert (product.item(), loss.item()) == (-27, 16.5)
    (product + loss).backward()
    assert x.grad[places].tolist() == [-2] * 3


@needs_gpu
@pytest.mark.huge
@pytest.mark.parametrize("span", [2**32 - 2, 2**32 + 2])
def test_strided_offsets_around_32_bits(span):
    x = torch.zeros(span, device="cuda", dtype=torch.float16)
    x[-2] = 3
    for vector in (x[::2], x[:: span - 2]):
        assert ops.dot(vector, vector).item() == 9
    matrix = x.view(2, -1)[:, -2:]
    assert ops.smooth_l1_loss(matrix, torch.zeros_like(matrix), "sum").item() == 2.5


@needs_gpu
@pytest.mark.huge
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_smooth_l1_and_both_its_gradients_past_2_to_the_31_elements(reduction):
    periods = torch.randn(2, PERIOD).bfloat16()
    inputs, twins = ([make(row).requires_grad_() for row in periods] for make in (repeated, exact))
    loss, expected = (
        ops.smooth_l1_loss(*inputs, reduction),
        F.smooth_l1_loss(*twins, reduction=reduction),
    )
    (assert_close if reduction == "mean" else assert_repeats)(loss, expected)
    loss.backward(torch.ones_like(loss))
    expected.backward(torch.full_like(expected, PERIOD / HUGE if reduction == "mean" else 1))
    for x, twin in zip(inputs, twins, strict=True):
        assert_repeats(x.grad, twin.grad)
