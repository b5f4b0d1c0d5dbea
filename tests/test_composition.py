"""Any subset of the transforms, in any order, on any mesh, gives one device's results."""

import random
import warnings

import pytest
from llama_case import case

import fntrainer as ft
from fntrainer import P
from fntrainer.models import llama
from fntrainer.transforms import cudagraph, microbatch, overlap, pipeline, place, shard

SCHEDULES = ["gpipe", "1f1b", "interleaved", "zb_h1", "zbv", "dualpipev"]
TP = {"params": llama.tensor_parallel("tp")}


@ft.transform(phase="rewrite")
def rewrite_nothing(program):
    return program.map_graphs(lambda module: module)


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


@pytest.mark.parametrize("seed", range(24))
def test_random_transforms_on_a_random_mesh(seed):
    transforms, mesh = draw(random.Random(seed))
    check(transforms, mesh.simulated())


def every_schedule(ranks):
    for schedule in SCHEDULES:
        check([pipeline("pp", 2 * ranks, schedule)], ft.Mesh("cpu", pp=ranks), layers=ranks)
    for axis, layout in (("dp", shard({"batch": P("dp")}, fsdp="dp")), ("tp", shard(TP))):
        if ranks == 4:
            check([pipeline("pp", 4, "zbv"), layout, overlap()], ft.Mesh("cpu", pp=2, **{axis: 2}))
    return ft.Mesh("cpu", pp=ranks).index("pp")


@pytest.mark.timeout(400)
@pytest.mark.parametrize("ranks", [2, 4])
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


@pytest.mark.timeout(600)
def test_all_four_transforms_compiled_on_four_real_ranks():
    assert all(ft.launch(all_four_compiled, 4))
