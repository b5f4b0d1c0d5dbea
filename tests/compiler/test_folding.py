"""Equal layers pass through the compiler once, and come out as if each had."""

import collections

import pytest
import torch
from helpers import assert_trees_close, eager_jit, randn
from llama_case import case

import fntrainer as ft
from fntrainer import P
from fntrainer._jit.lowered import Lowered
from fntrainer.compiler.folding import Folding
from fntrainer.ir.instructions import Call, Start
from fntrainer.models import llama
from fntrainer.transforms import (
    microbatch,
    mixed_precision,
    offload,
    overlap,
    pipeline,
    remat,
    shard,
)

BATCH = {"batch": P("dp")}
TENSOR = {"params": llama.tensor_parallel("tp")}
ONE_SPLIT = {"params.layers.1.mlp.up_proj.weight": P("tp")}
LAYOUTS = {
    "alone": ({}, []),
    "fsdp": ({"dp": 2}, [mixed_precision(torch.float32), shard(BATCH, fsdp="dp"), overlap()]),
    "zero": ({"dp": 2}, [shard(BATCH, fsdp={"opt_state": "dp"}), offload("*.3.mlp")]),
    "sequence": ({"tp": 2}, [shard(TENSOR, tags={"*residual": P(None, "tp")})]),
    "own spec": ({"tp": 2}, [shard(ONE_SPLIT)]),
    "remat": ({"dp": 2}, [shard(BATCH, fsdp="dp"), microbatch(2), remat("layers.2.*")]),
    "pipeline": ({"pp": 2}, [pipeline("pp", microbatches=2)]),
}


def runs_of(lowered):
    folding = lowered._history.after("fold_layers").request(Folding)
    return [[each.layers for each in run] for run in folding.runs] if folding else []


def work(lowered):
    """Each layer's calls and collectives, by the types of their results."""
    steps = (step for stage in lowered._program.stages for step in stage.instructions)
    return collections.Counter(
        (type(step), step.origin.layer, step.origin.phase, *sorted(x.value.shape for x in made))
        for step in steps
        if isinstance(step, Call | Start)
        for made in [step.outputs]
    )


@pytest.mark.filterwarnings("ignore::fntrainer.PerformanceWarning")
@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.usual("alone", "fsdp", "own spec", "remat", "pipeline")
def test_the_program_is_that_of_the_unfolded_step(name):
    (axes, transforms), trained = LAYOUTS[name], case(5)
    mesh = ft.Mesh("cpu", **axes).simulated()
    folded, jitted = trained.lower(*transforms, mesh=mesh), trained.jit(*transforms, mesh=mesh)
    plain = Lowered(
        trained._traced, jitted._transforms, mesh, "eager", jitted._binder, ["fold_layers"]
    )
    first = 2 if name == "own spec" else 1
    assert runs_of(folded) == [[(f"layers.{index}",) for index in range(first, 4)]]
    assert work(folded) == work(plain)
    assert folded.memory_analysis() == plain.memory_analysis()
    assert folded._program.inputs == plain._program.inputs
    results = (ft.device_get(x.compile()(*trained.args())) for x in (folded, plain))
    assert_trees_close(*results)


def chain(layer, count=7):
    weights = [[randn(4, 4, seed=2 * i), randn(4, 4, seed=2 * i + 1)] for i in range(count)]

    def loss(weights, x):
        earlier = [x]
        for index, (a, b) in enumerate(weights):
            with ft.scope(f"layers.{index}"):
                earlier.append(layer(index, (earlier[-1] @ a).tanh() @ b, earlier))
        return earlier[-1].sin().sum()

    step = ft.value_and_grad(loss)
    lowered = eager_jit(step, shard({"x": P("dp")}), mesh=ft.Mesh("cpu", dp=2).simulated()).lower(
        weights, x := randn(6, 4)
    )
    assert_trees_close(ft.device_get(lowered.compile()(weights, x)), step(weights, x), 1e-10)
    return [[name for names in run for name in names] for run in runs_of(lowered)]


def layers(*indices):
    return [f"layers.{index}" for index in indices]


def test_alternating_layers_fold_in_pairs():
    assert chain(lambda index, y, _: y.cos() if index % 2 else y) == [layers(1, 2, 3, 4)]


def test_a_layer_that_differs_keeps_its_own_ops():
    assert chain(lambda i, y, _: y * (-0.0 if i == 3 else 0.0) + y) == [layers(1, 2), layers(4, 5)]
    assert chain(lambda index, y, _: y / (index + 1)) == []


def test_each_layer_keeps_its_own_constants():
    scales = [randn(4, seed=index) for index in range(7)]
    assert chain(lambda index, y, _: y * scales[index]) == [layers(1, 2, 3, 4, 5)]


def test_layers_may_read_further_back_than_their_neighbour():
    chain(lambda index, y, earlier: y + earlier[max(index - 2, 0)])
    assert chain(lambda index, y, earlier: y + earlier[min(index, 1)])


def test_sums_over_the_layers_are_reduced_once():
    def loss(shared, weights, x):
        total = 0
        for index, w in enumerate(weights):
            with ft.scope(f"layers.{index}"):
                x = (x @ shared).tanh() @ w
                total = total + x.sin().sum()
        return total

    step, mesh = ft.value_and_grad(loss, (0, 1)), ft.Mesh("cpu", dp=2).simulated()
    args = randn(4, 4), [randn(4, 4, seed=index) for index in range(6)], randn(6, 4)
    folded, plain = (
        eager_jit(step, shard({"x": P("dp")}), mesh=mesh, without=without).lower(*args)
        for without in ((), "fold_layers")
    )
    assert runs_of(folded) and len(folded.collectives()) == len(plain.collectives())
    assert_trees_close(ft.device_get(folded.compile()(*args)), step(*args), 1e-10)


def test_a_module_folds_by_itself_with_its_dropout():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=16, n_embd=8, n_layer=4, n_head=2, use_cache=False)
    model = ft.from_module(transformers.GPT2LMHeadModel(config).double(), training=True)

    def step(params, tokens, key):
        with ft.random.seeded(key):
            return ft.grad(lambda p: model.apply(p, tokens).logits.sin().sum())(params)

    args = model.params, torch.arange(12).reshape(2, 6), ft.random.key(0)
    lowered = eager_jit(step).lower(*args)
    assert runs_of(lowered) == [[("transformer.h.1",), ("transformer.h.2",)]]
    assert_trees_close(lowered.compile()(*args), step(*args), 1e-10)


def test_the_report_names_every_layer(tmp_path):
    page = (
        case(5)
        .lower(shard(BATCH), mesh=ft.Mesh("cpu", dp=2).simulated())
        .report(tmp_path / "step.html")
    )
    assert page.read_text().count("like layers.") >= 2 and "layers.3" in page.read_text()
