"""Both norms, forward and backward, on drawn shapes, layouts, dtypes and options."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from strategies import WIDTHS, drawn, dtypes, examples, layouts, matrices, seeds, several
from support import HALVES, Guarded, assert_same_bits
from test_norms import check, random_norm

from apex.normalization import FusedLayerNorm, FusedRMSNorm

FORMS = [
    (FusedLayerNorm, {}),
    (FusedRMSNorm, {}),
    (FusedLayerNorm, dict(bias=False)),
    (FusedLayerNorm, dict(elementwise_affine=False)),
    (FusedRMSNorm, dict(elementwise_affine=False)),
    (FusedRMSNorm, dict(zero_centered_gamma=True)),
]
cases = st.fixed_dictionaries(
    dict(
        form=st.sampled_from(FORMS),
        variant=st.sampled_from(["plain", "residual", "memory_efficient"]),
        dtypes=several(dtypes, 3),
        layouts=several(layouts, 4),
        seed=seeds,
    )
)


def check_case(device, shape, form, variant, dtypes, layouts, seed):
    torch.manual_seed(seed)
    (cls, options), guarded = form, Guarded()
    rows, width = shape
    # A large eps keeps rows whose few values nearly agree well conditioned. And the sums down so
    # few columns may all cancel, and then do not show how large they were on the way.
    eps, sum_scale = (0.5, 4 * rows**0.5) if width < 16 else (1e-5, None)
    module = random_norm(cls, width, device, dtypes[0], eps=eps, **options)
    # Gradients that are formed from a 16-bit output have its rounding errors.
    module.memory_efficient = variant == "memory_efficient" and not {*dtypes[:2]} & {*HALVES}
    for p in module.parameters():
        p.data = layouts[0](p.data, guarded)
    inputs = [
        drawn(shape, device, dtypes[k], layouts[k], guarded)
        for k in range(1, 2 + (variant == "residual"))
    ]
    outputs = check(
        module, *inputs, arrange=lambda dy: layouts[3](dy, guarded), sum_scale=sum_scale
    )
    if variant == "residual":
        assert_same_bits(outputs[1], inputs[0] + inputs[1])
    guarded.check()


@pytest.mark.parametrize("team", WIDTHS)
@examples(110)
@given(data=st.data(), case=cases)
def test_a_few_rows(device, team, data, case):
    check_case(device, data.draw(matrices(WIDTHS[team], full=False)), **case)


@pytest.mark.parametrize("team", WIDTHS)
@examples(5)
@given(data=st.data(), case=cases)
def test_rows_that_fill_the_gpu(device, team, data, case):
    check_case(device, data.draw(matrices(WIDTHS[team], full=True)), **case)
