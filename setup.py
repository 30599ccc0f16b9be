"""Builds the one extension module, apex._C. The rest of the packaging is in pyproject.toml."""

import os
import sys
from pathlib import Path

import torch
from setuptools import setup
from torch.utils.cpp_extension import CUDA_HOME, BuildExtension, CppExtension, CUDAExtension

CSRC = Path("csrc")
# Every GPU from Ampere on runs one of these, as machine code or through the PTX.
DEFAULT_ARCHITECTURES = "8.0;9.0+PTX"

# Without the last two, loops with a square root or a comparison do not vectorise. Neither changes
# a result.
CXX_FLAGS = ["-std=c++20", "-O3", "-g0", "-fvisibility=hidden", "-fopenmp"]
CXX_FLAGS += ["-fno-math-errno", "-fno-trapping-math"]
# Our CUB gets a namespace of its own, so that it cannot clash with the copy inside torch.
NVCC_FLAGS = ["-std=c++20", "-O3", "-DCUB_WRAPPED_NAMESPACE=apex_cub", "--threads=0"]
NVCC_FLAGS += ["-Xcompiler=-fvisibility=hidden", "-Xfatbin=-compress-all"]


def files(*patterns: str) -> list[str]:
    return sorted(str(path) for pattern in patterns for path in CSRC.rglob(pattern))


def builds_cuda() -> bool:
    if torch.version.cuda is None:
        reason = f"torch {torch.__version__} is not a CUDA build"
    elif CUDA_HOME is None or not Path(CUDA_HOME, "bin", "nvcc").exists():
        reason = f"there is no nvcc for CUDA {torch.version.cuda} on PATH or under CUDA_HOME"
    else:
        return True
    if Path("/dev/nvidiactl").exists() and os.environ.get("APEX_CPU_ONLY") != "1":
        sys.exit(
            f"apex-fused: this machine has an NVIDIA GPU, but {reason}. Install it and build "
            "again, or set APEX_CPU_ONLY=1 to build without GPU kernels."
        )
    print(f"apex-fused: building for the CPU only, since {reason}.", file=sys.stderr)
    return False


cuda = builds_cuda()
if cuda and not torch.cuda.is_available():
    os.environ.setdefault("TORCH_CUDA_ARCH_LIST", DEFAULT_ARCHITECTURES)

extension = (CUDAExtension if cuda else CppExtension)(
    "apex._C",
    sources=files("*.cpp", "*.cu") if cuda else files("*.cpp"),
    depends=files("*.h", "*.cuh"),
    include_dirs=[str(CSRC.resolve())],
    define_macros=[("APEX_WITH_CUDA", None)] if cuda else [],
    extra_compile_args={"cxx": CXX_FLAGS, "nvcc": NVCC_FLAGS},
    extra_link_args=["-fopenmp"],
)

setup(
    ext_modules=[extension],
    cmdclass={"build_ext": BuildExtension},
    # Objects built against one torch must never be linked into a module for another.
    options={"build": {"build_base": f"build/torch-{torch.__version__}"}},
)
