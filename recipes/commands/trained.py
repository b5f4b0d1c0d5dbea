"""The commands that read a run's checkpoint: `eval` and `sample`, and what `export` shares."""

import dataclasses
import math
import sys
from collections.abc import Sequence
from typing import Any

import fntrainer as ft
from fntrainer.checkpoints.index import Damaged
from fntrainer.display import printable
from fntrainer.recipes.config import files as config
from fntrainer.recipes.config.schema import Recipe
from fntrainer.recipes.run import data_version, identity, sampling
from fntrainer.recipes.run.checkpoints import Checkpoints
from fntrainer.recipes.run.evaluate import Evaluator
from fntrainer.recipes.run.job import Job
from fntrainer.recipes.run.output import RunFolder


def recipe_of_run(name: str, overrides: Sequence[str], given: Recipe) -> Recipe:
    """A shipped name only says where the run is: the run's own recipe knows its model and data."""
    stored = RunFolder(given).config
    given.data.version = data_version.for_reading(given)
    if name not in config.SHIPPED or not stored.is_file():
        return given
    own = config.load(str(stored), overrides)
    return dataclasses.replace(
        given,
        seed=own.seed,
        seq_len=own.seq_len,
        data=dataclasses.replace(own.data, version=given.data.version),
        model=own.model,
        lora=own.lora,
        dpo=own.dpo,
        batch_size=own.batch_size,
        eval=own.eval,
    )


def evaluate(job: Job) -> int:
    origin, params = restore(job)
    loss = Evaluator(job).validation_loss(params)
    if job.is_rank_zero:
        perplexity = math.inf if loss > 700 else math.exp(loss)
        detail = "per pair" if job.recipe.dpo.beta else f"perplexity {perplexity:.4g}"
        print(f"val_loss {loss:.6f}  {detail}  of {origin}", flush=True)
    return 0


def sample(job: Job) -> int:
    """Only the text goes to standard output."""
    origin, params = restore(job)
    opening = job.tokenizer.decode(sampling.prompt(job))
    if job.is_rank_zero and sys.stderr.isatty():
        print(f"Sampling from {origin}.", file=sys.stderr, flush=True)
    text = (job.recipe.sample.prompt or opening) + sampling.sample(job, params)
    if job.is_rank_zero:
        print(printable(text), flush=True)
    return 0


def restore(job: Job) -> tuple[str, Any]:
    """Where the parameters came from, in words, and the parameters."""
    recipe, wanted = job.recipe, job.recipe.checkpoint.step
    out = RunFolder(recipe)
    saved = Checkpoints(out.checkpoints, recipe.checkpoint.keep, is_rank_zero=False)
    steps = job.group.on_rank_zero("looking for checkpoints", saved.steps)
    if wanted is not None and wanted not in steps:
        others = f"It has those of steps {', '.join(map(str, steps[:10]))}." if steps else None
        raise ft.Error(f"out={recipe.out!r} has no checkpoint of step {wanted}.", others)
    if not steps:
        if not recipe.model.pretrained or out.metrics.exists():
            raise ft.Error(
                f"out={recipe.out!r} has no checkpoint.",
                "Train first, or set out to a run's folder.",
            )
        origin = f"{recipe.model.pretrained}, as it was before any training"
        return origin, job.initial_params()
    step = wanted or steps[0]
    try:
        if not (record := saved.identity(step)):
            raise ft.Error(
                f"ft.fit made {saved.path(step)}, and no recipe.", "Read it with ft.load."
            )
        facts = identity.of_model(job)
        if changed := identity.change(record[identity.MODEL], facts):
            advice = f"Pass {out.config} as the recipe, and change no model or lora key."
            if not identity.change(record[identity.MODEL], identity.without_checksum(facts)):
                advice = (
                    f"Put the weights that it was trained on back in {recipe.model.pretrained!r}."
                )
            raise ft.Error(f"{saved.path(step)} is of another model: {changed}.", advice)
        params = ft.load(saved.path(step), {"params": job.inputs[0]})["params"]
    except Damaged as error:
        earlier = [f"checkpoint.step={each} reads an earlier one." for each in steps if each < step]
        raise ft.Error(str(error), *earlier[:1]) from None
    return str(saved.path(step)), job.to_device(params)
