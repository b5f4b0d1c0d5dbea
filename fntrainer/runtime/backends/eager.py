"""Runs a region op by op. Here the stride-free graph gets its memory layout back."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, map_arg

from fntrainer.ir import kinds
from fntrainer.ir.graph import constant_of, inputs_of, outputs_of
from fntrainer.ir.values import is_dynamic, value_of

aten = torch.ops.aten

Reuses = tuple[tuple[int, int], ...]
# Takes its inputs as one list, which it may empty, and returns the outputs that reuse no input.
Kernel = Callable[[list[Any]], Sequence[Any]]

# Other kernels get dense operands: some assume them, and return wrong values without a word.
_ANY_STRIDES = {
    *kinds.VIEWS,
    aten.mm.default,
    aten.addmm.default,
    aten.bmm.default,
    aten.cat.default,
    aten.sum.dim_IntList,
    aten.amax.default,
    aten.constant_pad_nd.default,
    aten.index_put.default,
    aten.index_select.default,
}


def runnable(region: Graph, reuses: Reuses, channels_last: bool = False) -> GraphModule:
    """The region, with dense and unshared outputs, and with `reuses` written into their inputs."""
    graph = Graph()
    env: dict[Node, Node] = {}

    def dense(node: Node) -> Node:
        if node.op == "placeholder" or not isinstance(value_of(node), torch.Tensor):
            return env[node]
        return graph.call_function(aten.contiguous.default, (env[node],))

    def as_image(node: Node) -> Node:
        layout: dict[str, Any] = {"memory_format": torch.channels_last}
        if value_of(node).ndim != 4:
            return dense(node)
        return graph.call_function(aten.contiguous.default, (env[node],), layout)

    for node in region.nodes:
        if node.op != "output":
            operand: Callable[[Node], Node] = dense
            if node.target in _ANY_STRIDES or kinds.is_pointwise(node.target):
                operand = env.__getitem__
            elif channels_last and kinds.prefers_channels_last(node):
                operand = as_image
            args, kwargs = map_arg((node.args, node.kwargs), operand)
            env[node] = graph.create_node(node.op, node.target, args, kwargs, node.name)
    outputs, seen = [], set()
    for node in outputs_of(region):
        if isinstance(value_of(node), torch.Tensor) and (node in seen or _may_alias(node)):
            layout: dict[str, Any] = {"memory_format": torch.contiguous_format}
            outputs.append(graph.call_function(aten.clone.default, (env[node],), layout))
        else:
            outputs.append(dense(node))
        seen.add(node)
    inputs = inputs_of(graph)
    for output, into in reuses:
        total = env[outputs_of(region)[output]]
        if total.target is aten.addmm.default and list(inputs[into].users) == [total]:
            total.target = aten.addmm_.default
        else:
            graph.call_function(aten.copy_.default, (inputs[into], outputs[output]))
    # Returning a value as well as copying it would make compiled code store it twice.
    graph.output(tuple(node for index, node in enumerate(outputs) if index not in dict(reuses)))
    constants = {str(n.target): constant_of(n) for n in region.find_nodes(op="get_attr")}
    return GraphModule(constants, graph)


def _may_alias(node: Node) -> bool:
    if kinds.is_item(node):
        return _may_alias(node.all_input_nodes[0])
    return node.op != "call_function" or is_dynamic(node) or getattr(node.target, "is_view", False)
