"""The one nn.Module Llama that every side of every benchmark trains, in float32 with AdamW."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fntrainer as ft
from fntrainer import optim

RATE, DECAY = 1e-3, 0.01


class Size(NamedTuple):
    vocabulary: int
    width: int
    hidden: int
    layers: int
    heads: int
    batch: int
    length: int


SIZES = {"tiny": Size(256, 64, 176, 4, 4, 4, 32), "small": Size(4096, 256, 704, 4, 4, 8, 128)}


class Block(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.head_dim = size.width // size.heads
        self.attention_norm, self.mlp_norm = (nn.RMSNorm(size.width, 1e-6) for _ in range(2))
        self.q, self.k, self.v, self.o = (
            nn.Linear(size.width, size.width, False) for _ in range(4)
        )
        self.gate, self.up = (nn.Linear(size.width, size.hidden, False) for _ in range(2))
        self.down = nn.Linear(size.hidden, size.width, False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        normed = self.attention_norm(x)
        q, k, v = (p(normed).unflatten(2, (-1, self.head_dim)) for p in (self.q, self.k, self.v))
        q, k, v = (y.transpose(1, 2) for y in (rotate(q, cos, sin), rotate(k, cos, sin), v))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.o(mixed.transpose(1, 2).flatten(2))
        normed = self.mlp_norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


class Llama(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.embed = nn.Embedding(size.vocabulary, size.width)
        self.layers = nn.ModuleList(Block(size) for _ in range(size.layers))
        self.norm = nn.RMSNorm(size.width, 1e-6)
        self.head = nn.Linear(size.width, size.vocabulary, False)
        half = size.width // size.heads // 2
        angles = torch.arange(size.length)[:, None, None] * 1e4 ** -(torch.arange(half) / half)
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embed(tokens)
        for layer in self.layers:
            x = layer(x, self.cos, self.sin)
        return self.head(self.norm(x))


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def build(size: Size) -> tuple[Llama, dict[str, Tensor]]:
    """The same weights and batch on every call and every rank."""
    torch.manual_seed(0)
    text = torch.randint(size.vocabulary, (size.batch, size.length + 1))
    return Llama(size), {"tokens": text[:, :-1].contiguous(), "labels": text[:, 1:].contiguous()}


def torch_step(parameters: Any, backward: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """A peer's step: `backward` fills the gradients and returns the loss."""
    optimizer = torch.optim.AdamW(parameters, RATE, weight_decay=DECAY, fused=True)

    def step() -> Tensor:
        loss = backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def backward_of(loss: Tensor) -> Tensor:
    loss.backward()
    return loss


def own_sides(name: str, make: Callable[..., Any], *args: Any, **options: Any) -> dict[str, Any]:
    """A side of fntrainer's and, where it has a matmul kernel of its own, one with the peers'."""
    from fntrainer.compiler.lower.finish import has_slow_blas  # The first release lacks it.

    sides = {name: make(*args, **options)}
    if has_slow_blas():
        sides[f"{name}, MKL's matmuls"] = make(*args, **options, without="cpu_matmul")
    return sides


class Trainer:
    """fntrainer's step, on the same module. Calling it trains once and returns the loss."""

    def __init__(self, size: Size, *transforms: Any, **options: Any) -> None:
        module, self.batch = build(size)
        model, optimizer = ft.from_module(module), optim.adamw(RATE, weight_decay=DECAY)

        def loss(params: Any, batch: Any) -> Tensor:
            return cross_entropy(model.apply(params, batch["tokens"]), batch["labels"])

        def step(params: Any, opt_state: Any, batch: Any) -> Any:
            value, grads = ft.value_and_grad(loss)(params, batch)
            updates, opt_state = optimizer.update(grads, opt_state, params)
            return optim.apply_updates(params, updates), opt_state, value

        self.train = ft.jit(step, *transforms, donate_argnums=(0, 1), **options)
        self.state = [model.params, optimizer.init(model.params)]

    def __call__(self) -> Tensor:
        *self.state, loss = self.train(*self.state, self.batch)
        return loss
