"""FusedMuon on the hidden matrices of a model, beside torch.optim.Muon."""

from functools import partial

import torch

from apex.optimizers import FusedMuon
from benchmarks.harness import Call, Case, Result
from benchmarks.models import CORNERS, MODELS, TensorSet
from tests import reference

SPEEDUPS = {"gpt2": 4, "llama": 2, "lora": 1, "vit": 1, "moe": 1, "one": 1, "speck": 1}
EMBEDDINGS = {"gpt2": 2, "llama": 1}  # each model's first matrices


def set_up(cls: type, model: TensorSet, device: str) -> Call:
    params = model.params(device)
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
        shapes = [shape for shape in (MODELS | CORNERS)[model].shapes if len(shape) == 2]
        hidden = TensorSet(shapes[EMBEDDINGS.get(model, 0) :])
        classes = {"apex": FusedMuon, "torch": torch.optim.Muon}
        contenders = {name: partial(set_up, cls, hidden, device) for name, cls in classes.items()}
        return Case(f"muon {model}", contenders, limit=partial(Result.peer_limit, speedup=speedup))

    return [case(*item) for item in SPEEDUPS.items()] if device == "cuda" else [case("lora", 1)]
