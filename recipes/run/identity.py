"""What makes two runs the same run. Each checkpoint records it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from fntrainer.recipes.run import architecture, base, data_version
from fntrainer.recipes.run.job import Job

Facts = dict[str, Any]

# The groups of facts, under the names that checkpoints store them by.
MODEL, ORDER, HYPERPARAMETERS = "model", "order", "course"
_CHECKSUM = "the checksum of model.pretrained"

# What held for every run before checkpoints recorded it.
_ONCE_FIXED: Facts = {"optimizer.name": "adamw", "optimizer.schedule": "cosine", "dpo.beta": None}


def of_model(job: Job) -> Facts:
    """What gives the parameters their meaning."""
    model = {"pretrained": job.recipe.model.pretrained, "revision": job.recipe.model.revision}
    facts = _prefixed("model", model | architecture.facts_of(job.model))
    if job.base and not job.base.commit and job.rereads_base:
        facts[_CHECKSUM] = base.checksum(job.base, job.recipe)
    lora = job.recipe.lora
    facts["lora.rank"] = lora.rank
    if lora.rank:
        facts["lora.alpha"] = lora.alpha or float(lora.rank)
        facts["lora.targets"] = [lora.targets] if isinstance(lora.targets, str) else lora.targets
        if not job.recipe.model.pretrained:  # The frozen weights are drawn again, not saved.
            facts["seed"] = job.recipe.seed
    return facts


def without_checksum(facts: Facts) -> Facts:
    """Those that keys decide, and not the base's files."""
    return {name: value for name, value in facts.items() if name != _CHECKSUM}


def of_run(job: Job) -> dict[str, Facts]:
    """`ORDER` decides each step's batch. `HYPERPARAMETERS` may change during a run."""
    recipe = job.recipe
    order = {"seed": recipe.seed, "batch_size": recipe.batch_size, "seq_len": recipe.seq_len}
    order[data_version.FACT] = job.data_version
    course = {"steps": recipe.steps, "precision": recipe.precision, "dpo.beta": recipe.dpo.beta}
    if recipe.precision == "fp8":
        course |= _prefixed("fp8", dataclasses.asdict(recipe.fp8))
    return {
        MODEL: of_model(job),
        ORDER: order | {"the data's checksum": job.data.fingerprint[:16]},
        HYPERPARAMETERS: course | _prefixed("optimizer", dataclasses.asdict(recipe.optimizer)),
    }


def change(saved: Facts, given: Facts) -> str | None:
    """The first differences, in words. A fact that an earlier version did not record is none."""
    saved = _ONCE_FIXED | saved
    found = [
        f"{name} was {_spelled(saved[name])} and is now {_spelled(value)}"
        for name, value in given.items()
        if saved.get(name, value) != value
    ]
    return "; ".join(found[:3]) or None


def _prefixed(section: str, values: Mapping[str, Any]) -> Facts:
    return {f"{section}.{name}": value for name, value in values.items()}


def _spelled(value: Any) -> str:
    return "null" if value is None else str(value)
