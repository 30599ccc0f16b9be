"""apex.ops, beside the functions of torch that have the same names."""

import importlib.util
import itertools
import math
import random
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F

from apex import ops
from benchmarks.harness import DTYPES, Call, Case, Limit, level_with_peers
from benchmarks.models import CORNERS, MODELS
from benchmarks.norms import ROTATION_BYTES
from benchmarks.optimizers import gpu_limit

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
NAMES = {dtype: name for name, dtype in DTYPES.items()}
Shape = tuple[int, ...]


def share(fraction: float) -> Limit:
    return lambda result: result.floor / fraction


def set_up(
    function: Callable, check: Callable | None, draw: Callable, backward: bool, device: str
) -> Call:
    """`draw` makes the arguments, of which the first gets a gradient."""
    torch.compiler.reset()  # or a compiled peer would run out of recompilations
    samples = [draw()]
    copies = min(ROTATION_BYTES // samples[0][0].nbytes, 15) if device == "cuda" else 0
    samples += [draw() for _ in range(copies)]
    rotation = itertools.cycle(samples)

    def call() -> tuple:
        x, *others = next(rotation)
        result = function(x.requires_grad_(backward), *others)
        return (result, *torch.autograd.grad(result, x)) if backward else (result,)

    if check:
        check(samples[0], call())
    return call


def case(
    name: str,
    functions: dict[str, Callable],
    draw: Callable,
    floor_bytes: int,
    device: str,
    limit: Limit,
    backward: bool = False,
) -> Case:
    def check(inputs: list, results: tuple) -> None:
        wide = torch.float64 if inputs[0].dtype == FP32 else FP32
        x, *others = (t.to(wide) if t.is_floating_point() else t for t in inputs)
        expected = functions["torch"](x, *others)
        gradients = torch.autograd.grad(expected, x) if backward else ()
        for actual, wanted in zip(results, (expected, *gradients), strict=True):
            torch.testing.assert_close(actual, wanted.to(actual.dtype))

    contenders = {
        who: partial(set_up, function, check if who == "apex" else None, draw, backward, device)
        for who, function in functions.items()
    }
    return Case(name + " fwd+bwd" * backward, contenders, floor_bytes, "device", limit)


def label(shape: Shape, dtype: torch.dtype) -> str:
    return f"{'x'.join(map(str, shape))} {NAMES[dtype]}"


def argmax(shape: Shape, dim: int, dtype: torch.dtype, device: str, limit: Limit) -> Case:
    count = math.prod(shape)
    return case(
        f"argmax {label(shape, dtype)} dim {dim}",
        {"apex": partial(ops.argmax, dim=dim), "torch": partial(torch.argmax, dim=dim)},
        lambda: [torch.randn(shape, device=device, dtype=dtype)],
        count * dtype.itemsize + count // shape[dim] * 8,
        device,
        limit,
    )


# Each touches all of a vector's memory sectors, and so has its floor.
VIEWS = {"": slice(None), "unaligned": slice(1, None), "strided": slice(None, None, 2)}


def pairwise(
    name: str,
    size: int,
    dtype: torch.dtype,
    backward: bool,
    device: str,
    limit: Limit,
    view: str = "",
) -> Case:
    def draw() -> list:
        high = 1 / 64 if name == "dot" else 4  # a dot product must stay within fp16
        return [
            torch.rand(size, device=device, dtype=dtype).mul_(high)[VIEWS[view]] for _ in range(2)
        ]

    return case(
        f"{name} {label((size,), dtype)} {view}".strip(),
        {"apex": getattr(ops, name), "torch": getattr(torch if name == "dot" else F, name)},
        draw,
        size * dtype.itemsize * (5 if backward else 2),
        device,
        limit,
        backward,
    )


def fp32_cross_entropy(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(logits.to(torch.promote_types(logits.dtype, FP32)), labels)


def liger_cross_entropy(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    from liger_kernel.transformers.functional import liger_cross_entropy

    return liger_cross_entropy(logits, labels)  # overwrites the logits


def cross_entropy(shape: Shape, dtype: torch.dtype, device: str, limit: Limit) -> Case:
    functions = {"apex": ops.cross_entropy, "torch": fp32_cross_entropy}
    if device == "cuda":
        functions["compiled"] = torch.compile(fp32_cross_entropy, dynamic=False)
        if importlib.util.find_spec("liger_kernel"):
            functions["liger"] = liger_cross_entropy

    def draw() -> list:
        labels = torch.randint(shape[1], shape[:1], device=device)
        return [torch.randn(shape, device=device, dtype=dtype), labels]

    name = f"cross_entropy {label(shape, dtype)}"
    # Both passes read a row's label, and one fp32 number goes from the first to the second.
    floor_bytes = shape[0] * (3 * shape[1] * dtype.itemsize + 2 * (8 + 4))
    return case(name, functions, draw, floor_bytes, device, limit, backward=True)


# The function, the first list's dtype, the second's, further arguments, and bytes per element.
LIST_OPERATIONS = {
    "abs_": ("abs_", FP32, None, (), 8),
    "mul_ by a number": ("mul_", FP32, None, (0.999,), 8),
    "add_": ("add_", FP32, FP32, (), 12),
    "lerp_ bf16": ("lerp_", BF16, BF16, (0.01,), 6),
    "copy_ to bf16": ("copy_", BF16, FP32, (), 6),
}


def list_operation(operation: str, model: str, device: str) -> Case:
    name, *dtypes, extra, size = LIST_OPERATIONS[operation]
    tensors, dtypes = (MODELS | CORNERS)[model], [dtype for dtype in dtypes if dtype]

    def set_up_list(function: Callable) -> Call:
        lists = [tensors.tensors(device, dtype) for dtype in dtypes]
        expected = getattr(lists[0][-1].clone(), name)(*(x[-1] for x in lists[1:]), *extra)
        function(*lists, *extra)
        torch.testing.assert_close(lists[0][-1], expected)
        return partial(function, *lists, *extra)

    functions = {"apex": getattr(ops.foreach, name), "torch": getattr(torch, f"_foreach_{name}")}
    has_target = device == "cuda" and model in MODELS
    allowance = 20 + 0.05 * len(dtypes) * len(tensors)
    return Case(
        "sweep sets " * (model in CORNERS) + f"foreach {operation} {model}",
        {who: partial(set_up_list, function) for who, function in functions.items()},
        size * tensors.elements,
        limit=partial(gpu_limit, allowance) if has_target else level_with_peers,
    )


def targets(device: str) -> Iterator[Case]:
    yield argmax((4096, 128256), 1, BF16, device, share(0.9))
    yield argmax((8, 128256), 1, BF16, device, lambda _: 8)
    yield argmax((1, 2**28), 1, BF16, device, share(0.9))
    yield argmax((16, 150, 262144), 1, BF16, device, share(0.9))
    yield argmax((2**22, 10), 1, BF16, device, share(0.7))
    yield argmax((65536, 4096), 0, BF16, device, share(0.9))
    yield pairwise("dot", 2**28, FP16, False, device, share(0.98))
    for backward in (False, True):
        yield pairwise("smooth_l1_loss", 2**28, FP16, backward, device, share(0.9))
    yield cross_entropy((8192, 128256), BF16, device, share(0.9))


def sweep(device: str) -> Iterator[Case]:
    """Other shapes and dtypes. No peer may be ahead, and large ones have the targets' shares."""
    count, limit = 2**28 if device == "cuda" else 2**23, level_with_peers

    def large(fraction: float) -> Limit:
        return limit if device == "cpu" else lambda r: min(limit(r), share(fraction)(r))

    for width, dtype in [
        *itertools.product((2, 7, 21, 47, 64, 100, 127, 172, 255, 397, 1000, 3129, 50257), [BF16]),
        *itertools.product((10, 16, 37, 1000, 32000), [FP32]),
    ]:
        yield argmax((count // width, width), 1, dtype, device, large(0.9))
        yield cross_entropy((count // width, width), dtype, device, large(0.9))
    for shape in [(1, 50257), (64, 151936), (256, 1000)]:
        yield argmax(shape, 1, FP16, device, limit)
        yield cross_entropy(shape, FP16, device, limit)
    odd_maps = [(19, 513 * 513, FP16), (21, 513 * 513, FP32)]
    small = [(100, 3, BF16), (21, 49, BF16), (64, 4, FP32), (1000, 49, BF16)]
    tall = [(1276, 614, BF16), (5189, 486, BF16), (2500, 3001, FP32)]
    for length, inner, dtype in [*odd_maps, (3, 2**18, FP32), *small, *tall]:
        yield argmax((count // (length * inner), length, inner), 1, dtype, device, large(0.9))
    for shape in [(1000, 10), (50257, 8)]:
        yield argmax(shape, 0, BF16, device, limit)
    for width in (3, 517, 1001, 50257):
        yield argmax((count // width, width), 0, BF16, device, large(0.9))
    for name, size, dtype in itertools.product(
        ("dot", "smooth_l1_loss"), (1000, 1_000_003, count - 5), (BF16, FP32)
    ):
        by_size = large(0.9) if size > count / 2 else limit
        yield pairwise(name, size, dtype, name != "dot", device, by_size)
    for name, view, dtype in itertools.product(
        ("dot", "smooth_l1_loss"), ("unaligned", "strided"), (BF16, FP32)
    ):
        yield pairwise(name, count, dtype, False, device, large(0.9), view)


def drawn_matrices(device: str) -> Iterator[Case]:
    """Batches of matrices with log-uniform sides, and single ones, of 256 to 512 MiB."""
    generator = random.Random(2027)

    def side() -> int:
        return int(2 * 150_000 ** generator.random())

    pairs = filter(lambda sides: math.prod(sides) < 2**27, iter(lambda: (side(), side()), None))
    batches, widths = list(itertools.islice(pairs, 150)), {side() for _ in range(30)}
    for dtype in (BF16, FP32):
        count = 2**29 // dtype.itemsize
        for length, inner in [*batches, *((count // width, width) for width in sorted(widths))]:
            yield argmax((count // (length * inner), length, inner), 1, dtype, device, share(0.9))


def cases(device: str) -> Iterator[Case]:
    if device == "cuda":
        yield from targets(device)
        for drawn in drawn_matrices(device):
            yield replace(drawn, name="sweep drawn " + drawn.name)
    for swept in sweep(device):
        yield replace(swept, name="sweep ops " + swept.name)
    models = [model for model in MODELS | CORNERS if device == "cuda" or model != "llama"]
    for operation, model in itertools.product(LIST_OPERATIONS, models):
        yield list_operation(operation, model, device)
