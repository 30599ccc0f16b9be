"""Helpers that know nothing of any one operation."""

import contextlib
import functools
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parent.parent
DATA = ROOT / "tests" / "data"
HALVES = [torch.float16, torch.bfloat16]
DTYPES = [torch.float32, *HALVES, torch.float64]

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
needs_torchscript = pytest.mark.skipif(
    not hasattr(torch.jit, "script"), reason="this torch has no TorchScript"
)


def each_dtype(name="dtype", dtypes=DTYPES):
    return pytest.mark.parametrize(name, dtypes, ids=lambda dtype: str(dtype).split(".")[1])


def exact(tensor):
    """An fp64 copy on the CPU, where every reference is computed."""
    return tensor.detach().to("cpu", torch.float64, copy=True)


def distance(actual, expected):
    """The relative error in the L2 norm."""
    return ((exact(actual) - exact(expected)).norm() / exact(expected).norm()).item()


def assert_close(actual, expected, operations=8, roundings=1, scale=None):
    """Allows the error that the dtypes explain, and no more.

    That is `roundings` to the result's dtype, plus `operations` roundings in the maths type
    (fp32, or fp64 for fp64) of values as large as `scale`, by default the largest expected one.
    """
    stored = torch.finfo(actual.dtype)
    math = torch.finfo(torch.promote_types(actual.dtype, torch.float32))
    expected = exact(expected)
    if scale is None:
        scale = expected.nan_to_num(0, 0, 0).abs().max().item() if expected.numel() else 0
    torch.testing.assert_close(
        exact(actual),
        expected,
        rtol=roundings * stored.eps / 2,
        atol=operations * math.eps / 2 * scale + stored.smallest_normal * stored.eps,
        equal_nan=True,
    )


def assert_same_bits(actual, expected):
    """Compares tensors, or dicts and lists of them, bit for bit."""
    if isinstance(expected, torch.Tensor):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        bits = [
            t.detach().cpu().flatten().contiguous().view(torch.uint8) for t in (actual, expected)
        ]
        assert torch.equal(*bits)
    elif isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            assert_same_bits(actual[key], expected[key])
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same_bits(*pair)
    else:
        assert actual == expected


def compiled_backward(loss):
    """The backward pass of an eager forward pass, under compiled autograd."""
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda: loss.backward(), backend="aot_eager")()


class Guarded:
    """Makes views at any offset into buffers whose other elements must not change."""

    SENTINEL = 777.0

    def __init__(self):
        self.margins = []

    def __call__(self, tensor, offset):
        buffer = tensor.new_full((offset + tensor.numel() + 16,), self.SENTINEL)
        view = buffer[offset:-16].view(tensor.shape).copy_(tensor.detach())
        self.watch(buffer[:offset], buffer[-16:])
        return view

    def watch(self, *margins):
        self.margins += [(margin, margin.clone()) for margin in margins if margin.numel()]

    def check(self):
        for now, before in self.margins:
            assert torch.equal(now, before)


# HUGE is a whole number of periods and 2^31 is not, so an index that wraps reads another value.
HUGE, PERIOD = 2**31 + 9, 11


def repeated(period):
    """HUGE elements on the GPU, for which one period can stand in a reference."""
    return period.cuda().repeat(HUGE // PERIOD)


def assert_repeats(actual, period, **tolerance):
    """Compares the first, the middle and the last periods."""
    ends = actual.view(-1, PERIOD)[[0, HUGE // PERIOD // 2, -2, -1]]
    assert_close(ends, period.expand(4, -1), **tolerance)


def new_flag(device, value=0):
    return torch.full((1,), value, dtype=torch.int32, device=device)


@functools.cache
def recordings(kind):
    """Inputs and results of NVIDIA apex; see data/README.md."""
    return torch.load(DATA / "nvidia-apex.pt", weights_only=True)[kind]


def copy_to(value, device):
    return torch.utils._pytree.tree_map_only(torch.Tensor, lambda t: t.to(device, copy=True), value)


def assert_agrees(actual, recorded, scale=1):
    """Against a recording, which has rounding errors of its own: 3e-5, or two 16-bit roundings."""
    tolerance = max(3e-5, torch.finfo(recorded.dtype).eps) if recorded.is_floating_point() else 0
    torch.testing.assert_close(
        actual.cpu(), recorded, rtol=tolerance, atol=tolerance * scale, equal_nan=True
    )


@contextlib.contextmanager
def forbid_sync():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def occupy_gpu():
    """Queues about 50 ms of work on the current stream."""
    torch.cuda._sleep(100_000_000)


def run_python(*arguments, input=None, **environment):
    path = os.pathsep.join([str(ROOT), str(ROOT / "toplevel"), *sys.path])
    environment = {**os.environ, "PYTHONPATH": path, **environment}
    return subprocess.run(
        [sys.executable, *arguments], input=input, env=environment, cwd=ROOT, capture_output=True
    )


def output_of(*arguments, **options):
    result = run_python(*arguments, **options)
    assert result.returncode == 0, (result.stdout + result.stderr).decode()
    return result.stdout.decode()
