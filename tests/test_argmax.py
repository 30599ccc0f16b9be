import math

import pytest
import torch
from support import HUGE, Guarded, each_dtype, exact, needs_gpu

from apex import ops


def check(x, dim, keepdim=False):
    for ours, theirs in ((ops.argmax, torch.argmax), (ops.argmin, torch.argmin)):
        result = ours(x, dim, keepdim)
        assert (result.dtype, result.device) == (torch.int64, x.device)
        torch.testing.assert_close(result.cpu(), theirs(exact(x), dim, keepdim), rtol=0, atol=0)


# Short, medium and long rows; few and many; then each of those along an inner or outer axis.
SHAPES = [(1,), (7,), (300_001,), (1000, 1), (3001, 10), (257, 33), (67, 130), (4100, 1031)]
SHAPES += [(5, 4099), (3, 70_001), (70_001, 3), (20_000, 16), (3, 150, 136), (2, 21, 33, 35)]
SHAPES += [(2100, 4099), (5, 19, 1025), (700, 150), (3, 1001, 49), (2, 300, 255), (900, 257)]
SHAPES += [(2100, 8), (700, 24), (301, 64), (99, 200)]


@each_dtype()
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_every_axis(device, dtype, shape):
    x = torch.randn(shape, device=device, dtype=dtype)
    for dim in [None, *range(len(shape))]:
        check(x, dim)


@needs_gpu
@pytest.mark.parametrize("length", [115, 397, 1500, 3129])
def test_enough_rows_for_small_teams(length):
    x = torch.randn(2**27 // length, length, device="cuda", dtype=torch.bfloat16)
    assert torch.equal(ops.argmax(x, 1), x.argmax(1))


@needs_gpu
@each_dtype()
@pytest.mark.parametrize(
    "shape",
    [(1, 150, 300_001), (300, 197, 767), (1, 1500, 32000), (1, 601, 76974), (207, 300, 517)],
    ids=str,
)
def test_enough_columns_for_several_waves(dtype, shape):
    x = torch.randn(shape, device="cuda", dtype=dtype)
    assert torch.equal(ops.argmax(x, 1), x.argmax(1))


@needs_gpu
@each_dtype()
@pytest.mark.parametrize(
    "shape",
    [(3, 60_001, 204), (1, 500_001, 70), (90, 1500, 285), (37, 1391, 509), (2, 1851, 9301)],
    ids=str,
)
def test_long_columns_in_cuda_blocks_of_many_shapes(dtype, shape):
    x = (torch.randn(shape, device="cuda") * 4).round().to(dtype)
    x[..., 3], x[:, -1, 4], x[:, 7::9, 5] = -math.inf, math.inf, math.nan
    check(Guarded()(x, 3), 1)


@each_dtype()
@pytest.mark.parametrize(
    "shape",
    [
        (9001, 10, 3),
        (3001, 21, 13),
        (700, 2, 333),
        (40, 2, 2049),
        (300, 1000, 3),
        (140, 83, 49),
        (9001, 32, 3),
        (3001, 128, 2),
        (150, 1000, 8),
    ],
    ids=str,
)
def test_many_small_matrices(device, dtype, shape):
    x = torch.randint(-9, 1, shape).to(dtype).masked_fill(torch.rand(shape) < 0.002, math.nan)
    x[1], x[-1] = -math.inf, math.inf
    check(Guarded()(x.to(device), 3), 1)


@each_dtype()
@pytest.mark.parametrize(
    "shape", [(40, 9), (37, 1001), (8, 70_008), (5, 150, 64), (3, 4001, 7)], ids=str
)
@pytest.mark.parametrize("rare", [0.0, -0.0, math.nan, math.inf, -math.inf])
def test_ties_give_the_first_and_nan_wins(device, dtype, shape, rare):
    x = torch.randint(-2, 1, shape).to(dtype).masked_fill(torch.rand(shape) < 0.02, rare)
    for dim in [None, *range(len(shape))]:
        check(x.to(device), dim)


@each_dtype()
@pytest.mark.parametrize("value", [-math.inf, math.inf, math.nan])
@pytest.mark.parametrize("shape", [(9, 10), (2, 100_000), (5000, 8), (9001, 5)], ids=str)
def test_a_constant_row_gives_zero(device, dtype, value, shape):
    x = Guarded()(torch.full(shape, value, device=device, dtype=dtype), 3)
    for function in (ops.argmax, ops.argmin):
        assert not function(x, 0).any()
        assert not function(x, 1).any()


@each_dtype()
@pytest.mark.parametrize("offset", [1, 3, 8])
def test_neighbouring_memory_is_not_read(device, dtype, offset):
    for shape in [(33, 5), (9, 77), (3, 9001), (40, 64), (9001, 5), (3, 2001, 11)]:
        x = Guarded()(torch.randn(shape, device=device, dtype=dtype), offset)
        check(x, 0)
        check(x, 1)


@each_dtype()
@pytest.mark.parametrize("stride", [37, 257, 518, 1028, 1032])
def test_tall_matrices_whose_rows_start_anywhere_in_a_pack(device, dtype, stride):
    x = (torch.randn(2, 4101, stride) * 4).round().to(dtype)
    x[..., 3], x[:, -1, 4], x[:, 7::9, 5] = -math.inf, math.inf, math.nan
    x = Guarded()(x.to(device), 3)
    for columns in (slice(None), slice(3, 6), slice(1, 10), slice(2, -1)):
        check(x[..., columns], 1)


@each_dtype()
@pytest.mark.parametrize("row", [0, -1])
def test_peaks_in_the_packs_that_a_matrix_shares_with_its_neighbours(device, dtype, row):
    for shape in [(600, 501, 49), *((9, length, 49) for length in range(500, 760, 13))]:
        x = torch.rand(shape, device=device, dtype=dtype)
        x[:, row] = torch.arange(shape[0], device=device)[:, None] % 3 + 2
        assert (ops.argmax(x, 1) == row % shape[1]).all()


def test_any_layout(device):
    base = torch.randn(4, 6, 10, 24, device=device)
    views = [base.to(memory_format=torch.channels_last), base.permute(3, 1, 0, 2), base[..., ::2]]
    views += [base[:, 1:5, :, :17], base[:1].expand(3, -1, -1, -1), base[:, -1], base[0, 0].T]
    views += [base[..., :1].expand(-1, -1, -1, 5), base[..., 3:4]]
    for x in views:
        for dim in [None, *range(-x.dim(), 0)]:
            check(x, dim, keepdim=True)


def test_scalars_integers_and_no_rows(device):
    check(torch.tensor(3.0, device=device), None)
    check(torch.tensor(3.0, device=device), -1, keepdim=True)
    check(torch.randint(9, (5, 7), device=device), 1)
    check(torch.empty(0, 5, device=device), 1)


@pytest.mark.parametrize("dim", [None, 0, 2])
def test_an_empty_or_absent_axis_is_an_error(device, dim):
    with pytest.raises(IndexError, match=r"over no elements|out of range"):
        ops.argmax(torch.empty(0, 5, device=device), dim)


@needs_gpu
@pytest.mark.huge
def test_indices_past_32_bits():
    x = torch.zeros(2**32 + 16, device="cuda", dtype=torch.bfloat16)
    x[-3], x[2**31 + 8] = 1, -1
    assert (ops.argmax(x).item(), ops.argmin(x).item()) == (2**32 + 13, 2**31 + 8)
    assert ops.argmax(x.view(-1, 2), 0).tolist() == [0, 2**31 + 6]
    assert ops.argmax(x.view(-1, 16), 1)[-1].item() == 13
    assert ops.argmax(x.view(16, -1), 0)[-3].item() == 15


@needs_gpu
@pytest.mark.huge
@pytest.mark.parametrize("width", [11, 128, 1001, 2**20 + 8])
def test_rows_and_columns_past_2_to_the_31_elements(width):
    rows = HUGE // width + 2
    x = torch.zeros(rows, width, device="cuda", dtype=torch.bfloat16)
    for function, sign in ((ops.argmax, 1), (ops.argmin, -1)):
        x[0, 3] = x[rows // 2, 5] = x[-1, -1] = sign
        assert function(x, 1)[[0, rows // 2, -2, -1]].tolist() == [3, 5, 0, width - 1]
        assert function(x, 0)[[3, 5, -2, -1]].tolist() == [0, rows // 2, 0, rows - 1]
