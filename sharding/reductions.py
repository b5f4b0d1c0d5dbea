"""The ways in which partial results combine."""

import math
from collections.abc import Callable

import torch

COMBINE: dict[str, Callable[..., torch.Tensor]] = {
    "sum": torch.add,
    "max": torch.maximum,
    "min": torch.minimum,
}


def identity(reduction: str, dtype: torch.dtype) -> bool | int | float:
    """The value that leaves the other operand unchanged."""
    if dtype == torch.bool:
        return reduction == "min"
    if reduction == "sum":
        return 0
    if dtype.is_floating_point:
        return math.inf if reduction == "min" else -math.inf
    return torch.iinfo(dtype).max if reduction == "min" else torch.iinfo(dtype).min
