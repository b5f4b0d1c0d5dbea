"""Stores images with their channels last, as the CPU's convolutions take and give them.

A buffer stays dense and row-major. Its shape becomes [batch, height, width, channels], and the
regions on both sides permute it, which costs nothing in generated code.
"""

import dataclasses
import functools
import itertools

import torch
from torch.fx import Node

from fntrainer.compiler.lower.finish import compiles_for_cpu
from fntrainer.ir import kinds
from fntrainer.ir.graph import add_call, copy_graph, inputs_of, outputs_of
from fntrainer.ir.instructions import Boundary, Call, Instruction, RankProgram, Region, reads
from fntrainer.ir.origin import origin_of
from fntrainer.ir.program import ScheduledProgram
from fntrainer.ir.values import abstract, value_of

_TO_LAST, _TO_FIRST = [0, 2, 3, 1], [0, 3, 1, 2]


def channels_last(program: ScheduledProgram) -> ScheduledProgram:
    return program.map_stages(_with_channels_last) if compiles_for_cpu(program) else program


def _with_channels_last(stage: RankProgram) -> RankProgram:
    shapes = {shape for region in stage.regions() for shape in _image_shapes(region)}
    if not shapes or any(isinstance(step, Boundary) for step in stage.instructions):
        return stage
    fixed = {*stage.outputs}.union(*(reads(x) for x in stage.instructions if not _is_editable(x)))
    moved = {
        buffer: dataclasses.replace(buffer, value=_permuted(buffer.value, _TO_LAST))
        for call in filter(_is_editable, stage.calls())
        for buffer in call.outputs
        if buffer.value.shape in shapes and not buffer.reusable and buffer not in fixed
    }
    edited = functools.cache(_edited)

    def replaced(step: Instruction) -> Instruction:
        if not isinstance(step, Call) or not any(x in moved for x in step.inputs + step.outputs):
            return step
        sides = step.inputs, step.outputs
        region = edited(step.region, *(tuple(x in moved for x in side) for side in sides))
        inputs, outputs = (tuple(moved.get(x, x) for x in side) for side in sides)
        return dataclasses.replace(step, region=region, inputs=inputs, outputs=outputs)

    return dataclasses.replace(stage, instructions=tuple(map(replaced, stage.instructions)))


def _image_shapes(region: Region) -> list[torch.Size]:
    """Those of the convolutions' inputs and results."""
    convolutions = region.graph.find_nodes(
        op="call_function", target=kinds.aten.convolution.default
    )
    suited = filter(kinds.prefers_channels_last, convolutions)
    return [value_of(x).shape for node in suited for x in (node, node.all_input_nodes[0])]


def _is_editable(step: Instruction) -> bool:
    return isinstance(step, Call) and step.region.has_fixed_shapes and not step.region.loop


def _edited(region: Region, inputs: tuple[bool, ...], outputs: tuple[bool, ...]) -> Region:
    graph, _ = copy_graph(region.graph)

    def permute(node: Node, order: list[int]) -> Node:
        view = add_call(graph, kinds.aten.permute.default, (node, order), {})
        view.meta.update(val=_permuted(value_of(node), order), origin=origin_of(node))
        return view

    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        for node in itertools.compress(inputs_of(graph), inputs):
            users, node.meta["val"] = list(node.users), _permuted(value_of(node), _TO_LAST)
            view = permute(node, _TO_FIRST)
            for user in users:
                user.replace_input_with(node, view)
    with graph.inserting_before(graph.output_node()):
        pairs = zip(outputs_of(graph), outputs, strict=True)
        graph.output_node().args = (
            tuple(permute(x, _TO_LAST) if last else x for x, last in pairs),
        )
    return dataclasses.replace(region, graph=graph)


def _permuted(value: torch.Tensor, order: list[int]) -> torch.Tensor:
    return abstract([value.shape[dim] for dim in order], value.dtype, value.device)
