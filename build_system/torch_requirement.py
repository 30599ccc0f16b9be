"""Which torch a source tree accepts, and which one a built wheel does."""

import sys
from importlib import metadata

_OLDEST = (2, 11)
SUPPORTED = "torch>={}.{}".format(*_OLDEST)

_NO_TORCH = """\
apex-fused: this build cannot see a torch, and must be compiled against the one you will run.
Install torch, setuptools>=77 and ninja, then build without isolation:
    pip install --no-build-isolation SOURCE
    uv pip install --no-build-isolation SOURCE
    python -m build --no-isolation
SOURCE is the folder, URL or sdist that you gave."""


def pin() -> str:
    """The installed torch, exactly: its C++ ABI may change with any release."""
    try:
        # Not torch.__version__, which on PyPI has a +cu suffix that pip knows nothing of.
        version = metadata.version("torch")
    except metadata.PackageNotFoundError:
        sys.exit(_NO_TORCH)
    if tuple(map(int, version.split(".")[:2])) < _OLDEST:
        sys.exit(f"apex-fused needs {SUPPORTED}, but torch {version} is installed. Upgrade it.")
    return f"torch=={version}"
