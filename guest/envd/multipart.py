"""An incremental parser for multipart/form-data. No I/O, and it holds back only a few bytes of a part."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from .errors import InvalidRequest
from .http_wire import parse_headers, split_lines, take_until

MAX_PART_HEAD_BYTES = 16 * 1024

_PARAMETER = re.compile(r';\s*([^\s=;]+)=(?:"((?:[^"\\]|\\.)*)"|([^\s;]*))', re.DOTALL)
# Some clients escape with backslashes, and others as HTML forms do.
_ESCAPES = {"\\\\": "\\", '\\"': '"', "%22": '"', "%0D": "\r", "%0A": "\n"}
_ESCAPE = re.compile("|".join(map(re.escape, _ESCAPES)))


@dataclass(frozen=True, slots=True)
class Part:
    """The start of a part. Its content follows as bytes."""

    name: str | None
    filename: str | None


class MultipartParser:
    def __init__(self, content_type: str) -> None:
        boundary = _parameters(content_type).get("boundary")
        if not boundary:
            raise InvalidRequest("the multipart Content-Type names no boundary")
        self._delimiter = b"\r\n--" + boundary.encode(errors="surrogateescape")
        # The line break lets the first delimiter be found like the others.
        self._buffer = bytearray(b"\r\n")
        self._in_part = False
        self._after_delimiter = False
        self._done = False

    def feed(self, data: bytes | memoryview) -> Iterator[Part | bytearray]:
        buffer = self._buffer
        buffer += data
        while not self._done:
            if not self._after_delimiter:
                if (content := self._take_content()) and self._in_part:
                    yield content
                if not self._after_delimiter:
                    return
            elif buffer.startswith(b"--"):
                self._done = True
            elif (head := take_until(buffer, b"\r\n\r\n", MAX_PART_HEAD_BYTES, "a part's head")) is not None:
                self._after_delimiter, self._in_part = False, True
                yield _part(head)
            else:
                return
        buffer.clear()

    def finish(self) -> None:
        if not self._done:
            raise InvalidRequest("the multipart body ends before its closing boundary")

    def _take_content(self) -> bytearray:
        buffer, delimiter = self._buffer, self._delimiter
        index = buffer.find(delimiter)
        self._after_delimiter = index >= 0
        # The buffer may end with the beginning of a delimiter.
        size = index if self._after_delimiter else max(0, len(buffer) - len(delimiter) + 1)
        content = buffer[:size]
        del buffer[: size + len(delimiter) if self._after_delimiter else size]
        return content


def _part(head: bytes) -> Part:
    padding, *lines = split_lines(head)
    if padding.strip(" \t"):
        raise InvalidRequest("the multipart boundary occurs inside a part")
    parameters = _parameters(parse_headers(lines).get("content-disposition", ""))
    return Part(parameters.get("name"), parameters.get("filename"))


def _parameters(header: str) -> dict[str, str]:
    return {
        name.lower(): bare or _ESCAPE.sub(lambda escape: _ESCAPES[escape[0]], quoted)
        for name, quoted, bare in _PARAMETER.findall(header)
    }
