"""Two real ranks, beside FSDP2, DTensor's tensor parallelism and torch.distributed.pipelining.

python benchmarks/two_ranks.py [fsdp] [tp] [pipeline]
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from model import SIZES, Llama, Trainer, backward_of, build, cross_entropy, own_sides, torch_step
from peak import matmul_peak, report_shares
from timing import race, report
from torch import Tensor, nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, parallel

import fntrainer as ft
from fntrainer import P
from fntrainer.transforms import overlap, pipeline, shard

SIZE, MICROBATCHES = SIZES["small"], 4
Step = Callable[[], Tensor]


def averaged(loss: Tensor) -> Tensor:
    loss = loss.detach() / dist.get_world_size()
    dist.all_reduce(loss)
    return loss


def fsdp2(reshard: bool) -> Step:
    module, batch = build(SIZE)
    tokens, labels = (x.chunk(2)[dist.get_rank()] for x in batch.values())
    mesh, loss = init_device_mesh("cpu", (2,)), torch.compile(cross_entropy, dynamic=False)
    for layer in module.layers:
        layer.compile(dynamic=False)
        fully_shard(layer, mesh=mesh, reshard_after_forward=reshard)
    fully_shard(module, mesh=mesh)
    return torch_step(
        module.parameters(), lambda: averaged(backward_of(loss(module(tokens), labels)))
    )


def fsdp_sides() -> dict[str, Step]:
    layout, mesh = shard({"batch": P("dp")}, fsdp="dp"), ft.Mesh("cpu", dp=2)
    return {
        "torch FSDP2 + compile": fsdp2(reshard=True),
        "torch FSDP2 + compile, no second gather": fsdp2(reshard=False),
        "fntrainer": Trainer(SIZE, layout, mesh=mesh),
        **own_sides("fntrainer + overlap", Trainer, SIZE, layout, overlap(), mesh=mesh),
    }


def dtensor_tp(split_loss: bool) -> Step:
    module, batch = build(SIZE)
    mesh = init_device_mesh("cpu", (2,))
    plan: dict[str, Any] = {f"layers.*.{n}": parallel.ColwiseParallel() for n in "qkv"}
    plan |= {f"layers.*.{n}": parallel.ColwiseParallel() for n in ("gate", "up")}
    plan |= {f"layers.*.{n}": parallel.RowwiseParallel() for n in ("o", "down")}
    plan["embed"] = parallel.RowwiseParallel(input_layouts=Replicate())
    logits = Shard(-1) if split_loss else Replicate()
    plan["head"] = parallel.ColwiseParallel(output_layouts=logits, use_local_output=not split_loss)
    parallel.parallelize_module(module, mesh, plan)
    # A compiled layer's backward fails if its input is a collective that is still pending.
    module.embed.register_forward_hook(lambda _module, _inputs, output: output.clone())
    for layer in module.layers:
        layer.compile(dynamic=False)
    whole_loss = torch.compile(cross_entropy, dynamic=False)

    def backward() -> Tensor:
        if not split_loss:
            return backward_of(whole_loss(module(batch["tokens"]), batch["labels"]))
        with parallel.loss_parallel():
            return backward_of(cross_entropy(module(batch["tokens"]), batch["labels"])).to_local()

    # Fused AdamW cannot mix DTensors and plain tensors in one group.
    kinds = [[p for p in module.parameters() if (p.ndim == 1) == flat] for flat in (True, False)]
    return torch_step([{"params": group} for group in kinds], backward)


def tp_sides() -> dict[str, Step]:
    rows = dict.fromkeys(("embed", "head", "*.[qkv]", "*.gate", "*.up"), P("tp"))
    layout = shard({"params": rows | dict.fromkeys(("*.o", "*.down"), P(None, "tp"))})
    return {
        "torch DTensor TP + compile": dtensor_tp(split_loss=False),
        "torch DTensor TP + compile, parallel loss": dtensor_tp(split_loss=True),
        **own_sides("fntrainer", Trainer, SIZE, layout, mesh=ft.Mesh("cpu", tp=2)),
    }


class Stage(nn.Module):
    def __init__(self, whole: Llama, start: int, end: int, last: bool) -> None:
        super().__init__()
        self.first = whole.embed if start == 0 else nn.Identity()
        self.layers, self.tables = whole.layers[start:end], (whole.cos, whole.sin)
        self.last = nn.Sequential(whole.norm, whole.head) if last else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        x = self.first(x)
        for layer in self.layers:
            x = layer(x, *self.tables)
        return self.last(x)


def torch_pipeline(kind: Any, cuts: list[int], ranks: list[int], compiled: bool) -> Step:
    """Stage i has layers cuts[i] to cuts[i + 1], and runs on ranks[i]."""
    module, batch = build(SIZE)
    own = [index for index, rank in enumerate(ranks) if rank == dist.get_rank()]
    parts = nn.ModuleList(Stage(module, cuts[i], cuts[i + 1], i == len(ranks) - 1) for i in own)
    for part in parts if compiled else ():
        part.compile(dynamic=False)
    stages = [
        pipelining.PipelineStage(part, index, len(ranks), torch.device("cpu"))
        for part, index in zip(parts, own, strict=True)
    ]
    # A compiled graph cannot have its backward split, as zero-bubble schedules need.
    loss = torch.compile(cross_entropy, dynamic=False) if compiled else cross_entropy
    schedule = kind(stages if len(stages) > 1 else stages[0], MICROBATCHES, loss_fn=loss)

    def backward() -> Tensor:
        losses: list[Tensor] = []
        inputs = [batch["tokens"]] if 0 in own else []
        schedule.step(*inputs, target=batch["labels"], losses=losses, return_outputs=False)
        mean = torch.stack(losses).mean().detach() if losses else torch.zeros(())
        dist.broadcast(mean, ranks[-1])
        return mean

    return torch_step(parts.parameters(), backward)


def pipeline_sides() -> dict[str, Step]:
    halves, uneven, quarters = [0, 2, 4], [0, 3, 4], [0, 1, 3, 4, 4]
    sides = {
        "torch 1F1B + compile": (pipelining.Schedule1F1B, halves, [0, 1], True),
        "torch 1F1B + compile, 3 + 1 layers": (pipelining.Schedule1F1B, uneven, [0, 1], True),
        "torch interleaved + compile": (
            pipelining.ScheduleInterleaved1F1B,
            [0, 2, 3, 4, 4],
            [0, 1, 0, 1],
            True,
        ),
        "torch ZBV": (pipelining.ScheduleZBVZeroBubble, quarters, [0, 1, 1, 0], False),
    }
    peers = {name: torch_pipeline(*options) for name, options in sides.items()}
    for name in ("1f1b", "zbv"):
        stages, mesh = pipeline("pp", MICROBATCHES, name), ft.Mesh("cpu", pp=2)
        peers |= own_sides(f"fntrainer {name}", Trainer, SIZE, stages, mesh=mesh)
    return peers


WORK = {"fsdp": fsdp_sides, "tp": tp_sides, "pipeline": pipeline_sides}


def run(name: str) -> dict[str, list[float]]:
    return race(WORK[name](), rounds=15, steps=2)


if __name__ == "__main__":
    for chosen in sys.argv[1:] or WORK:
        peak = matmul_peak()
        times = ft.launch(run, 2, chosen)[0]
        report(f"small, {chosen}, 2 ranks", times, "torch")
        report_shares(SIZE, times, peak)
        if "fntrainer + overlap" in times:
            pair = {"without": times["fntrainer"], "with overlap": times["fntrainer + overlap"]}
            report("overlap", pair, "without")
