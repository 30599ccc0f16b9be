"""Chooses the CUDA toolkit to compile with, or none."""

import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

WHEELS = "cuda-toolkit[nvcc,crt,nvvm,cccl,cudart]"
# The compiler wheel of CUDA 12 has ptxas, but no nvcc.
_FIRST_MAJOR_IN_WHEELS = 13


class Toolkit(NamedTuple):
    home: Path
    version: str


def major(version: str) -> int:
    return int(version.partition(".")[0])


def from_pypi() -> bool:
    return os.environ.get("APEX_PYPI_NVCC") == "1"


def wheels_for(torch_cuda: str | None) -> str:
    """The requirement that brings the nvcc of torch's CUDA version."""
    if torch_cuda is None or major(torch_cuda) < _FIRST_MAJOR_IN_WHEELS:
        sys.exit(
            f"apex-fused: APEX_PYPI_NVCC=1 needs a torch for CUDA {_FIRST_MAJOR_IN_WHEELS} or "
            f"later, since PyPI has no older nvcc, but torch.version.cuda is {torch_cuda}."
        )
    return f"{WHEELS}=={torch_cuda}.*"


def choose(torch_cuda: str | None, cuda_home: str | None, has_gpu: bool) -> Toolkit | None:
    """Returns None for a build without GPU kernels, and exits where that would be a surprise."""
    if os.environ.get("APEX_CPU_ONLY") == "1":
        return None
    if from_pypi():
        cuda_home = _home_of_wheels(torch_cuda)

    if torch_cuda is None:
        problem, remedy = "torch is not a CUDA build", "Install one that is"
    elif cuda_home is None or not Path(cuda_home, "bin", "nvcc").exists():
        problem, remedy = "there is no nvcc on PATH or under CUDA_HOME", _remedy(torch_cuda)
    else:
        found = _describe(Path(cuda_home))
        if major(found.version) == major(torch_cuda):
            return found
        problem = f"the nvcc in {cuda_home} is for CUDA {found.version}, and torch for {torch_cuda}"
        sys.exit(_refusal(problem, _remedy(torch_cuda)))

    if has_gpu:
        sys.exit(_refusal(f"this machine has a GPU, but {problem}", remedy))
    print(f"apex-fused: building for the CPU only, since {problem}.", file=sys.stderr)
    return None


def _home_of_wheels(torch_cuda: str | None) -> str:
    requirement = wheels_for(torch_cuda)
    try:
        files = metadata.files("nvidia-cuda-nvcc") or []
    except metadata.PackageNotFoundError:
        sys.exit(f"apex-fused: without build isolation, first run `pip install '{requirement}'`.")
    nvcc = next(file for file in files if file.match("bin/nvcc"))
    return str(Path(nvcc.locate()).parent.parent)


def _describe(home: Path) -> Toolkit:
    banner = subprocess.check_output([home / "bin" / "nvcc", "--version"], text=True)
    return Toolkit(home, banner.partition("release ")[2].partition(",")[0])


def _remedy(torch_cuda: str) -> str:
    own = f"Set CUDA_HOME to a CUDA {major(torch_cuda)} toolkit"
    if major(torch_cuda) < _FIRST_MAJOR_IN_WHEELS:
        return own
    return f"{own}, or use NVIDIA's compiler wheels with `APEX_PYPI_NVCC=1 pip install .`"


def _refusal(problem: str, remedy: str) -> str:
    return f"apex-fused: {problem}. {remedy}. To build without GPU kernels, set APEX_CPU_ONLY=1."
