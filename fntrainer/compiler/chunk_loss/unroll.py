"""Writes the loss out for each chunk, in segments of its own, so that equal ones compile once."""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from fntrainer.compiler.chunk_loss.match import ChunkedLoss, find_blocking_op, find_chunked_loss
from fntrainer.compiler.chunk_loss.tied import add_lookups_to_totals
from fntrainer.extend import (
    Builder,
    Fallback,
    LocalProgram,
    Partial,
    Split,
    Staging,
    kind_of,
    operands_of,
    origin_of,
    run_on_parts,
    value_of,
)

aten = torch.ops.aten


def chunk_loss(program: LocalProgram) -> LocalProgram:
    done: set[int] = set()
    while loss := find_chunked_loss(program.graph, done):
        done.update(origin_of(op).position for op in loss.strategies)
        if not (program.request(Staging) and _holds_up_forward(program.graph, loss)):
            program = program.with_graph(_Unroller(program.graph, loss).rewrite())
    # ATen's own scatter adds in no fixed order, and a total would have to change stage.
    if done and program.backend != "eager" and not program.request(Staging):
        program = program.with_graph(add_lookups_to_totals(program.graph))
    if op := find_blocking_op(program.graph, done):
        reason = "large logits pass through it, and stay whole; give it a rule with ft.register_op"
        return program.with_fallbacks(Fallback("", str(op.target), reason, origin_of(op).source))
    return program


def _holds_up_forward(graph: Graph, loss: ChunkedLoss) -> bool:
    """Whether more of the model needs its results, which a pipeline has only in backward."""
    after = {op for op in loss.strategies if kind_of(op) != "factory"}
    for node in graph.nodes:
        is_forward = node.op == "call_function" and origin_of(node).phase == "forward"
        if is_forward and node not in after and not after.isdisjoint(node.all_input_nodes):
            if kind_of(node) == "matmul":
                return True
            after.add(node)
    return False


class _Unroller:
    def __init__(self, graph: Graph, loss: ChunkedLoss) -> None:
        self.graph, self.loss, self.builder = graph, loss, Builder(graph)
        self.env: dict[Node, Any] = {}
        self.inside = {*loss.strategies, *loss.layouts}
        self.segment = max(origin_of(op).segment for op in self.inside)
        self.has_gradient = any(origin_of(op).phase == "backward" for op in self.inside)
        # Whoever else reads a factory makes it again.
        self.moved = {op for op in self.inside if kind_of(op) != "factory"}
        # The values that other ops read: each one's running total, or its parts.
        self.leaving: dict[Node, list[Node]] = {
            value: []
            for value in sorted(self.moved & {*loss.layouts})
            if not self.inside.issuperset(value.users)
        }

    def rewrite(self) -> Graph:
        last = max(self.inside)
        waiting: dict[Node, None] = {}
        for node in self.graph.nodes:
            if node.op == "output" or node in self.moved:
                continue
            if node > last or any(x in self.moved or x in waiting for x in node.all_input_nodes):
                waiting[node] = None
            else:
                self._copy(node, origin_of(node).segment)
        chunks = [self._operands(index) for index in range(self.loss.count)]
        for index, operands in enumerate(chunks):
            self._run(operands, self.segment + 1 + 2 * index)
        shift = 2 * self.loss.count + 1
        for value, parts in self.leaving.items():
            self._place(value, self.segment + shift)
            self.env[value] = self._joined(value, parts)
        for node in waiting:
            self._copy(node, max(origin_of(node).segment, self.segment) + shift)
        return self.builder.finish(map_arg(self.graph.output_node().args[0], self.env.__getitem__))

    def _place(self, like: Node, segment: int, in_chunk: bool = False) -> None:
        origin = origin_of(like)._replace(segment=segment, accumulator=False)
        self.builder.origin = origin._replace(in_chunk=in_chunk and self.has_gradient)

    def _copy(self, node: Node, segment: int) -> None:
        origin = origin_of(node)._replace(segment=segment)
        self.env[node] = self.builder.copy(node, self.env.__getitem__, origin)

    def _operands(self, index: int) -> dict[tuple[Node, object], Node]:
        """One chunk's rows are copied out beforehand: an offset would make its region differ."""
        found: dict[tuple[Node, object], Node] = {}
        for op, strategy in self.loss.strategies.items():
            for value, layout in zip(operands_of(op), strategy.operands, strict=True):
                if value not in self.inside and isinstance(layout, Split):
                    self._place(op, self.segment)
                    rows = self.builder.inline(_rows, self.env[value], layout, index)
                    found[value, layout] = self.builder.emit(aten.clone.default, rows)
        return found

    def _run(self, given: dict[tuple[Node, object], Node], segment: int) -> None:
        """The totals take the next segment, since the first chunk has none to add to."""
        local: dict[Node, Any] = {}
        for op in sorted(self.inside):
            is_total = isinstance(self.loss.layouts.get(op), Partial) and kind_of(op) == "matmul"
            self._place(op, segment + is_total, in_chunk=True)
            if kind_of(op) == "item":
                local[op] = self.builder.call(operator.getitem, local[op.args[0]], op.args[1])  # type: ignore[index]
                continue
            strategy = self.loss.strategies[op]
            pairs = zip(operands_of(op), strategy.operands, strict=True)
            operands = [local.get(x) or given.get((x, y)) or self.env[x] for x, y in pairs]
            local[op] = run_on_parts(op, strategy, operands, self.builder.apply)
        for value, parts in self.leaving.items():
            self._place(value, segment + 1, in_chunk=True)
            if isinstance(layout := self.loss.layouts[value], Partial):
                parts[:] = [self._added(parts, local[value], layout)]
            else:
                parts.append(local[value])

    def _added(self, total: list[Node], part: Node, layout: Partial) -> Node:
        dtype = value_of(part).dtype
        wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
        part = self.builder.call(aten._to_copy.default, part, dtype=wide)
        if total and part.target is aten.mm.default:
            part = self.builder.emit(aten.addmm.default, *total, *part.args)
        elif total:
            part = self.builder.inline(layout.combine, *total, part)
        part.meta["origin"] = origin_of(part)._replace(accumulator=True)
        return part

    def _joined(self, value: Node, parts: list[Node]) -> Any:
        layout = self.loss.layouts[value]
        if isinstance(layout, Split):
            return self.builder.inline(_interleaved, parts, layout)
        # A sum that is about to be widened anyway is not rounded first.
        dtypes = {value_of(x).dtype if kind_of(x) == "cast" else None for x in value.users}
        if dtypes == {value_of(parts[0]).dtype}:
            return parts[0]
        return self.builder.call(aten._to_copy.default, parts[0], dtype=value_of(value).dtype)


def _rows(x: torch.Tensor, split: Split, index: int) -> torch.Tensor:
    factors: torch.Tensor = x.unflatten(split.dim, (split.outer, split.size, -1))
    return factors.select(split.dim + 1, index).flatten(split.dim, split.dim + 1)


def _interleaved(parts: list[torch.Tensor], split: Split) -> torch.Tensor:
    blocks = [part.unflatten(split.dim, (split.outer, -1)) for part in parts]
    return torch.cat(blocks, split.dim + 1).flatten(split.dim, split.dim + 1)
