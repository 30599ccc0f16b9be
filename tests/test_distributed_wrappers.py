"""A model under each of torch.distributed's wrappers, against one process with the whole batch."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from cluster import FOUR, NCCL, TWO, grid, line, on
from rig import build
from support import assert_same_bits, each_dtype, output_of
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    get_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.fsdp import CPUOffloadPolicy, FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

from apex.contrib.clip_grad import clip_grad_norm_
from apex.normalization import FusedLayerNorm, FusedRMSNorm
from apex.optimizers import FusedAdam, FusedAdamW

CLIP = dict(max_grad_norm=0.3)


def new_model(device, dtype=torch.float64):
    layers = [nn.Linear(7, 8), FusedLayerNorm(8), nn.Linear(8, 12), nn.Linear(12, 8)]
    return nn.Sequential(*layers, FusedRMSNorm(8), nn.Linear(8, 1)).to(device, dtype)


def train(model, optimizer, device, steps=range(3), mesh=None, dtype=torch.float64):
    """The ranks along `mesh` share each batch out."""
    for step in steps:
        batch = torch.randn(8, 4, 7, generator=torch.Generator().manual_seed(step))
        if mesh is not None:
            batch = batch.chunk(mesh.size())[mesh.get_local_rank()]
        (model(batch.to(device, dtype)) - 1).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def trained_alone(model, kind, device):
    model = copy.deepcopy(model)
    train(model, build(kind, model.parameters(), **CLIP, grad_norm_group="replicated"), device)
    return list(model.parameters())


def assert_same_weights(model, expected):
    for param, wanted in zip(model.parameters(), expected, strict=True):
        whole = param.to(wanted.device).full_tensor() if isinstance(param, DTensor) else param
        torch.testing.assert_close(whole, wanted, rtol=1e-10, atol=1e-10)


def with_ddp(device, zero):
    model = new_model(device)
    expected = trained_alone(model, "Adam", device)
    optimizer = build("Adam", model.parameters(), **CLIP, grad_norm_group="replicated")
    if zero:
        options = dict(optimizer.defaults, **CLIP, grad_norm_group="world")
        optimizer = ZeroRedundancyOptimizer(model.parameters(), FusedAdam, **options)
    train(nn.parallel.DistributedDataParallel(model), optimizer, device, mesh=line(device))
    assert_same_weights(model, expected)
    if zero:
        optimizer.consolidate_state_dict()
    if dist.get_rank() == 0:
        torch.save(optimizer.state_dict(), io.BytesIO())


@on(TWO, FOUR, NCCL)
@pytest.mark.parametrize("zero", [False, True], ids=["ddp", "zero"])
def test_data_parallel(cluster, zero):
    cluster.run(with_ddp, zero)


def with_fsdp1(device, use_orig_params):
    model = new_model(device)
    expected = trained_alone(model, "Adam", device)
    where = torch.device(device, 0) if device == "cuda" else torch.device(device)
    model = FullyShardedDataParallel(model, device_id=where, use_orig_params=use_orig_params)
    for kind in ("LAMB", "NovoGrad"):
        with pytest.raises(ValueError, match="FSDP1's flat shards"):
            build(kind, model.parameters())
    if dist.get_world_size() > 1:
        with pytest.raises(ValueError, match="needs grad_norm_group"):
            clip_grad_norm_(model.parameters(), 1.0)
    optimizer = build("Adam", model.parameters(), **CLIP, grad_norm_group="world")
    train(model, optimizer, device, mesh=line(device))
    with FullyShardedDataParallel.summon_full_params(model):
        assert_same_weights(model, expected)


@on(TWO, FOUR, NCCL)
@pytest.mark.parametrize("use_orig_params", [False, True])
def test_fsdp1(cluster, use_orig_params):
    cluster.run(with_fsdp1, use_orig_params)


def with_fsdp2(device, kind, form):
    model = new_model(device)
    expected, batch_mesh = trained_alone(model, kind, device), line(device)
    if form == "tensor parallel":
        plan = {
            "1": SequenceParallel(),
            "2": ColwiseParallel(input_layouts=Shard(1)),
            "3": RowwiseParallel(output_layouts=Replicate()),
        }
        inner, batch_mesh = grid(device)["inner"], grid(device)["outer"]
        parallelize_module(model, inner, plan)
        model[1].register_forward_pre_hook(
            lambda _, x: DTensor.from_local(x[0], inner, [Replicate()]), prepend=True
        )
        fully_shard(model, mesh=batch_mesh)
    elif form == "offload":
        fully_shard(model, mesh=line(device), offload_policy=CPUOffloadPolicy(pin_memory=False))
    else:
        fully_shard(model, mesh=grid(device) if form == "hybrid" else line(device))
    train(model, build(kind, model.parameters(), **CLIP), device, mesh=batch_mesh)
    assert_same_weights(model, expected)


@on(TWO, FOUR, NCCL)
@pytest.mark.parametrize("kind", ["AdamW", "LAMB", "NovoGrad"])
@pytest.mark.parametrize("form", ["sharded", "hybrid", "offload", "tensor parallel"])
def test_fsdp2(cluster, kind, form):
    cluster.run(with_fsdp2, kind, form)


def resume_on_another_mesh(device, kind, dtype, folder, state_dtype=None):
    def start(mesh):
        model = fully_shard(new_model(device, dtype), mesh=mesh)
        groups = [{"params": model.parameters(), "state_dtype": state_dtype}]
        return model, build(kind, groups, **CLIP)

    def named(pair):
        return dict(
            zip(["model_state_dict", "optim_state_dict"], get_state_dict(*pair), strict=True)
        )

    def whole(pair):
        return get_state_dict(*pair, options=StateDictOptions(full_state_dict=True))

    saving = start(line(device))
    train(*saving, device, dtype=dtype)
    dcp.save(named(saving), checkpoint_id=folder)

    for mesh in (grid(device), line(device)):
        loading = start(mesh)
        state = named(loading)
        dcp.load(state, checkpoint_id=folder)
        set_state_dict(*loading, **state)
        assert_same_bits(whole(loading), whole(saving))
    for pair in (saving, loading):
        train(*pair, device, range(3, 5), dtype=dtype)
    assert_same_bits(whole(loading), whole(saving))


@on(FOUR, NCCL)
@pytest.mark.parametrize("kind", ["Adam", "SGD", "MixedLamb", "NovoGrad"])
@each_dtype(dtypes=[torch.float32, torch.bfloat16])
def test_a_distributed_checkpoint_reshards(cluster, kind, dtype, tmp_path):
    cluster.run(resume_on_another_mesh, kind, dtype, tmp_path)


@on(FOUR, NCCL)
@each_dtype("state_dtype", [torch.bfloat16, torch.int8])
def test_compact_state_reshards(cluster, state_dtype, tmp_path):
    cluster.run(resume_on_another_mesh, "Adam", torch.bfloat16, tmp_path, state_dtype)


@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize("saved", [None, torch.int8], ids=str)
@pytest.mark.parametrize("loaded", [None, torch.bfloat16, torch.int8], ids=str)
def test_a_distributed_checkpoint_loads_into_any_state_dtype(flatten, saved, loaded, tmp_path):
    model, options = (
        new_model("cpu", torch.float32),
        StateDictOptions(flatten_optimizer_state_dict=flatten),
    )
    source, target = (build("Adam", model.parameters(), state_dtype=d) for d in (saved, loaded))
    train(model, source, "cpu", dtype=torch.float32)
    dcp.save(
        get_optimizer_state_dict(model, source, options=options),
        checkpoint_id=tmp_path,
        no_dist=True,
    )
    state = get_optimizer_state_dict(model, target, options=options)
    dcp.load(state, checkpoint_id=tmp_path, no_dist=True)
    set_optimizer_state_dict(model, target, state, options=options)
    assert next(iter(target.state.values()))["exp_avg"].dtype == (loaded or torch.float32)
    actual, expected = (o.state_dict()["state"][0]["exp_avg_sq"].float() for o in (target, source))
    torch.testing.assert_close(actual, expected, rtol=0 if loaded is None else 1 / 8, atol=0)


def test_a_distributed_checkpoint_of_torch_loads_in_part(tmp_path):
    model = new_model("cpu")
    theirs, ours = torch.optim.AdamW(model.parameters()), FusedAdamW(model.parameters())
    train(model, theirs, "cpu")
    dcp.save(get_optimizer_state_dict(model, theirs), checkpoint_id=tmp_path, no_dist=True)
    state, planner = (
        get_optimizer_state_dict(model, ours),
        dcp.DefaultLoadPlanner(allow_partial_load=True),
    )
    dcp.load(state, checkpoint_id=tmp_path, planner=planner, no_dist=True)
    set_optimizer_state_dict(model, ours, state)
    assert_same_bits(ours.state_dict()["state"], theirs.state_dict()["state"])


def test_the_example(device):
    ranks = "2" if device == "cpu" else "1"
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    script = ["examples/train_fsdp.py", "--steps", "20", "--device", device]
    output = output_of(*launch, "--nproc-per-node", ranks, *script, GLOO_SOCKET_IFNAME="lo")
    losses = [float(line.split()[3]) for line in output.splitlines() if line.startswith("step")]
    assert losses[-1] < 4 < losses[0]
