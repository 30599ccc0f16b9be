"""List ops, clipping and compact moments on drawn lists of tensors."""

import amp_C
import test_foreach
import torch
from hypothesis import given
from hypothesis import strategies as st
from strategies import drawn, dtypes, evenly, examples, layouts, seeds, several, sizes
from support import Guarded, assert_close, exact, new_flag
from test_compact_state import USES, check_against_exact_moments
from test_lists import check_clipping

from apex.multi_tensor_apply import multi_tensor_applier as apply

shapes = st.tuples(sizes) | st.tuples(evenly(1, 40), evenly(1, 130))


def tables(lists, dtypes=dtypes, shapes=shapes):
    """A shape for each place in the lists, and a dtype and a layout for each tensor."""
    row = st.tuples(shapes, several(dtypes, lists), several(layouts, lists))
    return st.tuples(seeds, st.lists(row, min_size=1, max_size=5))


def lists_of(table, device, guarded):
    seed, rows = table
    torch.manual_seed(seed)
    tensors = [
        [drawn(shape, device, *pair, guarded) for pair in zip(*kinds, strict=True)]
        for shape, *kinds in rows
    ]
    return [list(column) for column in zip(*tensors, strict=True)]


def assert_norms(norms, tensors):
    expected = torch.stack([exact(x).norm() for x in tensors])
    # Beside an fp64 tensor the results are fp64, but each is still summed in its own maths type.
    narrow = any(x.dtype != torch.float64 for x in tensors)
    total, each = (norm.float() if narrow else norm for norm in norms)
    assert_close(each, expected, operations=0, roundings=64)
    assert_close(total, expected.norm()[None], operations=64)


@examples(60)
@given(table=tables(3), spoil=st.none() | evenly(0, 40000))
def test_axpby_and_its_flag(device, table, spoil):
    guarded, flag = Guarded(), new_flag(device)
    xs, ys, outputs = lists_of(table, device, guarded)
    spoiled = spoil is not None and xs[-1].numel() > 0
    if spoiled:
        xs[-1][tuple(spoil % size for size in xs[-1].shape)] = torch.inf
    apply(amp_C.multi_tensor_axpby, flag, [xs, ys, outputs], 2.0, -0.5, -1)
    for x, y, output in zip(xs, ys, outputs, strict=True):
        assert_close(output, 2 * exact(x) - exact(y) / 2)
    assert flag.item() == spoiled
    guarded.check()


@examples(60)
@given(table=tables(2))
def test_l2norm_and_scale(device, table):
    guarded = Guarded()
    xs, outputs = lists_of(table, device, guarded)
    norms = apply(amp_C.multi_tensor_l2norm_scale, new_flag(device), [xs, outputs], 0.25, True)
    assert_norms(norms, xs)
    for x, output in zip(xs, outputs, strict=True):
        assert_close(output, exact(x) / 4)
    guarded.check()


@examples(10)
@given(count=evenly(400, 3000), longest=st.sampled_from([600, 40, 4]), dtype=dtypes, seed=seeds)
def test_more_tensors_than_one_launch_holds(device, count, longest, dtype, seed):
    torch.manual_seed(seed)
    lengths = torch.randint(longest, (count,)).tolist()
    x, output = torch.randn(2, sum(lengths)).to(device, dtype)
    lists = [list(flat.split(lengths)) for flat in (x, output)]
    norms = apply(amp_C.multi_tensor_l2norm_scale, new_flag(device), lists, 0.25, True)
    assert_norms(norms, x.cpu().split(lengths))
    assert_close(output, exact(x) / 4)


@examples(80)
@given(
    table=tables(2),
    name=st.sampled_from(["add_", "sub_", "mul_", "div_", "lerp_", "copy_", "abs_", "exp_"]),
    by_numbers=st.booleans(),
)
def test_arithmetic(device, table, name, by_numbers):
    guarded = Guarded()
    xs, others = lists_of(table, device, guarded)
    for other in others:  # keeps quotients within fp16
        other.masked_fill_(other.abs() < 0.01, 1)
    numbers = [0.375 * (i + 1) for i in range(len(xs))]
    usual = [numbers if by_numbers else others]
    arguments = {
        "abs_": [],
        "exp_": [],
        "copy_": [others],
        "lerp_": [others, numbers if by_numbers else 0.25],
    }
    test_foreach.check(name, xs, *arguments.get(name, usual))
    guarded.check()


@examples(60)
@given(
    table=dtypes.flatmap(lambda dtype: tables(1, st.just(dtype), shapes.filter(all))),
    max_norm=st.sampled_from([0.5, 50, 1e9]),
    norm_type=st.sampled_from([2, "inf"]),
)
def test_clipping(device, table, max_norm, norm_type):
    guarded = Guarded()
    check_clipping(*lists_of(table, device, guarded), max_norm, norm_type)
    guarded.check()


@examples(30)
@given(table=tables(1, dtypes.filter(lambda d: d != torch.float64)), use=st.sampled_from(USES))
def test_compact_moments(device, table, use):
    guarded = Guarded()
    check_against_exact_moments(*use, *lists_of(table, device, guarded))
    guarded.check()
