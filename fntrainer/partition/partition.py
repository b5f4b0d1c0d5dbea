"""Runs once, between the `annotate` and `schedule` phases."""

import dataclasses
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

from torch.fx import Graph

from fntrainer.graph.builder import inputs_of, outputs_of
from fntrainer.lowering import groups
from fntrainer.lowering.emit import Run, Section, Timetable, emit, materialize
from fntrainer.partition.loop import When, loop_parts
from fntrainer.partition.spmd import Spmd
from fntrainer.partition.storage import Dims
from fntrainer.program.annotations import Microbatching, Staging
from fntrainer.program.program import Fallback, Partitioned, Program, Signature
from fntrainer.sharding.errors import PerformanceWarning
from fntrainer.sharding.mesh import Mesh, P
from fntrainer.sharding.placement import Placement


@dataclass(frozen=True)
class LocalStep:
    """The step on one rank's parts, before it is spread over stages."""

    graph: Graph
    signature: Signature
    microbatching: Microbatching | None


def partition(program: Program) -> Program:
    signature, mesh = program._signature, program._mesh or Mesh("cpu")
    spmd = Spmd(program)
    graph = spmd.graph
    materialize(graph, signature.donated)
    step = LocalStep(graph, signature, program._annotations.get(Microbatching))
    staging: Staging | None = program._annotations.get(Staging)
    timetable: Timetable = (staging.timetable if staging else _one_stage)(step)
    stages = emit(graph, timetable, signature.donated)

    def placement(dims: Dims, owner: int | None) -> Placement:
        alone = owner is not None and len(stages) > 1
        return Placement(mesh, P(*dims), (timetable.axis, owner) if alone else None)  # type: ignore[arg-type]

    owners = map(timetable.owners.get, inputs_of(graph))
    inputs = tuple(map(placement, spmd.input_dims, owners))
    holders = (
        [index for index, stage in enumerate(stages) if stage.outputs[output]]
        for output in range(len(spmd.output_dims))
    )
    owners = (found[0] if len(found) == 1 else None for found in holders)  # type: ignore[assignment]
    outputs = tuple(map(placement, spmd.output_dims, owners))
    fallbacks = tuple(dict.fromkeys(spmd.fallbacks))
    _report(fallbacks)
    partitioned = Partitioned(stages, timetable.axis, inputs, outputs, fallbacks)
    return dataclasses.replace(program, _partitioned=partitioned)


def _one_stage(step: LocalStep) -> Timetable:
    when = loop_parts(step.graph, regather=True)
    ops = [node for node in step.graph.nodes if groups.is_op(node)]
    before, body, after = (Section(0, [op for op in ops if when[op] is part]) for part in When)
    count = step.microbatching.count if step.microbatching and body.ops else 0
    runs = [Run(before), *(Run(body, index) for index in range(count)), Run(after)]
    return Timetable(runs, [outputs_of(step.graph)])


def _report(fallbacks: Sequence[Fallback]) -> None:
    if fallbacks:
        lines = [f"  {fallback}" for fallback in fallbacks[:3]]
        more = ["  lowered.fallbacks() lists the rest."] * (len(fallbacks) > 3)
        message = ["Parts of this step are replicated, and not split:", *lines, *more]
        warnings.warn("\n".join(message), PerformanceWarning, stacklevel=1)
