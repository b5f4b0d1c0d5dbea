"""transformers' models, unedited, beside eager PyTorch and torch.compile, on one thread.

python benchmarks/other_models.py [qwen3] [bert] [vit] [resnet]

Each keeps its configuration's default dropout, which only BERT has.
"""

import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
import transformers
from model import DECAY, RATE, backward_of, own_sides, torch_step
from timing import WARM_UP, race, report
from torch import Tensor, nn

import fntrainer as ft
from fntrainer import optim

Case = tuple[nn.Module, dict[str, Tensor]]
WIDTHS = {"hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4}
VOCABULARY, TOKENS, CLASSES = 4096, (8, 128), 10
# BERT's sides draw different masks. Adam magnifies ResNet's rounding, between the peers too.
EQUAL_LOSSES = {"bert": 0, "resnet": 1}


def text() -> dict[str, Tensor]:
    tokens = torch.randint(VOCABULARY, TOKENS)
    return {"input_ids": tokens, "labels": tokens.clone()}


def images(count: int, side: int) -> dict[str, Tensor]:
    pixels = torch.randn(count, 3, side, side)
    return {"pixel_values": pixels, "labels": torch.randint(CLASSES, (count,))}


def qwen3() -> Case:
    sizes = {"vocab_size": VOCABULARY, "intermediate_size": 704, "head_dim": 64}
    config = transformers.Qwen3Config(num_key_value_heads=2, use_cache=False, **sizes, **WIDTHS)
    return transformers.Qwen3ForCausalLM(config), text()


def bert() -> Case:
    config = transformers.BertConfig(vocab_size=VOCABULARY, intermediate_size=1024, **WIDTHS)
    return transformers.BertForMaskedLM(config), text()


def vit() -> Case:
    sizes = {"image_size": 64, "patch_size": 8, "intermediate_size": 1024}
    config = transformers.ViTConfig(num_labels=CLASSES, **sizes, **WIDTHS)
    return transformers.ViTForImageClassification(config), images(16, 64)


def resnet() -> Case:
    sizes = {"embedding_size": 32, "hidden_sizes": [64, 128, 256, 512], "depths": [2, 2, 2, 2]}
    config = transformers.ResNetConfig(num_labels=CLASSES, **sizes)
    return transformers.ResNetForImageClassification(config), images(16, 96)


CASES = {make.__name__: make for make in (qwen3, bert, vit, resnet)}


def build(name: str) -> Case:
    torch.manual_seed(0)
    module, batch = CASES[name]()
    return module.train(), batch


def peer(name: str, wrap: Callable[[Any], Any]) -> Callable[[], Tensor]:
    module, batch = build(name)
    loss = wrap(lambda batch: module(**batch).loss)
    return torch_step(module.parameters(), lambda: backward_of(loss(batch)))


def ours(name: str, **options: Any) -> Callable[[], Tensor]:
    module, batch = build(name)
    model, optimizer = ft.from_module(module), optim.adamw(RATE, weight_decay=DECAY)

    def loss(params: Any, buffers: Any, batch: Any) -> Any:
        output, buffers = model.apply_mutable(params, buffers, **batch)
        return output.loss, buffers

    def step(params: Any, opt_state: Any, buffers: Any, batch: Any) -> Any:
        with ft.random.seeded(ft.random.key(opt_state.step)):
            (value, buffers), grads = ft.value_and_grad(loss, has_aux=True)(params, buffers, batch)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return optim.apply_updates(params, updates), opt_state, buffers, value

    train = ft.jit(step, donate_argnums=(0, 1, 2), **options)
    state = [model.params, optimizer.init(model.params), model.buffers]

    def run() -> Tensor:
        *state[:], value = train(*state, batch)
        return value

    return run


def main() -> None:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", ft.PerformanceWarning)  # Of BERT's attention dropout.
    for name in sys.argv[1:] or CASES:
        sides = {
            "torch, eager": peer(name, lambda fn: fn),
            "torch.compile": peer(name, lambda fn: torch.compile(fn, dynamic=False)),
            **own_sides("fntrainer", ours, name),
        }
        equal_losses = EQUAL_LOSSES.get(name, WARM_UP)
        report(name, race(sides, rounds=21, steps=1, equal_losses=equal_losses), "torch")


if __name__ == "__main__":
    main()
