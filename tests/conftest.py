import os

import pytest
import torch
from cluster import Cluster
from support import needs_gpu


def pytest_configure():
    if library := os.environ.get("CUDA_ALLOCATOR"):  # from `make sanitize`
        allocator = torch.cuda.memory.CUDAPluggableAllocator(library, "allocate", "release")
        torch.cuda.memory.change_current_allocator(allocator)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def running_clusters():
    clusters = {}
    yield clusters
    for cluster in clusters.values():
        cluster.close()


@pytest.fixture
def cluster(request, running_clusters, tmp_path_factory):
    if request.param not in running_clusters:
        store = tmp_path_factory.mktemp("cluster") / "store"
        running_clusters[request.param] = Cluster(*request.param, store)
    return running_clusters[request.param]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)
    torch.compiler.reset()
