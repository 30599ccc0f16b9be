"""Reductions and losses on drawn shapes, layouts, dtypes and options."""

import math

import pytest
import test_argmax
import test_cross_entropy
import torch
from hypothesis import given
from hypothesis import strategies as st
from strategies import (
    WIDTHS,
    drawn,
    dtypes,
    evenly,
    examples,
    layouts,
    matrices,
    seeds,
    several,
    sizes,
)
from support import Guarded
from test_dot_and_smooth_l1 import check_dot, check_smooth_l1

each_team = pytest.mark.parametrize("team", WIDTHS)
reductions = st.sampled_from(["none", "mean", "sum"])
# Beside these, the largest and the smallest value of a row are usually tied.
rare_values = st.sampled_from([None, 0.0, math.nan, math.inf, -math.inf])


def check_argmax(device, data, shape):
    torch.manual_seed(data.draw(seeds))
    x, rare = (
        drawn(shape, device, data.draw(dtypes), data.draw(layouts), Guarded()),
        data.draw(rare_values),
    )
    if rare is not None:
        x.round_().clamp_(-3, 3).masked_fill_((torch.rand(shape) < 1 / max(shape)).to(device), rare)
    keepdim = data.draw(st.booleans())
    for dim in [None, *range(len(shape))]:
        test_argmax.check(x, dim, keepdim)


def check_cross_entropy(device, data, shape):
    torch.manual_seed(data.draw(seeds))
    ignored, guarded = data.draw(st.sampled_from([-100, 0])), Guarded()
    logits, target = test_cross_entropy.batch(*shape, "cpu", data.draw(dtypes), ignored)
    # Errors are held against the largest result, so one row must be wrong enough not to cancel.
    target[0], logits[0, -1] = shape[1] - 1, logits[0].min()
    test_cross_entropy.check(
        data.draw(layouts)(logits.to(device), guarded),
        data.draw(layouts)(
            target.to(device, data.draw(st.sampled_from([torch.long, torch.int]))), guarded
        ),
        ignore_index=ignored,
        reduction=data.draw(reductions),
        label_smoothing=data.draw(st.sampled_from([0, 0.1])),
    )
    guarded.check()


each_check = pytest.mark.parametrize("check", [check_argmax, check_cross_entropy])


@each_check
@each_team
@examples(70)
@given(data=st.data())
def test_a_few_rows(device, check, team, data):
    check(device, data, data.draw(matrices(WIDTHS[team], full=False)))


@each_check
@each_team
@examples(4)
@given(data=st.data())
def test_rows_that_fill_the_gpu(device, check, team, data):
    check(device, data, data.draw(matrices(WIDTHS[team], full=True)))


@examples(50)
@given(data=st.data(), outer=evenly(1, 5), shape=matrices(WIDTHS["thread"] | WIDTHS["warp"], False))
def test_argmax_along_a_middle_axis(device, data, outer, shape):
    check_argmax(device, data, (outer, *shape))


@examples(80)
@given(size=sizes, dtypes=several(dtypes, 2), layouts=several(layouts, 2), seed=seeds)
def test_dot(device, size, dtypes, layouts, seed):
    torch.manual_seed(seed)
    check_dot(
        *(drawn(size, device, *pair, Guarded()) for pair in zip(dtypes, layouts, strict=True))
    )


@examples(100)
@given(
    shape=st.tuples(evenly(1, 3), sizes).filter(lambda s: math.prod(s) < 50_000),  # sums fit fp16
    dtypes=several(dtypes, 2),
    layouts=several(layouts, 2),
    needs_grad=st.sampled_from([(True, True), (True, False), (False, True)]),
    reduction=reductions,
    beta=st.sampled_from([1.0, 0.25, 0]),
    seed=seeds,
)
def test_smooth_l1(device, shape, dtypes, layouts, needs_grad, reduction, beta, seed):
    torch.manual_seed(seed)
    inputs = [drawn(shape, device, *pair, Guarded()) for pair in zip(dtypes, layouts, strict=True)]
    check_smooth_l1(inputs, needs_grad, reduction=reduction, beta=beta)
