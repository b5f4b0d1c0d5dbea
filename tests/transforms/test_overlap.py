import collections
import functools

import pytest
import torch
from helpers import eager_jit
from llama_case import OPTIMIZER, case

import fntrainer as ft
from fntrainer import P
from fntrainer.cost.analysis import region_flops
from fntrainer.ir.instructions import Call, Start, Wait
from fntrainer.models import llama
from fntrainer.transforms import microbatch, overlap, pipeline, shard

BATCH = {"batch": P("dp")}
TP = {"params": llama.tensor_parallel("tp")}
WHOLE = 2**22  # The default bucket, which has room for all of this model.
LAYOUTS = {
    "dp": ({"dp": 2}, [shard(BATCH)]),
    "fsdp": ({"dp": 2}, [shard(BATCH, fsdp="dp")]),
    "fsdp microbatched": ({"dp": 2}, [shard(BATCH, fsdp="dp"), microbatch(2)]),
    "zero1": ({"dp": 2}, [shard(BATCH, fsdp={"opt_state": "dp"})]),
    "fsdp tp": ({"dp": 2, "tp": 2}, [shard(BATCH | TP, fsdp="dp")]),
    "1f1b fsdp": ({"pp": 2, "dp": 2}, [shard(BATCH, fsdp="dp"), pipeline("pp", 4)]),
    "dualpipev tp": ({"pp": 2, "tp": 2}, [shard(TP), pipeline("pp", 8, "dualpipev")]),
}


@functools.cache
def lowered_with(name, bucket_bytes=None):
    """Without `bucket_bytes`, there is no `overlap`."""
    axes, transforms = LAYOUTS[name]
    more = [] if bucket_bytes is None else [overlap(bucket_bytes)]
    return case(4).lower(*transforms, *more, mesh=ft.Mesh("cpu", **axes).simulated())


def traffic(lowered):
    totals = collections.Counter()
    for record in lowered.collectives():
        totals[record.kind, record.axes] += record.bytes
    return totals


def covers(stage):
    """For each start, the calls with matmuls that run before its wait."""
    flying, found = {}, {}
    for step in stage.instructions:
        if isinstance(step, Start):
            flying[step] = []
        elif isinstance(step, Wait):
            found[step.start] = flying.pop(step.start)
        elif isinstance(step, Call) and region_flops(step.region):
            for calls in flying.values():
                calls.append(step)
    return found


@pytest.mark.parametrize("bucket_bytes", [0, WHOLE])
@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.usual(
    "dp-4194304", "fsdp-0", "fsdp microbatched-4194304", "zero1-0", "fsdp tp-4194304", "1f1b fsdp-0"
)
def test_results_and_bytes_are_unchanged_and_memory_is_bounded(name, bucket_bytes, monkeypatch):
    # The bound is on the program's buffers. The communicator's copy of a bucket comes on top.
    monkeypatch.setattr("fntrainer.cost.footprint._packed", lambda start: 0)
    plain, overlapped = lowered_with(name), lowered_with(name, bucket_bytes)
    case(4).check(overlapped.compile())
    assert traffic(overlapped) == traffic(plain)
    for rank in (0, overlapped._mesh.size - 1):
        largest = max(record.bytes for record in overlapped.collectives(rank))
        extra = overlapped.memory_analysis(rank).peak_bytes - plain.memory_analysis(rank).peak_bytes
        assert extra <= 4 * largest


@pytest.mark.parametrize("bucket_bytes", [0, 2**16, WHOLE])
def test_fsdp_needs_three_collectives_a_layer(bucket_bytes):
    assert len(lowered_with("fsdp", bucket_bytes).collectives()) <= 3 * 4 + 12


@pytest.mark.parametrize("name", ["fsdp", "fsdp microbatched"])
def test_each_layers_gathers_and_scatters_run_under_another_layer(name):
    stage = lowered_with(name, 0)._program.stages[0]
    middle = {
        start: calls
        for start, calls in covers(stage).items()
        if start.origin.scope.startswith(("layers.1", "layers.2"))
    }
    assert {start.kind for start in middle} == {"all_gather", "reduce_scatter"}
    assert all(middle.values())
    assert not any(covers(lowered_with(name)._program.stages[0]).values())


def test_gradients_are_reduced_in_backward_whatever_the_optimizer():
    example, layout, mesh = case(1), shard(BATCH, fsdp="dp"), ft.Mesh("cpu", dp=2)

    def descend(params, batch):
        grads = ft.grad(llama.loss)(params, batch, example.config)
        return ft.tree.map(lambda p, g: p - 0.1 * g, params, grads)

    records = (
        eager_jit(descend, layout, mesh=mesh)
        .lower(example.args()[0], example.batches[0])
        .collectives()
    )
    assert {record.phase for record in records if record.kind == "reduce_scatter"} == {"backward"}


def test_a_pairs_collectives_run_under_the_other_half():
    plain, overlapped = lowered_with("dualpipev tp"), lowered_with("dualpipev tp", WHOLE)
    for stage in overlapped._program.stages:
        paired = {s: c for s, c in covers(stage).items() if s.task and s.task.pair is not None}
        hidden = [
            start
            for start, calls in paired.items()
            if any(c.task.pair == start.task.pair and c.task.name != start.task.name for c in calls)
        ]
        assert {"F" in start.task.name for start in hidden} == {True, False}
        assert len(hidden) > len(paired) / 2
    assert overlapped.overlap_analysis().exposed < plain.overlap_analysis().exposed


def test_transfers_are_posted_no_later_and_in_the_same_order():
    def transfers(stage):
        calls, found = 0, []
        for step in stage.instructions:
            calls += isinstance(step, Call) and region_flops(step.region) > 0
            if isinstance(step, Start) and step.peer is not None:
                found.append((f"{step.kind} {[*map(str, step.inputs + step.outputs)]}", calls))
        return found

    stages = (lowered_with("1f1b fsdp", *more)._program.stages for more in ([], [WHOLE]))
    gained = 0
    for plain, overlapped in zip(*stages, strict=True):
        for (name, before), (same, after) in zip(
            transfers(plain), transfers(overlapped), strict=True
        ):
            assert name == same and after <= before
            gained += before - after
    assert gained


def test_nothing_is_in_flight_across_a_host_read():
    def step(params, batch):
        def loss(params):
            hidden = batch @ params["first"]
            scale = hidden.detach().abs().max().item()
            return ((hidden / scale) @ params["second"]).square().mean()

        return ft.value_and_grad(loss)(params)

    torch.manual_seed(0)
    params = {name: torch.randn(4, 4, dtype=torch.float64) for name in ("first", "second")}
    batch = torch.randn(6, 4, dtype=torch.float64)
    mesh = ft.Mesh("cpu", dp=2).simulated()
    train = ft.jit(step, overlap(), shard(BATCH, fsdp="dp"), mesh=mesh, backend="eager")
    torch.testing.assert_close(ft.device_get(train(params, batch)), step(params, batch))


@pytest.mark.long
def test_llama_3_8b_on_a_modelled_h100_node():
    config = llama.Config(
        vocab_size=128256,
        hidden_size=4096,
        intermediate_size=14336,
        num_hidden_layers=32,
        num_attention_heads=32,
        num_key_value_heads=8,
        dtype=torch.bfloat16,
    )

    def step(params, opt_state, batch):
        loss, grads = ft.value_and_grad(llama.loss)(params, batch, config)
        updates, opt_state = OPTIMIZER.update(grads, opt_state, params)
        return ft.optim.apply_updates(params, updates), opt_state, loss

    params = ft.eval_shape(llama.init, ft.random.key(0), config)
    tokens = torch.empty(8, 8192, dtype=torch.int64, device="meta")
    train = ft.jit(step, shard(BATCH, fsdp="dp"), overlap(), mesh=ft.Mesh("cuda", dp=8))
    lowered = train.lower(params, OPTIMIZER.init(params), {"tokens": tokens, "labels": tokens})
    analysis = lowered.overlap_analysis("H100")
    assert 0 < analysis.exposed_share <= 0.10
    assert len(lowered.collectives()) <= 3 * 32 + 12


def test_without_overlap_all_communication_is_exposed():
    assert lowered_with("fsdp").overlap_analysis().exposed_share == pytest.approx(1)


def test_bad_arguments_are_refused():
    with pytest.raises(ft.Error, match="bucket_bytes"):
        overlap(-1)
    with pytest.raises(ft.Error, match="Did you mean 'H100'"):
        lowered_with("dp").overlap_analysis("h100")
