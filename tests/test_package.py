"""What shows only in a fresh process."""

import pickle
import re

import pytest
import torch
from support import ROOT, output_of, run_python

from apex.normalization import FusedRMSNorm
from examples.train_gpt import read_text


@pytest.mark.parametrize("module", ["amp_C", "fused_layer_norm_cuda", "xentropy_cuda"])
def test_imports_before_torch_and_leaves_cuda_alone(module):
    code = f"""
import {module}, apex, pickle, sys, torch
print(apex.optimizers.__name__, torch.cuda.is_initialized())
print(pickle.load(sys.stdin.buffer)(torch.tensor([2.0, -2.0])).round().tolist())
"""
    output = output_of("-c", code, input=pickle.dumps(FusedRMSNorm(2)))
    assert output.splitlines() == ["apex.optimizers False", "[1.0, -1.0]"]


@pytest.mark.parametrize(
    "name", ["apex.amp", "apex.parallel", "apex.transformer", "fused_adam_cuda"]
)
def test_what_is_not_implemented_is_absent(name):
    with pytest.raises(ModuleNotFoundError):
        __import__(name)


@pytest.mark.parametrize("capability", ["default", "avx2"])
def test_the_other_instruction_sets(capability):
    selection = "cpu and (conversions or every_dtype or l2norm or pair_of_dtypes)"
    files = ["tests/test_lists.py", "tests/test_optimizer_formulas.py", "tests/test_norms.py"]
    output = output_of(
        "-m", "pytest", "-q", "-k", selection, *files, ATEN_CPU_CAPABILITY=capability
    )
    assert " passed" in output


def test_the_example_trains_alike_with_and_without_apex(device, tmp_path):
    text = tmp_path / "text.txt"
    text.write_text("Zoë reads every line twice.\r\n" * 99, "utf-8-sig", newline="")
    output = output_of("examples/train_gpt.py", "--text", text, "--steps", "25", "--device", device)
    stock, fused = map(float, next(s for s in output.splitlines() if "loss" in s).split()[-2:])
    assert fused == pytest.approx(stock, abs=0.02)
    assert fused < 3  # from log(256) = 5.5


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_the_example_reads_a_text_however_it_was_saved(encoding, tmp_path):
    text = "\n".join(["The café serves a “naïve” résumé of Zürich, and we read every line."] * 20)
    (tmp_path / "text.txt").write_text(text, encoding, newline="\r\n")
    assert read_text(tmp_path / "text.txt") == text


def test_the_self_check():
    output = output_of("-m", "apex")
    assert f"torch           {torch.__version__}" in output
    assert "FusedAdam       agrees with torch on cpu" in output


def test_importing_under_another_torch_says_to_rebuild():
    result = run_python("-c", "import torch; torch.__version__ = '2.99.0'; import apex")
    assert b"but this is torch 2.99.0" in result.stderr
    assert b"Rebuild it" in result.stderr


def test_no_instruction_fetches_the_unrelated_apex_of_pypi():
    for path in (ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("apex/**/*.py")):
        for line in re.findall(r".*pip install apex(?![-\w]).*", path.read_text("utf-8")):
            assert "never" in line.lower(), path


def test_the_example_refuses_too_short_a_text(tmp_path):
    (tmp_path / "text.txt").write_text("Hello")
    result = run_python("examples/train_gpt.py", "--text", tmp_path / "text.txt")
    assert result.returncode == 1
    assert b"has 5 characters" in result.stderr
