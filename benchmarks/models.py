"""The parameters of real models, and the awkward forms in which trainers hold them."""

import math
from dataclasses import dataclass

import torch

Shapes = list[tuple[int, ...]]


@dataclass(frozen=True)
class TensorSet:
    """
    Attributes:
        flat: The tensors are views of one buffer, and start at odd places in it.
        channels_last: The layout of those with four dimensions.
    """

    shapes: Shapes
    flat: bool = False
    channels_last: bool = False

    def __len__(self) -> int:
        return len(self.shapes)

    @property
    def elements(self) -> int:
        return sum(map(math.prod, self.shapes))

    def tensors(self, device: str, dtype: torch.dtype = torch.float32) -> list:
        def draw(*shape: int) -> torch.Tensor:
            tensor = torch.rand(shape, device=device, dtype=dtype).sub_(0.5)
            is_image = self.channels_last and len(shape) == 4
            return tensor.to(memory_format=torch.channels_last) if is_image else tensor

        if not self.flat:
            return [draw(*shape) for shape in self.shapes]
        pieces = draw(1 + self.elements)[1:].split([math.prod(shape) for shape in self.shapes])
        return [piece.view(shape) for piece, shape in zip(pieces, self.shapes, strict=True)]

    def params(self, device: str, dtype: torch.dtype = torch.float32) -> list:
        params = self.tensors(device, dtype)
        for p, grad in zip(params, self.tensors(device, dtype), strict=True):
            p.grad = grad
        return params


def _resnet50() -> Shapes:
    def convolution(outputs: int, inputs: int, size: int) -> Shapes:
        return [(outputs, inputs, size, size), (outputs,), (outputs,)]

    shapes, inputs = convolution(64, 3, 7), 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            shapes += convolution(width, inputs, 1) + convolution(width, width, 3)
            shapes += convolution(4 * width, width, 1)
            shapes += convolution(4 * width, inputs, 1) if block == 0 else []
            inputs = 4 * width
    return [*shapes, (1000, 2048), (1000,)]


def _gpt_layer(width: int) -> Shapes:
    linears = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]
    return [(width,)] * 4 + [shape for linear in linears for shape in (linear, linear[:1])]


def _llama_projections(width: int, kv: int, hidden: int) -> Shapes:
    attention = [(width, width), (kv, width), (kv, width), (width, width)]
    return [*attention, (hidden, width), (hidden, width), (width, hidden)]


def _unet() -> Shapes:
    def block(inputs: int, outputs: int) -> Shapes:
        return [s for i in (inputs, outputs) for s in ((outputs, i, 3, 3), (outputs,), (outputs,))]

    widths = [64, 128, 256, 512]
    down = [s for w in [*widths, 1024] for s in block(3 if w == 64 else w // 2, w)]
    return down + [s for w in widths for s in [(2 * w, w, 2, 2), (w,), *block(2 * w, w)]]


_TINY = [(64, 64), (64,), (257,), (33, 100)]
_VIT = [(384, 3, 16, 16), (384,), (197, 384), *_gpt_layer(384) * 12, (1000, 384), (1000,)]

# The sets that have targets.
MODELS = {
    "tiny": TensorSet(_TINY * 500),
    "resnet": TensorSet(_resnet50()),
    # Rank 16 on the projections of Llama-3 8B.
    "lora": TensorSet(
        [s for o, i in _llama_projections(4096, 1024, 14336) for s in ((16, i), (o, 16))] * 32
    ),
    "gpt2": TensorSet([(50257, 768), (1024, 768), *_gpt_layer(768) * 12, (768,), (768,)]),
    # Llama-3.2 1B.
    "llama": TensorSet(
        [(128256, 2048), *[*_llama_projections(2048, 512, 8192), (2048,), (2048,)] * 16, (2048,)]
    ),
}
# Those that no constant was tuned on.
CORNERS = {
    "vit": TensorSet(_VIT),
    "bert": TensorSet([(30522, 768), (512, 768), (2, 768), *_gpt_layer(768) * 12, (30522,)]),
    "unet": TensorSet(_unet(), channels_last=True),
    "moe": TensorSet([(32, 512), *[(704, 512), (704, 512), (512, 704)] * 32] * 4),
    "flat": TensorSet(_VIT, flat=True),
    "one": TensorSet([(1000, 1001)]),
    "speck": TensorSet([(10, 10)]),
    "many": TensorSet(_TINY * 5000),
}
