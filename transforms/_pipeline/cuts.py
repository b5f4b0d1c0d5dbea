"""Cuts the forward pass into stages: at narrow places, and so that ranks have equal work."""

import bisect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from torch.fx import Node

from fntrainer.errors import Error
from fntrainer.extend import Dataflow, Origin, flops, kind_of, nbytes, origin_of

# What moving a byte is worth in arithmetic. It gives embeddings and norms their cost.
_FLOPS_PER_BYTE = 4
# Whole layers compile once, so cuts inside them must gain at least this much.
_WORTH_CUTTING_LAYERS = 1.05


class _Cut(NamedTuple):
    position: int  # Of the first op after it.
    cost_before: int
    width: int
    between_layers: bool


def balance_stages(flow: Dataflow, ranks: Sequence[int], user: str) -> dict[Node, int]:
    """`ranks` has the rank of each stage."""
    count = len(ranks)
    forward = [op for op in flow.model if origin_of(op).phase == "forward"]
    from_batch = set(flow.batch)
    for op in flow.ops:
        if not from_batch.isdisjoint(flow.sources[op]):
            from_batch.add(op)
    due = _first_uses(flow, forward, from_batch)
    cuts, total = _candidates(flow, forward, from_batch, due)
    if len(cuts) < count - 1:
        raise Error(
            f"{user} needs {count} stages, but this model can be cut into only {len(cuts) + 1}.",
            "Use fewer ranks, or a schedule with one stage for each rank, such as '1f1b'.",
        )
    narrow = [
        cut
        for index, cut in enumerate(cuts)
        if cut.between_layers
        or cut.width <= min(c.width for c in cuts[max(index - 1, 0) : index + 2])
    ]
    if len(narrow) < count - 1:
        limit = sorted(cut.width for cut in cuts)[count - 2]
        narrow = [cut for cut in cuts if cut.width <= limit or cut in narrow]
    chosen = _balanced_cuts(narrow, total, ranks)
    whole_layers = [cut for cut in cuts if cut.between_layers]
    if len(whole_layers) >= count - 1:
        coarse = _balanced_cuts(whole_layers, total, ranks)
        slowest = [max(_loads(_costs(x, total), ranks)) for x in (coarse, chosen)]
        if slowest[0] <= _WORTH_CUTTING_LAYERS * slowest[1]:
            chosen = coarse
    positions = [cut.position for cut in chosen]
    return {op: bisect.bisect_right(positions, due[origin_of(op).position]) for op in forward}


def _first_uses(flow: Dataflow, forward: Sequence[Node], from_batch: set[Node]) -> dict[int, int]:
    """Maps each op's position to that of the op which decides its stage.

    Work on weights alone goes with its first user. A cast or a LoRA merge ahead of the model would
    otherwise pile all weights on stage 0.
    """
    due = {origin_of(op).position: origin_of(op).position for op in forward if op in from_batch}
    needed: dict[int, int] = {}
    for op in sorted(forward, key=lambda op: -origin_of(op).position):
        position = origin_of(op).position
        when = due.setdefault(position, needed.get(position, position))
        for source in flow.sources[op]:
            if source in flow.sources:
                earlier = origin_of(source).position
                needed[earlier] = min(when, needed.get(earlier, when))
    return due


def _candidates(
    flow: Dataflow, forward: Sequence[Node], from_batch: set[Node], due: Mapping[int, int]
) -> tuple[list[_Cut], int]:
    """The best cut between each two ops that use a weight or multiply matrices; the total cost."""
    last_use: dict[Node, int] = {}
    for op in forward:
        for value in flow.operands(op):
            if (
                flow.producer(value) in from_batch
                and flow.producer(value) in flow.depends_on_params
            ):
                last_use[value] = max(last_use.get(value, 0), origin_of(op).position)
    # How the bytes in flight change just before each position.
    changes = sorted(
        change
        for value, end in last_use.items()
        for size in [nbytes(value)]
        for change in ((origin_of(flow.producer(value)).position + 1, size), (end + 1, -size))
    )
    widths = [0, *itertools.accumulate(size for _, size in changes)]

    cuts: list[_Cut] = []
    gap: list[_Cut] = []
    cost, previous, worked = 0, Origin(), False
    ordered = sorted(forward, key=lambda op: (due[origin_of(op).position], origin_of(op).position))
    for position, group in itertools.groupby(ordered, key=lambda op: due[origin_of(op).position]):
        ops = list(group)
        origin = next(origin for origin in map(origin_of, ops) if origin.position == position)
        width = widths[bisect.bisect_right(changes, (position, float("inf")))]
        boundary = previous.segment != origin.segment
        gap.append(_Cut(position, cost, width, boundary and bool(origin.layer or previous.layer)))
        previous = origin_of(ops[-1])
        is_work = False
        for op in ops:
            weights = [
                x
                for x in flow.operands(op)
                if flow.producer(x) in flow.depends_on_params and flow.producer(x) not in from_batch
            ]
            is_work |= kind_of(op) == "matmul" or bool(weights and op in from_batch)
            cost += flops(op) + _FLOPS_PER_BYTE * nbytes((op, *weights))
        if is_work:
            cuts += [min(gap, key=lambda cut: (not cut.between_layers, cut.width))] * worked
            gap, worked = [], True
    return cuts, cost


def _balanced_cuts(cuts: Sequence[_Cut], total: int, ranks: Sequence[int]) -> list[_Cut]:
    """Even stages may leave ranks uneven. So runs of cuts then move by one, while that helps."""

    def unevenness(indices: list[int]) -> int:
        costs = _costs([cuts[index] for index in indices], total)
        return sum(cost**3 for cost in (*costs, *_loads(costs, ranks)))

    def moves(indices: list[int]) -> Iterator[list[int]]:
        for first, end in itertools.combinations(range(len(indices) + 1), 2):
            for shift in (-1, 1):
                moved = [index + shift * (first <= n < end) for n, index in enumerate(indices)]
                if all(a < b for a, b in itertools.pairwise((-1, *moved, len(cuts)))):
                    yield moved

    chosen = _even_cuts(cuts, total, len(ranks))
    while len(set(ranks)) < len(ranks):
        if (best := min((chosen, *moves(chosen)), key=unevenness)) is chosen:
            break
        chosen = best
    return [cuts[index] for index in chosen]


def _even_cuts(cuts: Sequence[_Cut], total: int, count: int) -> list[int]:
    """The indices of the cuts with the least sum of cubed costs, which evens out all the stages."""
    ends = [*(cut.cost_before for cut in cuts), total]
    best: dict[int, tuple[int, tuple[int, ...]]] = {i: (end**3, ()) for i, end in enumerate(ends)}
    for made in range(1, count):
        best = {
            last: min(
                (best[cut][0] + (ends[last] - ends[cut]) ** 3, (*best[cut][1], cut))
                for cut in range(made - 1, last)
            )
            for last in range(made, len(ends))
        }
    return list(best[len(ends) - 1][1])


def _costs(cuts: Sequence[_Cut], total: int) -> list[int]:
    ends = [0, *(cut.cost_before for cut in cuts), total]
    return [end - start for start, end in itertools.pairwise(ends)]


def _loads(costs: Sequence[int], ranks: Sequence[int]) -> list[int]:
    loads = [0] * (max(ranks) + 1)
    for cost, rank in zip(costs, ranks, strict=True):
        loads[rank] += cost
    return loads
