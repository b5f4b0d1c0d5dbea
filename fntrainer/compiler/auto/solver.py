"""Picks an option for each op along one axis, as a mixed-integer program for HiGHS.

Each op has a one-hot variable. Each read has a matrix of flows, whose rows sum to the writer's
forms and whose columns sum to the reader's. The relaxation of that is nearly always integral.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fntrainer.compiler.auto.estimate import (
    EXPOSED,
    HIDING,
    Cost,
    Estimator,
    Pattern,
    Storage,
    total,
)
from fntrainer.compiler.auto.options import SHARED, Form, Option
from fntrainer.compiler.auto.outline import Op, Value
from fntrainer.errors import Error
from fntrainer.ir import kinds
from fntrainer.ir.values import nbytes, value_of
from fntrainer.sharding.layout import REPLICATED, Partial, Split
from fntrainer.sharding.rules import results_of

# Effort is counted in branches, and not on a clock, so that every rank stops at the same plan.
MOST_BRANCHES = 200
_SCALE = 1e6  # The objective of a step that takes as long as its best single ops.
_OVERDRAFT = 20  # What memory over the limit costs, in steps for each limit's worth.
_STATIONARY = 100  # A weight with a spec stays put, so moving it is not really an option.
_LOADING = 1e9  # Bytes of the batch that a host prepares in a second. The planner omits this.
_UNLIKELY = 20  # On a conversion that propagation would seldom make, whatever the specs.
_TIE_BREAK = 1e-3

Allowed = Callable[[Op, Option], bool]
_Terms = list[tuple[int, float]]


class MemoryLimit(NamedTuple):
    """`activations` corrects the estimate's, once a lowered candidate has shown its error."""

    nbytes: float
    activations: float = 1.0

    def needed(self, cost: Cost) -> float:
        return cost.state + self.activations * cost.activations


class Solution(NamedTuple):
    pattern: Pattern
    is_optimal: bool


def solve(
    estimator: Estimator,
    axis: str,
    others: Mapping[str, Pattern],
    storage: Mapping[str, Storage],
    allowed: Allowed,
    limit: MemoryLimit | None = None,
) -> Solution | None:
    """The best pattern beside those of the other axes. None if `allowed` leaves none."""
    return _Problem(estimator, axis, others, storage, allowed).solve(limit)


def import_highs() -> Any:
    try:
        import highspy
    except ImportError:
        raise Error(
            "auto_shard needs the HiGHS solver, which is not installed.",
            "Run `pip install highspy`, or install fntrainer[all].",
        ) from None
    return highspy


class _Problem:
    def __init__(
        self,
        estimator: Estimator,
        axis: str,
        others: Mapping[str, Pattern],
        storage: Mapping[str, Storage],
        allowed: Allowed,
    ) -> None:
        self._estimator, self._axis, self._others = estimator, axis, others
        self._costs: list[Cost] = []
        self._rows: list[tuple[_Terms, float, float]] = []
        self._columns: list[dict[Option, int]] = []
        outline = estimator.outline
        for op, options in zip(
            outline.ops, estimator.options.along(estimator.sizes[axis]), strict=True
        ):
            priced = {x: self._price(op, x, storage) for x in options if allowed(op, x)}
            columns = {x: self._add(cost) for x, cost in priced.items() if cost.compute < math.inf}
            self._columns.append(columns)
            self._rows.append(([(column, 1) for column in columns.values()], 1, 1))
        self._binary = len(self._costs)
        for op, values in zip(outline.ops, outline.values_of, strict=True):
            chosen = self._beside(op)
            shares = estimator.shares(op, chosen, estimator.gains(op, chosen) or {})
            for value in values:
                self._add_reads(value, shares[len(op.operands) + value.result])

    def _beside(self, op: Op) -> dict[str, Option]:
        return {axis: pattern[op.index] for axis, pattern in self._others.items()}

    def _price(self, op: Op, option: Option, storage: Mapping[str, Storage]) -> Cost:
        chosen = self._beside(op) | {self._axis: option}
        cost = self._estimator.op_cost(op, chosen, self._others)
        if op.is_weight:
            return total([cost, self._estimator.weight_cost(op, chosen, storage)])
        if op.leaves:
            share = 1 / math.prod((self._estimator.gains(op, chosen) or {}).values())
            return cost._replace(blocking=share * nbytes(value_of(op.node)) / _LOADING)
        return cost

    def _add(self, cost: Cost) -> int:
        self._costs.append(cost)
        return len(self._costs) - 1

    def _add_reads(self, value: Value, share: float) -> None:
        written = self._by_form(value.op, lambda x: x.results[value.result])
        # Readers that want one form share a conversion, and pay for it once.
        shared: dict[tuple[Form, Form], int] = {}
        for reader, place in value.readers:
            read = self._by_form(reader, lambda x, place=place: x.operands[place])  # type: ignore[misc]
            rows = {form: list(terms) for form, terms in written.items()}
            columns = {form: list(terms) for form, terms in read.items()}
            for source, form in ((source, form) for source in written for form in read):
                if (seconds := self._conversion(value, reader, source, form, share)) is None:
                    continue
                is_shared = seconds > 0 and len(value.readers) > 1
                flow = self._add(Cost(between=0.0 if is_shared else seconds))
                rows[source].append((flow, 1))
                columns[form].append((flow, 1))
                if is_shared:
                    if (source, form) not in shared:
                        shared[source, form] = self._add(Cost(between=seconds))
                    self._rows.append(([(shared[source, form], 1), (flow, -1)], 0, math.inf))
            self._rows += [(terms, 0, 0) for terms in (*rows.values(), *columns.values())]

    def _by_form(self, op: Op, form_of: Callable[[Option], Form]) -> dict[Form, _Terms]:
        found: dict[Form, _Terms] = defaultdict(list)
        for option, column in self._columns[op.index].items():
            found[form_of(option)].append((column, -1))
        return found

    def _conversion(
        self, value: Value, reader: Op, source: Form, form: Form, share: float
    ) -> float | None:
        """None for one that no spec could bring about."""
        if source == form:
            return 0.0
        if isinstance(form, Partial):
            return None
        seconds = self._estimator.conversion(value, self._axis, source, form, share)
        is_heavy = (
            kinds.is_matmul(reader.node) or reader.node.target is kinds.aten.embedding.default
        )
        if source == SHARED and isinstance(form, Split) and is_heavy:
            return None
        is_integer = not results_of(value.op.node)[value.result].is_floating_point()
        if is_integer and isinstance(source, Split):
            # Specs cannot ask for this gather: the split would spread to the readers.
            return seconds + _UNLIKELY * value.count * value.nbytes * share / _LOADING
        if value.op.is_weight and source != SHARED:
            is_fixed = value.op.leaves[0] in self._estimator.outline.fixed.specs
            return seconds * _STATIONARY if is_fixed and source != REPLICATED else None
        is_lookup = value.op.node.target is kinds.aten.embedding.default
        # A tag can give a lookup's result another split, but without one its split spreads.
        if isinstance(source, Split) and isinstance(form, Split) != is_lookup:
            return seconds * _UNLIKELY
        return seconds

    def solve(self, limit: MemoryLimit | None) -> Solution | None:
        if not all(self._columns):
            return None
        costs = np.array(self._costs)
        compute, between, blocking, hideable, state, activations = costs.T
        least = sum(min(compute[i] for i in x.values()) for x in self._columns) or 1.0
        unit = _SCALE / least
        # Of equal options, the first: a split of the batch before one of the sequence.
        order = [place for x in self._columns for place in range(len(x))]
        objective = (compute + between + blocking + EXPOSED * hideable) * unit
        objective[: self._binary] += _TIE_BREAK * np.array(order)
        # Two more columns: traffic that compute cannot hide, and memory over the limit.
        extra, rows = len(costs), list(self._rows)
        if hideable.any():
            unhidden = ((1 - EXPOSED) * hideable - HIDING * (compute + between)) / least
            rows.append(([*_nonzero(unhidden), (extra, -1)], -math.inf, 0))
        if limit:
            needed = (state + limit.activations * activations) / limit.nbytes
            rows.append(([*_nonzero(needed), (extra + 1, -1)], -math.inf, 1))
        found = _minimize([*objective, _SCALE, _SCALE * _OVERDRAFT], rows, self._binary)
        if found is None:
            return None
        values, is_optimal = found
        picked = (max(x, key=lambda option: values[x[option]]) for x in self._columns)
        return Solution(tuple(picked), is_optimal)


def _nonzero(coefficients: Any) -> _Terms:
    return [(int(i), coefficients[i]) for i in np.flatnonzero(abs(coefficients) > 1e-8)]


def _minimize(
    objective: Sequence[float], rows: Sequence[tuple[_Terms, float, float]], binary: int
) -> tuple[Sequence[float], bool] | None:
    """The first `binary` variables are 0 or 1, and the rest from 0 up."""
    highspy = import_highs()
    highs, count = highspy.Highs(), len(objective)
    settings = {"output_flag": False, "threads": 1, "mip_max_nodes": MOST_BRANCHES}
    for name, setting in settings.items():
        highs.setOptionValue(name, setting)
    highs.addVars(count, np.zeros(count), np.full(count, math.inf))
    highs.changeColsCost(count, np.arange(count), np.array(objective))
    terms, lower, upper = zip(*rows, strict=True)
    starts = np.cumsum([0, *map(len, terms[:-1])])
    columns, weights = zip(*(term for row in terms for term in row), strict=True)
    highs.addRows(len(rows), lower, upper, len(columns), starts, columns, weights)
    highs.run()
    if highs.getModelStatus() != highspy.HighsModelStatus.kOptimal:
        return None
    values = highs.getSolution().col_value
    if all(abs(x - round(x)) < 1e-6 for x in values[:binary]):
        return values, True
    # The rows for memory and overlap make it a blend of a few patterns, so branch only among those.
    unused = np.flatnonzero(np.array(values[:binary]) < 1e-6)
    highs.changeColsBounds(len(unused), unused, np.zeros(len(unused)), np.zeros(len(unused)))
    highs.changeColsIntegrality(binary, np.arange(binary), np.ones(binary, np.uint8))
    highs.run()
    if highs.getInfo().primal_solution_status != highspy.kSolutionStatusFeasible:
        return None
    is_optimal = highs.getModelStatus() == highspy.HighsModelStatus.kOptimal
    return highs.getSolution().col_value, is_optimal
