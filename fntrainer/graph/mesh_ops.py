"""The ops by which a rank's graph meets other ranks and other microbatches.

None has a kernel: lowering turns each into an instruction or an input. `axes` is comma-separated.
"""

from typing import Any, NoReturn

import torch
from torch import Tensor

from fntrainer.graph.primitives import empty_like_first, primitive

MICROBATCH = "<microbatch>"


def _no_kernel(*_: Any) -> NoReturn:
    raise AssertionError("only an executor can run this op")


def _stacked(x: Tensor, _: Any, count: int) -> Tensor:
    return x.new_empty(count, *x.shape)


def _op(schema: str, fake: Any) -> Any:
    return primitive(f"{schema} -> Tensor", _no_kernel, fake)


# The index along an axis, or of the microbatch. `like` gives only the device.
COORDINATE = _op(
    "coordinate(Tensor like, str axis)", lambda like, _: like.new_empty((), dtype=torch.int64)
)
ALL_GATHER = _op("all_gather(Tensor x, str axes, int count)", _stacked)
ALL_REDUCE = _op("all_reduce(Tensor x, str axes, str reduction)", empty_like_first)
ALL_TO_ALL = _op("all_to_all(Tensor x, str axes)", empty_like_first)
REDUCE_SCATTER = _op(
    "reduce_scatter(Tensor x, str axes, str reduction)", lambda x, *_: x.new_empty(x.shape[1:])
)
COLLECTIVES = {
    ALL_GATHER: "all_gather",
    ALL_REDUCE: "all_reduce",
    ALL_TO_ALL: "all_to_all",
    REDUCE_SCATTER: "reduce_scatter",
}

# Over microbatches, these are the all-reduce and the all-gather.
ACCUMULATE = _op("accumulate(Tensor x, str reduction)", empty_like_first)
COLLECT = _op("collect(Tensor x, Tensor index, int count)", _stacked)
CARRIES = {ACCUMULATE, COLLECT}
