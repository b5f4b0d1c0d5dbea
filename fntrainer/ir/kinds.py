"""The kinds of op that passes tell apart."""

import functools
import operator
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import Target

from fntrainer import _torch, tree
from fntrainer.ir.effects import CHECK, PRINT
from fntrainer.ir.registry import traits_of
from fntrainer.ir.values import Args, Kwargs, is_dynamic, value_of

aten = torch.ops.aten

VIEWS = {aten.reshape.default, aten.permute.default, aten.expand.default, aten.slice.Tensor}
FACTORIES = {aten.full.default, aten.arange.start_step}
_FREE = set(map(id, VIEWS | FACTORIES))  # An operator's own hash is a call into Python.
_CHECKS = {aten._assert_async.default, aten._assert_async.msg, aten._linalg_check_errors.default}
_CHECKS |= {CHECK, PRINT}
_ON_IMAGES = {
    aten.convolution.default,
    aten.convolution_backward.default,
    aten.max_pool2d_with_indices.default,
    aten.max_pool2d_with_indices_backward.default,
}
_UNTAGGED_POINTWISE = {
    aten._to_copy.default,
    aten.floor_divide.default,
    aten.floor_divide.Scalar,
}


@functools.cache
def is_pointwise(target: Target) -> bool:
    return target in _UNTAGGED_POINTWISE or torch.Tag.pointwise in getattr(target, "tags", ())


def is_matmul(node: Node) -> bool:
    """Whether arithmetic outweighs memory traffic: convolutions, attention and experts count."""
    return traits_of(node.target).flops is not None


def prefers_channels_last(node: Node) -> bool:
    """Whether it is a CPU's convolution or pooling of images, which is fastest that way."""
    is_on_images = node.target in _ON_IMAGES and not is_dynamic(node)
    return is_on_images and suits_channels_last(value_of(node.all_input_nodes[0]))


def suits_channels_last(x: torch.Tensor) -> bool:
    return x.is_cpu and x.ndim == 4 and x.dtype in (torch.float32, torch.bfloat16)


def is_ragged(node: Node) -> bool:
    return traits_of(node.target).ragged


def is_random(target: Target) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(target, "tags", ())


@functools.cache
def is_mutating(target: Target) -> bool:
    return isinstance(target, _torch.OpOverload) and _torch.schema(target).is_mutable


def is_check(node: Node) -> bool:
    """Whether the node is there only to raise or print, so that having no user is no fault."""
    return node.target in _CHECKS


def is_item(node: Node) -> bool:
    """Whether the node picks one result of an op that has several."""
    return node.target is operator.getitem


def is_tuple(node: Node) -> bool:
    """Whether the op has several results."""
    return isinstance(value_of(node), tuple | list)


def is_cast(node: Node) -> bool:
    """Whether the node only turns one floating-point dtype into another."""
    if node.target is not aten._to_copy.default or "device" in node.kwargs or is_dynamic(node):
        return False
    return all(value_of(x).is_floating_point() for x in (node, *node.all_input_nodes))


def is_view_or_factory(node: Node) -> bool:
    """Whether the node is free to compute, and so is repeated in each region that uses it."""
    return id(node.target) in _FREE and not is_dynamic(node)


def named_arguments(op: Target, args: Args, kwargs: Kwargs) -> dict[str, Any]:
    """An op's arguments by their names in its schema, defaults included."""
    declared = _torch.schema(op).arguments
    named = {argument.name: argument.default_value for argument in declared}
    if isinstance(named.get("dtype"), int):  # A schema gives a default dtype as its number.
        named["dtype"] = None
    return named | dict(zip(named, args, strict=False)) | dict(kwargs)


def draws(op: Target, args: Args, kwargs: Kwargs) -> bool:
    """Whether this call uses torch's generator. Some ops do so only with dropout switched on."""
    if not is_random(op):
        return False
    given = named_arguments(op, args, kwargs)
    off = given.get("dropout_p") == 0 or False in (given.get("train"), given.get("training"))
    return not off


def written_tensors(op: Target, args: Args, kwargs: Kwargs) -> list[Any]:
    if op is aten.native_batch_norm.default:  # It does not declare that it writes its statistics.
        return [statistic for statistic in args[3:5] if args[5] and statistic is not None]
    if not is_mutating(op):
        return []
    given = named_arguments(op, args, kwargs)
    declared = _torch.schema(op).arguments
    return tree.leaves([given[a.name] for a in declared if a.alias_info and a.alias_info.is_write])


def picks_indices(op: Node) -> bool:
    """Whether it makes indices of real numbers, as top-k does. Rounding could flip a second run."""
    if not any(_is_real(value_of(x)) for x in op.all_input_nodes):
        return False
    results = (x for x in tree.leaves(value_of(op)) if not _is_real(x))
    return any(x.dtype.itemsize > 1 for x in results)


def _is_real(value: object) -> bool:
    dtypes = (getattr(x, "dtype", None) for x in tree.leaves(value))
    return any(dtype and (dtype.is_floating_point or dtype.is_complex) for dtype in dtypes)
