"""FusedMuon on the hidden matrices of a model, beside torch.optim.Muon."""

from functools import partial

import torch

from apex.optimizers import FusedMuon
from benchmarks.harness import Call, Case, Result
from benchmarks.models import MODELS, Shapes
from benchmarks.optimizers import random_params
from tests import reference

SPEEDUPS = {"gpt2": 4, "llama": 2, "lora": 1}
EMBEDDINGS = {"gpt2": 2, "llama": 1, "lora": 0}  # each model's first matrices


def set_up(cls: type, shapes: Shapes, device: str) -> Call:
    params = random_params(shapes, device)
    optimizer = cls(params, lr=0.02, weight_decay=0)
    sample = min(params, key=torch.numel)
    before = sample.double()
    optimizer.step()
    if cls is FusedMuon:
        expected = reference.muon_update(
            before.cpu(), sample.grad.double().cpu(), {}, {"weight_decay": 0}
        )
        error = ((before - sample).cpu() / 0.02 - expected).norm() / expected.norm()
        assert error < 0.02, error
    return optimizer.step


def cases(device: str) -> list[Case]:
    def case(model: str, speedup: float) -> Case:
        shapes = [shape for shape in MODELS[model] if len(shape) == 2][EMBEDDINGS[model] :]
        classes = {"apex": FusedMuon, "torch": torch.optim.Muon}
        contenders = {name: partial(set_up, cls, shapes, device) for name, cls in classes.items()}
        return Case(f"muon {model}", contenders, limit=partial(Result.peer_limit, speedup=speedup))

    return [case(*item) for item in SPEEDUPS.items()] if device == "cuda" else [case("lora", 1)]
