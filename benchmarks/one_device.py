"""The whole step beside eager PyTorch and beside torch.compile, each with fused AdamW.

python benchmarks/one_device.py [tiny] [small]

JAX joins in if it and optax are installed.
"""

import importlib.util
import sys
from collections.abc import Callable
from typing import Any

import torch
from model import SIZES, Size, Trainer, backward_of, build, cross_entropy, own_sides, torch_step
from peak import matmul_peak, report_shares
from timing import race, report
from torch import Tensor


def peer(size: Size, wrap: Callable[[Any], Any]) -> Callable[[], Tensor]:
    module, batch = build(size)
    loss = wrap(lambda tokens, labels: cross_entropy(module(tokens), labels))
    return torch_step(module.parameters(), lambda: backward_of(loss(**batch)))


def main() -> None:
    for name in sys.argv[1:] or SIZES:
        size = SIZES[name]
        sides = {
            "eager": peer(size, lambda fn: fn),
            "torch.compile": peer(size, lambda fn: torch.compile(fn, dynamic=False)),
            **own_sides("fntrainer", Trainer, size),
        }
        if importlib.util.find_spec("optax"):
            sides["JAX + optax"] = importlib.import_module("jax_model").jax_step(size)
        peak = matmul_peak()
        seconds = race(sides, rounds=41, steps=10 if name == "tiny" else 1)
        report(name, seconds, "torch.compile")
        report_shares(size, seconds, peak)


if __name__ == "__main__":
    main()
