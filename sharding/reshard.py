"""Changes a value's layout. This is ordinary tensor code, which the partitioner traces."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from fntrainer.sharding.layout import REPLICATED, Layout, Partial, Split
from fntrainer.sharding.reductions import identity


@dataclass(frozen=True)
class Axis(ABC):
    """One axis's collectives. Each stacks or splits a leading dimension of length `size`."""

    name: str
    size: int

    @abstractmethod
    def index(self, device: torch.device) -> Tensor: ...

    @abstractmethod
    def all_gather(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def all_reduce(self, x: Tensor, reduction: str) -> Tensor: ...

    @abstractmethod
    def reduce_scatter(self, x: Tensor, reduction: str) -> Tensor: ...

    @abstractmethod
    def all_to_all(self, x: Tensor) -> Tensor: ...


def reshard(x: Tensor, source: Layout, target: Layout, axis: Axis) -> Tensor:
    """This rank's part of the value in layout `target`, from its part in layout `source`."""
    if source == target:
        return x
    if isinstance(source, Partial):
        # Booleans travel as bytes, whose sum would be no boolean.
        is_or = x.dtype == torch.bool and source.reduction == "sum"
        reduction = "max" if is_or else source.reduction
        if isinstance(target, Split):
            return axis.reduce_scatter(_chunks(x, target, axis), reduction)
        return reshard(axis.all_reduce(x, reduction), REPLICATED, target, axis)
    if isinstance(source, Split):
        if isinstance(target, Split) and target.dim != source.dim:
            return _joined(axis.all_to_all(_chunks(x, target, axis)), source, axis)
        return reshard(_joined(axis.all_gather(x), source, axis), REPLICATED, target, axis)
    if isinstance(target, Split):
        # Padding repeats the last element, so that it is as valid an index or divisor as that is.
        picked = _positions(target, axis, x.device).clamp(max=target.size - 1)
        return _merged(
            _factored(x, target, target.size).index_select(target.dim + 1, picked), target
        )
    assert isinstance(target, Partial)
    return x.masked_fill(axis.index(x.device) != 0, identity(target.reduction, x.dtype))


def without_padding(x: Tensor, split: Split, axis: Axis, reduction: str) -> Tensor:
    """A local part whose padding adds nothing to a reduction."""
    padding = _positions(split, axis, x.device) >= split.size
    padding = padding.reshape(-1, *[1] * (x.ndim - split.dim))
    factored = _factored(x, split, _chunk(split, axis))
    return _merged(factored.masked_fill(padding, identity(reduction, x.dtype)), split)


def _chunk(split: Split, axis: Axis) -> int:
    return -(-split.size // axis.size)


def _positions(split: Split, axis: Axis, device: torch.device) -> Tensor:
    chunk = _chunk(split, axis)
    return axis.index(device) * chunk + torch.arange(chunk, device=device)


def _factored(x: Tensor, split: Split, size: int) -> Tensor:
    rest = x.shape[split.dim] // (split.outer * size)
    return torch.unflatten(x, split.dim, (split.outer, size, rest))


def _merged(x: Tensor, split: Split) -> Tensor:
    return x.flatten(split.dim, split.dim + 2)


def _chunks(x: Tensor, split: Split, axis: Axis) -> Tensor:
    """Every rank's part of a whole tensor, stacked."""
    chunk, middle = _chunk(split, axis), split.dim + 1
    x = _factored(x, split, split.size)
    if chunk * axis.size != split.size:
        positions = torch.arange(chunk * axis.size, device=x.device)
        x = x.index_select(middle, positions.clamp(max=split.size - 1))
    x = torch.unflatten(x, middle, (axis.size, chunk))
    return x.movedim(middle, 0).flatten(middle, middle + 2)


def _joined(parts: Tensor, split: Split, axis: Axis) -> Tensor:
    """The inverse of `_chunks`."""
    middle = split.dim + 1
    x = _factored(parts, Split(middle, split.outer, split.size), _chunk(split, axis))
    x = x.movedim(0, middle).flatten(middle, middle + 1)
    return _merged(x.narrow(middle, 0, split.size), split)
