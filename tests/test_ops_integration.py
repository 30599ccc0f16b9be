"""The functions of apex.ops under the rest of PyTorch."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_close, assert_same_bits, compiled_backward, needs_gpu

from apex import ops

# Each maps a module with torch's names, two matrices and class indices to a result.
CALLS = {
    "argmax": lambda m, x, y, labels: x.sum() * m.argmax(x, 1) * m.argmin(y),
    "dot": lambda m, x, y, labels: m.dot(x.flatten(), y.flatten()),
    "smooth_l1_loss": lambda m, x, y, labels: m.smooth_l1_loss(x, y, beta=0.7),
    "cross_entropy": lambda m, x, y, labels: m.cross_entropy(x, labels, label_smoothing=0.1),
}
each_function = pytest.mark.parametrize("name", CALLS)


class Call(torch.nn.Module):
    def __init__(self, name, ours=True):
        super().__init__()
        self.call = CALLS[name]
        self.module = ops if ours else F if hasattr(F, name) else torch

    def forward(self, *inputs):
        return self.call(self.module, *inputs).sum()


def sample(device, rows=6, dtype=torch.float64):
    x, y = (torch.randn(rows, 9, device=device, dtype=dtype, requires_grad=True) for _ in "xy")
    labels = torch.randint(9, (rows,), device=device)
    labels[1] = -100
    return x, y, labels


def value_and_gradient(function, inputs):
    value = function(*inputs)
    return [value, *torch.autograd.grad(value, inputs[0])]


def assert_all_close(actual, expected):
    for pair in zip(actual, expected, strict=True):
        assert_close(*pair, operations=64)


@each_function
def test_compiles_once_for_all_row_counts(device, name):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(Call(name), fullgraph=True, dynamic=True, backend=backend)
    for rows in (6, 11):
        inputs = sample(device, rows)
        assert_same_bits(*(value_and_gradient(f, inputs) for f in (compiled, Call(name))))
    assert ["ops.apex." in graph.code for graph in graphs] == [True]


@each_function
def test_compiled_autograd(device, name):
    inputs = sample(device)
    expected = value_and_gradient(Call(name), inputs)[1]
    compiled_backward(Call(name)(*inputs))
    assert_same_bits(inputs[0].grad, expected)


@pytest.mark.parametrize("reduction", [0, 1])
def test_opcheck(device, reduction):
    x, y, labels = sample(device, dtype=torch.float32)
    torch.library.opcheck(torch.ops.apex.argmax, (x, reduction, True, False))
    torch.library.opcheck(
        torch.ops.apex.dot, (x.detach()[0].requires_grad_(), y[1].detach(), x.dtype)
    )
    torch.library.opcheck(torch.ops.apex.smooth_l1, (x, y, reduction, 0.5, x.dtype))
    torch.library.opcheck(torch.ops.apex.cross_entropy, (x, labels, -100, reduction, 0.1))


@pytest.mark.parametrize("name", ["dot", "smooth_l1_loss", "cross_entropy"])
def test_double_backward(device, name):
    x, y, labels = sample(device)

    def penalty(call):
        (gradient,) = torch.autograd.grad(call(x, y, labels), x, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), [x, y], materialize_grads=True)

    assert_all_close(penalty(Call(name)), penalty(Call(name, ours=False)))


@each_function
def test_torch_func_and_export(device, name):
    inputs = sample(device)
    value, gradient = value_and_gradient(Call(name, ours=False), inputs)
    assert_all_close(torch.func.grad_and_value(Call(name))(*inputs), [gradient, value])
    program = torch.export.export(Call(name), inputs)
    assert "ops.apex" not in program.graph_module.code
    assert_all_close([program.module()(*inputs)], [value])


@each_function
def test_inference_mode_and_the_meta_device(device, name):
    inputs = sample(device)
    with torch.inference_mode():
        assert_all_close([Call(name)(*inputs)], [Call(name, ours=False)(*inputs)])
    assert value_and_gradient(Call(name), sample("meta"))[1].shape == (6, 9)


@needs_gpu
@each_function
def test_cuda_graphs(name):
    inputs, graph = sample("cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        value_and_gradient(Call(name), inputs)
    with torch.cuda.graph(graph):
        results = [t.detach() for t in value_and_gradient(Call(name), inputs)]
    inputs[0].detach().normal_()
    graph.replay()
    assert_same_bits(results, value_and_gradient(Call(name), inputs))
