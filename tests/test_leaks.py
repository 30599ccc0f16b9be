"""Ten thousand calls leave no memory behind, on the host or on the device."""

import ctypes
import gc
import itertools
import statistics
import sys

import amp_C
import pytest
import torch
from rig import KINDS_AND_MUON, build, random_params, train
from support import new_flag
from test_lists import with_grads

from apex import ops
from apex.contrib.clip_grad import clip_grad_norm_
from apex.multi_tensor_apply import multi_tensor_applier as apply
from apex.normalization import FusedLayerNorm, FusedRMSNorm
from apex.optimizers import FusedGradScaler

ROUNDS, CALLS = 10, 1000
LIBC = ctypes.CDLL(None)

pytestmark = pytest.mark.skipif(not hasattr(LIBC, "mallinfo2"), reason="needs glibc 2.33")


class MallocInfo(ctypes.Structure):
    NAMES = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = tuple((name, ctypes.c_size_t) for name in NAMES.split())


def malloc_bytes():
    """Those in use. Unlike the resident size, they show a leak of one small object a call."""
    LIBC.mallinfo2.restype = MallocInfo
    info = LIBC.mallinfo2()
    return info.uordblks + info.hblkhd


def assert_no_leak(call, device, watched):
    """`watched` holds the objects that `call` hands to C++."""

    def usage_after(calls):
        for _ in range(calls):
            call()
        if device == "cuda":
            torch.cuda.synchronize()
        gc.collect(1)
        return {
            "malloc bytes": malloc_bytes(),
            "Python objects": sys.getallocatedblocks(),
            "references": sum(map(sys.getrefcount, watched)),
            "device bytes": torch.cuda.memory_allocated() if device == "cuda" else 0,
        }

    usages = [usage_after(calls) for calls in (10, *[CALLS] * ROUNDS)]
    # A leak grows in every round, and a cache in few. The measuring keeps a few objects itself.
    allowed = {"malloc bytes": 8 * CALLS, "Python objects": CALLS // 10}
    for key in usages[0]:
        growth = [after[key] - before[key] for before, after in itertools.pairwise(usages)]
        assert statistics.median(growth) <= allowed.get(key, 0), f"{key} grew by {growth}"


@pytest.mark.parametrize(
    ("leak", "named"),
    [
        (lambda x: torch.empty(1), "malloc bytes"),
        (lambda x: object(), "Python objects"),
        (lambda x: x, "references"),
    ],
)
def test_a_leak_would_be_seen(leak, named):
    x, kept, places = torch.empty(1), [None] * 2 * ROUNDS * CALLS, itertools.count()
    with pytest.raises(AssertionError, match=named):
        assert_no_leak(lambda: kept.__setitem__(next(places), leak(x)), "cpu", [x])


@pytest.mark.parametrize("kind", KINDS_AND_MUON)
def test_steps_with_clipping_and_loss_scaling(device, kind):
    params = [random_params(device, [(6, 8)], dtype)[0] for dtype in (torch.half, torch.bfloat16)]
    options = dict(state_dtype=torch.int8) if kind == "AdamW" else {}
    optimizer = build(kind, [params[0], params[1][:, ::2]], lr=1e-5, max_grad_norm=1.0, **options)
    scaler = FusedGradScaler(device, init_scale=1.0)
    scaler.scale(torch.ones((), device=device))
    train(optimizer, [0])
    (group,) = optimizer.param_groups

    def step():
        # A new gradient, so that a reference to the old one would keep its memory.
        params[0].grad = params[0].grad.clone()
        scaler.step(optimizer)
        scaler.update()

    states = list(optimizer.state.values())
    watched = [optimizer, optimizer.state, optimizer.param_groups, group, group["params"]]
    watched += [group["lr"], *group["params"], *states, *states[0].values()]
    assert_no_leak(step, device, watched)
    assert [state["step"].item() > ROUNDS * CALLS for state in states] == [True, True]


def test_norms_and_losses_forward_and_backward(device):
    layer, rms = FusedLayerNorm(8, device=device), FusedRMSNorm(8, device=device)
    x = torch.randn(4, 8, device=device, requires_grad=True)
    watched = [x, *layer.parameters(), *rms.parameters()]

    def call():
        y, total = rms(layer(x), x)
        losses = ops.cross_entropy(y, ops.argmax(total, 1)), ops.smooth_l1_loss(y, total)
        torch.autograd.grad(ops.dot(y[0], total[0]) * losses[0] * losses[1], watched)

    assert_no_leak(call, device, watched)


def test_list_ops(device):
    xs, ys = (random_params(device, [(6, 8), 5]) for _ in range(2))
    xs[0] = xs[0][:, ::2]
    ys[0] = ys[0][:, :4]
    flag, params, numbers = new_flag(device), with_grads(xs), [0.5, 0.25]

    def call():
        apply(amp_C.multi_tensor_l2norm_scale, flag, [ys, xs], 2.0, True)
        ops.foreach.lerp_(xs, ys, numbers)
        clip_grad_norm_(params, 1.0)

    assert_no_leak(call, device, [flag, xs, ys, params, numbers, *xs, *ys, *params, *numbers])
