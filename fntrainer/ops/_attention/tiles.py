"""The CPU's kernel for a described mask: ATen's flash attention, on the tiles that it shows."""

import functools
from collections.abc import Iterator
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from fntrainer.ops._attention import whole
from fntrainer.ops._attention.mask import Mask
from fntrainer.ops._attention.spans import Spans, sort_tokens, spans_of, unsort_tokens

# The side of a tile that needs no table. It bounds the temporaries of backward.
_LARGEST_TILE = 1024
# Fewer queries than this do not repay a call of their own.
_SHORTEST_RUN = 64
# Queries under one table, by whether their spans are short or long.
_FEW_QUERIES, _MANY_QUERIES = 128, 256


class Tile(NamedTuple):
    keys: slice
    kind: Literal["full", "causal", "table"]


class Strip(NamedTuple):
    """Some adjacent queries, and the tiles that cover their keys."""

    queries: slice
    tiles: list[Tile]


def forward(q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Mask) -> tuple[Tensor, ...]:
    spans = _without_idle_orders(spans_of(mask, q.shape[1], k.shape[1], q.device))
    q, k, v = *sort_tokens(spans.query_order, q), *sort_tokens(spans.key_order, k, v)
    out, lse = torch.zeros_like(q), q.new_zeros(q.shape[:3], dtype=_wide(q))
    for rows, first, end in _rows(spans):
        for queries, tiles in strips(first, end):
            parts = (
                whole.cpu_forward(
                    *(q[rows, queries], k[rows, tile.keys], v[rows, tile.keys], scale),
                    _mask_of(tile, first[queries], end[queries]),
                )
                for tile in tiles
            )
            out[rows, queries], lse[rows, queries] = functools.reduce(_merge, parts)
    return unsort_tokens(spans.query_order, out, lse)


def backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    scale: float,
    mask: Mask,
) -> tuple[Tensor, ...]:
    spans = _without_idle_orders(spans_of(mask, q.shape[1], k.shape[1], q.device))
    grad, q, out, lse = sort_tokens(spans.query_order, grad, q, out, lse)
    k, v = sort_tokens(spans.key_order, k, v)
    totals = [torch.zeros_like(x, dtype=_wide(x)) for x in (q, k, v)]
    for rows, first, end in _rows(spans):
        for queries, tiles in strips(first, end):
            here = rows, queries
            for tile in tiles:
                # Given a whole row's result and log-sum-exp, a tile's gradient is one term of it.
                there = rows, tile.keys
                terms = whole.cpu_backward(
                    *(grad[here], q[here], k[there], v[there], out[here], lse[here], scale),
                    _mask_of(tile, first[queries], end[queries]),
                )
                for total, where, term in zip(totals, (here, there, there), terms, strict=True):
                    total[where].add_(term)
                del terms, term
    grad_q, *others = (x.to(q.dtype) for x in totals)
    return *unsort_tokens(spans.query_order, grad_q), *unsort_tokens(spans.key_order, *others)


def strips(first: Tensor, end: Tensor) -> Iterator[Strip]:
    """Covers one row's spans. Queries that see nothing may be left out."""
    # A run of queries that start at one key is a rectangle (0) or a staircase (1).
    growth = torch.where(first.diff() == 0, end.diff(), -1)
    steps, counts = growth.unique_consecutive(return_counts=True)
    stops = counts.cumsum(0) + 1
    is_run = (counts + 1 >= _SHORTEST_RUN) & ((steps == 0) | (steps == 1))
    runs = torch.stack([stops - counts - 1, stops, steps], 1)[is_run].tolist()
    firsts, ends, done = first.tolist(), end.tolist(), 0
    for start, stop, step in runs:
        start = max(start + (step and firsts[start] == ends[start]), done)
        yield from _under_tables(done, start, firsts, ends)
        for queries in _cut(start, stop, _LARGEST_TILE):
            diagonal = ends[queries.start] - step
            tiles = [Tile(keys, "full") for keys in _cut(firsts[start], diagonal, _LARGEST_TILE)]
            if step:
                tiles.append(Tile(slice(diagonal, ends[queries.stop - 1]), "causal"))
            if tiles:
                yield Strip(queries, tiles)
        done = stop
    yield from _under_tables(done, len(ends), firsts, ends)


def _under_tables(start: int, stop: int, firsts: list[int], ends: list[int]) -> Iterator[Strip]:
    while start < stop:
        is_long = ends[start] - firsts[start] >= 2 * _MANY_QUERIES
        queries = slice(start, min(start + (_MANY_QUERIES if is_long else _FEW_QUERIES), stop))
        keys = slice(firsts[start], ends[queries.stop - 1])
        if keys.start < keys.stop:
            yield Strip(queries, [Tile(keys, "table")])
        start = queries.stop


def _cut(start: int, stop: int, size: int) -> list[slice]:
    return [slice(at, min(at + size, stop)) for at in range(start, stop, size)]


def _mask_of(tile: Tile, first: Tensor, end: Tensor) -> Mask:
    if tile.kind != "table":
        return Mask(causal=tile.kind == "causal")
    keys = torch.arange(tile.keys.start, tile.keys.stop)
    return Mask(((keys >= first[:, None]) & (keys < end[:, None]))[None, None])


def _merge(a: tuple[Tensor, Tensor], b: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """The result and log-sum-exp over the keys of both."""
    share = (b[1] - a[1]).sigmoid()[..., None]
    return torch.lerp(a[0].to(share.dtype), b[0].to(share.dtype), share), a[1].logaddexp(b[1])


def _rows(spans: Spans) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Adjacent rows with equal spans run together."""
    both = torch.stack([spans.first, spans.end], 1)
    changes = (both[1:] != both[:-1]).flatten(1).any(1).nonzero().flatten() + 1
    starts = [0, *changes.tolist()]
    for start, stop in zip(starts, [*starts[1:], None], strict=True):
        yield slice(start, stop), spans.first[start], spans.end[start]


def _without_idle_orders(spans: Spans) -> Spans:
    query_order, key_order = (
        None if order is None or bool((order.diff() == 1).all()) else order for order in spans[2:]
    )
    return spans._replace(query_order=query_order, key_order=key_order)


def _wide(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)
