"""Trains the small GPT under FSDP2.

torchrun --standalone --nproc-per-node 2 examples/train_fsdp.py
"""

import argparse
import os
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from train_gpt import CONFIGS, GPT, Block

from apex.normalization import FusedLayerNorm
from apex.optimizers import FusedAdamW


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--device", choices=CONFIGS, default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument("--steps", type=int, default=100)
    args = parser.parse_args()
    config = CONFIGS[args.device]

    if args.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if args.device == "cuda" else "gloo")
    mesh = init_device_mesh(args.device, (dist.get_world_size(),))
    torch.manual_seed(0)
    model = GPT(config, FusedLayerNorm)
    for block in model.body:
        if isinstance(block, Block):
            fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)
    # The params are DTensors now, so the norm that this clips is that of the whole model.
    optimizer = FusedAdamW(model.parameters(), config.lr, max_grad_norm=1.0)

    text = torch.tensor(list("\n".join(topics.values()).encode()), device=args.device)
    windows = text.unfold(0, config.context + 1, 1)
    torch.manual_seed(dist.get_rank())
    for step in range(1, args.steps + 1):
        loss = model(windows[torch.randint(len(windows), (config.batch,))])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0 and (step == 1 or step % 10 == 0):
            print(f"step {step:4}  loss {loss:.3f}  gradient norm {optimizer.grad_norm:.3f}")
    dist.barrier()  # lets gloo's threads finish with the last backward pass before Python exits
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
