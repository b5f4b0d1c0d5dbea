"""Leaves a CPU's max pooling to ATen, whose channels-last kernels beat Inductor's scalar loops."""

import functools
from typing import Any

import torch
from torch import Tensor

from fntrainer.ir import kinds
from fntrainer.ir.primitives import Codegen, primitive

aten = torch.ops.aten

_FORWARD = aten.max_pool2d_with_indices.default
_BACKWARD = aten.max_pool2d_with_indices_backward.default
_WINDOW = "int[] size, int[] stride, int[] padding, int[] dilation, bool ceil_mode"
_SCHEMAS = {
    _FORWARD: f"max_pool(Tensor x, {_WINDOW}) -> (Tensor, Tensor)",
    _BACKWARD: f"max_pool_backward(Tensor grad, Tensor x, {_WINDOW}, Tensor indices) -> Tensor",
}
_CALLS = {op: primitive(schema, op, op, codegen=Codegen.CALL) for op, schema in _SCHEMAS.items()}


def preferred_in(decompositions: dict[Any, Any]) -> dict[Any, Any]:
    def pool(op: Any, first: Tensor, *args: Any, **kwargs: Any) -> Any:
        if kinds.suits_channels_last(first):
            return _CALLS[op](*kinds.named_arguments(op, (first, *args), kwargs).values())
        usual = decompositions.get(op)
        return usual(first, *args, **kwargs) if usual else NotImplemented

    return decompositions | {op: functools.partial(pool, op) for op in _CALLS}
