"""The last stage: a function that runs the program."""

import contextlib
import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fntrainer import _progress, _torch
from fntrainer._gc import gc_paused
from fntrainer._jit.arguments import Arguments, Binder
from fntrainer._jit.rehearsal import REHEARSAL, results_of
from fntrainer._jit.traced import Traced
from fntrainer.compiler.effects import Effects
from fntrainer.errors import Error
from fntrainer.ir.graph import constant_of
from fntrainer.ir.instructions import Region
from fntrainer.ir.program import ScheduledProgram
from fntrainer.runtime.backends import Kernel, compile_region, jobs
from fntrainer.runtime.backends.eager import Reuses
from fntrainer.runtime.distributed.dtensors import is_dtensor, local_part
from fntrainer.runtime.distributed.placed import Simulated
from fntrainer.runtime.distributed.world import keeping_peers_waiting
from fntrainer.runtime.effects import after_step
from fntrainer.runtime.executor import Compiler
from fntrainer.runtime.runners import runner_for


class Compiled:
    """A step, ready to run on arguments of the types that it was traced with."""

    def __init__(
        self, traced: Traced, program: ScheduledProgram, backend: str, binder: Binder
    ) -> None:
        self._traced, self._binder = traced, binder
        self._signature = traced._signature
        self._constants = [constant_of(n) for n in program.global_graph.find_nodes(op="get_attr")]
        if any(constant.is_meta for constant in self._constants):
            raise Error(
                "The step uses a tensor from outside it that has no data.",
                "Pass every parameter and buffer of a module on the meta device as an argument.",
            )
        self._effects = program.request(Effects)
        self._donated = sorted(self._signature.donated)
        self._stand_ins: list[Any] | None = None
        if rehearsal := REHEARSAL.get():
            with _compiling(traced._name):
                rehearsal.compile(program, _counting_compiler(backend))
            self._stand_ins = results_of(program)[: len(self._signature.output_paths)]
            return
        with _compiling(traced._name):
            runner = runner_for(program, _counting_compiler(backend))
        if world := runner.captures.world:  # So that no rank keeps another waiting within a step.
            world.exchange("the end of compiling", "")
        self._captures = captures = runner.captures
        self._runner = functools.partial(captures.call, runner) if captures.is_used else runner

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arguments = self._binder.bind(args, kwargs)
        traced = self._traced
        is_stale = arguments.key != traced._arguments.key
        is_stale = is_stale or traced._guards.changed(arguments.leaves) is not None
        if is_stale and not traced._accepts(arguments):
            raise Error(
                "This compiled step was traced with other arguments.",
                *traced._differences(arguments)[:3],
                "Call the jitted function itself, which compiles again when it has to.",
            )
        return self._run(arguments)

    def _run(self, arguments: Arguments) -> Any:
        if self._stand_ins is not None:
            return self._traced._result.rebuilt(self._stand_ins)
        if _torch.modes_are_active():  # Their effect is in the graph already.
            with _torch.without_modes():
                return self._run(arguments)
        leaves = [arguments.leaves[index] for index in self._traced._traced_leaves]
        with torch.no_grad():
            for index, leaf in enumerate(leaves):
                if type(leaf) is not Tensor or leaf.is_meta:
                    leaves[index] = self._as_tensor(index, leaf)
            if self._donated:
                self._unshare(leaves)
            return self._traced._result.rebuilt(after_step(self._effects, self._runner(leaves)))

    def _as_tensor(self, index: int, leaf: Any) -> Tensor:
        like, path = self._signature.values[index], self._signature.paths[index]
        if not isinstance(leaf, Tensor):
            if isinstance(leaf, int) and not -(2**63) <= leaf < 2**63:
                raise Error(f"{path} is too large for 64 bits.", "List it in static_argnums.")
            return torch.full((), leaf, dtype=like.dtype, device=like.device)
        if leaf.is_meta:
            raise Error(
                f"{path} is abstract: it has a shape, but no data to run on.",
                "Abstract values serve .trace() and .lower(). Pass real tensors here.",
            )
        return leaf

    def _unshare(self, leaves: list[Any]) -> None:
        """Copies each donated leaf whose memory something else can see."""
        memory = _addresses([*leaves, *self._constants])
        counts = None if len(set(memory)) == len(memory) else Counter(memory)
        for index in self._donated:
            leaf = leaves[index]
            if (counts and counts[memory[index]] > 1) or leaf.requires_grad or leaf.is_inference():
                leaves[index] = leaf.detach().clone()


@contextlib.contextmanager
def _compiling(name: str) -> Iterator[None]:
    progress = _progress.showing(f"Compiling {name}")
    with gc_paused(), progress, keeping_peers_waiting(), jobs.finishing():
        yield


def _counting_compiler(backend: str) -> Compiler:
    seen: set[str] = set()

    def compiler(region: Region, reuses: Reuses) -> Kernel:
        if backend != "eager":
            seen.add(region.key)
            _progress.describe(f"region {len(seen)}")
        return compile_region(region, reuses, backend)

    return compiler


def _addresses(tensors: Sequence[Tensor]) -> list[int]:
    return [
        x.untyped_storage().data_ptr() if type(x) is Tensor else _local_address(x) for x in tensors
    ]


def _local_address(tensor: Tensor) -> int:
    if isinstance(tensor, Simulated):
        return id(tensor)
    local = local_part(tensor) if is_dtensor(tensor) else tensor
    return local.untyped_storage().data_ptr() if local.numel() else id(tensor)
