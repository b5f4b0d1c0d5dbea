"""Has glibc keep the memory that a step frees, as CUDA's allocator does."""

import ctypes
import os
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # mallopt's parameters.
_NEVER, _LARGEST_ALLOWED = -1, 32 * 2**20


def keep_freed_memory() -> None:
    """Otherwise each step faults its activations' pages in again, for up to a fifth of its time.

    It holds for the whole process, so only recipes call it. The user's own setting comes first.
    """
    if platform.libc_ver()[0] == "glibc" and "MALLOC_TRIM_THRESHOLD_" not in os.environ:
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_MMAP_THRESHOLD, _LARGEST_ALLOWED)
        mallopt(_TRIM_THRESHOLD, _NEVER)
