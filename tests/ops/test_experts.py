"""`ft.ops.experts` against a loop over experts, on one device and with its tokens exchanged."""

import itertools
import warnings

import pytest
import standin
import torch
import torch.nn.functional as F
from helpers import assert_trees_close, eager_jit, randn

import fntrainer as ft
from fntrainer import P
from fntrainer.errors import CaptureWarning
from fntrainer.ops import _experts_padded as padded
from fntrainer.ops._experts_ragged import READ_SIZES
from fntrainer.ops._grouped import OUTER, PRODUCT
from fntrainer.runtime.simulator import SimulatedRank
from fntrainer.transforms import cudagraph, microbatch, shard

pytestmark = pytest.mark.filterwarnings("ignore::fntrainer.PerformanceWarning")
WAYS = ["static", "ragged"]


def looped(x, chosen, weights, gate, up, down):
    out = torch.zeros_like(x)
    for expert in range(len(gate)):
        share = (weights * (chosen == expert)).sum(-1, keepdim=True)
        out = out + share * ((F.silu(x @ gate[expert].T) * (x @ up[expert].T)) @ down[expert].T)
    return out


def step_with(experts):
    def loss(params, x, weights, chosen):
        return experts(x, chosen, weights, *params).sin().sum()

    def step(params, batch):
        arguments = params, batch["x"], batch["weights"], batch["chosen"]
        return ft.value_and_grad(loss, argnums=(0, 1, 2))(*arguments)

    return step


step, reference = step_with(ft.ops.experts), step_with(looped)


def arguments(chosen, count=4, dim=8, hidden=8, dtype=torch.float64):
    shapes = [(count, hidden, dim)] * 2 + [(count, dim, hidden)]
    params = [randn(*shape, seed=seed, dtype=dtype) / 3 for seed, shape in enumerate(shapes)]
    x, weights = randn(*chosen.shape[:-1], dim, dtype=dtype), randn(*chosen.shape, dtype=dtype)
    return params, {"x": x, "weights": weights, "chosen": chosen}


ROUTES = {
    "random": randn(8, 4).topk(2).indices,
    "groups of 3, 0, 5 and 0": torch.tensor([[0], [2], [2], [0], [2], [2], [0], [2]]),
    "all to the last": torch.full((8, 1), 3),
    "all to all": torch.arange(4).repeat(8, 1),
    "one expert several times": randn(8, 3, 4).argmax(-1),
    "all to one, three times": torch.ones(8, 3, dtype=torch.int64),
    "some to none": randn(8, 2, 6).argmax(-1) - 2,
    "all to none": torch.full((8, 2), -1),
}


@pytest.fixture
def new_memory_is_nan():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def split(dispatch="static", experts=None, tokens=None):
    return shard({"params": experts or P("ep"), "batch": tokens or P("ep")}, dispatch=dispatch)


@pytest.mark.parametrize("dtype, tol", [(torch.float64, 1e-12), (torch.float32, 1e-5)])
@pytest.mark.parametrize("route", ROUTES)
def test_values_and_gradients_equal_a_loop(route, dtype, tol, new_memory_is_nan):
    args = arguments(ROUTES[route], dim=7, hidden=5, dtype=dtype)
    for found in step(*args), eager_jit(step)(*args):
        assert_trees_close(found, reference(*args), tol)


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("dispatch", WAYS)
@pytest.mark.usual("ragged-2", "static-4")
def test_exchanged_tokens_give_one_devices_gradients(dispatch, ranks, new_memory_is_nan):
    train = eager_jit(step, split(dispatch), mesh=ft.Mesh(ep=ranks).simulated())
    for chosen in ROUTES.values():
        args = arguments(chosen, dtype=torch.float32)
        found = ft.device_get(train(*args))
        assert_trees_close(found, reference(*args), 1e-5)
        idle = [expert for expert in range(4) if expert not in chosen]
        assert not any(gradient[idle].any() for gradient in found[1][0])


def fused_gate(both):
    gated, lifted = both.chunk(2, dim=-1)
    return F.silu(gated) * lifted


def in_one_matrix(x, chosen, weights, gate, up, down):
    both = torch.cat([gate, up], 1)
    return ft.ops.experts(x, chosen, weights, None, both, down, activation=fused_gate)


def with_another_activation(x, chosen, weights, *matrices):
    return ft.ops.experts(
        x, chosen, weights, *matrices, activation=lambda g, u: g.sigmoid() * g * u
    )


@pytest.mark.cuda(standin=True)
@pytest.mark.parametrize(
    "experts, routes, activation_kernels",
    [
        (ft.ops.experts, ["random", "all to one, three times", "some to none", "all to none"], 4),
        (in_one_matrix, ["random"], 4),
        (with_another_activation, ["random"], 0),
    ],
)
def test_a_gpu_skips_padding_for_any_routing(experts, routes, activation_kernels, monkeypatch):
    monkeypatch.setattr(padded, "_MOST_COLUMNS", 8)  # Each loop then runs more than once.
    monkeypatch.setattr(padded, "_MOST_ROWS", 8)
    monkeypatch.setattr(padded, "_MOST_PROGRAMS", 1)
    train = eager_jit(step_with(experts), split(), mesh=ft.Mesh("cuda", ep=2).simulated())
    for route in routes:
        args = arguments(ROUTES[route], count=8, dim=12, hidden=12, dtype=torch.float32)
        with standin.counting() as counts:
            found = train(*args)
        assert_trees_close(ft.device_get(found), reference(*args), 1e-5)
        assert counts.calls["gather_rows"] and counts.calls["sum_rows"] == 4
        swiglus = counts.calls["swiglu_rows"] + counts.calls["swiglu_rows_backward"]
        assert swiglus == activation_kernels


@pytest.mark.cuda
@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.long)])
def test_a_gpus_padded_rows_in_bfloat16(backend):
    warnings.simplefilter("error", CaptureWarning)  # A marker would lose to the file's filter.
    transforms = split(), cudagraph(whole=True)
    train = ft.jit(step, *transforms, mesh=ft.Mesh("cuda", ep=2).simulated(), backend=backend)
    for seed in range(3):
        args = arguments(randn(8, 8, seed=seed).topk(2).indices, count=8, dtype=torch.bfloat16)
        exact = reference(*ft.tree.map(lambda x: x.double() if x.itemsize == 2 else x, args))
        for ours, theirs in zip(
            *map(ft.tree.leaves, (ft.device_get(train(*args)), exact)), strict=True
        ):
            assert (ours.cpu() - theirs).norm() <= 0.05 * theirs.norm()


@pytest.mark.cuda
def test_padding_that_leaves_a_capture_does_not_fail_its_check(monkeypatch):
    warnings.simplefilter("error", CaptureWarning)
    # Each run finds other values in the memory, and the capture keeps finding the same.
    allocate, runs = padded._fake_gather, itertools.count()
    monkeypatch.setattr(padded, "_fake_gather", lambda *args: allocate(*args).fill_(next(runs)))
    gather = eager_jit(lambda *args: padded.GATHER(*args, 1), cudagraph(whole=True))
    order, ends = torch.arange(8).cuda(), torch.tensor([3], dtype=torch.int32).cuda()
    for seed in range(3):
        tokens = randn(8, 4, seed=seed, dtype=torch.float32).cuda()
        assert torch.equal(gather(tokens, order, ends)[:3], tokens[:3])


@pytest.mark.cuda(standin=True)
def test_a_gpus_kernels_write_no_row_of_padding():
    """New memory is NaN on the stand-in."""
    tokens, matrices, weights = (randn(*s).float().cuda() for s in ((8, 4), (2, 8, 4), (8, 2)))
    order, ends = torch.arange(16).cuda(), torch.tensor([1, 3], dtype=torch.int32).cuda()
    rows = padded.GATHER(tokens, order, ends, 2)
    both = PRODUCT(rows, matrices, ends, True, 3)
    hidden = padded.SWIGLU([both], weights, order, ends)
    for x in (rows, both, hidden, *padded.SWIGLU_BACKWARD(hidden, [both], weights, order, ends)):
        assert x[:3].isfinite().all() and x[3:].isnan().all()


LAYOUTS = {
    "tokens alone": (P(), P("a")),
    "experts alone": (P("a"), P()),
    "experts and tokens on two axes": (P("a"), P("b")),
    "experts on both, tokens on the inner": (P(("a", "b")), P("b")),
    "experts on both, tokens on the outer": (P(("a", "b")), P("a")),
    "both on both": (P(("a", "b")), P(("a", "b"))),
    "both on both, against the mesh": (P(("b", "a")), P(("b", "a"))),
    "both on both, in opposite orders": (P(("a", "b")), P(("b", "a"))),
    "experts on one, tokens on both": (P("b"), P(("a", "b"))),
    "the sequence": (P("a"), P(None, "a")),
    "matrices by rows": (P("a", "b"), P("a")),
}


@pytest.mark.parametrize("dispatch", WAYS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_equals_one_device(layout, dispatch):
    args = arguments(randn(8, 2, 8).topk(3).indices, count=8)
    mesh = ft.Mesh(a=2, b=2).simulated()
    train = eager_jit(step, split(dispatch, *LAYOUTS[layout]), microbatch(2), mesh=mesh)
    assert_trees_close(ft.device_get(train(*args)), reference(*args))


@pytest.mark.parametrize("dispatch", WAYS)
@pytest.mark.parametrize("shape", [(7, 4), (5, 3, 4), (1, 4)])
def test_tokens_that_do_not_divide(shape, dispatch):
    args = arguments(randn(*shape).topk(2).indices)
    train = eager_jit(step, split(dispatch), mesh=ft.Mesh(ep=2).simulated())
    assert_trees_close(ft.device_get(train(*args)), reference(*args))


@pytest.mark.parametrize("dispatch", WAYS)
def test_replicas_of_an_expert_both_hold_the_sum_of_their_gradients(dispatch):
    def total(params, batch):
        def loss(params):
            return ft.ops.experts(batch["x"], batch["chosen"], batch["weights"], *params).sum()

        return ft.grad(loss)(params)[2]

    # silu(100) is 100, so each token adds its weight, 1 or 3, to down's gradient.
    params = [torch.full((2, 1, 1), value, dtype=torch.float64) for value in (100, 0.01, 1)]
    weights = torch.tensor([[1.0], [1.0], [3.0], [3.0]], dtype=torch.float64)
    batch = {"x": weights**0, "weights": weights, "chosen": torch.tensor([[1], [0], [1], [0]])}
    mesh = ft.Mesh(dp=2, ep=2).simulated()
    found = eager_jit(total, split(dispatch, tokens=P(("dp", "ep"))), mesh=mesh)(params, batch)
    assert [part.item() for part in found.parts] == pytest.approx([4] * 4)


@pytest.mark.parametrize("dispatch", WAYS)
def test_a_nan_in_one_token_reaches_no_other_and_no_other_expert(dispatch):
    params, batch = arguments(ROUTES["groups of 3, 0, 5 and 0"])
    batch["x"][0] = torch.nan
    train = eager_jit(step, split(dispatch), mesh=ft.Mesh(ep=2).simulated())
    _, (matrices, d_x, d_weights) = ft.device_get(train(params, batch))
    assert all(x[1:].isfinite().all() and x[0].isnan().all() for x in (*matrices, d_x, d_weights))


def calls_of(lowered, *ops):
    calls = lowered._program.stages[0].calls()
    return [node for call in calls for node in call.region.graph.nodes if node.target in ops]


def host_reads(lowered):
    return len(calls_of(lowered, READ_SIZES)) + lowered.as_text().count("host_sync")


@pytest.mark.parametrize("count, top_k", [(4, 3), (8, 2), (64, 2)])
def test_the_graph_has_nine_matmuls_and_bounded_buffers_for_any_experts(count, top_k):
    args, ranks, tokens = arguments(randn(8, count).topk(top_k).indices, count), 2, 4
    lowered = eager_jit(step, split(), mesh=ft.Mesh(ep=ranks)).lower(*args)
    rows = [len(node.args[0].meta["val"]) for node in calls_of(lowered, PRODUCT, OUTER)]
    assert rows == [ranks * tokens * min(top_k, count // ranks)] * 9
    assert lowered.cost_analysis()["flops"] == 9 * 2 * tokens * top_k * 8 * 8
    assert host_reads(lowered) == 0


def test_no_arithmetic_is_spent_on_padding():
    train = eager_jit(step, split(), mesh=ft.Mesh(ep=4).simulated())
    args = arguments(randn(8, 16).topk(2).indices, 16, dtype=torch.float32)
    train(*args)
    with torch.profiler.profile(with_flops=True) as profile:
        train(*args)
    assert sum(e.flops for e in profile.events() if e.name == "aten::mm") == 9 * 2 * 8 * 2 * 8 * 8


def test_the_ragged_way_sends_a_token_once_to_each_rank_that_needs_it(monkeypatch):
    start, sent = SimulatedRank.start, []

    def noting(rank, step, inputs, outputs):
        if step.ragged and rank.rank == 0:
            sent.append(inputs[1][:2].tolist())
        return start(rank, step, inputs, outputs)

    monkeypatch.setattr(SimulatedRank, "start", noting)
    chosen = torch.tensor([[0, 1], [0, 1], [1, 2], [-1, -1]] * 2)
    train = eager_jit(step, split("ragged"), mesh=ft.Mesh(ep=2).simulated())
    train(*arguments(chosen))
    assert sent[0] == [3, 1]
    assert host_reads(train.lower(*arguments(chosen))) == 1


def test_higher_derivatives_and_vmap():
    params, batch = arguments(ROUTES["some to none"])

    def derivatives(experts):
        def loss(x):
            return experts(x, batch["chosen"], batch["weights"], *params).sin().sum()

        def fn(x):
            second = ft.grad(lambda x: ft.grad(loss)(x).square().sum())(x)
            mapped = torch.func.vmap(torch.func.grad(loss))(torch.stack([x, x * 2]))
            return second, mapped, torch.func.jvp(loss, (x,), (x.cos(),))

        return fn

    expected = derivatives(looped)(batch["x"])
    assert_trees_close(derivatives(ft.ops.experts)(batch["x"]), expected, 1e-10)
    assert_trees_close(eager_jit(derivatives(ft.ops.experts))(batch["x"]), expected, 1e-10)


def clamped_glu(both):
    gate, up = both[..., ::2].clamp(max=0.5), both[..., 1::2].clamp(-0.5, 0.5)
    return (up + 1) * gate * torch.sigmoid(1.702 * gate)


# The rows of each projection, the activation, and whether there are biases and transposes.
FORMS = {
    "geglu": ((6, 6), lambda gate, up: F.gelu(gate) * up, False, False),
    "swiglu with biases": ((6, 6), None, True, False),
    "no gate": ((6,), lambda up: up.relu().square(), True, True),
    "one interleaved matrix": ((12,), clamped_glu, True, True),
}


def steps_in_form(name):
    widths, activation, has_biases, transposed = FORMS[name]
    shapes = [(4, width, 8) for width in widths] + [(4, 8, 6)]
    matrices = [randn(*shape, seed=seed) / 3 for seed, shape in enumerate(shapes)]
    biases = [randn(*shape[:2], seed=7) for shape in shapes if has_biases]

    def grouped(x, chosen, weights, matrices, biases):
        matrices = [None, *matrices][-3:]
        options = {"activation": activation, "biases": biases, "transposed": transposed}
        return ft.ops.experts(x, chosen, weights, *matrices, **options)

    def by_loop(x, chosen, weights, matrices, biases):
        def project(x, index, e):
            matrix = matrices[index][e].T if transposed else matrices[index][e]
            return F.linear(x, matrix, biases[index][e] if biases else None)

        act, out = activation or (lambda gate, up: F.silu(gate) * up), 0
        for e in range(4):
            hidden = act(*(project(x, index, e) for index in range(len(widths))))
            out = out + (weights * (chosen == e)).sum(-1, keepdim=True) * project(hidden, -1, e)
        return out

    params = [[x.mT.contiguous() if transposed else x for x in matrices], biases]
    return step_with(grouped), step_with(by_loop), params


@pytest.mark.parametrize(
    "form, dispatch",
    [
        pytest.param(form, way, marks=() if "interleaved" in form else pytest.mark.long)
        for form in FORMS
        for way in WAYS
    ],
)
def test_other_activations_biases_and_layouts_equal_a_loop(form, dispatch, new_memory_is_nan):
    grouped, by_loop, params = steps_in_form(form)
    train = eager_jit(grouped, split(dispatch), mesh=ft.Mesh(ep=2).simulated())
    for route in ("random", "some to none", "all to none"):
        batch = arguments(ROUTES[route])[1]
        assert_trees_close(grouped(params, batch), by_loop(params, batch))
        assert_trees_close(ft.device_get(train(params, batch)), by_loop(params, batch))
    assert not train.lower(params, batch).fallbacks()


@pytest.mark.parametrize("form, ranks", [("geglu", 4), ("one interleaved matrix", 2)])
def test_hidden_units_are_split_only_where_the_activation_allows(form, ranks):
    grouped, by_loop, params = steps_in_form(form)
    batch, spec = (
        arguments(ROUTES["random"])[1],
        P(None, None, "tp") if FORMS[form][3] else P(None, "tp"),
    )
    train = eager_jit(grouped, shard({"params.0.0": spec}), mesh=ft.Mesh(tp=ranks).simulated())
    assert_trees_close(ft.device_get(train(params, batch)), by_loop(params, batch))


def test_an_activation_is_told_apart_by_its_constants_and_has_second_derivatives():
    (_, up, down), batch = arguments(ROUTES["random"])

    def run(x, activation):
        given = x, batch["chosen"], batch["weights"], None, up, down
        return ft.ops.experts(*given, activation=activation)

    def ratio(x):
        return run(x, lambda h: h.tanh() * 2) / run(x, lambda h: h.tanh() * 4)

    assert_trees_close(eager_jit(ratio)(batch["x"]), torch.full_like(batch["x"], 0.5))
    assert torch.autograd.gradgradcheck(
        lambda x: run(x, torch.tanh), batch["x"].requires_grad_(), fast_mode=True
    )
    for activation, message in [
        (None, "has no gate"),
        (lambda h: h * up[0, 0], "not one of its arguments"),
        (lambda h: h[:, :3], "but down takes 8 units"),
    ]:
        with pytest.raises(ft.Error, match=message):
            run(batch["x"], activation)


def test_autocast_and_no_tokens():
    params, batch = arguments(ROUTES["random"], dtype=torch.float32)
    operands = batch["x"], batch["chosen"], batch["weights"]
    with torch.autocast("cpu", torch.bfloat16):
        out = ft.ops.experts(*operands, *params)
    assert out.dtype == torch.bfloat16
    assert_trees_close(out.float(), looped(*operands, *params), 0.05)
    args = arguments(ROUTES["random"][:0], dtype=torch.float32)
    assert_trees_close(eager_jit(step)(*args), reference(*args))


@pytest.mark.compiled
@pytest.mark.parametrize("dispatch", ["static", "ragged"])
def test_compiled_code_equals_a_loop(dispatch):
    train = ft.jit(step, split(dispatch), mesh=ft.Mesh(ep=2).simulated())
    for route in ("random", "some to none", "all to none"):
        args = arguments(ROUTES[route], dtype=torch.float32)
        assert_trees_close(ft.device_get(train(*args)), reference(*args), 1e-5)


@pytest.mark.compiled
def test_another_activation_with_biases_compiles():
    grouped, by_loop, params = steps_in_form("one interleaved matrix")
    args = (
        ft.tree.map(torch.Tensor.float, params),
        arguments(ROUTES["random"], dtype=torch.float32)[1],
    )
    assert_trees_close(ft.jit(grouped)(*args), by_loop(*args), 1e-5)


@pytest.mark.parametrize("dispatch", WAYS)
def test_verify_accepts_it(dispatch):
    train = eager_jit(step, split(dispatch), mesh=ft.Mesh(ep=2).simulated())
    assert ft.verify(train, *arguments(ROUTES["random"], dtype=torch.float32)).ok


def test_refusals():
    params, batch = arguments(ROUTES["random"])
    with pytest.raises(ft.Error, match=r"(?s)4 experts cannot be split over 3 ranks.*divides 4"):
        eager_jit(step, split(), mesh=ft.Mesh(ep=3)).lower(params, batch)
    with pytest.raises(ft.Error, match=r"(?s)chooses 5 experts.*only 4.*Lower top_k"):
        step(*arguments(torch.zeros(8, 5, dtype=torch.int64)))
    with pytest.raises(ft.Error, match=r"(?s)experts cannot take.*down as \[experts, dim"):
        step([*params[:2], params[2][:, :3]], batch)
    with pytest.raises(ft.Error, match='"static" or "ragged"'):
        shard(dispatch="dynamic")
    beyond = batch | {"chosen": batch["chosen"] + 1}
    meshed = (eager_jit(step, split(way), mesh=ft.Mesh(ep=2).simulated()) for way in WAYS)
    for run in (step, eager_jit(step), *meshed):
        with pytest.raises(RuntimeError, match="exceeds the last expert"):
            run(params, beyond)
