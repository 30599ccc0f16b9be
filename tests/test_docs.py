"""The manual: its samples run, its reference matches the code, and its links resolve."""

import functools
import importlib
import inspect
import re
import runpy
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
from support import ROOT, needs_gpu
from torch import nn
from torch.optim.optimizer import required

import apex

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCED = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
# The first pattern that a sample matches says what it needs.
NEEDS = {
    "client": r"(from|import) (transformers|timm|lightning|megatron)\b",
    "ranks": r"torch\.distributed|DistributedDataParallel",
    "cuda": r"torch\.cuda\.|\"cuda\"",
    "nothing": "",
}


class Sample(NamedTuple):
    page: str
    line: int
    code: str

    def __str__(self):
        return f"{self.page}:{self.line}"

    @property
    def need(self):
        return next(need for need, pattern in NEEDS.items() if re.search(pattern, self.code))

    def run(self, **names):
        """Returns the sample's variables. A traceback shows the line of the page."""
        names.update(torch=torch, apex=apex)
        exec(compile("\n" * self.line + self.code, ROOT / self.page, "exec"), names)
        return names


def samples(need):
    for page in PAGES:
        text = page.read_text("utf-8")
        for block in FENCED.finditer(text):
            line = text.count("\n", 0, block.start(3))
            code = re.sub(f"(?m)^{block[1]}", "", block[3])
            sample = Sample(str(page.relative_to(ROOT)), line, code)
            if block[2] in ("python", "py") and sample.need == need:
                yield sample


def each_sample(need):
    return pytest.mark.parametrize("sample", list(samples(need)), ids=str)


def run_with_a_model(device, sample):
    """Gives the names that docs/reference.md promises, and trains with the sample's optimizer."""
    model = nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32), nn.Linear(32, 8)).to(device)
    x = torch.randn(4, 16, device=device)
    names = sample.run(device=device, model=model, x=x)
    if "optimizer" in names:
        before = [param.detach().clone() for param in model.parameters()]
        names["optimizer"].zero_grad()
        names["model"](x).square().mean().backward()
        names["optimizer"].step()
        for param, old in zip(model.parameters(), before, strict=True):
            assert param.isfinite().all()
            assert not torch.equal(param, old)
    if device == "cuda":
        torch.cuda.synchronize()


@each_sample("nothing")
def test_a_sample_runs(device, sample):
    run_with_a_model(device, sample)


@needs_gpu
@each_sample("cuda")
def test_a_cuda_sample_runs(sample):
    run_with_a_model("cuda", sample)


@pytest.fixture
def one_rank(monkeypatch):
    """In this process, since starting a cluster would take longer than the rest of the file."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@each_sample("ranks")
@pytest.mark.usefixtures("one_rank")
def test_a_distributed_sample_runs(device, sample):
    run_with_a_model(device, sample)


@each_sample("client")
def test_a_client_sample_compiles(sample):
    """clients/test_transformers_docs.py runs these."""
    compile(sample.code, str(sample), "exec")


def prose(page):
    return FENCED.sub("", page.read_text("utf-8"))


def reference_entries():
    """Each code span in a table's first column, as (module, dotted name, "(parameters)" or "")."""
    for section in prose(ROOT / "docs" / "reference.md").split("\n## ")[1:]:
        module = section.partition("\n")[0]
        for cell in re.findall(r"(?m)^\| (`.*?) \|", section):
            for name, parameters in re.findall(r"`([\w.]+)([^`]*)`", cell):
                yield module, name, parameters


ENTRIES = list(reference_entries())
# The scaler's arguments are torch's, which may differ between releases. The applier is an instance.
WITHOUT_A_SIGNATURE = {"FusedGradScaler", "multi_tensor_applier"}


def look_up(module, name):
    return functools.reduce(getattr, name.split("."), importlib.import_module(module))


def public_modules():
    for root, pattern in ((ROOT, "apex/**/*.py"), (ROOT / "toplevel", "*.py")):
        for path in sorted(root.glob(pattern)):
            parts = [p for p in path.relative_to(root).with_suffix("").parts if p != "__init__"]
            if not any(part.startswith("_") for part in parts):
                yield ".".join(parts)


def public_names(module):
    if hasattr(module, "__all__"):
        return [name for name in module.__all__ if not inspect.ismodule(getattr(module, name))]
    return [
        name
        for name, value in vars(module).items()
        if inspect.isfunction(value) or inspect.isclass(value)
        if value.__module__ == module.__name__ and not name.startswith("_")
    ]


@pytest.mark.parametrize("module", list(public_modules()))
def test_every_public_name_is_in_the_reference(module):
    """What several modules export needs an entry under one of them."""
    heads = {(home, name.partition(".")[0]) for home, name, _ in ENTRIES}
    missing = [
        name
        for name in public_names(importlib.import_module(module))
        if not any(
            head == name and look_up(home, head) is look_up(module, name) for home, head in heads
        )
    ]
    assert missing == []


@functools.cache
def stubs():
    return runpy.run_path(str(ROOT / "apex" / "_C.pyi"))


def parameters_of(function):
    parameters = inspect.signature(function).parameters.values()
    return [(p.name, p.kind, p.default) for p in parameters if p.name not in ("self", "ctx")]


def declaration(module, name):
    """The function whose signature says how to call that name."""
    value = look_up(module, name)
    if module == "amp_C":
        return stubs()[name]
    if name.endswith(".apply") and list(inspect.signature(value).parameters) == ["args"]:
        return look_up(module, name.removesuffix("apply") + "forward")
    return value


@pytest.mark.parametrize(
    ("module", "name", "parameters"), ENTRIES, ids=[f"{m}.{name}" for m, name, _ in ENTRIES]
)
def test_an_entry_has_the_signature_of_the_code(module, name, parameters):
    actual = declaration(module, name)
    if parameters:
        documented = eval(f"lambda {parameters[1:-1]}: None", {"required": required})
        assert parameters_of(documented) == parameters_of(actual)
    else:
        assert not callable(actual) or name in WITHOUT_A_SIGNATURE


def links(page):
    return re.findall(r"\]\((?!https?:)([^)]+)\)", re.sub(r"`[^`]*`", "", prose(page)))


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for link in links(page):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_links_to_every_page():
    assert {ROOT / link for link in links(PAGES[0])} >= set(PAGES[1:])
