"""The PEP 517 back end: setuptools' own, but building against the torch that the user has.

Naming that torch as a build requirement would download gigabytes again, and fail for every
version that is not on PyPI (2.11.0+cpu, a nightly, a source build).
"""

import json
import site
import subprocess
import sys
from importlib.util import find_spec

from setuptools.build_meta import (
    build_editable,
    build_sdist,
    build_wheel,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

from build_system import toolkit, torch_requirement

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]


def _reveal_user_packages() -> bool:
    """Puts the packages that pip hid behind the build's own. Returns whether it hid any.

    pip isolates a build by running the user's interpreter with PYTHONPATH and PYTHONNOUSERSITE
    set, which -E ignores. Other front ends run another interpreter, which knows nothing of them.
    """
    code = "import json, sys; print(json.dumps(sys.path[1:]))"
    output = subprocess.check_output([sys.executable, "-E", "-c", code], text=True)
    hidden = [folder for folder in json.loads(output.splitlines()[-1]) if folder not in sys.path]
    for folder in hidden:
        site.addsitedir(folder)  # runs .pth files too, which an editable torch needs
    return bool(hidden)


# Each hook runs in a process of its own, which imports this module first.
_ISOLATED_BY_PIP = _reveal_user_packages()


def get_requires_for_build_wheel(config_settings: object = None) -> list[str]:
    if _ISOLATED_BY_PIP and find_spec("torch") is None:
        # torch pins cuda-toolkit, so the resolver picks the compiler that matches.
        return [torch_requirement.SUPPORTED, *([toolkit.WHEELS] if toolkit.from_pypi() else [])]
    torch_requirement.pin()  # stops here unless there is a torch to build against
    if not toolkit.from_pypi():
        return []
    import torch

    return [toolkit.wheels_for(torch.version.cuda)]


get_requires_for_build_editable = get_requires_for_build_wheel
