"""The two ways for attention to cross a split sequence, as tensor code that the pass traces.

Each has `forward`, which returns the result and then what `backward` takes after the gradient and
the operands. `saved` makes the same from the op's own results, where forward was split otherwise.
The log-sum-exp is transposed to move between ranks, which puts its tokens where the others' are.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fntrainer.compiler.spmd.axes import SpaceAxis
from fntrainer.ops._attention.mask import Mask
from fntrainer.ops._attention.primitives import BACKWARD, FORWARD
from fntrainer.ops._attention.unfused import repeat_heads, sum_head_groups
from fntrainer.sharding.layout import REPLICATED, Partial, Split
from fntrainer.sharding.reshard import reshard, without_padding


@dataclass(frozen=True)
class Exchange:
    """`splits` has the sequence's split along each axis, in the order in which they were made."""

    splits: tuple[tuple[SpaceAxis, Split], ...]

    @property
    def ranks(self) -> int:
        return math.prod(axis.size for axis, _ in self.splits)


@dataclass(frozen=True)
class ByHeads(Exchange):
    """Ulysses: ranks trade their tokens of all heads for all tokens of some heads."""

    def key_heads(self, heads: int, key_heads: int) -> int:
        """How many there are once they are repeated to go with each rank's query heads."""
        return heads if heads % self.ranks else math.lcm(key_heads, self.ranks)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, *options: Any) -> tuple[Tensor, ...]:
        qkv = self._operands(q, k, v)
        out, lse = FORWARD(*qkv, *options)
        whole = self._to_tokens(out, q.shape[2]), self._to_tokens(lse.mT, q.shape[2]).mT
        return *whole, *qkv, out, lse

    def saved(self, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, *_: Any) -> Any:
        return *self._operands(q, k, v), self._to_heads(out), self._to_heads(lse.mT).mT

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, saved: list[Tensor], *options: Any
    ) -> tuple[Tensor, ...]:
        grad_q, *others = BACKWARD(self._to_heads(grad), *saved, *options)
        count = self.key_heads(q.shape[2], k.shape[2])
        grads = (sum_head_groups(self._to_tokens(x, count), k.shape[2]) for x in others)
        return self._to_tokens(grad_q, q.shape[2]), *grads

    def _operands(self, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
        count = self.key_heads(q.shape[2], k.shape[2])
        return [self._to_heads(x) for x in (q, repeat_heads(k, count), repeat_heads(v, count))]

    def _to_heads(self, x: Tensor) -> Tensor:
        x = _padded(x, 2, self.ranks)
        for axis, split in reversed(self.splits):
            x = reshard(x, split, Split(2, 1, axis.size), axis)
        return x

    def _to_tokens(self, x: Tensor, heads: int) -> Tensor:
        for axis, split in self.splits:
            x = reshard(x, Split(2, 1, axis.size), split, axis)
        return x[:, :, :heads]


@dataclass(frozen=True)
class ByGather(Exchange):
    """Every rank gathers the keys and values, and backward does so again rather than keep them.

    Under a causal mask later queries cost more. So rank r and rank `ranks - 1 - r` swap the second
    halves of their queries, which leaves every rank the same number of pairs.
    """

    def is_contiguous(self, tokens: int) -> bool:
        """Whether each rank's `tokens` are adjacent, so that an offset says where they lie."""
        for axis, split in reversed(self.splits):
            tokens = tokens // -(-split.size // axis.size) * split.size
        found = torch.arange(tokens)[None]
        for axis, split in self.splits:
            found = reshard(found, REPLICATED, split, _FirstRank(axis.name, axis.size))
        return bool((found.diff() == 1).all())

    @staticmethod
    def swaps(mask: Mask, tokens: int) -> bool:
        return mask.causal and tokens > 1 and (mask.window is None or mask.window > tokens)

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float, *fields: Any
    ) -> tuple[Tensor, ...]:
        mask, k, v = Mask(*fields), self._whole(k), self._whole(v)
        queries = self._pieces(self._zero_padding(q, k), mask)
        pairs = zip(queries, self._masks(mask, q, k), strict=True)
        outs, lses = zip(*(FORWARD(x, k, v, scale, *own) for x, own in pairs), strict=True)
        return self._joined(outs), self._joined([x.mT for x in lses]).mT, *queries, *outs, *lses

    def saved(self, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, *rest: Any) -> Any:
        masked = (self._zero_padding(x, self._whole(k)) for x in (q, out, lse.mT))
        queries, outs, lses = (self._pieces(x, Mask.among(rest)) for x in masked)
        return *queries, *outs, *(x.mT for x in lses)

    def backward(
        self,
        grad: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        saved: list[Tensor],
        scale: float,
        *fields: Any,
    ) -> tuple[Tensor, ...]:
        mask, k, v = Mask(*fields), self._whole(k), self._whole(v)
        grads, terms = self._pieces(self._zero_padding(grad, k), mask), []
        for index, own in enumerate(self._masks(mask, q, k)):
            queries, out, lse = saved[index :: len(grads)]
            terms.append(BACKWARD(grads[index], queries, k, v, out, lse, scale, *own))
        grad_q, *others = zip(*terms, strict=True)
        totals = (functools.reduce(torch.add, each) for each in others)
        return self._joined(grad_q), *map(self._scattered, totals)

    def _whole(self, x: Tensor) -> Tensor:
        for axis, split in reversed(self.splits):
            x = reshard(x, split, REPLICATED, axis)
        return x

    def _scattered(self, x: Tensor) -> Tensor:
        for axis, split in self.splits:
            x = reshard(x, Partial(), split, axis)
        return x

    def _zero_padding(self, x: Tensor, whole: Tensor) -> Tensor:
        if x.shape[1] * self.ranks == whole.shape[1]:
            return x
        is_real = torch.ones(1, whole.shape[1], dtype=torch.bool, device=x.device)
        for axis, split in self.splits:
            is_real = without_padding(reshard(is_real, REPLICATED, split, axis), split, axis, "sum")
        return x.masked_fill(~is_real.reshape(1, -1, *[1] * (x.ndim - 2)), 0)

    def _masks(self, mask: Mask, q: Tensor, k: Tensor) -> Iterator[Mask]:
        """One for each piece. Estimates see the busiest rank's offsets."""
        tokens, keys = q.shape[1], k.shape[1]
        pieces = [(0, keys - tokens, SpaceAxis)]
        if self.swaps(mask, tokens):
            middle, half = (keys - tokens) // 2, tokens // 2
            pieces = [(0, middle, SpaceAxis), (half, middle + half, _Opposite)]
        for first, offset, kind in pieces:
            positions = torch.arange(keys, device=q.device)[None]
            for axis, split in self.splits:
                positions = reshard(positions, REPLICATED, split, kind(axis.name, axis.size))
            shifted = mask._replace(shift=positions[0, first] - offset, offset=offset)
            yield shifted if mask.reads_positions else mask

    def _pieces(self, x: Tensor, mask: Mask) -> list[Tensor]:
        half = x.shape[1] // 2
        return [x[:, :half], self._swapped(x[:, half:])] if self.swaps(mask, x.shape[1]) else [x]

    def _joined(self, pieces: Sequence[Tensor]) -> Tensor:
        own, *others = pieces
        return torch.cat([own, *map(self._swapped, others)], 1) if others else own

    def _swapped(self, x: Tensor) -> Tensor:
        """The opposite rank's tensor. It is spread over all ranks, which each pass a part on."""
        tokens = x.shape[1]
        for axis, _ in self.splits:
            parts = _padded(x, 1, axis.size).unflatten(1, (axis.size, -1)).movedim(1, 0)
            parts = axis.all_to_all(axis.all_to_all(parts).flip(0))
            x = parts.movedim(0, 1).flatten(1, 2)[:, :tokens]
        return x


class _Opposite(SpaceAxis):
    def index(self, device: torch.device) -> Tensor:
        return self.size - 1 - super().index(device)


class _FirstRank(SpaceAxis):
    def index(self, device: torch.device) -> Tensor:
        return torch.zeros((), dtype=torch.int64, device=device)


def _padded(x: Tensor, dim: int, multiple: int) -> Tensor:
    extra = -x.shape[dim] % multiple
    return F.pad(x, (0, 0) * (x.ndim - 1 - dim) + (0, extra)) if extra else x
