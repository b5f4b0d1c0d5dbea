"""`plan`, which estimates a step from its instructions."""

from collections import Counter
from typing import Any

import torch
from torch.fx import Node

from fntrainer._gc import gc_paused
from fntrainer._jit.jit import Jitted
from fntrainer._jit.lowered import Lowered
from fntrainer.cost import analysis, attention, costs, timing
from fntrainer.cost.breakdown import MemoryCurve, memory_curve
from fntrainer.cost.footprint import host_peak, size
from fntrainer.cost.hardware import HARDWARE, Hardware
from fntrainer.errors import Error, suggest
from fntrainer.ir import loops
from fntrainer.ir.graph import inputs_of
from fntrainer.ir.instructions import RankProgram, Start
from fntrainer.ir.origin import origin_of
from fntrainer.sharding.mesh import Mesh, coordinates
from fntrainer.tools.plan.summary import Plan, RankPlan

LOCAL = "local"


def plan(train: Jitted, /, *args: Any, hardware: str | Hardware = "H100", **kwargs: Any) -> Plan:
    """Estimates a step's memory, traffic and time. It runs nothing, and needs no devices.

    Args:
        train: What `ft.jit` returned.
        args: The step's arguments, which may be abstract. Real documents and padding make
            attention cheaper; abstract ones count as one document a row.
        hardware: "A100", "H100", "H200", "B200", an `ft.Hardware`, or "local", which measures
            this machine first.
        kwargs: The step's keyword arguments.
    """
    if not isinstance(train, Jitted):
        raise Error(
            f"ft.plan takes what ft.jit returns, not a {type(train).__name__}.",
            "Write ft.plan(ft.jit(step, ...), *args).",
        )
    check_hardware(hardware)
    lowered = train.lower(*args, **kwargs)
    given = mask_arguments(lowered, args, kwargs).items()
    # A placed value would need the other ranks, and a plan asks nothing of them.
    known = {node: x.cpu() for node, x in given if type(x) is torch.Tensor and not x.is_meta}
    return plan_of(lowered, hardware, attention.unmasked_share(lowered._traced._graph, known))


def mask_arguments(lowered: Lowered, args: Any, kwargs: Any) -> dict[Node, torch.Tensor]:
    """The trace's inputs that its documents and padding come from, and this call's values."""
    traced, leaves = lowered._traced, lowered._binder.bind(args, kwargs).leaves
    needed, donated = attention.mask_sources(traced._graph), traced._signature.donated
    pairs = zip(inputs_of(traced._graph), (leaves[i] for i in traced._traced_leaves), strict=True)
    return {
        node: x
        for index, (node, x) in enumerate(pairs)
        if node in needed and isinstance(x, torch.Tensor) and index not in donated
    }


def check_hardware(hardware: object) -> None:
    names = [*HARDWARE, LOCAL]
    if not isinstance(hardware, Hardware) and hardware not in names:
        raise Error(
            f"There is no description of the hardware {hardware!r}.",
            suggest(str(hardware), names),
            "For other figures, change the nearest one: ft.Hardware.named('H100', memory=...).",
        )


def described(hardware: str | Hardware, ranks: int, backend: str) -> Hardware:
    check_hardware(hardware)
    if hardware == LOCAL:
        from fntrainer.tools.plan.local import measured

        return measured(ranks, backend)
    return hardware if isinstance(hardware, Hardware) else HARDWARE[hardware]


@gc_paused()
def plan_of(lowered: Lowered, hardware: str | Hardware, unmasked: float = 1.0) -> Plan:
    program, partitioned = lowered._program, lowered._program
    mesh, axis = program.mesh or Mesh("cpu"), partitioned.axis
    hardware = described(hardware, mesh.size, program.backend)
    clocks = timing.play(program, hardware, unmasked)
    curves = [memory_curve(s, program.signature, program.backend) for s in partitioned.stages]
    seconds = max(clock.end for clock in clocks)
    stages = tuple(
        _rank_plan(*parts, seconds, hardware)
        for parts in zip(partitioned.stages, clocks, curves, strict=True)
    )
    flops = model_flops(lowered)
    possible = seconds * mesh.size * hardware._peak_flops(main_dtype(lowered))
    return Plan(
        hardware,
        mesh,
        tuple(stages[coordinates(mesh, rank)[axis] if axis else 0] for rank in range(mesh.size)),
        seconds,
        flops,
        flops / possible if possible else 0.0,
        lowered._traced._name,
        axis,
        stages,
        partitioned.fallbacks,
        clocks,
        curves,
    )


def _rank_plan(
    stage: RankProgram, clock: timing.Clock, curve: MemoryCurve, seconds: float, hardware: Hardware
) -> RankPlan:
    traffic: Counter[str] = Counter()
    for record in analysis.collectives(stage):
        traffic[",".join(record.axes)] += record.bytes
    for step in stage.instructions:
        if isinstance(step, Start) and step.is_copy:
            traffic["host"] += size(step.outputs)
    memory = curve.at_peak()
    return RankPlan(
        memory,
        host_peak(stage),
        sum(memory.values()) <= hardware.memory - hardware.reserved_memory,
        analysis.flops(stage),
        dict(traffic),
        {",".join(axes): waited for axes, waited in clock.exposed.items()},
        clock.compute,
        max(seconds - clock.compute - sum(clock.exposed.values()), 0.0),
    )


def model_flops(lowered: Lowered) -> int:
    """Counted on the trace, which has no recomputation. The optimizer's matmuls are left out."""
    graph = lowered._traced._graph
    ops = (x for x in graph.nodes if x.op == "call_function" and origin_of(x).phase != "update")
    repeats = loops.repeats(graph)
    return sum(analysis.node_flops(op) * repeats.get(op, 1) for op in ops)


def main_dtype(lowered: Lowered) -> torch.dtype:
    """The dtype in which most arithmetic is done. `fp8` leaves it as it is."""
    flops: Counter[torch.dtype] = Counter()
    for node in lowered._program.global_graph.nodes:
        if count := analysis.node_flops(node):
            flops[costs.operand_dtype(node)] += count
    return max(flops, key=flops.__getitem__, default=torch.float32)
