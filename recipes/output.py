"""A run's folder: its resolved recipe and its metrics."""

import contextlib
import itertools
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TextIO

from fntrainer.recipes import config
from fntrainer.recipes.schema import Recipe
from fntrainer.sharding.errors import Error


class RunFolder:
    """Claims `recipe.out`. An earlier run's files move to `moved_to`, so none is lost or mixed.

    Without `writes`, as on every rank but the first, it touches nothing.
    """

    def __init__(self, recipe: Recipe, writes: bool = True) -> None:
        assert recipe.out is not None, "config.load fills it in"
        self.path = Path(os.path.expanduser(recipe.out))
        self.metrics = self.path / "metrics.jsonl"
        self._config = self.path / "config.yaml"
        self.moved_to: Path | None = None
        self._file: TextIO | None = None
        if writes:
            self._claim(recipe)

    def _claim(self, recipe: Recipe) -> None:
        if self._config.exists() and not self.metrics.exists():
            raise Error(
                f"out={recipe.out!r} has a config.yaml that this run would overwrite.",
                "Choose another folder, or move that file.",
            )
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self.moved_to = self._move_earlier_run() if self.metrics.exists() else None
            self._file = self.metrics.open("x", encoding="utf-8")
            self._config.write_text(config.dump(recipe), encoding="utf-8")
        except OSError as error:
            raise Error(
                f"Cannot write to out={recipe.out!r}: {error.strerror}.", "Choose another folder."
            ) from None

    def log(self, row: Mapping[str, float]) -> None:
        if self._file:
            self._file.write(json.dumps(row) + "\n")
            self._file.flush()

    def __enter__(self) -> "RunFolder":
        return self

    def __exit__(self, *exception: object) -> None:
        if self._file:
            self._file.close()

    def _move_earlier_run(self) -> Path:
        folders = (self.path / "previous" / str(number) for number in itertools.count(1))
        folder = next(folder for folder in folders if not folder.exists())
        folder.mkdir(parents=True)
        for file in (self._config, self.metrics):
            with contextlib.suppress(FileNotFoundError):
                file.rename(folder / file.name)
        return folder
