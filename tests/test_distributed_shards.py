"""DTensors and hand-made shards, against one process that holds everything."""

import copy
import itertools
import math
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from cluster import FOUR, FOUR_ON_A_GPU, NCCL, TWO, grid, line, on
from rig import KINDS, build, each_kind, random_params
from scarcity import runs_out
from support import assert_close, assert_same_bits, each_dtype
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.testing._internal.distributed import fake_pg  # noqa: F401 (registers the back end)

from apex import _distributed
from apex.contrib.clip_grad import clip_grad_norm_
from apex.normalization import FusedLayerNorm, FusedRMSNorm
from apex.optimizers import FusedGradScaler, FusedMuon

# Uneven shards, and empty ones.
SHAPES = [(37, 9), (1, 8), (5, 3), (6, 6), (3, 20), (11,), (4,)]
R = Replicate()


def spreads(device):
    """A mesh and placements for each of SHAPES, as FSDP over tensor parallelism leaves them."""
    mesh = grid(device)
    return [
        (mesh, [Shard(0), Shard(1)]),
        (mesh, [Shard(0), R]),
        (mesh, [R, Shard(0)]),
        (mesh, [R, R]),
        (mesh["outer"], [Shard(0)]),
        (mesh["inner"], [Shard(0)]),
        (mesh, [Shard(0), Shard(0)]),
    ]


def spread_as(tensor, mesh, placements):
    return distribute_tensor(tensor.detach().clone(), mesh, placements, src_data_rank=None)


def shard_of(tensor, like):
    return spread_as(tensor, like.device_mesh, like.placements)


def sharded_pair(device, dtype=torch.float32, layouts=None):
    wholes = random_params(device, SHAPES, dtype)
    layouts = layouts or spreads(device)
    return wholes, [spread_as(w, *layout) for w, layout in zip(wholes, layouts, strict=True)]


def give_gradients(wholes, shards):
    for whole, shard in zip(wholes, shards, strict=True):
        whole.grad = torch.randn(whole.shape).to(whole)
        shard.grad = shard_of(whole.grad, shard)


def assert_shards_of(shards, wholes):
    for shard, whole in zip(shards, wholes, strict=True):
        expected, scale = shard_of(whole, shard).to_local(), whole.abs().max().item()
        assert_close(shard.to_local(), expected, roundings=2, scale=scale)


def collectives_in(call):
    with torch.autograd.profiler.profile() as profile:
        call()
    return sum(event.name.startswith("c10d::") for event in profile.function_events)


def step_like_one_process(device, kind, dtype, options):
    wholes, shards = sharded_pair(device, dtype)
    single, spread = (build(kind, p, max_grad_norm=2.0, **options) for p in (wholes, shards))
    single.grad_norm_group = "replicated"
    for _ in range(3):
        give_gradients(wholes, shards)
        single.step()
        collectives = collectives_in(spread.step)
        assert_close(spread.grad_norm, single.grad_norm)
    stages = 2 if "LAMB" in kind.upper() or kind == "NovoGrad" else 1
    assert collectives == (stages if dist.get_world_size() > 1 else 0)
    assert_shards_of(shards, wholes)
    key = spread._layout.moments[0]
    states = [[o.state[p][key] for p in o._params] for o in (spread, single)]
    assert [state.placements for state in states[0]] == [p.placements for p in shards]
    assert_shards_of(*states)


@on(TWO, FOUR, NCCL, FOUR_ON_A_GPU)
@each_kind
@each_dtype(dtypes=[torch.float32, torch.bfloat16])
def test_every_optimizer(cluster, kind, dtype):
    cluster.run(step_like_one_process, kind, dtype, {})


@on(FOUR, FOUR_ON_A_GPU)
def test_novograd_with_the_largest_magnitude(cluster):
    cluster.run(step_like_one_process, "NovoGrad", torch.float16, dict(norm_type=0))


def without_other_ranks():
    """Exchanges over a group that sends nothing, so that one rank's failure leaves none waiting."""
    fake, plan = dist.new_group(backend="fake"), _distributed.plan_exchange
    return mock.patch.object(
        _distributed, "plan_exchange", lambda *a: plan(*a)._replace(groups=(fake.group_name,))
    )


def retry_failed_steps(device, kind):
    def stepped_once():
        torch.manual_seed(0)
        wholes, shards = sharded_pair(device)
        optimizer = build(kind, shards, max_grad_norm=2.0)
        give_gradients(wholes, shards)
        optimizer.step()
        return optimizer

    def local_values(optimizer):
        tensors = [t for p in optimizer._params for t in (p, *optimizer.state[p].values())]
        return [(t.to_local() if isinstance(t, DTensor) else t).clone() for t in tensors]

    with without_other_ranks():
        expected, optimizer = stepped_once(), stepped_once()
        before = local_values(expected)
        expected.step()
        for allowance in itertools.count():
            if not runs_out(optimizer.step, device, allowance):
                break
            assert_same_bits(local_values(optimizer), before)
    assert allowance > 0, "the step never ran out"
    assert_same_bits(local_values(optimizer), local_values(expected))


@on(TWO, FOUR_ON_A_GPU)
@pytest.mark.parametrize("kind", ["LAMB", "NovoGrad"])
def test_running_out_of_memory_around_an_exchange_changes_nothing(cluster, kind):
    cluster.run(retry_failed_steps, kind)


def keep_compact_state(device, dtype):
    wholes, shards = sharded_pair(device)
    optimizers = [build("Adam", wholes), build("Adam", shards, state_dtype=dtype)]
    give_gradients(wholes, shards)
    for optimizer in optimizers:
        optimizer.step()
    assert_shards_of(shards, wholes)
    exact, compact = (o.state_dict()["state"] for o in optimizers)
    for i, shard in enumerate(shards):
        expected = shard_of(exact[i]["exp_avg_sq"], shard).to_local()
        actual = compact[i]["exp_avg_sq"].to_local().float()
        torch.testing.assert_close(actual, expected, rtol=1 / 8, atol=2**-30)


@on(FOUR, NCCL)
@each_dtype(dtypes=[torch.bfloat16, torch.int8])
def test_compact_state(cluster, dtype):
    cluster.run(keep_compact_state, dtype)


def muon_takes_whole_matrices(device):
    layouts = [(line(device), [R]), *[(line(device), [Shard(0)])] * 6]
    wholes, shards = sharded_pair(device, layouts=layouts)
    with pytest.raises(ValueError, match="needs whole matrices"):
        FusedMuon(shards[:4])
    give_gradients(wholes, shards)
    for p in (wholes, shards):
        FusedMuon([{"params": p[:1]}, {"params": p[1:], "use_muon": False}]).step()
    assert_shards_of(shards, wholes)


@on(TWO)
def test_muon(cluster):
    cluster.run(muon_takes_whole_matrices)


def clip_like_one_process(device, p):
    wholes, shards = sharded_pair(device)
    give_gradients(wholes, shards)
    assert_close(clip_grad_norm_(shards, 0.5, p), torch.nn.utils.clip_grad_norm_(wholes, 0.5, p))
    assert_shards_of([s.grad for s in shards], [w.grad for w in wholes])
    if dist.get_rank() == dist.get_world_size() - 1:
        shards[0].grad.to_local()[-1, -1] = math.nan
    assert clip_grad_norm_(shards, 0.5, p).isnan()


@on(FOUR, FOUR_ON_A_GPU)
@pytest.mark.parametrize("p", [1, 2, math.inf])
def test_clip_grad_norm(cluster, p):
    cluster.run(clip_like_one_process, p)


def skip_together(device, scaler_class):
    wholes, shards = sharded_pair(device, layouts=[(line(device), [Shard(0)])] * len(SHAPES))
    optimizer, scaler = build("Adam", shards), scaler_class(device, init_scale=8)
    scaler.scale(torch.ones((), device=device))
    give_gradients(wholes, shards)
    if dist.get_rank() == 0:
        shards[1].grad.to_local()[0, -1] = math.inf
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 4
    assert_shards_of(shards, wholes)


@on(TWO, NCCL)
@pytest.mark.parametrize("scaler_class", [FusedGradScaler, torch.amp.GradScaler])
def test_an_overflow_on_one_rank_skips_the_step_on_all(cluster, scaler_class):
    cluster.run(skip_together, scaler_class)


def hold_different_params(device):
    wholes = random_params(device, SHAPES)
    for whole in wholes:
        whole.grad = torch.randn_like(whole)
    norm = torch.nn.utils.get_total_norm([whole.grad for whole in wholes])
    # Of several ranks, the last has no gradient at all.
    owners = max(dist.get_world_size() - 1, 1)
    own = copy.deepcopy(wholes)
    for i, param in enumerate(own):
        param.grad = param.grad if i % owners == dist.get_rank() else None

    if dist.get_world_size() > 1:
        with pytest.raises(ValueError, match="needs grad_norm_group"):
            build("SGD", own, max_grad_norm=1.0).step()
        assert_same_bits(own, wholes)
    optimizer = build("SGD", own, max_grad_norm=1.0, grad_norm_group=dist.group.WORLD)
    optimizer.step()
    assert_close(optimizer.grad_norm, norm)
    assert copy.deepcopy(optimizer).grad_norm_group == "world"
    assert_close(clip_grad_norm_(own, 1.0, grad_norm_group="world"), norm)


@on(TWO, FOUR, NCCL)
def test_plain_tensors_need_a_group(cluster):
    cluster.run(hold_different_params)


def destroy_a_used_group(device):
    params = random_params(device, SHAPES)
    for param in params:
        param.grad = torch.randn_like(param)
    group = dist.new_group()
    clip_grad_norm_(params, 1.0, grad_norm_group=group)
    dist.destroy_process_group(group)
    group = weakref.ref(group)
    assert group() is None


@on(TWO)
def test_a_destroyed_group_is_let_go(cluster):
    cluster.run(destroy_a_used_group)


def form_a_pipeline(device):
    mesh = grid(device)
    stages = [random_params(device, SHAPES) for _ in range(2)]
    grads = [[torch.randn_like(p) for p in stage] for stage in stages]
    norm = torch.nn.utils.get_total_norm([*grads[0], *grads[1]])
    stage = mesh.get_local_rank("outer")
    params = [spread_as(p, mesh["inner"], [Shard(0)]) for p in stages[stage][1:]]
    for param, grad in zip(params, grads[stage][1:], strict=True):
        param.grad = shard_of(grad, param)
    with pytest.raises(ValueError, match="needs grad_norm_group"):
        build("Adam", params, max_grad_norm=1.0).step()
    plain = stages[stage][0]  # which the stage's ranks all hold
    spread = spread_as(plain, mesh["inner"], [R])
    plain.grad, spread.grad = grads[stage][0], shard_of(grads[stage][0], spread)
    for first, group in [(plain, mesh.get_group("outer")), (spread, "world")]:
        optimizer = build("LAMB", [first, *params], grad_norm_group=group)
        optimizer.step()
        assert_close(optimizer.grad_norm, norm)
    with pytest.raises(ValueError, match="Make them DTensors"):
        build("LAMB", [plain, *params], grad_norm_group="world").step()


@on(FOUR, FOUR_ON_A_GPU)
def test_pipeline_stages_of_dtensors(cluster):
    cluster.run(form_a_pipeline)


def have_misplaced_gradients(device):
    mesh, size = line(device), dist.get_world_size()
    wholes, shards = sharded_pair(device, layouts=[(mesh, [Shard(1)])] + [(mesh, [R])] * 6)
    give_gradients(wholes, shards)
    shards[0].grad = spread_as(wholes[0].grad, mesh, [Shard(0)])
    for whole, shard in zip(wholes[1:], shards[1:], strict=True):
        shard.grad = DTensor.from_local(whole.grad / size, mesh, [Partial()])
    build("LAMB", wholes).step()
    build("LAMB", shards).step()
    assert_shards_of(shards, wholes)
    assert_shards_of([s.grad for s in shards], [w.grad for w in wholes])


@on(TWO, NCCL)
def test_gradients_that_are_placed_otherwise(cluster):
    cluster.run(have_misplaced_gradients)


def load_across_layouts(device, dtype):
    wholes, shards = sharded_pair(device, dtype)
    single = build("Adam", wholes)
    give_gradients(wholes, shards)
    single.step()
    shards = [shard_of(whole, like) for whole, like in zip(wholes, shards, strict=True)]
    spread = build("Adam", shards)
    spread.load_state_dict(single.state_dict())
    again = build("Adam", wholes)
    again.load_state_dict(spread.state_dict())
    assert_same_bits(again.state_dict(), single.state_dict())


@on(FOUR)
@each_dtype(dtypes=[torch.float16, torch.bfloat16])
def test_whole_state_loads_into_shards_and_back(cluster, dtype):
    cluster.run(load_across_layouts, dtype)


def normalize_shards(device, cls, placement, with_residual):
    mesh, whole = line(device), cls(24, device=device)
    whole.weight.data.normal_()
    norm = copy.deepcopy(whole)
    for name, param in whole.named_parameters():
        setattr(norm, name, torch.nn.Parameter(spread_as(param, mesh, [R])))
    *inputs, upstream = torch.randn(2 + with_residual, 2, 7, 24, device=device)
    shards = [spread_as(x, mesh, [placement]).requires_grad_() for x in inputs]

    def run(module, tensors, gradient):
        results = module(*tensors)
        output = results[0] * results[1] if with_residual else results
        output.backward(gradient(output))
        return [output, *(t.grad for t in [*tensors, *module.parameters()])]

    expected = run(whole, [x.requires_grad_() for x in inputs], lambda _: upstream)
    actual = run(norm, shards, lambda output: shard_of(upstream, output))
    if placement == Shard(1):
        assert (actual[0].placements, norm.weight.grad.placements) == ((placement,), (Partial(),))
    for ours, theirs in zip(actual, expected, strict=True):
        assert_close(ours.full_tensor(), theirs)


@on(TWO, FOUR, NCCL)
@pytest.mark.parametrize("cls", [FusedLayerNorm, FusedRMSNorm])
@pytest.mark.parametrize("placement", [Shard(0), Shard(1), Shard(2), R], ids=str)
@pytest.mark.parametrize("with_residual", [False, True])
def test_norms_of_dtensors(cluster, cls, placement, with_residual):
    cluster.run(normalize_shards, cls, placement, with_residual)


@pytest.mark.parametrize("kind", KINDS)
def test_a_group_is_checked_at_once(kind):
    with pytest.raises(ValueError, match="grad_norm_group must be"):
        build(kind, random_params("cpu"), grad_norm_group="all")
