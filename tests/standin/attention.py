"""CUDA's attention kernels, with the argument checks of ATen's real ones.

Operands are [batch, heads, seq, dim], but [tokens, heads, dim] for variable-length flash.
"""

import itertools
import math

import torch
from torch.nn.attention import SDPBackend

from standin.stream import launch

noise = 0.0  # Relative, on the query gradient. See `standin.attention_noise`.
generator = torch.Generator().manual_seed(0)
_HALVES = (torch.float16, torch.bfloat16)
_LSE_ALIGNMENT = 32


def flash(q, k, v, dropout=0.0, causal=False, debug=False, *, scale=None):
    _check_flash(q, k, v, dropout)
    out, lse = torch.empty_like(q), q.new_empty(q.shape[:3], dtype=torch.float32)
    # Flash aligns the causal diagonal with the last key.
    diagonal = k.shape[2] - q.shape[2] if causal else None
    launch("flash", _forward, out, lse, q, k, v, None, diagonal, scale)
    seed, offset = (q.new_empty(shape, dtype=torch.uint64) for shape in (2, ()))
    return out, lse, None, None, q.shape[2], k.shape[2], seed, offset, q.new_empty(0)


def flash_backward(
    grad, q, k, v, out, lse, q_starts, k_starts, max_q, max_k, dropout, causal, *rng, scale=None
):
    _check_flash(q, k, v, dropout, grad, out)
    _require(q_starts is None and k_starts is None, "whole rows take no cumulative lengths")
    _require(lse.is_contiguous() and lse.dtype == torch.float32, "lse must be dense float32")
    _require(lse.shape == q.shape[:3], "lse must be [batch, heads, seq]")
    _require(rng[0].is_cuda, "the generator's state must be on the device")
    grads = tuple(map(torch.empty_like, (q, k, v)))
    diagonal = k.shape[2] - q.shape[2] if causal else None
    launch("flash_backward", _backward, grads, grad, q, k, v, out, lse, None, diagonal, scale)
    return grads


def varlen(q, k, v, q_starts, k_starts, max_q, max_k, dropout, causal, debug, **options):
    segments = _check_varlen(q, k, v, q_starts, k_starts, max_q, max_k, dropout, causal, options)
    out, lse = torch.empty_like(q), q.new_empty(q.shape[1], len(q), dtype=torch.float32)
    launch("varlen", _varlen_forward, out, lse, q, k, v, segments, options.get("scale"))
    rng_state, unused = (q.new_empty(shape, dtype=torch.uint64) for shape in (2, ()))
    return out, lse, rng_state, unused, q.new_empty(0)


def varlen_backward(grad, q, k, v, out, lse, *layout, **options):
    *layout, rng_state, _ = layout
    segments = _check_varlen(q, k, v, *layout, options, grad, out)
    _require(lse.is_contiguous() and lse.dtype == torch.float32, "lse must be dense float32")
    _require(lse.shape == (q.shape[1], len(q)), "lse must be [heads, tokens]")
    _require(rng_state.is_cuda, "the generator's state must be on the device")
    grads, scale = tuple(map(torch.empty_like, (q, k, v))), options.get("scale")
    launch("varlen_backward", _varlen_backward, grads, grad, q, k, v, out, lse, segments, scale)
    return grads


def choice(q, k, v, bias=None, dropout=0.0, causal=False, *, scale=None, enable_gqa=False):
    """SDPA's order on an H100 with a recent cuDNN."""
    is_grouped, is_half = q.shape[1] != k.shape[1], q.dtype in _HALVES and bias is None
    if torch.backends.cuda.cudnn_sdp_enabled() and is_half and (enable_gqa or not is_grouped):
        is_allowed = not torch.are_deterministic_algorithms_enabled() and k.shape[2] > 1
        if is_allowed and q.shape[3] <= (128 if q.requires_grad else 256):
            return SDPBackend.CUDNN_ATTENTION.value
    if torch.backends.cuda.flash_sdp_enabled() and is_half:
        return SDPBackend.FLASH_ATTENTION.value
    _require(torch.backends.cuda.math_sdp_enabled(), "No available kernel. Aborting execution.")
    return SDPBackend.MATH.value


def cudnn(q, k, v, bias, wants_lse, dropout=0.0, causal=False, debug=False, *, scale=None):
    _check_cudnn(q, k, v, bias, dropout)
    _require(wants_lse, "the stand-in always computes the log-sum-exp")
    out, lse = torch.empty_like(q), q.new_empty(*q.shape[:3], 1, dtype=torch.float32)
    launch("cudnn", _forward, out, lse[..., 0], q, k, v, None, 0 if causal else None, scale)
    seed, offset = (q.new_empty((), dtype=torch.int64) for _ in range(2))
    return out, lse, None, None, q.shape[2], k.shape[2], seed, offset, None


def cudnn_backward(grad, q, k, v, out, lse, seed, offset, bias, *rest, scale=None):
    q_starts, k_starts, max_q, max_k, dropout, causal = rest
    _check_cudnn(q, k, v, bias, dropout, grad, out)
    _require(q.shape[3] <= 128, "cuDNN's backward takes head sizes up to 128")
    _require(q_starts is None and k_starts is None, "whole rows take no cumulative lengths")
    _require((max_q, max_k) == (q.shape[2], k.shape[2]), "max_q and max_k must be the lengths")
    _require(grad.stride() == out.stride(), "grad_output must have the strides of the output")
    _require(lse.is_contiguous() and lse.dtype == torch.float32, "lse must be dense float32")
    _require(lse.shape == (*q.shape[:3], 1), "lse must be [batch, heads, seq, 1]")
    _require(seed.is_cuda and offset.is_cuda, "the seed and offset must be on the device")
    grads, diagonal = tuple(map(torch.empty_like, (q, k, v))), 0 if causal else None
    operands = grad, q, k, v, out, lse[..., 0]
    launch("cudnn_backward", _backward, grads, *operands, None, diagonal, scale)
    return grads


def efficient(q, k, v, bias, wants_lse, dropout=0.0, causal=False, *, scale=None):
    _check_efficient(q, k, v, bias, dropout)
    rows = q.shape[2] + -q.shape[2] % _LSE_ALIGNMENT
    out, lse = _empty_like(q, v.shape[3]), q.new_empty(*q.shape[:2], rows, dtype=torch.float32)
    launch("efficient", _forward, out, lse, q, k, v, bias, 0 if causal else None, scale)
    return out, lse, torch.empty((), dtype=torch.int64), torch.empty((), dtype=torch.int64)


def efficient_backward(
    grad, q, k, v, bias, out, lse, seed, offset, dropout, wanted, causal=False, *, scale=None
):
    _check_efficient(q, k, v, bias, dropout, grad, out)
    _require(not wanted[3], "the stand-in has no gradient for the bias")
    _require(out.stride(2) == out.shape[1] * out.shape[3], "out must be dense as [b, seq, h, dim]")
    aligned = lse.shape[2] % _LSE_ALIGNMENT == 0 and lse.stride(2) == 1 and lse.stride(1) % 8 == 0
    _require(aligned, "LSE is not correctly aligned")
    grads, diagonal = tuple(map(_empty_like, (q, k, v))), 0 if causal else None
    launch("efficient_backward", _backward, grads, grad, q, k, v, out, lse, bias, diagonal, scale)
    return *grads, None


def _require(condition, message):
    if not condition:
        raise RuntimeError(message)


def _check_operands(q, operands, dropout):
    _require(not dropout, "the stand-in has no attention dropout")
    for x in (q, *operands):
        _require(x.device == q.device, "Expected all tensors to be on the same device")
        _require(x.dtype == q.dtype, "query, key and value must have the same dtype")
        _require(x.stride(3) == 1, "Input tensor must have contiguous last dimension")
        _require(x.shape[3] * x.itemsize % 16 == 0, "head_size must be a multiple of 16 bytes")


def _check_flash(q, k, v, dropout, *others):
    _require(q.dtype in _HALVES, "FlashAttention only support fp16 and bf16 data type")
    _check_operands(q, (k, v, *others), dropout)
    _require(q.shape[1] % k.shape[1] == 0, "key heads must divide query heads")
    _require(q.shape[3] == v.shape[3] <= 256, "head sizes must be equal, and at most 256")


def _check_cudnn(q, k, v, bias, dropout, *others):
    _require(bias is None, "the stand-in's cuDNN takes no bias, with which the real one gave NaN")
    _check_flash(q, k, v, dropout, *others)


def _check_varlen(q, k, v, q_starts, k_starts, max_q, max_k, dropout, causal, options, *others):
    """Returns the arguments of `_segments`."""
    _require(q.ndim == k.ndim == v.ndim == 3, "the stand-in takes only [tokens, heads, dim] here")
    _check_flash(*map(_as_row, (q, k, v)), dropout, *map(_as_row, others))
    for starts in (q_starts, k_starts):
        _require(starts.dtype == torch.int32, "cu_seqlens must have dtype int32")
        _require(starts.device == q.device, "cu_seqlens must be on the operands' device")
        _require(starts.is_contiguous(), "cu_seqlens must be contiguous")
    _require(q_starts.shape == k_starts.shape and len(q_starts) > 1, "batch size must be positive")
    _require(max_q > 1, "with max_q of 1, flash assumes that every segment has one query")
    left, right = (options.get(f"window_size_{side}") for side in ("left", "right"))
    return q_starts, k_starts, max_q, max_k, left, 0 if causal else right


def _check_efficient(q, k, v, bias, dropout, *others):
    _require(q.dtype in (*_HALVES, torch.float32), "cutlassF: no kernel found to launch!")
    _check_operands(q, (k, v, *others), dropout)
    _require(q.shape[1] == k.shape[1], "query and key must have the same number of heads")
    if bias is not None:
        _require(bias.device == q.device, "Expected all tensors to be on the same device")
        _require(bias.dtype == q.dtype, "invalid dtype for bias - should match query's dtype")
        _require(bias.shape == (*q.shape[:3], k.shape[2]), "attn_bias: wrong shape")
        strides = [bias.stride(dim) for dim in range(3) if bias.shape[dim] > 1]
        aligned = bias.stride(3) == 1 and all(n * bias.itemsize % 16 == 0 for n in strides)
        _require(aligned, f"attn_bias is not correctly aligned: {bias.stride()}")


def _empty_like(x, width=None):
    """The memory-efficient kernels write [batch, seq, heads, dim]."""
    batch, heads, seq, dim = x.shape
    return x.new_empty(batch, seq, heads, width or dim).transpose(1, 2)


def _per_query_head(x, q):
    return x.float().repeat_interleave(q.shape[1] // x.shape[1], 1)


def _scores(q, k, bias, diagonal, scale):
    scores = q.float() @ _per_query_head(k, q).mT * _scale(q, scale)
    scores = scores if bias is None else scores + bias
    if diagonal is None:
        return scores
    hidden = torch.ones(scores.shape[2:], dtype=torch.bool).triu(diagonal + 1)
    return scores.masked_fill(hidden, -math.inf)


def _scale(q, scale):
    return q.shape[3] ** -0.5 if scale is None else scale


def _forward(out, lse, q, k, v, bias, diagonal, scale):
    scores = _scores(q, k, bias, diagonal, scale)
    out.copy_(torch.ops.aten._safe_softmax(scores, -1) @ _per_query_head(v, q))
    lse.fill_(math.inf)[..., : q.shape[2]] = scores.logsumexp(-1)


def _backward(grads, grad, q, k, v, out, lse, bias, diagonal, scale):
    scores, grad = _scores(q, k, bias, diagonal, scale), grad.float()
    weights = (scores - lse[..., : q.shape[2], None]).exp().masked_fill(scores == -math.inf, 0)
    grad_weights = grad @ _per_query_head(v, q).mT
    grad_scores = weights * (grad_weights - (grad * out).sum(-1, True)) * _scale(q, scale)
    grad_q = grad_scores @ _per_query_head(k, q)
    grads[0].copy_(grad_q * (1 + noise * torch.randn(grad_q.shape, generator=generator)))
    for target, wide in zip(
        grads[1:], (grad_scores.mT @ q.float(), weights.mT @ grad), strict=True
    ):
        target.copy_(wide.unflatten(1, (k.shape[1], q.shape[1] // k.shape[1])).sum(2))


def _as_row(x):
    return x.transpose(0, 1)[None]


def _segments(q_starts, k_starts, max_q, max_k, left, right):
    """Each one's queries, keys and bias. A token in none stays unwritten, as on a GPU."""
    bounds = zip(*(itertools.pairwise(x.tolist()) for x in (q_starts, k_starts)), strict=True)
    for queries, keys in bounds:
        rows, columns = queries[1] - queries[0], keys[1] - keys[0]
        _require(0 <= rows <= max_q and 0 <= columns <= max_k, "CUDA error: illegal memory access")
        # The last query is aligned with the last key.
        ahead = torch.arange(columns) - torch.arange(rows)[:, None] - (columns - rows)
        bias = torch.zeros(rows, columns)
        for reach, distance in ((left, -ahead), (right, ahead)):
            if reach is not None and reach >= 0:
                bias.masked_fill_(distance > reach, -math.inf)
        yield slice(*queries), slice(*keys), bias


def _varlen_forward(out, lse, q, k, v, segments, scale):
    for rows, columns, bias in _segments(*segments):
        qkv = map(_as_row, (q[rows], k[columns], v[columns]))
        _forward(_as_row(out[rows]), lse[None, :, rows], *qkv, bias, None, scale)
        lse[:, rows].nan_to_num_(math.nan, math.inf, math.inf)


def _varlen_backward(grads, grad, q, k, v, out, lse, segments, scale):
    for rows, columns, bias in _segments(*segments):
        parts = (rows, columns, columns)
        targets = [_as_row(x[part]) for x, part in zip(grads, parts, strict=True)]
        operands = map(_as_row, (grad[rows], q[rows], k[columns], v[columns], out[rows]))
        _backward(targets, *operands, lse[None, :, rows], bias, None, scale)


KERNELS = {
    "_fused_sdp_choice": choice,
    "_flash_attention_forward": varlen,
    "_flash_attention_backward": varlen_backward,
    "_scaled_dot_product_cudnn_attention": cudnn,
    "_scaled_dot_product_cudnn_attention_backward": cudnn_backward,
    "_scaled_dot_product_flash_attention": flash,
    "_scaled_dot_product_flash_attention_backward": flash_backward,
    "_scaled_dot_product_efficient_attention": efficient,
    "_scaled_dot_product_efficient_attention_backward": efficient_backward,
}
