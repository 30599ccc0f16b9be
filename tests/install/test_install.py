"""Each way to install, in a new environment outside the checkout. Every test compiles it all."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


class Environment:
    def __init__(self, folder, has_torch=True):
        self.folder = folder
        self.python = folder / "venv" / "bin" / "python"
        subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)
        if has_torch:  # this one's, which spares a download
            (site,) = folder.glob("venv/lib/python*/site-packages")
            (site / "torch.pth").write_text(sysconfig.get_path("purelib"))

    def attempt(self, *arguments, **variables):
        inherited = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}
        return subprocess.run(
            [self.python, *arguments],
            cwd=self.folder,
            env={"APEX_CPU_ONLY": "1", **inherited, **variables},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def run(self, *arguments, **variables):
        result = self.attempt(*arguments, **variables)
        assert result.returncode == 0, result.stdout[-4000:]
        return result.stdout

    def check(self):
        """Returns what the self-check printed."""
        example = [ROOT / "examples" / "train_gpt.py", "--steps", "2", "--device", "cpu"]
        assert "step time" in self.run(*example)
        code = "import amp_C, apex.contrib.xentropy; from importlib.metadata import *\n"
        code += "print(amp_C.__file__, requires('apex-fused') == ['torch==' + version('torch')])"
        location, pinned = self.run("-W", "ignore", "-c", code).split()
        assert (Path(location).is_relative_to(self.folder), pinned) == (True, "True")
        return self.attempt("-m", "apex").stdout


@pytest.fixture
def source(tmp_path):
    """A repository with this checkout's files as they are now."""
    folder = tmp_path / "source"
    listing = subprocess.check_output(["git", "ls-files", "-co", "--exclude-standard"], cwd=ROOT)
    for name in listing.decode().splitlines():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Copy"]):
        subprocess.run(["git", *command], cwd=folder, check=True, capture_output=True)
    return folder


@pytest.mark.parametrize("form", ["folder", "unisolated", "git", "sdist", "wheel"])
def test_builds_for_the_torch_that_is_there(form, source, tmp_path):
    environment, dist = Environment(tmp_path), tmp_path / "dist"
    target = {"git": [f"git+file://{source}"], "unisolated": ["--no-build-isolation", source]}
    if form in ("unisolated", "sdist"):
        environment.run("-m", "pip", "install", "setuptools>=77", "ninja", "build")
    if form == "sdist":
        environment.run("-m", "build", "--sdist", "--outdir", dist, source)
    if form == "wheel":
        environment.run("-m", "pip", "wheel", "--no-deps", "--wheel-dir", dist, source)
    environment.run("-m", "pip", "install", *target.get(form, list(dist.glob("*")) or [source]))
    assert "FusedLayerNorm  agrees with torch on cpu" in environment.check()
    assert not list(tmp_path.glob("venv/lib/python*/site-packages/torch"))


def test_brings_torch_and_nvcc_where_there_is_neither(source, tmp_path):
    environment = Environment(tmp_path, has_torch=False)
    variables = dict(APEX_CPU_ONLY="0", APEX_PYPI_NVCC="1", TORCH_CUDA_ARCH_LIST="8.0")
    environment.run("-m", "pip", "install", source, **variables, CUDA_HOME=str(tmp_path / "none"))
    assert "architectures   sm_80" in environment.check()


def test_a_front_end_that_hides_torch_is_told_what_works(source, tmp_path):
    environment = Environment(tmp_path)
    environment.run("-m", "pip", "install", "build")
    result = environment.attempt("-m", "build", "--wheel", source)
    assert result.returncode != 0
    assert "python -m build --no-isolation" in result.stdout
