"""Ranks the ways to lay a recipe out on a number of devices. The global batch stays as it is."""

import math
import sys
from collections.abc import Sequence

from fntrainer._gc import gc_paused
from fntrainer._jit.lowered import Lowered
from fntrainer.compiler.auto.choose import Choice
from fntrainer.cost.hardware import Hardware
from fntrainer.display import Block, Cell, Table, Toned, View, counted, format_bytes, format_seconds
from fntrainer.errors import Error
from fntrainer.recipes.commands.search_space import Candidate, Space
from fntrainer.recipes.config import files as config
from fntrainer.recipes.run.step import StepBuilder
from fntrainer.tools.plan.plan import plan_of

# How many fitting layouts to lower in full, the most lowerings to try, and the rows to list.
_LOWERED, _TRIES, _LISTED = 3, 8, 10
# Estimates are rough, so a layout that seems this much slower than the best may still beat it.
_TIME_MARGIN = 1.1


@gc_paused()
def search(name: str, overrides: Sequence[str], devices: int, hardware: Hardware) -> View:
    """Keys among `overrides` are held fixed."""
    recipe = config.load(name, overrides)
    space = Space(recipe, {text.partition("=")[0] for text in overrides}, devices, hardware)
    candidates = sorted(space.candidates(), key=lambda each: each.step_seconds)
    where = f"{devices:,} x {hardware.name}"
    lowered, refusals = _lower_the_best(name, overrides, candidates, space)
    if not lowered:
        is_any = space.smallest < math.inf
        smallest = is_any and f"The smallest needs about {format_bytes(space.smallest)}."
        raise Error(
            f"No layout of {name} was found that fits on {where}.",
            *refusals[:1],
            smallest or f"No mesh suits the model, the keys and batch_size={recipe.batch_size}.",
            "Try other devices=, hardware=, batch_size= or seq_len=, or give fewer mesh keys.",
        )
    listed = [*lowered, *candidates][:_LISTED]
    rows = [_row(each, recipe.batch_size * recipe.seq_len / devices) for each in listed]
    header = [
        "mesh",
        "layout",
        "schedule",
        "microbatches",
        "remat",
        "peak",
        "step",
        "tokens/s a device",
        "MFU",
    ]
    blocks: list[Block] = [Table(header, rows)]
    if len(listed) > len(lowered):
        blocks.append(Toned("Rows with ~ are the solver's estimates, and were not lowered.", "dim"))
    if refusals:
        blocks.append("\n  ".join(["Ruled out when lowered:", *refusals]))
    count = counted(len(lowered) + len(candidates), "layout")
    best = Table(["Overrides for the best"], [[" ".join(lowered[0].overrides)]])
    return View(
        f"Estimates for {name} on {where}: the fastest of {count} that seem to fit", [*blocks, best]
    )


def _lower_the_best(
    name: str, overrides: Sequence[str], candidates: list[Candidate], space: Space
) -> tuple[list[Candidate], list[str]]:
    """Takes some out of `candidates`. Gives those that fit, best first, and why others fail."""
    fitting: list[Candidate] = []
    refusals: list[str] = []
    best = math.inf
    for candidate in _shortlist(candidates):
        if len(fitting) == _LOWERED or candidate.step_seconds > best * _TIME_MARGIN:
            continue
        candidates.remove(candidate)
        if sys.stderr.isatty():
            print(f"Lowering {candidate.mesh}...", file=sys.stderr, flush=True)
        try:
            recipe = config.load(name, [*overrides, *candidate.overrides])
            step = StepBuilder(recipe, space.hardware).step
            # The trace is the same under any layout.
            given = step._transforms, step._mesh, step._backend, step._binder
            lowered = Lowered(space.traced, *given)
        except Error as error:  # As for a model that cannot be cut so many times.
            refusals.append(f"{candidate.mesh}: {str(error).splitlines()[0]}")
            continue
        plan = plan_of(lowered, space.hardware)
        if not plan.fits:
            refusals.append(f"{candidate.mesh} needs {format_bytes(plan.peak_bytes)}.")
            continue
        best = min(best, candidate.step_seconds)
        candidate.step_seconds, candidate.peak_bytes = plan.step_seconds, plan.peak_bytes
        candidate.mfu, choice = plan.mfu, lowered._program.request(Choice)
        candidate.roles = choice.trials[0].roles if choice else candidate.roles
        fitting.append(candidate)
    return sorted(fitting, key=lambda each: each.step_seconds), refusals


def _shortlist(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Estimates err alike for layouts of one mesh, so each mesh's best comes first."""
    best = {each.mesh: each for each in reversed(candidates)}
    return sorted(candidates, key=lambda each: best[each.mesh] is not each)[:_TRIES]


def _row(found: Candidate, tokens: float) -> list[Cell]:
    mark = "~" if found.mfu is None else ""
    return [
        found.mesh,
        found.roles or "-",
        found.keys.get("parallel.schedule", "-"),
        found.keys["parallel.microbatches"],
        str(found.keys["remat.policy"] or "none"),
        mark + format_bytes(found.peak_bytes),
        mark + format_seconds(found.step_seconds),
        f"{mark}{tokens / found.step_seconds:,.0f}",
        "-" if found.mfu is None else f"{found.mfu:.1%}",
    ]
