"""Reads a file as a stream of documents, token ids or chats, and counts what it leaves out."""

import dataclasses
import itertools
from collections.abc import Iterator

from fntrainer.errors import Error
from fntrainer.recipes.config.schema import Data
from fntrainer.recipes.data import binary_records, csv_records, fields, json_records
from fntrainer.recipes.data.fields import Document, Item, Layout
from fntrainer.recipes.data.json_records import Record
from fntrainer.recipes.data.sources import ROLE, File
from fntrainer.recipes.data.values import Skip
from fntrainer.recipes.text import reading, stream_text

_CHUNK_CHARACTERS = 1 << 18
_MAX_REASONS = 20
_OTHER_KINDS = {
    b"version https://git-lfs": ("only a Git LFS pointer", "Run `git lfs pull` in its clone."),
    b"PK\x03\x04": ("a workbook or a zip archive", "Save its sheet as CSV, or unpack it."),
}


@dataclasses.dataclass
class Tally:
    """What one file gave."""

    kind: str = "document"  # Or one that is packed whole: chat, pair or labelled sequence.
    count: int = 0
    tokens: int = 0
    # For each reason, how many records it left out, and the place of the first.
    skipped: dict[str, tuple[int, str]] = dataclasses.field(default_factory=dict)
    not_data: str | None = None  # Why the whole file was taken for metadata.

    def skip(self, reason: Skip, place: str) -> None:
        is_new = str(reason) not in self.skipped
        key = "for other reasons" if is_new and len(self.skipped) >= _MAX_REASONS else str(reason)
        count, first = self.skipped.get(key, (0, place))
        self.skipped[key] = count + 1, first


def read(file: File, settings: Data, wants_pairs: bool, tally: Tally) -> Iterator[Item]:
    """A document's chunks must be consumed before the next item is asked for."""
    if settings.version != 1:
        _refuse_other_kinds(file)
    if file.format == "text":
        yield from _text(file, keeps_blank=settings.version == 1)
        return
    layouts, layout = fields.layouts(settings.field, wants_pairs), None
    is_settled = settings.version == 1
    try:
        for place, record in _records(file, layouts):
            try:
                if not record:
                    raise Skip("with no fields")
                layout = layout or fields.match(record, layouts)
                if layout is None:
                    raise fields.no_field(place, layouts[0], record)
                item = fields.parse(record, layout, place)
                if not is_settled and isinstance(item, Document):
                    is_settled, layout = True, fields.narrowed(layout, record, place)
                    item = fields.parse(record, layout, place)
                yield item
            except Skip as reason:
                tally.skip(reason, place)
    except Error as error:
        if layout or not file.may_be_metadata:
            raise
        tally.not_data = str(error)


def _refuse_other_kinds(file: File) -> None:
    if not file.path.is_file():  # A pipe can be read only once.
        return
    with reading(file.name), file.path.open("rb") as opened:
        start = opened.read(64)
    for signature, (kind, way_out) in _OTHER_KINDS.items():
        if start.startswith(signature):
            raise Error(f"{file.name} is {kind}.", way_out)


def _text(file: File, keeps_blank: bool) -> Iterator[Document]:
    chunks, start = stream_text(file.path, ROLE, _CHUNK_CHARACTERS), []
    for chunk in chunks:
        start.append(chunk)
        if keeps_blank or not chunk.isspace():
            yield Document(str(file.path), itertools.chain(start, chunks))
            return


def _records(file: File, layouts: list[Layout]) -> Iterator[Record]:
    if file.format == "jsonl":
        return json_records.read(file)
    if file.format in ("csv", "tsv"):
        return csv_records.read(file, layouts)
    if file.format == "npy":
        return binary_records.read_array(file)
    return binary_records.read_table(file, lambda names, at: fields.columns(names, layouts, at))
