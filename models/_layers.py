"""The layers that decoder-only language models share. Weights are [out, in], as in `nn.Linear`."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fntrainer.sharding.errors import Error

Params = dict[str, Any]

IGNORED_LABEL = -100


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype for sums and angles: float32 at least, and never narrower than `dtype`."""
    return torch.promote_types(dtype, torch.float32)


def linear(params: Params, x: Tensor) -> Tensor:
    return F.linear(x, params["weight"])


def rms_norm(params: Params, x: Tensor, eps: float) -> Tensor:
    wide = x.to(wide_dtype(x.dtype))
    normed = wide * torch.rsqrt((wide * wide).mean(-1, keepdim=True) + eps)
    weight: Tensor = params["weight"]
    return weight * normed.to(x.dtype)


def swiglu(params: Params, x: Tensor) -> Tensor:
    gate = F.silu(linear(params["gate_proj"], x))
    return linear(params["down_proj"], gate * linear(params["up_proj"], x))


def rotary_frequencies(dim: int, theta: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Radians per position for each of the `dim / 2` pairs, for activations of `dtype`."""
    # bfloat16 cannot tell position 256 from 257, so angles are always wide.
    exponents = torch.arange(0, dim, 2, dtype=wide_dtype(dtype), device=device) / dim
    return torch.pow(theta, -exponents)


def rotary_tables(frequencies: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """Cosines and sines, each [length, 1, dim / 2], to broadcast over batch and heads."""
    positions = torch.arange(length, dtype=frequencies.dtype, device=frequencies.device)
    angles = positions[:, None, None] * frequencies
    return angles.cos(), angles.sin()


def rotate(x: Tensor, tables: tuple[Tensor, Tensor]) -> Tensor:
    """Rotates [batch, seq, heads, dim], pairing channel i with i + dim / 2 as transformers does."""
    cos, sin = tables
    first, second = x.to(cos.dtype).chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """The mean over the labels that are not ignored, or 0 when all of them are."""
    total = F.cross_entropy(
        logits.to(wide_dtype(logits.dtype)).flatten(0, -2),
        labels.long().flatten(),
        ignore_index=IGNORED_LABEL,
        reduction="sum",
    )
    return total / (labels != IGNORED_LABEL).sum().clamp(min=1)


def check_tokens(tokens: Tensor, **aligned: Tensor | None) -> None:
    """Refuses `tokens` unless it is [batch, seq] integers, and each of `aligned` matches it."""
    if not isinstance(tokens, Tensor) or tokens.ndim != 2 or tokens.is_floating_point():
        raise Error(
            f"tokens must be an integer tensor of shape [batch, seq], not {_describe(tokens)}.",
            "For a single sequence, pass tokens[None].",
        )
    for name, x in aligned.items():
        if x is None:
            continue
        if not isinstance(x, Tensor) or x.shape != tokens.shape or x.is_floating_point():
            raise Error(
                f"{name} is {_describe(x)}, but tokens is {_describe(tokens)}.",
                f"Give {name} one integer for each token.",
            )


def check_batch(batch: Mapping[str, Tensor]) -> None:
    if not isinstance(batch, Mapping) or "tokens" not in batch or "labels" not in batch:
        found = list(batch) if isinstance(batch, Mapping) else _describe(batch)
        raise Error(
            f"A batch is a dict with 'tokens' and 'labels', not {found}.",
            "For next-token prediction, use {'tokens': text[:, :-1], 'labels': text[:, 1:]}.",
        )
    check_tokens(batch["tokens"], labels=batch["labels"])


def _describe(x: object) -> str:
    return f"{x.dtype}{list(x.shape)}" if isinstance(x, Tensor) else f"a {type(x).__name__}"
