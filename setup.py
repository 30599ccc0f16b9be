"""The part of the packaging that has to be computed. The rest is in pyproject.toml."""

import sys
from pathlib import Path

from setuptools import find_namespace_packages, setup

from build_system import torch_requirement

if "sdist" in sys.argv:
    requirement, binary = torch_requirement.SUPPORTED, {}
else:
    requirement = torch_requirement.pin()
    from build_system import extension  # imports torch, which pin() has found

    binary = extension.setup_arguments()

setup(
    packages=find_namespace_packages(include=["apex", "apex.*"]),
    py_modules=sorted(path.stem for path in Path("toplevel").glob("*.py")),
    install_requires=[requirement],
    **binary,
)
