import math

import pytest
import torch
from support import (
    DTYPES,
    HALVES,
    PERIOD,
    Guarded,
    assert_close,
    assert_repeats,
    assert_same_bits,
    each_dtype,
    exact,
    forbid_sync,
    needs_gpu,
    repeated,
)
from torch._subclasses import FakeTensorMode

from apex.ops import foreach

SHAPES = [(), (0,), (7,), (33, 100), (2048,), (20_001,)]
BINARY = ["add_", "sub_", "mul_", "div_", "remainder_"]


def draw(device, dtypes=(torch.float32,), shapes=SHAPES):
    return [torch.randn(s, device=device, dtype=dtype) for dtype in dtypes for s in shapes]


def check(name, tensors, *arguments, **options):
    def item(argument, i):
        value = argument[i] if isinstance(argument, list) else argument
        return exact(value) if isinstance(value, torch.Tensor) else value

    rows = [[exact(x), *(item(a, i) for a in arguments)] for i, x in enumerate(tensors)]
    getattr(foreach, name)(tensors, *arguments, **options)
    for x, (before, *others) in zip(tensors, rows, strict=True):
        expected = getattr(before.clone(), name)(*others, **options)
        cancels = name in ("add_", "sub_", "lerp_") and x.numel() > 0
        assert_close(x, expected, scale=4 if cancels else None)


@each_dtype()
@pytest.mark.parametrize("name", ["abs_", "exp_"])
def test_unary(device, dtype, name):
    check(name, draw(device, [dtype]))


@each_dtype(dtypes=HALVES)
@pytest.mark.parametrize("offset", [0, 1])
def test_copy_and_abs_keep_every_other_bit(device, dtype, offset):
    bits = torch.arange(-(2**15), 2**15, device=device).short()[offset:]
    x = torch.empty_like(bits, dtype=dtype)
    foreach.copy_([x], [bits.view(dtype)])
    assert torch.equal(x.view(torch.int16), bits)
    foreach.abs_([x])
    assert torch.equal(x.view(torch.int16), bits & 0x7FFF)


@each_dtype()
@pytest.mark.parametrize("name", ["add_", "copy_"])
@pytest.mark.parametrize("other_dtype", DTYPES[:3], ids=str)
@pytest.mark.parametrize("lag", [0, 4, 1])
def test_views_that_start_anywhere_in_a_pack(device, dtype, other_dtype, name, lag):
    guarded = Guarded()
    places = [(size, offset) for size in (0, 3, 1021, 1024, 3069, 3072) for offset in range(8)]

    def views(dtype, lag):
        return [guarded(torch.randn(n, device=device, dtype=dtype), at + lag) for n, at in places]

    check(name, views(dtype, 0), views(other_dtype, lag))
    check("mul_", views(dtype, lag), [i + 2 for i in range(len(places))])
    guarded.check()


@each_dtype()
@pytest.mark.parametrize("name", [*BINARY, "lerp_"])
@pytest.mark.parametrize("form", ["number", "tensor", "cpu tensor", "numbers", "tensors"])
def test_each_form_of_the_last_argument(device, dtype, name, form):
    tensors = draw(device, [dtype])
    other = {
        "number": -0.75,
        "tensor": torch.tensor(0.375, device=device),
        "cpu tensor": torch.tensor(3),
        "numbers": [2, -0.5, 0.25, 0.75, -1, 1.5],
        "tensors": draw(device, [dtype]),
    }[form]
    check(name, tensors, *([draw(device, [dtype])] if name == "lerp_" else []), other)


@pytest.mark.parametrize("name", ["add_", "sub_"])
def test_alpha(device, name):
    check(name, draw(device), draw(device), alpha=-0.3)
    check(name, draw(device), torch.tensor(2.0, device=device), alpha=0.5)


@each_dtype()
def test_every_pair_of_dtypes(device, dtype):
    for name, extra in [("copy_", ()), ("mul_", ()), ("lerp_", (0.25,))]:
        check(name, draw(device, DTYPES), draw(device, [dtype] * 4), *extra)


def test_thousands_of_tensors_with_a_number_each(device):
    tensors = list(torch.ones(9000, 3, device=device))
    foreach.mul_(tensors, list(range(9000)))
    assert torch.stack(tensors)[:, 2].tolist() == list(range(9000))


def test_exp_over_its_whole_range(device):
    x = torch.cat([torch.linspace(-110, 88.7, 99_999), torch.tensor([-math.inf, math.nan, 1e30])])
    result = x.to(device, copy=True)
    foreach.exp_([result])
    assert_close(result, x.double().exp(), roundings=4, scale=2**-126)


def test_exp_over_the_range_of_fp64(device):
    x = torch.linspace(-750, 709.7, 99_999, dtype=torch.float64)
    x = torch.cat([x, torch.tensor([-math.inf, math.nan, 1e30])])
    result = x.to(device, copy=True)
    foreach.exp_([result])
    assert_close(result, x.exp(), roundings=6, scale=2**-1022)  # two are the reference's own


def test_a_remainder_is_exact_at_any_ratio(device):
    x, y = torch.rand(2, 99_999) * 2.0 ** torch.randint(-30, 30, (2, 99_999))
    x[::3] = y[::3] * torch.randint(2**25, (33_333,))  # just over or under a multiple
    result = x.to(device, copy=True)
    foreach.remainder_([result], [y.to(device)])
    assert result.tolist() == list(map(math.fmod, x.tolist(), y.tolist()))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_remainder_is_exact_where_every_quotient_fits_the_mantissa(device, dtype):
    largest = int(1 / torch.finfo(dtype).eps) - 2
    y = torch.randn(99_999, dtype=dtype)
    x = y * (largest ** torch.rand_like(y)).floor() * torch.randint(-1, 2, y.shape)
    x[::2] += y[::2] * torch.rand_like(y[::2])  # the others are just over or under a multiple
    result = x.to(device, copy=True)
    foreach.remainder_([result], [y.to(device)])
    rest = torch.tensor(list(map(math.fmod, x.tolist(), y.tolist())), dtype=dtype)
    assert_same_bits(result.cpu(), torch.where(rest * y < 0, rest + y, rest))


def test_a_remainder_has_the_sign_of_the_divisor(device):
    x = torch.tensor([7.0, -7, 7, -7, 6, 1, 2**30], device=device)
    foreach.remainder_([x], [torch.tensor([3.0, 3, -3, -3, -3, 0, 3], device=device)])
    assert x.nan_to_num(99).tolist() == [1, 2, -2, -1, 0, 99, 1]


@pytest.mark.parametrize("weight", [0, 1])
def test_the_ends_of_lerp_are_exact(device, weight):
    tensors, ends = draw(device), draw(device)
    expected = [x.clone() for x in (ends if weight else tensors)]
    foreach.lerp_(tensors, ends, weight)
    assert_same_bits(tensors, expected)


def test_any_layout(device):
    guarded, (a, b, c, d) = Guarded(), draw(device, shapes=[(60, 60)] * 4)
    gaps = c[:, 1::2].clone()
    check("add_", [guarded(a, 1), b.T, c[:, ::2]], [guarded(d, 3), d, d[:, :30]])
    guarded.check()
    assert_same_bits(c[:, 1::2], gaps)


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=str)
def test_sparse_tensors(device, layout):
    dense = torch.eye(3, device=device)
    tensors = [dense.to_sparse(layout=layout), dense]
    foreach.mul_(tensors, 2.0)
    assert [t.to_dense().tolist() for t in tensors] == [(2 * torch.eye(3)).tolist()] * 2


def test_fake_tensors_need_no_gpu():
    with FakeTensorMode():
        x = torch.empty(3, device="cuda")
        foreach.mul_([x], 2.0)
    assert x._version == 1


def test_integers_broadcasts_and_other_devices(device):
    counts, x = torch.arange(4, device=device), torch.ones(2, 4, device=device)
    foreach.add_([counts, x], [counts.clone(), counts.clone()])
    assert (counts.tolist(), x.tolist()) == ([0, 2, 4, 6], [[1, 2, 3, 4]] * 2)
    foreach.copy_([x, counts], [torch.zeros(2, 4), torch.full((4,), 2.5)])
    assert (counts.tolist(), x.any().item()) == ([2] * 4, False)


def test_a_tensor_that_is_listed_twice_changes_twice(device):
    x = torch.ones(50_000, device=device)
    foreach.mul_([x, x], [2, 3])
    foreach.add_((t for t in [x]), [x])
    assert x.unique().tolist() == [12]


def test_any_iterable_is_a_list(device):
    average, model = (torch.nn.Linear(3, 2, device=device).requires_grad_(False) for _ in "am")
    foreach.copy_(average.parameters(), model.state_dict().values())
    foreach.mul_(average.parameters(), range(3, 5))
    foreach.sub_(average.parameters(), model.parameters(), alpha=2)
    assert_close(average.weight, model.weight)
    assert_close(average.bias, 2 * model.bias)


def test_autograd(device):
    weight = torch.ones(3, device=device, requires_grad=True)
    with pytest.raises(RuntimeError, match=r"tensors\[0\] is a leaf that requires grad"):
        foreach.mul_([weight], 2)
    tracked = weight * 2
    foreach.mul_([tracked], 3)
    assert torch.autograd.grad(tracked.sum(), weight)[0].tolist() == [6] * 3
    stale = weight.square().sum()
    with torch.no_grad():
        foreach.mul_([weight], 2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_an_error_comes_before_any_write(device):
    x, y = torch.ones(2, 4, device=device)
    for tensors, other, message in [
        ([x, y], [x], "other has 1 items, but there are 2"),
        ([x, y], [2, torch.ones(5, device=device)], r"other\[1\] has shape \[5\]"),
        ([x, None], 2, r"tensors\[1\] is not a tensor"),
        ([x, y], [2, "3"], "must be real number"),
        ([x, y.long()], 0.5, "can't be cast"),
        ([x, y[:1].expand(4)], 2, "expanded view"),
    ]:
        with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
            foreach.mul_(tensors, other)
    foreach.mul_([], 2)
    assert x.tolist() == y.tolist() == [1] * 4


def test_inside_a_compiled_function(device):
    @torch.compile(backend="aot_eager")
    def doubled(x):
        y = x + 1
        foreach.mul_([y], 2)
        return y + 1

    assert doubled(torch.ones(2, device=device)).tolist() == [5, 5]


@needs_gpu
def test_a_graph_follows_a_tensor_weight():
    x, end, weight = (
        torch.full(s, v, device="cuda") for s, v in [((9,), 0.0), ((9,), 8.0), ((), 0.5)]
    )
    with forbid_sync():
        foreach.lerp_([x], [end], weight)
        foreach.mul_([x], [1])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        foreach.lerp_([x], [end], weight)
    weight.fill_(0.25)
    graph.replay()
    assert x.unique().tolist() == [5]


@needs_gpu
@pytest.mark.huge
@pytest.mark.parametrize("name", ["abs_", "exp_", "copy_", "lerp_", *BINARY])
def test_more_than_2_to_the_31_elements(name):
    periods = torch.randn({"abs_": 1, "exp_": 1, "lerp_": 3}.get(name, 2), PERIOD).bfloat16()
    lists = [[repeated(period)] for period in periods]
    getattr(foreach, name)(*lists)
    assert_repeats(lists[0][0], getattr(torch.Tensor, name)(*map(exact, periods)))
