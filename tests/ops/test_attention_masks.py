"""Described masks on the CPU: their values, and the work that they skip."""

import attention_case as case
import pytest
import torch
from helpers import assert_trees_close, eager_jit

import fntrainer as ft
from fntrainer.ops._attention import choice, tiles, whole
from fntrainer.transforms import cudagraph, microbatch, mixed_precision

NAMES = list(case.masks(8))


@pytest.fixture
def small_tiles(monkeypatch):
    """Short rows then have every kind of tile."""
    monkeypatch.setattr(choice, "_PAIRS_IN_ONE_TILE", 0)
    for name, size in {"LARGEST_TILE": 7, "SHORTEST_RUN": 4, "FEW_QUERIES": 3}.items():
        monkeypatch.setattr(tiles, f"_{name}", size)


def check(length, options, run=lambda step: step, **sizes):
    qkv = case.operands(length, options, **sizes)
    step, tensors = case.step_of(ft.ops.attention, options)
    assert_trees_close(run(step)(qkv, tensors), case.expected(qkv, options))


@pytest.mark.parametrize("name", NAMES)
def test_a_short_row(name):
    check(13, case.masks(13)[name])


@pytest.mark.parametrize("name", NAMES)
def test_a_row_of_many_tiles(name, small_tiles):
    check(41, case.masks(41)[name], value_dim=5)


def test_bfloat16_tiles_are_summed_in_float32(small_tiles):
    options = case.masks(90)["padding"]
    qkv = case.operands(90, options, dtype=torch.bfloat16)
    step, tensors = case.step_of(ft.ops.attention, options)
    found, wanted = map(ft.tree.leaves, (step(qkv, tensors), case.expected(qkv, options)))
    for a, b in zip(found, wanted, strict=True):
        assert a.dtype == torch.bfloat16 and (a - b).norm() < 0.02 * b.norm()


def test_higher_derivatives():
    options = case.masks(9)["everything"]

    def curvature(attend):
        step, tensors = case.step_of(attend, options)
        return ft.grad(lambda qkv: sum(g.square().sum() for g in step(qkv, tensors)[0]))

    qkv = case.operands(9, options)
    assert_trees_close(curvature(ft.ops.attention)(qkv), curvature(case.textbook)(qkv), 1e-10)


@pytest.mark.parametrize(
    ("name", "share"),
    [("documents", 0.42), ("window", 0.36), ("scattered", 0.35), ("single tokens", 0.07)],
)
def test_hidden_tiles_are_skipped_and_no_table_is_large(name, share, monkeypatch):
    length, pairs, tables, run = 2048, [], [0], whole.cpu_forward

    def counted(q, k, v, scale, mask):
        pairs.append(len(q) * q.shape[1] * k.shape[1] / (2 if mask.causal else 1))
        tables.append(0 if mask.table is None else mask.table.numel())
        return run(q, k, v, scale, mask)

    monkeypatch.setattr(whole, "cpu_forward", counted)
    options = case.masks(length)[name]
    ft.ops.attention(*case.operands(length, options, 1, 1, dtype=torch.float32), **options)
    assert 0 < sum(pairs) <= share * 2 * length**2 and max(tables) <= length**2 / 16


def test_a_capture_follows_documents_that_change(small_tiles):
    options = case.masks(20)["documents"]
    qkv, (step, tensors) = case.operands(20, options), case.step_of(ft.ops.attention, options)
    train = eager_jit(step, cudagraph())
    for size in (4, 20, 7, 5):
        tensors = {"segment_ids": (torch.arange(20) // size).repeat(2, 1)}
        assert_trees_close(train(qkv, tensors), case.expected(qkv, options | tensors))
    assert [part.captured for part in train.lower(qkv, tensors).partitions()] == [True]


@pytest.mark.compiled
def test_compiled_code_calls_the_tiles():
    check(400, case.masks(400)["everything"], ft.jit)


def test_mixed_precision_leaves_the_description_alone():
    options = case.masks(13)["everything"]
    qkv = case.operands(13, options, dtype=torch.float32)

    def attend(qkv):
        return ft.ops.attention(*qkv, **options)

    rounded = attend([x.bfloat16() for x in qkv]).float()
    assert_trees_close(eager_jit(attend, mixed_precision())(qkv), rounded, 0)


@pytest.mark.parametrize("row", [[0, 1, 2, 3], [0, 1, 0, 0]])
@pytest.mark.parametrize("transforms", [None, (), (microbatch(2, "batch"),)])
def test_a_broken_promise_raises(row, transforms):
    def step(batch):
        with ft.ops.max_documents(3):
            return ft.ops.attention(*batch["qkv"], segment_ids=batch["ids"])

    run = step if transforms is None else eager_jit(step, *transforms)
    qkv, kept = case.operands(4, {}), torch.tensor([[5, 5, 2, 9], [1, 1, 1, 1]])
    assert_trees_close(run({"qkv": qkv, "ids": kept}), case.textbook(*qkv, segment_ids=kept))
    with pytest.raises(ft.Error, match="max_documents=3, but a row"):
        run({"qkv": qkv, "ids": torch.tensor([[0, 0, 0, 0], row])})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": 0}, "window as a Python int from 1 up, not 0"),
        ({"window": 2.0}, "not 2.0"),
        ({"window": torch.tensor(2)}, "static_argnums"),
        ({"max_documents": True}, "max_documents as a Python int"),
        ({"offset": -1}, "offset as a Python int from 0"),
        ({"offset": 1}, "4 queries from position 1, but 4 keys"),
        ({"key_mask": torch.ones(4, dtype=torch.bool)}, r"key_mask is \[4\]"),
        ({"key_mask": torch.zeros(2, 4)}, "could be an additive mask"),
        ({"segment_ids": [[0] * 4] * 2}, "segment_ids is a list"),
    ],
)
def test_options_that_do_not_fit(options, message):
    with pytest.raises(ft.Error, match=message):
        ft.ops.attention(*case.operands(4, {}), **options)


def test_a_large_table_is_reported():
    def step(q, table):
        return torch.nn.functional.scaled_dot_product_attention(q, q, q, table)

    q, table = torch.empty(1, 2, 1024, 8, device="meta"), torch.empty(1024, 1024, device="meta")
    with pytest.warns(ft.PerformanceWarning, match="table of all pairs"):
        (fallback,) = eager_jit(step).lower(q, table.bool()).fallbacks()
    assert "scaled_dot_product_attention(q, q, q, table)" in fallback.source
