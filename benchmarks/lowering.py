"""The time to trace and lower one step, as the mesh grows. It needs no ranks.

python benchmarks/lowering.py
"""

import statistics
import time

from model import SIZES, Trainer

import fntrainer as ft
from fntrainer import P
from fntrainer.transforms import overlap, shard

RANKS = (2, 16, 256)


def seconds_to_lower(ranks: int) -> float:
    transforms = shard({"batch": P("dp")}, fsdp="dp"), overlap()
    size = SIZES["small"]._replace(batch=2 * ranks)
    trainer = Trainer(size, *transforms, mesh=ft.Mesh("cpu", dp=ranks))
    start = time.process_time()
    trainer.train.lower(*trainer.state, trainer.batch)
    return time.process_time() - start


if __name__ == "__main__":
    rounds = [[seconds_to_lower(ranks) for ranks in RANKS] for _ in range(3)]
    medians = [statistics.median(times) for times in zip(*rounds, strict=True)]
    for ranks, median in zip(RANKS, medians, strict=True):
        print(
            f"FSDP on {ranks:3} ranks: {median:.1f} s of CPU, {median / medians[0]:.2f}x the first"
        )
