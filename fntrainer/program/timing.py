"""Estimates how much of a step's communication is hidden, by playing its instructions on a clock.

Compute runs in order at the device's peak, which leaves the least time to hide anything under.
Each channel carries one message at a time.
"""

import functools
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass

from fntrainer.graph.values import value_of
from fntrainer.program.analysis import node_flops, size
from fntrainer.program.hardware import Hardware
from fntrainer.program.instructions import Call, Region, Start, Wait, format_instruction
from fntrainer.program.program import Partitioned
from fntrainer.sharding.errors import Error
from fntrainer.sharding.mesh import Mesh, peers


@dataclass(frozen=True)
class OverlapAnalysis:
    """Estimated seconds on one rank. `exposed` is the part of `communication` that it waits for."""

    compute: float
    communication: float
    exposed: float

    @property
    def exposed_share(self) -> float:
        return self.exposed / self.communication if self.communication else 0.0


def estimate(partitioned: Partitioned, mesh: Mesh, hardware: Hardware) -> list[OverlapAnalysis]:
    """For each stage."""
    return _Clocks(partitioned, mesh, hardware).play()


class _Clocks:
    def __init__(self, partitioned: Partitioned, mesh: Mesh, hardware: Hardware) -> None:
        self.stages, self.mesh, self.hardware = partitioned.stages, mesh, hardware
        self.free_at: dict[object, float] = defaultdict(float)
        self.done_at: dict[Start, float] = {}
        # For each pair of stages, the sends or receives that one side has posted, and when.
        self.posted: dict[object, deque[tuple[int, Start, float]]] = defaultdict(deque)
        self.results: dict[int, OverlapAnalysis] = {}

    def play(self) -> list[OverlapAnalysis]:
        running = {index: self._stage(index) for index in range(len(self.stages))}
        blocked: dict[int, Start | None] = dict.fromkeys(running)
        while blocked:
            ready = [i for i, start in blocked.items() if start is None or start in self.done_at]
            if not ready:
                stuck = (f"stage {i}: {format_instruction(s)}" for i, s in blocked.items() if s)
                raise Error("The stages are deadlocked.", *stuck)
            for index in ready:
                blocked[index] = next(running[index], None)
                if index in self.results:
                    del blocked[index]
        return [self.results[index] for index in running]

    def _stage(self, index: int) -> Iterator[Start]:
        """Yields each transfer whose other side has not been played yet."""
        now = compute = communication = exposed = 0.0
        for step in self.stages[index].instructions:
            if isinstance(step, Call):
                moved = size(step.inputs) + size(step.outputs)
                seconds = _matmul_seconds(step.region, self.hardware)
                seconds += moved / self.hardware.memory_bandwidth
                now, compute = now + seconds, compute + seconds
            elif isinstance(step, Start):
                communication += self._seconds(step)
                self._post(index, step, now)
            elif isinstance(step, Wait):
                if step.start not in self.done_at:
                    yield step.start
                stall = max(self.done_at[step.start] - now, 0)
                # Waiting for another stage to get there is the schedule's bubble, not traffic.
                is_transfer = step.start.peer is not None
                exposed += min(stall, self._seconds(step.start)) if is_transfer else stall
                now += stall
        self.results[index] = OverlapAnalysis(compute, communication, exposed)

    def _post(self, index: int, step: Start, now: float) -> None:
        channel: object = (index, frozenset(step.axes))
        steps = [step]
        if step.peer is not None:
            channel = frozenset((index, step.peer))
            queue = self.posted[channel]
            if not queue or queue[0][0] == index:
                queue.append((index, step, now))
                return
            _, other, then = queue.popleft()
            steps, now = [step, other], max(now, then)
        self.free_at[channel] = max(self.free_at[channel], now) + self._seconds(step)
        self.done_at.update(dict.fromkeys(steps, self.free_at[channel]))

    def _seconds(self, step: Start) -> float:
        ranks, spans_nodes = _group(self.mesh, step.axes, self.hardware.devices_per_node)
        rate = self.hardware.network_bandwidth if spans_nodes else self.hardware.link_bandwidth
        moved: float = max(size(step.inputs), size(step.outputs))
        if step.peer is None:  # A ring passes on all but the rank's own part; twice, to all-reduce.
            moved *= (ranks - 1) / ranks * (2 if step.kind == "all_reduce" else 1)
        return self.hardware.latency + moved / (rate * self.hardware.link_efficiency)


@functools.lru_cache(maxsize=256)
def _group(mesh: Mesh, axes: tuple[str, ...], per_node: int) -> tuple[int, bool]:
    members = peers(mesh, 0, axes)
    return len(members), max(members) >= per_node


@functools.lru_cache(maxsize=1024)
def _matmul_seconds(region: Region, hardware: Hardware) -> float:
    work = ((node, node_flops(node)) for node in region.graph.nodes)
    return sum(
        flops / hardware.flops(value_of(node.all_input_nodes[0]).dtype)
        for node, flops in work
        if flops
    )
