import math

import pytest
import torch
import torch.nn.functional as F
import xentropy_cuda
from support import (
    Guarded,
    assert_close,
    assert_same_bits,
    each_dtype,
    exact,
    forbid_sync,
    needs_gpu,
    run_python,
)

from apex import ops
from apex.contrib.xentropy import SoftmaxCrossEntropyLoss


def batch(rows, classes, device, dtype=torch.float32, ignored=-100):
    target = torch.randint(classes, (rows,), device=device)
    target[1::4] = ignored
    target[2::7], target[3::7] = 0, classes - 1
    return 3 * torch.randn(rows, classes, device=device, dtype=dtype), target


def exact_gradient(
    logits, target, upstream, ignore_index=-100, reduction="mean", label_smoothing=0
):
    """By the formula, since autograd's sum over a long smoothed row is off by 1e-13."""
    kept, classes = target.cpu() != ignore_index, logits.shape[1]
    labels = F.one_hot(target.cpu().long() * kept, classes).double()
    wanted = (1 - label_smoothing) * labels + label_smoothing / classes
    weights = exact(upstream) * kept / (kept.sum().clamp(min=1) if reduction == "mean" else 1)
    # softmax() adds a long row up in order, which is off by tens of roundings. sum() is not.
    masses = (exact(logits) - exact(logits).amax(1, keepdim=True)).exp()
    return (masses / masses.sum(1, keepdim=True) - wanted) * weights[:, None]


# A log-sum-exp below 32 that is stored in the maths type is off by up to 16 roundings of 1.
STORED_LOG_SUM_EXP = 16


def check(logits, target, **options):
    logits = logits.detach().requires_grad_()
    loss = ops.cross_entropy(logits, target, **options)
    expected = F.cross_entropy(exact(logits), target.cpu().long(), **options)
    assert loss.dtype == torch.promote_types(logits.dtype, torch.float32)
    assert_close(loss, expected, operations=16)
    assert_same_bits(ops.cross_entropy(logits, target, **options), loss)
    upstream = torch.rand_like(loss) + 1
    loss.backward(upstream)
    operations = 16 + STORED_LOG_SUM_EXP * (logits.dtype == torch.float64)
    gradient = exact_gradient(logits, target, upstream, **options)
    assert_close(logits.grad, gradient, operations)


@each_dtype()
@pytest.mark.parametrize(
    "shape",
    [
        (1, 2),
        (5, 1),
        (3001, 3),
        (130, 10),
        (2100, 8),
        (700, 24),
        (301, 64),
        (99, 200),
        (67, 100),
        (70, 127),
        (70, 255),
        (2000, 9),
        (1500, 21),
        (400, 63),
        (400, 65),
        (33, 1000),
        (5, 4095),
        (4100, 1031),
        (9, 50257),
        (2, 300_001),
    ],
    ids=str,
)
def test_every_shape(device, dtype, shape):
    check(*batch(*shape, device, dtype))


@each_dtype()
def test_every_number_of_few_classes(device, dtype):
    for classes in range(1, 35):
        check(*batch(1100, classes, device, dtype))


@each_dtype()
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("smoothing", [0, 0.1, 1])
def test_every_option(device, dtype, reduction, smoothing):
    for shape in [(1500, 7), (50, 37), (150, 48), (5, 40_003)]:
        logits, target = batch(*shape, device, dtype, ignored=5)
        check(logits, target, ignore_index=5, reduction=reduction, label_smoothing=smoothing)


@each_dtype()
def test_any_layout(device, dtype):
    logits, target = batch(20, 4104, device, dtype)
    target = target.clamp(max=2000)
    for view in [logits[:, :4099], logits[:, 3:], logits[:, ::2], Guarded()(logits, 1)]:
        check(view, target, reduction="none")
    check(logits.T.contiguous().T, target.int())
    check(Guarded()(logits[:, :21], 1), target.clamp(max=20))
    check(logits[:, 1:22], target.clamp(max=20))
    check(Guarded()(logits[:, :32], 1), target.clamp(max=31))
    check(logits[::2], target[::2])
    check(logits[:1].expand(20, -1), target)


@pytest.mark.parametrize("classes", [11, 50, 70_001])
def test_masked_logits(device, classes):
    logits, target = batch(12, classes, device)
    logits[:, : classes - 9] = -math.inf
    check(logits, torch.where(target < 0, target, classes - 1 - target % 9))
    assert ops.cross_entropy(logits[:1], target.new_zeros(1)) == math.inf


@each_dtype()
@pytest.mark.parametrize("classes", [3, 12, 21, 200, 20_001])
def test_rows_that_are_all_masked_by_the_lowest_number(device, dtype, classes):
    logits, target = batch(12, classes, device, dtype)
    logits[::2] = torch.finfo(dtype).min
    check(logits, target)


@pytest.mark.parametrize("classes", [3, 3000])
def test_large_logits(device, classes):
    logits, target = batch(12, classes, device)
    check(logits + 30_000, target)
    check(logits * 1e30, target, reduction="none")


@each_dtype()
@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("classes", [5, 9, 21, 99, 999])
@pytest.mark.parametrize("column", [0, 4, -1])
def test_a_non_finite_logit_spoils_its_own_row_unless_that_is_ignored(
    device, dtype, value, classes, column
):
    logits, target = batch(5, classes, device, dtype)
    logits[[1, 3], column] = value
    losses = ops.cross_entropy(logits.requires_grad_(), target, reduction="none")
    losses.sum().backward()
    assert losses.isfinite().tolist() == [True, True, True, False, True]
    assert logits.grad.isfinite().all(1).tolist() == [True, True, True, False, True]


@pytest.mark.parametrize("rows", [0, 3])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_nothing_to_learn_from(device, rows, reduction):
    logits, target = batch(rows, 10, device)
    check(logits, target.fill_(-100), reduction=reduction)


def test_saved_tensors_may_come_back_unaligned(device):
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: torch.cat([t.new_zeros(1), t.flatten()])[1:].view(t.shape), lambda t: t
    ):
        check(*batch(9, 40, device))


def test_the_backward_pass_keeps_eight_bytes_per_row(device):
    logits, target = batch(64, 500, device, torch.bfloat16)
    saved = []
    with (
        torch.autograd.graph.saved_tensors_hooks(saved.append, lambda t: t),
        torch.autocast(device, torch.bfloat16),
    ):
        assert ops.cross_entropy(logits.requires_grad_(), target).dtype == torch.float32
    assert [t.data_ptr() for t in saved if t.nbytes > 8 * 65] == [logits.data_ptr()]


@pytest.mark.parametrize("label", [-1, 10, 2**40])
def test_a_label_out_of_range_on_the_cpu(label):
    with pytest.raises(IndexError, match=rf"target\[1\] is {label}, but there are 10"):
        ops.cross_entropy(torch.zeros(2, 10), torch.tensor([0, label]))


@needs_gpu
def test_a_label_out_of_range_on_the_gpu():
    code = "import apex, torch; x = torch.zeros(2, 10).cuda()\n"
    code += "apex.ops.cross_entropy(x, torch.tensor([0, 10]).cuda()).item()"
    assert b"neither a class index nor ignore_index" in run_python("-c", code).stderr


def test_bad_arguments(device):
    logits, target = batch(4, 10, device)
    with pytest.raises(ValueError, match=r"\(N, C\) logits"):
        ops.cross_entropy(logits, target[:3])
    with pytest.raises(TypeError, match="class indices"):
        ops.cross_entropy(logits, target.float())
    with pytest.raises(ValueError, match="label_smoothing"):
        ops.cross_entropy(logits, target, label_smoothing=1.5)


@each_dtype()
def test_nvidias_names(device, dtype):
    logits, target = batch(30, 777, device, dtype, ignored=0)
    copy, upstream = exact(logits), torch.rand(30, device=device)
    expected = F.cross_entropy(copy, target.cpu(), reduction="none", label_smoothing=0.1)
    slopes = exact_gradient(logits, target, upstream, reduction="none", label_smoothing=0.1)

    losses, log_sum_exp = xentropy_cuda.forward(logits.requires_grad_(), target, 0.1, True)
    assert_close(losses, expected, operations=16)
    assert_close(log_sum_exp, copy.logsumexp(1))
    gradient = xentropy_cuda.backward(upstream, logits, log_sum_exp, target, 0.1)
    assert_close(gradient, slopes, 16 + STORED_LOG_SUM_EXP)
    assert not any(result.requires_grad for result in (losses, log_sum_exp, gradient))

    losses = SoftmaxCrossEntropyLoss.apply(logits, target, 0.1)
    losses.backward(upstream)
    kept = target.cpu() != 0
    assert_close(losses, expected * kept, operations=16)
    assert_close(logits.grad, slopes * kept[:, None], 16 + STORED_LOG_SUM_EXP)


@needs_gpu
def test_takes_under_a_third_of_torchs_extra_memory():
    logits, target = batch(512, 50257, "cuda", torch.bfloat16)

    def extra_bytes(function):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        torch.autograd.grad(function(logits.requires_grad_(), target), logits)
        return torch.cuda.max_memory_allocated() - before

    assert 3 * extra_bytes(ops.cross_entropy) < extra_bytes(
        lambda x, y: F.cross_entropy(x.float(), y)
    )


@needs_gpu
def test_the_host_never_waits():
    logits, target = batch(30, 777, "cuda")
    with forbid_sync():
        ops.cross_entropy(logits.requires_grad_(), target).backward()
    assert logits.grad.any()


@needs_gpu
@pytest.mark.huge
@pytest.mark.parametrize("shape", [(43_000, 50_257), (21_700_000, 99)], ids=str)
def test_more_than_2_to_the_31_logits(shape):
    logits, target = batch(*shape, "cuda", torch.bfloat16)
    losses = ops.cross_entropy(logits.requires_grad_(), target, reduction="none")
    losses.sum().backward()
    rows = [0, shape[0] // 2, -1]
    copy = exact(logits[rows]).requires_grad_()
    expected = F.cross_entropy(copy, target[rows].cpu(), reduction="none")
    assert_close(losses[rows], expected, operations=16)
    assert_close(logits.grad[rows], *torch.autograd.grad(expected.sum(), copy), operations=16)
