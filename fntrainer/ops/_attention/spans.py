"""Any described mask, as one range of keys for each query.

With tokens sorted by document and padded keys moved last, the keys that a query sees are adjacent.
Neither end of the range ever moves back from one query to the next.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fntrainer.ops._attention.mask import Mask

_UNLIMITED = 2**40


class Spans(NamedTuple):
    """Sorted query `i` sees the sorted keys from `first[:, i]` up to, but not at, `end[:, i]`.

    Each is [batch, seq], or [1, seq] for all rows. An order is None where nothing moves.
    """

    first: Tensor
    end: Tensor
    query_order: Tensor | None = None
    key_order: Tensor | None = None


def spans_of(mask: Mask, queries: int, keys: int, device: torch.device) -> Spans:
    positions = mask.positions(torch.arange(queries, device=device))[None]
    reach = _UNLIMITED if mask.window is None else mask.window
    first = (positions - reach + 1).clamp(0, keys)
    end = (positions + (1 if mask.causal else reach)).clamp(0, keys)
    if mask.segment_ids is None and mask.key_mask is None:
        return Spans(first, end)
    # Each document gets a stretch of one number line, on which its keys lie at their positions.
    places, query_order = torch.arange(keys, device=device), None
    if mask.segment_ids is not None:
        origins = _first_occurrences(mask.segment_ids) * (keys + 1)
        places = places + origins
        own, query_order = origins[:, positions[0].clamp(max=keys - 1)].sort(dim=1, stable=True)
        first, end = (own + x[0][query_order] for x in (first, end))
    if mask.key_mask is not None:
        places = torch.where(mask.key_mask, places, (keys + 1) ** 2)
    places, key_order = places.sort(dim=1, stable=True)
    first, end = (
        torch.searchsorted(places, x.expand(len(places), -1).contiguous()) for x in (first, end)
    )
    return Spans(first, end, query_order, key_order)


def sort_tokens(order: Tensor | None, *tensors: Tensor) -> tuple[Tensor, ...]:
    """Each [batch, seq, ...], with each row's tokens in `order`."""
    if order is None:
        return tensors
    rows = torch.arange(len(order), device=order.device)[:, None]
    flat = (order + rows * order.shape[1]).flatten()
    return tuple(x.flatten(0, 1).index_select(0, flat).view(x.shape) for x in tensors)


def unsort_tokens(order: Tensor | None, *tensors: Tensor) -> tuple[Tensor, ...]:
    """It gathers, which compiled code does as the next kernel loads."""
    if order is None:
        return tensors
    places = torch.arange(order.shape[1], device=order.device).expand_as(order)
    return sort_tokens(order.scatter(1, order, places), *tensors)


def _first_occurrences(ids: Tensor) -> Tensor:
    """For each token, where its id first occurs. Sorting by that leaves runs in their places."""
    ids = (ids if ids.is_floating_point() else ids.long()).contiguous()
    ordered, order = ids.sort(dim=1, stable=True)
    return order.gather(1, torch.searchsorted(ordered, ids))
