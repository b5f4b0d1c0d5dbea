"""Validation and sampling. Both run uncompiled, because a compile costs more than they take."""

from typing import Any

import torch

import fntrainer as ft
from fntrainer.models import llama
from fntrainer.recipes.job import Job

_TEMPERATURE = 0.8


def validation_loss(job: Job, params: Any) -> float:
    """The mean loss per token, in nats."""
    total, count = torch.zeros((), dtype=torch.float64, device=job.device), 0
    for batch in job.validation_batches():
        size = batch["labels"].numel()  # The last batch may be short.
        total += llama.loss(params, batch, job.model).double() * size
        count += size
    return total.item() / count


def sample(job: Job, params: Any) -> str:
    """The model's continuation of the first validation sequence."""
    window = job.corpus.validation[: job.recipe.seq_len].to(job.device, torch.int64)
    key = job.sample_key.to(job.device)
    drawn = bytearray()
    for position in range(job.recipe.sample.tokens):
        logits = llama.apply(params, window[None], job.model)[:, -1]
        token = ft.random.categorical(ft.random.fold_in(key, position), logits / _TEMPERATURE)
        window = torch.cat([window[1:], token])
        drawn.append(int(token))
    return drawn.decode("utf-8", "replace")
