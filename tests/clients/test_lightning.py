"""Lightning in fp16 with loss scaling and clipping, which it refuses to torch's fused AdamW."""

import lightning
import pytest
import torch
import torch.nn.functional as F
from comparison import flat
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.plugins.environments import LightningEnvironment
from support import distance
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import apex
from apex.optimizers import FusedAdam, FusedAdamW

STEPS = 12
CLIP = 0.05
# Overflows for the first few steps.
INITIAL_SCALE = 2.0**20


class Classifier(lightning.LightningModule):
    def __init__(self, optimizer):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(16, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 4)
        )
        self.make_optimizer = optimizer

    def training_step(self, batch, index):
        return F.cross_entropy(self.layers(batch[0]), batch[1])

    def configure_optimizers(self):
        # With an eps this large, the size of a step depends on unscaling and clipping.
        return self.make_optimizer(self.parameters(), lr=1e-2, eps=1e-2, weight_decay=0.1)


def train(optimizer, device, fuse=False):
    """Returns how the weights changed, the last loss scale and the last gradient's norm."""
    torch.manual_seed(0)
    model = Classifier(optimizer)
    if fuse:
        assert apex.fuse(model).norms
    start = flat(model.parameters())
    data = TensorDataset(torch.randn(8 * STEPS, 16), torch.randint(4, (8 * STEPS,)))
    # As a plugin, since precision="16-mixed" turns into bf16 on the CPU.
    scaler = torch.amp.GradScaler(device, init_scale=INITIAL_SCALE)
    lightning.Trainer(
        accelerator=device,
        devices=1,
        # Naming the environment keeps Lightning from starting MPI to look for a cluster.
        plugins=[MixedPrecision("16-mixed", device, scaler), LightningEnvironment()],
        gradient_clip_val=CLIP,
        max_epochs=1,
        barebones=True,
    ).fit(model, DataLoader(data, batch_size=8))
    norm = flat(param.grad for param in model.parameters()).norm().item()
    return flat(model.parameters()) - start, scaler.get_scale(), norm


@pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")
@pytest.mark.parametrize("optimizer", [FusedAdam, FusedAdamW])
def test_fp16_with_clipping(device, optimizer):
    change, scale, norm = train(optimizer, device, fuse=True)
    stock_change, stock_scale, _ = train(torch.optim.AdamW, device)
    assert INITIAL_SCALE / 2 ** (STEPS - 4) <= scale == stock_scale < INITIAL_SCALE
    assert norm == pytest.approx(CLIP, rel=1e-4)
    assert distance(change, stock_change) < 4 * torch.finfo(torch.float16).eps
