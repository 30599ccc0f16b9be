"""Processes on this machine that form a process group, and run a test's body as its ranks."""

import datetime
import functools
import multiprocessing
import os
import warnings
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
import torch.distributed as dist
from support import needs_gpu
from torch.distributed.device_mesh import init_device_mesh

# The device, the back end and the number of ranks. NCCL takes one rank per GPU.
TWO = pytest.param(("cpu", "gloo", 2), id="cpu-2")
FOUR = pytest.param(("cpu", "gloo", 4), id="cpu-4")
NCCL = pytest.param(("cuda", "nccl", 1), id="cuda-nccl", marks=needs_gpu)
FOUR_ON_A_GPU = pytest.param(("cuda", "gloo", 4), id="cuda-4", marks=needs_gpu)


def on(*kinds):
    return pytest.mark.parametrize("cluster", kinds, indirect=True)


def _join(device, backend, rank, size, store):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    if device == "cuda":
        torch.cuda.set_device(0)
    timeout = datetime.timedelta(seconds=60)
    dist.init_process_group(backend, f"file://{store}", timeout, size, rank)


def _call(body, *arguments):
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", module="apex")
        body(*arguments)


class Cluster:
    def __init__(self, device, backend, size, store):
        self.device = device
        context = multiprocessing.get_context("spawn")
        self.ranks = [
            ProcessPoolExecutor(1, context, _join, (device, backend, rank, size, store))
            for rank in range(size)
        ]

    def run(self, body, *arguments):
        """Calls body(device, *arguments) on every rank, with the same random numbers."""
        for future in [r.submit(_call, body, self.device, *arguments) for r in self.ranks]:
            future.result()

    def close(self):
        for rank in self.ranks:
            rank.submit(dist.destroy_process_group)
        for rank in self.ranks:
            rank.shutdown()


@functools.cache
def line(device):
    return init_device_mesh(device, (dist.get_world_size(),))


@functools.cache
def grid(device):
    size = dist.get_world_size()
    shape = (2, 2) if size == 4 else (size, 1)
    return init_device_mesh(device, shape, mesh_dim_names=("outer", "inner"))
