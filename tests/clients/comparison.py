"""Compares whole runs, in which single elements drift further apart than one operation allows."""

import torch
from support import distance, exact


def flat(tensors):
    return torch.cat([exact(tensor).flatten() for tensor in tensors])


def assert_as_accurate(ours, stock, truth):
    """Two 16-bit runs round differently, so each is measured against a run in higher precision."""
    assert distance(ours, truth) <= 2 * distance(stock, truth)


def count_calls(monkeypatch, owner, name):
    """Returns a list that grows with every call of `owner.name`."""
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(name) or function(*args))
    return calls
