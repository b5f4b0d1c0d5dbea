"""Finds the files that `data.path` and `data.validation_path` name, in a fixed order."""

import dataclasses
import glob
import os
import re
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from fntrainer.errors import Error
from fntrainer.recipes.config.schema import Data
from fntrainer.recipes.text import DECOMPRESSORS, name_file, reading

ROLE = "data file"

_FORMATS_V1 = {
    ".txt": "text",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".parquet": "parquet",
    ".pq": "parquet",
}
_COMPRESSED_V1 = (".gz", ".bz2", ".xz")
_FORMATS = _FORMATS_V1 | {
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".arrow": "arrow",
    ".feather": "arrow",
    ".npy": "npy",
}
# As in train.jsonl.00, train.json-00001-of-00008, train.jsonl.part1 and train.jsonl.aa.
_SHARD_NUMBER = re.compile(r"([-_.](part[-_]?)?\d+(-of-\d+)?|\.a[a-z])$")
_ABOUT_THE_DATA = re.compile(
    r"((licen[cs]e|readme|copying)([-_][\w-]*(\.\d+)?)?|notice|changelog|citation|requirements"
    r"|(md5|sha\d+|check)sums?)(\.txt|\.md|\.rst)?"
    r"|(dataset_infos?|dataset_dict|state)\.json|cache-[0-9a-f]{16}.*\.arrow"
)
_OFTEN_METADATA = (".json", ".csv", ".tsv", ".tab", ".npy")
_HUB_NAME = re.compile(r"\w[\w-]*/\w[\w-]*", re.ASCII)


class File(NamedTuple):
    path: Path
    format: str  # One of data.format's; or python, for a module of the default corpus.
    may_be_metadata: bool = False  # Then it is skipped if it does not begin as data does.

    @property
    def name(self) -> str:
        return name_file(self.path, ROLE)


@dataclasses.dataclass
class Source:
    """An item of `data.path`."""

    name: str
    files: list[File]
    skipped: dict[Path, str] = dataclasses.field(default_factory=dict)  # With the reasons.
    weight: float | None = None


def find(settings: Data) -> tuple[list[Source], list[Source]]:
    """The sources for training, and those for validation if there are separate ones."""
    training = _expand(settings.path, settings) if settings.path else [_standard_library()]
    validation = _expand(settings.validation_path or [], settings)
    held_out = {file.path.resolve() for source in validation for file in source.files}
    kept = [[file for file in s.files if file.path.resolve() not in held_out] for s in training]
    if any(kept):  # Giving the same files for both is a way to measure the training loss.
        for source, files in zip(training, kept, strict=True):
            source.files = files
    if settings.weights is not None:
        _weigh(training, settings)
    return [s for s in training if s.files], [s for s in validation if s.files]


def is_packed(settings: Data) -> bool:
    """Whether batches have `segment_ids`. This lists the files, and reads none."""
    return any(map(has_many_documents, find(settings)))


def has_many_documents(sources: list[Source]) -> bool:
    formats = [file.format for each in sources for file in each.files if file.format != "python"]
    return formats not in ([], ["text"])


def _weigh(sources: list[Source], settings: Data) -> None:
    given = settings.weights if isinstance(settings.weights, list) else [settings.weights]
    if settings.version == 1:
        raise Error(
            "data.weights needs data.version=2, and this run has version 1.",
            "Start a new run: choose another out, or add checkpoint.resume=false.",
        )
    if len(given) != len(sources):
        raise Error(
            f"data.weights has {len(given)} numbers, but data.path has {len(sources)} sources.",
            "Give one for each, as in data.path=[a.jsonl,b.jsonl] data.weights=[3,1].",
        )
    for source, weight in zip(sources, map(float, given), strict=True):
        source.weight = weight
        if weight and not source.files:
            raise Error(
                f"data.weights gives {source.name!r} a weight of {weight:g}, but its files all "
                "belong to an earlier source or to data.validation_path.",
                "Remove it from data.path and data.weights.",
            )
    if not any(source.weight for source in sources):
        raise Error("data.weights are all 0.", "Give some source a weight above 0.")


def _standard_library() -> Source:
    # Top-level modules only: packages differ more between installs, and include site-packages.
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    return Source("Python source", [File(module, "python") for module in modules])


def _expand(patterns: str | list[str], settings: Data) -> list[Source]:
    """A file that comes twice belongs to the first source that has it."""
    sources = [_match(x, settings) for x in ([patterns] if isinstance(patterns, str) else patterns)]
    seen: set[Path] = set()
    for source in sources:
        matched, source.files = source.files, []
        for file in matched:
            if (real := file.path.resolve()) not in seen:
                seen.add(real)
                source.files.append(file)
    if settings.version == 1 and sources:
        files = [file for source in sources for file in source.files]
        return [Source(", ".join(source.name for source in sources), files)]
    return sources


def _match(pattern: str, settings: Data) -> Source:
    path, source = Path(os.path.expanduser(pattern)), Source(pattern, [])
    if os.path.isdir(path):
        _add_folder(source, path, settings)
        if not source.files:
            others = ", ".join(each.name for each in list(source.skipped)[:5])
            raise Error(
                f"The data path {pattern!r} is a folder with no file of a known format.",
                f"It has {others}." if others else None,
                f"Name other files with a glob, such as {str(path / '**' / '*.md')!r}.",
            )
        return source
    if not os.path.exists(path.parent) and _HUB_NAME.fullmatch(pattern):
        raise Error(
            f"{name_file(path, ROLE)} does not exist.",
            "If it is a data set of the Hugging Face hub, set data.path=data after "
            f"`hf download {pattern} --repo-type dataset --local-dir data`.",
        )
    if os.path.exists(path) or not set("*?[") & set(pattern):
        with reading(name_file(path, ROLE)):
            path.stat()
        return Source(pattern, [_named(path, settings)])

    # A folder that exists is taken as it is, even with brackets in its name.
    root = next(parent for parent in path.parents if os.path.isdir(parent))
    names = glob.glob(str(path.relative_to(root)), root_dir=root, recursive=True)
    matches = sorted(root / name for name in names)
    described = [x for x in matches if settings.version != 1 and _is_about_the_data(x)]
    # A glob such as **/README.md asks for just these.
    notes = set(described) if len(described) < len(matches) else set()
    for match in matches:
        if match.is_dir():
            _add_folder(source, match, settings)
        elif match in notes:
            source.skipped[match] = "not data, by name"
        else:
            source.files.append(_named(match, settings))
    if not source.files:
        raise Error(f"The data path {pattern!r} does not exist, and as a glob it matches no file.")
    return source


def _named(path: Path, settings: Data) -> File:
    is_auto = settings.format == "auto"
    return File(path, (_format(path, settings) or "text") if is_auto else settings.format)


def _add_folder(source: Source, folder: Path, settings: Data) -> None:
    for path in _walk(folder, set()):
        found = _format(path, settings)
        if settings.version == 1 and path.suffix.lower() == ".json" and settings.format != "jsonl":
            found = None
        if settings.version != 1 and _is_about_the_data(path):
            source.skipped[path] = "not data, by name"
        elif not found:
            source.skipped[path] = "no known suffix"
        elif settings.format not in ("auto", found):
            source.skipped[path] = f"not of data.format={settings.format}"
        else:
            is_doubtful = settings.format == "auto" and path.suffix.lower() in _OFTEN_METADATA
            source.files.append(File(path, found, is_doubtful))


def _walk(folder: Path, visited: set[Path]) -> Iterator[Path]:
    if folder.resolve() in visited:
        return
    visited.add(folder.resolve())
    with reading(name_file(folder, "data folder")):
        entries = sorted(entry for entry in folder.iterdir() if not entry.name.startswith("."))
    for entry in entries:
        yield from _walk(entry, visited) if entry.is_dir() else [entry]


def _format(path: Path, settings: Data) -> str | None:
    compressed = _COMPRESSED_V1 if settings.version == 1 else DECOMPRESSORS
    plain = path.with_suffix("") if path.suffix.lower() in compressed else path
    if settings.version == 1:
        return _FORMATS_V1.get(plain.suffix.lower())
    return _FORMATS.get(os.path.splitext(_SHARD_NUMBER.sub("", plain.name.lower()))[1])


def _is_about_the_data(path: Path) -> bool:
    return bool(_ABOUT_THE_DATA.fullmatch(path.name.lower()))
