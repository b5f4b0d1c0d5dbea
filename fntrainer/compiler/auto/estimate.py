"""Seconds and bytes for a choice of options, from the planner's rates and routes.

It is rough where the planner is exact, in fusion, buckets and liveness. It only ranks candidates.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from fntrainer.compiler.auto.options import SHARED, Cut, Form, Option, Options
from fntrainer.compiler.auto.outline import Op, Outline, Value
from fntrainer.cost import attention, costs
from fntrainer.cost.hardware import Hardware
from fntrainer.ir import kinds
from fntrainer.ir.collectives import MICROBATCH
from fntrainer.ir.naming import TAG
from fntrainer.ir.origin import indexed_prefixes, origin_of
from fntrainer.ir.requests import Recomputation
from fntrainer.ir.values import nbytes, value_of
from fntrainer.sharding.layout import Partial, Split
from fntrainer.sharding.mesh import Mesh
from fntrainer.sharding.rules import operands_of, results_of

# What an axis does with the weights that its ranks share.
Storage = Literal["replicated", "zero", "fsdp"]
# An option for each op of the outline.
Pattern = tuple[Option, ...]

# The share of a pointwise op's traffic, and of its saved result, that is left after fusion.
_UNFUSED = 0.4
# Under `overlap`: the traffic that stays exposed, and the compute that can hide the rest.
EXPOSED, HIDING = 0.03, 0.85
_LEAVES_IN_BUCKET = 8


@dataclass(frozen=True)
class Conditions:
    """What the other transforms do. Each rank holds one of `stages` equal shares of the model."""

    mesh: Mesh
    hardware: Hardware
    axes: tuple[str, ...]
    is_fused: bool = True
    microbatches: int = 1
    stages: int = 1
    recomputation: Recomputation | None = None
    overlaps: bool = False


class Cost(NamedTuple):
    """Seconds, and then bytes.

    Attributes:
        between: The traffic of activations, between ops.
        blocking, hideable: That of weights and gradients. The second can run beside the first two.
    """

    compute: float = 0.0
    between: float = 0.0
    blocking: float = 0.0
    hideable: float = 0.0
    state: float = 0.0
    activations: float = 0.0

    @property
    def seconds(self) -> float:
        busy = self.compute + self.between
        exposed = max(EXPOSED * self.hideable, self.hideable - HIDING * busy)
        return busy + self.blocking + exposed


def total(parts: Sequence[Cost]) -> Cost:
    return Cost(*map(sum, zip(*parts, strict=True)))


class Estimator:
    def __init__(self, outline: Outline, options: Options, conditions: Conditions) -> None:
        self.outline, self.options, self.conditions = outline, options, conditions
        self.sizes = {MICROBATCH: conditions.microbatches, **conditions.mesh.shape}
        self._hardware = hardware = conditions.hardware
        self._bandwidth = hardware.memory_bandwidth * hardware.memory_efficiency
        self._facts = functools.cache(self._find_facts)
        self._route = functools.cache(self._find_route)
        self._held = functools.cache(outline.nbytes)

    def work(self, patterns: Mapping[str, Pattern]) -> Cost:
        """Of all but the weights' own traffic and memory, which depend on their storage."""
        found = []
        for op in self.outline.ops:
            chosen = {axis: pattern[op.index] for axis, pattern in patterns.items()}
            found.append(self.op_cost(op, chosen, patterns))
        return total(found)

    def weights(self, patterns: Mapping[str, Pattern], storage: Mapping[str, Storage]) -> Cost:
        weights = (op for op in self.outline.ops if op.is_weight)
        each = ((op, {axis: x[op.index] for axis, x in patterns.items()}) for op in weights)
        return total([Cost(), *(self.weight_cost(op, chosen, storage) for op, chosen in each)])

    def gains(self, op: Op, chosen: Mapping[str, Option]) -> dict[str, float] | None:
        """Each axis's share of the work saved. None if axes that share a cut overdo it."""
        found: dict[str, float] = {}
        taken: dict[Cut, tuple[int, float]] = {}
        for axis, option in sorted(chosen.items(), key=lambda item: item[0] != MICROBATCH):
            if option.cut:
                ranks, before = taken.get(option.cut, (1, 1.0))
                ranks *= self.sizes[axis]
                parts = self.options.parts(op, option.cut, ranks) if before > 1 else option.parts
                if parts <= before:
                    return None
                taken[option.cut], found[axis] = (ranks, parts), parts / before
        found.pop(MICROBATCH, None)
        return found

    def op_cost(self, op: Op, chosen: Mapping[str, Option], settled: Mapping[str, Pattern]) -> Cost:
        """The op, and the conversions of its results along the `settled` axes."""
        gains = self.gains(op, chosen)
        if gains is None:
            return Cost(math.inf)
        shares = self.shares(op, chosen, gains)
        arithmetic, sizes, passes = self._facts(op)
        traffic = sum(size * share for size, share in zip(sizes, shares, strict=True))
        compute = max(arithmetic / math.prod(gains.values()), traffic / self._bandwidth) * passes
        launches = passes * self.conditions.microbatches * self._hardware.kernel_overhead
        launches *= 1 if arithmetic or not self.conditions.is_fused else _UNFUSED
        between = activations = 0.0
        for axis, option in chosen.items():
            if option.exchanges:
                between += op.count * self._exchange(op, axis, shares)
        for value in self.outline.values_of[op.index]:
            share = shares[len(op.operands) + value.result]
            activations += share * self._saved_bytes(value)
            for axis, pattern in settled.items():
                source = pattern[op.index].results[value.result]
                size = share * (gains.get(axis, 1) if isinstance(source, Split) else 1)
                for form in dict.fromkeys(pattern[x.index].operands[i] for x, i in value.readers):
                    between += self.conversion(value, axis, source, form, size)
        return Cost(op.count * (compute + launches), between, activations=activations)

    def shares(
        self, op: Op, chosen: Mapping[str, Option], gains: Mapping[str, float]
    ) -> list[float]:
        """The part of each operand, and then of each result, that a rank has."""
        found = [1.0] * (len(op.operands) + len(results_of(op.node)))
        for axis, gain in gains.items():
            for index, is_split in enumerate(chosen[axis].is_split):
                found[index] /= gain if is_split else 1
        return found

    def conversion(self, value: Value, axis: str, source: Form, form: Form, share: float) -> float:
        """Seconds to give a reader this form, and to take its gradient back."""
        if source in (form, SHARED) or axis == MICROBATCH:
            return 0.0
        size, ranks = value.nbytes * share, self.sizes[axis]
        if isinstance(source, Split) and isinstance(form, Split):
            forward = backward = self._pass((axis,), size / ranks, True)
        else:
            is_split = isinstance(source, Split) or isinstance(form, Split)
            ring = self._pass((axis,), size if is_split else 2 * size)
            forward = ring if isinstance(source, Split | Partial) else 0.0
            backward = ring if form == SHARED or isinstance(form, Split) else 0.0
        again = self._is_recomputed(value.op)
        return value.count * (forward * (1 + again / 2) + backward * value.has_gradient)

    def weight_cost(
        self, op: Op, chosen: Mapping[str, Option], storage: Mapping[str, Storage]
    ) -> Cost:
        """The gathers, the gradient's reduction, the update, and all that they hold."""
        given = self.conditions
        share = 1 / math.prod((self.gains(op, chosen) or {}).values())
        fsdp, zero, copies = self.stored_axes(op, chosen, storage)
        stored, owned = (math.prod(self.sizes[x] for x in axes) for axes in (fsdp, fsdp + zero))
        size = nbytes(value_of(op.node)) * share
        used = share * min(value.nbytes for value in self.outline.values_of[op.index])
        is_staged = given.stages > 1
        rounds, is_layer = 1 if is_staged else given.microbatches, self._is_in_layer(op)
        each = 1 / _LEAVES_IN_BUCKET if given.overlaps and is_layer else 1
        uses = 1 + (not is_staged and is_layer)
        streamed = rounds * uses * self._ring(fsdp, used, each)
        last = late = compute = 0.0
        state = self._held(tuple(op.leaves)) * share / stored
        # A stage keeps its weights gathered. Otherwise a layer or two are whole at a time.
        whole = (op.count if is_staged else min(op.count, 2)) * bool(fsdp)
        state += whole * used
        if op.has_gradient:
            streamed += rounds * self._ring(fsdp, size, each)
            late = self._ring(zero, size / stored, each)
            last = late + self._ring(copies, 2 * size / owned, each)
            moments = self._held(tuple(op.mirrors)) * share / owned
            gradients = op.count * size / (stored if given.microbatches > 1 else owned)
            state += moments + gradients + whole * size
            bucketed = 4 * size / stored * bool(zero + copies)
            compute = (2 * moments + op.count * (7 * size / owned + bucketed)) / self._bandwidth
        copied = (rounds * uses * used + op.has_gradient * rounds * size) * bool(fsdp)
        compute += op.count * (2 * copied + rounds * (size + used) / stored) / self._bandwidth
        hidden = 0.0
        if given.overlaps and not is_staged:
            # Little runs beside the first gather and the last scatter, or beside the update.
            hidden = (1 if is_layer else 0.85) * (1 - min(self._hardware.link_load, 1))
        # Gradients that are reduced once have only the last backward pass to hide under.
        hideable = hidden * (streamed + last / rounds * 1.5)
        blocking = streamed + last + late - hidden * (streamed + last / rounds)
        return Cost(compute, 0.0, op.count * blocking, op.count * hideable, state / given.stages)

    def stored_axes(
        self, op: Op, chosen: Mapping[str, Option], storage: Mapping[str, Storage]
    ) -> list[tuple[str, ...]]:
        """Of the axes that share a weight: FSDP's, those that split its state, and the others."""
        fixed, leaf = self.outline.fixed, op.leaves[0]
        shared = [x for x in self.conditions.axes if x in chosen and SHARED in chosen[x].results]
        kinds = {axis: storage.get(axis, "replicated") for axis in shared}
        if leaf in fixed.fsdp or (leaf in fixed.specs and not any(fixed.specs[leaf].dims)):
            kinds = {x: "fsdp" if x in fixed.fsdp.get(leaf, ()) else "replicated" for x in shared}
        if op.mirrors and (given := fixed.fsdp.get(op.mirrors[0])):
            kinds |= {x: "zero" for x in shared if x in given and kinds[x] != "fsdp"}
        return [tuple(x for x in shared if kinds[x] == k) for k in ("fsdp", "zero", "replicated")]

    def _is_recomputed(self, op: Op) -> bool:
        request = self.conditions.recomputation
        is_kept = not request or (request.keeps_matmuls and kinds.is_matmul(op.node))
        return not is_kept and bool(origin_of(op.node).layer)

    def _is_in_layer(self, op: Op) -> bool:
        return op.count > 1 or bool(indexed_prefixes(self.outline.signature.paths[op.leaves[0]]))

    def _find_facts(self, op: Op) -> tuple[float, list[float], float]:
        """Its arithmetic's seconds, each tensor's traffic, and how often a step pays them."""
        node, given, hardware = op.node, self.conditions, self._hardware
        sizes = [float(nbytes(x)) for x in (*map(value_of, operands_of(node)), *results_of(node))]
        again = self._is_recomputed(op)
        if op.leaves or node.target is TAG or node.target in kinds.VIEWS:
            return 0.0, [size * 1e-3 for size in sizes], 1.0  # Enough to prefer a split.
        if attention.is_attention(node):
            return attention.seconds(node, hardware, 1.0), sizes, 1 + again + 2.5 * op.has_gradient
        if kinds.is_matmul(node):
            gradients = min(sum(bool(x and x.op.has_gradient) for x in op.operands), 2)
            for index, operand in enumerate(op.operands):
                sizes[index] *= given.microbatches if operand and operand.op.from_weights else 1
            return costs.matmul_seconds(node, hardware), sizes, 1 + again + gradients
        share = _UNFUSED if given.is_fused else 1
        return 0.0, [size * share for size in sizes], 1 + again + 2 * op.has_gradient

    def _saved_bytes(self, value: Value) -> float:
        given, node = self.conditions, value.op.node
        count = float(value.saved)
        if given.recomputation and given.recomputation.keeps_matmuls and kinds.is_matmul(node):
            count = value.count
        if given.is_fused and not kinds.is_matmul(node):
            count *= _UNFUSED
        if self._is_recomputed(value.op):
            count = value.passed_on + count / value.op.count
        return count * value.nbytes / given.microbatches

    def _exchange(self, op: Op, axis: str, shares: Sequence[float]) -> float:
        """Seconds for the tokens that attention or experts move along the axis."""
        sizes = [
            nbytes(value_of(x)) * y for x, y in zip(operands_of(op.node), shares, strict=False)
        ]
        ranks, again = self.sizes[axis], self._is_recomputed(op)
        passes = 1 + again + op.has_gradient
        if attention.is_attention(op.node):
            queries, keys = sizes[0], sizes[1] + sizes[2]
            gathered = self._pass((axis,), keys * ranks) * 1.5
            if value_of(operands_of(op.node)[0]).shape[2] % ranks:
                return passes * gathered
            return passes * min(gathered, 4 * self._pass((axis,), (2 * queries + keys) / 4, True))
        if self.outline.fixed.dispatch == "static":
            return passes * 2 * self._pass((axis,), sizes[0] * ranks)
        choices = value_of(operands_of(op.node)[1]).shape[-1]
        return passes * 2 * self._pass((axis,), sizes[0] * min(choices, ranks), True)

    def _pass(self, axes: tuple[str, ...], size: float, is_direct: bool = False) -> float:
        """An activation's collective, once for each microbatch, with the copies around it."""
        messages = self.conditions.microbatches
        return self._ring(axes, size, messages, is_direct) + size / self._bandwidth

    def _ring(
        self, axes: tuple[str, ...], size: float, messages: float, is_direct: bool = False
    ) -> float:
        if not axes:
            return 0.0
        latency, seconds_a_byte = self._route(axes, is_direct)
        return messages * latency + size * seconds_a_byte

    def _find_route(self, axes: tuple[str, ...], is_direct: bool) -> tuple[float, float]:
        latency, rate = costs.route(self.conditions.mesh, axes, None, is_direct, self._hardware)
        ranks = math.prod(self.sizes[axis] for axis in axes)
        return latency, (ranks - 1) / ranks / rate
