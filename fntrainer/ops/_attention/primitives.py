"""The attention primitives.

Operands are [batch, seq, heads, dim], and the last arguments are a `Mask`. The second result is
each query's log-sum-exp, [batch, heads, seq], as CUDA's kernels store it.
"""

import math
from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from fntrainer.ir.primitives import Codegen, empty_like_first, primitive
from fntrainer.ir.registry import OpTraits, flops_by
from fntrainer.ops._attention import rules, tiles, triton_launch, unfused, varlen, whole
from fntrainer.ops._attention.choice import choose
from fntrainer.ops._attention.mask import SCHEMA, Mask

_Function = Callable[..., tuple[Tensor, ...]]

# These give and take the log-sum-exp as [batch, seq, heads], with any strides.
_KERNELS: dict[str, tuple[_Function, _Function]] = {
    "cpu": (whole.cpu_forward, whole.cpu_backward),
    "efficient": (whole.efficient_forward, whole.efficient_backward),
    "flash": (whole.flash_forward, whole.flash_backward),
    "tiles": (tiles.forward, tiles.backward),
    "varlen": (varlen.forward, varlen.backward),
    "padded": (varlen.padded_forward, varlen.padded_backward),
    "spans": (triton_launch.forward, triton_launch.backward),
}


def _forward(q: Tensor, k: Tensor, v: Tensor, scale: float, *fields: Any) -> tuple[Tensor, ...]:
    mask = Mask(*fields)
    kernel = choose(q, k, v, mask)
    if kernel == "unfused":
        lse = unfused.scores(q, k, scale, mask).logsumexp(-1).contiguous()
        return unfused.attend(q, k, v, scale, mask).contiguous(), lse
    run = _CALL_FORWARD if _is_called(kernel, q) else _run_forward
    out, lse = run(kernel, *_prepared(q, k, v), scale, *mask)
    return out[..., : v.shape[3]].contiguous(), lse


def _backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    scale: float,
    *fields: Any,
) -> tuple[Tensor, ...]:
    mask = Mask(*fields)
    kernel = choose(q, k, v, mask)
    if kernel == "unfused":
        return unfused.gradients(grad, q, k, v, scale, mask)
    run = _CALL_BACKWARD if _is_called(kernel, q) else _run_backward
    grads = run(kernel, *_prepared(grad, q, k, v, out), lse.contiguous(), scale, *mask)
    pairs = zip(grads, (q, k, v), strict=True)
    return tuple(found[..., : x.shape[3]].contiguous() for found, x in pairs)


def _is_called(kernel: str, q: Tensor) -> bool:
    """Whether it needs real tensors. For the others, compiled code builds tables and segments."""
    # The fake kernel of torch 2.11 says that the log-sum-exp of float64 operands is float32.
    is_mistyped = q.dtype == torch.float64 and torch.__version__ < "2.13"
    return kernel in ("flash", "tiles") or is_mistyped


def _prepared(*tensors: Tensor) -> list[Tensor]:
    """With one head size, and dense: the CPU's kernel silently misreads some other strides."""
    width = max(x.shape[3] for x in tensors)
    width += -width % 8 if tensors[0].is_cuda else 0
    padded = (F.pad(x, (0, width - x.shape[3])) if x.shape[3] != width else x for x in tensors)
    return [x.contiguous() for x in padded]


def _run_forward(kernel: str, *args: Any) -> tuple[Tensor, ...]:
    mask = Mask.among(args)
    out, lse = _KERNELS[kernel][0](*args[: -len(mask)], mask)
    return out.contiguous(), lse.mT.contiguous()


def _run_backward(kernel: str, *args: Any) -> tuple[Tensor, ...]:
    mask = Mask.among(args)
    *operands, lse, scale = args[: -len(mask)]
    return tuple(x.contiguous() for x in _KERNELS[kernel][1](*operands, lse.mT, scale, mask))


def _no_kernel(*_: Any) -> NoReturn:
    raise AssertionError("expand_attention replaces this op")


def _fake_forward(q: Tensor, k: Tensor, v: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    batch, seq, heads, _dim = q.shape
    lse = q.new_empty(batch, heads, seq, dtype=torch.promote_types(q.dtype, torch.float32))
    return q.new_empty(batch, seq, heads, v.shape[3]), lse


def _fake_backward(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: object) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape) for x in (q, k, v))


def _flops(q: Tensor, k: Tensor, v: Tensor, *_: object) -> int:
    return 2 * math.prod(q.shape[:3]) * k.shape[1] * (q.shape[3] + v.shape[3])


_QKV = "Tensor q, Tensor k, Tensor v"
_SAVED = f"Tensor grad, {_QKV}, Tensor out, Tensor lse"
_FORWARD_END = f"float scale, {SCHEMA}) -> (Tensor, Tensor)"
_BACKWARD_END = f"float scale, {SCHEMA}) -> (Tensor, Tensor, Tensor)"
_FORWARD_TRAITS = OpTraits(flops_by(_flops), rounded=(0, 1, 2))
_BACKWARD_TRAITS = OpTraits(
    flops_by(lambda _, *rest: 2 * _flops(*rest)), rounded=(0, 1, 2, 3, 4), saved=(5,)
)

FORWARD = primitive(
    f"attention({_QKV}, {_FORWARD_END}",
    _forward,
    _fake_forward,
    traits=_FORWARD_TRAITS,
    rule=rules.whole_rule,
)
BACKWARD = primitive(
    f"attention_backward({_SAVED}, {_BACKWARD_END}",
    _backward,
    _fake_backward,
    traits=_BACKWARD_TRAITS,
    rule=rules.whole_rule,
)

# Attention over a sequence that is split along `axes`. `splits` has, for each in turn, its number
# of ranks and the `outer` and `size` of its `Split`. The mask still describes whole rows.
SPLIT_FORWARD = primitive(
    f"split_attention({_QKV}, str[] axes, int[] splits, {_FORWARD_END}",
    _no_kernel,
    _fake_forward,
    traits=_FORWARD_TRAITS,
    rule=rules.split_rule,
)
SPLIT_BACKWARD = primitive(
    f"split_attention_backward({_SAVED}, str[] axes, int[] splits, {_BACKWARD_END}",
    _no_kernel,
    _fake_backward,
    traits=_BACKWARD_TRAITS,
    rule=rules.split_rule,
)

# The identity, on a mask that is costly to use as it is. `settle_masks` reports and removes it.
SLOW_MASK = primitive(
    "slow_mask(Tensor table, str reason) -> Tensor",
    lambda table, _: table.clone(memory_format=torch.contiguous_format),
    empty_like_first,
)

_CALL_FORWARD = primitive(
    f"attention_kernel(str kernel, {_QKV}, {_FORWARD_END}",
    _run_forward,
    lambda _, *args: _fake_forward(*args),
    codegen=Codegen.CALL,
)
_CALL_BACKWARD = primitive(
    f"attention_kernel_backward(str kernel, {_SAVED}, {_BACKWARD_END}",
    _run_backward,
    lambda _, *args: _fake_backward(*args),
    codegen=Codegen.CALL,
)
