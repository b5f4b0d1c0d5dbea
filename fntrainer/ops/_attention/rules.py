"""Attention splits by batch, by heads and by queries.

Where an axis splits the keys as it splits the queries, the op only notes that axis, and
`expand_attention` later writes the exchange.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node

from fntrainer.ops._attention.mask import Mask
from fntrainer.sharding.layout import Layout
from fntrainer.sharding.rules import Factor, Part, Strategy, einsum

_ops = torch.ops.fntrainer


def whole_rule(node: Node) -> list[Factor]:
    local = _bound(_on_own_queries, node.target) if Mask.among(node.args).reads_positions else None
    return einsum(node, _formula(node, "_"), q={"local": local, "resident": _keep_keys_split})


def split_rule(node: Node) -> list[Factor]:
    return einsum(node, _formula(node, "q"), q={"local": _bound(_note_axis, node.target)})


def _is_backward(op: Any) -> bool:
    return op in (_ops.attention_backward.default, _ops.split_attention_backward.default)


def _formula(node: Node, keys: str) -> str:
    kv = f"b{keys}h_,b{keys}h_"
    tensors = zip(Mask.among(node.args), ("bhq_", "b_", "b_", ""), strict=False)
    mask = "".join(f",{term}" for field, term in tensors if field is not None)
    if _is_backward(node.target):
        return f"bqh_,bqh_,{kv},bqh_,bhq{mask}->bqh_,{kv}"
    return f"bqh_,{kv}{mask}->bqh_,bhq"


@functools.cache
def _bound(local: Callable[..., Any], op: Any) -> Callable[..., Any]:
    """One object for each pair, since traces and strategies are compared by it."""
    return functools.partial(local, op)


def _on_own_queries(op: Any, part: Part, *args: Any) -> Any:
    """Runs this rank's queries, which do not start at position 0, on whole keys."""
    mask, k = Mask.among(args), args[1 + _is_backward(op)]
    indices, keys = part.positions(k.device), k.shape[1]
    passes_last_key = mask.shift is None and mask.offset + part.length > keys
    if part.outer > 1 or passes_last_key:
        own = Mask(mask.as_table(indices, keys))
    else:
        # Estimates go by `offset`, so that is the last rank's, which has the most to do.
        last = part.length - part.local_length
        shift = mask._replace(offset=-last).positions(indices[0])
        own = mask._replace(shift=shift, offset=mask.offset + last)
    return op(*args[: -len(mask)], *own)


def _keep_keys_split(
    node: Node, by_query: Strategy, given: Sequence[Layout], ranks: int
) -> Strategy:
    mask, first = Mask.among(node.args), int(_is_backward(node.target))
    q, k = (x.meta["val"] for x in node.args[first : first + 2])  # type: ignore[union-attr]
    split = by_query.operands[0]
    is_self_attention = q.shape[1] == k.shape[1] and not mask.is_offset
    if mask.table is not None or not is_self_attention or given[first + 1] != split:
        return by_query
    operands, results = ((1, 1, 1, 1, 1, 2), (1, 1, 1)) if first else ((1, 1, 1), (1, 2))
    dims = operands + (None,) * (len(given) - len(operands)) + results
    factor = Factor(dims, local=_bound(_note_first_axis, node.target))
    layouts = list(by_query.operands)
    layouts[first + 1 : first + 3] = split, split
    return Strategy(tuple(layouts), (split,) * 3 if first else by_query.results, factor)


def _note_first_axis(op: Any, part: Part, *args: Any) -> Any:
    target = _ops.split_attention_backward if _is_backward(op) else _ops.split_attention
    at = -len(Mask._fields) - 1
    return _note_axis(target.default, part, *args[:at], [], [], *args[at:])


def _note_axis(op: Any, part: Part, *args: Any) -> Any:
    mask = Mask.among(args)
    *tensors, axes, splits, scale = args[: -len(mask)]
    axes, splits = [*axes, part.axis.name], [*splits, part.axis.size, part.outer, part.size]
    return op(*tensors, axes, splits, scale, *mask)
