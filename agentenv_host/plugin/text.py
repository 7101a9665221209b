"""Text that clients and guests choose."""


def printable(text: object) -> str:
    """With every control character spelled out, so that it can neither drive a terminal nor start a log line."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))
