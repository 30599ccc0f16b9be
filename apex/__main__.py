"""`python -m apex` says what is installed, and checks it against torch on each device."""

import platform
import sys
from importlib import metadata
from pathlib import Path

import torch
from torch import Tensor, nn

from apex._build import BUILD
from apex.normalization import FusedLayerNorm
from apex.optimizers import FusedAdam

# Not a multiple of any vector width, so that the tails run too.
SHAPE = (37, 1001)


def describe() -> dict[str, str]:
    version = next((d.version for d in metadata.distributions(name="apex-fused")), "not installed")
    return {
        "apex-fused": f"{version}, in {Path(__file__).parent}",
        "Python": platform.python_version(),
        "torch": torch.__version__,
        "CPU back end": torch.backends.cpu.get_cpu_capability(),
        "CUDA back end": f"nvcc {BUILD.nvcc}" if BUILD.nvcc else "not built",
        "architectures": ", ".join(BUILD.architectures) or "none",
    }


def devices() -> dict[str, str]:
    """Maps a label to each device."""
    found = {"cpu": "cpu"}
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        found[f"cuda:{index} ({gpu.name}, sm_{gpu.major}{gpu.minor})"] = f"cuda:{index}"
    return found


def check_adam(device: str) -> None:
    start, grad = torch.randn(2, *SHAPE, device=device)

    def step(optimizer: type[FusedAdam | torch.optim.AdamW]) -> Tensor:
        weight: Tensor = start.clone()
        weight.grad = grad.clone()
        optimizer([weight], lr=0.1, weight_decay=0.1).step()
        return weight

    torch.testing.assert_close(step(FusedAdam), step(torch.optim.AdamW))


def check_layer_norm(device: str) -> None:
    x, dy = torch.randn(2, *SHAPE, device=device)
    x.requires_grad_()

    def forward_and_backward(norm: nn.Module) -> list[Tensor]:
        y = norm.to(device)(x)
        return [y, *torch.autograd.grad(y, [x, *norm.parameters()], dy)]

    ours, theirs = (forward_and_backward(n(SHAPE[1])) for n in (FusedLayerNorm, nn.LayerNorm))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


def main() -> int:
    for name, value in describe().items():
        print(f"{name:16}{value}")
    print()
    torch.manual_seed(0)
    status = 0
    for label, device in devices().items():
        for name, check in (("FusedAdam", check_adam), ("FusedLayerNorm", check_layer_norm)):
            try:
                check(device)
            except (AssertionError, RuntimeError) as error:
                print(f"{name:16}FAILED on {label}: {error}")
                status = 1
            else:
                print(f"{name:16}agrees with torch on {label}")
    return status


if __name__ == "__main__":
    sys.exit(main())
