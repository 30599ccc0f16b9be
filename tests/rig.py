"""Runs one of our optimizers and the fp64 reference side by side."""

import copy
from typing import ClassVar

import pytest
import reference
import torch
from support import assert_close, distance, exact

from apex import optimizers

_ADAM = dict(lr=0.05, betas=(0.85, 0.97), eps=1e-3, weight_decay=0.1)
_LAMB = dict(_ADAM, max_grad_norm=5.0)
KINDS = {
    "Adam": (optimizers.FusedAdam, reference.adam_update, _ADAM),
    "AdamW": (optimizers.FusedAdamW, reference.adam_update, dict(_ADAM, amsgrad=True)),
    "Adagrad": (
        optimizers.FusedAdagrad,
        reference.adagrad_update,
        dict(lr=0.05, eps=1e-3, weight_decay=0.1),
    ),
    "SGD": (
        optimizers.FusedSGD,
        reference.sgd_update,
        dict(lr=0.05, momentum=0.9, dampening=0.2, weight_decay=0.1),
    ),
    "LAMB": (optimizers.FusedLAMB, reference.lamb_update, _LAMB),
    "MixedLamb": (
        optimizers.FusedMixedPrecisionLamb,
        reference.lamb_update,
        dict(_LAMB, lr=0.0625),
    ),
    "NovoGrad": (optimizers.FusedNovoGrad, reference.novograd_update, _ADAM),
}
# Muon stands apart, since it takes matrices only. One iteration amplifies no rounding error.
_MUON = dict(lr=0.5, weight_decay=0.1, ns_steps=1)
KINDS_AND_MUON = {**KINDS, "Muon": (optimizers.FusedMuon, reference.muon_update, _MUON)}

each_kind = pytest.mark.parametrize("kind", KINDS)
each_kind_and_muon = pytest.mark.parametrize("kind", KINDS_AND_MUON)


def build(kind, params, **options):
    cls, _, defaults = KINDS_AND_MUON[kind]
    return cls(params, **{**defaults, **options})


def random_params(device, shapes=(1000, 1000, 1000), dtype=torch.float32):
    return [torch.randn(shape, dtype=torch.float64).to(device, dtype) for shape in shapes]


def params_for(kind, device, sizes=(1000, 1000, 1000), dtype=torch.float32):
    """Vectors of these sizes, or for Muon matrices with as many rows."""
    return random_params(device, [(n, 8) if kind == "Muon" else n for n in sizes], dtype)


def train(optimizer, steps):
    """Steps with gradients that depend only on the numbers in `steps`."""
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for p in params_of(optimizer):
            p.grad = torch.randn(p.shape, generator=generator).to(p)
        optimizer.step()


def params_of(optimizer):
    return [p for group in optimizer.param_groups for p in group["params"]]


def snapshot(optimizer):
    return copy.deepcopy((params_of(optimizer), optimizer.state_dict()["state"]))


def full_weight(optimizer, p):
    """The weight with its master's precision."""
    state = optimizer.state.get(p, {})
    if p.dtype == torch.bfloat16 and "remainder" in state:
        return (p.float().view(torch.int32) + state["remainder"].view(torch.int16)).view(
            torch.float32
        )
    return state["master_weight"] if p.dtype == torch.float16 and "master_weight" in state else p


class Rig:
    def __init__(self, kind, device, params=None, **options):
        """`params` is a list of tensors or of groups."""
        params = random_params(device) if params is None else params
        groups = params if isinstance(params[0], dict) else [{"params": params}]
        _, update, defaults = KINDS_AND_MUON[kind]
        self.reference = reference.Optimizer(update, {**defaults, **options})
        self.twins = {}
        self.steps = 0
        for group in groups:
            self.mirror_group(group)
        self.optimizer = build(kind, [dict(group) for group in groups], **options)

    @property
    def params(self):
        return params_of(self.optimizer)

    def twin(self, p):
        if p not in self.twins:
            self.twins[p] = exact(p)
        return self.twins[p]

    def mirror_group(self, group):
        self.reference.param_groups.append(
            {**group, "params": [self.twin(p) for p in group["params"]]}
        )

    def draw_grads(self, present=None):
        for i, p in enumerate(self.params):
            p.grad = torch.randn_like(p) if present is None or i in present else None

    def step_reference(self):
        for p in self.params:
            self.twin(p).grad = None if p.grad is None else exact(p.grad)
        self.reference.step()
        self.steps += 1

    def step(self):
        """Steps both on the gradients that the params have."""
        self.step_reference()
        self.optimizer.step()
        return self

    def run(self, steps=3, present=None):
        for _ in range(steps):
            self.draw_grads(present)
            self.step()
        return self

    def check(self):
        operations = 16 * max(self.steps, 1)
        for p in self.params:
            twin = self.twin(p)
            # The floor of 1 is the size of the terms, for a tiny tensor whose value is near zero.
            scale = max(1, twin.abs().max()) if p.numel() else 1
            assert_close(p, twin, operations, scale=scale)
            assert_close(full_weight(self.optimizer, p), twin, operations, scale=scale)
            state = self.optimizer.state.get(p, {})
            for key, expected in self.reference.state.get(twin, {}).items():
                if key == "step":
                    assert state[key].item() == expected
                else:
                    assert state[key].dtype == torch.promote_types(p.dtype, torch.float32)
                    assert_close(
                        state[key],
                        expected,
                        operations,
                        scale=None if p.numel() > 99 else 3 + expected.norm(),
                    )
        return self


class MuonRig(Rig):
    """Muon's iteration is narrower than the weights, so each move is checked on its own."""

    # On the GPU the direction is rounded to bf16, by up to 2^-9 an element. The iteration stretches
    # the directions of small singular values most, so the matrices must be well conditioned.
    TOLERANCE: ClassVar = {"cpu": 1e-4, "cuda": 8 * 2**-9}

    def __init__(self, device, params, **options):
        super().__init__("Muon", device, params, **options)

    def draw_grads(self, present=None):
        for i, p in enumerate(self.params):
            p.grad = torch.randn(p.shape).to(p) if present is None or i in present else None

    def step(self):
        starts = [self.twin(p).clone() for p in self.params]
        super().step()
        for p, start in zip(self.params, starts, strict=True):
            weight, twin = exact(full_weight(self.optimizer, p)), self.twin(p)
            if p.grad is not None:
                assert distance(weight - start, twin - start) < self.TOLERANCE[p.device.type]
                twin.copy_(weight)
        return self


def rig_for(kind, device, params=None, **options):
    params = params_for(kind, device) if params is None else params
    if kind == "Muon":
        return MuonRig(device, params, **options)
    return Rig(kind, device, params, **options)
