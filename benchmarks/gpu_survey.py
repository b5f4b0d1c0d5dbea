"""Counts what a step launches and moves on the tests' stand-in for an H100, computing nothing."""

import contextlib
import dataclasses
import io
import types
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import standin
import torch
import torch.distributed as dist
import triton
from standin import stream
from standin.stream import launch
from torch import Tensor
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

from fntrainer.ir.instructions import Argument
from fntrainer.runtime import effects
from fntrainer.runtime.backends import compile_region
from fntrainer.runtime.distributed import communicator
from fntrainer.runtime.distributed.channels import channels
from fntrainer.runtime.executor import Executor

INDUCTOR_OPTIONS = {
    "benchmark_kernel": True,  # Each kernel then carries Inductor's count of its bytes.
    "shape_padding": False,  # It would time matmuls.
    "use_static_cuda_launcher": False,  # It would load libcuda.
}


class Launch(NamedTuple):
    """`kernel` is one of Inductor's, or the name of any other that Python starts."""

    kernel: CachingAutotuner | str
    operands: list[Tensor]  # With shapes only.
    bytes: int


@dataclasses.dataclass
class Survey:
    """One steady step. Calls are matmuls, attention, the project's own kernels and ATen's."""

    generated: list[Launch] = dataclasses.field(default_factory=list)
    named_calls: list[Launch] = dataclasses.field(default_factory=list)
    calls: int = 0
    aten_bytes: int = 0  # Those of ATen's calls other than matmuls and attention.
    host_waits: int = 0
    largest_buffer: int = 0
    peak_bytes: int = 0
    cubins: set[bytes] = dataclasses.field(default_factory=set)  # Of the project's own kernels.

    @property
    def launches(self) -> Counter[Any]:
        return Counter(each.kernel for each in self.generated)

    @property
    def generated_bytes(self) -> int:
        return sum(each.bytes for each in self.generated)


def survey(make_step: Callable[[], Callable[[], object]], for_sm90: bool = False) -> Survey:
    """`make_step` allocates the step's state. Its first run compiles, and the second is counted."""
    found = Survey()
    with standin.dry_run(), _recording(found, for_sm90):
        step = make_step()
        step()
        found.generated.clear()
        found.named_calls.clear()
        torch.cuda.reset_peak_memory_stats()
        with standin.counting() as counts:
            step()
        effects.settle()
    found.calls, found.host_waits = counts.launches, counts.host_waits
    apart = (each for each in found.named_calls if each.kernel != "fused_adamw")
    named = (x.nbytes for each in apart for x in each.operands)
    found.aten_bytes = counts.operand_bytes - sum(named)
    found.largest_buffer = counts.largest_allocation
    found.peak_bytes = torch.cuda.max_memory_allocated()
    return found


def first_rank(lowered: Any) -> Callable[[], None]:
    """A run of rank 0, on NCCL's branch. Only the collectives themselves are left out."""
    program = lowered._program
    stage, gpu = program.stages[0], torch.device("cuda")
    world: Any = types.SimpleNamespace(rank=0, device=gpu, group=mock.Mock(), watch=mock.Mock())
    rank = communicator.DistributedRank(world, program.mesh, channels(program))
    executor = Executor(stage, lambda region, reuses: compile_region(region, reuses, "inductor"))
    given: list[Tensor | None] = [None] * len(program.inputs)
    for buffer, source in stage.sources.items():
        if isinstance(source, Argument):
            like = buffer.value
            given[source.index] = torch.empty(like.shape, dtype=like.dtype, device=gpu)

    def run() -> None:
        with (
            mock.patch.multiple(communicator, _all_gather=_skip, _reduce_scatter=_skip),
            mock.patch.multiple(dist, all_reduce=_skip, all_to_all_single=_skip),
        ):
            for pending in executor.run(list(given), dict.fromkeys(program.mesh.shape, 0), rank):
                rank.finish(pending)

    return run


def _skip(*args: Any, **kwargs: Any) -> None:
    return None


@contextlib.contextmanager
def _recording(found: Survey, for_sm90: bool) -> Iterator[None]:
    view, run = stream.host_view, triton.JITFunction.run

    def generated(kernel: CachingAutotuner, *args: Any, **kwargs: Any) -> None:
        moved = round(kernel.inductor_meta["kernel_num_gb"] * 1e9)
        operands = [_shape_of(x) for x in args if isinstance(x, Tensor)]
        found.generated.append(Launch(kernel, operands, moved))

    def operand(x: Tensor) -> Any:
        found.named_calls[-1].operands.append(_shape_of(x))
        return view(x)

    def by_hand(kernel: Any, *args: Any, **kwargs: Any) -> None:
        if for_sm90:
            found.cubins.add(run(kernel, *args, **kwargs | {"warmup": True}).asm["cubin"])
        launch(kernel.__name__, None, *args)

    def flash(q: Tensor, k: Tensor, v: Tensor, is_causal: bool, enable_gqa: bool) -> Tensor:
        return torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, 0.0, is_causal)[0]

    def begin(name: str) -> None:
        found.named_calls.append(Launch(name, [], 0))

    with (
        torch._inductor.config.patch(INDUCTOR_OPTIONS),
        contextlib.redirect_stderr(io.StringIO()),  # That option prints each module's path.
        mock.patch.multiple(CachingAutotuner, run=generated, precompile=_skip),
        mock.patch.object(triton.JITFunction, "run", by_hand),
        mock.patch.object(stream, "host_view", operand),
        mock.patch.object(standin, "listeners", [begin]),
        mock.patch.object(effects, "_perform", _skip),  # Nothing computes the checks' flags.
        # A CPU build of torch cannot choose among CUDA's attention kernels.
        mock.patch("torch.nn.functional.scaled_dot_product_attention", flash),
        torch.library._scoped_library("aten", "IMPL") as library,
    ):
        for name in ("mm", "bmm", "addmm", "baddbmm"):
            library.impl(f"{name}.out", _matmul, "CUDA")
        library.impl("addmm_", lambda total, *args: _matmul(total, *args, out=total), "CUDA")
        library.impl("_fused_adamw_", _fused_adamw, "CUDA")
        # CUDA counts all of AdamW's steps in one call, where the CPU makes one for each leaf.
        library.impl("_foreach_add_.Scalar", lambda *_: launch("count_steps", None), "CUDA")
        yield


def _matmul(*operands: Tensor, out: Tensor, **factors: Any) -> Tensor:
    launch("matmul", None, *operands, out)
    return out


def _fused_adamw(*lists: list[Tensor], **options: Any) -> None:
    """Its schema says that it writes the gradients too, which it does only to unscale them."""
    params, grads, *moments = lists[:4]
    state = [x for leaves in (params, *moments) for x in leaves]
    launch("fused_adamw", None, *grads, *state, *state)


def _shape_of(x: Tensor) -> Tensor:
    """Holding the tensor itself would raise the peak. A broadcast dimension is stored once."""
    shape = [size if stride else 1 for size, stride in zip(x.shape, x.stride(), strict=True)]
    return torch.empty(shape, dtype=x.dtype, device="meta")
