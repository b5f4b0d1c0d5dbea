"""A stand-in for two H100s, on which a CPU build of torch runs the product's CUDA branches.

Put `tests/standin` between `python` and its arguments. Child processes, ranks too, inherit it:

    python tests/standin script.py
    python tests/standin -m fntrainer train tiny device=cuda
    python tests/standin -m fntrainer selftest --backend eager
    STANDIN_GPUS=4 python tests/standin -m torch.distributed.run --nproc-per-node 4 script.py

A test only needs the `cuda` marker; see plugin.py. docs/gpu.md says what the stand-in can show.

`torch.cuda.memory_allocated`, `memory_reserved`, their peaks and `set_per_process_memory_fraction`
work. Only reserved memory counts a graph's pool. For what CUDA does not report:

    with standin.counting() as counts:
        step(x)
    assert counts.host_waits == 0

    with standin.dry_run():         # Computes nothing, so that real sizes cost no time or memory.
    with standin.attention_noise(1e-3):   # Attention's backward differs from run to run.
"""

import contextlib
import dataclasses
import os
import sys
from collections import Counter
from pathlib import Path

from standin import native

# Each launch that Python makes: attention, grouped matmuls, collectives, replays, Triton's kernels.
listeners = []


@dataclasses.dataclass
class Counts:
    host_waits: int = 0
    launches: int = 0
    operand_bytes: int = 0
    largest_allocation: int = 0
    calls: Counter = dataclasses.field(default_factory=Counter)  # Those of `listeners`, by name.


def is_active():
    return "standin.cuda" in sys.modules


def environment():
    """The environment in which a new Python process has the stand-in."""
    paths = [str(Path(__file__).with_name("site")), os.environ.get("PYTHONPATH")]
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


@contextlib.contextmanager
def counting():
    """Yields the `Counts` of the block, which are complete when it ends."""
    state, counts = native.state(), Counts()
    before = {name: getattr(state, name) for name in ("host_waits", "launches", "operand_bytes")}
    largest, state.largest_allocation = state.largest_allocation, 0
    listeners.append(lambda name: counts.calls.update([name]))
    try:
        yield counts
    finally:
        listeners.pop()
        for name, count in before.items():
            setattr(counts, name, getattr(state, name) - count)
        counts.largest_allocation = state.largest_allocation
        state.largest_allocation = max(largest, state.largest_allocation)


@contextlib.contextmanager
def dry_run():
    """Tensors get addresses and are counted, but hold nothing. `.item()` gives 0."""
    state = native.state()
    was_dry, state.is_dry = state.is_dry, True
    try:
        yield
    finally:
        state.is_dry = was_dry


@contextlib.contextmanager
def attention_noise(relative):
    """Perturbs attention's query gradient, which CUDA sums with atomic additions."""
    from standin import attention

    attention.generator.manual_seed(0)  # Earlier tests have drawn from it.
    previous, attention.noise = attention.noise, relative
    try:
        yield
    finally:
        attention.noise = previous
