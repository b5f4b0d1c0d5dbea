"""Runs a partitioned program on whole or placed tensors: alone, simulated, or as one real rank."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from fntrainer.errors import Error, SimulationError
from fntrainer.ir.graph import constant_of, outputs_of
from fntrainer.ir.program import ScheduledProgram
from fntrainer.ir.values import value_of
from fntrainer.runtime import agreement
from fntrainer.runtime.capture.captures import Captures
from fntrainer.runtime.distributed import dtensors, parts
from fntrainer.runtime.distributed.channels import channels
from fntrainer.runtime.distributed.communicator import DistributedRank
from fntrainer.runtime.distributed.dtensors import local_part
from fntrainer.runtime.distributed.placed import Simulated, placement_of
from fntrainer.runtime.distributed.transfer import whole
from fntrainer.runtime.distributed.world import join
from fntrainer.runtime.executor import Compiler, Values, run_alone
from fntrainer.runtime.host import to_device
from fntrainer.runtime.simulator import SimulatedRank, same_bits, simulate
from fntrainer.sharding.mesh import Mesh, coordinates, current_rank, is_simulated
from fntrainer.sharding.placement import Placement


class Runner(Protocol):
    captures: Captures

    def __call__(self, leaves: Values) -> Values: ...


def select_device(mesh: Mesh | None) -> None:
    """Picks this rank's GPU before tracing, since the graph names it."""
    launched = current_rank() is not None and torch.cuda.is_available()
    if mesh and mesh.device == "cuda" and mesh.size > 1 and launched and not is_simulated(mesh):
        join(mesh.size, "cuda")


def runner_for(program: ScheduledProgram, compiler: Compiler) -> Runner:
    mesh = program.mesh
    if mesh and mesh.device == "cuda" and not torch.cuda.is_available():
        raise Error(
            f"{mesh!r} needs CUDA, which this machine does not have.",
            "It can still be lowered here. To run it, use Mesh(device='cpu', ...).",
        )
    if mesh is None or mesh.size == 1:
        return _OneDevice(program, compiler)
    return SimulatedRanks(program, compiler) if is_simulated(mesh) else _RealRank(program, compiler)


class _BaseRunner:
    def __init__(self, program: ScheduledProgram) -> None:
        self.program = program
        self.signature, self.mesh = program.signature, program.mesh or Mesh("cpu")
        self.captures = Captures(self.program, self.signature)
        self.results = [value_of(node) for node in outputs_of(program.global_graph)]
        offloaded = set().union(*(stage.host_arguments() for stage in self.program.stages))
        # Where each input must be. Offloaded state may be in either memory.
        self.devices = [
            None if index in offloaded else value.device
            for index, value in enumerate(self.signature.values)
        ]
        placed = zip(self.program.inputs, self.signature.values, strict=True)
        self.shapes = [placement.padded_shape(value.shape) for placement, value in placed]

    def stage(self, rank: int) -> int:
        axis = self.program.axis
        return coordinates(self.mesh, rank)[axis] if axis else 0

    def part(self, index: int, value: Tensor, rank: int, shared: bool) -> Tensor | None:
        """A rank's part of a whole input. `shared` says that other ranks here read it too."""
        placement = self.program.inputs[index]
        if not placement.holds(rank):
            return None
        part = parts.padded_part_of(value, placement, rank)
        # A donated view would keep the whole tensor alive.
        copy = index in self.signature.donated and (shared or part is not value)
        return to_device(part, self.devices[index], copy)


class _OneDevice(_BaseRunner):
    def __init__(self, program: ScheduledProgram, compiler: Compiler) -> None:
        super().__init__(program)
        self._executor = self.captures.executor(0, compiler)
        self._moves = program.mesh is not None or any(x.is_cuda for x in self.signature.values)

    def __call__(self, leaves: Values) -> Values:
        if self._moves:
            leaves = list(map(to_device, leaves, self.devices))
        return run_alone(self._executor.run([leaf.contiguous() for leaf in leaves], {}, None))


class SimulatedRanks(_BaseRunner):
    def __init__(self, program: ScheduledProgram, compiler: Compiler) -> None:
        super().__init__(program)
        self._channels = set(channels(self.program))
        stages, ranks = self.program.stages, range(self.mesh.size)
        make = functools.partial(self.captures.executor, simulated=True)
        if self.captures.is_used:  # Each rank has recordings of its own.
            compiler = functools.cache(compiler)
            self._executors = [make(self.stage(rank), compiler) for rank in ranks]
        else:
            executors = [make(stage, compiler) for stage in range(len(stages))]
            self._executors = [executors[self.stage(rank)] for rank in ranks]

    def __call__(self, leaves: Values) -> Values:
        ranks = [SimulatedRank(self.mesh, rank, self._channels) for rank in range(self.mesh.size)]
        inputs = list(itertools.starmap(self._parts, enumerate(leaves)))
        runs = [
            executor.run(
                [found[rank] for found in inputs], coordinates(self.mesh, rank), ranks[rank]
            )
            for rank, executor in enumerate(self._executors)
        ]
        del inputs
        outputs = zip(*simulate(ranks, runs), strict=True)
        return list(itertools.starmap(self._result, enumerate(outputs)))

    def _parts(self, index: int, leaf: Tensor) -> list[Tensor | None]:
        if isinstance(leaf, Simulated) and leaf.placement == self.program.inputs[index]:
            return [None if x is None else parts.padded(x, self.shapes[index]) for x in leaf.parts]
        value = whole(leaf)
        return [self.part(index, value, rank, shared=True) for rank in range(self.mesh.size)]

    def _result(self, index: int, found: Sequence[Any]) -> Any:
        placement, like = self.program.outputs[index], self.results[index]
        if not isinstance(like, Tensor):
            return found[0]
        shape = found[0].shape if placement.is_replicated else like.shape
        found = [
            None if part is None else parts.trimmed(part, shape, placement, rank)
            for rank, part in enumerate(found)
        ]
        if found[0] is not None and found[0].is_cpu:
            self._check_replicas(self.signature.output_paths[index], found, placement, shape)
        return found[0] if placement.is_replicated else Simulated.of(like, placement, found)

    def _check_replicas(
        self, path: str, found: Sequence[Any], placement: Placement, shape: torch.Size
    ) -> None:
        for first, *others in parts.holders(placement, shape).values():
            for rank in others:
                if not same_bits(found[first], found[rank]):
                    raise SimulationError(
                        f"Simulated ranks {first} and {rank} should agree on {path}, but differ.",
                        "A sharding rule or a transform is wrong, or an op is not a pure function.",
                        "ft.verify(step, *args) finds the place.",
                    )


class _RealRank(_BaseRunner):
    def __init__(self, program: ScheduledProgram, compiler: Compiler) -> None:
        super().__init__(program)
        self._world = world = join(self.mesh.size, self.mesh.device)
        agreement.check_program(self.program, world)
        self._communicator = DistributedRank(world, self.mesh, channels(program), program.axis)
        for placement in self.program.outputs:
            if not placement.is_replicated:
                dtensors.container(placement, world)
        self.captures.world = world
        self._executor = self.captures.executor(self.stage(world.rank), compiler)
        self._where = coordinates(self.mesh, world.rank)
        constants = map(constant_of, program.global_graph.find_nodes(op="get_attr"))
        self._unchecked: list[tuple[str, Tensor]] | None = [
            (f"A tensor of shape {list(x.shape)} that the step closes over", x) for x in constants
        ]

    def __call__(self, leaves: Values) -> Values:
        if self._unchecked is not None:
            named = zip(self.signature.paths, leaves, strict=True)
            agreement.check_inputs([*named, *self._unchecked], self._world)
            self._unchecked = None
        inputs = list(itertools.starmap(self._part, enumerate(leaves)))
        # State that is updated in place keeps its DTensor, since making one is slow.
        wrappers = {
            index: (inputs[index], leaves[index])
            for index in self.signature.donated
            if placement_of(leaves[index]) == self.program.inputs[index]
        }
        run = self._executor.run(inputs, self._where, self._communicator)
        try:
            while True:
                self._communicator.finish(next(run))
        except StopIteration as finished:
            return [self._result(index, x, wrappers) for index, x in enumerate(finished.value)]

    def _part(self, index: int, leaf: Tensor) -> Tensor | None:
        given, placement = placement_of(leaf), self.program.inputs[index]
        if given != placement:
            return self.part(index, whole(leaf) if given else leaf, self._world.rank, shared=False)
        if not placement.holds(self._world.rank):
            return None
        return parts.padded(to_device(local_part(leaf), self.devices[index]), self.shapes[index])

    def _result(
        self, index: int, part: Any, wrappers: dict[int, tuple[Tensor | None, Tensor]]
    ) -> Any:
        placement, like = self.program.outputs[index], self.results[index]
        before, result = wrappers.get(self.signature.output_to_input.get(index, -1), (None, None))
        if placement.is_replicated:
            result = part
        elif (
            result is None
            or part is not before
            or (part is not None and part is not local_part(result))
            or placement != placement_of(result)
        ):
            if part is not None:
                part = parts.trimmed(part, like.shape, placement, self._world.rank)
            result = dtensors.wrap(part, like, placement, self._world)
        if isinstance(result, Tensor):
            agreement.note_step_result(result)
        return result
