"""Any subset of the transforms, in any order, on any mesh, gives one device's results."""

import random
import re
import warnings

import deepseek_case
import llama_case
import pytest
import torch
from helpers import assert_trees_close
from llama_case import TOLERANCE, case

import fntrainer as ft
from fntrainer import P, optim
from fntrainer.models import deepseek_v3, llama
from fntrainer.transforms import (
    cudagraph,
    microbatch,
    mixed_precision,
    offload,
    overlap,
    pipeline,
    place,
    remat,
    shard,
)

SCHEDULES = ["gpipe", "1f1b", "interleaved", "zb_h1", "zbv", "dualpipev"]
TP = {"params": llama.tensor_parallel("tp")}
# Adam would magnify the rounding of a gradient that is nearly zero.
MOMENTUM = optim.chain(optim.clip_by_global_norm(0.25), optim.sgd(0.1, momentum=0.9))


@ft.transform(phase="rewrite")
def rewrite_nothing(program):
    return program.map_graphs(lambda module: module)


def seeds(quick, total):
    return [*range(quick), *(pytest.param(n, marks=pytest.mark.long) for n in range(quick, total))]


def draw_sharding(rng):
    axes = {
        axis: rng.choice([2, 2, 3]) for axis in rng.sample(["dp", "tp", "cp"], rng.randint(1, 2))
    }
    dp, cp = (axis if axis in axes else None for axis in ("dp", "cp"))
    specs = {"batch": P(dp, cp)} | (TP if "tp" in axes else {})
    fsdp = dp and rng.choice([None, "dp", {"opt_state": "dp"}])
    sequence = "tp" in axes and not cp and rng.random() < 0.5
    return axes, shard(specs, fsdp=fsdp, tags={"*residual": P(dp, "tp")} if sequence else None)


def draw(rng):
    axes, layout = draw_sharding(rng) if rng.random() < 0.8 else ({}, None)
    staging = rng.choice(["pipeline", "pipeline", "place", None])
    transforms = [layout]
    if staging:
        axes["pp"] = 2
    if staging == "pipeline":
        transforms.append(pipeline("pp", rng.randint(4, 5), rng.choice(SCHEDULES)))
    else:
        transforms.append(rng.choice([None, microbatch(rng.randint(2, 3))]))
    if staging == "place":
        transforms.append(place("pp", {f"layers.{index}": rng.randrange(2) for index in range(2)}))
    optional = overlap(rng.choice([0, 2**14, 2**22])), cudagraph(), rewrite_nothing
    transforms = [*filter(None, transforms), *(t for t in optional if rng.random() < 0.6)]
    rng.shuffle(transforms)
    return transforms, ft.Mesh("cpu", **dict(rng.sample(sorted(axes.items()), len(axes))))


def check(transforms, mesh, backend="eager", layers=2):
    """No capture may fall back: that would hide a fault behind a right result."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "cudagraph runs")
        warnings.filterwarnings("ignore", "Parts of this step are replicated")
        return case(layers).assert_matches(*transforms, mesh=mesh, backend=backend)


@pytest.mark.parametrize("seed", seeds(5, 24))
@pytest.mark.usual("0", "2", "4")
def test_random_transforms_on_a_random_mesh(seed):
    transforms, mesh = draw(random.Random(seed))
    check(transforms, mesh.simulated())


def draw_experts(rng):
    axes, fsdp = rng.choice([({"ep": 2}, None), ({"dp": 2, "ep": 2}, {"params": "dp"})])
    specs = {"batch": P(tuple(axes)), "params": deepseek_v3.expert_parallel("ep")}
    transforms = [shard(specs, fsdp=fsdp, dispatch=rng.choice(["static", "ragged"]))]
    pipelined = pipeline("pp", 4, rng.choice(SCHEDULES))
    transforms.append(rng.choice([None, microbatch(2), pipelined, place("pp", {"layers.1": 1})]))
    axes |= {"pp": 2} if transforms[-1] and transforms[-1].name != "microbatch" else {}
    transforms += [t for t in (overlap(), cudagraph()) if rng.random() < 0.5]
    return [*filter(None, transforms)], ft.Mesh("cpu", **axes)


def tight_budget(rng, lower):
    """A budget between the smallest that can be met and what the step takes without one."""
    with pytest.raises(ft.Error, match="smallest budget") as refusal:
        lower(remat(budget=0))
    smallest = int(re.search(r"met is (\d+)", str(refusal.value))[1])
    return remat(budget=smallest * rng.choice([1, 1.1]))


@pytest.mark.filterwarnings("error:cudagraph runs")
@pytest.mark.filterwarnings(
    "ignore:Parts of this step are replicated", "ignore:This step takes more"
)
@pytest.mark.parametrize("seed", seeds(3, 40))
def test_random_memory_transforms_join_them(seed):
    rng = random.Random(seed)
    model, drawn = (deepseek_case, draw_experts) if seed % 4 == 3 else (llama_case, draw)
    transforms, mesh = drawn(rng)
    # float32 beside float64 takes every path that bfloat16 does, and can be checked closely.
    rounds = rng.random() < 0.5
    trained = model.case(3, optimizer=MOMENTUM)
    transforms += [mixed_precision(torch.float32)] * rounds
    if rng.random() < 0.7:
        names = rng.choice([(), "*residual", "layers"])
        transforms.append(offload(names, state=rng.choice(["opt_state", "params"])))

    def lower(*more):
        chosen = rng.sample([*transforms, *more], len(transforms) + len(more))
        return trained.lower(*chosen, mesh=mesh.simulated())

    policy = rng.choice([None, "full", "full", "dots", "*residual", "budget"])
    more = [tight_budget(rng, lower) if policy == "budget" else remat(policy)] if policy else []
    found = trained.run(lower(*more).compile())
    assert_trees_close(ft.device_get(found), trained.expected, 1e-5 if rounds else TOLERANCE)


def every_schedule(ranks):
    for schedule in SCHEDULES:
        check([pipeline("pp", 2 * ranks, schedule)], ft.Mesh("cpu", pp=ranks), layers=ranks)
    for axis, layout in (("dp", shard({"batch": P("dp")}, fsdp="dp")), ("tp", shard(TP))):
        if ranks == 4:
            check([pipeline("pp", 4, "zbv"), layout, overlap()], ft.Mesh("cpu", pp=2, **{axis: 2}))
    return ft.Mesh("cpu", pp=ranks).index("pp")


@pytest.mark.ranks
@pytest.mark.timeout(400)
@pytest.mark.parametrize("ranks", [2, pytest.param(4, marks=pytest.mark.long)])
def test_every_schedule_on_real_ranks(ranks):
    assert ft.launch(every_schedule, ranks, ranks) == list(range(ranks))


def all_four_compiled():
    transforms = [
        cudagraph(),
        overlap(),
        pipeline("pp", 4, "dualpipev"),
        shard({"batch": P("dp")}, fsdp="dp"),
    ]
    lowered = check(transforms, ft.Mesh("cpu", pp=2, dp=2), "inductor")
    return sum(partition.captured for partition in lowered.partitions())


@pytest.mark.compiled
@pytest.mark.ranks
@pytest.mark.long
@pytest.mark.timeout(600)
def test_all_four_transforms_compiled_on_four_real_ranks():
    assert all(ft.launch(all_four_compiled, 4))
