"""The norms inside each of PyTorch's transforms."""

import io
import pickle

import pytest
import torch
from support import (
    assert_close,
    assert_same_bits,
    compiled_backward,
    needs_gpu,
    needs_torchscript,
    occupy_gpu,
)
from test_norm_interface import results
from test_norms import each_norm, random, random_norm
from torch.utils.checkpoint import checkpoint

from apex.normalization import FusedLayerNorm, FusedRMSNorm, MixedFusedRMSNorm
from apex.normalization import fused_layer_norm as forms


@each_norm
@pytest.mark.parametrize("variant", ["plain", "memory_efficient", "residual"])
def test_higher_and_forward_derivatives(device, cls, variant):
    module = random_norm(
        cls, (2, 3), device, torch.float64, memory_efficient=variant == "memory_efficient"
    )
    inputs = [
        random((2, 2, 3), device, torch.float64).requires_grad_()
        for _ in range(1 + (variant == "residual"))
    ]
    names, params = zip(*module.named_parameters(), strict=True)

    def function(*tensors):
        return torch.func.functional_call(
            module, dict(zip(names, tensors, strict=False)), tensors[len(names) :]
        )

    assert torch.autograd.gradcheck(
        function, [*params, *inputs], check_forward_ad=True, check_batched_grad=True
    )
    assert torch.autograd.gradgradcheck(function, [*params, *inputs])


@each_norm
def test_torch_func(device, cls):
    module, x = random_norm(cls, 16, device, torch.float64), random((5, 16), device, torch.float64)
    per_row = torch.func.vmap(torch.func.grad(lambda row: module(row).sin().sum()))(x)
    assert_close(per_row, results(module, module, x)[1], operations=32)


@each_norm
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_and_inference_mode(device, cls, reentrant):
    module, x = random_norm(cls, 64, device), random((5, 64), device).requires_grad_()
    y, dx, *_ = results(module, module, x)
    checkpoint(module, x, use_reentrant=reentrant).backward(y.detach().cos())
    assert_same_bits(x.grad, dx)
    with torch.inference_mode():
        assert_same_bits(module(x), y)


@each_norm
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("input_count", [1, 2])
def test_compiles_whole_with_dynamic_rows(device, cls, autocast, input_count):
    module = random_norm(cls, 64, device)
    compiled = torch.compile(module, fullgraph=True, dynamic=True)
    for i, rows in enumerate([5, 9, 300]):
        inputs = [random((3, rows, 64), device) for _ in range(input_count)]
        stance = torch.compiler.set_stance("fail_on_recompile" if i else "default")
        with torch.autocast(device, torch.bfloat16, autocast), stance:
            assert_same_bits(results(compiled, module, *inputs), results(module, module, *inputs))


@each_norm
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("order", [1, -1])
def test_compiles_with_mixed_dtypes(device, cls, autocast, order):
    x_dtype, weight_dtype = (torch.bfloat16, torch.float32)[::order]
    module, x = random_norm(cls, 64, device, weight_dtype), random((5, 64), device, x_dtype)
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    with torch.autocast(device, torch.float16, autocast):
        assert_same_bits(results(compiled, module, x), results(module, module, x))


@each_norm
@pytest.mark.parametrize("variant", ["plain", "memory_efficient", "residual"])
def test_compiled_autograd(device, cls, variant):
    module = random_norm(cls, (2, 8), device, memory_efficient=variant == "memory_efficient")
    x = random((5, 2, 8), device).requires_grad_()

    def loss():
        return (sum(module(x, x.cos())) if variant == "residual" else module(x)).square().sum()

    leaves = [x, *module.parameters()]
    compiled_backward(loss())
    for leaf, expected in zip(leaves, torch.autograd.grad(loss(), leaves), strict=True):
        assert_close(leaf.grad, expected)


each_nesting = pytest.mark.parametrize("layout", [torch.jagged, torch.strided], ids=str)


def nested(rows, layout, lengths=(2, 0, 3)):
    return torch.nested.as_nested_tensor(list(rows.split(lengths)), layout=layout)


@each_norm
@each_nesting
@pytest.mark.parametrize("with_residual", [False, True])
def test_nested_tensors(device, cls, layout, with_residual):
    module, x = random_norm(cls, (2, 8), device), random((5, 2, 8), device)

    def by_components(x):
        x = nested(x, layout)
        # A jagged tensor adds only to one of its own structure.
        outputs = module(x, x * 2) if with_residual else [module(x)]
        return [torch.cat((output + x).unbind()) for output in (outputs[0].relu_(), *outputs[1:])]

    def whole(x):
        outputs = module(x, x * 2) if with_residual else [module(x)]
        return [output + x for output in (outputs[0].relu(), *outputs[1:])]

    for pair in zip(results(by_components, module, x), results(whole, module, x), strict=True):
        assert_close(*pair)


@each_norm
def test_views_of_nested_tensors(device, cls):
    module, x = random_norm(cls, 8, device), random((5, 2, 8), device)
    views = [nested(x, layout).transpose(1, 2) for layout in (torch.jagged, torch.strided)]
    for view in [*views, nested(x, torch.strided).narrow(0, 0, 1)]:
        assert_same_bits(module(view).unbind(), [module(part) for part in view.unbind()])


@each_norm
def test_a_jagged_tensor_compiles(device, cls):
    module, x = random_norm(cls, 8, device), nested(random((5, 8), device), torch.jagged)
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    assert_same_bits(compiled(x).values(), module(x).values())


@each_nesting
def test_nested_tensors_that_do_not_fit_are_refused(layout):
    rows = random((5, 8), "cpu")
    with pytest.raises(RuntimeError, match="must end with normalized_shape"):
        FusedLayerNorm(4)(nested(rows, layout))
    with pytest.raises(RuntimeError, match="nested as the input is"):
        FusedLayerNorm(8)(nested(rows, layout), nested(rows, layout, (3, 0, 2)))


def test_function_classes_compile(device):
    module, x = random_norm(FusedLayerNorm, 64, device), random((5, 64), device)

    def function(x):
        return forms.FusedLayerNormAffineFunction.apply(x, module.weight, module.bias, (64,), 1e-5)

    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    assert_same_bits(results(compiled, module, x), results(module, module, x))


@pytest.mark.parametrize("centered", [False, True])
@pytest.mark.parametrize("variant", ["plain", "memory_efficient", "residual"])
def test_opcheck(device, centered, variant):
    x, residual, weight, bias = (random(s, device).requires_grad_() for s in [(5, 8), (5, 8), 8, 8])
    arguments = x, residual if variant == "residual" else None, weight, bias if centered else None
    options = [8], 1e-5, centered, False, variant == "memory_efficient"
    report = torch.library.opcheck(
        torch.ops.apex.norm.default, (*arguments, *options, torch.float32)
    )

    y, rstd, *rest = (t.detach() for t in torch.ops.apex.norm(*arguments, *options, torch.float32))
    arguments = y, None, x.detach(), rstd, rest[0] if centered else None, weight.detach(), None
    wanted = torch.float32, None, True, False
    backward_report = torch.library.opcheck(
        torch.ops.apex.norm_backward.default, (*arguments, *options, *wanted)
    )
    assert {*report.values(), *backward_report.values()} == {"SUCCESS"}


@each_norm
@pytest.mark.parametrize("strict", [False, True])
def test_export_gives_standard_operators(device, cls, strict):
    module, x = random_norm(cls, 16, device), random((5, 16), device)
    program = torch.export.export(module, (x, x), strict=strict)
    assert "apex" not in " ".join(str(node.target) for node in program.graph.nodes)
    for pair in zip(program.module()(x, x), module(x, x), strict=True):
        assert_close(*pair, operations=32)


@each_norm
def test_onnx_export(cls):
    from onnx.reference import ReferenceEvaluator

    module, x = random_norm(cls, 16, "cpu").eval(), random((5, 16), "cpu")
    model = torch.onnx.export(module, (x,), input_names=["x"], verbose=False).model_proto
    assert {node.domain for node in model.graph.node} == {""}
    (y,) = ReferenceEvaluator(model).run(None, {"x": x.numpy()})
    assert_close(torch.from_numpy(y), module(x), operations=32)


@needs_torchscript
@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("cls", [FusedLayerNorm, FusedRMSNorm, MixedFusedRMSNorm])
def test_torchscript(device, cls):
    model = torch.nn.Sequential(random_norm(cls, 16, device), torch.nn.Tanh())
    x = random((5, 16), device)
    for converted in (torch.jit.script(model), torch.jit.trace(model, x)):
        assert "apex::" not in str(converted.inlined_graph)
        assert_close(converted(x), model(x), operations=32)


@each_norm
def test_fx_trace(device, cls):
    model, x = torch.nn.Sequential(random_norm(cls, 16, device)), random((5, 16), device)
    assert_same_bits(torch.fx.symbolic_trace(model)(x), model(x))


@each_norm
def test_built_on_the_meta_device(device, cls):
    with torch.device("meta"):
        module = cls(16)
        y = module(torch.empty(5, 16, requires_grad=True))
    y.sum().backward()
    assert (y.shape, module.weight.grad.shape) == ((5, 16), (16,))
    module.to_empty(device=device).reset_parameters()
    x = random((5, 16), device)
    assert_same_bits(pickle.load(io.BytesIO(pickle.dumps(module)))(x), cls(16, device=device)(x))


@needs_gpu
@each_norm
@pytest.mark.parametrize("width", [768, 20000, 300_000])
def test_cuda_graph(cls, width):
    module, x = random_norm(cls, width, "cuda"), random((20, width), "cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = [t.detach() for t in results(module, module, x)]
    x.normal_()
    graph.replay()
    assert_same_bits(captured, results(module, module, x))


@needs_gpu
@each_norm
def test_two_streams_at_once(cls):
    cases = [(random_norm(cls, 2048, "cuda"), random((2000, 2048), "cuda")) for _ in range(2)]
    expected = [[t.detach() for t in results(module, module, x)] for module, x in cases]
    torch.cuda.synchronize()
    actual = []
    for module, x in cases:
        with torch.cuda.stream(torch.cuda.Stream()):
            occupy_gpu()
            actual.append(results(module, module, x.clone()))
    torch.cuda.synchronize()
    assert_same_bits(actual, expected)


@needs_gpu
def test_a_slice_of_packed_rows_is_not_copied():
    module, packed = FusedRMSNorm(1024, device="cuda"), random((4, 256, 3072), "cuda")
    torch.cuda.reset_peak_memory_stats()
    y = module(packed[..., 1024:2048])
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < y.nbytes / 8
