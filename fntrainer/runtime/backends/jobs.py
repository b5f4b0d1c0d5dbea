"""Gets each region's kernel: from the disk, from another process at work on it, or from Inductor.

A process passes over the regions that others have locked, so ranks divide the work among them. It
waits for a lock only when it holds none.
"""

import contextlib
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from fntrainer import _progress, _torch
from fntrainer.display import counted
from fntrainer.ir.instructions import Region
from fntrainer.runtime.backends import cpp, disk_cache, inductor, kernel_cache
from fntrainer.runtime.backends.eager import Kernel, Reuses

_unfinished: list["_Job"] = []


def from_disk(region: Region, reuses: Reuses) -> Kernel | None:
    name = _name(region, reuses)
    kernel = kernel_cache.load(name) if name else None
    return _unshared(lambda: kernel) if kernel else None


def compile_graph(region: Region, reuses: Reuses) -> Kernel:
    """Begins to compile. The kernel's first call waits for the rest, unless `finishing` has."""
    if kernel := from_disk(region, reuses):
        return kernel
    for built in [job for job in _unfinished if job.is_built()]:
        built.finish()
    job = _Job(region, reuses)
    if job.lock.try_acquire():
        job.begin()
    _unfinished.append(job)

    def finished() -> Kernel:
        if job in _unfinished:
            _finish_all()
        return job.finish()

    return _unshared(finished)


@contextlib.contextmanager
def finishing() -> Iterator[None]:
    """On leaving, waits for every kernel. After an error, it leaves no other process waiting."""
    try:
        yield
    except BaseException:
        _abandon_all()
        raise
    _finish_all()


def _finish_all() -> None:
    try:
        cpp.start_all()
        for job in sorted(_unfinished, key=lambda job: job.building is None):
            whom = "the C++ compiler" if job.building else "another process"
            _progress.describe(
                f"waiting for {whom}, with {counted(len(_unfinished), 'region')} left"
            )
            job.finish()
    finally:
        _abandon_all()


def _abandon_all() -> None:
    while _unfinished:
        _unfinished.pop().lock.release()


def _name(region: Region, reuses: Reuses) -> str | None:
    return kernel_cache.name_of((region.key, region.devices, reuses, inductor.settings()))


class _Job:
    def __init__(self, region: Region, reuses: Reuses) -> None:
        self._region, self._reuses, self._name = region, reuses, _name(region, reuses)
        self._kernel: Kernel | None = None
        self.building: inductor.Building | None = None
        # Ranks on different GPUs each write their own wrapper, but share Triton's binaries.
        self.lock = disk_cache.Lock(disk_cache.digest(region.key, reuses, inductor.settings()))

    def begin(self) -> None:
        try:
            if self._name and (found := kernel_cache.load(self._name)):
                self.building = inductor.Building([], lambda: found)
                return
            if any(device and device.type == "cuda" for device in self._region.devices):
                _keep_triton_binaries()
            if self._name:
                kernel_cache.load_artifacts(self._name)
            self.building = inductor.generate(self._region, self._reuses, self._name)
        except BaseException:
            self.lock.release()
            raise

    def is_built(self) -> bool:
        return self.building is not None and all(code.is_built() for code in self.building.codes)

    def finish(self) -> Kernel:
        if self._kernel is None:
            try:
                if self.building is None:
                    self.lock.acquire()
                    self.begin()
                assert self.building is not None
                self._kernel, self.building = self.building.finish(), None
            finally:
                self.lock.release()
                if self in _unfinished:
                    _unfinished.remove(self)
        return self._kernel


def _keep_triton_binaries() -> None:
    if "TRITON_CACHE_DIR" not in os.environ and disk_cache.can_write():
        os.environ["TRITON_CACHE_DIR"] = os.path.join(disk_cache.folder() or "", "triton")


def _unshared(finished: Callable[[], Kernel]) -> Kernel:
    """Inductor drops copies, and may return one buffer twice. The first run shows where."""
    kernel: Kernel | None = None
    shared: list[int] = []

    def run(inputs: list[Any]) -> Sequence[Any]:
        nonlocal kernel, shared
        if kernel is None:
            owners = [StorageWeakRef(x.untyped_storage()) for x in inputs]
            results = finished()(inputs)
            memory = [StorageWeakRef(x.untyped_storage()) for x in results]
            shared = [i for i, found in enumerate(memory) if found in (*owners, *memory[:i])]
            kernel = finished()
        else:
            results = kernel(inputs)
        return _with_copies(results, shared) if shared else results

    return run


def _with_copies(results: Sequence[Any], shared: list[int]) -> list[Any]:
    """A GPU copies all those of one dtype in one launch."""
    found, groups = list(results), defaultdict(list)
    for index in shared:
        groups[found[index].dtype, found[index].device].append(index)
        found[index] = torch.empty_like(found[index])
    for group in groups.values():
        _torch.copy_each([found[i] for i in group], [results[i] for i in group])
    return found
