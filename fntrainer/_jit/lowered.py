"""The second stage: the program after its transforms, to look at or to compile."""

import difflib
import os
import warnings
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from fntrainer import _torch
from fntrainer._gc import gc_paused
from fntrainer._jit.arguments import Arguments, Binder
from fntrainer._jit.compiled import Compiled
from fntrainer._jit.history import History
from fntrainer._jit.traced import Traced
from fntrainer.compiler.auto.specs import shard_arguments
from fntrainer.compiler.manager import plan_steps
from fntrainer.cost import analysis, timing
from fntrainer.cost.hardware import Hardware
from fntrainer.cost.memory import MemoryAnalysis, analyze_memory
from fntrainer.display import (
    Cell,
    Displayed,
    Table,
    View,
    counted,
    format_bytes,
    format_flops,
    printable,
)
from fntrainer.errors import Error, PerformanceWarning
from fntrainer.ir.exclusive import exclusive
from fntrainer.ir.instructions import RankProgram
from fntrainer.ir.partitions import CapturePartition, partitions
from fntrainer.ir.program import Fallback, GlobalProgram
from fntrainer.ir.requests import Sharding
from fntrainer.ir.text import as_text
from fntrainer.ir.transform import Transform
from fntrainer.runtime.distributed.placed import Abstract, placement_of
from fntrainer.sharding.mesh import Mesh, coordinates, peers


class Lowered(Displayed):
    """A step as each rank will run it. Making one needs no data, devices or process group."""

    @gc_paused()
    def __init__(
        self,
        traced: Traced,
        transforms: Sequence[Transform],
        mesh: Mesh | None,
        backend: str,
        binder: Binder,
        without: Collection[str] = (),
    ) -> None:
        self._traced, self._mesh, self._backend, self._binder = traced, mesh, backend, binder
        self._compiled: Compiled | None = None
        self._start = GlobalProgram(
            signature=traced._signature, mesh=mesh, backend=backend, graph=traced._graph
        )
        with _torch.without_modes():
            self._history = History(self._start, plan_steps(transforms, without))
        self._program = self._history.final
        _warn_of(self._program.fallbacks)

    @property
    def passes(self) -> list[str]:
        """The names of the passes that ran, in order: "trace", transforms and built-in ones."""
        return self._history.names

    @property
    def inputs(self) -> tuple[Any, ...]:
        """The arguments, in the call's order, as abstract values that carry their placement."""
        placements = self._program.inputs if self._mesh else [None] * len(self._program.inputs)
        values = map(Abstract.like, self._traced._signature.values, placements)
        args, kwargs = self._traced._arguments.rebuilt(list(values))
        return (*args, *kwargs.values())

    @exclusive()
    def compile(self) -> Compiled:
        """The step as a function of arguments like the traced ones."""
        if self._compiled is None:
            self._compiled = Compiled(self._traced, self._program, self._backend, self._binder)
        return self._compiled

    def as_text(self, after: str | None = None) -> str:
        """The final program, or the one after the named pass."""
        return as_text(self._program if after is None else self._history.after(after))

    def diff(self, transform_name: str) -> str:
        """What a pass changed, as a unified diff.

        That of a transform includes the built-in passes that carry out its requests.
        """
        lines: list[str] = []
        for name, before, after in self._history.changes(transform_name):
            if before is not after:
                old, new = as_text(before).splitlines(), as_text(after).splitlines()
                lines += difflib.unified_diff(
                    old, new, f"before {name}", f"after {name}", lineterm=""
                )
        return "\n".join(lines)

    def cost_analysis(self, rank: int = 0) -> dict[str, int]:
        """A rank's "flops" in matmuls, convolutions and attention, and its "bytes communicated"."""
        sent = sum(record.bytes for record in self.collectives(rank))
        return {"flops": analysis.flops(self._stage(rank)), "bytes communicated": sent}

    def memory_analysis(self, rank: int = 0) -> MemoryAnalysis:
        """An estimate of a rank's memory under this backend, with all that `cudagraph` holds."""
        output_to_input = self._traced._signature.output_to_input
        return analyze_memory(self._stage(rank), self._backend, output_to_input)

    def collectives(self, rank: int = 0) -> list[analysis.Collective]:
        """Each collective, send and receive of one step on a rank, in order."""
        return analysis.collectives(self._stage(rank))

    def overlap_analysis(
        self, hardware: str | Hardware = "H100", rank: int = 0
    ) -> timing.OverlapAnalysis:
        """An estimate of the communication left exposed. `ft.plan` tells more."""
        index = self._program.stages.index(self._stage(rank))
        described = hardware if isinstance(hardware, Hardware) else Hardware.named(hardware)
        return timing.play(self._program, described)[index].overlap()

    def partitions(self, rank: int = 0) -> list[CapturePartition]:
        """How `cudagraph` divides a rank's step, in order. A capture that fell back shows too."""
        stage = self._stage(rank)
        index = self._program.stages.index(stage)
        fell_back = self._compiled._captures.fell_back[index] if self._compiled else {}
        return partitions(stage, fell_back)

    def specs(self) -> dict[str, Any]:
        """The keyword arguments of a `shard` that gives this layout, such as `auto_shard` chose."""
        return shard_arguments(self._start, self._program.request(Sharding) or Sharding())

    def fallbacks(self) -> list[Fallback]:
        """Where something is replicated and not split, or a transform does not deliver, and why."""
        return list(self._program.fallbacks)

    def report(self, path: str | os.PathLike[str], hardware: str | Hardware = "H100") -> Path:
        """Writes all this as one self-contained HTML page, with estimates for `hardware`."""
        from fntrainer.tools.report.page import write

        return write(self, path, hardware)

    def __repr__(self) -> str:
        return f"<Lowered {printable(self._title())}>"

    def _title(self) -> str:
        return self._traced._name + (f" on {self._mesh!r}" if self._mesh else "")

    def _view(self) -> View:
        axis, rows = self._program.axis, []
        for index, rank in enumerate(self._first_ranks()):
            calls, cost = list(self._stage(rank).calls()), self.cost_analysis(rank)
            row: list[Cell] = [f"{axis}={index}" if axis else "each rank"]
            row += [len(calls), len({call.region.key for call in calls})]
            row += [format_flops(cost["flops"]), len(self.collectives(rank))]
            sizes = cost["bytes communicated"], self.memory_analysis(rank).peak_bytes
            rows.append([*row, *map(format_bytes, sizes)])
        header = ["", "calls", "regions", "FLOPs", "messages", "traffic", "estimated peak"]
        facts = {"passes": ", ".join(self.passes), "backend": self._backend}
        if count := len(self._program.fallbacks):
            facts["fallbacks"] = f"{counted(count, 'place')}, which .fallbacks() lists"
        return View(f"Lowered {self._title()}", [facts, Table(header, rows)])

    def _first_ranks(self) -> tuple[int, ...]:
        """A rank of each stage."""
        axis = self._program.axis
        return peers(self._mesh, 0, [axis]) if self._mesh and axis else (0,)

    def _accepts(self, arguments: Arguments) -> bool:
        """Whether this program serves the call, as it does when it is fed its own results."""
        if not self._traced._accepts(arguments):
            return False
        leaves = (arguments.leaves[index] for index in self._traced._traced_leaves)
        given = self._traced._signature.placements
        for index, placement in enumerate(map(placement_of, leaves)):
            if placement not in (given.get(index), self._program.inputs[index]):
                return False
        return True

    def _stage(self, rank: int) -> RankProgram:
        size, axis = self._mesh.size if self._mesh else 1, self._program.axis
        if not 0 <= rank < size:
            raise Error(f"There is no rank {rank}: ranks run from 0 to {size - 1}.")
        index = coordinates(self._mesh, rank)[axis] if self._mesh and axis else 0
        return self._program.stages[index]


def _warn_of(fallbacks: Sequence[Fallback]) -> None:
    headings = {
        "Parts of this step are replicated, and not split:": [x for x in fallbacks if x.axis],
        "This step takes more time or memory than it should:": [x for x in fallbacks if not x.axis],
    }
    for heading, found in headings.items():
        more = ["lowered.fallbacks() lists the rest."] * (len(found) > 3)
        if found:
            message = "\n  ".join([heading, *map(str, found[:3]), *more])
            warnings.warn(message, PerformanceWarning, stacklevel=1)
