"""Every function on lists of tensors, in each dtype, beside what torch offers for the same job."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace

import amp_C
import apex_C
import torch

from apex.ops import foreach
from benchmarks.harness import DTYPES, Call, Case, level_with_peers
from benchmarks.models import CORNERS, TensorSet

# lr, both betas and eps. The lists are the gradients, the weights and the moments.
ADAM = (1e-3, 0.9, 0.999, 1e-8)
DECAY = 0.01


def torch_adam(c: SimpleNamespace, lists: list, **scaling) -> None:
    g, p, m, v = lists
    options = dict(zip(("lr", "beta1", "beta2", "eps"), ADAM, strict=True), weight_decay=DECAY)
    torch._fused_adamw_(
        p, g, m, v, [], c.steps, **options, amsgrad=False, maximize=False, **scaling
    )


def torch_sgd(_: SimpleNamespace, lists: list) -> None:
    g, p, b = lists
    options = dict(weight_decay=DECAY, momentum=0.9, lr=1e-3, dampening=0, nesterov=False)
    torch._fused_sgd_(p, g, b, **options, maximize=False, is_first_step=False)


def torch_adagrad(_: SimpleNamespace, lists: list) -> None:
    g, p, total = lists
    torch._foreach_addcmul_(total, g, g)
    roots = torch._foreach_sqrt(total)
    torch._foreach_add_(roots, 1e-10)
    torch._foreach_addcdiv_(p, g, roots, -1e-3)


def torch_scale(_: SimpleNamespace, lists: list) -> None:
    torch._foreach_copy_(lists[1], lists[0])
    torch._foreach_mul_(lists[1], 0.5)


def torch_axpby(c: SimpleNamespace, lists: list) -> None:
    torch_scale(c, lists[::2])
    torch._foreach_add_(lists[2], lists[1], alpha=2)


def torch_norm(_: SimpleNamespace, lists: list) -> torch.Tensor:
    return torch.linalg.vector_norm(torch.stack(torch._foreach_norm(lists[0])))


def amp(name: str, arguments: Callable) -> Callable:
    function = getattr(amp_C, f"multi_tensor_{name}")
    return lambda c, lists: function(0, c.flag, lists, *arguments(c))


def lamb_arguments(c: SimpleNamespace) -> tuple:
    return (*ADAM, 1, 1, DECAY, 1, 1, c.one, 1.0, False)


# The number of lists, how many accesses an element takes, our arguments, and torch's way.
AMP_C = {
    "scale": (2, 2, lambda _: [0.5], torch_scale),
    "axpby": (3, 3, lambda _: [0.5, 2, -1], torch_axpby),
    "l2norm": (1, 1, lambda _: [True], torch_norm),
    "l2norm_mp": (1, 1, lambda _: [False], torch_norm),
    "unscale_l2norm": (1, 1, lambda c: [c.one, False], torch_norm),
    "l2norm_scale": (2, 2, lambda _: [0.5, False], lambda *x: (torch_norm(*x), torch_scale(*x))),
    "adam": (4, 7, lambda _: [*ADAM, 1, 1, 1, DECAY], torch_adam),
    "adam_capturable": (
        *(4, 8, lambda c: [*ADAM, c.one, 1, 1, DECAY, c.one]),
        lambda c, lists: torch_adam(c, lists, grad_scale=c.one),
    ),
    "adam_capturable_master": (5, 9, lambda c: [*ADAM, c.one, 1, 1, DECAY, c.one], None),
    "adagrad": (3, 5, lambda _: [1e-3, 1e-10, 0, 0], torch_adagrad),
    "sgd": (3, 5, lambda _: [DECAY, 0.9, 0, 1e-3, False, False, False, 1.0], torch_sgd),
    "novograd": (3, 6, lambda c: [c.norms, *ADAM, 1, 1, DECAY, 1, 1, 2], None),
    "lamb": (4, 10, lamb_arguments, None),
    "lamb_mp": (4, 10, lambda c: [*lamb_arguments(c), c.flag, c.one], None),
}
# The same, with the arguments that follow the lists.
FOREACH = {
    "abs_": (1, 2, ()),
    "exp_": (1, 2, ()),
    "add_": (2, 3, ()),
    "sub_": (1, 2, (0.5,)),
    "mul_": (2, 3, ()),
    "div_": (2, 3, ()),
    "remainder_": (2, 3, ()),
    "lerp_": (2, 3, (0.01,)),
    "copy_": (2, 2, ()),
}


# Mixed precision: the bytes that an element moves, and which lists stay in fp32 beside 16-bit ones.
MIXED = {
    "amp_C scale": (6, {1}),
    "amp_C axpby": (10, {1, 2}),
    "amp_C l2norm_scale": (6, {1}),
    "amp_C adam_capturable_master": (30, {2, 3, 4}),
    "foreach add_": (10, {0}),
    "foreach lerp_": (10, {0}),
    "foreach copy_": (6, {1}),
}


def torch_foreach(name: str) -> Callable:
    if name == "remainder_":  # torch has no such list form
        return lambda *lists: [x.remainder_(y) for x, y in zip(*lists, strict=True)]
    return getattr(torch, f"_foreach_{name}")


def operations() -> Iterator[tuple[str, int, int, Callable, Callable | None]]:
    for name, (lists, accesses, arguments, theirs) in AMP_C.items():
        yield f"amp_C {name}", lists, accesses, amp(name, arguments), theirs
    for name, (lists, accesses, extra) in FOREACH.items():
        ours, theirs = (
            lambda _, lists, function=function, extra=extra: function(*lists, *extra)
            for function in (getattr(foreach, name), torch_foreach(name))
        )
        yield f"foreach {name}", lists, accesses, ours, theirs
    flatten = torch._utils._flatten_dense_tensors
    yield "apex_C flatten", 1, 2, lambda _, x: apex_C.flatten(*x), lambda _, x: flatten(*x)


def precisions(name: str, count: int, accesses: int) -> Iterator[tuple[str, list, int]]:
    """A label, each list's dtype, and the bytes that an element moves."""
    for label, dtype in DTYPES.items():
        yield label, [dtype] * count, accesses * dtype.itemsize
        if name in MIXED and dtype.itemsize == 2:
            moved, wide = MIXED[name]
            yield (
                f"{label}+fp32",
                [torch.float if k in wide else dtype for k in range(count)],
                moved,
            )


def set_up(
    run: Callable, check: Callable | None, dtypes: list, model: TensorSet, device: str
) -> Call:
    lists = [[x.add_(1) for x in model.tensors(device, dtype)] for dtype in dtypes]
    one = torch.ones((), device=device)
    constants = SimpleNamespace(
        flag=torch.zeros(1, dtype=torch.int32, device=device),
        one=one,
        steps=[one] * len(model),
        norms=torch.ones(len(model), device=device),
    )
    if check:
        expected = [[tensors[-1].to(torch.float64, copy=True)] for tensors in lists]
        check(SimpleNamespace(one=one, steps=[one]), expected)
        run(constants, lists)
        for tensors, (wanted,) in zip(lists, expected, strict=True):
            torch.testing.assert_close(tensors[-1], wanted.to(tensors[-1].dtype))
    return partial(run, constants, lists)


def cases(device: str) -> Iterator[Case]:
    for name, count, accesses, ours, theirs in operations():
        forms = itertools.product(precisions(name, count, accesses), ("speck", "vit"))
        for (label, dtypes, moved), model in forms:
            inputs = dtypes, CORNERS[model], device
            contenders = {"apex": partial(set_up, ours, theirs, *inputs)}
            if theirs:
                contenders["torch"] = partial(set_up, theirs, None, *inputs)
            title, floor_bytes = (
                f"sweep lists {name} {label} {model}",
                moved * CORNERS[model].elements,
            )
            yield Case(title, contenders, floor_bytes, limit=level_with_peers)
