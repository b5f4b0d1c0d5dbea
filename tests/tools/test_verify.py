import dataclasses
import itertools
import math

import pytest
import torch
from helpers import assert_trees_close, eager_jit, randn
from llama_case import OPTIMIZER, SIZES, ragged_batch

import fntrainer as ft
from fntrainer import P, optim
from fntrainer.ir.instructions import Call
from fntrainer.models import llama
from fntrainer.runtime import backends
from fntrainer.transforms import microbatch, pipeline, shard

aten = torch.ops.aten
DP = shard({"batch": P("dp")})


def mesh(**axes):
    return ft.Mesh("cpu", **axes).simulated()


def custom_op(name, kernel, rule):
    op = torch.library.custom_op(
        f"verify_tests::{name}", kernel, mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    op.register_fake(kernel)
    overload = getattr(torch.ops.verify_tests, name).default
    ft.register_rule(overload, rule)
    return overload


RUNNING_SUM = custom_op("running_sum", lambda x: x.cumsum(0), "ij->ij")
COLUMN_MAX = custom_op("column_max", lambda x: x.amax(0), "ij->j")
GRAM = custom_op("gram", lambda x: x @ x.T, "ij->i_")
MISFIT = custom_op("misfit", lambda x: x * 2, "ijk->ijk")
ROW_SUMS = custom_op("row_sums", lambda x: x.cumsum(1), "i_->i_")


def mlp_step(params, batch, op=None):
    def loss(params):
        with ft.scope("layers.0"):
            hidden = torch.tanh((op(batch) if op else batch) @ params["w"])
        with ft.scope("layers.1"):
            out = torch.sigmoid(hidden @ params["v"] + params["b"])
        return out.square().mean()

    value, grads = ft.value_and_grad(loss)(params)
    return ft.tree.map(lambda p, g: p - 0.1 * g, params, grads), value


def step_with(op):
    return lambda params, batch: mlp_step(params, batch, op)


def mlp_args(rows=8):
    shapes = {"w": (8, 6), "v": (6, 4), "b": (4,)}
    params = {name: randn(*shape, dtype=torch.float32) / 2 for name, shape in shapes.items()}
    return params, randn(rows, 8, dtype=torch.float32, seed=1)


def replacing(old, new, phase="rewrite", name="broken"):
    def edit(module):
        for node in module.graph.find_nodes(op="call_function", target=old):
            node.target = new
        return module

    return ft.transform(phase, name)(lambda program: program.map_graphs(edit))


def scaling(pick, factor):
    """Multiplies the node that `pick` finds in the graph by `factor`."""

    def edit(module):
        node = pick(module.graph)
        with module.graph.inserting_after(node):
            scaled = module.graph.call_function(aten.mul.Tensor, (node, factor))
        node.replace_all_uses_with(scaled, lambda user: user is not scaled)
        return module

    return ft.transform("rewrite", "scaled")(lambda program: program.map_graphs(edit))


@ft.transform("rewrite")
def harmless(program):
    """Changes the rounding, and adds values that the graph did not have."""

    def edit(module):
        for node in module.graph.find_nodes(op="call_function", target=aten.sigmoid.default):
            node.target = lambda x: 1 / (1 + torch.exp(-x))
        return module

    return program.map_graphs(edit)


def llama_step(dtype):
    config = llama.Config(num_hidden_layers=1, tie_word_embeddings=True, dtype=dtype, **SIZES)

    def step(params, opt_state, batch):
        loss, grads = ft.value_and_grad(llama.loss)(params, batch, config)
        updates, opt_state = OPTIMIZER.update(grads, opt_state, params)
        metrics = {"loss": loss, "grad_norm": optim.global_norm(grads)}
        return optim.apply_updates(params, updates), opt_state, metrics

    def args(seed):
        params = llama.init(ft.random.key(seed), config)
        return params, OPTIMIZER.init(params), ragged_batch(seed, 12, 12, config.vocab_size)

    return step, args


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("axes", "transforms"),
    [
        ({"dp": 3}, [shard({"batch": P("dp")}, fsdp="dp"), microbatch(2)]),
        (
            {"cp": 2, "tp": 2},
            [shard({"batch": P(None, "cp"), "params": llama.tensor_parallel("tp")})],
        ),
    ],
    ids=["fsdp-microbatch", "cp-tp"],
)
@pytest.mark.usual("cp-tp-torch.bfloat16", "fsdp-microbatch-torch.float32")
def test_rounding_raises_no_alarm(dtype, axes, transforms):
    step, args = llama_step(dtype)
    train = eager_jit(step, *transforms, mesh=mesh(**axes), donate_argnums=(0, 1))
    for seed in range(4):
        verdict = ft.verify(train, *args(seed))
        assert verdict, verdict
        assert max(verdict.errors.values()) > 0, "this layout does round differently"


def test_one_percent_in_one_small_leaf_is_caught():
    step, args = llama_step(torch.float32)
    paths = [f"result.{path}" for path, _ in ft.tree.leaves_with_path(step(*args(0)))]
    index, path = next((i, p) for i, p in enumerate(paths) if p.endswith("nu.norm.weight"))
    wrong = scaling(lambda graph: graph.output_node().args[0][index], 1.01)
    verdict = ft.verify(eager_jit(step, wrong, DP, mesh=mesh(dp=2)), *args(0))

    assert (bool(verdict), verdict.ok, verdict.transform) == (False, False, "scaled")
    assert list(verdict.errors) == paths
    assert 0 < verdict.errors[path] < 1e-7
    assert f"in 2 of {len(paths)} leaves" in str(verdict), "the moment, and its parameter"
    assert f"{path} is off by" in repr(verdict)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_doubled_gradient_is_caught_behind_adam(dtype):
    def weight_gradient(graph):
        products = graph.find_nodes(op="call_function", target=aten.mm.default)
        backward = (node for node in products if ft.node_info(node).phase == "backward")
        return next(node for node in backward if node.meta["val"].numel() == 32 * 48)

    step, args = llama_step(dtype)
    verdict = ft.verify(eager_jit(step, scaling(weight_gradient, 2.0)), *args(0))
    assert (verdict.ok, verdict.transform) == (False, "scaled")
    assert "F.linear" in verdict.source
    assert "backward, layers.0.mlp" in str(verdict)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
def test_a_leaf_whose_true_value_is_zero_raises_no_alarm(dtype):
    def centred_sum(batch):
        return (batch / 7 - (batch / 7).mean()).sum()

    step = eager_jit(centred_sum, DP, mesh=mesh(dp=3))
    batches = [randn(33, dtype=dtype, seed=seed) for seed in range(20)]
    verdicts = [ft.verify(step, x) for x in (*batches, torch.arange(33, dtype=dtype))]
    assert all(verdicts)
    assert any(verdict.errors["result"] for verdict in verdicts)


def test_ties_and_masks_do_not_widen_the_tolerance():
    def step(x, mask):
        picked = torch.where((mask == 1.0) & (x == x.amax()), x, 0).sum()
        return picked.exp()

    wrong = scaling(lambda graph: graph.output_node().args[0][0], 1.001)
    assert not ft.verify(eager_jit(step, wrong), torch.full((9,), 0.3), torch.ones(9))


def test_integers_and_special_values_compare_exactly():
    x = torch.tensor([math.nan, math.inf, -math.inf, 1.5])
    assert ft.verify(eager_jit(torch.abs), x).errors == {"result": 0.0}
    flipped = ft.verify(eager_jit(torch.abs, replacing(aten.abs.default, aten.neg.default)), x[1:2])
    assert (flipped.ok, flipped.errors) == (False, {"result": math.inf})

    minus = replacing(aten.add.Tensor, aten.sub.Tensor)
    verdict = ft.verify(eager_jit(lambda n: n + 1, minus), torch.tensor([2**62, 2**61]))
    assert "differs in 2 of 2 elements" in str(verdict)


def test_keywords_numbers_draws_and_static_leaves():
    def step(key, x, *, rate, count, label):
        noisy = ft.random.dropout(key, x, 0.5) + ft.random.normal(key, x.shape)
        return {"x": noisy * rate, "count": count + 1, "rate": rate / 3, "label": label}

    args = ft.random.key(0), randn(4, 3, dtype=torch.float32)
    verdict = ft.verify(eager_jit(step), *args, rate=0.1, count=2, label="a")
    assert verdict, verdict
    assert len(verdict.errors) == 4
    assert (verdict.transform, verdict.node, verdict.source) == (None, None, None)


@pytest.mark.parametrize("on", [None, mesh(dp=2)], ids=["alone", "placed"])
def test_nothing_is_consumed(on):
    transforms = [shard({"batch": P("dp")}, fsdp="dp")] if on else []
    train = eager_jit(mlp_step, *transforms, mesh=on, donate_argnums=0)
    params, batch = mlp_args()
    params, _ = train(params, batch)
    before = ft.device_get(params)

    assert ft.verify(train, params, batch)
    assert_trees_close(ft.device_get(params), before, tol=0)
    assert_trees_close(ft.device_get(train(params, batch)), mlp_step(before, batch), tol=1e-6)


@pytest.mark.parametrize("phase", ["rewrite", "annotate", "schedule", "capture"])
def test_a_wrong_transform_is_named_with_its_node_and_line(phase):
    wrong = replacing(aten.tanh.default, aten.sin.default, phase)
    idle = replacing(aten.erf.default, aten.sin.default, phase, "idle")
    train = eager_jit(mlp_step, harmless, idle, wrong, idle, DP, microbatch(2), mesh=mesh(dp=2))
    verdict = ft.verify(train, *mlp_args())

    assert (verdict.ok, verdict.transform) == (False, "broken")
    assert f"{verdict.node}: float32" in train.lower(*mlp_args()).as_text(after="broken")
    assert verdict.node.startswith("sin")
    assert verdict.source.startswith("test_verify.py:")
    assert "torch.tanh" in verdict.source
    assert verdict.source in str(verdict)


def test_a_transform_that_miswires_instructions_is_named():
    def swap(stage):
        steps = list(stage.instructions)
        calls = [i for i, step in enumerate(steps) if isinstance(step, Call) and step.inputs]
        last = steps[calls[-1]]
        pairs = itertools.combinations(last.inputs, 2)
        a, b = next((a, b) for a, b in pairs if a.value is b.value)
        inputs = tuple({a: b, b: a}.get(x, x) for x in last.inputs)
        steps[calls[-1]] = dataclasses.replace(last, inputs=inputs)
        return dataclasses.replace(stage, instructions=tuple(steps))

    wrong = ft.transform("schedule", "swapped")(lambda program: program.map_stages(swap))
    verdict = ft.verify(eager_jit(lambda a, b: a - b, wrong), randn(3), randn(3, seed=1))
    assert verdict.transform == "swapped"
    assert "a - b" in verdict.source


@pytest.mark.parametrize(
    ("op", "transforms", "axes", "culprit"),
    [
        (RUNNING_SUM, [DP], {"dp": 2}, "shard"),
        (RUNNING_SUM, [microbatch(4)], {}, "microbatch"),
        (RUNNING_SUM, [pipeline("pp", 2)], {"pp": 2}, "pipeline"),
        (lambda x: x - COLUMN_MAX(x), [DP], {"dp": 4}, "shard"),
        (GRAM, [DP], {"dp": 2}, "shard"),
        (GRAM, [microbatch(2)], {}, "microbatch"),
        (MISFIT, [DP], {"dp": 2}, "shard"),
    ],
    ids=["shard", "microbatch", "pipeline", "reduction", "shape", "shape-in-time", "rank"],
)
def test_a_wrong_rule_is_named(op, transforms, axes, culprit):
    train = eager_jit(step_with(op), harmless, *transforms, mesh=mesh(**axes))
    verdict = ft.verify(train, *mlp_args())
    assert (verdict.ok, verdict.transform) == (False, culprit)
    assert verdict.node.startswith(("running_sum", "column_max", "gram", "misfit"))
    assert "test_verify.py:" in verdict.source
    assert "sharding rule" in str(verdict)


def test_a_right_rule_passes_and_is_not_blamed_for_a_wrong_one():
    options = {"mesh": mesh(dp=2)}
    assert ft.verify(eager_jit(step_with(ROW_SUMS), DP, microbatch(2), **options), *mlp_args())
    both = step_with(lambda x: RUNNING_SUM(ROW_SUMS(x)))
    assert ft.verify(eager_jit(both, DP, **options), *mlp_args()).node.startswith("running_sum")


def test_no_built_in_rule_takes_the_blame_for_a_late_wrong_one():
    step, args = llama_step(torch.float32)

    def with_metric(params, opt_state, batch):
        params, opt_state, _ = step(params, opt_state, batch)
        return params, opt_state, RUNNING_SUM(params["embed_tokens"]["weight"]).sum()

    train = eager_jit(with_metric, shard({"params": llama.tensor_parallel("tp")}), mesh=mesh(tp=2))
    assert ft.verify(train, *args(0)).node.startswith("running_sum")


def test_replicas_that_differ_are_a_mismatch_and_no_crash():
    def without_reduction(stage):
        local = {start.outputs[0]: start.inputs[0] for start in stage.starts()}
        steps = [
            dataclasses.replace(step, inputs=tuple(local.get(x, x) for x in step.inputs))
            if isinstance(step, Call)
            else step
            for step in stage.instructions
        ]
        return dataclasses.replace(stage, instructions=tuple(steps))

    wrong = ft.transform("schedule", "unreduced")(lambda p: p.map_stages(without_reduction))
    verdict = ft.verify(eager_jit(mlp_step, DP, wrong, mesh=mesh(dp=2)), *mlp_args())
    assert (verdict.ok, verdict.transform, verdict.errors) == (False, "unreduced", {})
    assert "The step raised: Simulated ranks 0 and 1" in str(verdict)


def test_wrong_generated_code_is_blamed_on_the_backend(monkeypatch):
    def miscompile(region, reuses):
        module = backends.runnable(region.graph, reuses)
        for node in module.graph.find_nodes(op="call_function", target=aten.tanh.default):
            node.target = aten.sin.default
        module.recompile()
        return lambda inputs: module(*inputs)

    monkeypatch.setattr(backends.jobs, "compile_graph", miscompile)
    monkeypatch.setattr(backends, "_compiled", {})
    monkeypatch.setattr(backends, "has_cpp_compiler", lambda: True)

    def step(state, batch):
        return state + 1, torch.tanh(batch)

    train = ft.jit(step, DP, mesh=mesh(dp=2), donate_argnums=0)
    verdict = ft.verify(train, randn(3), randn(4, 2))
    assert (verdict.ok, verdict.transform) == (False, "backend")
    assert verdict.node.startswith("tanh")
    assert "torch.tanh" in verdict.source


def test_a_stale_closure_and_an_impure_function_are_blamed_on_the_trace():
    settings, calls = {"scale": 2.0}, itertools.count(1)
    stale = eager_jit(lambda x: (x.sin() * settings["scale"]).cos())
    assert ft.verify(stale, randn(3))
    settings["scale"] = 3.0
    verdict = ft.verify(stale, randn(3))
    assert (verdict.transform, verdict.node[:3]) == ("trace", "mul")
    assert "has changed since it was traced" in str(verdict)

    verdict = ft.verify(eager_jit(lambda x: x + next(calls)), randn(3))
    assert verdict.transform == "trace"
    assert "not pure" in str(verdict)


def test_refusals_stay_refusals():
    with pytest.raises(ft.Error, match=r"takes what ft\.jit returns"):
        ft.verify(mlp_step, *mlp_args())
    with pytest.raises(ft.Error, match="needs data"):
        ft.verify(eager_jit(mlp_step), *eager_jit(mlp_step).lower(*mlp_args()).inputs)
    with pytest.raises(ft.Error, match="no launcher"):
        ft.verify(eager_jit(mlp_step, DP, mesh=ft.Mesh("cpu", dp=2)), *mlp_args())


def verdicts_on_a_rank():
    options = {"mesh": ft.Mesh("cpu", dp=2), "donate_argnums": 0}
    train = eager_jit(mlp_step, shard({"batch": P("dp")}, fsdp="dp"), **options)
    params, batch = mlp_args()
    params, _ = train(params, batch)
    before = ft.device_get(params)
    right = ft.verify(train, params, batch)
    assert_trees_close(ft.device_get(params), before, tol=0)
    wrong = ft.verify(eager_jit(step_with(RUNNING_SUM), DP, **options), *mlp_args())

    # Only rank 1 sees this mismatch: its plain function changes after the trace.
    offset = [0.0]
    shifted = eager_jit(lambda batch: batch.sum() + offset[0], DP, mesh=options["mesh"])
    shifted(batch)
    offset[0] += torch.distributed.get_rank()
    return right, wrong, ft.verify(shifted, batch)


@pytest.mark.ranks
@pytest.mark.timeout(120)
def test_real_ranks_get_one_verdict():
    first, second = ft.launch(verdicts_on_a_rank, 2)
    assert first == second
    assert list(map(str, first)) == list(map(str, second))
    right, wrong, stale = first
    assert right, right
    assert (wrong.ok, wrong.transform) == (False, "shard")
    assert wrong.node.startswith("running_sum")
    assert (stale.ok, stale.transform) == (False, "trace")
