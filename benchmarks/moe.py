"""DeepSeek-V3's step beside transformers' eager model, and as the number of experts grows.

python benchmarks/moe.py [--rounds 15] [--backend inductor] [--experts 8 16 32 64]

All sides train in float32 with AdamW, from the same weights.
"""

import argparse
import statistics
import tempfile
from collections.abc import Callable
from typing import Any

import transformers
from model import DECAY, RATE, backward_of, cross_entropy, torch_step
from timing import race, report
from torch import Tensor

import fntrainer as ft
from fntrainer import optim
from fntrainer.models import deepseek_v3, hf

BATCH, LENGTH, VOCABULARY, TOP_K = 8, 256, 1024, 4


def build(experts: int) -> tuple[deepseek_v3.Config, Any, dict[str, Tensor]]:
    config = deepseek_v3.Config(
        vocab_size=VOCABULARY,
        hidden_size=128,
        intermediate_size=384,
        moe_intermediate_size=64,
        num_hidden_layers=4,
        num_attention_heads=4,
        n_routed_experts=experts,
        num_experts_per_tok=TOP_K,
        n_group=4,
        topk_group=2,
        q_lora_rank=64,
        kv_lora_rank=32,
        qk_nope_head_dim=16,
        qk_rope_head_dim=16,
        v_head_dim=32,
        aux_loss_alpha=0,  # transformers has no balance loss.
    )
    text = ft.random.randint(ft.random.key(1), (BATCH, LENGTH + 1), 0, VOCABULARY)
    batch = {"tokens": text[:, :-1].contiguous(), "labels": text[:, 1:].contiguous()}
    return config, deepseek_v3.init(ft.random.key(0), config), batch


def ours(experts: int, backend: str) -> Callable[[], Tensor]:
    config, params, batch = build(experts)
    optimizer = optim.adamw(RATE, weight_decay=DECAY)

    def step(params: Any, opt_state: Any, batch: Any) -> Any:
        loss, grads = ft.value_and_grad(deepseek_v3.loss)(params, batch, config)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return optim.apply_updates(params, updates), opt_state, loss

    train = ft.jit(step, backend=backend, donate_argnums=(0, 1))
    state = [params, optimizer.init(params)]

    def run() -> Tensor:
        *state[:], loss = train(*state, batch)
        return loss

    return run


def theirs(experts: int, implementation: str) -> Callable[[], Tensor]:
    config, params, batch = build(experts)
    with tempfile.TemporaryDirectory() as folder:
        hf.save(folder, config, params)
        module = transformers.AutoModelForCausalLM.from_pretrained(
            folder, experts_implementation=implementation, use_cache=False
        ).train()

    def backward() -> Tensor:
        return backward_of(cross_entropy(module(batch["tokens"]).logits, batch["labels"]))

    return torch_step(module.parameters(), backward)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--backend", choices=("inductor", "eager"), default="inductor")
    parser.add_argument("--experts", type=int, nargs="+", default=[8, 16, 32, 64])
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()

    steps = {count: ours(count, options.backend) for count in options.experts}
    for count, step in steps.items():
        sides = {
            "transformers, a loop over experts": theirs(count, "eager"),
            "transformers, grouped matmul": theirs(count, "grouped_mm"),
            "fntrainer": step,
        }
        seconds = race(sides, options.rounds, steps=1)
        for peer in list(sides)[:2]:
            report(f"{count} experts", {side: seconds[side] for side in (peer, "fntrainer")}, peer)

    # These are different models, so their losses are not compared.
    sides = {f"{count} experts": step for count, step in steps.items()}
    seconds = race(sides, options.rounds, steps=1, equal_losses=0)
    fewest = statistics.median(next(iter(seconds.values())))
    print(f"\nfntrainer's median step, at top-{TOP_K} and {BATCH * LENGTH * TOP_K:,} rows a layer")
    for name, found in seconds.items():
        median = statistics.median(found)
        print(f"  {name:12} {median * 1e3:8.1f} ms  {median / fewest:.2f} of the first")


if __name__ == "__main__":
    main()
