"""Llama, as pure functions of a tree of parameters.

    config = llama.Config(
        vocab_size=256, hidden_size=128, intermediate_size=384,
        num_hidden_layers=4, num_attention_heads=4,
    )
    params = llama.init(ft.random.key(0), config)
    logits = llama.apply(params, tokens, config)

A leaf's path is its name in transformers' `LlamaForCausalLM`, less the `model.` prefix. With tied
embeddings there is no `lm_head`. Each layer runs in the scope `layers.{i}`, and the residual stream
is tagged `residual` after the embedding and after each addition.
"""

import dataclasses
import itertools
import math
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

import fntrainer as ft
from fntrainer.models import _layers
from fntrainer.models._layers import Params

__all__ = ["Config", "RopeScaling", "apply", "init", "loss", "tensor_parallel"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class RopeScaling:
    """Llama 3's context extension, with Llama 3.1's values as defaults.

    A channel that turns fewer than `low_freq_factor` times over the original context is slowed by
    `factor`; one that turns more than `high_freq_factor` times is kept; the rest are blended.
    """

    factor: float = 8.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_max_position_embeddings: int = 8192

    def __post_init__(self) -> None:
        _require_positive(self, float, "factor", "low_freq_factor", "high_freq_factor")
        _require_positive(self, int, "original_max_position_embeddings")
        if self.low_freq_factor >= self.high_freq_factor:
            raise ft.Error(
                f"low_freq_factor={self.low_freq_factor} must be below "
                f"high_freq_factor={self.high_freq_factor}."
            )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """A Llama's shape, under transformers' names. `dtype` is that of `init`'s parameters.

    `num_key_value_heads` defaults to `num_attention_heads`, and `head_dim` to
    `hidden_size / num_attention_heads`.
    """

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    rms_norm_eps: float = 1e-6
    rope_theta: float = 10_000.0
    rope_scaling: RopeScaling | None = None
    tie_word_embeddings: bool = False
    initializer_range: float = 0.02
    dtype: torch.dtype = torch.float32

    def __post_init__(self) -> None:
        _require_positive(self, int, "vocab_size", "hidden_size", "intermediate_size")
        _require_positive(self, int, "num_hidden_layers", "num_attention_heads")
        _require_positive(self, float, "rms_norm_eps", "rope_theta", "initializer_range")
        if self.head_dim is None and self.hidden_size % self.num_attention_heads:
            raise ft.Error(
                f"num_attention_heads={self.num_attention_heads} does not divide "
                f"hidden_size={self.hidden_size}.",
                "Change one of them, or set head_dim.",
            )
        heads, kv_heads, head_dim = _head_sizes(self)
        object.__setattr__(self, "num_key_value_heads", kv_heads)
        object.__setattr__(self, "head_dim", head_dim)
        _require_positive(self, int, "num_key_value_heads", "head_dim")
        if heads % kv_heads:
            raise ft.Error(
                f"num_key_value_heads={kv_heads} does not divide num_attention_heads={heads}.",
                "Each key head serves an equal group of query heads.",
            )
        if head_dim % 2:
            raise ft.Error(
                f"head_dim={head_dim} must be even.", "Rotary embeddings turn pairs of channels."
            )
        if not isinstance(self.rope_scaling, RopeScaling | None):
            raise ft.Error(
                f"rope_scaling cannot be {self.rope_scaling!r}.",
                "Pass llama.RopeScaling(factor=...) or None.",
            )
        if not isinstance(self.tie_word_embeddings, bool):
            raise ft.Error(f"tie_word_embeddings must be a bool, not {self.tie_word_embeddings!r}.")
        if not (isinstance(self.dtype, torch.dtype) and self.dtype.is_floating_point):
            raise ft.Error(f"dtype must be a floating-point torch.dtype, not {self.dtype!r}.")


def init(key: Tensor, config: Config) -> Params:
    """Fresh parameters on the key's device: normal matrices, and norm weights of one."""
    heads, kv_heads, head_dim = _head_sizes(config)
    width, inner = config.hidden_size, config.intermediate_size
    draws = itertools.count()

    def matrix(rows: int, columns: int) -> Params:
        own_key = ft.random.fold_in(key, next(draws))
        draw = ft.random.normal(own_key, (rows, columns), _layers.wide_dtype(config.dtype))
        return {"weight": (draw * config.initializer_range).to(config.dtype)}

    def norm() -> Params:
        return {"weight": torch.ones(width, dtype=config.dtype, device=key.device)}

    def layer(index: int) -> Params:
        with ft.scope(f"layers.{index}"):
            return {
                "input_layernorm": norm(),
                "self_attn": {
                    "q_proj": matrix(heads * head_dim, width),
                    "k_proj": matrix(kv_heads * head_dim, width),
                    "v_proj": matrix(kv_heads * head_dim, width),
                    "o_proj": matrix(width, heads * head_dim),
                },
                "post_attention_layernorm": norm(),
                "mlp": {
                    "gate_proj": matrix(inner, width),
                    "up_proj": matrix(inner, width),
                    "down_proj": matrix(width, inner),
                },
            }

    params = {
        "embed_tokens": matrix(config.vocab_size, width),
        "layers": [layer(index) for index in range(config.num_hidden_layers)],
        "norm": norm(),
    }
    if not config.tie_word_embeddings:
        params["lm_head"] = matrix(config.vocab_size, width)
    return params


def apply(
    params: Params, tokens: Tensor, config: Config, segment_ids: Tensor | None = None
) -> Tensor:
    """Logits [batch, seq, vocab] for `tokens` [batch, seq].

    With `segment_ids` [batch, seq], a token attends only to earlier tokens of its own document.
    """
    _layers.check_tokens(tokens, segment_ids=segment_ids)
    _check_params(params, config)
    with ft.scope("embed_tokens"):
        x = ft.tag(F.embedding(tokens.long(), params["embed_tokens"]["weight"]), "residual")
    with ft.scope("rotary_emb"):
        # Scores depend only on the distance between positions, so packed documents need no reset.
        tables = _layers.rotary_tables(_frequencies(config, x.dtype, x.device), tokens.shape[1])
    for index, layer in enumerate(params["layers"]):
        with ft.scope(f"layers.{index}"):
            x = _layer(layer, x, tables, segment_ids, config)
    with ft.scope("norm"):
        x = _layers.rms_norm(params["norm"], x, config.rms_norm_eps)
    with ft.scope("lm_head"):
        head = params["embed_tokens" if config.tie_word_embeddings else "lm_head"]
        return _layers.linear(head, x)


def loss(params: Params, batch: Mapping[str, Tensor], config: Config) -> Tensor:
    """The mean cross-entropy over the labels that are not -100, or 0 when there are none.

    `batch` has `tokens`, `labels` (already shifted) and optionally `segment_ids`.
    """
    _layers.check_batch(batch)
    logits = apply(params, batch["tokens"], config, batch.get("segment_ids"))
    with ft.scope("loss"):
        return _layers.cross_entropy(logits, batch["labels"])


def tensor_parallel(axis: str) -> dict[str, ft.P]:
    """Megatron's layout over the mesh axis `axis`, as globs relative to `params`."""
    split_outputs, split_inputs = ft.P(axis, None), ft.P(None, axis)
    return {
        # embed_tokens and lm_head in one glob, because a tied model has no lm_head to match.
        "[el]m*.weight": ft.P(axis, None),
        "layers.*.self_attn.q_proj.weight": split_outputs,
        "layers.*.self_attn.k_proj.weight": split_outputs,
        "layers.*.self_attn.v_proj.weight": split_outputs,
        "layers.*.self_attn.o_proj.weight": split_inputs,
        "layers.*.mlp.gate_proj.weight": split_outputs,
        "layers.*.mlp.up_proj.weight": split_outputs,
        "layers.*.mlp.down_proj.weight": split_inputs,
    }


def _layer(
    params: Params,
    x: Tensor,
    tables: tuple[Tensor, Tensor],
    segment_ids: Tensor | None,
    config: Config,
) -> Tensor:
    with ft.scope("self_attn"):
        normed = _layers.rms_norm(params["input_layernorm"], x, config.rms_norm_eps)
        attended = _attention(params["self_attn"], normed, tables, segment_ids, config)
        x = ft.tag(x + attended, "residual")
    with ft.scope("mlp"):
        normed = _layers.rms_norm(params["post_attention_layernorm"], x, config.rms_norm_eps)
        x = ft.tag(x + _layers.swiglu(params["mlp"], normed), "residual")
    return x


def _attention(
    params: Params,
    x: Tensor,
    tables: tuple[Tensor, Tensor],
    segment_ids: Tensor | None,
    config: Config,
) -> Tensor:
    heads, kv_heads, head_dim = _head_sizes(config)
    batch, seq, _ = x.shape
    q = _layers.linear(params["q_proj"], x).reshape(batch, seq, heads, head_dim)
    k = _layers.linear(params["k_proj"], x).reshape(batch, seq, kv_heads, head_dim)
    v = _layers.linear(params["v_proj"], x).reshape(batch, seq, kv_heads, head_dim)
    q, k = _layers.rotate(q, tables), _layers.rotate(k, tables)
    mixed = ft.ops.attention(q, k, v, causal=True, segment_ids=segment_ids)
    return _layers.linear(params["o_proj"], mixed.flatten(2))


def _frequencies(config: Config, dtype: torch.dtype, device: torch.device) -> Tensor:
    *_, head_dim = _head_sizes(config)
    frequencies = _layers.rotary_frequencies(head_dim, config.rope_theta, dtype, device)
    if (scaling := config.rope_scaling) is None:
        return frequencies
    turns = frequencies * (scaling.original_max_position_embeddings / math.tau)
    low, high = scaling.low_freq_factor, scaling.high_freq_factor
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    return frequencies * (kept + (1 - kept) / scaling.factor)


def _head_sizes(config: Config) -> tuple[int, int, int]:
    """Query heads, key heads and channels per head, with the defaults filled in."""
    heads = config.num_attention_heads
    kv_heads = heads if config.num_key_value_heads is None else config.num_key_value_heads
    head_dim = config.hidden_size // heads if config.head_dim is None else config.head_dim
    return heads, kv_heads, head_dim


def _check_params(params: Params, config: Config) -> None:
    """Refuses the mismatches that no shape error would reveal."""
    if len(params["layers"]) != config.num_hidden_layers:
        raise ft.Error(
            f"params has {len(params['layers'])} layers, but "
            f"config.num_hidden_layers is {config.num_hidden_layers}.",
            "Pass the config that made these parameters.",
        )
    if ("lm_head" in params) == config.tie_word_embeddings:
        raise ft.Error(
            f"params has {'an' if 'lm_head' in params else 'no'} lm_head, but "
            f"config.tie_word_embeddings is {config.tie_word_embeddings}.",
            "Pass the config that made these parameters.",
        )


def _require_positive(config: object, kind: type[float], *names: str) -> None:
    for name in names:
        value = getattr(config, name)
        if isinstance(value, bool) or not isinstance(value, int | kind) or not 0 < value < math.inf:
            noun = "integer" if kind is int else "number"
            raise ft.Error(f"{name} must be a positive {noun}, not {value!r}.")
