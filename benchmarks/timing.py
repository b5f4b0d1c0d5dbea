"""Times several sides in one run, interleaved, so that their ratios survive a noisy machine."""

import statistics
import time
from collections.abc import Callable, Mapping

import torch
import torch.distributed as dist
from torch import Tensor

WARM_UP = 3


def race(
    sides: Mapping[str, Callable[[], Tensor]], rounds: int, steps: int, equal_losses: int = WARM_UP
) -> dict[str, list[float]]:
    """Each side's seconds a step in each round. Raises unless so many first losses agree."""
    losses = {
        name: [float(x()) for _ in range(WARM_UP)][:equal_losses] for name, x in sides.items()
    }
    for name, found in losses.items():
        expected = next(iter(losses.values()))
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=0, msg=f"{name}: {losses}")
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(rounds):
        for name, step in sides.items():
            step()  # Takes the caches back from the previous side.
            _together()
            start = time.perf_counter()
            for _ in range(steps):
                step()
            _together()
            seconds[name].append((time.perf_counter() - start) / steps)
    return seconds


def report(title: str, seconds: Mapping[str, list[float]], peers: str) -> None:
    """Prints each side's median, and its speed against the best side named `peers...`."""
    medians = {name: statistics.median(found) for name, found in seconds.items()}
    peer = min((name for name in seconds if name.startswith(peers)), key=medians.__getitem__)
    print(f"\n{title}: median step, and speed against {peer} (median and range over rounds)")
    for name, found in seconds.items():
        ratios = [theirs / ours for theirs, ours in zip(seconds[peer], found, strict=True)]
        spread = f"{min(ratios):.2f}-{max(ratios):.2f}"
        print(
            f"  {name:42} {medians[name] * 1e3:8.1f} ms  {statistics.median(ratios):.2f}x  {spread}"
        )


def _together() -> None:
    if dist.is_initialized():
        dist.barrier()
