"""The tags that a client gives a template. No I/O."""

import re
from collections.abc import Iterable

from agentenv_host.plugin.errors import InvalidError
from agentenv_host.plugin.templates import TAG_PATTERN


def tags_of(name: str, given: Iterable[str]) -> list[str]:
    """Each may be TAG or NAME:TAG."""
    tags = [tag.removeprefix(f"{name}:") for tag in given]
    for tag in tags:
        if not re.fullmatch(TAG_PATTERN, tag):
            raise InvalidError(f"{tag[:200]!r} cannot be a tag", hint="use up to 128 letters, digits and . _ -")
    return list(dict.fromkeys(tags))
