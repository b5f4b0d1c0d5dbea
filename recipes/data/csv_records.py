"""Reads a CSV or TSV file as a stream of records."""

import csv
import itertools
from collections import deque
from collections.abc import Iterator, Sequence

from fntrainer.errors import Error
from fntrainer.recipes.data import fields, json_records
from fntrainer.recipes.data.json_records import Record
from fntrainer.recipes.data.sources import ROLE, File
from fntrainer.recipes.text import stream_text

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\0"  # No text has it.
_HEADER_LINES = 30


def read(file: File, layouts: list[fields.Layout]) -> Iterator[Record]:
    """The header is the first line that names a layout's fields, under any usual separator."""

    def is_header(names: Sequence[str]) -> bool:
        return bool(fields.match(dict.fromkeys(names, ""), layouts))

    limit = json_records.MAX_RECORD_CHARACTERS
    csv.field_size_limit(max(csv.field_size_limit(), limit))
    lines = enumerate(stream_text(file.path, ROLE, limit + 1, by_line=True), start=1)
    filled = ((number, line) for number, line in lines if line.strip(f' \n"{_SEPARATORS}'))
    seen: list[list[str]] = []
    above: dict[int, dict[str, list[str]]] = {}
    for number, line in itertools.islice(filled, _HEADER_LINES):
        splits = {each: _cells(line, each) for each in _SEPARATORS}
        seen.append(max(splits.values(), key=len))
        if separator := next((each for each in splits if is_header(splits[each])), None):
            break
        above[number] = splits
    else:
        if not seen:
            return
        likeliest = next((cells for cells in seen[:3] if len(cells) > 1), seen[0])
        raise fields.no_field(str(file.path), layouts[0], likeliest, "no header has the column")
    names = splits[separator]
    # A row with a cell such as "text" looks like a header too, but lies under a line as wide.
    full = [n for n, each in above.items() if sum(map(bool, each[separator])) >= len(names) > 1]
    if full and number - 1 in above:
        raise Error(
            f"{file.path}: either line {full[0]} or line {number} may be the header.",
            f"If it is line {full[0]}, set data.field to one of its columns.",
            f"If it is line {number}, put an empty line above it.",
        )
    if len(names) == 1:  # Commas need no quotes where there is nothing to separate.
        separator = _NO_SEPARATOR
    if twice := [name for name in names if is_header([name]) and names.count(name) > 1]:
        raise Error(f"{file.path}: two columns are named {twice[0]!r}.", "Rename one of them.")
    is_spaced = 0 < line.count(separator) == line.count(f"{separator} ")
    may_be_unquoted = separator == "\t" or file.format == "tsv"
    for number, cells in _rows(lines, separator, is_spaced, may_be_unquoted, str(file.path)):
        place = f"{file.path}, line {number}"
        if any(cell.strip() for cell in cells[len(names) :]):
            raise Error(
                f"{place}: the row has {len(cells)} cells, but the header has {len(names)}.",
                f"Put double quotes around each cell that holds {separator!r}.",
            )
        # Files joined with `cat` repeat their header.
        is_repeat = [cell.strip(" \ufeff") for cell in cells] == names and len(names) > 1
        if any(cell.strip() for cell in cells) and not is_repeat:
            yield place, dict(itertools.zip_longest(names, cells[: len(names)], fillvalue=""))


def _cells(line: str, separator: str) -> list[str]:
    try:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    except csv.Error:
        return []
    return [cell.strip() for cell in cells]


def _rows(
    lines: Iterator[tuple[int, str]],
    separator: str,
    is_spaced: bool,
    may_be_unquoted: bool,
    path: str,
) -> Iterator[tuple[int, list[str]]]:
    """Each row, with its first line's number."""
    taken: list[tuple[int, str]] = []  # The lines of the row being parsed.
    put_back: deque[tuple[int, str]] = deque()

    def take() -> str | None:
        if (found := put_back.popleft() if put_back else next(lines, None)) is None:
            return None
        if len(found[1]) > json_records.MAX_RECORD_CHARACTERS:
            raise Error(f"{path}, line {found[0]}: {json_records.TOO_LONG}")
        taken.append(found)
        return found[1]

    while True:
        source = iter(take, None)
        try:
            for cells in csv.reader(
                source, delimiter=separator, skipinitialspace=is_spaced, strict=True
            ):
                yield taken[0][0], cells
                taken.clear()
            return
        except csv.Error as error:
            (number, line), *following = taken
            if not may_be_unquoted:
                raise Error(
                    f"{path}, line {number}: not valid CSV: {error}.",
                    "A quoted cell must end with a quote, and a quote inside it is written twice.",
                ) from None
            # Many TSV files quote nothing, so a cell may simply begin with a quotation mark.
            yield number, line.removesuffix("\n").split(separator)
            put_back.extendleft(reversed(following))
            taken.clear()
