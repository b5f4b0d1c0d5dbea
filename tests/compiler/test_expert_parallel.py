"""DeepSeek-V3 with its experts on several ranks, under the other transforms."""

import collections
import functools

import pytest
import torch
from deepseek_case import case
from helpers import assert_trees_close
from llama_case import ragged_batch
from test_experts import host_reads
from test_overlap import covers

import fntrainer as ft
from fntrainer import P, optim
from fntrainer.models import deepseek_v3
from fntrainer.transforms import cudagraph, overlap, pipeline, shard

# A fallback gives the right result too, so only its warning tells that something went wrong.
pytestmark = [
    pytest.mark.filterwarnings("error:cudagraph runs"),
    pytest.mark.filterwarnings("error:Parts of this step"),
]
WAYS = ["static", "ragged"]
MESHES = {
    "ep=2": {"ep": 2},
    "ep=4": {"ep": 4},
    "ep dp": {"dp": 2, "ep": 2},
    "ep tp": {"ep": 2, "tp": 2},
    "ep pp": {"pp": 2, "ep": 2},
    "ep dp pp": {"pp": 2, "dp": 2, "ep": 2},
}
# Momentum keeps the gradients themselves in the state that is compared.
SGD = optim.chain(optim.clip_by_global_norm(0.25), optim.sgd(0.1, momentum=0.9))


def transforms(axes, dispatch):
    data = tuple(axis for axis in ("dp", "ep") if axis in axes)
    specs = deepseek_v3.expert_parallel("ep")
    if "tp" in axes:
        specs = specs | deepseek_v3.tensor_parallel("tp")
    fsdp = {"params.layers.*.mlp.experts": "dp", "params": data} if "dp" in axes else None
    split = shard({"params": specs, "batch": P(data)}, fsdp=fsdp, dispatch=dispatch)
    if "pp" in axes:
        return split, pipeline("pp", 4, "dualpipev"), overlap(), cudagraph()
    return (split,)


def case_for(axes):
    return case(4, batch_size=16, length=6, optimizer=SGD) if "pp" in axes else case(optimizer=SGD)


@functools.cache
def lowered_on(name, dispatch):
    axes = MESHES[name]
    mesh = ft.Mesh("cpu", **axes).simulated()
    return case_for(axes).lower(*transforms(axes, dispatch), mesh=mesh)


def check_even_and_lopsided_routes(example, train):
    example.check(train)
    # Every token takes experts 0 and 1, which share a rank, and none takes 4 to 7.
    state = example.args()[:2]
    for layer in state[0]["layers"][1:]:
        layer["mlp"]["gate"]["e_score_correction_bias"] += torch.tensor(
            [9, 9, 0, 0, -9, -9, -9, -9]
        )
    expected = example.step(*state, example.batches[0])
    assert all(x[0] * 3 == x.sum() and not x[4:].any() for x in expected[2]["counts"])
    assert_trees_close(ft.device_get(train(*state, example.batches[0])), expected, 1e-9)


@pytest.mark.parametrize("dispatch", WAYS)
@pytest.mark.parametrize("name", MESHES)
@pytest.mark.usual("ep=2-static", "ep tp-static", "ep pp-static", "ep=2-ragged")
def test_simulated_ranks_equal_one_device(name, dispatch):
    check_even_and_lopsided_routes(case_for(MESHES[name]), lowered_on(name, dispatch).compile())


def on_real_ranks(names):
    for name in names:
        for dispatch in WAYS:
            axes, example = MESHES[name], case_for(MESHES[name])
            lowered = example.lower(*transforms(axes, dispatch), mesh=ft.Mesh("cpu", **axes))
            check_even_and_lopsided_routes(example, lowered.compile())
    return names


@pytest.mark.ranks
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "ranks, names",
    [
        (2, ["ep=2"]),
        pytest.param(4, ["ep=4", "ep dp", "ep tp", "ep pp"], marks=pytest.mark.long),
        pytest.param(8, ["ep dp pp"], marks=pytest.mark.long),
    ],
)
def test_real_ranks_equal_one_device(ranks, names, monkeypatch):
    monkeypatch.setenv("FNTRAINER_TIMEOUT", "600")
    assert ft.launch(on_real_ranks, ranks, names) == [names] * ranks


def test_experts_and_dense_weights_are_gathered_over_their_own_axes():
    gathers = [c for c in lowered_on("ep dp", "static").collectives() if c.kind == "all_gather"]
    assert {c.axes for c in gathers if c.scope.endswith(".experts")} == {("dp",), ("ep",)}
    assert {frozenset(c.axes) for c in gathers if "attn" in c.scope} == {frozenset(("dp", "ep"))}


def test_the_static_way_is_one_capture_that_replays_changing_routes_bit_for_bit():
    example, axes = case(), MESHES["ep dp"]
    mesh, chosen = ft.Mesh("cpu", **axes).simulated(), (*transforms(axes, "static"), overlap())
    captured = example.lower(*chosen, cudagraph(whole=True), mesh=mesh)
    runs = []
    for lowered in (captured, example.lower(*chosen, mesh=mesh)):
        state, history = example.args()[:2], []
        for seed in range(20):
            *state, metrics = lowered.compile()(*state, ragged_batch(seed, 8, 12, 67))
            history.append(metrics)
        runs.append(ft.device_get((state, history)))
    assert [part.captured for part in captured.partitions()] == [True]
    assert len({tuple(metrics["counts"][0].tolist()) for metrics in runs[0][1]}) == 20
    assert_trees_close(*runs, tol=0)


def test_the_ragged_way_reads_the_host_once_a_layer_and_is_captured_around_that():
    example, mesh = case(3), ft.Mesh("cpu", ep=2).simulated()
    lowered = example.assert_matches(*transforms({"ep"}, "ragged"), cudagraph(), mesh=mesh)
    assert host_reads(lowered) == 2
    parts = lowered.partitions()
    assert parts[0].captured and parts[-1].captured
    assert all(part.captured or 'dispatch="ragged"' in part.reason for part in parts)


@pytest.mark.parametrize("dtype, whole", [(torch.bfloat16, True), (torch.float32, False)])
def test_an_h100_captures_grouped_matmuls_in_bfloat16_only(dtype, whole):
    chosen = *transforms({"ep"}, "static"), cudagraph()
    parts = case(dtype=dtype).lower(*chosen, mesh=ft.Mesh("cuda", ep=2)).partitions()
    assert (len(parts) == 1) == whole
    assert all(part.captured or "group offsets on the host" in part.reason for part in parts)


def exchanges(lowered):
    """For each start that moves tokens, the calls with matmuls that run under it."""
    found = (covers(stage).items() for stage in lowered._program.stages)
    return [
        (start, calls) for stage in found for start, calls in stage if start.origin.moves_tokens
    ]


@pytest.mark.parametrize("dispatch", WAYS)
def test_overlap_hides_tokens_under_the_shared_experts(dispatch):
    lowered = case(3).lower(*transforms({"ep"}, dispatch), overlap(), mesh=ft.Mesh("cpu", ep=2))
    found = exchanges(lowered)
    assert len(found) >= 8
    for start, calls in found:
        assert calls, start
        if start.origin.phase == "forward":
            assert all("shared_experts" in call.origin.scope for call in calls)


@pytest.mark.parametrize("dispatch", WAYS)
@pytest.mark.usual("static")
def test_overlap_hides_tokens_under_the_paired_microbatch(dispatch):
    example = case(4, first_k_dense_replace=0, n_shared_experts=0, batch_size=16, length=4)
    chosen = *transforms({"ep"}, dispatch), pipeline("pp", 8, "dualpipev"), overlap()
    lowered = example.assert_matches(*chosen, mesh=ft.Mesh("cpu", pp=2, ep=2).simulated())
    paired = [(start, calls) for start, calls in exchanges(lowered) if start.task.pair is not None]
    layers = collections.defaultdict(set)
    for start, _ in paired:
        layers[start.task].add(start.origin.scope)
    # Where one half has more layers than the other, its last ones run alone.
    most = {
        task.pair: len(found) for task, found in sorted(layers.items(), key=lambda x: len(x[1]))
    }
    uneven = {task.pair for task, found in layers.items() if len(found) != most[task.pair]}
    even = [(start, calls) for start, calls in paired if start.task.pair not in uneven]
    assert len(even) >= 20
    for start, calls in even:
        assert any(call.task != start.task for call in calls), start
