"""The parameter shapes of real models."""

Shapes = list[tuple[int, ...]]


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


MODELS: dict[str, Shapes] = {
    "tiny": [(64, 64), (64,), (257,), (33, 100)] * 500,
    "resnet": _resnet50(),
    # Rank 16 on the projections of Llama-3 8B.
    "lora": [s for o, i in _llama_projections(4096, 1024, 14336) for s in ((16, i), (o, 16))] * 32,
    "gpt2": [(50257, 768), (1024, 768), *_gpt_layer(768) * 12, (768,), (768,)],
    # Llama-3.2 1B.
    "llama": [
        (128256, 2048),
        *[*_llama_projections(2048, 512, 8192), (2048,), (2048,)] * 16,
        (2048,),
    ],
    # ViT-S/16, which no constant was tuned on.
    "vit": [(384, 3, 16, 16), (384,), (197, 384), *_gpt_layer(384) * 12, (1000, 384), (1000,)],
}
