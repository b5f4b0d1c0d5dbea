"""Turns a recipe's `mesh` and `parallel` keys into a mesh and transforms."""

import os
from pathlib import Path
from typing import Any

import torch

import fntrainer as ft
from fntrainer.models import llama
from fntrainer.program.program import Transform
from fntrainer.recipes.schema import SCHEDULES, Recipe
from fntrainer.recipes.text import read_text
from fntrainer.transforms import microbatch, pipeline, shard
from fntrainer.transforms.schedules import Schedule

_MAX_SCHEDULE_BYTES = 10_000_000
_SPLIT_ARGUMENT = {"fsdp": "params", "zero1": "opt_state"}


class Layout:
    """`mesh` is None on one device. A key for an axis of size 1 has no effect."""

    def __init__(self, recipe: Recipe, device: torch.device) -> None:
        self._axes, self._options, self._device = recipe.mesh.axes, recipe.parallel, device
        self.mesh = ft.Mesh(device.type, **self._axes) if self._axes else None
        if self.mesh and recipe.mesh.simulated:
            self.mesh = self.mesh.simulated()
        self._schedule = _schedule(self._options.schedule) if "pp" in self._axes else None
        if isinstance(self._schedule, Schedule):
            default = self._schedule.microbatches
        else:  # The fewest that every named schedule takes.
            default = 2 * self._axes["pp"] if self._schedule else 1
        self.microbatches = self._options.microbatches or default

    def for_training(self) -> list[Transform]:
        transforms = self._shard(training=True)
        if self._schedule is not None:
            transforms.append(pipeline("pp", self.microbatches, self._schedule))
        elif self.microbatches > 1:
            transforms.append(microbatch(self.microbatches))
        return transforms

    def for_inference(self) -> list[Transform]:
        """For a function of `params` and `batch`. Each stage runs where its parameters lie."""
        return self._shard(training=False)

    def __str__(self) -> str:
        return repr(self.mesh) if self.mesh else str(self._device)

    def _shard(self, training: bool) -> list[Transform]:
        specs: dict[str, Any] = {}
        if data_axes := self._present("dp", "cp"):
            specs["batch"] = ft.P(self._present("dp"), self._present("cp"))
        tags = {}
        if "tp" in self._axes:
            specs["params"] = llama.tensor_parallel("tp")
            if training and self._options.state == "zero1":
                # Said outright, or ZeRO-1 could take the very dimension that tp splits.
                specs["opt_state.*.[mn]u"] = specs["params"]
            if self._options.sequence:
                tags["*residual"] = ft.P(self._present("dp"), self._present("cp", "tp"))
        split = _SPLIT_ARGUMENT.get(self._options.state)
        stores = split and data_axes and (training or split == "params")
        fsdp = {str(split): data_axes} if stores else None
        return [shard(specs, fsdp=fsdp, tags=tags)] if specs else []

    def _present(self, *axes: str) -> tuple[str, ...]:
        return tuple(axis for axis in axes if axis in self._axes)


def _schedule(name: str) -> str | Schedule:
    if name in SCHEDULES:
        return name
    text = read_text(Path(os.path.expanduser(name)), "schedule", _MAX_SCHEDULE_BYTES)
    try:
        return Schedule.from_csv(text)
    except ft.Error as error:
        raise ft.Error(f"{name}: {error}") from None
