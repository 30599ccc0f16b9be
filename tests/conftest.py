import pytest
import torch
from cluster import Cluster
from support import needs_gpu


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
