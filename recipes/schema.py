"""The keys of a recipe, with their types and ranges. Their defaults are in shipped/tiny.yaml."""

import dataclasses
import math
import os
import typing
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from omegaconf import MISSING

SCHEDULES = ("gpipe", "1f1b", "interleaved", "zb_h1", "zbv", "dualpipev")


@dataclass(frozen=True)
class Rule:
    """What a key's value must be, in words and as a test."""

    description: str
    holds: Callable[[Any], bool]


def _key(description: str, holds: Callable[[Any], bool]) -> Any:
    return dataclasses.field(default=MISSING, metadata={"rule": Rule(description, holds)})


def _integer(least: int) -> Any:
    return _key(f"an integer from {least} to 2^31 - 1", lambda value: least <= value < 2**31)


def _positive() -> Any:
    return _key("a number above 0", lambda value: 0 < value < math.inf)


def _choice(*options: str) -> Any:
    return _key(f"one of {', '.join(options)}", options.__contains__)


def _flag() -> Any:
    return _key("true or false", lambda value: isinstance(value, bool))


def _path() -> Any:
    return _key("a path", _is_path)


def _is_path(value: str) -> bool:
    return bool(value.strip()) and b"\0" not in os.fsencode(value)


@dataclass
class Data:
    path: str | None = _path()


@dataclass
class Model:
    hidden_size: int = _integer(1)
    intermediate_size: int = _integer(1)
    num_hidden_layers: int = _integer(1)
    num_attention_heads: int = _integer(1)
    num_key_value_heads: int | None = _integer(1)
    tie_word_embeddings: bool = _flag()


@dataclass
class Optimizer:
    learning_rate: float = _positive()
    warmup_steps: int = _integer(0)
    weight_decay: float = _key("a number, 0 or more", lambda value: 0 <= value < math.inf)
    clip_norm: float = _positive()


@dataclass
class Mesh:
    pp: int = _integer(1)
    dp: int = _integer(1)
    cp: int = _integer(1)
    tp: int = _integer(1)
    simulated: bool = _flag()

    @property
    def axes(self) -> dict[str, int]:
        """Those with several ranks. The last varies fastest, and so gets the fastest links."""
        sizes = {"pp": self.pp, "dp": self.dp, "cp": self.cp, "tp": self.tp}
        return {axis: size for axis, size in sizes.items() if size > 1}


@dataclass
class Parallel:
    state: str = _choice("replicated", "zero1", "fsdp")
    sequence: bool = _flag()
    microbatches: int | None = _integer(1)
    schedule: str = _key(
        f"one of {', '.join(SCHEDULES)}, or the path of a .csv file",
        lambda value: value in SCHEDULES or (_is_path(value) and value.lower().endswith(".csv")),
    )


@dataclass
class Eval:
    every: int = _integer(1)
    tokens: int = _integer(1)


@dataclass
class Sample:
    tokens: int = _integer(0)


@dataclass
class Recipe:
    steps: int = _integer(1)
    batch_size: int = _integer(1)
    seq_len: int = _integer(1)
    seed: int = _integer(0)
    device: str = _choice("auto", "cpu", "cuda")
    backend: str = _choice("inductor", "eager")
    log_every: int = _integer(1)
    out: str | None = _path()
    data: Data = dataclasses.field(default_factory=Data)
    model: Model = dataclasses.field(default_factory=Model)
    optimizer: Optimizer = dataclasses.field(default_factory=Optimizer)
    mesh: Mesh = dataclasses.field(default_factory=Mesh)
    parallel: Parallel = dataclasses.field(default_factory=Parallel)
    eval: Eval = dataclasses.field(default_factory=Eval)
    sample: Sample = dataclasses.field(default_factory=Sample)


def _keys(section: Any, prefix: str = "") -> Iterator[tuple[str, dataclasses.Field[Any]]]:
    for field in dataclasses.fields(section):
        if dataclasses.is_dataclass(field.type):
            yield from _keys(field.type, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, field


RULES: dict[str, Rule] = {key: field.metadata["rule"] for key, field in _keys(Recipe)}
SECTIONS = {key.rpartition(".")[0] for key in RULES} - {""}
INTEGER_KEYS = {
    key for key, field in _keys(Recipe) if int in (field.type, *typing.get_args(field.type))
}
