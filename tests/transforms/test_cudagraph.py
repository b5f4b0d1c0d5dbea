"""`cudagraph`, on the CPU recorder: what is captured, and that replay follows its inputs."""

import itertools

import llama_case
import pytest
import torch
import torch.nn.functional as F
from capture_case import (
    FSDP,
    assert_follows,
    by_item,
    captured,
    captures_of,
    mesh,
    mlp_step,
    sgd,
    tagged,
)
from helpers import assert_trees_close, eager_jit, randn

import fntrainer as ft
from fntrainer import P, optim
from fntrainer.models import llama
from fntrainer.transforms import cudagraph, microbatch, overlap, pipeline, place, shard

# A fallback gives the right result too, so only its warning tells that a replay was wrong.
pytestmark = pytest.mark.filterwarnings("error:cudagraph runs")
aten = torch.ops.aten


# Whole steps


TP = shard({"params": llama.tensor_parallel("tp")})


@pytest.mark.parametrize(
    ("sizes", "transforms"),
    [
        ({}, []),
        ({}, [microbatch(2)]),
        ({"dp": 2}, [FSDP]),
        ({"dp": 3}, [FSDP, overlap()]),
        ({"dp": 2}, [shard({"batch": P("dp")}, fsdp={"opt_state": "dp"}), overlap()]),
        ({"tp": 2}, [TP]),
    ],
    ids=["alone", "microbatch", "fsdp", "uneven fsdp", "zero1", "tp"],
)
@pytest.mark.usual("alone", "microbatch", "fsdp", "tp")
def test_a_safe_step_is_one_capture_with_its_optimizer_and_collectives(sizes, transforms):
    whole = cudagraph(whole=True)
    lowered = llama_case.assert_matches(*transforms, whole, mesh=mesh(**sizes))
    assert captured(lowered) == [True]
    assert bool(lowered.collectives()) == bool(sizes)
    assert lowered.compile()._captures.count() == mesh(**sizes).size


@pytest.mark.parametrize(
    ("sizes", "transforms"),
    [
        ({"pp": 2}, [pipeline("pp", 4, "1f1b")]),
        ({"pp": 2}, [pipeline("pp", 4, "zbv"), overlap()]),
        ({"pp": 2, "dp": 2}, [pipeline("pp", 4, "dualpipev"), FSDP, overlap()]),
        ({"pp": 2, "tp": 2}, [pipeline("pp", 4, "dualpipev"), TP, overlap()]),
        ({"pp": 2}, [place("pp", {"layers.0": 0, "layers.1": 1}), microbatch(2)]),
    ],
    ids=["1f1b", "zbv", "dualpipev fsdp", "dualpipev tp", "place"],
)
@pytest.mark.usual("1f1b", "dualpipev fsdp", "place")
def test_stages_replay_and_their_transfers_stay_outside(sizes, transforms):
    lowered = llama_case.assert_matches(*transforms, cudagraph(), mesh=mesh(**sizes))
    for rank in (0, mesh(**sizes).size - 1):
        reasons = {p.reason for p in lowered.partitions(rank) if not p.captured}
        assert any(captured(lowered, rank)) and any("sends and receives" in x for x in reasons)


@pytest.mark.parametrize("schedule", ["1f1b", "zb_h1", "interleaved", "zbv", "dualpipev"])
@pytest.mark.usual("1f1b", "zbv")
def test_graphs_are_captured_for_each_slot_and_not_for_each_microbatch(schedule):
    counts = []
    for microbatches in (24, 48):
        params = [randn(4, 4, seed=seed) for seed in range(4)]
        transforms = pipeline("pp", microbatches, schedule), cudagraph()
        train = eager_jit(mlp_step, *transforms, mesh=mesh(pp=2))
        for seed in range(3 if microbatches == 24 else 1):
            batch = randn(48, 4, seed=seed)
            assert_trees_close(ft.device_get(train(params, batch)), mlp_step(params, batch))
        captures = captures_of(train, params, batch)
        counts.append(
            (captures.count(), [len(r.plan.static_buffers) for _, r in captures.replayers])
        )
    assert counts[0] == counts[1]


def test_1f1b_holds_as_many_forward_graphs_as_it_has_microbatches_alive():
    params, batch = [randn(4, 4, seed=seed) for seed in range(4)], randn(16, 4)
    train = eager_jit(mlp_step, pipeline("pp", 16), cudagraph(), mesh=mesh(pp=4))
    for stage, replayer in captures_of(train, params, batch).replayers[:3]:
        tasks = (next(body.program.calls(), None) for body in replayer.plan.bodies)
        assert sum(bool(c and c.task and "F" in c.task.name) for c in tasks) == 4 - stage


@pytest.mark.compiled
def test_compiled_regions_replay_and_a_hidden_read_in_them_is_caught():
    def fn(x):
        return by_item(x.sin() + 1) * 2

    def plain(w, x):
        return w + (x * x).sum()

    train, w = ft.jit(plain, cudagraph(), donate_argnums=0), torch.zeros(3)
    for step in range(4):
        w = train(w, torch.full((2,), float(step)))
    assert w.tolist() == [28.0] * 3
    with pytest.warns(ft.PerformanceWarning, match="partition 0"):
        assert_follows(ft.jit(fn, cudagraph()), fn, (4,))


# Replay follows its inputs


def test_replay_follows_changing_rates():
    train, w = eager_jit(sgd, cudagraph(), donate_argnums=0), torch.zeros((), dtype=torch.float64)
    for rate in (0.1, 0.2, 0.3):
        w = train(w, rate)
    assert w.item() == pytest.approx(-0.6, abs=1e-15)


def test_replay_follows_a_schedule_and_a_closed_over_tensor():
    opt, scale = optim.sgd(lambda count: 0.1 * (count + 1)), torch.ones(2)

    def step(w, state):
        updates, state = opt.update(scale * 1, state, w)
        return optim.apply_updates(w, updates), state

    train, w = eager_jit(step, cudagraph(), donate_argnums=(0, 1)), torch.zeros(2)
    state = opt.init(w)
    for factor in (1, 1, 1, 10):
        scale.fill_(factor)
        w, state = train(w, state)
    assert w.tolist() == pytest.approx([-4.6, -4.6])


def test_replay_follows_keys():
    def mask(key, x):
        with ft.random.seeded(key):
            return F.dropout(x, 0.5)

    jitted, x = eager_jit(mask, cudagraph()), torch.ones(64)
    for seed in (7, 8):
        jitted(ft.random.key(seed), x)
    first, second, third = (jitted(ft.random.key(seed), x) for seed in (0, 1, 0))
    assert torch.equal(first, third) and not torch.equal(first, second)
    assert torch.equal(second, mask(ft.random.key(1), x))


def test_earlier_results_stay_valid():
    def step(total, x):
        return total + x, total + x * 1.0

    train, total, losses = eager_jit(step, cudagraph(), donate_argnums=0), torch.zeros(()), []
    for _ in range(4):
        total, loss = train(total, 0.25)
        losses.append(loss)
    assert total == 1.0 and [loss.item() for loss in losses] == [0.25, 0.5, 0.75, 1.0]


def test_donated_state_is_used_in_place_and_other_inputs_are_left_alone():
    def step(w, x):
        return w @ x

    for fn in (step, lambda w, x: w + x):  # A kernel can write the second in place itself.
        train, w = eager_jit(fn, cudagraph(), donate_argnums=0), randn(3, 3)
        expected, address = w.clone(), w.data_ptr()
        for seed in range(4):
            x = randn(3, 3, seed=seed + 1)
            w, expected = train(w, x), fn(expected, x)
            assert w.data_ptr() == address and torch.equal(x, randn(3, 3, seed=seed + 1))
        assert_trees_close(w, expected)


def test_swapped_in_state_is_followed_and_the_state_that_it_displaces_survives():
    train, w = eager_jit(sgd, cudagraph(), donate_argnums=0), torch.zeros(2)
    for _ in range(3):
        w = train(w, 1.0)
    address, view, restored = w.data_ptr(), w[1:], torch.full((2,), 10.0)
    del w
    for expected in (9.0, 8.0):
        restored = train(restored, 1.0)
        assert restored.tolist() == [expected] * 2 and view.tolist() == [-3.0]
    del view
    restored = train(restored, 1.0)
    assert restored.tolist() == [7.0, 7.0] and restored.data_ptr() == address


def test_displaced_state_survives_a_step_that_raises():
    def step(w, index):
        return w + w[index].sum()

    train, w = eager_jit(step, cudagraph(), donate_argnums=0), torch.ones(2)
    for index in (0, 1, 0):
        w = train(w, torch.tensor([index]))
    with pytest.raises(IndexError):
        train(torch.zeros(2), torch.tensor([5]))
    assert w.tolist() == [8.0, 8.0] and train(w, torch.tensor([1])).tolist() == [16.0, 16.0]


def test_state_may_come_back_in_other_places():
    def step(a, b, teacher):
        return a + teacher, b * 2

    train = eager_jit(step, cudagraph(), donate_argnums=(0, 1))
    a, b, c = (randn(3, seed=seed) for seed in range(3))
    for order in [(0, 1, 2)] * 3 + list(itertools.permutations(range(3))):
        args = [(a, b, c)[index] for index in order]
        expected, kept = step(*args), args[2].clone()
        (a, b), c = train(*args), args[2]
        assert_trees_close((a, b, c), (*expected, kept))


def test_a_restored_copy_is_followed_on_a_mesh():
    case = llama_case.case(2)
    train = case.lower(FSDP, cudagraph(), mesh=mesh(dp=2)).compile()
    first = case.check(train)
    case.check(train)
    assert_trees_close(ft.device_get(first), case.expected, llama_case.TOLERANCE)


def test_a_first_call_in_inference_mode_does_not_spoil_later_ones():
    jitted = eager_jit(sgd, cudagraph(), donate_argnums=0)
    with torch.inference_mode():
        w = jitted(jitted(torch.zeros(2), 1.0), 2.0)
    assert jitted(jitted(w, 3.0), 4.0).tolist() == [-10.0, -10.0]


# Partitions


def with_item(x):
    y = x.sin()
    return (y * y.sum().item()).cos()


def with_mask(x):
    y = x.sin()
    return (y + y[y > 0].sum()).cos()


def with_masked_write(x):
    y = x.sin()
    return y.index_put((y > 0,), x[:1] * 2).cos()


def with_tag(x):
    return tagged(x.sin()).cos()


@pytest.mark.parametrize(
    ("fn", "reason", "line"),
    [
        (with_item, "reads a value on the host", ".item()"),
        (with_mask, "data-dependent size", "y[y > 0]"),
        (with_masked_write, "boolean mask", "index_put"),
        (with_tag, "tagged cudagraph_unsafe", "tagged(x.sin())"),
    ],
)
def test_a_step_is_captured_on_both_sides_of_an_unsafe_op(fn, reason, line):
    lowered = assert_follows(eager_jit(fn, cudagraph()), fn, (8,))
    before, middle, after = lowered.partitions()
    assert before.captured and after.captured and not middle.captured
    assert reason in middle.reason and line in middle.source
    with pytest.raises(ft.Error, match=f"(?s)test_cudagraph.py:.*{reason}"):
        eager_jit(fn, cudagraph(whole=True)).lower(randn(8))


@pytest.mark.parametrize(
    "name", [by_item, torch.ops.capture_tests._by_item, "capture_tests::_by_item"]
)
def test_users_mark_their_own_ops_unsafe(name):
    def fn(x):
        return by_item(x.sin()).cos()

    lowered = assert_follows(eager_jit(fn, cudagraph(unsafe=[name])), fn, (8,))
    assert captured(lowered) == [True, False, True]
    assert "unsafe=" in lowered.partitions()[1].reason


@pytest.mark.parametrize("op", [aten.mm, aten.mul, aten.reshape, aten.sqrt])
def test_training_survives_splits_in_forward_backward_and_update(op):
    transforms = FSDP, microbatch(2), overlap(), cudagraph(unsafe=op)
    case = llama_case.case(1)
    assert set(captured(case.assert_matches(*transforms, mesh=mesh(dp=2)))) == {True, False}


def test_a_pipeline_stage_with_a_host_read_is_split_around_it():
    def step(params, batch):
        return mlp_step([w * w.abs().max().item() for w in params], batch)

    params = [randn(4, 4, seed=seed) / 3 for seed in range(4)]
    transforms = pipeline("pp", 4, "dualpipev"), overlap(), cudagraph(unsafe=aten.tanh)
    train = eager_jit(step, *transforms, mesh=mesh(pp=2))
    for seed in range(3):
        batch = randn(8, 4, seed=seed)
        assert_trees_close(ft.device_get(train(params, batch)), step(params, batch))


def branches(x, widen):
    total = 0
    for index in range(4):
        with ft.scope(f"layers.{index}"):
            wide = (x * (index + 1)).repeat(widen, 1) @ x @ x
            total = total + (tagged(wide) @ x).sum()
    return total


def test_independent_unsafe_ops_share_a_partition_unless_that_costs_memory():
    cheap, dear = (lambda x, big: branches(x, 1) + big.sum()), (lambda x: branches(x, 64))
    lowered = assert_follows(eager_jit(cheap, cudagraph()), cheap, (4, 4), (4096,))
    assert captured(lowered) == [True, False, True]
    lowered = assert_follows(eager_jit(dear, cudagraph()), dear, (4, 4))
    assert captured(lowered).count(False) == 4


def test_reordering_keeps_the_order_of_communication():
    case, transforms = llama_case.case(1), (FSDP, overlap())
    before = case.lower(*transforms, mesh=mesh(dp=2))
    after = case.lower(*transforms, cudagraph(unsafe=aten.rsqrt), mesh=mesh(dp=2))
    assert after.collectives() == before.collectives()


def test_without_the_transform_nothing_is_captured():
    assert captured(eager_jit(torch.sin).lower(randn(2))) == [False]


@pytest.mark.parametrize(
    ("transforms", "message"),
    [
        (lambda: [cudagraph(unsafe=[torch.sin])], "not an operator"),
        (lambda: [cudagraph(unsafe=aten.sin, force="aten::sin")], "both"),
        (lambda: [cudagraph(unsafe="aten::sine")], "Did you mean 'aten::sin'"),
        (lambda: [cudagraph(whole="yes")], "True or False"),
        (lambda: [cudagraph(), cudagraph()], "only one"),
    ],
)
def test_bad_arguments_are_refused(transforms, message):
    with pytest.raises(ft.Error, match=message):
        eager_jit(lambda x: x.sin(), *transforms()).lower(randn(2))
