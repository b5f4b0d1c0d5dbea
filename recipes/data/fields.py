"""Tells from a record's fields what it is: a document, token ids, a chat or a preference pair."""

import difflib
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fntrainer.errors import Error, suggest
from fntrainer.recipes.data.values import Field, Messages, Skip, fold, turn

_MASKS = ("completion_mask", "assistant_masks")
_OPTIONAL = ("prompt", "system", "tools", "chat_template_kwargs", "labels", "attention_mask")
_SIZED = (str, bytes, list, np.ndarray)
_ABSENT = object()
_IDS_IN_TEXT = re.compile(r"\[\s*\d+\s*,[\d\s,]+\]")
_NAMES_SHOWN = 8


class Document(NamedTuple):
    place: str  # For messages: the file, and the line or row.
    chunks: Iterable[str]


class TokenIds(NamedTuple):
    place: str
    ids: NDArray[Any]
    trained: NDArray[np.bool_] | None


class Chat(NamedTuple):
    """A prompt with one answer, or with a chosen and a rejected one. All are text, or none is."""

    place: str
    prompt: Messages | str
    answers: list[Any]
    options: dict[str, Any]  # For the template, such as `tools`.


Item = Document | TokenIds | Chat


class Layout(NamedTuple):
    """The fields that make a kind of record, and how to read one."""

    required: tuple[str, ...]
    parse: Callable[..., Item]


def layouts(field: str, wants_pairs: bool) -> list[Layout]:
    """In order of precedence."""
    if wants_pairs:
        return [Layout(("chosen", "rejected"), _pair)]
    return [
        Layout((field,), _by_value),
        *(Layout((name,), _chat) for name in ("messages", "conversations", "conversation")),
        Layout(("prompt", "completion"), _completion),
        Layout(("input_ids",), _token_ids),
    ]


def match(record: Mapping[str, Any], options: list[Layout]) -> Layout | None:
    return next(
        (x for x in options if all(_find(record, n) is not _ABSENT for n in x.required)), None
    )


def columns(names: list[str], options: list[Layout], place: str) -> list[str]:
    """Those of a table's columns that its records need."""
    for layout in options:
        tops = [_key(names, x) or _key(names, x.partition(".")[0]) for x in layout.required]
        if all(tops):
            extra = [_key(names, name) for name in (*_OPTIONAL, *_MASKS, "conversations")]
            return list(dict.fromkeys(filter(None, tops + extra)))
    raise no_field(place, options[0], names)


def parse(record: dict[str, Any], layout: Layout, place: str) -> Item:
    fields = [Field(place, name, _find(record, name)) for name in layout.required]
    if any(field.value is _ABSENT for field in fields):
        absent = _first_absent(layout, record)
        raise Error(
            f"{place}: there is no field {absent!r}.",
            "The file's first record has it, and every other needs it too.",
            suggest(absent, [name[:80] for name in record][:1000]),
        )
    for field in fields:
        if field.value is None or (isinstance(field.value, _SIZED) and not len(field.value)):
            raise Skip(f"with no {field.name!r}")
    return layout.parse(record, *fields)


def narrowed(layout: Layout, record: dict[str, Any], place: str) -> Layout:
    """A file whose first text is a chat or token ids, written as JSON, is a file of those."""
    field = Field(place, layout.required[0], _find(record, layout.required[0]))
    if field.has_messages():
        return layout._replace(parse=_chat)
    if _IDS_IN_TEXT.fullmatch(field.text()):
        return layout._replace(parse=_token_ids)
    return layout


def no_field(
    place: str, layout: Layout, known: Iterable[str], problem: str = "there is no field"
) -> Error:
    """For a file whose fields fit no kind. `layout` is the first that was tried."""
    names = [name[:80] for name in known][:1000]
    absent = _first_absent(layout, names)
    if layout.parse is _pair:
        advice = "With dpo.beta set, each record needs 'chosen' and 'rejected'."
    elif _key(names, "chosen") and _key(names, "rejected"):
        advice = "These are preference pairs: use the recipe dpo, or set data.field=chosen."
    elif _key(names, "role") or (_key(names, "from") and _key(names, "value")):
        advice = (
            'These are single messages. Write each chat as one record, {"messages": [...]}. '
            "For documents, set data.field."
        )
    else:
        advice = (
            "For documents, set data.field to the one that holds the text. For chats, each "
            "record needs 'messages', or 'prompt' and 'completion'."
        )
    if near := difflib.get_close_matches(absent, names, n=1, cutoff=0.7):
        return Error(f"{place}: {problem} {absent!r}.", advice, suggest(absent, near))
    shown = ", ".join(map(repr, names[:_NAMES_SHOWN])) + ", ..." * (len(names) > _NAMES_SHOWN)
    return Error(f"{place}: {problem} {absent!r}{f', only {shown}' if names else ''}.", advice)


def _first_absent(layout: Layout, names: Iterable[str]) -> str:
    return next((name for name in layout.required if not _key(names, name)), layout.required[0])


def _by_value(record: dict[str, Any], field: Field) -> Item:
    """`data.field` may name a chat or token ids too."""
    first = field.value[0] if isinstance(field.value, list) else None
    if isinstance(first, dict):
        return _chat(record, field)
    if type(first) is int or isinstance(field.value, np.ndarray):
        return _token_ids(record, field)
    return Document(field.place, (field.text(),))


def _chat(record: dict[str, Any], field: Field) -> Chat:
    return _with_options(record, field.place, [], [field.messages()])


def _completion(record: dict[str, Any], prompt: Field, completion: Field) -> Chat:
    return _answered(record, prompt, [completion])


def _pair(record: dict[str, Any], chosen: Field, rejected: Field) -> Chat:
    place = chosen.place
    prompt = _optional(record, "prompt", place) or _optional(record, "conversations", place)
    if chosen.has_messages() and not (prompt and prompt.has_messages()):
        sides = [chosen.messages(), rejected.messages()]
        # Such sides often hold the whole chat, whatever `prompt` says.
        if shared := common_length(*sides):
            return _with_options(record, place, sides[0][:shared], [x[shared:] for x in sides])
    if prompt:
        return _answered(record, prompt, [chosen, rejected])
    if chosen.has_messages():
        raise Skip("with no prompt")
    texts = [chosen.text(), rejected.text()]
    shared = common_length(*texts)
    shared -= texts[0][:shared].endswith(" ")  # A word's space belongs to its token.
    return Chat(place, texts[0][:shared], [text[shared:] for text in texts], {})


def _answered(record: dict[str, Any], prompt: Field, answers: list[Field]) -> Chat:
    if not any(field.has_messages() for field in (prompt, *answers)):
        return _with_options(record, prompt.place, prompt.text(), [x.text() for x in answers])

    def turns(field: Field, role: str) -> Messages:
        return field.messages() if field.has_messages() else [turn(role, field.text())]

    replies = [turns(answer, "assistant") for answer in answers]
    return _with_options(record, prompt.place, turns(prompt, "user"), replies)


def _with_options(record: dict[str, Any], place: str, prompt: Any, answers: list[Any]) -> Chat:
    options: dict[str, Any] = {}
    if extra := _optional(record, "chat_template_kwargs", place):
        if not isinstance(extra.decoded(), dict):
            raise extra.is_not("an object")
        options |= {name: x for name, x in extra.decoded().items() if x is not None}
    if (tools := _optional(record, "tools", place)) and tools.decoded():
        options["tools"] = tools.decoded()
    if isinstance(prompt, list) and (system := _optional(record, "system", place)):
        has_one = any(each["role"] == "system" for each in prompt + answers[0])
        prompt = prompt if has_one else [turn("system", system.text()), *prompt]
    return Chat(place, prompt, answers, options)


def _token_ids(record: dict[str, Any], field: Field) -> TokenIds:
    ids, trained = field.integers(), None
    extras = {x: _optional(record, x, field.place) for x in ("labels", *_MASKS, "attention_mask")}
    found = {name: extra.integers() for name, extra in extras.items() if extra}
    for name, values in found.items():
        if len(values) != len(ids):
            sizes = f"{len(values):,} values, but {field.name!r} has {len(ids):,}"
            raise Error(f"{field.place}: {name!r} has {sizes}.")
    if "labels" in found:
        trained = found["labels"] != -100
        if (found["labels"] != ids)[trained].any():
            raise Error(
                f"{field.place}: 'labels' differ from {field.name!r}.",
                "As in transformers, each label is its own token or -100. Do not shift them.",
            )
    for name in found.keys() & _MASKS:
        trained = (found[name] != 0) & (True if trained is None else trained)
    if "attention_mask" in found:
        kept = found["attention_mask"] != 0
        ids, trained = ids[kept], None if trained is None else trained[kept]
    if not len(ids):
        raise Skip(f"with no {field.name!r}")
    return TokenIds(field.place, ids, trained)


def common_length(first: Any, second: Any) -> int:
    """Of the longest start that two sequences share."""
    unequal = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(unequal, min(len(first), len(second)))


def _optional(record: dict[str, Any], name: str, place: str) -> Field | None:
    value = _find(record, name)
    return None if value is _ABSENT or value in (None, "", []) else Field(place, name, value)


def _find(record: Mapping[str, Any], name: str) -> Any:
    """A field's value. Case and spaces around names do not matter, and dots reach inside."""
    if key := _key(record, name):
        return record[key]
    outer, _, inner = name.partition(".")
    if not inner or not (key := _key(record, outer)):
        return _ABSENT
    if isinstance(record[key], dict):
        return _find(record[key], inner)
    return None if record[key] is None else _ABSENT


def _key(names: Any, wanted: str) -> str | None:
    if wanted in names:
        return wanted
    folded = fold(wanted)
    return next((name for name in names if fold(name) == folded), None)
