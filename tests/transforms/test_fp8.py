import functools

import pytest
import standin
import torch
import torch.nn.functional as F
from helpers import eager_jit

import fntrainer as ft
from fntrainer import P, extend
from fntrainer.models import llama, lora
from fntrainer.transforms import (
    cudagraph,
    fp8,
    microbatch,
    mixed_precision,
    overlap,
    pipeline,
    remat,
    shard,
)

SCALINGS = ["rowwise", "tensorwise"]
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
CONFIG = llama.Config(
    vocab_size=64, hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=2
)
BATCH, TP = {"batch": P("dp")}, {"params": llama.tensor_parallel("tp")}
FSDP = shard(BATCH, fsdp="dp")


def llama_step(params, batch):
    return ft.value_and_grad(llama.loss)(params, batch, CONFIG)


@functools.cache
def llama_arguments():
    tokens = torch.randint(64, (4, 7), generator=torch.Generator().manual_seed(0))
    return llama.init(ft.random.key(0), CONFIG), {"tokens": tokens[:, :-1], "labels": tokens[:, 1:]}


def mlp_step(params, batch):
    def loss(params):
        hidden = (batch @ params["up"]).tanh() @ params["down"]
        return (hidden @ params["head"]).square().mean()

    return ft.value_and_grad(loss)(params)


def mlp_arguments(device="cpu", rows=21):
    torch.manual_seed(0)
    shapes = {"up": (32, 48), "down": (48, 32), "head": (32, 32)}
    params = {name: (torch.randn(shape) / 6).to(device) for name, shape in shapes.items()}
    return params, torch.randn(rows, 32).to(device)


def products(lowered):
    """The 8-bit matmuls of a step on one device."""
    calls = (x for x, _ in lowered._stage(0).executed() if isinstance(x, extend.Call))
    return [n for call in calls for n in call.region.graph.nodes if n.target is extend.scaled_mm]


def scopes(lowered):
    return {ft.node_info(node).scope for node in products(lowered)}


def worst_error(found, expected):
    pairs = zip(*(ft.tree.leaves(ft.device_get(x)) for x in (found, expected)), strict=True)
    return max(float((a.cpu() - b.cpu()).norm() / b.cpu().norm()) for a, b in pairs)


def eight_bit_product(a, b, a_type, b_type, rowwise):
    def rounded(x, dtype, dim):
        largest = x.abs().amax(dim if rowwise else (0, 1), keepdim=True)
        scale = 2.0 ** (torch.frexp(largest).exponent - (8 if dtype == E4M3 else 15))
        return (x / scale).to(dtype).float() * scale

    product = rounded(a, a_type, 1) @ rounded(b, b_type, 0)
    return product.bfloat16().float() if rowwise else product


@pytest.mark.parametrize("scaling", SCALINGS)
def test_all_three_products_round_as_an_eager_layer_does(scaling):
    rowwise = scaling == "rowwise"
    gradient = E4M3 if rowwise else E5M2

    class Linear(torch.autograd.Function):
        @staticmethod
        def forward(context, x, w):
            context.save_for_backward(x, w)
            return eight_bit_product(x, w, E4M3, E4M3, rowwise)

        @staticmethod
        def backward(context, g):
            x, w = context.saved_tensors
            by_input = eight_bit_product(g, w.T, gradient, E4M3, rowwise)
            return by_input, eight_bit_product(x.T, g, E4M3, gradient, rowwise)

    params, batch = mlp_arguments()
    found = eager_jit(mlp_step, fp8(scaling, min_size=32))(params, batch)
    leaves = {name: x.clone().requires_grad_() for name, x in params.items()}
    hidden = Linear.apply(Linear.apply(batch, leaves["up"]).tanh(), leaves["down"])
    loss = (hidden @ leaves["head"]).square().mean()
    loss.backward()
    torch.testing.assert_close(found, (loss.detach(), {k: x.grad for k, x in leaves.items()}))
    assert 0.01 < worst_error(found, mlp_step(params, batch)) < 0.15


@pytest.mark.parametrize("rowwise", [True, False])
def test_extreme_values(rowwise):
    def product(a):
        return extend.fp8_mm(a, torch.ones(16, 16), E4M3, E4M3, rowwise, True)

    for size in (0.0, 2.0**-40, 2.0**100):
        assert torch.equal(product(torch.full((2, 16), size)), torch.full((2, 16), 16 * size))
    for size in (torch.inf, torch.nan):
        assert not product(F.pad(torch.tensor([[size]]), (0, 15))).isfinite().any()


LAYOUTS = {
    "uneven fsdp": ({"dp": 3}, [shard(fsdp="dp")]),
    "fsdp microbatch remat": ({"dp": 2}, [FSDP, microbatch(2), remat()]),
    "fsdp tp": (
        {"dp": 2, "tp": 2},
        [shard(BATCH | TP, fsdp="dp", tags={"*residual": P("dp", "tp")})],
    ),
    "pipeline fsdp": ({"pp": 2, "dp": 2}, [FSDP, pipeline("pp", 2, "zb_h1")]),
    "capture": ({"dp": 2}, [FSDP, overlap(), cudagraph()]),
}


@functools.cache
def on_one_device(scaling):
    return eager_jit(llama_step, fp8(scaling, min_size=32))(*llama_arguments())


@pytest.mark.filterwarnings("ignore::fntrainer.PerformanceWarning")
@pytest.mark.parametrize(
    ("name", "scaling"),
    [*((name, "tensorwise") for name in LAYOUTS), ("fsdp microbatch remat", "rowwise")],
)
@pytest.mark.usual(
    "fsdp tp-tensorwise",
    "pipeline fsdp-tensorwise",
    "capture-tensorwise",
    "fsdp microbatch remat-rowwise",
)
def test_a_split_step_rounds_as_one_device_does(name, scaling):
    axes, transforms = LAYOUTS[name]
    mesh = ft.Mesh("cpu", **axes).simulated()
    train = eager_jit(llama_step, fp8(scaling, min_size=32), *transforms, mesh=mesh)
    for _ in range(3 if name == "capture" else 1):
        found = train(*llama_arguments())
    rounding = worst_error(on_one_device(scaling), llama_step(*llama_arguments()))
    assert worst_error(found, on_one_device(scaling)) < rounding / 10


def test_fsdp_gathers_8_bits_under_one_scale_and_still_prefetches():
    def lower(*more):
        mesh = ft.Mesh("cpu", dp=2).simulated()
        train = eager_jit(llama_step, *more, mixed_precision(), FSDP, overlap(0), mesh=mesh)
        return train.lower(*llama_arguments())

    def gathered(lowered):
        return sum(x.bytes for x in lowered.collectives() if x.kind == "all_gather")

    wide, narrow = lower(), lower(fp8("tensorwise", min_size=32))
    elements = 2 * (4 * 32 * 32 + 3 * 32 * 48)
    assert gathered(wide) - gathered(narrow) == 2 * elements  # In forward and in backward.
    steps = narrow._stage(0).instructions
    first = next(i for i, x in enumerate(steps) if isinstance(x, extend.Call) and x.origin.layer)
    assert not any(getattr(x, "reduction", "") == "max" for x in steps[first:])


def test_verify_allows_for_the_rounding_and_for_no_more():
    @ft.transform(phase="local")
    def doubled(program):
        def edit(module):
            for node in module.graph.find_nodes(
                op="call_function", target=torch.ops.aten.tanh.default
            ):
                node.target = torch.ops.aten.sinh.default
            return module

        return program.map_graphs(edit)

    mesh, arguments = ft.Mesh("cpu", dp=2).simulated(), mlp_arguments(rows=20)
    transforms = fp8(min_size=32), mixed_precision(), FSDP
    verdict = ft.verify(eager_jit(mlp_step, *transforms, mesh=mesh), *arguments)
    assert verdict, verdict
    verdict = ft.verify(eager_jit(mlp_step, *transforms, doubled, mesh=mesh), *arguments)
    assert verdict.transform == "doubled"


def test_sizes_keep_heads_and_routers_decide():
    shapes = {"plain": (32, 32), "odd": (32, 40), "small": (32, 16), "kept": (32, 32)}
    shapes |= {"by_leaf": (32, 32), "router": (32, 32), "wide": (32, 32)}
    params = {name: torch.randn(shape) for name, shape in shapes.items()}

    def step(params, head, x):
        total = x
        for name, weight in params.items():
            with ft.scope(name):
                y = x @ weight
                total = total + (y.softmax(-1).topk(2).values if name == "router" else y)[:, :1]
        with ft.scope("head"):
            return total @ head

    transforms = fp8(keep=["kept", "params.by_leaf"], min_size=32), mixed_precision(keep="wide")
    lowered = eager_jit(step, *transforms).lower(params, torch.randn(32, 32), torch.randn(64, 32))
    assert scopes(lowered) == {"plain"}


def test_a_scan_over_stacked_weights():
    def step(params, batch):
        def loss(params):
            x, _ = ft.scan(lambda x, w: (x + (x @ w).tanh(), None), batch, params["stack"])
            return (x @ params["head"]).square().mean()

        return ft.value_and_grad(loss)(params)

    torch.manual_seed(0)
    params = {"stack": torch.randn(3, 32, 32) / 8, "head": torch.randn(32, 4)}
    arguments, mesh = (params, torch.randn(8, 32)), ft.Mesh("cpu", dp=2).simulated()
    lowered = eager_jit(step, fp8("tensorwise", min_size=32), FSDP, mesh=mesh).lower(*arguments)
    formats = [{extend.value_of(x).dtype for x in n.args[:2]} for n in products(lowered)]
    assert formats == [{E4M3}, {E4M3, E5M2}, {E4M3, E5M2}]
    assert worst_error(lowered.compile()(*arguments), step(*arguments)) < 0.15


def test_lora_leaves_its_adapters_out():
    frozen, batch = llama_arguments()
    adapters = lora.init(ft.random.key(1), frozen, rank=4)

    def step(adapters, frozen, batch):
        return ft.grad(lambda x: llama.loss(lora.merge(frozen, x), batch, CONFIG))(adapters)

    found = products(eager_jit(step, fp8(min_size=32)).lower(adapters, frozen, batch))
    assert sum(ft.node_info(node).phase == "forward" for node in found) == 2 * 7


def test_a_transformers_model():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=64, n_embd=32, n_layer=1, n_head=2, use_cache=False)
    model, tokens = transformers.GPT2LMHeadModel(config).eval(), torch.randint(64, (2, 8))

    def step(params, tokens):
        def loss(params):
            return torch.func.functional_call(model, params, tokens, {"labels": tokens}).loss

        return ft.value_and_grad(loss)(params)

    params = {name: x.detach() for name, x in model.named_parameters()}
    train = eager_jit(step, fp8(min_size=32), mixed_precision())
    assert len(products(train.lower(params, tokens))) == 3 * 4
    assert worst_error(train(params, tokens), step(params, tokens)) < 0.15


def test_the_planner_prices_8_bits():
    shapes = {"up": (8192, 8192), "down": (8192, 8192), "head": (8192, 8)}
    params = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}

    def seconds(hardware, *more):
        train = ft.jit(mlp_step, mixed_precision(), *more)
        lowered = train.lower(params, torch.empty(16384, 8192, device="meta"))
        return lowered.overlap_analysis(hardware).compute

    assert 1.2 < seconds("H100") / seconds("H100", fp8()) < 2
    with pytest.raises(ft.Error, match="A100 has no 8-bit"):
        seconds("A100", fp8())


def test_bad_arguments_and_a_step_with_nothing_to_round():
    with pytest.raises(ft.Error, match="rowwise"):
        fp8("row")
    with pytest.raises(ft.Error, match="min_size"):
        fp8(min_size=1.5)
    with pytest.raises(ft.Error, match="nowhere"):
        eager_jit(mlp_step, fp8(keep="nowhere")).lower(*mlp_arguments())
    with pytest.raises(ft.Error, match="only one"):
        eager_jit(mlp_step, fp8(), fp8()).lower(*mlp_arguments())
    with pytest.warns(ft.PerformanceWarning, match="min_size=1024"):
        eager_jit(mlp_step, fp8())(*mlp_arguments())


@pytest.mark.compiled
def test_generated_code_rounds_alike():
    transform, arguments = fp8(min_size=32), mlp_arguments()
    found = ft.jit(mlp_step, transform)(*arguments)
    assert worst_error(found, eager_jit(mlp_step, transform)(*arguments)) < 0.005


@pytest.mark.cuda
@pytest.mark.parametrize("scaling", SCALINGS)
def test_cudas_kernel_is_captured_and_agrees_with_the_emulation(scaling):
    transform = fp8(scaling, min_size=32)
    train = eager_jit(mlp_step, transform, cudagraph(whole=True))
    for _ in range(3):
        found = train(*mlp_arguments("cuda"))  # 21 rows, so the weights' gradients need padding.
    assert worst_error(found, eager_jit(mlp_step, transform)(*mlp_arguments())) < 0.005
    if standin.is_active():
        with standin.counting() as counts:
            eager_jit(mlp_step, transform)(*mlp_arguments("cuda"))
        assert counts.calls["scaled_mm"] == 5


@pytest.mark.cuda
def test_cudas_rules_and_the_padding_that_meets_them():
    a, b = (torch.ones(rows, 24, device="cuda").to(E4M3) for rows in (5, 7))
    scales = torch.ones(5, 1, device="cuda"), torch.ones(7, 1, device="cuda")
    found = extend.scaled_mm(a, b, *scales, torch.bfloat16, False)
    assert found.tolist() == [[24] * 7] * 5
    one, square = torch.ones((), device="cuda"), torch.ones(16, 16, device="cuda").to(E4M3)
    for operands, message in [((a, b.T), "divisible by 16"), ((square, square), "column-major")]:
        with pytest.raises(RuntimeError, match=message):
            torch._scaled_mm(*operands, one, one, out_dtype=torch.bfloat16)


@pytest.mark.cuda
def test_an_older_gpu_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (8, 0))
    with pytest.raises(ft.Error, match=r"(?s)sm_89 or later.*sm_80.*precision=bf16"):
        eager_jit(mlp_step, fp8(min_size=32)).lower(*mlp_arguments("cuda"))
