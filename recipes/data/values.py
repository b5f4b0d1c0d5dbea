"""Reads a field's value as text, token ids or messages, and names the field where it is not."""

import json
import re
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fntrainer.errors import Error
from fntrainer.recipes.data import json_records

Messages = list[dict[str, Any]]

ROLES = {
    "system": "system",
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "ai", "bot", "model"], "assistant"),
    **dict.fromkeys(["tool", "observation", "function_response"], "tool"),
    "function_call": "assistant",
}
_TYPES = {bool: "true or false", list: "a list", dict: "an object", str: "text"}
# A list of messages in a cell, even one that is cut off or spelled as Python prints it.
_MESSAGES_IN_TEXT = re.compile(
    r"""\[\s*\{(?=.*?['"](content|value)['"]:)"""
    rf""".*?['"](role|from)['"]:\s*['"]({"|".join(ROLES)})['"]""",
    re.DOTALL,
)


class Skip(Exception):
    """Leaves a record out. The message completes "3 records ...", and says why."""


class Field(NamedTuple):
    place: str
    name: str
    value: Any

    def text(self) -> str:
        try:
            text = self.value.decode() if isinstance(self.value, bytes) else self.value
            if not isinstance(text, str):
                raise self.is_not("text")
            text.encode()
        except UnicodeDecodeError as error:
            raise self._error(f"is not UTF-8: it has {self.value[error.start]:#04x}") from None
        except UnicodeEncodeError as error:
            half = ascii(self.value[error.start])
            raise self._error(f"has {half}, which is half of a character") from None
        if len(text) > json_records.MAX_RECORD_CHARACTERS:
            raise Error(f"{self.place}: {json_records.TOO_LONG}")
        return text

    def decoded(self) -> Any:
        """A table's cell holds a list or an object as JSON."""
        if not isinstance(self.value, str):
            return self.value
        try:
            return json.loads(self.value, strict=False)
        except (ValueError, RecursionError):
            advice = "In a table, write each list whole, with json.dumps"
            raise self._error(f"is text, and not JSON. {advice}") from None

    def integers(self) -> NDArray[Any]:
        try:
            found = np.asarray(self.decoded())
        except ValueError:
            raise self.is_not("a list of integers") from None
        if found.ndim != 1 or (found.dtype.kind not in "iub" and len(found)):
            raise self.is_not("a list of integers")
        return found

    def messages(self) -> Messages:
        found = self.decoded()
        found = [found] if isinstance(found, dict) else found
        if not isinstance(found, list) or not all(isinstance(each, dict) for each in found):
            raise self.is_not("a list of messages")
        return [self._message(each) for each in found]

    def has_messages(self) -> bool:
        """Text counts only if it is a list of them, since an answer may be other JSON."""
        if not (isinstance(self.value, str) and self.value.startswith("[")):
            return isinstance(self.value, list | dict)
        try:
            return bool(self.messages())
        except (Error, Skip):
            return bool(_MESSAGES_IN_TEXT.match(self.value))

    def is_not(self, wanted: str) -> Error:
        kind = "a number" if type(self.value) in (int, float) else _TYPES.get(type(self.value))
        return self._error(f"is {kind or type(self.value).__name__}, not {wanted}")

    def _message(self, given: dict[str, Any]) -> dict[str, Any]:
        # A table gives every message the fields of all the others, as nulls.
        message = {fold(name): value for name, value in given.items() if value is not None}
        role = message.pop("role", None) or message.pop("from", None)
        if not isinstance(role, str):
            raise self._error("has a message with no 'role' or 'from'")
        content = message.pop("content") if "content" in message else message.pop("value", None)
        if content is None and not message.get("tool_calls"):
            raise Skip("with a message that has no content")
        if isinstance(content, list):
            parts = [part.get("text") if isinstance(part, dict) else part for part in content]
            if not all(isinstance(part, str) for part in parts):
                raise Skip("with a message that is not all text")
            content = "".join(map(str, parts))
        text = Field(self.place, "content", "" if content is None else content).text()
        return {"role": ROLES.get(fold(role), role), "content": text, **message}

    def _error(self, problem: str) -> Error:
        return Error(f"{self.place}: {self.name!r} {problem}.")


def turn(role: str, content: str) -> dict[str, Any]:
    return {"role": role, "content": content}


def fold(name: str) -> str:
    return name.strip().casefold()
