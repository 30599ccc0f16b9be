"""What apex._C was built for. Importing this module fails unless that is the torch in use.

The record lies beside the extension and not in it: under another torch the extension may not
load at all, or load and then misread torch's structures.
"""

import json
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from typing import NamedTuple

import torch  # also loads the libraries that apex._C links against


class Build(NamedTuple):
    torch: str
    torch_cuda: str | None
    nvcc: str | None
    architectures: list[str]


def _name(version: str, cuda: str | None) -> str:
    # conda's builds for the CPU and for CUDA have the same version.
    return f"torch {version} ({f'CUDA {cuda}' if cuda else 'no CUDA'})"


def _load(package: Path) -> Build:
    record = (package / f"_C{EXTENSION_SUFFIXES[0]}").with_suffix(".json")
    if not record.exists():
        raise ImportError(
            f"{package} has not been built for this Python. If you installed apex-fused, leave "
            "its source folder, which hides the installed copy. To use this one, run `make build`."
        )
    build = Build(**json.loads(record.read_text()))
    built, running = (
        _name(build.torch, build.torch_cuda),
        _name(torch.__version__, torch.version.cuda),
    )
    if built != running:
        raise ImportError(
            f"apex-fused was built for {built}, but this is {running}. Rebuild it: in its source "
            "folder run `pip install .`, or `make build` if you use it in place."
        )
    return build


BUILD = _load(Path(__file__).parent)
