"""The rules of ATen's ops. Pointwise ops and reshape need none; indexing has its own file."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.fx import Node

from fntrainer.sharding.rules import (
    LINEAR,
    RULES,
    SHAPE_ARGUMENTS,
    Factor,
    Rule,
    aligned,
    by_einsum,
    einsum,
    operands_of,
    pointwise,
    shapes_of,
)

aten = torch.ops.aten


def argument(node: Node, position: int, name: str, default: Any = None) -> Any:
    return node.args[position] if position < len(node.args) else node.kwargs.get(name, default)


def all_but(node: Node, whole: Iterable[int]) -> list[Factor]:
    """For an op that works along some dimensions, and may drop them: each of the others."""
    shapes = shapes_of(node)
    ndim = len(shapes[0])
    skipped = {dim % max(ndim, 1) for dim in whole}
    kept = [dim for dim in range(ndim) if dim not in skipped]
    factors = []
    for dim in kept:
        dims = [dim if len(shape) == ndim else kept.index(dim) for shape in shapes]
        if len({shape[d] for shape, d in zip(shapes, dims, strict=True)}) == 1:
            factors.append(aligned(shapes, dims))
    return factors


def _named_dims(node: Node, position: int, default: Any) -> list[int]:
    found = argument(node, position, "dim", default)
    if isinstance(found, int):
        return [found]
    return list(found or range(len(shapes_of(node)[0])))


def _along(position: int, default: Any = None) -> Rule:
    return lambda node: all_but(node, _named_dims(node, position, default))


def _reduction(kind: str) -> Rule:
    def rule(node: Node) -> list[Factor]:
        shapes, dims = shapes_of(node), _named_dims(node, 1, None)
        reduced = [
            aligned(shapes, [d % len(shapes[0]), None], reduction=kind) for d in dims if shapes[0]
        ]
        return all_but(node, dims) + reduced

    return rule


def _permute(node: Node) -> list[Factor]:
    return [Factor((old, new)) for new, old in enumerate(argument(node, 1, "dims"))]


def _factory(node: Node) -> list[Factor]:
    return [Factor((dim,)) for dim in range(len(shapes_of(node)[0]))]


def _pad(node: Node) -> list[Factor]:
    amounts = argument(node, 1, "pad")
    return all_but(node, (-1 - index // 2 for index, amount in enumerate(amounts) if amount))


def _repeat(node: Node) -> list[Factor]:
    old, new = shapes_of(node)
    extra = len(new) - len(old)
    return [Factor((dim, dim + extra)) for dim, size in enumerate(old) if size == new[dim + extra]]


def _leading(spare: Callable[[int], int]) -> Rule:
    """An op that treats its first dimensions as a batch, in every tensor."""

    def rule(node: Node) -> list[Factor]:
        shapes = shapes_of(node)
        return [aligned(shapes, [dim] * len(shapes)) for dim in range(spare(len(shapes[0])))]

    return rule


def _convolution(node: Node) -> list[Factor]:
    space = "_" * (len(shapes_of(node)[0]) - 2)
    plain = not argument(node, 6, "transposed") and argument(node, 8, "groups") == 1
    out = "o" if plain else "_"
    bias = f",{out}" * (len(operands_of(node)) - 2)
    return einsum(node, f"b_{space},{out}_{space}{bias}->b{out}{space}")


def _convolution_backward(node: Node) -> list[Factor]:
    shapes = shapes_of(node)
    return [aligned(shapes, [0, 0, None, 0 if shapes[3] else None, None, None])]


RULES[aten.mm.default] = by_einsum("ik,kj->ij")
RULES[aten.bmm.default] = by_einsum("bik,bkj->bij")
RULES[aten.view_as_real.default] = by_einsum("...->..._")
RULES[aten.view_as_complex.default] = by_einsum("..._->...")
RULES.update(
    {
        aten._to_copy.default: pointwise,
        aten.expand.default: pointwise,
        aten.floor_divide.default: pointwise,
        aten.floor_divide.Scalar: pointwise,
        aten._conj.default: pointwise,
        aten.full.default: _factory,
        aten.permute.default: _permute,
        aten.repeat.default: _repeat,
        aten.constant_pad_nd.default: _pad,
        aten.sum.dim_IntList: _reduction("sum"),
        aten.amax.default: _reduction("max"),
        aten.amin.default: _reduction("min"),
        aten.any.default: _reduction("max"),
        aten.any.dim: _reduction("max"),
        aten.any.dims: _reduction("max"),
        aten.slice.Tensor: _along(1, 0),
        aten.cat.default: _along(1, 0),
        aten.slice_scatter.default: _along(2, 0),
        aten.flip.default: _along(1),
        aten.cumsum.default: _along(1),
        aten.cumprod.default: _along(1),
        aten.logcumsumexp.default: _along(1),
        aten.prod.dim_int: _along(1),
        aten.argmax.default: _along(1),
        aten.argmin.default: _along(1),
        aten.max.dim: _along(1),
        aten.min.dim: _along(1),
        aten.cummax.default: _along(1),
        aten.sort.default: _along(1, -1),
        aten.sort.stable: _along(1, -1),
        aten.topk.default: _along(2, -1),
        aten.convolution.default: _convolution,
        aten.convolution_backward.default: _convolution_backward,
        aten.grid_sampler_2d.default: _leading(lambda _: 1),
        aten.im2col.default: _leading(lambda ndim: ndim - 3),
        aten.col2im.default: _leading(lambda ndim: ndim - 2),
    }
)
SHAPE_ARGUMENTS.update({aten.expand.default: 1, aten.full.default: 0})

for _space in (2, 3):
    for _name in (
        "max_pool{}d_with_indices",
        "avg_pool{}d",
        "_adaptive_avg_pool{}d",
        "adaptive_max_pool{}d",
    ):
        for _suffix in ("", "_backward"):
            _op = getattr(aten, _name.format(_space) + _suffix).default
            RULES[_op] = _leading(lambda ndim, space=_space: ndim - space)  # type: ignore[misc]
for _name in ("nearest1d", "nearest2d", "nearest3d", "linear1d", "bilinear2d", "bicubic2d"):
    RULES[getattr(aten, f"upsample_{_name}").default] = _leading(lambda _: 2)
    _op = getattr(aten, f"upsample_{_name}_backward").default
    RULES[_op], SHAPE_ARGUMENTS[_op] = _leading(lambda _: 2), 2

LINEAR.update(dict.fromkeys((aten.add.Tensor, aten.sub.Tensor, aten.cat.default), "all"))
LINEAR.update(dict.fromkeys((aten.mul.Tensor, aten.mul.Scalar), "any"))
for _op in (aten.div.Tensor, aten.div.Scalar, aten.neg.default, aten.sum.dim_IntList):
    LINEAR[_op] = "first"
for _op in (aten.reshape.default, aten.permute.default, aten.slice.Tensor):
    LINEAR[_op] = "first"
for _op in (aten.index_select.default, aten.constant_pad_nd.default, aten._to_copy.default):
    LINEAR[_op] = "first"
