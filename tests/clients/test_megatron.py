"""Megatron-Core with its local spec, in one process where apex imports and one where it cannot."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from comparison import assert_as_accurate
from support import distance, needs_gpu, output_of

# Megatron puts its buffers and random state on the GPU.
pytestmark = [
    needs_gpu,
    pytest.mark.skipif(sys.version_info < (3, 12), reason="Megatron-Core needs Python 3.12"),
]

CODE = """
import sys
sys.path.insert(0, "tests/clients")
sys.modules.update(dict.fromkeys(sys.argv[2:]))  # None makes an import fail
import megatron_gpt
megatron_gpt.main(sys.argv[1])
"""
# Compiling Megatron's own activations and loss would take longer than all the rest.
ENVIRONMENT = dict(TORCHDYNAMO_DISABLE="1", GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    def run(folder, hidden):
        output_of("-c", CODE, folder, *hidden, **ENVIRONMENT)
        return torch.load(folder / "results.pt")

    folders = [tmp_path_factory.mktemp(name) for name in ("apex", "torch")]
    with ThreadPoolExecutor() as pool:
        return list(pool.map(run, folders, [[], ["apex", "amp_C"]]))


each_recipe = pytest.mark.parametrize("recipe", ["adam", "sgd", "bf16", "distributed"])


@each_recipe
def test_picks_our_optimizer_and_norm(runs, recipe):
    ours, stock = (results[recipe] for results in runs)
    assert (ours["optimizer"].split(".")[0], ours["norm"]) == ("apex", "FusedLayerNorm")
    assert (stock["optimizer"].split(".")[0], stock["norm"]) == ("torch", "LayerNorm")


@pytest.mark.parametrize("recipe", ["adam", "sgd"])
def test_fp32(runs, recipe):
    ours, stock = (results[recipe] for results in runs)
    assert ours["log"][-1, 0] < ours["log"][0, 0]
    assert ours["log"][0, 1] > 0.5, "nothing was clipped"
    torch.testing.assert_close(ours["log"], stock["log"], rtol=1e-4, atol=0)
    assert distance(ours["change"], stock["change"]) < 1e-3


@pytest.mark.parametrize("recipe", ["bf16", "distributed"])
def test_bf16(runs, recipe):
    ours, stock = (results[recipe] for results in runs)
    truth = runs[1]["adam"]
    assert_as_accurate(ours["change"], stock["change"], truth["change"])


@each_recipe
def test_resumes(runs, recipe):
    ours = runs[0][recipe]
    assert distance(ours["resumed"], ours["change"]) < 1e-5
