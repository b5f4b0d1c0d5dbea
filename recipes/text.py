"""Reads text files as people save them."""

import json
from pathlib import Path

from fntrainer.sharding.errors import Error


def read_text(path: Path, role: str, max_bytes: int | None = None) -> str:
    """The text of a UTF-8, UTF-16 or UTF-32 file, with no byte-order mark and with LF line ends.

    `role` names the file in errors, such as "recipe".
    """
    name = f"The {role} {str(path)!r}"
    if path.is_dir():
        raise Error(f"{name} is a folder.", "Name a file.")
    try:
        with path.open("rb") as file:
            raw = file.read(-1 if max_bytes is None else max_bytes + 1)
    except FileNotFoundError:
        raise Error(f"{name} does not exist.") from None
    except OSError as error:
        raise Error(f"{name} cannot be read: {error.strerror}.") from None
    if max_bytes is not None and len(raw) > max_bytes:
        raise Error(f"{name} is over the limit of {max_bytes:,} bytes.")

    # This goes by the byte-order mark, or without one by where the first zero bytes fall.
    encoding = json.detect_encoding(raw)
    try:
        text = _unify_line_ends(raw.decode(encoding))
    except UnicodeDecodeError as error:
        before = _unify_line_ends(error.object[: error.start].decode(encoding, "replace"))
        line, found = before.count("\n") + 1, error.object[error.start]
        raise Error(
            f"{name} is not {error.encoding.upper()} text: line {line} has the byte {found:#04x}.",
            "Save it as UTF-8.",
        ) from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise Error(f"{name} is not text: line {line} has a zero byte.", "Save it as UTF-8.")
    if not text or text.isspace():
        raise Error(f"{name} is empty.")
    return text


def _unify_line_ends(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
