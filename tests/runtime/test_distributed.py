"""Real gloo ranks on loopback. A rank takes seconds to start, so each launch runs many checks."""

import functools
import gc
import itertools
import os
import random
import time
from unittest import mock

import llama_case
import pytest
import torch
import torch.distributed as dist
from helpers import assert_trees_close, eager_jit, randn

import fntrainer as ft
from fntrainer import P
from fntrainer.ir import messages
from fntrainer.ir.instructions import Start
from fntrainer.ir.origin import Origin
from fntrainer.models import llama
from fntrainer.runtime.distributed import shared_memory
from fntrainer.runtime.distributed.communicator import DistributedRank
from fntrainer.runtime.distributed.shape_exchange import shape_exchange
from fntrainer.runtime.distributed.world import join
from fntrainer.sharding.mesh import peers
from fntrainer.transforms import microbatch, shard

pytestmark = pytest.mark.timeout(400)
TP, DP = {"params": llama.tensor_parallel("tp")}, {"batch": P("dp")}


def mesh_of(**axes):
    return ft.Mesh("cpu", **axes)


def assert_layout_matches(split, microbatches=(1, 2), **axes):
    for count in microbatches:
        llama_case.assert_matches(split, microbatch(count), mesh=mesh_of(**axes), layers=1)


def data_parallel():
    assert_layout_matches(shard(DP), dp=2)


def fsdp():
    # Without microbatches, it runs in two more checks below.
    assert_layout_matches(shard(DP, fsdp="dp"), microbatches=[2], dp=2)


def zero1():
    assert_layout_matches(shard(DP, fsdp={"opt_state": "dp"}), dp=2)


def tensor_parallel():
    assert_layout_matches(shard(TP), tp=2)


def context_parallel():
    assert_layout_matches(shard({"batch": P(None, "cp")}), cp=2)


def compiled_by_inductor():
    split, mesh = shard(DP, fsdp="dp"), mesh_of(dp=2)
    llama_case.assert_matches(split, mesh=mesh, backend="inductor", layers=1)


def sharded_init_then_training_on_each_ranks_own_rows():
    case, mesh, key = llama_case.case(1), mesh_of(dp=2), ft.random.key(0)
    train = case.jit(shard(DP | {"params.embed_tokens": P("dp")}, fsdp="dp"), mesh=mesh)
    lowered = train.lower(*ft.eval_shape(case.init, key), case.batches[0])
    state = eager_jit(case.init, mesh=mesh, out_like=lowered.inputs[:2])(key)

    def on_own_rows(params, opt_state, batch):
        own = ft.tree.map(lambda x: x.chunk(2)[mesh.index("dp")], batch)
        return train(params, opt_state, ft.from_local(own, mesh, P("dp")))

    params, _, history = case.check(on_own_rows, state)
    assert train._compiles == [lowered] and type(history[0]["loss"]) is torch.Tensor
    assert len(params["embed_tokens"]["weight"].to_local()) == (34, 33)[dist.get_rank()]
    assert_trees_close(ft.tree.map(lambda x: x.full_tensor(), params), case.expected[0], 1e-9)


def refusals_reach_every_rank():
    rank, mesh = dist.get_rank(), mesh_of(dp=2)
    total = eager_jit(lambda batch, scale: batch["x"].sum() * scale, shard(DP), mesh=mesh)
    x = torch.arange(4.0)
    with pytest.raises(ft.Error, match=r"(?s)batch.x differs between ranks.*from_local"):
        total({"x": x.roll(rank)}, 1.0)
    with pytest.raises(ft.Error, match="scale differs between ranks"):
        total({"x": x}, 1.0 + rank)
    assert total({"x": x}, 2.0) == 12
    with pytest.raises(ft.Error, match="traced different programs"):
        total({"x": torch.ones(6 + 2 * rank)}, 1.0)
    with pytest.raises(ft.Error, match="traced different programs"):
        eager_jit(lambda batch: batch.sum() + rank, shard(DP), mesh=mesh)(x)
    own = x + rank
    with pytest.raises(ft.Error, match="closes over differs between ranks"):
        eager_jit(lambda batch: (batch * own).sum(), shard(DP), mesh=mesh)(x)
    with pytest.raises(ft.Error, match="size is 4, but the world size is 2"):
        eager_jit(lambda batch: batch.sum(), shard(DP), mesh=mesh_of(dp=4))(x)
    with pytest.raises(ft.Error, match="deal rows out as"):
        ft.from_local(torch.ones(1 + 2 * rank), mesh, P("dp"))
    with pytest.raises(ft.Error, match="different trees"):
        ft.from_local([x] * (1 + rank), mesh, P("dp"))


def five_validation_samples_and_then_one():
    mesh = mesh_of(dp=2)
    mean = eager_jit(lambda batch: batch.mean(), mesh=mesh)
    for shares, expected in ((([1.0, 2, 3], [4.0, 5]), 3), (([7.0], []), 7)):
        assert mean(ft.from_local(torch.tensor(shares[dist.get_rank()]), mesh, P("dp"))) == expected


def steady_shapes_are_not_waited_for_and_a_change_is_caught():
    rank, mesh = dist.get_rank(), mesh_of(dp=2)

    def rows(count, even=True, name="x"):
        return len(ft.from_local({name: torch.ones(count)}, mesh, P("dp"), even=even)[name])

    # By default a short last batch may follow any number of full ones.
    assert [rows(n, even=False, name="y") for n in (*[3] * 6, 3 - rank)] == [*[6] * 6, 5]
    assert rows(4) == 8  # All ranks may change together.
    assert [rows(3) for _ in range(5)] == [6] * 5
    # Rank 1 starts its call only after rank 0 has finished its own.
    side = dist.new_group([0, 1])
    if rank == 0:
        assert rows(3) == 6
    dist.barrier(side)
    if rank == 1:
        with pytest.raises(ft.Error, match=r"(?s)changed on rank 1 only.*drop even=True"):
            rows(2)
    dist.barrier(side)
    if rank == 0:
        shape_exchange(join(2, "cpu"))._unread[-1].work.wait()
        with pytest.raises(ft.Error, match="changed on rank 1 only"):
            rows(3)
    assert [rows(3 - rank * (call == 5)) for call in range(6)] == [6] * 5 + [5]


def hsdp():
    split = shard({"batch": P(("copies", "dp"))}, fsdp="dp")
    assert_layout_matches(split, copies=2, dp=2)


def fsdp_with_sequence_parallelism():
    split = shard(DP | TP, fsdp="dp", tags={"*residual": P("dp", "tp")})
    assert_layout_matches(split, dp=2, tp=2)


def fsdp_over_context_and_data_in_another_order_than_the_mesh():
    split = shard({"batch": P("dp", "cp")}, fsdp=("cp", "dp"))
    assert_layout_matches(split, microbatches=[1], dp=2, cp=2)


def dtensors_hold_the_whole_value():
    mesh, x = mesh_of(a=2, unused=1, b=2), randn(10, 3)
    for spec in (P(("a", "b")), P(("b", "a")), P("b", "a"), P(None, "b")):
        double = eager_jit(lambda x: x * 2, shard({"x": spec}), mesh=mesh)
        doubled = double(ft.device_put(x, double.lower(x).inputs[0]))
        assert torch.equal(doubled.full_tensor(), x * 2)
        assert torch.equal(ft.device_get(double(doubled + 1)), x * 4 + 2)  # Made by DTensor's ops.
        assert len(double._compiles) == 1
        moved = eager_jit(lambda x: x * 2, shard({"x": P("a", "b")}), mesh=mesh)(doubled)
        assert torch.equal(moved.full_tensor(), x * 4)


def replicas_of_own_rows_must_be_equal():
    mesh = mesh_of(dp=2, tp=2)
    total = eager_jit(lambda batch: batch.sum(), mesh=mesh)
    with pytest.raises(ft.Error, match="hold the same part of it"):
        total(ft.from_local(torch.full((3,), dist.get_rank()), mesh, P("dp")))
    assert total(ft.from_local(torch.full((3,), mesh.index("dp")), mesh, P("dp"))) == 3


def flags_and_nans_survive_reductions():
    def step(batch):
        return batch.amax(0), (batch > 0).any(0).long(), (batch > 0).all(0)

    batch = torch.ones(4, 5)
    batch.diagonal().fill_(torch.nan)
    assert_trees_close(eager_jit(step, shard(DP), mesh=mesh_of(dp=4))(batch), step(batch))


def collectives_agree_with_their_definitions():
    """By pairwise exchanges, through gloo and shared memory, and by the calls that NCCL gets."""
    mesh, rank = mesh_of(a=2, b=2), dist.get_rank()
    communicator = DistributedRank(join(4, "cpu"), mesh, [(("a",), ()), (("a", "b"), ())])
    reducing = itertools.product(("all_reduce", "reduce_scatter"), ("sum", "max", "min"))
    # The widest tensor then has a message of its own, as a large one does.
    small = mock.patch.multiple(messages, _LARGE_PART_BYTES=36, _LARGE_WHOLE_BYTES=72)
    for way, axes, (kind, reduction), widths, dtype in itertools.product(
        ("gloo", "shared memory", "nccl"),
        (("a",), ("b", "a")),
        (*reducing, ("all_gather", "sum"), ("all_to_all", "sum")),
        ((3,), (2, 9, 0, 1)),
        (torch.float64, torch.int32),
    ):
        members = peers(mesh, rank, axes)
        sent = [
            torch.stack([randn(len(members), width, seed=m) * 9 for m in members]).to(dtype)
            for width in widths
        ]
        combine = {
            "sum": functools.partial(torch.sum, dtype=dtype),
            "max": torch.amax,
            "min": torch.amin,
        }
        own = members.index(rank)
        expected = [x[:, own] if kind in ("reduce_scatter", "all_to_all") else x for x in sent]
        if kind in ("all_reduce", "reduce_scatter"):
            expected = [combine[reduction](x, 0) for x in expected]
        outputs = [x.new_zeros(x.shape) for x in expected]
        communicator._on_gloo = way != "nccl"
        step = Start(kind, axes, (), (), Origin(), reduction)
        with small, mock.patch.object(shared_memory, "_MOST_BLOCKS", 0 if way == "gloo" else 9):
            communicator.finish(communicator.start(step, [x[own] for x in sent], outputs))
        assert_trees_close(outputs, expected)


def sums_with_several_in_flight(communicator, seed):
    """Rank 1 reads late, so a block that is used again too soon shows. Returns what was busy."""
    choices, pending, busiest = random.Random(seed), [], 0
    step, rank = Start("all_reduce", ("dp",), (), (), Origin()), dist.get_rank()
    (outboxes,) = communicator._outboxes.values()
    for number in range(60):
        size = choices.choice([10, 9_000, 20_001, 70_000])
        output = torch.empty(size)
        started = communicator.start(step, [torch.full([size], number + rank / 2)], [output])
        pending.append((started, output, 2 * number + 0.5))
        busiest = max(busiest, len(outboxes._busy))
        while pending and (number == 59 or choices.random() < 0.5):
            started, output, expected = pending.pop(choices.randrange(len(pending)))
            time.sleep(0.003 * rank)
            communicator.finish(started)
            assert (output == expected).all()
    return busiest, len(outboxes._busy)


def shared_memory_is_reused_only_once_read():
    def connected():
        return DistributedRank(join(2, "cpu"), mesh_of(dp=2), [(("dp",), ())])

    with mock.patch.object(shared_memory, "_CAPACITY", 2**18):  # The largest message is larger.
        communicator = connected()
        busiest, left = sums_with_several_in_flight(communicator, seed=0)
        assert busiest > 2 and left <= busiest
        assert sums_with_several_in_flight(communicator, seed=1)[0] > 2
    # As on another machine, one rank finds some other file under its peer's path.
    with mock.patch("os.readlink", os.readlink if dist.get_rank() else lambda path: "/dev/null"):
        apart = connected()
    assert sums_with_several_in_flight(apart, seed=0) == (0, 0)

    step, size = Start("all_reduce", ("dp",), (), (), Origin()), 10_000 + dist.get_rank()
    communicator = connected()
    with pytest.raises(ft.Error, match="out of step"):
        communicator.finish(communicator.start(step, [torch.ones(size)], [torch.empty(size)]))
    communicator = connected()
    if dist.get_rank():
        del communicator
        gc.collect()
    else:
        with pytest.raises(ft.Error, match="closed by rank 1"):
            communicator.finish(communicator.start(step, [torch.ones(3)], [torch.empty(3)]))


CHECKS = {
    "two": [
        tensor_parallel,
        sharded_init_then_training_on_each_ranks_own_rows,
        refusals_reach_every_rank,
        five_validation_samples_and_then_one,
        steady_shapes_are_not_waited_for_and_a_change_is_caught,
        shared_memory_is_reused_only_once_read,
    ],
    "four": [
        fsdp_over_context_and_data_in_another_order_than_the_mesh,
        dtensors_hold_the_whole_value,
        replicas_of_own_rows_must_be_equal,
        flags_and_nans_survive_reductions,
        collectives_agree_with_their_definitions,
    ],
    "more layouts of two": [data_parallel, fsdp, zero1, context_parallel, compiled_by_inductor],
    "more layouts of four": [hsdp, fsdp_with_sequence_parallelism],
}


def run_checks(group):
    for check in CHECKS[group]:
        check()
    return len(CHECKS[group])


@pytest.mark.ranks
@pytest.mark.parametrize(
    "size, group",
    [
        (2, "two"),
        (4, "four"),
        pytest.param(2, "more layouts of two", marks=pytest.mark.compiled),
        pytest.param(4, "more layouts of four", marks=pytest.mark.long),
    ],
)
def test_real_ranks(size, group, monkeypatch):
    monkeypatch.setenv("FNTRAINER_TIMEOUT", "240")
    assert ft.launch(run_checks, size, group) == [len(CHECKS[group])] * size
