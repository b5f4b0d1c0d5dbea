"""`pipeline`: microbatches, stages and a schedule."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch.fx import Node

from fntrainer.errors import Error, suggest
from fntrainer.extend import Dataflow, GlobalProgram, Staging, Task, Transform, origin_of
from fntrainer.transforms import _microbatch, _place
from fntrainer.transforms._pipeline.cuts import balance_stages
from fntrainer.transforms.schedules.actions import Pair
from fntrainer.transforms.schedules.generators import GENERATORS
from fntrainer.transforms.schedules.schedule import Schedule


def pipeline(
    axis: str,
    microbatches: int,
    schedule: str | Schedule = "1f1b",
    *,
    stages: Mapping[str, Any] | None = None,
    over: str | Sequence[str] = "batch",
) -> Transform:
    """Cuts the model into stages along `axis`, and streams microbatches through them.

    A rank holds only its own stages' parameters and optimizer state. Metrics reach every rank.

    Args:
        axis: A mesh axis.
        microbatches: As for `microbatch`. It need not divide the batch.
        schedule: "gpipe", "1f1b" or "zb_h1", which give each rank one stage; "interleaved", "zbv"
            or "dualpipev", which give it two; or a `Schedule`.
        stages: Globs over scopes to stage numbers. By default the model is cut at narrow places,
            so that ranks have about equal work.
        over: Globs over the leaves that hold the examples, along their first dimension.
    """
    _microbatch.check_count(microbatches, "pipeline")
    if not isinstance(schedule, Schedule) and not (
        isinstance(schedule, str) and schedule in GENERATORS
    ):
        raise Error(
            f"There is no schedule {schedule!r}.",
            suggest(str(schedule), GENERATORS),
            "For one of your own, pass schedules.Schedule.from_csv(text).",
        )
    table = None if stages is None else _place.scope_table(stages, "pipeline")
    name = f"pipeline({axis!r}, {microbatches})"

    def apply(program: GlobalProgram) -> GlobalProgram:
        size = _place.axis_size(program, axis, "pipeline")
        chosen = GENERATORS[schedule](size, microbatches) if isinstance(schedule, str) else schedule
        if (chosen.ranks, chosen.microbatches) != (size, microbatches):
            raise Error(
                f"The schedule is for {chosen.ranks} ranks and {chosen.microbatches} microbatches,"
                f" but {name} has {size} and {microbatches}.",
                "Make the schedule for these sizes.",
            )
        indices = table and _place.scope_indices(program, table, chosen.stages, "pipeline")
        if indices and (empty := set(range(chosen.stages)) - set(indices.values())):
            raise Error(
                f"{name}: the schedule has {chosen.stages} stages, but stages= leaves stage"
                f" {min(empty)} empty.",
                "Give each stage a scope, or leave stages= out.",
            )
        ranks = tuple(map(chosen.rank_of, range(chosen.stages)))

        def choose(flow: Dataflow) -> dict[Node, int]:
            if not indices:
                return balance_stages(flow, ranks, name)
            given = _place.by_scope(flow, indices)
            _check_order(flow, given, name)
            return given

        program = _microbatch.annotate(program, name, microbatches, over)
        return program.with_request(Staging(name, axis, ranks, choose, _tasks(chosen)))

    return Transform("pipeline", "annotate", apply)


def _tasks(schedule: Schedule) -> tuple[Task, ...]:
    return tuple(
        Task(x.kind, x.stage, x.microbatch, number if isinstance(event.action, Pair) else None)
        for number, event in enumerate(schedule.simulate().events)
        for x in event.action.parts
    )


def _check_order(flow: Dataflow, given: Mapping[Node, int], user: str) -> None:
    # For each forward op of the loop, the op of the latest given stage that it depends on, or is.
    latest: dict[Node, Node] = {}
    for op in filter(flow.in_loop, flow.model):
        if origin_of(op).phase != "forward":
            continue
        earlier = (latest[source] for source in flow.sources[op] if source in latest)
        source = max(earlier, key=given.__getitem__, default=None)
        if source and op in given and given[source] > given[op]:
            raise Error(
                f"{user}: {origin_of(op).scope!r}, in stage {given[op]}, uses a value from"
                f" {origin_of(source).scope!r}, in stage {given[source]}.",
                origin_of(op).source,
                "Number the stages in the order that the model runs, or use place().",
            )
        if found := op if op in given else source:
            latest[op] = found
