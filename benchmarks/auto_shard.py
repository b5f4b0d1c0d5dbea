"""`auto_shard` against layouts written by hand, in planned seconds on H100s.

    python benchmarks/auto_shard.py [CASE...]

Each side gets the same mesh, memory and other transforms. The hand layouts are all the ways to give
each axis one of a recipe's roles, with weights replicated, under ZeRO-1 or under FSDP.
"""

import itertools
import math
import sys
import time
import warnings

import torch
import transformers

import fntrainer as ft
from fntrainer import optim
from fntrainer._jit.lowered import Lowered
from fntrainer.compiler.auto import choose
from fntrainer.models import deepseek_v3
from fntrainer.recipes.config import files
from fntrainer.recipes.run.step import StepBuilder
from fntrainer.tools.plan.plan import plan_of
from fntrainer.transforms import auto_shard, microbatch, mixed_precision, overlap, remat, shard

GIB = 2**30
LLAMA_70B = [
    "llama3_8b",
    "model.hidden_size=8192",
    "model.intermediate_size=28672",
    "model.num_hidden_layers=80",
    "model.num_attention_heads=64",
]
# The recipe and its keys, the mesh, GiB a rank, and other transforms.
CASES = {
    "8b-node": (["llama3_8b"], (8,), 76, []),
    "8b-large-batch": (["llama3_8b", "batch_size=128"], (8, 8), 76, [microbatch(2)]),
    "8b-small-batch": (["llama3_8b", "batch_size=8"], (8, 8), 76, []),
    "8b-long-rows": (["llama3_8b", "batch_size=2", "seq_len=131072"], (4, 8), 76, [remat()]),
    "8b-tight": (["llama3_8b", "batch_size=8"], (8, 8), 10, []),
    "8b-3d": (["llama3_8b", "batch_size=16"], (16, 2, 4), 76, []),
    "70b-large-batch": ([*LLAMA_70B, "batch_size=256"], (32, 8), 76, [remat()]),
    "70b-small-batch": ([*LLAMA_70B, "batch_size=16"], (16, 8), 76, []),
    "16b-node": (["deepseek_v3_16b"], (8,), 76, [remat(), microbatch(4)]),
    "16b-nodes": (["deepseek_v3_16b", "batch_size=64"], (8, 8), 76, [remat()]),
    "t5": ("t5", (4, 8), 76, []),
    "vit": ("vit", (4, 8), 76, []),
}


def from_recipe(name, *keys):
    builder = StepBuilder(files.load(name, keys))
    return builder.step, builder.arguments, builder.family


def from_transformers(name):
    """Wide models on few tokens, so that FSDP waits for its weights."""

    def ids(*shape):
        return torch.empty(shape, dtype=torch.int64, device="meta")

    with torch.device("meta"):
        if name == "t5":
            sizes = {"d_model": 4096, "d_ff": 10240, "num_heads": 64, "num_layers": 12}
            config = transformers.T5Config(**sizes, dropout_rate=0.0, decoder_start_token_id=0)
            module = transformers.T5ForConditionalGeneration(config)
            batch = {"input_ids": ids(32, 256), "labels": ids(32, 64)}
        else:
            sizes = {"hidden_size": 3072, "intermediate_size": 12288, "num_attention_heads": 24}
            config = transformers.ViTConfig(**sizes, num_hidden_layers=24, num_labels=1000)
            module = transformers.ViTForImageClassification(config)
            batch = {"pixel_values": torch.empty(32, 3, 224, 224), "labels": ids(32)}
    model = ft.from_module(module)
    params = model.params
    optimizer = optim.adamw(1e-4)

    def step(params, opt_state, batch):
        loss, grads = ft.value_and_grad(lambda p: model.apply(p, **batch).loss)(params)
        updates, opt_state = optimizer.update(grads, opt_state, params)
        return optim.apply_updates(params, updates), opt_state, loss

    arguments = params, ft.eval_shape(optimizer.init, params), batch
    return ft.jit(step, donate_argnums=(0, 1)), arguments, None


def hand_layouts(mesh, family, rows):
    """A name and a `shard` for each. Tensor and expert parallelism stay inside a node."""
    if family is None:
        axes = tuple(mesh.shape)
        yield "fsdp", shard({"batch": ft.P(axes)}, fsdp=axes)
        return
    inner = ["dp", "cp", "tp", *["ep"] * (family is deepseek_v3)]
    choices = [["dp", "cp"]] * (len(mesh.shape) - 1) + [inner]
    if rows >= mesh.size:  # With rows for every rank, splitting them only adds traffic.
        choices = [[role for role in roles if role != "cp"] for roles in choices]
    for roles in itertools.product(*choices):

        def having(*wanted, roles=roles):
            return tuple(x for x, role in zip(mesh.shape, roles, strict=True) if role in wanted)

        if rows % math.prod(mesh.shape[axis] for axis in having("dp", "ep")):
            continue
        weights = family.tensor_parallel(*having("tp")) if having("tp") else {}
        weights = deepseek_v3.expert_parallel(*having("ep")) if having("ep") else weights
        specs = {"batch": ft.P(having("dp", "ep"), having("cp")), "params": weights}
        tags = {"*residual": ft.P(having("dp", "ep"), having("cp", "tp"))} if having("tp") else {}
        dense, routed = having("dp", "ep", "cp"), having("dp", "cp")
        states = {"fsdp": "params", "zero1": "opt_state.*.{mu,nu}", "replicated": None}
        for state, leaves in states.items():
            fsdp = {f"{leaves}.layers.*.mlp.experts": routed} if having("ep") else {}
            fsdp = fsdp | {leaves: dense} if leaves else None
            yield f"{'/'.join(roles)} {state}", shard(specs, fsdp=fsdp, tags=tags)
        if len(dense) > 1 and not having("ep"):
            yield f"{'/'.join(roles)} hsdp", shard(specs, fsdp=dense[1:], tags=tags)


def compare(name):
    source, sizes, gib, others = CASES[name]
    made = from_transformers(source) if isinstance(source, str) else from_recipe(*source)
    step, arguments, family = made
    mesh, traced = ft.Mesh("cpu", **dict(zip("abc", sizes, strict=False))), step.trace(*arguments)

    def planned(layout):
        transforms = [layout, mixed_precision(torch.bfloat16), overlap(), *others]
        lowered = Lowered(traced, transforms, mesh, "inductor", step._binder)
        return plan_of(lowered, "H100"), lowered

    run, spent = choose._Trials.run, []

    def timed(trials):
        began = time.perf_counter()
        found = run(trials)
        spent.append(time.perf_counter() - began)
        return found

    choose._Trials.run = timed
    auto, lowered = planned(auto_shard("H100", gib * GIB))
    choose._Trials.run = run
    rows = len(ft.tree.leaves(arguments[2])[0])
    plans = {label: planned(layout)[0] for label, layout in hand_layouts(mesh, family, rows)}
    fitting = {label: x.step_seconds for label, x in plans.items() if x.peak_bytes <= gib * GIB}
    best = min(fitting, key=fitting.get)
    print(
        f"{name:16} {'x'.join(map(str, sizes)):7} auto {auto.step_seconds:6.3f} s, chosen in"
        f" {spent[0]:4.1f} s; by hand {fitting[best]:6.3f} s ({best}, of {len(plans)});"
        f" ratio {auto.step_seconds / fitting[best]:.3f}",
        flush=True,
    )
    return lowered, plans


if __name__ == "__main__":
    torch.compiler.config.force_disable_caches = True
    warnings.simplefilter("ignore", ft.PerformanceWarning)
    for case in sys.argv[1:] or CASES:
        compare(case)
