"""Every SPMD layout gives one device's results, on simulated meshes."""

import llama_case
import pytest
import torch
import zoo
from helpers import assert_trees_close, eager_jit, randn

import fntrainer as ft
from fntrainer import P, optim
from fntrainer.models import llama
from fntrainer.transforms import microbatch, shard

pytestmark = pytest.mark.filterwarnings("error:Parts of this step are replicated")

TP = llama.tensor_parallel("tp")
DP = {"batch": P("dp")}
LAYOUTS = {
    "dp": ({"dp": 2}, shard(DP)),
    "fsdp": ({"dp": 4}, shard(DP, fsdp="dp")),
    "hsdp": ({"copies": 2, "dp": 2}, shard({"batch": P(("copies", "dp"))}, fsdp="dp")),
    "zero1": ({"dp": 2}, shard(DP, fsdp={"opt_state": "dp"})),
    "tp": ({"tp": 2}, shard({"params": TP})),
    "sp": ({"tp": 2}, shard({"params": TP}, tags={"*residual": P(None, "tp")})),
    "vocabulary": ({"tp": 3}, shard({"params.embed_tokens": P("tp")})),
    "cp": ({"cp": 2}, shard({"batch": P(None, "cp")})),
    "cp_uneven": ({"cp": 5}, shard({"batch": P(None, "cp")})),
    "zero1_tp": ({"tp": 2, "dp": 2}, shard(DP | {"params": TP}, fsdp={"opt_state": "dp"})),
    "all_on_16": (
        {"copies": 2, "dp": 2, "cp": 2, "tp": 2},
        shard(
            {"batch": P(("copies", "dp"), "cp"), "params": TP},
            fsdp=("dp", "cp"),
            tags={"*residual": P(("copies", "dp"), ("cp", "tp"))},
        ),
    ),
}


def simulated(**axes):
    return ft.Mesh("cpu", **axes).simulated()


@pytest.mark.parametrize("microbatches", [1, 2])
@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.usual(
    "dp-1",
    "fsdp-1",
    "fsdp-2",
    "hsdp-1",
    "zero1-2",
    "tp-1",
    "sp-2",
    "vocabulary-1",
    "cp-2",
    "cp_uneven-1",
    "zero1_tp-2",
    "all_on_16-2",
)
def test_layout_matches_one_device(name, microbatches):
    axes, split = LAYOUTS[name]
    llama_case.assert_matches(split, microbatch(microbatches), mesh=simulated(**axes), layers=1)


def test_results_that_are_fed_back_keep_their_layout_and_compile_nothing():
    case = llama_case.case()
    split = shard(DP | {"params": TP}, fsdp="dp")
    train = case.jit(microbatch(3), split, mesh=simulated(dp=2, unused=1, tp=2))
    params, opt_state, _ = case.check(train)
    assert len(train._compiles) == 1
    up = [x for path, x in ft.tree.leaves_with_path((params, opt_state)) if "0.mlp.up" in path]
    assert [x.placement.spec for x in up] == [P("tp", "dp")] * 3


@pytest.mark.parametrize("batch_size", [5, 2])
@pytest.mark.usual("2")
def test_a_batch_that_is_short_or_smaller_than_the_mesh(batch_size):
    case = llama_case.case(1, batch_size=batch_size)
    case.assert_matches(shard(DP, fsdp="dp"), mesh=simulated(dp=3))
    with pytest.warns(ft.PerformanceWarning, match=f"3 does not divide its {batch_size} rows"):
        case.assert_matches(shard(DP, fsdp="dp"), microbatch(3), mesh=simulated(dp=3))


def test_zero1_splits_the_state_further_than_tensor_parallelism_does():
    axes, split = LAYOUTS["zero1_tp"]
    state = llama_case.case(1).lower(split, mesh=simulated(**axes)).inputs[:2]
    up = [x.placement.spec for path, x in ft.tree.leaves_with_path(state) if "mlp.up" in path]
    assert up == [P("tp"), P("tp", "dp"), P("tp", "dp")]


def test_nine_heads_on_two_ranks_are_replicated_and_reported():
    case = llama_case.Case(1, num_attention_heads=9, num_key_value_heads=3, head_dim=4)
    with pytest.warns(ft.PerformanceWarning, match="replicated"):
        lowered = case.assert_matches(shard({"params": TP}), mesh=simulated(tp=2))
    first = lowered.fallbacks()[0]
    assert first.axis == "tp" and "[8, 12, 9, 4]" in first.reason and "q_proj" in first.source


def test_a_table_of_50257_rows_is_split_and_not_replicated():
    def loss(table, tokens):
        logits = torch.nn.functional.embedding(tokens[:-1], table) @ table.T
        return torch.nn.functional.cross_entropy(logits, tokens[1:])

    step = lambda table, tokens: ft.value_and_grad(loss)(table, tokens)  # noqa: E731
    table, tokens = randn(50_257, 4), torch.tensor([0, 12_564, 12_565, 50_256, 37_695, 50_256])
    jitted = eager_jit(step, shard({"table": P("tp")}), mesh=simulated(tp=4))
    found = jitted(table, tokens)
    assert_trees_close(ft.device_get(found), step(table, tokens))
    assert [len(part) for part in found[1].parts] == [12_565, 12_565, 12_565, 12_562]
    assert max(record.bytes for record in jitted.lower(table, tokens).collectives()) <= 5 * 4 * 8


def test_a_rank_without_rows_computes_on_valid_ones():
    def step(batch):
        return torch.arange(3.0).gather(0, batch - 1).sum() + (7 // batch).sum()

    batch = torch.tensor([1, 3])
    assert eager_jit(step, shard(DP), mesh=simulated(dp=4))(batch) == step(batch)


@pytest.mark.parametrize(
    ("fn", "shape", "spec", "reason"),
    [
        (lambda x: (x * 2).sum(), (1, 4), P("dp"), "of length 1"),
        (lambda x: x.cumsum(0), (4, 4), P("dp"), "needs dimension 0"),
        (lambda x: x.median(), (4, 4), P("dp"), "has no sharding rule"),
        (lambda x: x[x > 0].sum(), (4, 4), P("dp"), "reads values on the host"),
        (lambda x: x @ x, (4, 4), P(), "each rank repeats it"),
    ],
)
def test_each_fallback_is_right_and_reported(fn, shape, spec, reason):
    jitted, x = eager_jit(fn, shard({"x": spec}), mesh=simulated(dp=2)), randn(*shape)
    with pytest.warns(ft.PerformanceWarning, match=reason):
        assert_trees_close(ft.device_get(jitted(x)), fn(x))
    assert any(reason in fallback.reason for fallback in jitted.lower(x).fallbacks())


def test_counts_stay_exact():
    def accuracy(batch):
        return (batch > 0).sum() / len(batch)

    # In float32, seven sevenths add up to more than 1.
    assert eager_jit(accuracy, shard(DP), mesh=simulated(dp=7))(torch.ones(7)) == 1


@pytest.mark.parametrize("name", zoo.NAMES)
@pytest.mark.usual("llama", "bert", "resnet")
def test_transformers_models_match_under_fsdp_and_microbatch(name):
    args, expected, lower = zoo.shared(name)

    def check(*transforms):
        lowered = lower(*transforms, mesh=simulated(dp=2))
        assert_trees_close(ft.device_get(lowered.compile()(*args)), expected, zoo.TOLERANCE[name])

    check(shard(DP, fsdp="dp"))  # With dropout on, and BatchNorm's statistics among the results.
    if name != "resnet":
        check(shard(DP), microbatch(2))
    else:
        with pytest.raises(ft.Error, match=r"(?s)microbatch\(2\) cannot split.*self.normalization"):
            check(shard(DP), microbatch(2))


def mlp_loss(params, batch):
    hidden = torch.tanh(batch @ params["first"].T + params["bias"])
    return (hidden @ params["second"].T - 1).square().mean()


@pytest.mark.parametrize(
    "optimizer",
    [
        optim.muon(0.02, weight_decay=0.1),
        optim.skip_nonfinite(optim.adamw(0.01)),
        optim.chain(
            optim.freeze({"first": True, "bias": False, "second": False}),
            optim.adamw(0.01, weight_decay=0.1),
        ),
        optim.chain(optim.sgd(0.1, momentum=0.9), optim.ema(0.9)),
    ],
    ids=["muon", "skip_nonfinite", "freeze", "ema"],
)
def test_other_optimizers_match_under_fsdp(optimizer):
    def step(params, opt_state, batch):
        updates, opt_state = optimizer.update(ft.grad(mlp_loss)(params, batch), opt_state, params)
        return optim.apply_updates(params, updates), opt_state

    params = {"first": randn(9, 5), "bias": randn(9), "second": randn(4, 9)}
    expected = params, optimizer.init(params)
    found = ft.tree.map(torch.clone, expected)
    split = shard(DP, fsdp="dp")
    train = eager_jit(step, split, microbatch(2), mesh=simulated(dp=2), donate_argnums=(0, 1))
    batches = [randn(8, 5, seed=seed) for seed in range(4)]
    batches[2][7, 0] = torch.nan  # On one rank, in one microbatch.
    for batch in batches:
        found, expected = train(*found, batch), step(*expected, batch)
        assert_trees_close(ft.device_get(found), expected, 1e-9)


def test_replicas_of_a_sharded_leaf_both_hold_the_sum_of_their_gradients():
    def step(w, batch):
        return ft.grad(lambda w: (batch * w).sum())(w)

    split = shard(DP | {"w": P("ep")})
    grad = eager_jit(step, split, mesh=simulated(dp=2, ep=2))(
        torch.ones(2), torch.tensor([[1.0, 1.0], [3.0, 3.0]])
    )
    assert [part.tolist() for part in grad.parts] == [[4.0]] * 4


@torch.library.custom_op("test_shard::project", mutates_args=())
def project(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    return x @ w


@torch.library.custom_op("test_shard::sum_exp", mutates_args=())
def sum_exp(x: torch.Tensor) -> torch.Tensor:
    return x.exp().sum(0)


project.register_fake(lambda x, w: x @ w)
sum_exp.register_fake(lambda x: x.new_empty(x.shape[1:]))


@pytest.mark.parametrize(
    ("specs", "kinds"),
    [({"x": P("a", "b")}, []), ({"x": P("a"), "w": P("b")}, ["all_reduce"])],
)
def test_a_user_rule_splits_a_custom_op(specs, kinds):
    ft.register_rule(torch.ops.test_shard.project, "...k,kj->...j")
    x, w = randn(3, 4, 6), randn(6, 5)
    jitted = eager_jit(lambda x, w: project(x, w), shard(specs), mesh=simulated(a=2, b=2))
    assert_trees_close(ft.device_get(jitted(x, w)), x @ w)
    assert [record.kind for record in jitted.lower(x, w).collectives()] == kinds


def test_a_user_rule_never_sums_over_padding():
    ft.register_rule(torch.ops.test_shard.sum_exp.default, lambda node: "kj->j")
    jitted = eager_jit(lambda x: sum_exp(x), shard({"x": P("a")}), mesh=simulated(a=2))
    assert_trees_close(jitted(randn(4, 3)), sum_exp(randn(4, 3)))
    with pytest.warns(ft.PerformanceWarning, match="does not divide"):
        assert_trees_close(jitted(randn(5, 3)), sum_exp(randn(5, 3)))


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("ik,kj", "is not a sharding rule"),
        ("ii,ij->ij", "is not a sharding rule"),
        ("ik->ik", "does not fit"),
        ("ik,_j->ij", "does not hold on the axis 'a'"),
    ],
)
def test_a_wrong_user_rule_is_refused(rule, message):
    jitted = eager_jit(lambda x, w: project(x, w), shard({"x": P(None, "a")}), mesh=simulated(a=2))
    with pytest.raises(ft.Error, match=message):
        ft.register_rule(torch.ops.test_shard.project, rule)
        jitted(randn(4, 6), randn(6, 5))


def refusal(make):
    """The message for `make()`'s transforms and mesh, on a step that is first called."""
    params = {"layers": [{"weight": randn(4, 4), "bias": randn(4)}]}
    with pytest.raises(ft.Error) as caught:
        *transforms, mesh = make()
        step = lambda params, batch: ft.tag(batch @ params["layers"][0]["weight"], "out")  # noqa: E731
        eager_jit(step, *transforms, mesh=mesh)(params, randn(4, 4))
    return str(caught.value)


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: (shard({"batch": P("pd")}), simulated(dp=2)), ["axis 'pd'", "mean 'dp'"]),
        (lambda: (shard(DP, fsdp="tp"), simulated(dp=2)), ["fsdp uses the axis 'tp'"]),
        (lambda: (shard(tags={"out": P("tp")}), simulated(dp=2)), ["axis 'tp'"]),
        (lambda: (shard({"batch": P("dp", "dp")}), simulated(dp=2)), ["repeats the axis 'dp'"]),
        (lambda: (shard(fsdp=("dp", "dp")), simulated(dp=2)), ["repeats the axis 'dp'"]),
        (
            lambda: (shard({"params": P(None, "dp")}), simulated(dp=2)),
            ["too long for params.layers.0.bias", "float64[4]"],
        ),
        (lambda: (shard(tags={"out": P(None, None, "dp")}), simulated(dp=2)), ["too long for out"]),
        (
            lambda: (shard({"params.layer.*.weight": P("dp")}), simulated(dp=2)),
            ["matches no leaf", "'params.layers.0.weight'"],
        ),
        (lambda: (shard(tags={"uot": P("dp")}), simulated(dp=2)), ["matches no tag", "'out'"]),
        (lambda: (shard({"batch": "dp"}), simulated(dp=2)), ["not a spec", "P('dp')"]),
        (lambda: (shard(P("dp")), simulated(dp=2)), ["is a dict"]),
        (lambda: (shard(DP), shard(DP), simulated(dp=2)), ["repeats the work"]),
        (lambda: (shard(DP), None), ["there is no mesh"]),
        (lambda: (shard(DP), ft.Mesh("cpu", dp=2)), ["torchrun", "ft.launch", "simulated()"]),
        (lambda: (shard(DP), ft.Mesh(dp=0)), ["size of 1 or more"]),
        (lambda: (microbatch(0), None), ["1 or more microbatches"]),
        (lambda: (microbatch(2, over="data"), None), ["matches no leaf", "over="]),
    ],
)
def test_refusals_say_what_is_wrong(make, expected):
    message = refusal(make)
    assert [text for text in expected if text not in message] == [], message
