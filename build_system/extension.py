"""Compiles the one extension module, apex._C, and records what it was compiled for."""

import json
import os
from pathlib import Path
from typing import Any

import torch
from setuptools import Extension
from torch.utils import cpp_extension

from build_system import toolkit

NAME = "apex._C"
CSRC = Path("csrc")
# Every GPU from Ampere on runs one of these, as machine code or through the PTX.
DEFAULT_ARCHITECTURES = "8.0;9.0+PTX"

# Without the last two, loops with a square root or a comparison do not vectorise. Neither changes
# a result.
CXX_FLAGS = ["-std=c++20", "-O3", "-g0", "-fvisibility=hidden", "-fopenmp"]
CXX_FLAGS += ["-fno-math-errno", "-fno-trapping-math"]
# A walk over thousands of tensors is mostly calls to small functions of Python and torch.
CXX_FLAGS += ["-fno-plt", "-fvisibility-inlines-hidden"]
# Our CUB gets a namespace of its own, so that it cannot clash with the copy inside torch.
NVCC_FLAGS = ["-std=c++20", "-O3", "-DCUB_WRAPPED_NAMESPACE=apex_cub", "--threads=0"]
NVCC_FLAGS += ["-Xcompiler=-fvisibility=hidden", "-Xfatbin=-compress-all"]


def setup_arguments() -> dict[str, Any]:
    has_gpu = torch.cuda.is_available() or Path("/dev/nvidiactl").exists()
    cuda = toolkit.choose(torch.version.cuda, cpp_extension.CUDA_HOME, has_gpu)
    extension = _cuda_extension(cuda) if cuda else _cpu_extension()

    class Build(cpp_extension.BuildExtension):
        def run(self) -> None:
            super().run()
            # Named after the module, since a checkout holds one for each Python version.
            Path(self.get_ext_fullpath(NAME)).with_suffix(".json").write_text(_record(cuda))

    return {
        "ext_modules": [extension],
        "cmdclass": {"build_ext": Build},
        "options": {
            # Objects built against one torch must never be linked into a module for another.
            "build": {"build_base": f"build/torch-{torch.__version__}"},
            # ninja knows what is up to date. setuptools sees dates only, and not a changed flag.
            "build_ext": {"force": True},
        },
    }


def _files(*patterns: str) -> list[str]:
    return sorted(str(path) for pattern in patterns for path in CSRC.rglob(pattern))


def _sources(*patterns: str) -> list[str]:
    """Most of a binding's compile time goes to torch's headers, so bindings/units/ joins them."""
    return [file for file in _files(*patterns) if Path(file).parent != CSRC / "bindings"]


def _common_options() -> dict[str, Any]:
    return {
        "depends": _files("*.h", "*.cuh"),
        "include_dirs": [str(CSRC.resolve())],
        "extra_compile_args": {"cxx": CXX_FLAGS, "nvcc": NVCC_FLAGS},
        "extra_link_args": ["-fopenmp"],
    }


def _cpu_extension() -> Extension:
    extension: Extension = cpp_extension.CppExtension(NAME, _sources("*.cpp"), **_common_options())
    return extension


def _cuda_extension(cuda: toolkit.Toolkit) -> Extension:
    cpp_extension.CUDA_HOME = str(cuda.home)  # the environment variable is read on import only
    if not torch.cuda.is_available():
        os.environ.setdefault("TORCH_CUDA_ARCH_LIST", DEFAULT_ARCHITECTURES)
    extension: Extension = cpp_extension.CUDAExtension(
        NAME,
        _sources("*.cpp", "*.cu"),
        define_macros=[("APEX_WITH_CUDA", None)],
        **_common_options(),
    )
    # NVIDIA's wheels have no libcudart.so link for -lcudart to find.
    extension.libraries.remove("cudart")
    extension.libraries.append(f":libcudart.so.{toolkit.major(cuda.version)}")
    return extension


def _record(cuda: toolkit.Toolkit | None) -> str:
    """What apex/_build.py reads."""
    flags = cpp_extension._get_cuda_arch_flags() if cuda else []
    return json.dumps(
        {
            "torch": torch.__version__,
            "torch_cuda": torch.version.cuda,
            "nvcc": cuda.version if cuda else None,
            "architectures": [flag.rpartition("code=")[2] for flag in flags],
        }
    )
