"""amp_C, apex_C and clip_grad_norm_."""

import amp_C
import apex_C
import pytest
import torch
from rig import Rig, random_params
from support import (
    DTYPES,
    HALVES,
    HUGE,
    PERIOD,
    Guarded,
    assert_agrees,
    assert_close,
    assert_repeats,
    assert_same_bits,
    copy_to,
    each_dtype,
    exact,
    needs_gpu,
    new_flag,
    recordings,
    repeated,
)

from apex.contrib.clip_grad import clip_grad_norm_
from apex.multi_tensor_apply import multi_tensor_applier as apply

SIZES = [1, 7, 0, 65535, 65536, 65537, ()]


@pytest.mark.parametrize("case", recordings("amp_C"), ids=lambda case: case["given"]["function"])
def test_agrees_with_nvidia(device, case):
    given, got = copy_to(case["given"], device), case["got"]
    function = getattr(amp_C, given["function"])
    if given["function"] == "update_scale_hysteresis":
        assert function(*given["args"]) is given["args"][0]
    else:
        result = function(65536, given["flag"], given["lists"], *given["args"])
        assert_agrees(given["flag"], got["flag"])
        for ours, theirs in zip(
            [*given["lists"], result or []], [*got["lists"], got["result"]], strict=True
        ):
            # The recordings leave out the gradients that NVIDIA's LAMB overwrites.
            for pair in zip(ours, theirs, strict="lamb" not in given["function"]):
                assert_agrees(*pair)
    for ours, theirs in zip(given["args"], got["args"], strict=True):
        if torch.is_tensor(theirs):
            assert_agrees(ours, theirs)


@each_dtype("source")
@each_dtype("target")
@pytest.mark.parametrize("offsets", [(0, 0), (1, 0), (4, 3)], ids=str)
def test_scale(device, source, target, offsets):
    guarded, flag = Guarded(), new_flag(device)
    inputs = [guarded(x, offsets[0]) for x in random_params(device, SIZES, source)]
    outputs = [guarded(torch.full_like(x, torch.nan, dtype=target), offsets[1]) for x in inputs]
    apply(amp_C.multi_tensor_scale, flag, [inputs, outputs], 0.375)
    for x, y in zip(inputs, outputs, strict=True):
        assert_close(
            y,
            exact(x) * 0.375,
            operations=2 if source == target == torch.float64 else 0,
            roundings=1.001 if target in HALVES else 1,
            scale=1,
        )
    assert flag.item() == 0
    guarded.check()


@each_dtype(dtypes=HALVES)
def test_conversions_match_torch_on_every_value(device, dtype):
    narrow = torch.arange(-(2**15), 2**15, device=device).short().view(dtype)
    wide = narrow.float()
    midpoints = (wide[:-1] + wide[1:]) / 2
    wide = torch.cat(
        [
            wide,
            midpoints,
            midpoints.nextafter(wide[1:]),
            midpoints.nextafter(wide[:-1]),
            wide * 65520 / 65504,
        ]
    )
    outputs = [torch.empty_like(narrow, dtype=torch.float32), torch.empty_like(wide, dtype=dtype)]
    apply(amp_C.multi_tensor_scale, new_flag(device), [[narrow, wide], outputs], 1.0)
    torch.testing.assert_close(
        outputs, [narrow.float(), wide.to(dtype)], rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize("bad", [torch.inf, -torch.inf, torch.nan])
@pytest.mark.parametrize("index", [0, 4096, -1])
def test_the_flag_is_raised_and_never_cleared(device, bad, index):
    flag, (x,) = new_flag(device), random_params(device, [10001], torch.float16)
    x[index] = bad
    apply(amp_C.multi_tensor_scale, flag, [[x], [x]], 2.0)
    assert flag.item() == 1
    apply(amp_C.multi_tensor_scale, flag, [[x.zero_()], [x]], 2.0)
    assert flag.item() == 1


def test_only_inputs_raise_the_flag(device):
    flag, x = new_flag(device).view(1, 1), torch.full((9,), 6e4, dtype=torch.float16, device=device)
    apply(amp_C.multi_tensor_scale, flag, [[x], [x]], torch.tensor([2.0], device=device))
    assert x.isinf().all()
    assert flag.item() == 0


def test_mixed_dtypes_and_layouts(device):
    xs = [torch.randn(50, 90, device=device).to(dtype) for dtype in DTYPES]
    ys = [torch.randn(90, 50, device=device).to(dtype).t() for dtype in DTYPES[1:] + DTYPES[:1]]
    bases = [torch.zeros(50, 180, device=device) for _ in xs]
    apply(
        amp_C.multi_tensor_axpby,
        new_flag(device),
        [xs, ys, [b[:, ::2] for b in bases]],
        2.0,
        -0.5,
        -1,
    )
    for x, y, base in zip(xs, ys, bases, strict=True):
        assert_close(base[:, ::2], 2 * exact(x) - exact(y) / 2)
        assert not base[:, 1::2].any()


@each_dtype()
def test_l2norm(device, dtype):
    tensors = random_params(device, [*SIZES, 1_000_003, *[3] * 3000], dtype)
    total, each = apply(amp_C.multi_tensor_l2norm, new_flag(device), [tensors], True)
    expected = torch.stack([exact(x).norm() for x in tensors])
    assert_close(each, expected, operations=0, roundings=64)
    assert_close(total, expected.norm()[None], operations=64)


@pytest.mark.parametrize("sizes", [[5], [0, 300, 0], [0], [9000]], ids=str)
def test_l2norm_of_next_to_nothing(device, sizes):
    tensors = random_params(device, sizes)
    total, each = apply(amp_C.multi_tensor_l2norm, new_flag(device), [tensors], True)
    expected = torch.stack([exact(x).norm() for x in tensors])
    assert_close(total, expected.norm()[None])
    assert_close(each, expected)


@pytest.mark.parametrize("order", [1, -1])
def test_l2norm_reads_each_tensor_in_its_own_dtype(device, order):
    tensors = [
        torch.full((100,), 3.0, device=device).bfloat16(),
        torch.full((100,), 4.0, device=device),
    ]
    total, each = apply(amp_C.multi_tensor_l2norm, new_flag(device), [tensors[::order]], None)
    assert total.tolist() == [50]
    assert each.shape == (0,)


def test_an_empty_tensor_at_each_position(device):
    values = torch.arange(1.0, 401, device=device)
    for position in range(400):
        outputs = torch.zeros_like(values)
        lists = [list(values.split(1)), list(outputs.split(1))]
        for tensors in lists:
            tensors[position] = values[:0]
        _, norms = apply(amp_C.multi_tensor_l2norm_scale, new_flag(device), lists, 2.0, True)
        expected = values * (values != position + 1)
        assert torch.equal(norms, expected)
        assert torch.equal(outputs, 2 * expected)


def test_empty_lists(device):
    apply(amp_C.multi_tensor_scale, new_flag(device), [[], []], 2.0)
    assert apply(amp_C.multi_tensor_l2norm, new_flag(device), [[]], True)[0].tolist() == [0]


@each_dtype()
def test_adam_and_adagrad(device, dtype):
    for kind, function, moments, args in (
        ("Adam", amp_C.multi_tensor_adam, 2, (0.05, 0.85, 0.97, 1e-3, 1, 1, 1, 0.1)),
        ("Adagrad", amp_C.multi_tensor_adagrad, 1, (0.05, 1e-3, 1, 0.1)),
    ):
        rig = Rig(
            kind,
            device,
            random_params(device, SIZES, dtype),
            **({"adagrad_w_mode": True} if moments == 1 else {}),
        )
        rig.draw_grads()
        rig.step_reference()
        math = torch.promote_types(dtype, torch.float32)
        state = [[torch.zeros_like(p, dtype=math) for p in rig.params] for _ in range(moments)]
        apply(function, new_flag(device), [[p.grad for p in rig.params], rig.params, *state], *args)
        for p in rig.params:
            assert_close(p, rig.twin(p))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda lists: lists[1].pop(), r"tensor_lists\[1\] has 1 tensors"),
        (lambda lists: lists.pop(), "must hold 2 lists"),
        (
            lambda lists: lists[0].__setitem__(1, lists[0][1][:3]),
            r"tensor_lists\[0\]\[1\] has shape \[3\]",
        ),
        (lambda lists: lists[0].__setitem__(1, lists[0][1].long()), "has dtype Long"),
        (lambda lists: lists[0].__setitem__(1, lists[0][1].to_sparse()), "is sparse"),
        (lambda lists: lists[0].__setitem__(1, lists[0][1].to("meta")), "is on meta"),
        (lambda lists: lists[0].__setitem__(1, None), "is not a tensor"),
        (lambda lists: lists[1].__setitem__(1, lists[1][1][:1].expand(5)), "share memory"),
    ],
)
def test_bad_lists_are_refused_before_any_write(device, spoil, message):
    lists = [random_params(device, [5, 5]) for _ in range(2)]
    first, before = lists[1][0], lists[1][0].clone()
    spoil(lists)
    with pytest.raises(RuntimeError, match=message):
        apply(amp_C.multi_tensor_scale, new_flag(device), lists, 2.0)
    assert_same_bits(first, before)


def test_a_bad_flag_is_refused(device):
    tensors = random_params(device)
    with pytest.raises(RuntimeError, match="noop_flag must be one Int"):
        apply(amp_C.multi_tensor_scale, new_flag(device).long(), [tensors, tensors], 2.0)


def test_flatten_and_unflatten(device):
    tensors = random_params(device, [(2, 3), 0, 4])
    flat = apex_C.flatten(tensors)
    views = apex_C.unflatten(flat, tensors)
    assert_same_bits(views, tensors)
    flat.zero_()
    assert not views[2].any()


def with_grads(grads):
    params = [torch.empty_like(grad) for grad in grads]
    for p, grad in zip(params, grads, strict=True):
        p.grad = grad
    return params


def check_clipping(grads, max_norm, norm_type):
    twins = with_grads([exact(grad) for grad in grads])
    expected = torch.nn.utils.clip_grad_norm_(twins, max_norm, norm_type)
    total = clip_grad_norm_(iter(with_grads(grads)), max_norm, norm_type, foreach=True)
    assert total.dtype == torch.promote_types(grads[0].dtype, torch.float32)
    assert_close(total, expected, operations=64)
    for grad, twin in zip(grads, twins, strict=True):
        assert_close(grad, twin.grad, operations=64)


@each_dtype()
@pytest.mark.parametrize("norm_type", [2, "inf", 1, 3.5, 0, -torch.inf])
@pytest.mark.parametrize("max_norm", [0.5, 1e9])
def test_clipping_equals_torch(device, dtype, norm_type, max_norm):
    grads = random_params(device, [9000, (40, 6), 1], dtype)
    grads[1] = grads[1][:, ::2]
    check_clipping(grads, max_norm, norm_type)


def test_clipping_a_norm_beyond_fp16(device):
    (p,) = with_grads([torch.full((65536,), 500.0, dtype=torch.float16, device=device)])
    assert_close(clip_grad_norm_(p, 1.0), torch.tensor(128000.0))
    assert_close(p.grad, torch.full((65536,), 1 / 256))


def test_clipping_nothing(device):
    assert clip_grad_norm_([], 1.0) == clip_grad_norm_(random_params(device), 1.0) == 0
    params = with_grads([torch.zeros(9, device=device), torch.zeros(0, device=device)])
    assert clip_grad_norm_(params, 1.0) == 0
    assert not params[0].grad.any()


def test_clipping_scales_a_shared_gradient_once(device):
    grad = torch.full((2,), 4.0, device=device)
    assert clip_grad_norm_(with_grads([grad, grad]), 2.0) == 8
    assert_close(grad, torch.ones(2))


@pytest.mark.parametrize("norm_type", [2, "inf"])
def test_clipping_a_nan(device, norm_type):
    grads = random_params(device)
    grads[1][77] = torch.nan
    before = copy_to(grads, device)
    with pytest.raises(RuntimeError, match="non-finite"):
        clip_grad_norm_(with_grads(grads), 1.0, norm_type, error_if_nonfinite=True)
    assert_same_bits(grads, before)
    assert clip_grad_norm_(with_grads(grads), 1.0, norm_type).isnan()


def test_reruns_are_bitwise_equal(device):
    start = random_params(device, [300_000, 17, 40_000])

    def run(grads):
        norms = apply(amp_C.multi_tensor_l2norm, new_flag(device), [grads], True)
        return norms, clip_grad_norm_(with_grads(grads), 1.0), grads

    assert_same_bits(*(run(copy_to(start, device)) for _ in range(2)))


@pytest.mark.parametrize("writer", ["scale", "adagrad", "clip"])
def test_autograd_sees_the_write(device, writer):
    x, grad, moment = (torch.ones(9, device=device) for _ in range(3))
    loss = (torch.ones_like(x, requires_grad=True) * x).sum()
    if writer == "scale":
        apply(amp_C.multi_tensor_scale, new_flag(device), [[grad], [x]], 2.0)
    elif writer == "adagrad":
        apply(amp_C.multi_tensor_adagrad, new_flag(device), [[grad], [x], [moment]], 1, 1, 0, 0)
    else:
        clip_grad_norm_(with_grads([x]), 1.0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@needs_gpu
@pytest.mark.huge
def test_more_than_two_to_the_31_elements():
    x, flag = torch.ones(2**31 + 9, dtype=torch.float16, device="cuda"), new_flag("cuda")
    x[-1] = 2**14
    apply(amp_C.multi_tensor_scale, flag, [[x], [x]], 0.5)
    apply(amp_C.multi_tensor_axpby, flag, [[x], [x], [x]], 1.0, 3.0, -1)
    norm = torch.tensor([2 * (2**31 + 8 + 2**28) ** 0.5], dtype=torch.float64)
    assert_close(apply(amp_C.multi_tensor_l2norm, flag, [[x]], False)[0], norm)
    assert_close(clip_grad_norm_(with_grads([x]), norm.item() / 2), norm[0])
    assert (x[:-1] == 1).all()
    assert x[-1] == 2**14
    assert clip_grad_norm_(with_grads([x]), 2**13, "inf") == 2**14
    assert x[[0, 2**30, -1]].tolist() == [0.5, 0.5, 2**13]


_ADAM = (0.05, 0.85, 0.97, 1e-3, 3, 1, 1, 0.1)
_LAMB = (0.05, 0.85, 0.97, 1e-3, 3, 1, 0.1, 1, 1, 4.0, 2.0, False)
# How many lists each function takes, and its further arguments. NovoGrad's norm is the largest
# magnitude, which repeating leaves as it is.
CALLS = {
    "l2norm_mp": (1, (True,)),
    "l2norm_scale": (2, (0.5, True)),
    "unscale_l2norm": (1, (0.5, True)),
    "adam": (4, _ADAM),
    "adam_capturable": (4, (*_ADAM, 0.5)),
    "adam_capturable_master": (5, (*_ADAM, 0.5)),
    "adagrad": (3, (0.05, 1e-3, 1, 0.1)),
    "sgd": (4, (0.1, 0.9, 0.2, 0.05, False, False, False, 0.5)),
    "novograd": (3, (torch.ones(1), 0.05, 0.85, 0.97, 1e-3, 3, 1, 0.1, 1, 1, 0)),
    "lamb": (4, _LAMB),
    "lamb_mp": (5, (*_LAMB, torch.zeros(1), 0.5)),
}


@each_dtype(dtypes=HALVES)
@pytest.mark.parametrize("name", ["adam", "adam_capturable", "adagrad", "sgd", "novograd"])
def test_an_optimizer_wholly_in_16_bits(device, dtype, name):
    function, (count, arguments) = getattr(amp_C, f"multi_tensor_{name}"), CALLS[name]
    count -= name == "sgd"  # its last list is for a copy of the weights
    lists = [[torch.rand(3003, device=device).add(1).to(dtype)] for _ in range(count)]
    twins = [[exact(x)] for (x,) in lists]
    apply(function, new_flag(device), lists, *copy_to(arguments, device))
    apply(function, new_flag("cpu"), twins, *copy_to(arguments, "cpu"))
    for (tensor,), (twin,) in zip(lists, twins, strict=True):
        assert_close(tensor, twin)


@needs_gpu
@pytest.mark.huge
@pytest.mark.parametrize("name", CALLS)
def test_a_huge_tensor_changes_as_one_period_does_in_fp64(name):
    function, (count, arguments) = getattr(amp_C, f"multi_tensor_{name}"), CALLS[name]
    periods = torch.rand(count, PERIOD) + 0.5
    lists, twins = ([[make(period)] for period in periods] for make in (repeated, exact))
    norms = apply(function, new_flag("cuda"), lists, *copy_to(arguments, "cuda"))
    expected = apply(function, new_flag("cpu"), twins, *copy_to(arguments, "cpu"))
    for norm, wanted in zip(norms or [], expected or [], strict=True):
        assert_close(norm, wanted * (HUGE / PERIOD) ** 0.5, operations=32)
    for (tensor,), (twin,) in zip(lists, twins, strict=True):
        assert_repeats(tensor, twin, operations=32)
