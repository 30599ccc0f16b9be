"""What the norm kernels assume of their launch configuration, checked without a GPU."""

import itertools

import pytest

from apex import _C

# Multiprocessors, the most shared memory in a block, and whether there are clusters.
GPUS = {"H100": (132, 232448, True), "A100": (108, 166912, False), "L4": (58, 101376, False)}
WIDTHS = [*range(1, 300), *(2**k + d for k in range(9, 22) for d in (-7, 0, 1, 8, 2 ** (k - 1)))]


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("element_bytes", [2, 4, 8])
@pytest.mark.parametrize("residual", [False, True])
def test_every_layout_can_run_and_covers_its_rows(gpu, element_bytes, residual):
    _, shared_bytes, has_clusters = GPUS[gpu]
    lanes = 16 // element_bytes
    for rows, width in itertools.product([1, 7, 133, 5000, 2**20 + 1], WIDTHS):
        forward, backward = _C.norm_layouts(rows, width, element_bytes, residual, *GPUS[gpu])
        shift = max(row * width % lanes for row in range(lanes))
        for layout in (forward, backward):
            threads = layout.team_threads * layout.teams_per_block
            assert threads % 32 == 0
            assert threads <= 512
            assert layout.team_threads % 32 == 0 or 32 % layout.team_threads == 0
            assert layout.slices * layout.team_threads * layout.packs * lanes >= width + shift
            assert layout.slices == 1 or (layout.teams_per_block == 1 and threads > 32)
            assert layout.clustered == (has_clusters and 1 < layout.slices <= 16)
            assert layout.shared_bytes + 2048 <= shared_bytes

        assert forward.row_blocks * forward.teams_per_block >= rows
        assert forward.team_threads <= 32 or forward.teams_per_block == 1
        assert forward.packs in ((2, 4) if residual else (2, 4, 5, 8))
        for block in (0, backward.row_blocks - 1):
            step = backward.first_row_and_step(block)[1] * backward.teams_per_block
            assert step >= rows or step * width % lanes == 0
        assert (backward.row_blocks - 1) * backward.teams_per_block < rows
        elements = backward.team_threads * backward.teams_per_block * backward.packs * lanes
        assert backward.shared_bytes >= 2 * elements * max(element_bytes, 4)


@pytest.mark.parametrize("width", [50257, 50258, 50260, 50264])
@pytest.mark.parametrize("rows", [1, 7, 16, 17, 100, 671, 5000])
def test_blocks_of_wide_rows_take_each_row_once_and_only_rows_that_start_alike(rows, width):
    for multiprocessors in range(1, 200):
        layout = _C.norm_layouts(rows, width, 2, False, multiprocessors, 232448, False)[1]
        runs = [layout.first_row_and_step(block) for block in range(layout.row_blocks)]
        taken = [range(first, rows, step) for first, step in runs]
        assert sorted(itertools.chain(*taken)) == list(range(rows))
        assert all(len({row * width % 8 for row in run}) == 1 for run in taken)


def test_a_second_wave_of_wide_ragged_rows_fills_the_gpu():
    # Ninety multiprocessors hold fifteen such rows, but their classes must come in eights.
    few, many = (
        _C.norm_layouts(rows, 50257, 2, False, 90, 232448, False)[1] for rows in (16, 5000)
    )
    assert many.slices == 6
    steps = [many.first_row_and_step(block)[1] for block in range(many.row_blocks)]
    assert steps == [16] * 15 + [16 * 15] * 15
    assert few.row_blocks == 8


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("element_bytes", [2, 4])
@pytest.mark.parametrize(("backward", "tiles"), [(False, 3), (False, 6), (True, 5), (True, 8)])
def test_every_tile_can_run_and_covers_its_rows(gpu, element_bytes, backward, tiles):
    for rows, width in itertools.product([1, 7, 5000, 2**31 + 1], range(1, 600)):
        layout = _C.tiled_norm_layout(
            rows, width, element_bytes, backward, tiles * element_bytes, *GPUS[gpu]
        )
        if layout is None:
            assert width * element_bytes % 16 == 0 or not 9 <= width <= 512 or gpu != "H100"
            continue
        teams, size = layout.teams_per_block, layout.teams_per_block * width
        assert layout.team_threads * teams in (128, 256)
        assert layout.team_threads * layout.packs >= width
        assert size * 2 % 16 == 0
        assert teams % layout.row_spacing == 0
        assert 0 <= (layout.row_blocks - 1) * teams < rows
        needed = max(tiles * -(-size * element_bytes // 128) * 128, backward * 8 * size)
        assert needed <= layout.shared_bytes <= GPUS[gpu][1] - 2048


@pytest.mark.parametrize("width", [10001, 10240, 12288, 20480])
def test_wide_rows_are_cut_finer_than_a_block_needs_to_have_more_in_flight(width):
    backward = _C.norm_layouts(10000, width, 2, False, *GPUS["H100"])[1]
    fewest_slices = -(-width // (512 * 2 * 8))
    assert fewest_slices < backward.slices <= 8
    assert backward.row_blocks > GPUS["H100"][0] // fewest_slices
