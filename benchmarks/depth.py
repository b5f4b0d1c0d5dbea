"""The time to trace and lower a step, as the model gets deeper and a scan longer.

python benchmarks/depth.py [CHECKOUT]

Caches start empty. Given another checkout, it also times `fntrainer plan` against that one, on
that one's recipe files.
"""

import gc
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import fntrainer as ft
from fntrainer import P, optim
from fntrainer.models import llama
from fntrainer.transforms import shard

SIZES = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
BATCH = dict.fromkeys(("tokens", "labels"), torch.zeros(4, 16, dtype=torch.int64))
OPTIMIZER = optim.adamw(1e-3)
ROUNDS = 7

Model = tuple[Any, Callable[[Any, Any], torch.Tensor]]


def native(layers: int) -> Model:
    config = llama.Config(num_hidden_layers=layers, **SIZES)
    return llama.init(ft.random.key(0), config), lambda *args: llama.loss(*args, config)


def unedited(layers: int) -> Model:
    import transformers

    config = transformers.LlamaConfig(num_hidden_layers=layers, use_cache=False, **SIZES)
    model = ft.from_module(transformers.LlamaForCausalLM(config))
    return model.params, lambda p, x: model.apply(p, x["tokens"], labels=x["labels"]).loss


def recurrent(steps: int) -> Model:
    def loss(params: Any, batch: Any) -> torch.Tensor:
        def cell(state: torch.Tensor, _: None) -> tuple[torch.Tensor, torch.Tensor]:
            return (state @ params).tanh(), state

        return ft.scan(cell, batch["tokens"].float(), length=steps)[1].sum()

    return torch.eye(16), loss


def jitted(loss: Callable[..., torch.Tensor], *transforms: Any, **options: Any) -> Any:
    def step(params: Any, opt_state: Any, batch: Any) -> Any:
        value, grads = ft.value_and_grad(loss)(params, batch)
        updates, opt_state = OPTIMIZER.update(grads, opt_state, params)
        return optim.apply_updates(params, updates), opt_state, value

    return ft.jit(step, *transforms, donate_argnums=(0, 1), backend="eager", **options)


def seconds(run: Callable[..., object], params: Any) -> float:
    args = params, OPTIMIZER.init(params), BATCH
    with tempfile.TemporaryDirectory() as os.environ["FNTRAINER_CACHE"]:
        gc.collect()
        start = time.perf_counter()
        run(*args)
        return time.perf_counter() - start


def to_lower(model: Model) -> float:
    train = jitted(model[1], shard({"batch": P("dp")}, fsdp="dp"), mesh=ft.Mesh("cpu", dp=2))
    return seconds(train.lower, model[0])


def compare(name: str, make: Callable[[int], Model], warm_up: int, few: int, many: int) -> None:
    to_lower(make(warm_up))
    rounds = [(to_lower(make(few)), to_lower(make(many))) for _ in range(ROUNDS)]
    short, long = map(statistics.median, zip(*rounds, strict=True))
    print(f"{name}: {few} in {short:.2f} s, {many} in {long:.2f} s, {long / short:.2f}x")


def after_an_edit(name: str, make: Callable[[int], Model]) -> None:
    params, loss = make(32)
    times = [seconds(jitted(lambda *x, n=n: loss(*x) * n), params) for n in range(1 + ROUNDS)]
    print(f"{name}, a new loss's first step: {statistics.median(times[1:]):.2f} s")


def to_plan(recipe: Path, checkout: Path) -> float:
    with tempfile.TemporaryDirectory() as folder:
        env = os.environ | {"PYTHONPATH": str(checkout), "FNTRAINER_CACHE": folder}
        command, start = [sys.executable, "-m", "fntrainer", "plan", recipe], time.perf_counter()
        subprocess.run(command, check=True, env=env, cwd=folder, stdout=subprocess.DEVNULL)
        return time.perf_counter() - start


def main() -> None:
    for name, make in (("Native Llama's layers", native), ("transformers' layers", unedited)):
        compare(name, make, 1, 4, 32)
        after_an_edit(name, make)
    compare("Steps of a scan", recurrent, 2, 10, 1000)
    for recipe in ("llama3_8b", "deepseek_v3_671b") if sys.argv[1:] else ():
        checkouts = Path(__file__).resolve().parent.parent, Path(sys.argv[1]).resolve()
        file = checkouts[1] / "recipes" / "shipped" / f"{recipe}.yaml"
        ours, theirs = (to_plan(file, checkout) for checkout in checkouts)
        print(f"plan {recipe}: {ours:.0f} s against {theirs:.0f} s, {ours / theirs:.2f}x")


if __name__ == "__main__":
    main()
