"""Given where the model runs, decides where state lives, updates run and results go."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor
from torch.fx import Node

from fntrainer.ir import kinds
from fntrainer.ir.dataflow import Dataflow, is_scalar, producer, sources_of
from fntrainer.ir.graph import outputs_of
from fntrainer.ir.values import is_symbolic, value_of
from fntrainer.sharding.placement import Placement

_ADD = kinds.aten.add.Tensor


@dataclass(frozen=True)
class Assignment:
    """Indices along the stage axis. An op without one is repeated wherever it is needed."""

    ops: dict[Node, int]
    inputs: dict[Node, int]
    outputs: list[int | None]


def owner_along(placement: Placement | None, axis: str) -> int | None:
    return (
        placement.owner[1] if placement and placement.owner and placement.owner[0] == axis else None
    )


def given_owners(flow: Dataflow, axis: str) -> dict[Node, int]:
    placements = flow.signature.placements.items()
    owners = {flow.inputs[index]: owner_along(placement, axis) for index, placement in placements}
    return {node: owner for node, owner in owners.items() if owner is not None}


def assign_ranks(flow: Dataflow, axis: str, model: Mapping[Node, int]) -> Assignment:
    signature, results = flow.signature, outputs_of(flow.graph)
    rank_of = dict(model) | given_owners(flow, axis)
    for op in flow.model:  # A tied weight lives with its first user.
        for source in flow.parameters.intersection(flow.sources[op]):
            rank_of.setdefault(source, rank_of[op])
    rest = [op for op in flow.ops if op in flow.depends_on_params and op not in model]
    shared: set[Node] = set()

    def wanted(index: int) -> int | None:
        if index in signature.output_placements:
            return owner_along(signature.output_placements[index], axis)
        before = signature.output_to_input.get(index)
        # A result that is merely shaped like a lone argument may be a metric, which all ranks get.
        if before is None or not (before in signature.donated or "." in signature.paths[before]):
            return None
        return rank_of.get(flow.inputs[before])

    def follow(op: Node, default: int | None) -> None:
        sources = [source for source in flow.sources[op] if source in flow.depends_on_params]
        if all(map(_is_number, (op, *op.all_input_nodes))) and not kinds.is_check(op):
            # A scalar that several stages feed, as the clipping factor is, is worked out by each.
            found = {rank_of.get(source) for source in sources}
            if len(found) == 1 and None not in found and is_scalar(op):
                rank_of[op] = rank_of[sources[0]]
            elif default is not None:
                shared.add(op)
            return
        known = [source for source in sources if source in rank_of and not _is_number(source)]
        if known:
            rank_of[op] = rank_of[next((x for x in known if x in flow.parameters), max(known))]
        elif default is not None:
            rank_of[op] = default

    for op in rest:
        follow(op, None)
    for index, result in enumerate(results):
        if (
            producer(result) in flow.depends_on_params
            and not _is_number(result)
            and (owner := wanted(index)) is not None
        ):
            rank_of.setdefault(producer(result), owner)
    for op in reversed(rest):  # Optimizer state joins the gradient that it is combined with.
        for source in flow.sources[op] if op in rank_of else ():
            if source in flow.depends_on_params and (
                source in flow.parameters or not _is_number(source)
            ):
                rank_of.setdefault(source, rank_of[op])
    for op in rest:
        if op not in rank_of:
            follow(op, 0)
            for source in flow.parameters.intersection(flow.sources[op]):
                rank_of.setdefault(source, rank_of.get(op, 0))
    for op in [op for op in rest if op in shared and _is_sum(op)]:
        if not _is_inner_sum(op):
            _regroup(flow, op, rank_of)
    flow.ops[:] = filter(flow.sources.__contains__, flow.graph.nodes)

    inputs = _owners(flow, rank_of, axis)
    for node in set(flow.inputs) - set(inputs):
        rank_of.pop(node, None)
    outputs = [wanted(index) for index in range(len(results))]
    return Assignment({op: rank_of[op] for op in flow.ops if op in rank_of}, inputs, outputs)


def _owners(flow: Dataflow, rank_of: dict[Node, int], axis: str) -> dict[Node, int]:
    """The inputs that one stage holds alone: state, and whatever only one stage reads."""
    signature = flow.signature
    state = signature.state
    readers: dict[Node, set[int | None]] = {}
    for op in flow.ops:
        for source in flow.sources[op]:
            readers.setdefault(source, set()).add(rank_of.get(op))
    owners = given_owners(flow, axis)
    for index, node in enumerate(flow.inputs):
        alone = index not in signature.placements and len(readers.get(node, ())) == 1
        if node in flow.parameters and (index in state or alone):
            owners[node] = rank_of.setdefault(node, 0)
    return {node: owners[node] for node in flow.inputs if node in owners}


def _is_number(node: Node) -> bool:
    """Whether it is one element, on the device or, from `.item()`, on the host."""
    value = value_of(node)
    return is_scalar(node) or (is_symbolic(value) and not isinstance(value, Tensor | tuple | list))


def _is_sum(op: Node) -> bool:
    plain = op.target is _ADD and not op.kwargs and len(op.args) == 2
    return plain and all(isinstance(x, Node) and value_of(x) is value_of(op) for x in op.args)


def _is_inner_sum(op: Node) -> bool:
    users = list(op.users)
    return (
        _is_sum(op) and len(users) == 1 and _is_sum(users[0]) and len(users[0].all_input_nodes) == 2
    )


def _regroup(flow: Dataflow, total: Node, rank_of: dict[Node, int]) -> None:
    """Lets each stage add up its own terms of a long sum of scalars, and send one."""
    terms: dict[int | None, list[Node]] = {}
    pending: list[Node] = list(total.args)  # type: ignore[arg-type]
    while pending:
        term = pending.pop()
        if _is_inner_sum(term) and term not in rank_of:
            pending += term.args  # type: ignore[arg-type]
        else:
            found = sources_of(term) if kinds.is_view_or_factory(term) else [producer(term)]
            terms.setdefault(rank_of.get(found[0]) if found else None, []).append(term)
    if len(terms) < 2:
        return

    def add_up(parts: list[Node], owner: int | None) -> Node:
        result = parts[0]
        for part in parts[1:]:
            with flow.graph.inserting_before(total):
                result = flow.graph.call_function(_ADD, (result, part))
            result.meta.update(total.meta)
            flow.loop_part[result], flow.sources[result] = flow.loop_part[total], sources_of(result)
            flow.period[result] = flow.period[total]
            rank_of.update({} if owner is None else {result: owner})
        return result

    subtotals = [add_up(parts[::-1], owner) for owner, parts in terms.items()]
    total.args = (add_up(subtotals[:-1], None), subtotals[-1])
    flow.sources[total] = sources_of(total)
