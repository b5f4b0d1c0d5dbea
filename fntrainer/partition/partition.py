"""Runs once, between the `annotate` and `schedule` phases."""

import dataclasses

from fntrainer.graph.builder import outputs_of, rebuild
from fntrainer.lowering import groups
from fntrainer.lowering.emit import Run, Section, Timetable, emit, materialize
from fntrainer.lowering.segments import assign_segments
from fntrainer.program.program import Partitioned, Program
from fntrainer.sharding.mesh import Mesh, P
from fntrainer.sharding.placement import Placement
from fntrainer.tracing.naming import TAG


def partition(program: Program) -> Program:
    signature = program._signature
    graph = rebuild(program._graph, lambda _, n, env: env[n.args[0]] if n.target is TAG else None)
    assign_segments(graph, 16)
    materialize(graph, signature.donated)
    section = Section(0, [node for node in graph.nodes if groups.is_op(node)])
    stages = emit(graph, Timetable([Run(section)], [outputs_of(graph)]), signature.donated)
    whole = Placement(program._mesh or Mesh(), P())
    inputs, outputs = (whole,) * len(signature.paths), (whole,) * len(signature.output_paths)
    return dataclasses.replace(program, _partitioned=Partitioned(stages, None, inputs, outputs))
