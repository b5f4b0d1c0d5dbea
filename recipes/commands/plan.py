"""The `plan` command."""

import dataclasses
import gc
import math
import sys
import warnings
from collections.abc import Sequence

from fntrainer._gc import gc_paused, importing
from fntrainer.display import Cell, View
from fntrainer.errors import Error, PerformanceWarning
from fntrainer.recipes.config import files as config

_MOST_DEVICES = 2**20


def plan(name: str, overrides: Sequence[str]) -> int:
    """Prints the estimates. Besides the recipe's keys it takes hardware[.FIELD] and devices."""
    pairs = [override.partition("=")[::2] for override in overrides]
    own = {key: text for key, text in pairs if key == "devices" or key.split(".")[0] == "hardware"}
    rest = [text for text, (key, _) in zip(overrides, pairs, strict=True) if key not in own]
    devices = _devices(own.pop("devices")) if "devices" in own else None
    recipe = config.load(name, rest)

    # Imported late, so that mistakes in a recipe do not wait for torch.
    with importing():
        from fntrainer.compiler.auto.choose import Choice
        from fntrainer.recipes.commands import search
        from fntrainer.recipes.config import hardware
        from fntrainer.recipes.run import limits
        from fntrainer.recipes.run.step import StepBuilder
        from fntrainer.tools.plan.plan import plan_of

    limits.check_counts(recipe)
    ranks = devices or math.prod(recipe.mesh.axes.values())
    machine = hardware.load(
        own.pop("hardware", recipe.parallel.hardware or "H100"), ranks, recipe.backend
    )
    machine = hardware.changed(machine, {key.partition(".")[2]: text for key, text in own.items()})
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", PerformanceWarning)  # A plan lists its fallbacks itself.
        if devices is not None:
            _show(search.search(name, rest, devices, machine))
            return 0
        with gc_paused():
            builder = StepBuilder(recipe, machine)
            estimates = plan_of(builder.lowered, machine)
            gc.freeze()  # The process is about to end, and going through it all takes seconds.
    view = dataclasses.replace(estimates, _name=name)._view()
    headline, *blocks = view.blocks
    assert isinstance(headline, dict)
    rate = builder.tokens_per_step / estimates.step_seconds
    speed: dict[str, Cell] = {"tokens/s": f"{rate:,.0f}, or {rate / ranks:,.0f} a device"}
    if choice := builder.lowered._program.request(Choice):
        speed["layout"] = choice.trials[0].roles
    _show(View(view.title, [headline | speed, *blocks]))
    return 0


def _devices(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 9 and 0 < int(text) <= _MOST_DEVICES):
        raise Error(f"devices must be an integer from 1 to {_MOST_DEVICES:,}, not {text!r}.")
    return int(text)


def _show(view: View) -> None:
    if sys.stdout.isatty():
        from rich.console import Console

        Console().print(view.as_rich())
    else:
        print(view.as_text())
