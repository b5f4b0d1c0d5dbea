"""Keeps the tokens of some files on disk, so that they are tokenised once.

A cache file is named by what was asked for: the paths, the keys and the tokenizer. It is stamped
with the files' sizes and times, so changed files replace their cache and do not add another.
"""

import contextlib
import hashlib
import os
import stat
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO

from fntrainer._files import cache_folder, try_lock
from fntrainer.errors import Error
from fntrainer.recipes.data import tokenfile
from fntrainer.recipes.data.corpus import Contents, Encoder, Rules
from fntrainer.recipes.data.sources import File
from fntrainer.recipes.data.tokenfile import Bits, Damaged, Run, TokenFile
from fntrainer.recipes.data.tokenizer import Tokens
from fntrainer.recipes.text import reading

# Raise it when the file's layout changes, or the same input would give other tokens.
_VERSION = 5
_SECONDS_BETWEEN_REPORTS = 10.0

Say = Callable[[str], object]


class Cache:
    """The tokens of `files`, built now if no sound and current copy is on disk."""

    def __init__(self, files: Sequence[File], rules: Rules, say: Say) -> None:
        self._files, self._rules, self._say, settings = files, rules, say, rules.settings
        asked = [(str(file.path.resolve()), file.format, file.may_be_metadata) for file in files]
        keys = settings.field, settings.train_on, settings.version == 1, rules.wants_pairs
        vocabulary = rules.tokenizer.fingerprint, rules.vocab_size
        name = _hash([_VERSION, asked, keys, vocabulary]).hex()[:32]
        folder = Path(os.path.expanduser(settings.cache)) if settings.cache else default_folder()
        self.path = folder / f"{name}.tokens"
        self._is_optional = settings.cache is None
        self._file = self._open()
        self.count, self.digest = self._file.count, self._file.digest
        self.contents = Contents.from_bytes(self._file.notes)

    def read(self, start: int, stop: int) -> tuple[Tokens, Bits, Bits]:
        """As `TokenFile.read`. A damaged file is built again on the spot."""
        with contextlib.suppress(Damaged):
            return self._file.read(start, stop)
        self._say(f"The data cache {self.path} is damaged. Building it again.")
        rebuilt = self._open(probe=(start, stop))
        if (rebuilt.count, rebuilt.digest) != (self.count, self.digest):
            raise Error(
                f"The data cache {self.path} was damaged, and its files have changed since.",
                "Put the files back as they were when the run began.",
            )
        self._file = rebuilt
        try:
            return rebuilt.read(start, stop)
        except Damaged:
            raise self._unwritable("it reads back damaged") from None

    def _open(self, probe: tuple[int, int] | None = None) -> TokenFile:
        # Before locking, so that a read-only cache works.
        if found := self._existing(probe):
            return found
        try:
            is_pipe = not all(stat.S_ISREG(state.st_mode) for state in self._states())
            if is_pipe or (self._is_optional and not _is_writable(self.path.parent)):
                with tempfile.TemporaryFile() as file:
                    return self._build(file, _stamp([]))
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self._lock():
                return self._existing(probe) or self._replace()
        except OSError as error:
            raise self._unwritable(error.strerror or str(error)) from None
        except Damaged:
            raise self._unwritable("it reads back damaged") from None

    def _existing(self, probe: tuple[int, int] | None) -> TokenFile | None:
        with contextlib.suppress(OSError, Damaged), self.path.open("rb") as file:
            found = TokenFile(file)
            if found.stamp == _stamp(self._states()):
                if probe and probe[1] <= found.count:
                    found.read(*probe)
                return found
        return None

    @contextlib.contextmanager
    def _lock(self) -> Iterator[None]:
        """On a file system without locks, each process builds its own copy."""
        with self.path.with_suffix(".lock").open("ab") as file:
            if (is_locked := try_lock(file)) is False:
                self._say(f"Waiting for another process to build the data cache {self.path}.")
                is_locked = try_lock(file, wait=True)
            if is_locked:
                for abandoned in self.path.parent.glob(f"{self.path.stem}.*.partial"):
                    abandoned.unlink(missing_ok=True)
            yield

    def _replace(self) -> TokenFile:
        states = self._states()
        _wait_for_clock_tick(states)
        partial = self.path.with_suffix(f".{uuid.uuid4().hex}.partial")
        try:
            with partial.open("x+b") as file:
                built = self._build(file, _stamp(states))
                os.fsync(file.fileno())
            for source, before, after in zip(self._files, states, self._states(), strict=True):
                if _stamp([before]) != _stamp([after]):
                    raise Error(
                        f"{source.name} changed while it was being read.",
                        "Start again when it is complete.",
                    )
            partial.replace(self.path)
        finally:
            partial.unlink(missing_ok=True)
        return built

    def _build(self, file: IO[bytes], stamp: bytes) -> TokenFile:
        encoder, vocab = Encoder(self._files, self._rules), self._rules.vocab_size
        runs = self._reporting(encoder.runs())
        tokenfile.write(file, runs, lambda: encoder.contents().to_bytes(), vocab, stamp)
        file.flush()
        return TokenFile(file)

    def _reporting(self, runs: Iterator[Run]) -> Iterator[Run]:
        count, reported_at, unit = 0, time.monotonic(), self._rules.tokenizer.unit
        for run in runs:
            yield run
            count += len(run.ids)
            if time.monotonic() - reported_at > _SECONDS_BETWEEN_REPORTS:
                self._say(f"Building the data cache: {count:,} {unit}s so far.")
                reported_at = time.monotonic()

    def _states(self) -> list[os.stat_result]:
        states = []
        for file in self._files:
            with reading(file.name):
                states.append(file.path.stat())
        return states

    def _unwritable(self, cause: str) -> Error:
        return Error(
            f"Cannot write the data cache in {str(self.path.parent)!r}: {cause}.",
            "Make room there, or set data.cache to another folder.",
        )


def default_folder() -> Path:
    return cache_folder() / "data"


def _is_writable(folder: Path) -> bool:
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder.is_dir() and os.access(folder, os.W_OK)


def _stamp(states: Sequence[os.stat_result]) -> bytes:
    # Tools such as `cp -p` set the modification time, but none can set the change time.
    return _hash([(state.st_size, state.st_mtime_ns, state.st_ctime_ns) for state in states])


def _wait_for_clock_tick(states: Sequence[os.stat_result]) -> None:
    """File times move in ticks, and a second edit within one would leave the stamp as it is."""
    newest = max(state.st_ctime_ns for state in states)
    tick = 0.02 if newest % 10**9 else 2.0
    time.sleep(min(tick, max(0.0, newest / 1e9 + tick - time.time())))


def _hash(value: object) -> bytes:
    return hashlib.sha256(ascii(value).encode()).digest()
