"""Carries collectives among CPU ranks of one machine through memory that they share.

A rank writes each message into its own outbox, and a header into a pipe to each other member.
Reading that pipe is the wait, and its end tells that the member has gone.
"""

import contextlib
import json
import os
import select
import struct
import uuid
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fntrainer.runtime.distributed.world import BEFORE_LEAVING, World

# A rank's outbox. Only the part that is used takes memory.
_CAPACITY = 32 * 2**20
_ALIGNMENT = 64
_MOST_MEMBERS = 8  # Each takes two file descriptors.
_MOST_BLOCKS = 256  # So many headers fit in the smallest pipe, so that writing one never waits.
_HEADER = struct.Struct("qq")


@dataclass(eq=False)
class Block:
    """A message's bytes in each outbox, or none if it must travel through gloo.

    Attributes:
        follows: The blocks that every member has read by the time that it starts this one.
    """

    start: int
    size: int
    follows: list["Block"]

    @property
    def header(self) -> bytes:
        return _HEADER.pack(self.start, self.size)


class Outboxes:
    """One for each member of a group. All members start and finish its messages in one order.

    So they choose the same blocks, and need no word from each other to use one again. Until
    `connect` succeeds, no message has room.
    """

    def __init__(self) -> None:
        self._memory: dict[int, Tensor] = {}
        self._readers: dict[int, int] = {}
        self._writers: list[int] = []
        self._busy: list[Block] = []
        self._read: list[Block] = []
        self._unheard: list[Block] = []
        self._descriptors = contextlib.ExitStack()
        weakref.finalize(self, self._descriptors.close)

    def connect(self, world: World, members: Sequence[int]) -> None:
        """Every rank must call it. Members on other machines leave their group unconnected."""
        self._seconds = world.timeout.total_seconds()
        others = [rank for rank in members if rank != world.rank]
        offer, memory = None, {}
        with contextlib.ExitStack() as offered:
            with contextlib.suppress(AttributeError, OSError):  # Only Linux has the means.
                offer = self._offer(others, offered) if len(members) <= _MOST_MEMBERS else None
            offers = world.exchange("offering shared memory", json.dumps(offer))
            with contextlib.suppress(OSError, RuntimeError):
                memory = {rank: self._accept(json.loads(offers[rank]), world) for rank in members}
            answers = world.exchange("accepting shared memory", str(bool(memory)))
        if all(answers[rank] == "True" for rank in members):
            self._memory = memory
            BEFORE_LEAVING.add(self)
        else:
            self.close()

    def close(self) -> None:
        self._memory = {}
        self._descriptors.close()

    def reserve(self, size: int) -> Block:
        start = 0
        for block in sorted(self._busy, key=lambda block: block.start):
            if start + size <= block.start:
                break
            start = -(-(block.start + block.size) // _ALIGNMENT) * _ALIGNMENT
        fits = bool(self._memory) and start + size <= _CAPACITY and len(self._busy) < _MOST_BLOCKS
        block, self._read = Block(start, size if fits else 0, self._read), []
        self._busy += [block] * fits
        return block

    def view(self, rank: int, block: Block) -> Tensor:
        return self._memory[rank][block.start : block.start + block.size]

    def announce(self, block: Block) -> None:
        """Call once this rank's message is in its outbox."""
        self._unheard.append(block)
        for pipe in self._writers:
            with contextlib.suppress(BrokenPipeError):  # The wait says so.
                os.write(pipe, block.header)

    def wait(self, block: Block) -> None:
        """Until each member has announced it. A failure is a RuntimeError, as gloo's are."""
        while block in self._unheard:
            expected = self._unheard.pop(0).header
            for rank, pipe in self._readers.items():
                poll = select.poll()
                poll.register(pipe, select.POLLIN)
                if not poll.poll(min(self._seconds * 1000, 2**31 - 1)):
                    raise RuntimeError(f"Timed out after {self._seconds:g} s on rank {rank}.")
                if not (header := os.read(pipe, _HEADER.size)):
                    raise RuntimeError(f"Connection closed by rank {rank}.")
                if header != expected:
                    raise RuntimeError(f"Rank {rank} is out of step: it sent another message.")

    def release(self, block: Block) -> None:
        """Call once this rank has read each member's message."""
        self._busy = [other for other in self._busy if other not in block.follows]
        block.follows = []
        self._read += [block] * bool(block.size)

    def _offer(self, others: Sequence[int], offered: contextlib.ExitStack) -> dict[str, Any]:
        # Unlike a file in /dev/shm, this has no small limit in a container and leaves nothing.
        name = f"fntrainer-{uuid.uuid4().hex}"
        offered.callback(os.close, outbox := os.memfd_create(name))
        os.ftruncate(outbox, _CAPACITY)
        pipes = {}
        for rank in others:
            self._readers[rank], pipes[rank] = os.pipe()
            self._descriptors.callback(os.close, self._readers[rank])
            offered.callback(os.close, pipes[rank])
        return {"name": name, "pid": os.getpid(), "outbox": outbox, "pipes": pipes}

    def _accept(self, offer: dict[str, Any] | None, world: World) -> Tensor:
        path = offer and f"/proc/{offer['pid']}/fd/{offer['outbox']}"
        # On another machine, that path is some other process's.
        if not offer or offer["name"] not in os.readlink(str(path)):
            raise FileNotFoundError(path)
        if (pipe := offer["pipes"].get(str(world.rank))) is not None:
            self._writers.append(os.open(f"/proc/{offer['pid']}/fd/{pipe}", os.O_WRONLY))
            self._descriptors.callback(os.close, self._writers[-1])
        with torch.inference_mode(False):
            return torch.from_file(str(path), True, _CAPACITY, dtype=torch.uint8, device="cpu")
