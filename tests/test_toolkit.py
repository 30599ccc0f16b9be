"""Which CUDA toolkit a build chooses."""

import pytest

from build_system import toolkit


@pytest.fixture(autouse=True)
def no_options(monkeypatch):
    for name in ("APEX_CPU_ONLY", "APEX_PYPI_NVCC"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def cuda_13_0(tmp_path):
    nvcc = tmp_path / "bin" / "nvcc"
    nvcc.parent.mkdir()
    nvcc.write_text("#!/bin/sh\necho Cuda compilation tools, release 13.0, V13.0.88\n")
    nvcc.chmod(0o755)
    return str(tmp_path)


def test_a_minor_mismatch_builds_and_a_major_one_does_not(cuda_13_0):
    assert toolkit.choose("13.2", cuda_13_0, True).version == "13.0"
    with pytest.raises(SystemExit, match="Set CUDA_HOME to a CUDA 12 toolkit"):
        toolkit.choose("12.8", cuda_13_0, False)


@pytest.mark.parametrize(
    ("torch_cuda", "remedy"), [(None, "not a CUDA build"), ("13.0", "APEX_PYPI_NVCC=1 pip install")]
)
def test_a_machine_with_a_gpu_gets_no_kernel_less_build_unasked(torch_cuda, remedy, monkeypatch):
    assert toolkit.choose(torch_cuda, None, False) is None
    with pytest.raises(SystemExit, match=remedy):
        toolkit.choose(torch_cuda, None, True)
    monkeypatch.setenv("APEX_CPU_ONLY", "1")
    assert toolkit.choose(torch_cuda, None, True) is None
