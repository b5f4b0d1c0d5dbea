"""The pass that turns `auto_shard` into a `Sharding`, by lowering the likeliest candidates."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from fntrainer import _progress
from fntrainer.compiler.auto.estimate import Conditions, Estimator
from fntrainer.compiler.auto.options import Options
from fntrainer.compiler.auto.outline import Outline
from fntrainer.compiler.auto.search import Candidate, Search
from fntrainer.compiler.auto.solver import MemoryLimit, import_highs
from fntrainer.compiler.auto.specs import as_sharding
from fntrainer.cost import timing
from fntrainer.cost.hardware import Hardware
from fntrainer.cost.memory import held_bytes
from fntrainer.cost.requests import AutoSharding
from fntrainer.display import format_bytes
from fntrainer.errors import Error
from fntrainer.ir.program import Fallback, GlobalProgram
from fntrainer.ir.requests import (
    Microbatching,
    Overlapping,
    Recomputation,
    Request,
    Sharding,
    Staging,
)
from fntrainer.sharding.mesh import Mesh

# Candidates to lower: at least, as a rule, and at most.
_FEWEST_TRIALS, _USUAL_TRIALS, _MOST_TRIALS = 2, 4, 8
_IMPROVED = 2
_OUTLIER = 1.2  # Planned seconds over estimated ones.
# How far the estimate may err against a candidate.
_TIME_DOUBT, _MEMORY_DOUBT = 0.95, 0.93


@dataclass(frozen=True)
class Trial:
    """A layout, each axis's role in it, its planned seconds, and its fullest rank's bytes."""

    sharding: Sharding
    roles: str
    seconds: float
    nbytes: float


@dataclass(frozen=True)
class Choice(Request):
    """The layouts that were lowered: the chosen one, the others that fit, and then the rest."""

    trials: tuple[Trial, ...]


def choose_layouts(program: GlobalProgram) -> GlobalProgram:
    request = program.request(AutoSharding)
    if not request or not (conditions := conditions_of(program, request.hardware)).axes:
        return program
    import_highs()
    outline = Outline(program)
    if not outline.ops:
        return program
    search = Search(Estimator(outline, Options(outline), conditions))
    trials = _Trials(program, request, search).run()
    program = program._replacing(trials[0].sharding).with_request(Choice(request.name, trials))
    if search.is_cut_short:
        reason = "the solver reached its limit, so a faster layout may exist; fix some with shard()"
        return program.with_fallbacks(Fallback("", "auto_shard", reason))
    return program


def conditions_of(program: GlobalProgram, hardware: Hardware) -> Conditions:
    mesh, staging = program.mesh or Mesh("cpu"), program.request(Staging)
    microbatching, staged = program.request(Microbatching), staging and staging.axis
    return Conditions(
        mesh,
        hardware,
        tuple(axis for axis, size in mesh.shape.items() if size > 1 and axis != staged),
        program.backend != "eager",
        microbatching.count if microbatching else 1,
        mesh.shape[staging.axis] if staging else 1,
        program.request(Recomputation),
        program.request(Overlapping) is not None,
    )


class _Trials:
    """Each lowered candidate corrects the estimates of those that are left."""

    def __init__(self, program: GlobalProgram, request: AutoSharding, search: Search) -> None:
        self._program, self._request, self._search = program, request, search
        self._tried: dict[Candidate, Trial] = {}
        self._passed_over: set[Candidate] = set()
        self._refusals: list[Error] = []

    def run(self) -> tuple[Trial, ...]:
        self._search.start()
        self._improve()
        while len(self._tried) + len(self._refusals) < _MOST_TRIALS and (found := self._next()):
            self._lower(found)
            if found in self._tried and len(self._tried) == 1 and not self._fitting():
                self._improve()
        if not self._fitting():
            raise self._refusal()
        limit = self._request.memory
        return tuple(sorted(self._tried.values(), key=lambda x: (x.nbytes > limit, x.seconds)))

    def _improve(self) -> None:
        best: dict[int, Candidate] = {}
        for candidate in sorted(self._search.candidates, key=self._rank):
            best.setdefault(id(candidate.patterns), candidate)
        for candidate in list(best.values())[:_IMPROVED]:
            self._search.improve(candidate, self._limit(candidate))

    def _fitting(self) -> list[Trial]:
        return [x for x in self._tried.values() if x.nbytes <= self._request.memory]

    def _next(self) -> Candidate | None:
        fitting = self._fitting()
        left = [x for x in self._search.candidates if x not in self._passed_over]
        if fitting and len(self._tried) >= _USUAL_TRIALS:  # No usual layout is crowded out.
            left = [x for x in left if x.is_styled and self._is_new(x)]
        if not (found := min(left, key=self._rank, default=None)):
            return None
        excess, seconds = self._rank(found)
        if not fitting:  # Once the smallest is known not to fit, more trials tell nothing.
            least = min((x.nbytes for x in self._tried.values()), default=math.inf)
            is_known = len(self._tried) > _FEWEST_TRIALS and self._bytes(found) >= least
            return None if excess and is_known else found
        is_hopeful = not excess and seconds < min(x.seconds for x in fitting)
        return found if is_hopeful or len(self._tried) < _FEWEST_TRIALS else None

    def _rank(self, candidate: Candidate) -> tuple[float, float]:
        """Its bytes over the limit, and its seconds, each given the benefit of the doubt."""
        ratios = {x: trial.seconds / x.cost.seconds for x, trial in self._tried.items()}
        # A large ratio says little of other layouts, unless they are as unusual.
        telling = [x for x in ratios if ratios[x] < _OUTLIER and x.is_styled]
        unusual = [x for x in ratios if not x.is_styled and not candidate.is_styled]
        ratio = min((ratios[x] for x in self._alike(candidate) or unusual or telling), default=1.0)
        if self._is_new(candidate):
            ratio = (ratio if unusual else min(ratio, 1)) * _TIME_DOUBT
        excess = max(self._bytes(candidate) * _MEMORY_DOUBT - self._request.memory, 0)
        return excess, candidate.cost.seconds * ratio

    def _is_new(self, candidate: Candidate) -> bool:
        """Whether no layout that was lowered gives the axes the same roles."""
        roles = self._search.roles(candidate.patterns)
        return all(roles != self._search.roles(x.patterns) for x in self._tried)

    def _alike(self, candidate: Candidate) -> list[Candidate]:
        return [x for x in self._tried if x.patterns is candidate.patterns]

    def _bytes(self, candidate: Candidate) -> float:
        return self._limit(candidate).needed(candidate.cost)

    def _limit(self, candidate: Candidate) -> MemoryLimit:
        factors = [
            max(self._tried[x].nbytes - x.cost.state, 0) / x.cost.activations
            for x in self._alike(candidate) or self._tried
            if x.cost.activations
        ]
        return MemoryLimit(self._request.memory, min(factors, default=1.0))

    def _lower(self, candidate: Candidate) -> None:
        self._passed_over.add(candidate)
        sharding = as_sharding(candidate, self._search.estimator)
        if any(x.sharding == sharding for x in self._tried.values()):
            return
        _progress.describe(f"trying layout {len(self._tried) + 1}")
        assert self._program._remaining_passes is not None
        try:
            final = self._program._remaining_passes(self._program._replacing(sharding))
        except Error as error:  # As when remat's budget cannot be met.
            self._refusals.append(error)
            self._passed_over.update(self._no_smaller(candidate))
            return
        seconds = max(clock.end for clock in timing.play(final, self._request.hardware))
        pairs = final.signature.output_to_input
        held = (max(held_bytes(x, final.backend, pairs), default=0) for x in final.stages)
        self._tried[candidate] = Trial(
            sharding, self._search.describe(candidate), seconds, max(held)
        )
        if self._tried[candidate].nbytes > self._request.memory:
            self._passed_over.update(self._no_smaller(candidate))

    def _no_smaller(self, refused: Candidate) -> Sequence[Candidate]:
        alike = (x for x in self._search.candidates if x.patterns is refused.patterns)
        return [x for x in alike if x.cost.state >= refused.cost.state]

    def _refusal(self) -> Error:
        if not self._tried and self._refusals:
            return self._refusals[0]
        least = math.ceil(min(x.nbytes for x in self._tried.values()))
        given, signature = self._search.estimator.conditions, self._program.signature
        ways = {
            "donate the state with donate_argnums=": bool(signature.state - signature.donated),
            "add remat()": not given.recomputation,
            "use more microbatches": given.microbatches > 1,
            "add microbatch()": given.microbatches == 1,
            "fix less with shard()": bool(self._search.estimator.outline.fixed.specs),
            "add offload()": True,
        }
        advice = ", ".join(way for way, helps in ways.items() if helps)
        return Error(
            f"auto_shard found no layout that fits in {format_bytes(self._request.memory)} a rank.",
            f"The least that one needs is {format_bytes(least)}, or memory={least}.",
            f"To go lower, {advice}, or use more ranks.",
        )
