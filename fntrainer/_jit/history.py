"""The program after each pass of one lowering."""

import functools
import itertools
import warnings
from collections.abc import Iterator, Sequence

from fntrainer import _progress, _torch
from fntrainer._gc import gc_paused
from fntrainer._jit.program_cache import Entry, cacheable
from fntrainer.compiler.manager import Step, run_steps
from fntrainer.compiler.passes import Pass
from fntrainer.errors import Error, PerformanceWarning, suggest
from fntrainer.ir.exclusive import exclusive
from fntrainer.ir.program import GlobalProgram, Program, ScheduledProgram


class History:
    """Runs the steps, but for each run of them whose result is on disk."""

    def __init__(self, start: GlobalProgram, steps: Sequence[Step]) -> None:
        self.steps = steps
        # By the number of steps behind them. A hit leaves a gap.
        self._known: dict[int, Program] = {0: start}
        first = 0
        for is_cacheable, members in itertools.groupby(cacheable(steps)):
            last = first + len(list(members))
            if is_cacheable:
                self._load_or_run(first, last)
            else:
                self._run(first, last)
            first = last
        final = self._known[len(steps)]
        assert isinstance(final, ScheduledProgram)
        self.final = final

    @functools.cached_property
    def programs(self) -> list[Program]:
        """The trace, and then the result of each step. The gaps are filled at first use."""
        with exclusive(), gc_paused(), _torch.without_modes(), _progress.showing("Lowering"):
            for first, last in itertools.pairwise(sorted(self._known)):
                if last > first + 1:
                    with warnings.catch_warnings(action="ignore", category=PerformanceWarning):
                        self._run(first, last - 1)
        return [self._known[index] for index in range(len(self.steps) + 1)]

    def _load_or_run(self, first: int, last: int) -> None:
        _progress.describe("looking in the cache")
        entry = Entry(self._known[first], self.steps, slice(first, last))
        if found := entry.load():
            self._known[last] = found
        else:
            entry.make(lambda: self._run(first, last))

    def _run(self, first: int, last: int) -> Program:
        results, found = run_steps(self._known[first], self.steps[first:]), {}
        for index in range(first, last):
            _progress.describe(f"{self.steps[index].name} ({index + 1} of {len(self.steps)})")
            found[index + 1] = next(results)
        self._known |= found
        return self._known[last]

    @property
    def names(self) -> list[str]:
        return ["trace", *(step.name for step in self.steps if not step.is_preparation)]

    def after(self, name: str) -> Program:
        return self.programs[self._spans(name)[-1][1]]

    def changes(self, name: str) -> Iterator[tuple[str, Program, Program]]:
        """The programs around the named pass, and around each that serves a request of its own."""
        requested: set[type] = set()
        for first, last in self._spans(name):
            before, after = self.programs[first], self.programs[last]
            requested.update(after.requests.keys() - before.requests.keys())
            yield name, before, after
        for index, step in enumerate(self.steps):
            served = step.owner.serves if isinstance(step.owner, Pass) else None
            if served and any(issubclass(kind, served) for kind in requested):
                yield step.name, self.programs[index], self.programs[index + 1]

    def _spans(self, name: str) -> list[tuple[int, int]]:
        """Indices into `programs`. A transform that prepares has two spans."""
        if found := [(i, i + 1) for i, step in enumerate(self.steps) if step.name == name]:
            return found
        if name == "trace":
            return [(0, 0)]
        if name == "partition":  # All the passes from the annotated graph to instructions.
            first = next(i for i, step in enumerate(self.steps) if isinstance(step.owner, Pass))
            scheduled = (i for i, x in enumerate(self.programs) if isinstance(x, ScheduledProgram))
            return [(first, next(scheduled))]
        if name == "offload's copies":  # The first release's name for it.
            return self._spans("offload")[-1:]
        raise Error(f"This step has no transform or pass {name!r}.", suggest(name, self.names))
