"""Imports, tracing and lowering make millions of objects that stay alive.

Collecting garbage meanwhile only costs time.
"""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def gc_paused() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Pauses, and then puts the new objects straight into the oldest generation."""
    with gc_paused():
        before = gc.get_count()[0]
        yield
        # Each younger generation's collection would visit them all. What is frozen stays so.
        if gc.get_count()[0] - before > 100_000 and not gc.get_freeze_count():
            gc.freeze()
            gc.unfreeze()
