"""Typed access to the JSON that clients send."""

import binascii
import json
import re
from typing import TypeVar

from .errors import InvalidRequest

T = TypeVar("T")

_JSON_NAMES = {str: "a string", int: "an integer", bool: "true or false", list: "a list", dict: "an object"}
# The kernel ends strings at NUL, and half a surrogate pair has no encoding.
_UNUSABLE = re.compile("[\0\ud800-\udfff]")


class Message:
    """A JSON object. As in protobuf's mapping, null means absent and unknown fields are ignored."""

    def __init__(self, fields: dict[str, object]) -> None:
        self._fields = fields

    @classmethod
    def parse(cls, data: bytes | bytearray) -> "Message":
        try:
            value = json.loads(data.decode())
        except (ValueError, RecursionError) as error:
            raise InvalidRequest(f"the request is not valid JSON: {error}") from None
        return cls(_checked("the request", value, dict))

    def __contains__(self, name: str) -> bool:
        return self._fields.get(name) is not None

    def optional(self, name: str, kind: type[T]) -> T | None:
        return _checked(name, self._fields[name], kind) if name in self else None

    def required(self, name: str, kind: type[T]) -> T:
        value = self.optional(name, kind)
        if value is None or value == "":
            raise InvalidRequest(f"{name} is required")
        return value

    def message(self, name: str) -> "Message":
        return Message(self.required(name, dict))

    def strings(self, name: str) -> list[str]:
        return [_checked(f"each of {name}", item, str) for item in self.optional(name, list) or ()]

    def environment(self, name: str) -> dict[str, str]:
        variables: dict[str, str] = self.optional(name, dict) or {}
        for key, value in variables.items():
            if not key or "=" in key or _UNUSABLE.search(key):
                raise InvalidRequest(f"{key!r} cannot be the name of an environment variable")
            _checked(f"the value of {key!r}", value, str)
        return variables

    def binary(self, name: str) -> bytes:
        """Base64 in either alphabet, padded or not."""
        text = (self.optional(name, str) or "").replace("-", "+").replace("_", "/")
        try:
            return binascii.a2b_base64(text + "=" * (-len(text) % 4), strict_mode=True)
        except ValueError:
            raise InvalidRequest(f"{name} must be base64") from None


def _checked(what: str, value: object, kind: type[T]) -> T:
    if not isinstance(value, kind) or (kind is int and isinstance(value, bool)):
        raise InvalidRequest(f"{what} must be {_JSON_NAMES[kind]}")
    if isinstance(value, str) and _UNUSABLE.search(value):
        raise InvalidRequest(f"{what} must be Unicode text without NUL")
    return value
