"""CUDA's variable-length flash attention, for documents, windows, offsets and padding.

The kernel takes the batch as one row of segments, and aligns each segment's last query with its
last key. It leaves a token that is in no segment unwritten, so here every token is in one, if only
with nothing to see or be seen by. The number of segments is fixed, and the host reads nothing.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fntrainer.ir.primitives import Codegen, primitive
from fntrainer.ops._attention import triton_launch
from fntrainer.ops._attention.mask import Mask
from fntrainer.ops._attention.spans import sort_tokens, unsort_tokens

aten = torch.ops.aten


class _Segments(NamedTuple):
    """Where each segment ends in its row, [batch, segments]."""

    queries: Tensor
    keys: Tensor


def forward(q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Mask) -> tuple[Tensor, Tensor]:
    return _flash(q, k, v, scale, mask, _documents(mask, q, k))


def backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    scale: float,
    mask: Mask,
) -> tuple[Tensor, ...]:
    return _flash_backward(grad, q, k, v, out, lse, scale, mask, _documents(mask, q, k))


def padded_forward(q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Mask) -> tuple[Tensor, ...]:
    """Real tokens go first. Under `causal` a padded query still sees the real keys before it.

    No segment can say that, so those queries go to the Triton kernel, which skips the others.
    """
    query_order, key_order, segments = _real_tokens_first(mask, q)
    q, k, v = *sort_tokens(query_order, q), *sort_tokens(key_order, k, v)
    out, lse = _flash(q, k, v, scale, mask, segments)
    if mask.causal:
        rest = triton_launch.on_spans(q, k, v, scale, *_spans_of_padding(mask, key_order))
        out, lse = out + rest[0], lse + rest[1]
    return unsort_tokens(query_order, out, lse)


def padded_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    scale: float,
    mask: Mask,
) -> tuple[Tensor, ...]:
    query_order, key_order, segments = _real_tokens_first(mask, q)
    grad, q, out, lse = sort_tokens(query_order, grad, q, out, lse)
    k, v = sort_tokens(key_order, k, v)
    operands = grad, q, k, v, out, lse
    grads = _flash_backward(*operands, scale, mask, segments)
    if mask.causal:
        spans = _spans_of_padding(mask, key_order)
        rest = triton_launch.on_spans_backward(*operands, scale, *spans)
        grads = tuple(map(torch.add, grads, rest))
    return *unsort_tokens(query_order, grads[0]), *unsort_tokens(key_order, *grads[1:])


def _documents(mask: Mask, q: Tensor, k: Tensor) -> _Segments:
    (batch, queries), keys = q.shape[:2], k.shape[1]
    ends = torch.full((batch, 1), keys, device=q.device)
    if mask.segment_ids is not None and mask.max_documents is not None:
        ids = mask.segment_ids
        runs = F.pad((ids[:, 1:] != ids[:, :-1]).cumsum(1), (1, 0))
        later = torch.arange(1, min(mask.max_documents, keys), device=q.device).repeat(batch, 1)
        # The last segment ends with the row even if the promise is broken, so nothing overruns.
        ends = torch.cat([torch.searchsorted(runs, later), ends], 1)
    if queries == keys and not mask.is_offset:
        return _Segments(ends, ends)
    start = mask.positions(ends.new_zeros(()))
    query_ends = (ends - start).clamp(0, queries)
    key_ends = ends.minimum(start + queries) if mask.causal else ends
    # One more segment takes the keys after the last query, or the queries after the last key.
    return _Segments(F.pad(query_ends, (0, 1), value=queries), F.pad(key_ends, (0, 1), value=keys))


def _real_tokens_first(mask: Mask, q: Tensor) -> tuple[Tensor | None, Tensor, _Segments]:
    """The orders of queries and of keys, and segments: real tokens, other queries, other keys."""
    assert mask.key_mask is not None
    order = (~mask.key_mask).to(torch.uint8).argsort(dim=1, stable=True)
    real = mask.key_mask.sum(1, keepdim=True)
    queries, keys = torch.full_like(real, q.shape[1]), torch.full_like(real, order.shape[1])
    query_ends = torch.cat([real if mask.causal else queries, queries, queries], 1)
    segments = _Segments(query_ends, torch.cat([real, real, keys], 1))
    return order if mask.causal else None, order, segments


def _spans_of_padding(mask: Mask, order: Tensor) -> tuple[Tensor, Tensor]:
    assert mask.key_mask is not None
    end = mask.key_mask.cumsum(1).masked_fill(mask.key_mask, 0).gather(1, order)
    return torch.zeros_like(end), end


def _flash(
    q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Mask, segments: _Segments
) -> tuple[Tensor, Tensor]:
    out, lse = _FORWARD([q, k, v], _starts(segments, q, k), scale, mask.causal, mask.window)
    # Flash gives infinity for a query that sees nothing, where the other kernels give 0.
    return out, lse.masked_fill(lse.isinf(), 0).T.unflatten(0, q.shape[:2])


def _flash_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    scale: float,
    mask: Mask,
    segments: _Segments,
) -> tuple[Tensor, ...]:
    operands = [q, k, v, grad, out, lse.permute(2, 0, 1).contiguous().flatten(1)]
    return tuple(_BACKWARD(operands, _starts(segments, q, k), scale, mask.causal, mask.window))


def _starts(segments: _Segments, q: Tensor, k: Tensor) -> list[Tensor]:
    """The kernel's cumulative lengths, of queries and of keys."""

    def cumulative(ends: Tensor, length: int) -> Tensor:
        rows = torch.arange(len(ends), device=ends.device)[:, None]
        return F.pad((ends + rows * length).flatten(), (1, 0)).int()

    queries = cumulative(segments.queries, q.shape[1])
    is_shared = segments.keys is segments.queries
    return [queries, queries if is_shared else cumulative(segments.keys, k.shape[1])]


def _forward(
    operands: list[Tensor], starts: list[Tensor], scale: float, causal: bool, window: int | None
) -> tuple[Tensor, ...]:
    q, k, _ = operands
    out, lse, *_ = aten._flash_attention_forward(
        *map(_as_one_row, operands),
        *(*starts, q.shape[1], k.shape[1], 0.0, causal, False),
        scale=scale,
        **_window(causal, window),
    )
    return out.view(q.shape), lse.contiguous()


def _backward(
    operands: list[Tensor], starts: list[Tensor], scale: float, causal: bool, window: int | None
) -> tuple[Tensor, ...]:
    q, k, v, grad, out, lse = operands
    rng_state = q.new_empty(2, dtype=torch.uint64)  # Only dropout reads it.
    grads = aten._flash_attention_backward(
        *map(_as_one_row, (grad, q, k, v, out)),
        lse.contiguous(),
        *(*starts, q.shape[1], k.shape[1], 0.0, causal, rng_state, rng_state),
        scale=scale,
        **_window(causal, window),
    )
    return tuple(found.view(x.shape) for found, x in zip(grads, (q, k, v), strict=True))


def _as_one_row(x: Tensor) -> Tensor:
    return x.contiguous().flatten(0, 1)


def _window(causal: bool, window: int | None) -> dict[str, int]:
    if window is None:
        return {}
    return {"window_size_left": window - 1, "window_size_right": 0 if causal else window - 1}


def _empty_results(operands: list[Tensor], *_: object) -> tuple[Tensor, ...]:
    q = operands[0]
    return q.new_empty(q.shape), q.new_empty(q.shape[2], len(q) * q.shape[1], dtype=torch.float32)


_ARGUMENTS = "Tensor[] operands, Tensor[] starts, float scale, bool causal, int? window"
_FORWARD = primitive(
    f"varlen_attention({_ARGUMENTS}) -> (Tensor, Tensor)",
    _forward,
    _empty_results,
    codegen=Codegen.CALL,
)
_BACKWARD = primitive(
    f"varlen_attention_backward({_ARGUMENTS}) -> (Tensor, Tensor, Tensor)",
    _backward,
    triton_launch.empty_gradients,
    codegen=Codegen.CALL,
)
