"""Whole training steps of transformers' models, eager, with random weights and clipping."""

import importlib.util
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

import apex
from benchmarks.harness import Call, Case, Result

ADAMW = dict(lr=1e-4, weight_decay=0.1)
GPT2 = dict(model_type="gpt2")
LLAMA_1B = dict(
    model_type="llama",
    vocab_size=128256,
    hidden_size=2048,
    intermediate_size=8192,
    num_hidden_layers=16,
    num_attention_heads=32,
    num_key_value_heads=8,
    tie_word_embeddings=True,
)


@dataclass(frozen=True)
class Recipe:
    """
    Attributes:
        dtype: That of the weights. fp32 runs under autocast to bf16; bf16 has fp32 masters.
        speedup: How many times as fast as torch a step must be.
        memory_limit: The most memory that it may take, as a share of torch's.
    """

    config: dict
    batch: tuple[int, int]
    dtype: torch.dtype
    speedup: float
    memory_limit: float = 1.0


RECIPES = {
    "llama 2x2048 bf16": Recipe(LLAMA_1B, (2, 2048), torch.bfloat16, 1.4, memory_limit=0.75),
    "llama 2x2048 autocast": Recipe(LLAMA_1B, (2, 2048), torch.float32, 1.25),
    "gpt2 16x1024 autocast": Recipe(GPT2, (16, 1024), torch.float32, 1.15),
}


def build(recipe: Recipe, device: str) -> tuple[nn.Module, Tensor]:
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(**recipe.config, use_cache=False)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=recipe.dtype)
        return model.train(), torch.randint(config.vocab_size, recipe.batch)


def loss_of(model: nn.Module, tokens: Tensor, recipe: Recipe) -> Tensor:
    with torch.autocast(tokens.device.type, torch.bfloat16, recipe.dtype == torch.float32):
        return model(input_ids=tokens, labels=tokens).loss


def our_step(recipe: Recipe, device: str) -> Call:
    model, tokens = build(recipe, device)
    with torch.no_grad():
        expected = loss_of(model.eval(), tokens, recipe)
        summary = apex.fuse(model)
        assert summary.losses, summary
        assert not summary.skipped, summary
        # One rounding to bf16, which both runs make of every logit.
        torch.testing.assert_close(loss_of(model, tokens, recipe), expected, rtol=2**-8, atol=0)
    model.train()
    optimizer = apex.optimizers.FusedAdamW(model.parameters(), **ADAMW, max_grad_norm=1.0)

    def step() -> None:
        loss_of(model, tokens, recipe).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def torch_step(recipe: Recipe, device: str) -> Call:
    model, tokens = build(recipe, device)
    masters = params = list(model.parameters())
    has_masters = recipe.dtype != torch.float32
    if has_masters:
        masters = [p.detach().float() for p in params]
        for master in masters:
            master.grad = torch.empty_like(master)
    optimizer = torch.optim.AdamW(masters, **ADAMW, fused=True)

    def step() -> None:
        loss_of(model, tokens, recipe).backward()
        with torch.no_grad():
            if has_masters:
                torch._foreach_copy_([p.grad for p in masters], [p.grad for p in params])
            torch.nn.utils.clip_grad_norm_(masters, 1.0)
            optimizer.step()
            if has_masters:
                torch._foreach_copy_(params, masters)
        model.zero_grad()

    return step


def cases(device: str) -> list[Case]:
    if device != "cuda" or importlib.util.find_spec("transformers") is None:
        return []
    return [
        Case(
            f"training {name}",
            {
                "apex": partial(our_step, recipe, device),
                "torch": partial(torch_step, recipe, device),
            },
            limit=partial(Result.peer_limit, speedup=recipe.speedup),
            memory_limit=recipe.memory_limit,
        )
        for name, recipe in RECIPES.items()
    ]
