"""The last passes, which no transform follows."""

import dataclasses
import functools
from pathlib import Path

import torch

from fntrainer.ir import kinds
from fntrainer.ir.instructions import Region
from fntrainer.ir.liveness import assign_stage_memory
from fntrainer.ir.program import ScheduledProgram
from fntrainer.ir.values import value_of


def cpu_matmul(program: ScheduledProgram) -> ScheduledProgram:
    """Lets compiled float32 matmuls take the project's own kernel, where that beats MKL's."""
    if not compiles_for_cpu(program) or not has_slow_blas():
        return program

    @functools.cache
    def mark(region: Region) -> Region:
        suits = any(_may_suit(value_of(x)) for x in region.graph.nodes if kinds.is_matmul(x))
        return dataclasses.replace(region, cpu_matmul=True) if suits else region

    return program.map_stages(lambda stage: stage.map_regions(mark))


def compiles_for_cpu(program: ScheduledProgram) -> bool:
    """A plan for GPUs may have been traced on CPU values, so the mesh is asked too."""
    return program.backend != "eager" and (program.mesh is None or program.mesh.device == "cpu")


def _may_suit(result: object) -> bool:
    """The backend decides for each matmul, once it knows the operands and the threads."""
    if not isinstance(result, torch.Tensor):
        return False
    return result.is_cpu and result.dtype == torch.float32 and result.shape[-1:].numel() % 16 == 0


@functools.cache
def has_slow_blas() -> bool:
    """MKL is tuned for Intel, and leaves out AVX-512 on AMD. oneDNN is slow on small sizes."""
    description = Path("/proc/cpuinfo")
    is_amd = description.exists() and "AuthenticAMD" in description.read_text()
    return is_amd and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def assign_memory(program: ScheduledProgram) -> ScheduledProgram:
    """Frees each buffer at its last use, and updates donated state and accumulators in place."""
    return program.map_stages(assign_stage_memory)
