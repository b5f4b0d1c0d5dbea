"""Text as bytes: the split, the training batches and the validation batches."""

import os
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

import fntrainer as ft
from fntrainer.recipes.text import read_text

VOCAB_SIZE = 256

Batch = dict[str, Tensor]


class Corpus(NamedTuple):
    """Tokens as uint8: the first nine tenths of a text, and the last."""

    train: Tensor
    validation: Tensor


def load(path: str | None, seq_len: int) -> Corpus:
    """The corpus in the file `path`, or by default the source of Python's standard library."""
    if path is None:
        text = _standard_library()
    else:
        text = read_text(Path(os.path.expanduser(path)), "data file")
    raw = bytearray(text, "utf-8")
    needed = 10 * (seq_len + 1)
    if len(raw) < needed:
        name = "The standard library" if path is None else f"The data file {path!r}"
        raise ft.Error(
            f"{name} is too short: it has {len(raw):,} bytes, and seq_len={seq_len} needs "
            f"{needed:,} so that the last tenth holds a validation sequence.",
            "Set data.path to a longer text, or lower seq_len.",
        )
    tokens = torch.frombuffer(raw, dtype=torch.uint8)
    split = len(tokens) - len(tokens) // 10
    return Corpus(tokens[:split], tokens[split:])


def training_batch(tokens: Tensor, key: Tensor, step: int, batch_size: int, seq_len: int) -> Batch:
    """Sequences from random places, which depend only on `key` and `step`."""
    starts = ft.random.randint(
        ft.random.fold_in(key, step), (batch_size,), 0, len(tokens) - seq_len
    )
    return _windows(tokens, starts, seq_len)


def validation_batches(
    tokens: Tensor, max_tokens: int, batch_size: int, seq_len: int
) -> Iterator[Batch]:
    """Disjoint sequences of `tokens`: all that fit, or `max_tokens` worth, evenly spread."""
    available = (len(tokens) - 1) // seq_len
    count = min(available, max(1, max_tokens // seq_len))
    starts = torch.arange(count) * available // count * seq_len
    for first in range(0, count, batch_size):
        yield _windows(tokens, starts[first : first + batch_size], seq_len)


def _windows(tokens: Tensor, starts: Tensor, seq_len: int) -> Batch:
    positions = starts[:, None] + torch.arange(seq_len)
    return {"tokens": tokens[positions].long(), "labels": tokens[positions + 1].long()}


def _standard_library() -> str:
    # Top-level modules only: packages differ more between installs, and include site-packages.
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    return "".join(module.read_text("utf-8", "replace") for module in modules)
