"""Carries collectives among CPU ranks of one machine through memory that they share.

gloo still carries each message's header, so waits, timeouts and failures remain its own.
"""

import contextlib
import os
import uuid
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fntrainer.runtime.distributed.world import World

# A rank's outbox. Only the part that is used takes memory.
_CAPACITY = 32 * 2**20
# Below this size, a message costs no more than its header would.
_SMALLEST = 32 * 2**10
_ALIGNMENT = 64


@dataclass(eq=False)
class Block:
    """A message's bytes in each outbox, or none if it must travel through gloo.

    Attributes:
        follows: The blocks that every member has read by the time that it starts this one.
    """

    start: int
    size: int
    follows: list["Block"]


class Outboxes:
    """One for each member of a group. All members start and finish its messages in one order.

    So they choose the same blocks, and need no word from each other to use one again.
    """

    def __init__(self, memory: dict[int, Tensor]) -> None:
        self._memory = memory
        self._busy: list[Block] = []
        self._read: list[Block] = []

    def reserve(self, size: int) -> Block:
        start = 0
        for block in sorted(self._busy, key=lambda block: block.start):
            if start + size <= block.start:
                break
            start = -(-(block.start + block.size) // _ALIGNMENT) * _ALIGNMENT
        fits = bool(self._memory) and _SMALLEST <= size <= _CAPACITY - start
        block, self._read = Block(start, size if fits else 0, self._read), []
        self._busy += [block] * fits
        return block

    def view(self, rank: int, block: Block, like: Tensor) -> Tensor:
        data = self._memory[rank][block.start : block.start + block.size]
        return data.view(like.dtype).view(like.shape)

    def release(self, block: Block) -> None:
        """Call once this rank has read each member's message."""
        self._busy = [other for other in self._busy if other not in block.follows]
        block.follows = []
        self._read += [block] * bool(block.size)


def connect(world: World, members: Sequence[int]) -> Outboxes:
    """Every rank must call it. Unless all can open their members' outboxes, none has room."""
    name, memory, path = f"fntrainer-{uuid.uuid4().hex}", {}, ""
    with contextlib.ExitStack() as stack:
        # Unlike a file in /dev/shm, this has no small limit in a container and leaves nothing.
        with contextlib.suppress(AttributeError, OSError):
            stack.callback(os.close, descriptor := os.memfd_create(name))
            os.ftruncate(descriptor, _CAPACITY)
            path = f"/proc/{os.getpid()}/fd/{descriptor}"
        offers = world.exchange("offering shared memory", f"{name} {path}")
        with contextlib.suppress(OSError, RuntimeError):
            memory = {rank: _open(*offers[rank].split(" ")) for rank in members}
        answers = world.exchange("opening shared memory", str(bool(memory)))
    return Outboxes(memory if all(answers[rank] == "True" for rank in members) else {})


def _open(name: str, path: str) -> Tensor:
    if name not in os.readlink(path):  # On another machine, the path is some other process's.
        raise FileNotFoundError(path)
    with torch.inference_mode(False):
        return torch.from_file(path, True, _CAPACITY, dtype=torch.uint8, device="cpu")
