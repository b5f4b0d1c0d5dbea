"""Adds a tied embedding's gradient straight into the total that the chunks leave for the head.

Otherwise a second table is zeroed and filled, and both are read to be added.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from fntrainer.extend import Builder, kind_of, origin_of, value_of

aten = torch.ops.aten


def add_lookups_to_totals(graph: Graph) -> Graph:
    adds = graph.find_nodes(op="call_function", target=aten.add.Tensor)
    if found := next(filter(None, map(_tied_sum, adds)), None):
        return add_lookups_to_totals(_rewritten(graph, *found))
    return graph


def _tied_sum(add: Node) -> tuple[Node, Node, Node] | None:
    """The sum, the running total and the lookup's gradient, if nothing else reads the last two."""
    terms = [_before_casts(x) for x in add.all_input_nodes]
    if add.kwargs or len(terms) != 2 or any(len(x.users) > 1 for x in terms):
        return None
    for total, lookup in (terms, terms[::-1]):
        is_lookup = lookup.target is aten.embedding_dense_backward.default and not lookup.args[4]
        if not is_lookup or not origin_of(total).accumulator:
            continue
        into, rows = value_of(total), value_of(lookup)
        if into.shape == rows.shape and into.itemsize >= rows.itemsize:
            return add, total, lookup
    return None


def _before_casts(value: Node) -> Node:
    while kind_of(value) == "cast" and len(value.users) == 1:
        value = value.all_input_nodes[0]
    return value


def _rewritten(graph: Graph, add: Node, total: Node, lookup: Node) -> Graph:
    """What follows the sum moves to a later segment. Only a region's result is written in place."""
    builder, segment = Builder(graph), origin_of(add).segment
    env: dict[Node, Any] = {}
    after = {add}
    for node in graph.nodes:
        if node.op == "output":
            continue
        origin = origin_of(node)
        if origin.segment > segment or not after.isdisjoint(node.all_input_nodes):
            after.add(node)
            origin = origin._replace(segment=max(origin.segment, segment) + 1)
        if node is not add:
            env[node] = builder.copy(node, env.__getitem__, origin)
            continue
        builder.origin = origin
        grad, ids, _, padding, _ = map_arg(lookup.args, env.__getitem__)
        rows = builder.inline(_without_padding, grad, ids, padding, value_of(total).dtype)
        builder.origin = origin._replace(accumulator=True)
        summed = builder.emit(aten.index_put.default, env[total], [ids], rows, True)
        # The update rounds it as it loads it.
        readers = (origin_of(x) for x in sorted(add.users) if x.op != "output")
        reader = next(readers, origin)
        beside = reader if reader.phase == "update" else origin._replace(accumulator=False)
        builder.origin = beside._replace(segment=max(beside.segment, segment) + 1)
        env[add] = builder.call(aten._to_copy.default, summed, dtype=value_of(add).dtype)
    return builder.finish(map_arg(graph.output_node().args[0], env.__getitem__))


def _without_padding(grad: Tensor, ids: Tensor, padding: int, dtype: torch.dtype) -> Tensor:
    rows = grad.to(dtype)
    return rows if padding < 0 else rows.masked_fill((ids == padding)[..., None], 0)
