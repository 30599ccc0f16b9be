"""Makes torch run out of memory at a chosen point."""

import contextlib
import ctypes
import functools
import os
import subprocess
import tempfile
from pathlib import Path

import torch
from support import ROOT

# torch's CUDA allocator serves requests up to SMALL from a pool of their own, in whole BLOCKs.
BLOCK, SMALL = 512, 2**20


@functools.cache
def failing_allocator():
    torch_folder = Path(torch.__file__).parent
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder) / "failing_allocator.so"
        command = [*os.environ.get("CXX", "c++").split(), "-std=c++20", "-shared", "-fPIC"]
        command += [ROOT / "tests" / "failing_allocator.cpp", "-o", library]
        command += [f"-I{torch_folder / 'include'}", f"-L{torch_folder / 'lib'}", "-lc10"]
        subprocess.run(command, check=True)
        return ctypes.CDLL(str(library))


@contextlib.contextmanager
def scarce_on_the_cpu(allowance):
    failing_allocator().fail_after(allowance)
    try:
        yield
    finally:
        failing_allocator().stop_failing()


def gpu_bytes(count):
    return torch.empty(count, dtype=torch.uint8, device="cuda")


def free_small_bytes():
    """The sizes of the cached blocks that could serve a small request on this stream."""
    return [
        block["size"]
        for segment in torch.cuda.memory_snapshot()
        if segment["segment_type"] == "small"
        and segment["stream"] == torch.cuda.current_stream().cuda_stream
        and tuple(segment["segment_pool_id"]) == (0, 0)
        for block in segment["blocks"]
        if block["state"] == "inactive"
    ]


@contextlib.contextmanager
def scarce_on_the_gpu(allowance):
    spare = gpu_bytes(allowance * BLOCK)
    # The limit only stops the cache from growing, so what is free in it has to be taken.
    # A request gets the smallest block that fits, so in this order each plug meets its own.
    plugs = [
        gpu_bytes(min(size - taken, SMALL))
        for size in sorted(free_small_bytes())
        for taken in range(0, size, SMALL)
    ]
    assert not free_small_bytes()
    del spare
    usual = torch.cuda.get_per_process_memory_fraction()
    torch.cuda.set_per_process_memory_fraction(0.0)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(usual)
        plugs.clear()


def runs_out(call, device, allowance):
    """Whether `call` fails with `allowance` allocations on the CPU, or free BLOCKs on the GPU."""
    with (scarce_on_the_cpu if device == "cpu" else scarce_on_the_gpu)(allowance):
        try:
            call()
        except torch.OutOfMemoryError:
            return True
    return False
