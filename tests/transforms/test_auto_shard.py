"""`auto_shard` finds each kind of parallelism where it pays, and never changes a result."""

import math
import re
import sys

import deepseek_case
import llama_case
import pytest
import torch
import zoo
from helpers import assert_trees_close, randn

import fntrainer as ft
from fntrainer import P, optim
from fntrainer.compiler.auto import solver
from fntrainer.compiler.auto.choose import Choice
from fntrainer.ir.globs import Globs
from fntrainer.tools.plan.plan import model_flops
from fntrainer.transforms import (
    auto_shard,
    cudagraph,
    microbatch,
    mixed_precision,
    overlap,
    pipeline,
    remat,
    shard,
)

GIB, WIDTH = 2**30, 4096
OPTIMIZER = optim.adamw(1e-3)
# With no fixed costs, a tiny model is split as a large one would be.
NO_LATENCY = ft.Hardware.named("H100", latency=0, kernel_overhead=0, single_flops=1e11)


def simulated(**axes):
    return ft.Mesh("cpu", **axes).simulated()


def mlp_step(params, opt_state, batch):
    def loss(params):
        x = batch
        for index, layer in enumerate(params["layers"]):
            with ft.scope(f"layers.{index}"):
                x = x + torch.relu(x @ layer["up"]) @ layer["down"]
        return x.square().mean()

    value, grads = ft.value_and_grad(loss)(params)
    updates, opt_state = OPTIMIZER.update(grads, opt_state, params)
    return optim.apply_updates(params, updates), opt_state, value


def shaped(*shape):
    return torch.empty(shape, device="meta")


def mlp_args(rows, width=WIDTH, make=shaped):
    layers = [{"up": make(width, 4 * width), "down": make(4 * width, width)} for _ in range(3)]
    params = {"layers": layers}
    return params, OPTIMIZER.init(params), make(rows, width)


def lower_mlp(rows, *transforms, **axes):
    mesh = ft.Mesh("cpu", **axes or {"x": 8})
    train = ft.jit(mlp_step, *transforms, mixed_precision(), mesh=mesh, donate_argnums=(0, 1))
    return train.lower(*mlp_args(rows))


def trials(lowered):
    return lowered._program.request(Choice).trials


def test_many_rows_are_split_and_few_leave_the_weights_to_be():
    many, few = lower_mlp(2**19, auto_shard()), lower_mlp(64, auto_shard())
    assert many.specs()["specs"] == {"batch": P("x")}
    specs = few.specs()["specs"]
    assert (specs["params.layers.*.up"], specs["params.layers.*.down"]) == (P(None, "x"), P("x"))
    by_hand = lower_mlp(64, shard({"batch": P("x")}, fsdp="x"))
    assert (
        few.cost_analysis()["bytes communicated"] * 50
        < by_hand.cost_analysis()["bytes communicated"]
    )


def test_tensors_are_split_inside_a_node_whatever_the_axes_are_called():
    lowered = lower_mlp(2**15, auto_shard(), overlap(), tp=16, dp=8)
    assert re.fullmatch(r"tp: data, \w+; dp: tensor", trials(lowered)[0].roles)


def test_memory_binds_and_the_least_that_is_named_can_be_met():
    free = lower_mlp(2**19, auto_shard(), microbatch(8), overlap())
    peak = free.memory_analysis().peak_bytes
    assert trials(free)[0].nbytes == peak
    with pytest.raises(ft.Error, match=r"(?s)no layout that fits.*add remat\(\)") as refusal:
        lower_mlp(2**19, auto_shard(memory=GIB), microbatch(8), overlap())
    least = int(re.search(r"memory=(\d+)", str(refusal.value))[1])
    tight = lower_mlp(2**19, auto_shard(memory=least), microbatch(8), overlap())
    assert tight.memory_analysis().peak_bytes <= least < peak


def test_specs_give_the_same_program_and_print_as_code():
    chosen = lower_mlp(2**15, auto_shard(), overlap(), a=16, b=8)
    text = repr(chosen.specs())
    pasted = lower_mlp(2**15, shard(**eval(text)), overlap(), a=16, b=8)
    assert pasted.collectives() == chosen.collectives()
    assert pasted.cost_analysis() == chosen.cost_analysis()
    assert len(text.splitlines()) < 12 and pasted.specs() == chosen.specs()


def test_what_shard_fixes_stays():
    fixed = shard({"batch": P("a"), "params.layers.1": P()}, fsdp={"params.layers.2": "a"})
    params, _, batch = lower_mlp(64, fixed, auto_shard(), a=2, b=4).inputs
    first, second, third = (layer["up"].placement.spec for layer in params["layers"])
    assert (batch.placement.spec, second) == (P("a"), P())
    assert "b" in sum(first.dims, ()) and "a" in sum(third.dims, ())


def test_the_report_shows_the_choice_and_the_next_best(tmp_path):
    page = lower_mlp(64, auto_shard()).report(tmp_path / "step.html").read_text()
    section = re.search(r'id="layouts">(.*?)</section>', page, re.DOTALL)[1]
    assert "x: tensor" in section and "(chosen)" in section and re.search(r"\(\+[\d.]+%\)", section)


def test_one_long_row_is_split_by_tokens():
    case = llama_case.Case(
        1, batch_size=1, length=64, num_attention_heads=3, num_key_value_heads=3, head_dim=4
    )
    lowered = case.assert_matches(auto_shard(NO_LATENCY), mesh=simulated(x=2))
    assert "context" in trials(lowered)[0].roles


def test_experts_are_split_when_they_outweigh_the_tokens():
    case = deepseek_case.Case(1, first_k_dense_replace=0, moe_intermediate_size=63)
    slow = ft.Hardware.named(
        "H100", latency=0, kernel_overhead=0, link_bandwidth=1e9, single_flops=1e10
    )
    lowered = case.assert_matches(auto_shard(slow), mesh=simulated(x=2))
    assert lowered.inputs[0]["layers"][0]["mlp"]["experts"]["up_proj"][
        "weight"
    ].placement.spec == P("x")


def test_it_composes_with_the_other_transforms():
    others = pipeline("pp", 2), remat(), overlap(), cudagraph()
    lowered = llama_case.assert_matches(auto_shard(NO_LATENCY), *others, mesh=simulated(pp=2, x=2))
    assert trials(lowered)[0].roles.startswith("x: ") and "unused" not in trials(lowered)[0].roles


@pytest.mark.parametrize("name", zoo.NAMES)
@pytest.mark.usual("llama", "resnet")
def test_transformers_models_keep_their_gradients(name):
    args, expected, lower = zoo.shared(name)
    lowered = lower(auto_shard(NO_LATENCY), mesh=simulated(x=2))
    assert_trees_close(ft.device_get(lowered.compile()(*args)), expected, zoo.TOLERANCE[name])
    assert lowered.cost_analysis()["flops"] < 0.6 * model_flops(lowered)
    assert repr(lowered.specs()).count("\n") < 40


def train_on_ranks():
    args = mlp_args(4, 8, randn)
    train = ft.jit(mlp_step, auto_shard(NO_LATENCY), mesh=ft.Mesh("cpu", x=2), backend="eager")
    return repr(train.lower(*args).specs()), ft.device_get(train(*args))


@pytest.mark.ranks
def test_real_ranks_choose_alike():
    (specs, result), (other, _) = ft.launch(train_on_ranks, 2)
    assert specs == other and "'x'" in specs
    assert_trees_close(result, mlp_step(*mlp_args(4, 8, randn)), 1e-9)


def test_a_solver_that_is_cut_short_warns(monkeypatch):
    solve = solver._minimize
    monkeypatch.setattr(solver, "_minimize", lambda *x: (found := solve(*x)) and (found[0], False))
    with pytest.warns(ft.PerformanceWarning, match="solver reached its limit"):
        assert lower_mlp(64, auto_shard()).specs()


def test_one_device_needs_no_solver_and_a_mesh_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "highspy", None)
    assert ft.jit(mlp_step, auto_shard()).lower(*mlp_args(4)).specs() == {}
    with pytest.raises(ft.Error, match="pip install highspy"):
        lower_mlp(64, auto_shard())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hardware": "H1000"}, "no description"),
        ({"hardware": "local"}, "Measure once"),
        ({"memory": "80GB"}, "number of bytes"),
        ({"memory": math.nan}, "number of bytes"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ft.Error, match=message):
        auto_shard(**options)


NAMES = [f"p.layers.{i}.{x}" for i in range(3) for x in ("q", "k", "mlp.q", "norm")]
NAMES += ["p.embed", "p.embed.scale", "p.odd[1]*", "p.{a,b}", "batch"]


@pytest.mark.parametrize("nothing", [None, 0])
def test_shortest_globs_select_what_they_were_made_from(nothing):
    generator = torch.Generator().manual_seed(0)
    for _ in range(200):
        values = torch.randint(3, (len(NAMES),), generator=generator).tolist()
        values[4:12] = values[:4] * 2 if values[0] else values[4:12]
        table = {name: value for name, value in zip(NAMES, values, strict=True) if value}
        found = Globs.shortest(table, NAMES, nothing).select(NAMES, "", "")
        assert {name: value for name, value in found.items() if value} == table
    nested = {f"layers.{i}{below}": 0 for i in range(12) for below in ("", ".mlp", ".mlp.up")}
    outer = {name: 1 for name in nested if "mlp" not in name}
    assert Globs.shortest(outer, nested) == {"layers.*.*": None, "layers.*": 1}
    equal_layers = {name: 1 for name in NAMES if re.search(r"\d\.(k|norm)", name)}
    assert Globs.shortest(equal_layers, NAMES) == {"p.layers.*.{k,norm}": 1}


def test_a_table_is_not_split_by_features_where_that_split_would_spread():
    def step(params, batch):
        def loss(params):
            x = ft.tag(torch.embedding(params["table"], batch), "embedded")
            for index, layer in enumerate(params["layers"]):
                with ft.scope(f"layers.{index}"):
                    normed = x * x.square().mean(-1, keepdim=True).rsqrt()
                    x = x + torch.relu(normed @ layer["up"]) @ layer["down"]
            return x.square().mean()

        return ft.tree.map(torch.sub, params, ft.grad(loss)(params))

    slow = ft.Hardware.named("H100", latency=1e-4, link_bandwidth=1e9, memory_bandwidth=1e10)
    params, batch = mlp_args(1, 768)[0] | {"table": shaped(32_000, 768)}, shaped(2, 16).long()
    train = ft.jit(step, auto_shard(slow), mesh=ft.Mesh("cpu", x=2), donate_argnums=0)
    for trial in trials(train.lower(params, batch)):
        assert trial.sharding.specs.get(trial.sharding.paths.index("params.table")) != P(None, "x")
