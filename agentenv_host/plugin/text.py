"""Text that clients and guests choose, and files that people write."""

from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from pathlib import Path

from agentenv_host.plugin.errors import InvalidError


def printable(text: object) -> str:
    """With every control character spelled out, so that it can neither drive a terminal nor start a log line."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


def read_text(path: Path) -> str:
    """Windows editors add a byte order mark, and PowerShell writes UTF-16. Any line ending will do."""
    try:
        content = path.read_bytes()
        text = content.decode("utf-16" if content.startswith((BOM_UTF16_LE, BOM_UTF16_BE)) else "utf-8-sig")
        return text.replace("\r\n", "\n").replace("\r", "\n")
    except OSError as error:
        raise InvalidError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InvalidError(f"{path} is not UTF-8", hint="save it as UTF-8") from error
