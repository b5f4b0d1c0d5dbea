"""The communicator of a real rank, on torch.distributed."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fntrainer.ir.instructions import HostSync, Start
from fntrainer.ir.messages import messages
from fntrainer.runtime.distributed.channels import Channel, channel_of, rank_lists
from fntrainer.runtime.distributed.shared_memory import Block, Outboxes
from fntrainer.runtime.distributed.world import World
from fntrainer.runtime.executor import ragged_parts
from fntrainer.sharding.mesh import Mesh, coordinates, peers
from fntrainer.sharding.reductions import COMBINE

_REDUCING = ("all_reduce", "reduce_scatter")
_REDUCTIONS = {"sum": dist.ReduceOp.SUM, "max": dist.ReduceOp.MAX, "min": dist.ReduceOp.MIN}
# Torch 2.13 renamed these two, and warns about the old names.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


@dataclass
class Pending:
    step: Start
    works: Sequence[dist.Work | None]
    after: Sequence[Callable[[], object]] = ()


class DistributedRank:
    def __init__(
        self, world: World, mesh: Mesh, channels: Sequence[Channel], stage_axis: str | None = None
    ) -> None:
        self._world = world
        self._where = coordinates(mesh, world.rank)
        self._peers = functools.cache(lambda axes: peers(mesh, world.rank, axes))
        self._groups = {channel: world.group(rank_lists(mesh, channel)) for channel in channels}
        self._on_gloo = world.device.type == "cpu"
        self._outboxes = {frozenset(axes): Outboxes() for axes, _ in channels}
        for axes, pair in channels:
            # Only the ranks of one stage run the same instructions.
            if self._on_gloo and not pair and stage_axis not in axes:
                self._outboxes[frozenset(axes)].connect(world, self._peers(axes))

    def start(self, step: Start, inputs: list[Tensor], outputs: list[Tensor]) -> Pending:
        group = self._groups[channel_of(step, self._where[step.axes[0]])]
        members = self._peers(step.axes)
        flat = functools.partial(_flat, as_bytes=step.kind not in _REDUCING)
        sides = ragged_parts(inputs, outputs) if step.ragged else (inputs, outputs)
        inputs, outputs = (list(map(flat, side)) for side in sides)
        try:
            if step.ragged:
                return Pending(step, self._ragged(group, members, inputs, outputs))
            if step.peer is None:
                return self._bucket(step, group, members, inputs, outputs)
            move = dist.isend if step.kind == "send" else dist.irecv
            tensors = (tensor for tensor in inputs or outputs if tensor.numel())
            return Pending(step, [move(tensor, members[step.peer], group) for tensor in tensors])
        except RuntimeError as error:
            raise self._world.failure(_describe(step), error) from error

    def finish(self, pending: Pending) -> None:
        try:
            for work in filter(None, pending.works):
                work.wait()
            if not self._on_gloo:
                self._world.watch(_describe(pending.step))
            for action in pending.after:
                action()
        except RuntimeError as error:
            raise self._world.failure(_describe(pending.step), error) from error
        pending.works = pending.after = ()

    def host_sync(self, step: HostSync) -> None:
        """Nothing to do: the op that reads the device waits for it."""

    def _bucket(
        self,
        step: Start,
        group: dist.ProcessGroup | None,
        members: Sequence[int],
        inputs: list[Tensor],
        outputs: list[Tensor],
    ) -> Pending:
        """A large tensor travels straight from its buffer to the next, in a message of its own."""
        sides = inputs, outputs
        started = [
            self._collective(step, group, members, *([side[i] for i in message] for side in sides))
            for message in messages(step.kind, *([x.nbytes for x in side] for side in sides))
        ]
        works = [work for each in started for work in each.works]
        return Pending(step, works, [action for each in started for action in each.after])

    def _collective(
        self,
        step: Start,
        group: dist.ProcessGroup | None,
        members: Sequence[int],
        inputs: list[Tensor],
        outputs: list[Tensor],
    ) -> Pending:
        """A message is one matrix each way, with a row for each member's part."""
        count = len(members)
        rows_in = count if step.kind in ("reduce_scatter", "all_to_all") else 1
        rows_out = count if step.kind in ("all_gather", "all_to_all") else 1
        matrices, targets = _as_rows(inputs, rows_in), _as_rows(outputs, rows_out)
        widths = [target.shape[1] for target in targets]
        if not sum(widths):
            return Pending(step, ())
        is_pairwise = self._on_gloo and (count == 2 or step.kind != "all_reduce")
        outboxes = self._outboxes[frozenset(step.axes)]
        block = outboxes.reserve(sum(x.nbytes for x in matrices)) if is_pairwise else None
        release = [functools.partial(outboxes.release, block)] if block else []
        if block and block.size:
            return Pending(step, (), [self._share(step, block, matrices, targets), *release])
        sent = matrices[0] if len(matrices) == 1 else torch.cat(matrices, dim=1)
        received = targets[0] if len(targets) == 1 else sent.new_empty(rows_out, sum(widths))
        move = self._exchange if is_pairwise else _native
        works, after = move(step, group, members, sent, received)
        if len(targets) > 1:
            after.append(lambda: torch.split_with_sizes_copy(received, widths, 1, out=targets))
        return Pending(step, works, [*after, *release])

    def _ragged(
        self,
        group: dist.ProcessGroup | None,
        members: Sequence[int],
        sent: list[Tensor],
        received: list[Tensor],
    ) -> list[dist.Work | None]:
        if not self._on_gloo:
            order = [members.index(rank) for rank in sorted(members)]
            received, sent = ([side[index] for index in order] for side in (received, sent))
            return [dist.all_to_all(received, sent, group, async_op=True)]
        own = members.index(self._world.rank)
        works = [
            move(part, member, group)
            for move, side in ((dist.irecv, received), (dist.isend, sent))
            for member, part in zip(members, side, strict=True)
            if member != self._world.rank and part.numel()
        ]
        received[own].copy_(sent[own])
        return works

    def _share(
        self, step: Start, block: Block, matrices: list[Tensor], targets: list[Tensor]
    ) -> Callable[[], None]:
        """Packs a message straight into the outbox, and returns what reads the others' there."""
        outboxes, members = self._outboxes[frozenset(step.axes)], self._peers(step.axes)
        own, rows = members.index(self._world.rank), len(matrices[0])
        others = [index for index in range(len(members)) if index != own]
        boxes = [outboxes.view(x, block).view(matrices[0].dtype).view(rows, -1) for x in members]
        for row in {index % rows for index in others}:
            torch.cat([x[row] for x in matrices], out=boxes[own][row])
        outboxes.announce(block)

        def collect() -> None:
            totals, widths = [x[own % rows] for x in matrices], [x.shape[1] for x in matrices]
            if step.kind not in _REDUCING:
                for target, mine in zip(targets, totals, strict=True):
                    target[own] = mine
            outboxes.wait(block)
            for index in others:
                for n, part in enumerate(boxes[index][own % rows].split(widths)):
                    if step.kind in _REDUCING:
                        totals[n] = COMBINE[step.reduction](part, totals[n], out=targets[n][0])
                    else:
                        targets[n][index] = part

        return collect

    def _exchange(
        self,
        step: Start,
        group: dist.ProcessGroup | None,
        members: Sequence[int],
        sent: Tensor,
        received: Tensor,
    ) -> tuple[list[dist.Work | None], list[Callable[[], object]]]:
        """Each pair swaps parts directly, which costs a fraction of gloo's own collectives."""
        own, reduces = members.index(self._world.rank), step.kind in _REDUCING
        others = {index: rank for index, rank in enumerate(members) if index != own}
        mine = sent[own % len(sent)]
        # A reduction's first part arrives in its result, so that two ranks need no temporary.
        spare = (torch.empty_like(mine) if n else received[0] for n in range(len(others)))
        parts = {i: next(spare) if reduces else received[i] for i in others}
        works = [dist.irecv(parts[i], rank, group) for i, rank in others.items()]
        works += [dist.isend(sent[i % len(sent)], rank, group) for i, rank in others.items()]
        if not reduces:
            received[own] = mine
            return works, []

        def reduce() -> None:
            total = mine
            for part in parts.values():
                total = COMBINE[step.reduction](part, total, out=received[0])

        return works, [reduce]


def _native(
    step: Start,
    group: dist.ProcessGroup | None,
    members: Sequence[int],
    sent: Tensor,
    received: Tensor,
) -> tuple[list[dist.Work | None], list[Callable[[], object]]]:
    # torch numbers a group's members by ascending rank, and the axes may order them otherwise.
    ascending = sorted(members)
    shuffled = ascending != list(members)
    after: list[Callable[[], object]] = []
    if shuffled and len(sent) > 1:
        sent = torch.stack([sent[members.index(rank)] for rank in ascending])
    if shuffled and len(received) > 1:
        final, received = received, torch.empty_like(received)
        rows = [received[ascending.index(rank)] for rank in members]
        after.append(lambda: torch.stack(rows, out=final))
    options: dict[str, Any] = {"group": group, "async_op": True}
    reduction = _REDUCTIONS[step.reduction]
    if step.kind in _REDUCING and step.reduction != "sum" and sent.is_floating_point():
        # The backends' own maximum drops a NaN, where one device keeps it.
        parts = sent.new_empty(len(members), sent.shape[1])
        move = _all_gather if len(sent) == 1 else dist.all_to_all_single
        extreme = torch.amax if step.reduction == "max" else torch.amin
        work = move(parts, sent, **options)
        after.append(lambda: extreme(parts, 0, keepdim=True, out=received))
    elif step.kind == "all_reduce":
        work = dist.all_reduce(received.copy_(sent), reduction, **options)
    elif step.kind == "all_gather":
        work = _all_gather(received, sent, **options)
    elif step.kind == "reduce_scatter":
        work = _reduce_scatter(received, sent, reduction, **options)
    else:
        work = dist.all_to_all_single(received, sent, **options)
    return [work], after


def _flat(tensor: Tensor, as_bytes: bool) -> Tensor:
    """Data that is only moved travels as bytes, so that the backend need not support its dtype."""
    flat = tensor.view(-1)
    return flat.view(torch.uint8) if as_bytes or flat.dtype == torch.bool else flat


def _as_rows(tensors: list[Tensor], rows: int) -> list[Tensor]:
    return [tensor.view(rows, tensor.numel() // rows) for tensor in tensors]


def _describe(step: Start) -> str:
    where = ", ".join(step.axes) + ("" if step.peer is None else f"={step.peer}")
    return f"the {step.kind} on {where}" + (
        f" at {step.origin.source}" if step.origin.source else ""
    )
