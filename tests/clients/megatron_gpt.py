"""Trains a tiny Megatron-Core GPT by each recipe, and saves the results in the given folder.

Megatron chooses between apex and torch when it is imported, so each needs a process of its own.
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module

VOCABULARY, LENGTH = 128, 16
HAS_APEX = "apex.optimizers" in sys.modules
# The model's width and the optimizer's options. FastLayerNormFN serves widths from 1024.
RECIPES = {
    "adam": (64, {}),
    "sgd": (1024, dict(optimizer="sgd")),
    "bf16": (64, dict(bf16=True)),
    "distributed": (64, dict(bf16=True, use_distributed_optimizer=True)),
}


def build(width, options):
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    # With an eps this large, the size of a step depends on clipping.
    settings = OptimizerConfig(lr=1e-2, adam_eps=1e-4, weight_decay=0.1, clip_grad=0.5, **options)
    config = TransformerConfig(
        num_layers=1,
        hidden_size=width,
        ffn_hidden_size=128,
        num_attention_heads=4,
        kv_channels=16,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        bf16=settings.bf16,
        params_dtype=torch.bfloat16 if settings.bf16 else torch.float32,
        persist_layer_norm=HAS_APEX,
    )
    model = GPTModel(config, get_gpt_layer_local_spec(), VOCABULARY, LENGTH).cuda()
    # The same weights in either dtype, so that the fp32 run can judge the others.
    torch.manual_seed(0)
    for param in model.parameters():
        if param.dim() == 2:
            param.detach().copy_(torch.randn(param.shape).mul(0.02).bfloat16())
    buffers = DistributedDataParallelConfig(
        grad_reduce_in_fp32=True, use_distributed_optimizer=settings.use_distributed_optimizer
    )
    model = DistributedDataParallel(
        config, buffers, Float16Module(config, model) if settings.bf16 else model
    )
    return model, get_megatron_optimizer(settings, [model])


def train(model, optimizer, steps):
    """Returns the loss and the gradient norm of each step."""
    tokens = torch.randint(VOCABULARY, (4, LENGTH), generator=torch.Generator().manual_seed(0))
    tokens, positions = tokens.cuda(), torch.arange(LENGTH).expand(4, -1).cuda()
    future = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool).triu(1).cuda()
    log = []
    for _ in range(steps):
        model.zero_grad_buffer()
        optimizer.zero_grad()
        loss = model(tokens, positions, future, labels=tokens.roll(-1, 1)).mean()
        loss.backward()
        model.finish_grad_sync()
        _, norm, _ = optimizer.step()
        log.append((loss.item(), float(norm)))
    return log


def weights(model):
    """In fp32: a bf16 model's are the optimizer's masters."""
    masters = [getattr(param, "main_param", param) for param in model.parameters()]
    return torch.cat([master.detach().flatten() for master in masters]).cpu()


def save(model, optimizer, folder):
    torch.save((model.state_dict(), optimizer.state_dict()), folder / "checkpoint.pt")
    if optimizer.config.use_distributed_optimizer:
        optimizer.save_parameter_state(folder / "moments.pt")


def load(model, optimizer, folder):
    model_state, optimizer_state = torch.load(folder / "checkpoint.pt", weights_only=False)
    model.load_state_dict(model_state)
    optimizer.load_state_dict(optimizer_state)
    if optimizer.config.use_distributed_optimizer:
        optimizer.load_parameter_state(folder / "moments.pt")


def run(recipe, folder):
    model, optimizer = build(*recipe)
    start = weights(model)
    log = train(model, optimizer, 2)
    save(model, optimizer, folder)
    log += train(model, optimizer, 2)
    results = dict(
        optimizer=type(optimizer.optimizer).__module__,
        norm=type(next(m for name, m in model.named_modules() if "layernorm" in name)).__name__,
        log=torch.tensor(log),
        change=weights(model) - start,
    )
    if HAS_APEX:
        model, optimizer = build(*recipe)
        load(model, optimizer, folder)
        train(model, optimizer, 2)
        results["resumed"] = weights(model) - start
    return results


def main(folder):
    folder = Path(folder)
    torch.cuda.set_device(0)
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    parallel_state.initialize_model_parallel()
    torch.save({name: run(RECIPES[name], folder) for name in RECIPES}, folder / "results.pt")
    dist.destroy_process_group()
