"""Puts the page together. It has no script, and loads nothing."""

import difflib
import itertools
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from fntrainer._gc import gc_paused
from fntrainer._jit.lowered import Lowered
from fntrainer.compiler.auto.choose import Choice
from fntrainer.compiler.auto.specs import shard_arguments
from fntrainer.cost.hardware import Hardware
from fntrainer.cost.requests import AutoSharding
from fntrainer.display import as_html, counted, escape, format_bytes, format_seconds
from fntrainer.errors import Error
from fntrainer.ir.partitions import is_captured
from fntrainer.ir.text import as_text
from fntrainer.ir.transform import Transform
from fntrainer.ir.values import describe
from fntrainer.tools.plan import summary
from fntrainer.tools.plan.plan import plan_of
from fntrainer.tools.plan.summary import Plan
from fntrainer.tools.report import charts, markup
from fntrainer.tools.report.scopes import by_scope

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_CONTEXT = 3


def write(lowered: Lowered, path: str | os.PathLike[str], hardware: str | Hardware) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise Error(f"report needs a file's path, not {path!r}.", "Write report('step.html').")
    target, text = Path(path).expanduser(), _page(lowered, plan_of(lowered, hardware))
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(text, "utf-8")
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise Error(
            f"The report cannot be written to {str(target)!r}: {cause}.",
            "Name a file in a folder that you can write to.",
        ) from None
    return target


@gc_paused()
def _page(lowered: Lowered, plan: Plan) -> str:
    sections = {
        "Summary": _summary(lowered, plan),
        **_layouts(lowered),
        "Memory": _memory(plan),
        "Timeline": _timeline(lowered, plan),
        "Graph": _graph(lowered),
        "Passes": "".join(_passes(lowered)),
        "Communication": "".join(_communication(lowered)) or markup.note("There is none."),
        "Fallbacks": _fallbacks(lowered),
        "Captures": "".join(_captures(lowered)),
    }
    links = "".join(f'<a href="#{name.lower()}">{name}</a>' for name in sections)
    body = "\n".join(
        f'<section id="{name.lower()}"><h2>{name}</h2>{html}</section>'
        for name, html in sections.items()
    )
    title = escape(lowered._title())
    style = Path(__file__).with_name("style.css").read_text("utf-8")
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{title}</title><style>{style}</style></head>\n"
        f"<body><h1>{title}</h1><nav>{links}</nav>\n{body}</body></html>\n"
    )


def _summary(lowered: Lowered, plan: Plan) -> str:
    names = _transform_names(lowered)
    facts = {"transforms": ", ".join(names) or "none", **summary.headline(plan)}
    caveat = f"Memory and times on this page are estimates for {plan.hardware.name}, from shapes."
    return markup.note(caveat) + as_html(facts)


def _layouts(lowered: Lowered) -> dict[str, str]:
    """What `auto_shard` chose, and what the others that it lowered would cost."""
    choice, request = lowered._program.request(Choice), lowered._program.request(AutoSharding)
    if not choice or not request:
        return {}
    parts = [
        markup.note(f"Planned for {request.hardware.name}, in {format_bytes(request.memory)}.")
    ]
    for place, trial in enumerate(choice.trials):
        change = (
            f"{trial.seconds / (choice.trials[0].seconds or 1) - 1:+.1%}" if place else "chosen"
        )
        facts = f"{format_seconds(trial.seconds)} ({change}), peak {format_bytes(trial.nbytes)}"
        facts += ", which does not fit" * (trial.nbytes > request.memory)
        code = markup.listing(repr(shard_arguments(lowered._start, trial.sharding)).splitlines())
        parts.append(markup.folded(trial.roles, facts, code, not place))
    return {"Layouts": "".join(parts)}


def _memory(plan: Plan) -> str:
    parts = [as_html(summary.memory_table(plan))]
    for index, (stage, curve) in enumerate(zip(plan._stages, plan._curves, strict=True)):
        facts, fullest = (
            f"peak {format_bytes(stage.peak_bytes)}",
            stage.peak_bytes == plan.peak_bytes,
        )
        chart = charts.memory_chart(curve)
        parts.append(markup.folded(_stage_name(plan._axis, index), facts, chart, fullest))
    return "".join(parts)


def _timeline(lowered: Lowered, plan: Plan) -> str:
    chart = charts.timeline_chart(lowered._program.stages, plan._clocks, plan._axis)
    return chart + as_html(summary.time_table(plan))


def _graph(lowered: Lowered) -> str:
    signature = lowered._program.signature
    inputs = zip(signature.paths, signature.values, lowered._program.inputs, strict=True)
    rows = [(path, describe(x), "whole" if p.is_replicated else str(p)) for path, x, p in inputs]
    table = markup.table(("leaf", "type", "placement"), rows)
    return (
        markup.note("Types are those of whole tensors. A layout says which axes split them.")
        + markup.folded("(arguments)", counted(len(rows), "leaf", "leaves"), table)
        + by_scope(lowered._history.programs)
    )


def _transform_names(lowered: Lowered) -> list[str]:
    steps = (step for step in lowered._history.steps if not step.is_preparation)
    return [step.name for step in steps if isinstance(step.owner, Transform)]


def _passes(lowered: Lowered) -> Iterator[str]:
    history, lines = lowered._history, as_text(lowered._history.programs[0]).splitlines()
    yield markup.folded("trace", counted(len(lines), "line"), markup.listing(lines))
    for step, old, new in zip(history.steps, history.programs, history.programs[1:], strict=False):
        before, lines = lines, lines if new is old else as_text(new).splitlines()
        if step.is_preparation:
            continue
        if before == lines:
            yield markup.line(step.name, "no change")
        elif type(old) is not type(new):  # It writes the program afresh, so a diff would repeat it.
            yield markup.folded(step.name, counted(len(lines), "line"), markup.listing(lines))
        else:
            yield markup.folded(step.name, *_diff(before, lines))


def _diff(before: list[str], after: list[str]) -> tuple[str, str]:
    """Of a long program only the first changes are compared, since difflib takes quadratic time."""
    pairs = zip(before, after, strict=False)
    first = max(sum(1 for _ in itertools.takewhile(lambda p: p[0] == p[1], pairs)) - _CONTEXT, 0)
    end = first + 2 * markup.MOST_LINES
    diff = difflib.unified_diff(before[first:end], after[first:end], lineterm="", n=_CONTEXT)
    lines = ["@@" if line.startswith("@@") else line for line in itertools.islice(diff, 2, None)]
    counts = Counter(line[0] for line in lines)
    part = f", in its first {end:,} lines" if max(len(before), len(after)) > end else ""
    facts = f"{counted(counts['+'], 'line')} added, {counts['-']:,} removed{part}"
    return facts, markup.listing(lines, is_diff=True)


def _communication(lowered: Lowered) -> Iterator[str]:
    for name, rank in _stage_ranks(lowered):
        calls: Counter[tuple[str, ...]] = Counter()
        sizes: Counter[tuple[str, ...]] = Counter()
        for each in lowered.collectives(rank):
            key = (each.kind, ",".join(each.axes), each.phase, each.source)
            calls[key], sizes[key] = calls[key] + 1, sizes[key] + each.bytes
        rows = [(*k[:3], f"{calls[k]:,}", format_bytes(n), k[3]) for k, n in sizes.most_common()]
        table = markup.table(("kind", "axes", "phase", "count", "bytes", "source"), rows)
        facts = f"{counted(calls.total(), 'message')}, {format_bytes(sizes.total())}"
        yield markup.folded(name, facts, table, is_open=not rank) if rows else ""


def _fallbacks(lowered: Lowered) -> str:
    rows = [(each.axis, each.what, each.reason, each.source) for each in lowered.fallbacks()]
    table = markup.table(("axis", "what", "reason", "source"), rows)
    return table or markup.note(
        "Nothing is replicated that was meant to be split, and each transform delivers."
    )


def _captures(lowered: Lowered) -> Iterator[str]:
    if "cudagraph" not in lowered.passes and not is_captured(lowered._stage(0)):
        yield markup.note("The step has no cudagraph() transform.")
        return
    for name, rank in _stage_ranks(lowered):
        partitions = lowered.partitions(rank)
        splits = Counter((each.reason, each.source) for each in partitions if not each.captured)
        rows = [(f"{count:,}", *cause) for cause, count in splits.items()]
        facts = f"{len(partitions) - splits.total():,} of {counted(len(partitions), 'partition')}"
        table = markup.table(("splits", "reason", "source"), rows)
        facts += " captured"
        yield markup.folded(name, facts, table, is_open=True) if rows else markup.line(name, facts)


def _stage_ranks(lowered: Lowered) -> list[tuple[str, int]]:
    axis = lowered._program.axis
    return [(_stage_name(axis, index), rank) for index, rank in enumerate(lowered._first_ranks())]


def _stage_name(axis: str | None, index: int) -> str:
    return f"{axis}={index}" if axis else "each rank"
