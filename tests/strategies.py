"""What the drawn tests share: their settings, and the shapes and layouts where kernels change path.

They repeat the same examples in every run, and report a failure as it was drawn. DRAWS=20 runs
twenty times as many, new ones each time, and shrinks a failure to its smallest form.
DRAWS=0.1 runs a tenth.
"""

import math
import os
from dataclasses import dataclass

import torch
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from support import DTYPES

DRAWS = float(os.environ.get("DRAWS", "1"))


def examples(count, **options):
    return settings(
        max_examples=math.ceil(count * DRAWS),
        derandomize=DRAWS <= 1,
        phases=[Phase.generate, Phase.shrink] if DRAWS > 1 else [Phase.generate],
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
        **options,
    )


def evenly(first, last):
    """Hypothesis's own integers crowd near zero and the ends."""
    return st.sampled_from(range(first, last + 1))


def around(centres):
    """One over or under, ragged, and with whole packs over."""
    return st.builds(
        int.__add__, st.sampled_from(centres), st.sampled_from([1, 0, -1, 8, 2, 3, 4, 7, 9, 16, -8])
    )


dtypes = st.sampled_from(DTYPES)
seeds = st.integers(0, 2**16)

# The widths of rows, by what takes a row on the GPU.
WIDTHS = {
    "thread": evenly(1, 200),  # up to 400 bytes in 16 bits
    "warp": around([16, 32, 64, 128, 256, 512, 768, 1024]) | evenly(200, 1100),
    "block": around([1536, 2048, 3072, 4096, 5120, 6144, 8192]) | evenly(1100, 8300),
    "blocks": around([12288, 16384, 24576, 32768, 40000, 65536, 131072]) | evenly(8300, 40000),
}

# A chunk of a list op is 512 to 4096 elements on the GPU, and 16384 on the CPU.
sizes = evenly(0, 70) | around([512, 1024, 2048, 4096, 8192, 16384, 32768]) | evenly(70, 20000)


@st.composite
def matrices(draw, widths, full):
    """A `full` one outlasts the resident grid of an H100, so that its blocks take several rows."""
    width = draw(widths)
    if full:
        return draw(evenly(2_300_000, 3_400_000)) // width, width
    return draw(evenly(1, 9) | evenly(1, max(100_000 // width, 1))), width


@dataclass(frozen=True)
class Layout:
    offset: int = 0
    padding: int = 0  # after each row
    step: int = 1
    transposed: bool = False

    def __call__(self, tensor, guarded):
        """A copy in this layout, with sentinels before, between and after its elements."""
        order = list(range(tensor.dim()))[:: -1 if self.transposed else 1]
        *rows, width = tensor.permute(order).shape
        end = width * self.step
        wide = guarded(tensor.new_full((*rows, end + self.padding), guarded.SENTINEL), self.offset)
        guarded.watch(
            wide[..., end:], *(wide[..., i : end : self.step] for i in range(1, self.step))
        )
        return wide[..., : end : self.step].permute(order).copy_(tensor)


DENSE = Layout()
# Most draws are of the layouts that kernels read in place, since the others are copied first.
_offsets = st.sampled_from([0, 1, 2, 3, 4, 5, 7, 8, 64])
_paddings = st.sampled_from([0, 1, 3, 4, 8, 64])
layouts = st.one_of(
    st.just(DENSE),
    st.builds(Layout, _offsets),
    st.builds(Layout, _offsets, _paddings),
    st.builds(Layout, _offsets, _paddings, st.sampled_from([1, 2]), st.booleans()),
)


def several(strategy, count):
    """As often all alike, which is what gets the fast paths, as each on its own."""
    return strategy.map(lambda value: (value,) * count) | st.tuples(*[strategy] * count)


def drawn(shape, device, dtype, layout, guarded):
    """The same values on every device."""
    return layout(
        torch.randn(shape, dtype=torch.promote_types(dtype, torch.float32)).to(device, dtype),
        guarded,
    )
