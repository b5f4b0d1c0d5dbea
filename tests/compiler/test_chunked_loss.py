"""Large logits are computed in chunks of rows, with no transform asking for it."""

import functools

import pytest
import torch
import torch.nn.functional as F
from allocator import peak_bytes
from helpers import assert_trees_close, eager_jit, randn
from llama_case import case

import fntrainer as ft
from fntrainer import P
from fntrainer.compiler.chunk_loss import match
from fntrainer.ir.instructions import Free, writes
from fntrainer.ir.values import nbytes, value_of
from fntrainer.models import llama
from fntrainer.transforms import (
    cudagraph,
    microbatch,
    mixed_precision,
    offload,
    overlap,
    pipeline,
    place,
    remat,
    shard,
)

BATCH, LENGTH, CLASSES = 2, 64, 200
LABELS = (torch.arange(BATCH * LENGTH) * 7 % CLASSES).reshape(BATCH, LENGTH)
PADDED = LABELS.masked_fill(LABELS % 5 == 0, -100)
WEIGHTS = randn(CLASSES).exp()


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(match, "SMALLEST_CHUNK_BYTES", 1)
    monkeypatch.setattr(match, "FEWEST_ROWS", 1)


def most_logits(lowered, classes):
    """The elements of the largest value that has a dimension of classes, beside a longer one."""
    regions = {call.region for call in lowered._stage(0).calls()}
    values = (value_of(n) for r in regions for n in r.graph.nodes if n.op == "call_function")
    tensors = [x for x in ft.tree.leaves(list(values)) if nbytes(x) and classes in x.shape]
    return max(x.numel() for x in tensors)


def flat(logits, **options):
    return F.cross_entropy(logits.flatten(0, 1), PADDED.flatten(), **options)


def by_hand(logits):
    return -logits.log_softmax(-1).gather(-1, LABELS[..., None]).mean()


ROW_BY_ROW = {
    "mean": flat,
    "smoothed and weighted": lambda x: flat(x, label_smoothing=0.1, weight=WEIGHTS),
    "by hand": by_hand,
    "capped, with a z-loss": lambda x: flat(x.tanh()) + x.logsumexp(-1).square().mean(),
    "shifted": lambda x: F.cross_entropy(x[:, :-1].flatten(0, 1), LABELS[:, 1:].flatten()),
    "classes second": lambda x: F.cross_entropy(x.mT, PADDED),
}
ACROSS_ROWS = {
    "root of the mean": lambda x: x.square().mean().sqrt(),
    "softmax over rows": lambda x: flat(x - x.logsumexp((0, 1))),
}


def head_step(loss, aux=lambda logits: logits.argmax(-1)):
    def forward(params, x):
        logits = F.linear(x.tanh() @ params["inner"], params["head"], params["bias"])
        return loss(logits), aux(logits)

    params = {"inner": randn(4, 4), "head": randn(CLASSES, 4), "bias": randn(CLASSES)}
    return ft.value_and_grad(forward, has_aux=True), (params, randn(BATCH, LENGTH, 4))


@pytest.mark.parametrize("name", [*ROW_BY_ROW, *ACROSS_ROWS])
def test_losses(name, small_chunks):
    step, given = head_step((ROW_BY_ROW | ACROSS_ROWS)[name])
    train = eager_jit(step)
    assert_trees_close(train(*given), step(*given))
    is_whole = most_logits(train.lower(*given), CLASSES) >= BATCH * LENGTH * CLASSES
    assert is_whole == (name in ACROSS_ROWS)


def test_logits_that_are_returned_stay_whole(small_chunks):
    step, given = head_step(flat, aux=lambda logits: logits)
    assert_trees_close(eager_jit(step)(*given), step(*given))


@pytest.mark.parametrize(
    "combined",
    [
        lambda first, second: flat(first) + by_hand(second),
        lambda first, second: flat(first + second),
        lambda first, second: -(first.detach().softmax(-1) * second.log_softmax(-1)).mean(),
    ],
    ids=["apart", "added", "distilled"],
)
def test_two_heads(combined, small_chunks):
    def loss(weights, x):
        return combined(x @ weights[0], x.tanh() @ weights[1])

    step = ft.value_and_grad(loss, (0, 1))
    given = [randn(4, CLASSES, seed=n) for n in range(2)], randn(BATCH, LENGTH, 4)
    assert_trees_close(eager_jit(step)(*given), step(*given))
    assert most_logits(eager_jit(step).lower(*given), CLASSES) < BATCH * LENGTH * CLASSES


@pytest.mark.long
def test_a_transformers_model(small_chunks):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=CLASSES, n_embd=8, n_layer=1, n_head=2)
    model = ft.from_module(transformers.GPT2LMHeadModel(config).eval())
    step = ft.value_and_grad(lambda p: model.apply(p, LABELS, labels=PADDED, use_cache=False).loss)
    assert_trees_close(eager_jit(step)(model.params), step(model.params), 1e-5)
    assert most_logits(eager_jit(step).lower(model.params), CLASSES) < BATCH * LENGTH * CLASSES


def tied_step(dtype, padding):
    def loss(table):
        hidden = F.embedding(LABELS % 7, table, padding).tanh()
        return flat(F.linear(hidden, table).float() if dtype.itemsize < 4 else hidden @ table.T)

    return ft.grad(loss), randn(CLASSES, 4, dtype=dtype)


@pytest.mark.compiled
@pytest.mark.parametrize("padding", [None, 3])
@pytest.mark.usual("3")
def test_a_tied_lookup_adds_to_the_heads_total_in_place(padding, small_chunks):
    step, table = tied_step(torch.float64, padding)
    train = ft.jit(step)
    assert_trees_close(train(table), step(table))
    text = train.lower(table).as_text()
    assert "embedding_dense_backward" not in text and "in place: index_put" in text


def test_a_tied_total_is_rounded_only_by_the_update(small_chunks):
    grad, table = tied_step(torch.bfloat16, None)
    train = ft.jit(lambda table: table - grad(table), donate_argnums=0)
    update = list(train.lower(table)._stage(0).calls())[-1]
    assert [x.value.dtype for x in update.inputs].count(torch.float32) == 1


FSDP, TP = {"batch": P("dp")}, {"params": llama.tensor_parallel("tp")}


@pytest.mark.filterwarnings("error:cudagraph runs")
@pytest.mark.parametrize(
    "transforms, axes",
    [
        pytest.param(
            [remat(), offload(state="opt_state"), cudagraph()], {}, marks=pytest.mark.long
        ),
        ([shard(FSDP, fsdp="dp"), microbatch(2), overlap(), cudagraph()], {"dp": 2}),
        ([shard(TP, tags={"*residual": P(None, "tp")}), remat(), overlap()], {"tp": 2}),
    ],
)
def test_with_other_transforms(transforms, axes, small_chunks):
    trained = case(1, length=32, vocab_size=201)
    lowered = trained.assert_matches(*transforms, mesh=ft.Mesh("cpu", **axes).simulated())
    classes = 101 if "tp" in axes else 201
    assert most_logits(lowered, classes) <= 202 * 32  # The weight's size.
    text = lowered.as_text()
    assert text.count("addmm(") == 1, "the chunks should share their regions"


@pytest.mark.parametrize(
    "staging",
    [
        pipeline("pp", 2, "zb_h1"),
        *(
            pytest.param(staging, marks=pytest.mark.long)
            for staging in (
                pipeline("pp", 2),
                pipeline("pp", 2, "gpipe"),
                pipeline("pp", 4, "dualpipev"),
                place("pp", {"embed_tokens": 0, "layers.*": 0, "lm_head": 1}),
            )
        ),
    ],
)
def test_a_stage_runs_each_chunk_whole(staging, small_chunks):
    trained = case(1, length=32, vocab_size=201)
    lowered = trained.assert_matches(staging, mesh=ft.Mesh("cpu", pp=2).simulated())
    for stage in lowered._program.stages:
        held = [x.value for call in stage.calls() for x in call.outputs if 201 in x.value.shape]
        assert all(x.numel() <= 201 * 32 for x in held)  # The weight's size.
        # A chunk's rows of logits are gone before the next chunk's are made.
        live, most = set(), 0
        for step in stage.instructions:
            live |= {x for x in writes(step) if x.value.shape[-1:] == (201,)}
            most = max(most, sum(x.value.numel() for x in live))
            live -= set(step.buffers if isinstance(step, Free) else ())
        assert most <= 2 * 201 * 32


@pytest.mark.long
@pytest.mark.filterwarnings("error:cudagraph runs")
@pytest.mark.parametrize("schedule", ["1f1b", "zbv"])
def test_a_pipeline_with_other_transforms(schedule, small_chunks):
    split = shard(FSDP | TP, fsdp="dp", tags={"*residual": P("dp", "tp")})
    transforms = split, pipeline("pp", 2, schedule), remat(), overlap(), cudagraph()
    mesh = ft.Mesh("cpu", pp=2, dp=2, tp=2).simulated()
    lowered = case(4, length=32, vocab_size=201).assert_matches(*transforms, mesh=mesh)
    assert "addmm(" in lowered.as_text()


def test_logits_that_later_stages_need_stay_whole(small_chunks):
    def loss(params, batch):
        with ft.scope("first"):
            logits = batch.tanh() @ params[0]
        with ft.scope("later"):
            later = (logits.detach().amax(-1, True) * batch) @ params[1]
        return logits.logsumexp(-1).mean() + later.square().mean()

    def step(params, batch):
        return ft.grad(loss)(params, batch)

    given = [randn(4, CLASSES), randn(4, 4)], randn(LENGTH, 4)
    staging = pipeline("pp", 2, stages={"later": 1, "first": 0})
    train = eager_jit(step, staging, mesh=ft.Mesh("cpu", pp=2).simulated())
    assert_trees_close(ft.device_get(train(*given)), step(*given))
    assert most_logits(train.lower(*given), CLASSES) == LENGTH // 2 * CLASSES


def test_under_mixed_precision_chunks_add_up_in_float32(small_chunks, monkeypatch):
    step, given = head_step(flat)
    given = ft.tree.map(torch.Tensor.float, given)
    chunked = eager_jit(step, mixed_precision())
    assert most_logits(chunked.lower(*given), CLASSES) < BATCH * LENGTH * CLASSES
    found, exact = chunked(*given)[1]["head"], step(*given)[1]["head"]
    assert (found - exact).norm() < 0.02 * exact.norm()
    assert not torch.equal(found, found.bfloat16().float())


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.compiled)])
def test_large_logits_never_exist_whole(backend):
    labels = torch.arange(2048)
    step = ft.value_and_grad(lambda w, x: F.cross_entropy(x @ w.T, labels), (0, 1))
    given = tuple(map(functools.partial(randn, dtype=torch.float32), (2**14, 2048), (8, 8)))
    train = ft.jit(step, backend=backend)
    assert_trees_close(train(*given), step(*given), 1e-5)
    assert peak_bytes(train, *given) < 2048 * 2**14 * 4
