"""Runs a partitioned program."""

from collections.abc import Callable, Sequence
from typing import Any

from fntrainer.program.program import Program
from fntrainer.runtime.executor import Executor
from fntrainer.sharding.mesh import Mesh


def select_device(mesh: Mesh | None) -> None:
    return None


def runner_for(
    program: Program, results: Sequence[Any], backend: str
) -> Callable[[list[Any]], list[Any]]:
    assert program._partitioned is not None
    executor = Executor(program._partitioned.stages[0], backend)

    def run(leaves: list[Any]) -> list[Any]:
        try:
            next(executor.run([leaf.contiguous() for leaf in leaves], {}, None))
        except StopIteration as finished:
            return finished.value  # type: ignore[no-any-return]
        raise AssertionError("one device has nothing to wait for")

    return run
