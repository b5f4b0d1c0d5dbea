"""CUDA's kernel for any described mask: flash attention over spans, in Triton.

Flex attention would serve only under Inductor, and has no public backward op to call on its own.
"""

from typing import Any

import torch
from torch import Tensor

from fntrainer.ir.primitives import Codegen, primitive
from fntrainer.ops._attention.mask import Mask
from fntrainer.ops._attention.spans import sort_tokens, spans_of, unsort_tokens


def forward(q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Mask) -> tuple[Tensor, ...]:
    first, end, query_order, key_order = spans_of(mask, q.shape[1], k.shape[1], q.device)
    q, k, v = *sort_tokens(query_order, q), *sort_tokens(key_order, k, v)
    return unsort_tokens(query_order, *on_spans(q, k, v, scale, first, end))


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
    first, end, query_order, key_order = spans_of(mask, q.shape[1], k.shape[1], q.device)
    grad, q, out, lse = sort_tokens(query_order, grad, q, out, lse)
    k, v = sort_tokens(key_order, k, v)
    grad_q, *others = on_spans_backward(grad, q, k, v, out, lse, scale, first, end)
    return *unsort_tokens(query_order, grad_q), *unsort_tokens(key_order, *others)


def on_spans(
    q: Tensor, k: Tensor, v: Tensor, scale: float, first: Tensor, end: Tensor
) -> tuple[Tensor, ...]:
    return tuple(_FORWARD([q, k, v, *_for_each_row(q, first, end)], scale))


def on_spans_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    scale: float,
    first: Tensor,
    end: Tensor,
) -> tuple[Tensor, ...]:
    first, end = _for_each_row(q, first, end)
    # Spans only move forward, so the queries that see a key are adjacent too.
    keys = torch.arange(k.shape[1], dtype=torch.int32, device=k.device).repeat(len(k), 1)
    seen_by = (torch.searchsorted(x, keys, right=True, out_int32=True) for x in (end, first))
    return tuple(_BACKWARD([q, k, v, first, end, grad, out, lse.contiguous(), *seen_by], scale))


def _forward(operands: list[Tensor], scale: float) -> tuple[Tensor, ...]:
    results = _empty_results(operands)
    _launch("span_forward", operands[0], (*map(Tensor.contiguous, operands), *results), scale)
    return results


def _backward(operands: list[Tensor], scale: float) -> tuple[Tensor, ...]:
    q, k, v, first, end, grad, out, lse, *seen_by = map(Tensor.contiguous, operands)
    (grad_q, grad_k, grad_v), delta = empty_gradients(operands), torch.empty_like(lse)
    _launch("span_query_gradient", q, (q, k, v, first, end, grad, lse, delta, out, grad_q), scale)
    _launch("span_key_gradients", k, (q, k, v, grad, lse, delta, *seen_by, grad_k, grad_v), scale)
    return grad_q, grad_k, grad_v


def _empty_results(operands: list[Tensor], *_: object) -> tuple[Tensor, ...]:
    q = operands[0]
    return q.new_empty(q.shape), q.new_empty(q.shape[:3], dtype=torch.float32)


def empty_gradients(operands: list[Tensor], *_: object) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape) for x in operands[:3])


_FORWARD = primitive(
    "span_attention(Tensor[] operands, float scale) -> (Tensor, Tensor)",
    _forward,
    _empty_results,
    codegen=Codegen.CALL,
)
_BACKWARD = primitive(
    "span_attention_backward(Tensor[] operands, float scale) -> (Tensor, Tensor, Tensor)",
    _backward,
    empty_gradients,
    codegen=Codegen.CALL,
)


def constants(q: Tensor, k: Tensor) -> dict[str, int]:
    """What a kernel is compiled for. Blocks fit the shared memory of any GPU from sm_80 on."""
    channels = max(1 << (q.shape[3] - 1).bit_length(), 16)
    block = min(max(2**14 // (channels * q.itemsize**2 // 2), 16), 64)
    sizes = {"HEADS": q.shape[2], "KEY_HEADS": k.shape[2], "DIM": q.shape[3]}
    return sizes | {"CHANNELS": channels, "BLOCK": block}


def _for_each_row(q: Tensor, *bounds: Tensor) -> list[Tensor]:
    return [x.int().expand(q.shape[:2]).contiguous() for x in bounds]


def _launch(name: str, over: Tensor, tensors: tuple[Tensor, ...], scale: float) -> None:
    """Starts a program for each block of tokens and each head of `over`."""
    from fntrainer.ops._attention import triton_kernels

    q, k = tensors[:2]
    kernel: Any = getattr(triton_kernels, name)
    sizes = constants(q, k)
    batch, length, heads, _ = over.shape
    grid = batch * -(-length // sizes["BLOCK"]), heads
    # With two totals, the keys' kernel spills registers on 4 warps.
    options = {"num_stages": 2, "num_warps": 8 if name == "span_key_gradients" else 4}
    with torch.cuda.device(q.device):
        kernel[grid](*tensors, q.shape[1], k.shape[1], scale, **sizes, **options)
