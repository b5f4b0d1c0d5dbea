import functools

import pytest
import torch
import torch.nn.functional as F
import zoo
from helpers import assert_trees_close, eager_jit, randn
from llama_case import case
from torch.distributed.pipelining import schedules as torch_schedules

import fntrainer as ft
from fntrainer import P, optim
from fntrainer._jit.lowered import Lowered
from fntrainer.cost.analysis import region_flops
from fntrainer.models import llama
from fntrainer.transforms import microbatch, pipeline, schedules, shard

SCHEDULES = ["gpipe", "1f1b", "interleaved", "zb_h1", "zbv", "dualpipev"]
TP = {"params": llama.tensor_parallel("tp")}


def simulated(**axes):
    return ft.Mesh("cpu", **axes).simulated()


def owners(tree):
    return {
        path: leaf.placement.owner and leaf.placement.owner[1]
        for path, leaf in ft.tree.leaves_with_path(tree)
    }


def mlp(depth=4, width=6):
    """A scopeless model with a skip connection and a loss from each layer."""

    def loss(params, batch):
        x = first = torch.tanh(batch["x"] @ params[0])
        extra = 0
        for weight in params[1:]:
            x = torch.tanh(x @ weight) * batch["mask"]
            extra = extra + x.square().mean()
        out = (x + first).sum(-1)
        return F.mse_loss(out, batch["y"]) + extra, {"out": out, "top": first.max()}

    def step(params, batch):
        (value, metrics), grads = ft.value_and_grad(loss, has_aux=True)(params, batch)
        return ft.tree.map(lambda p, g: p - 0.1 * g, params, grads), value, metrics

    params = [randn(width, width, seed=seed) / 2 for seed in range(depth)]
    return step, params, {"x": randn(8, width), "mask": randn(8, 1) > -1, "y": randn(8)}


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.usual("gpipe-2", "1f1b-4", "interleaved-2", "zb_h1-2", "zbv-2", "dualpipev-2")
def test_every_schedule_equals_one_device(schedule, ranks):
    case(ranks).assert_matches(pipeline("pp", 2 * ranks, schedule), mesh=simulated(pp=ranks))


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.usual("1f1b", "zbv", "dualpipev")
def test_every_schedule_with_fsdp_and_tensor_parallelism(schedule):
    layout = shard({"batch": P("dp")} | TP, fsdp="dp")
    case(2).assert_matches(pipeline("pp", 4, schedule), layout, mesh=simulated(pp=2, dp=2, tp=2))


@pytest.mark.parametrize(
    ("axes", "layout"),
    [
        ({"dp": 2}, shard({"batch": P("dp")})),
        ({"dp": 2}, shard({"batch": P("dp")}, fsdp={"opt_state": "dp"})),
        ({"copies": 2, "dp": 2}, shard({"batch": P(("copies", "dp"))}, fsdp="dp")),
        ({"tp": 2}, shard(TP, tags={"*residual": P(None, "tp")})),
        ({"cp": 2}, shard({"batch": P(None, "cp")})),
    ],
    ids=["dp", "zero1", "hsdp", "sequence", "context"],
)
@pytest.mark.usual("zero1", "sequence", "context")
def test_other_layouts_compose(axes, layout):
    case(2).assert_matches(layout, pipeline("pp", 2, "zbv"), mesh=simulated(**axes, pp=2))


@functools.cache
def deep_mlp():
    step, *args = mlp(depth=8)
    jitted = ft.jit(step, mesh=ft.Mesh("cpu"))
    return step, args, jitted.trace(*args), jitted._binder


@pytest.mark.parametrize("microbatches", [1, 2, 3, 11])
@pytest.mark.parametrize("schedule", SCHEDULES[:-1])
def test_any_number_of_microbatches(schedule, microbatches):
    step, args, traced, binder = deep_mlp()
    transforms = [pipeline("pp", microbatches, schedule)]
    train = Lowered(traced, transforms, simulated(pp=4), "eager", binder).compile()
    assert_trees_close(ft.device_get(train(*args)), step(*args))


@pytest.mark.parametrize("name", [name for name in zoo.NAMES if name != "resnet"])
@pytest.mark.usual("llama", "gpt2", "vit")
def test_transformers_models_are_pipelined_unedited(name):
    args, expected, lower = zoo.shared(name)
    lowered = lower(pipeline("pp", 4, "dualpipev"), mesh=simulated(pp=2))
    assert_trees_close(ft.device_get(lowered.compile()(*args)), expected, zoo.TOLERANCE[name])
    assert set(owners(lowered.inputs[0]).values()) == {0, 1}
    flops = [lowered.cost_analysis(rank)["flops"] for rank in range(2)]
    assert max(flops) < 2 * min(flops)


def test_a_rank_holds_only_its_own_stages_state():
    lowered = case(4).lower(pipeline("pp", 4, "dualpipev"), mesh=simulated(pp=2))
    params, opt_state, _ = lowered.inputs
    held = owners(params)
    assert [held[f"layers.{i}.mlp.up_proj.weight"] for i in range(4)] == [0, 1, 1, 0]
    moments = {path: owner for path, owner in owners(opt_state).items() if owner is not None}
    assert len(moments) == 2 * len(held)
    assert all(owner == held[path.split("u.", 1)[1]] for path, owner in moments.items())
    shares = [lowered.memory_analysis(rank).argument_bytes for rank in range(2)]
    assert max(shares) < 0.6 * case(4).lower().memory_analysis().argument_bytes


def test_a_costly_head_gets_fewer_layers_beside_it():
    lowered = case(4, vocab_size=800).lower(pipeline("pp", 2), mesh=simulated(pp=2))
    assert owners(lowered.inputs[0])["layers.2.mlp.down_proj.weight"] == 0


def test_ranks_with_two_stages_get_equal_work():
    # Even stages would leave the first rank one layer beside the head, and the other three.
    lowered = case(4, vocab_size=250).lower(pipeline("pp", 4, "zbv"), mesh=simulated(pp=2))
    first, second = (lowered.cost_analysis(rank)["flops"] for rank in range(2))
    assert max(first, second) < 1.12 * min(first, second)


def test_only_the_residual_stream_crosses_a_cut():
    lowered = case(4).lower(pipeline("pp", 4), mesh=simulated(pp=4))
    activation = 2 * 12 * 32 * 8
    sent = [record.bytes for record in lowered.collectives(1) if record.kind == "send"]
    # Four forward, four backward, and this stage's one term of the norm to each other rank.
    assert sorted(sent) == [8] * 3 + [activation] * 8


def test_fsdp_gathers_and_scatters_once_a_step():
    layout = shard({"batch": P("dp")}, fsdp="dp")
    lowered = case(2).lower(layout, pipeline("pp", 4), mesh=simulated(pp=2, dp=2))
    kinds = [record.kind for rank in (0, 2) for record in lowered.collectives(rank)]
    leaves = len(ft.tree.leaves(lowered.inputs[0]))
    assert kinds.count("all_gather") == kinds.count("reduce_scatter") == leaves


def test_1f1b_memory_does_not_grow_with_microbatches():
    def activations(schedule, count):
        step, params, batch = mlp()
        batch = ft.tree.map(lambda x: x.repeat_interleave(8 * count, 0), batch)
        train = eager_jit(
            lambda params, batch: step(params, batch)[:2],
            pipeline("pp", count, schedule),
            mesh=simulated(pp=2),
        )
        memory = train.lower(params, batch).memory_analysis(0)
        return memory.peak_bytes - memory.argument_bytes

    assert activations("1f1b", 16) == activations("1f1b", 8)
    assert activations("gpipe", 16) > 1.5 * activations("gpipe", 8)


def test_i_and_w_are_separate_graphs_that_share_the_matmuls():
    stage = case(4).lower(pipeline("pp", 4, "zb_h1"), mesh=simulated(pp=4))._program.stages[2]
    flops = dict.fromkeys("FIW", 0)
    for call in stage.calls():
        if call.task and call.task.name in ("2F0", "2I0", "2W0"):
            flops[call.task.name[1]] += region_flops(call.region)
    assert 0.8 * flops["F"] < flops["W"] < flops["F"] < flops["I"]


def test_stages_can_be_given():
    stages = {"embed_tokens": 0, "layers.[012]": 0, "layers.3": 1}
    lowered = case(4).assert_matches(pipeline("pp", 2, stages=stages), mesh=simulated(pp=2))
    held = owners(lowered.inputs[0])
    assert (held["layers.2.mlp.up_proj.weight"], held["norm.weight"]) == (0, 1)


@pytest.mark.parametrize("transforms", [[pipeline("pp", 4, "zbv")], [microbatch(2)], []])
def test_evaluation_shares_trainings_placement(transforms):
    example, mesh = case(2), simulated(pp=2)
    params, *_ = example.lower(pipeline("pp", 4, "zbv"), mesh=mesh).compile()(*example.args())

    def evaluate(params, batch):
        return llama.loss(params, batch, example.config), llama.apply(
            params, batch["tokens"], example.config
        )

    jitted, batch = eager_jit(evaluate, *transforms, mesh=mesh), example.batches[1]
    assert_trees_close(jitted(params, batch), evaluate(ft.device_get(params), batch))
    assert owners(jitted.lower(params, batch).inputs[0]) == owners(params)


def test_each_stage_initialises_only_its_own_state():
    example, mesh = case(2), simulated(pp=2, dp=2)
    lowered = example.lower(pipeline("pp", 2), shard({"batch": P("dp")}, fsdp="dp"), mesh=mesh)
    init = eager_jit(example.init, mesh=mesh, out_like=lowered.inputs[:2])
    state = init(ft.random.key(0))
    assert owners(state[0]) == owners(lowered.inputs[0])
    assert not init.lower(ft.random.key(0)).collectives()
    example.check(lowered.compile(), state)


@pytest.mark.parametrize(
    "optimizer",
    [
        optim.muon(0.02),
        optim.skip_nonfinite(optim.sgd(0.1, momentum=0.9)),
        optim.chain(
            optim.freeze(lambda p: {name: name == "norm" for name in p}), optim.adamw(0.01)
        ),
    ],
    ids=["muon", "skip_nonfinite", "freeze"],
)
@pytest.mark.usual("skip_nonfinite", "freeze")
def test_other_optimizers_send_no_weights(optimizer):
    lowered = case(2, optimizer=optimizer).assert_matches(
        pipeline("pp", 2, "zbv"), mesh=simulated(pp=2)
    )
    activation = 4 * 12 * 32 * 8
    moved = sum(record.bytes for record in lowered.collectives(0))
    assert 8 * activation <= moved < 8 * activation + 256


def test_a_csv_written_by_pytorch_runs(tmp_path):
    rows = torch_schedules.ScheduleInterleavedZeroBubble.__new__(
        torch_schedules.ScheduleInterleavedZeroBubble
    )
    rows.pp_group_size, rows.n_local_stages, rows._n_microbatches = 2, 2, 4
    rows.microbatches_per_round = 2
    rows.pipeline_order = {rank: rows._calculate_single_rank_operations(rank) for rank in range(2)}
    rows._dump_csv(tmp_path / "schedule.csv", format="compute_only")
    schedule = schedules.Schedule.from_csv((tmp_path / "schedule.csv").read_bytes())
    assert "W" in schedule.to_csv()
    case(4).assert_matches(pipeline("pp", 4, schedule), mesh=simulated(pp=2))


def test_the_update_may_read_a_number_on_the_host():
    _, params, batch = mlp()

    def loss(params, batch):
        return torch.tanh(batch["x"] @ params[0] @ params[1]).mean()

    def step(params, batch):
        value, grads = ft.value_and_grad(loss)(params, batch)
        scale = 1 / optim.global_norm(grads).item()
        return ft.tree.map(lambda p, g: p - scale * g, params, grads), value.item()

    found = eager_jit(step, pipeline("pp", 2), mesh=simulated(pp=2))(params, batch)
    expected = step(params, batch)
    assert_trees_close(ft.device_get(found[0]), expected[0])
    assert found[1] == pytest.approx(expected[1], abs=1e-12)


def two_stages(loss, optimizer, params):
    def step(params, batch):
        value, grads = ft.value_and_grad(loss)(params, batch)
        updates, _ = optimizer.update(grads, optimizer.init(params), params)
        return updates, optim.apply_updates(params, updates), optim.global_norm(grads), value

    stages = pipeline("pp", 2, stages={"first": 0, "second": 1})
    batch = torch.ones(2, 1, dtype=torch.float64)
    return ft.device_get(eager_jit(step, stages, mesh=simulated(pp=2))(params, batch))


def weighted(first, second, names):
    def loss(params, batch):
        with ft.scope("first"):
            hidden = batch * params[names[0]] * first
        with ft.scope("second"):
            return (hidden + batch * params[names[1]] * second).mean()

    return loss


def test_clipping_uses_the_norm_over_all_stages():
    params = dict.fromkeys("ab", torch.ones(1, dtype=torch.float64))
    clipped, _, norm, _ = two_stages(weighted(3, 4, "ab"), optim.clip_by_global_norm(1.0), params)
    assert [norm.item(), clipped["a"].item(), clipped["b"].item()] == pytest.approx([5, 0.6, 0.8])


def test_a_tied_weight_gets_both_stages_gradients():
    params = {"w": torch.ones(1, dtype=torch.float64)}
    assert two_stages(weighted(1, 2, "ww"), optim.sgd(0.1), params)[1]["w"].item() == pytest.approx(
        0.7
    )


def test_a_loss_from_an_early_stage_alone_trains_that_stage():
    def loss(params, batch):
        with ft.scope("first"):
            shares = (batch @ params["router"]).softmax(-1)
            balance = shares.mean(1).square().sum(-1).mean()
        with ft.scope("second"):
            return balance, (shares @ params["head"]).mean()

    def step(params, batch):
        return ft.value_and_grad(loss, has_aux=True)(params, batch)

    args = {"router": randn(4, 3), "head": randn(3, 2)}, randn(8, 5, 4)
    transforms = pipeline("pp", 2, stages={"first": 0, "second": 1}), shard({"batch": P("dp")})
    found = ft.device_get(eager_jit(step, *transforms, mesh=simulated(dp=2, pp=2))(*args))
    assert_trees_close(found, step(*args))
    assert found[1]["router"].abs().max() > 1e-3


@pytest.mark.parametrize(
    ("transforms", "axes", "message"),
    [
        ([pipeline("pp", 3, "dualpipev")], {"pp": 2}, "at least 4"),
        ([pipeline("pp", 64)], {"pp": 64}, "needs 64 stages, but this model can be cut into only"),
        ([pipeline("pipe", 2)], {"pp": 2}, "Did you mean 'pp'"),
        ([pipeline("pp", 2, schedules.gpipe(4, 2))], {"pp": 2}, "is for 4 ranks"),
        ([pipeline("pp", 2, stages={"layer.0": 0})], {"pp": 2}, "Did you mean 'layers.0'"),
        ([pipeline("pp", 2, stages={"layers.0": 2})], {"pp": 2}, "only 0 to 1"),
        (
            [pipeline("pp", 2, "zbv", stages={"layers.0": 0, "layers.1": 1})],
            {"pp": 2},
            "stage 2 empty",
        ),
        (
            [pipeline("pp", 2, stages={"layers.0": 1, "layers.1": 0})],
            {"pp": 2},
            "uses a value from",
        ),
        ([pipeline("pp", 2, over="data")], {"pp": 2}, "matches no leaf"),
        ([pipeline("pp", 2), microbatch(2)], {"pp": 2}, "only one of them"),
        ([pipeline("pp", 2), shard({"batch": P("pp")})], {"pp": 2}, "axis of their own"),
    ],
)
def test_refusals_come_at_lowering(transforms, axes, message):
    with pytest.raises(ft.Error, match=message):
        case(2).lower(*transforms, mesh=ft.Mesh("cpu", **axes))


def test_an_unknown_schedule_is_refused():
    with pytest.raises(ft.Error, match="Did you mean 'dualpipev'"):
        pipeline("pp", 4, "dualpipe")
