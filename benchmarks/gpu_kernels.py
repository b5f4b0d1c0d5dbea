"""The code that full-width steps run on an H100. It needs no GPU.

    python benchmarks/gpu_kernels.py
    python benchmarks/gpu_kernels.py llama --layers 2 --list  # Each kernel by name too.

`llama` is gpu_llama.py's step beside torch.compile's, `experts` is a rank's share of DeepSeek-V3
16B's experts, and `fsdp` is a rank's share of a Llama 3.1 8B layer. Inductor generates the code,
and one step of it is dry-run on the tests' stand-in device. Then Triton compiles the kernels
for sm_90. These are counts: they say nothing about how fast a kernel is.
"""

import argparse
import dataclasses
import functools
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

if __name__ == "__main__" and os.environ.get("TRITON_INTERPRET") != "0":
    # The stand-in must load before torch, and Triton must compile where tests interpret.
    launcher = Path(__file__).resolve().parents[1] / "tests" / "standin"
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    os.execve(sys.executable, [sys.executable, launcher, *sys.argv], environment)

import gpu_llama
import gpu_survey
import torch
import triton
from gpu_survey import INDUCTOR_OPTIONS, Survey
from torch import Tensor
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

import fntrainer as ft
from fntrainer import P
from fntrainer.models import llama
from fntrainer.transforms import mixed_precision, overlap, shard

RANKS = 8
# tests/ops/test_experts.py shows that these touch no row of padding.
_STOP_AT_REAL_ROWS = ("gather_rows", "sum_rows", "swiglu_rows", "swiglu_rows_backward")


def survey(make_step: Callable[[Any], gpu_llama.Step], config: llama.Config, batch: Any) -> Survey:
    """`make_step` takes the parameters. `batch` may be abstract."""

    def make() -> Callable[[], object]:
        abstract = _abstract_params(config), batch
        params, given = ft.tree.map(lambda x: torch.empty_like(x, device="cuda"), abstract)
        return functools.partial(make_step(params), given)

    return gpu_survey.survey(make)


def _abstract_params(config: llama.Config) -> Any:
    return ft.eval_shape(lambda key: llama.init(key, config), ft.random.key(0))


def _abstract(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def compile_for_sm90(kernel: CachingAutotuner) -> bytes:
    """In the kernel's first configuration."""
    with torch._inductor.config.patch(INDUCTOR_OPTIONS):
        return kernel._precompile_config(kernel.configs[0]).kernel.asm["cubin"]


def thread_usage(cubin: bytes) -> tuple[int, int]:
    """A thread's registers, and its bytes of stack."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    registers, stack = re.findall(r"REG:(\d+) STACK:(\d+)", usage)[0]
    return int(registers), int(stack)


def report(side: str, found: Survey, options: argparse.Namespace) -> None:
    usage = [thread_usage(compile_for_sm90(x)) for x in found.launches if not options.no_sm90]
    most = [max(column) for column in zip(*usage, strict=True)] or ["-", "-"]
    print(
        f"{side:<18} {len(found.launches):>7} {len(found.generated):>8} {found.calls:>6}"
        f" {found.generated_bytes / 1e9:>6.1f} {found.aten_bytes / 1e9:>6.1f}"
        f" {found.largest_buffer / 2**20:>11.0f} {found.peak_bytes / 2**30:>8.1f}"
        f" {most[0]:>9} {most[1]:>5}",
        flush=True,
    )
    list_kernels(found, options)


def list_kernels(found: Survey, options: argparse.Namespace) -> None:
    if not options.list:
        return
    moved: Counter[Any] = Counter()
    for each in found.generated:
        moved[each.kernel] += each.bytes
    for kernel, size in moved.most_common():
        print(f"{found.launches[kernel]:>35} {size / 1e9:>13.2f}  {kernel.fn.__name__}")
    for name, count in Counter(each.kernel for each in found.named_calls).most_common():
        print(f"{count:>42} {'':>6}  {name}")


def promising(params: Any, **options: Any) -> gpu_llama.Step:
    """The step under `max_documents`, as recipes run it."""
    return ft.ops.max_documents(64)(gpu_llama.ours(params, **options))


def count_llama(options: argparse.Namespace) -> None:
    config = dataclasses.replace(gpu_llama.LLAMA_1B, num_hidden_layers=options.layers)
    ids = _abstract(options.batch_size, options.seq_len, dtype=torch.int64)
    plain = {"tokens": ids, "labels": ids}
    sides = {
        "fntrainer": (gpu_llama.ours, plain),
        "packed": (promising, plain | {"segment_ids": ids}),
        "packed, no promise": (gpu_llama.ours, plain | {"segment_ids": ids}),
        "torch.compile": (gpu_llama.compiled, plain),
    }
    print(f"Llama 3.2 1B: {options.layers} layers, {list(ids.shape)} tokens, bfloat16 moments")
    print(f"{'':<19}{' Triton ':-^16}  other {' GB in ':-^13} {'':<20} {' sm_90, most ':-^15}")
    print(f"{'':<19}kernels launches  calls Triton   ATen largest MiB peak GiB registers stack")
    totals = {}
    for side, (make, batch) in sides.items():
        if side in (options.side or sides):
            # Without CUDA graphs, which launch the same kernels.
            found = survey(functools.partial(make, config=config, graphs=False), config, batch)
            report(side, found, options)
            moved = found.generated_bytes + found.aten_bytes
            totals[side] = moved, len(found.generated) + found.calls
    if {"fntrainer", "torch.compile"} <= set(totals):
        ours, theirs = totals["fntrainer"], totals["torch.compile"]
        print(f"Bytes outside matmuls and attention: {ours[0] / theirs[0]:.2f} of the peer's.")
        print(f"Launches and calls: {ours[1]}, against {theirs[1]}.")


def count_experts(options: argparse.Namespace) -> None:
    tokens, width, hidden, experts, top_k = 4096, 2048, 1408, 64, 6
    real, rows = tokens * top_k, RANKS * tokens * min(top_k, experts // RANKS)
    shapes = [(experts, hidden, width)] * 2 + [(experts, width, hidden)]
    params = [_abstract(*shape) for shape in shapes]
    batch = {
        "x": _abstract(RANKS * tokens, width),
        "chosen": _abstract(RANKS * tokens, top_k, dtype=torch.int64),
        "weights": _abstract(RANKS * tokens, top_k, dtype=torch.float32),
    }

    def step(params: Any, batch: Any) -> Any:
        def loss(params: Any, x: Tensor, weights: Tensor) -> Tensor:
            return ft.ops.experts(x, batch["chosen"], weights, *params).float().square().sum()

        return ft.value_and_grad(loss, (0, 1, 2))(params, batch["x"], batch["weights"])

    train = ft.jit(step, shard(dict.fromkeys(("params", "batch"), P("ep"))), mesh=_mesh("ep"))
    lowered = train.lower(params, batch)
    found = gpu_survey.survey(lambda: gpu_survey.first_rank(lowered), not options.no_sm90)
    # For each operand that has a row for every choice: its bytes, and the share that is touched.
    moved, by_row = found.generated_bytes + found.aten_bytes, []
    for each in found.generated:
        by_row += [(x.nbytes, 1.0) for x in each.operands if x.numel() >= rows * hidden]
    for each in (each for each in found.named_calls if each.kernel in _STOP_AT_REAL_ROWS):
        shares = [(x.nbytes, real / rows if len(x) == rows else 1.0) for x in each.operands]
        by_row += [pair for pair in shares if pair[1] < 1]
        moved += round(sum(size * share for size, share in shares))
    touched = sum(size * share for size, share in by_row) / sum(size for size, _ in by_row)
    print(
        f"DeepSeek-V3 16B's experts at ep={RANKS}, forward and backward on {tokens} tokens a rank"
    )
    print(f"Buffers have {rows} rows, of which {real} are real under balanced routing.")
    print(
        f"Kernels around the grouped matmuls touch {touched * rows / real:.2f} times the real rows,"
        f" and move {moved / 1e9:.2f} GB, with {found.host_waits} host waits."
    )
    if found.cubins:
        registers, stack = map(max, zip(*map(thread_usage, found.cubins), strict=True))
        print(f"For sm_90, the experts' own take up to {registers} registers and {stack} of stack.")
    list_kernels(found, options)


def count_fsdp(options: argparse.Namespace) -> None:
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8}
    config = llama.Config(vocab_size=64, num_hidden_layers=2, num_attention_heads=32, **sizes)
    params, ids = _abstract_params(config), _abstract(RANKS, 8192, dtype=torch.int64)
    batch = {"tokens": ids, "labels": ids}

    def step(params: Any, batch: Any) -> Any:
        return ft.grad(llama.loss)(params, batch, config)

    transforms = mixed_precision(), shard({"batch": P("dp")}, fsdp="dp"), overlap()
    train = ft.jit(step, *transforms, mesh=_mesh("dp"))
    found = gpu_survey.survey(lambda: gpu_survey.first_rank(train.lower(params, batch)))
    # No activation has as many elements as a matrix, or as a rank's part of one.
    matrices = [x.numel() for x in ft.tree.leaves(params["layers"]) if x.ndim == 2]
    sizes_of_weights = {size // parts for size in matrices for parts in (1, RANKS)}
    casts = sum(
        each.bytes
        for each in found.generated
        if max(x.numel() for x in each.operands) in sizes_of_weights
    )
    casts, buckets = (size / config.num_hidden_layers / 1e9 for size in (casts, found.aten_bytes))
    print(f"A Llama 3.1 8B layer under FSDP over {RANKS} ranks, with mixed precision and overlap")
    print(
        f"Copied around its collectives: {casts + buckets:.2f} GB, of which casts"
        f" are {casts:.2f} and buckets {buckets:.2f}."
    )
    list_kernels(found, options)


def _mesh(axis: str) -> ft.Mesh:
    return ft.Mesh("cuda", **{axis: RANKS})


def main() -> None:
    counts = {"llama": count_llama, "experts": count_experts, "fsdp": count_fsdp}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("work", nargs="?", choices=counts, help="one count, in place of all three")
    parser.add_argument("--layers", type=int, default=gpu_llama.LLAMA_1B.num_hidden_layers)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--seq-len", type=int, default=2048)
    parser.add_argument("--side", action="append", help="of Llama's rows, only this one")
    parser.add_argument("--list", action="store_true", help="list each step's kernels")
    parser.add_argument("--no-sm90", action="store_true", help="do not compile the kernels")
    options = parser.parse_args()
    print(f"torch {torch.__version__}, Triton {triton.__version__}")
    for name in [options.work] if options.work else counts:
        print()
        counts[name](options)


if __name__ == "__main__":
    main()
