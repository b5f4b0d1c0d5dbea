"""ATen's kernels for whole rows, which take a causal flag and at most a table.

Operands are dense [batch, seq, heads, dim], with one head size.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend

from fntrainer.ops._attention.mask import Mask
from fntrainer.ops._attention.unfused import additive, repeat_heads, sum_head_groups

aten = torch.ops.aten


def cpu_forward(q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Mask) -> tuple[Tensor, Tensor]:
    bias, causal = _bias(mask, q, k)
    run = aten._scaled_dot_product_flash_attention_for_cpu
    out, lse = run(*_transposed(q, k, v), 0.0, causal, attn_mask=bias, scale=scale)
    return out.transpose(1, 2), lse.mT


def cpu_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    scale: float,
    mask: Mask,
) -> tuple[Tensor, ...]:
    bias, causal = _bias(mask, q, k)
    run = aten._scaled_dot_product_flash_attention_for_cpu_backward
    operands = _transposed(grad, q, k, v, out, lse.contiguous())
    return _transposed(*run(*operands, 0.0, causal, attn_mask=bias, scale=scale))


def flash_forward(
    q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Mask
) -> tuple[Tensor, Tensor]:
    qkv, causal = _transposed(q, k, v), mask.causal
    if _prefers_cudnn(qkv, causal):
        run = aten._scaled_dot_product_cudnn_attention
        out, lse, *_ = run(*qkv, None, True, 0.0, causal, scale=scale)
    else:
        out, lse, *_ = aten._scaled_dot_product_flash_attention(*qkv, 0.0, causal, scale=scale)
    return out.transpose(1, 2), lse.flatten(2).mT


def flash_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    scale: float,
    mask: Mask,
) -> tuple[Tensor, ...]:
    operands, lse = _transposed(grad, q, k, v, out), lse.mT.contiguous()
    options = (None, None, q.shape[1], k.shape[1], 0.0, mask.causal)
    if _prefers_cudnn(operands[1:4], mask.causal):
        run = aten._scaled_dot_product_cudnn_attention_backward
        seed = q.new_empty((), dtype=torch.int64)  # Only dropout reads it.
        grads = run(*operands, lse[..., None], seed, seed, None, *options, scale=scale)
    else:
        run = aten._scaled_dot_product_flash_attention_backward
        rng_state = q.new_empty(2, dtype=torch.uint64)
        grads = run(*operands, lse, *options, rng_state, rng_state, scale=scale)
    return _transposed(*grads)


def efficient_forward(
    q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Mask
) -> tuple[Tensor, Tensor]:
    bias, causal = _bias(mask, q, k)
    qkv = _transposed(*(repeat_heads(x, q.shape[2]) for x in (q, k, v)))
    run = aten._scaled_dot_product_efficient_attention
    out, lse, *_ = run(*qkv, bias, True, 0.0, causal, scale=scale)
    return out.transpose(1, 2), lse[..., : q.shape[1]].mT


def efficient_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    scale: float,
    mask: Mask,
) -> tuple[Tensor, ...]:
    bias, causal = _bias(mask, q, k)
    *operands, out = _transposed(*(repeat_heads(x, q.shape[2]) for x in (grad, q, k, v, out)))
    lse = F.pad(lse.mT, (0, -q.shape[1] % 32), value=math.inf).contiguous()
    seed, needs_grad = q.new_empty((), dtype=torch.int64), [True, True, True, False]
    run = aten._scaled_dot_product_efficient_attention_backward
    grads = run(*operands, bias, out, lse, seed, seed, 0.0, needs_grad, causal, scale=scale)
    grad_q, *others = _transposed(*grads[:3])
    return grad_q, *(sum_head_groups(x, k.shape[2]) for x in others)


def _transposed(*tensors: Tensor) -> tuple[Tensor, ...]:
    return tuple(x.transpose(1, 2) for x in tensors)


def _prefers_cudnn(qkv: tuple[Tensor, ...], causal: bool) -> bool:
    """Whether SDPA would, for training. It knows the GPU, cuDNN's version and their faults."""
    with torch.inference_mode(False), torch.enable_grad():
        probes = [torch.empty_like(x).requires_grad_() if x.is_inference() else x for x in qkv]
        probes = [x.detach().requires_grad_() for x in probes]
        try:
            choice = aten._fused_sdp_choice(*probes, None, 0.0, causal, enable_gqa=True)
        except RuntimeError:  # The user has switched off every backend that suits SDPA here.
            return False
    return bool(choice == SDPBackend.CUDNN_ATTENTION.value)


def _bias(mask: Mask, q: Tensor, k: Tensor) -> tuple[Tensor | None, bool]:
    """The mask as the kernels take it: a bias and a causal flag."""
    table, causal = mask.as_plain(q, k)
    if table is None:
        return None, causal
    keys = k.shape[1]
    # In bfloat16, the lowest float32 rounds to -inf, which would mask a whole row out.
    dtype = q.dtype if q.is_cuda else torch.promote_types(q.dtype, torch.float32)
    bias = additive(table, dtype).expand(*table.shape[:3], keys).contiguous()
    rows = (q.shape[0], q.shape[2], q.shape[1])
    if not q.is_cuda:
        return bias.expand(*rows, keys), causal
    bias = F.pad(bias, (0, -keys % 16))  # Rows must start on 16-element boundaries.
    # For the backward kernel Inductor materializes an `expand`, once for each head. It leaves
    # explicit zero strides alone.
    return bias.as_strided((*rows, keys), bias.expand(*rows, -1).stride()), causal
