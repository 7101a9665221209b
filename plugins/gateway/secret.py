"""A secret as it is stored, and the placeholders that stand for it. No I/O.

Its id and a randomized placeholder both begin with its locator, a digest of its team and name. So each finds it
in one read.
"""

import hashlib
import re
from typing import Literal

from agentenv_host.plugin.callers import DEFAULT_TEAM, scoped
from agentenv_host.plugin.stored import Stored, Team
from agentenv_plugins.gateway.keys import Keys

ID_PREFIX = "sec_"
LOCATOR_LENGTH = 24
PLACEHOLDER = re.compile(r"\$\{e2b\.secrets\.(?:v2\.(?P<random>[0-9a-f]{56})|(?P<name>[A-Za-z0-9_-]{1,128}))\}")


class Secret(Stored):
    format: Literal[1] = 1
    id: str
    name: str
    team: Team = DEFAULT_TEAM
    random: str | None
    """Of a randomized placeholder."""
    version: int
    metadata: dict[str, str]
    created_at: float
    updated_at: float
    sealed: str

    @property
    def placeholder(self) -> str:
        return f"${{e2b.secrets.{f'v2.{self.random}' if self.random else self.name}}}"

    @property
    def locator(self) -> str:
        return locator_of_name(self.name, self.team)

    def answers_to(self, placeholder: re.Match[str], team: str) -> bool:
        return (placeholder[0].lower(), team) == (self.placeholder, self.team)

    def value(self, keys: Keys) -> str:
        return keys.unseal(self.sealed, purpose_of(self.name, self.team))


def purpose_of(name: str, team: str) -> str:
    return f"the secret {scoped(name, team)}"


def locator_of_name(name: str, team: str) -> str:
    return hashlib.sha256(scoped(name.lower(), team).encode(errors="replace")).hexdigest()[:LOCATOR_LENGTH]


def locator_of(placeholder: re.Match[str], team: str) -> str:
    random = placeholder["random"]
    return random[:LOCATOR_LENGTH] if random else locator_of_name(placeholder["name"], team)


def is_randomized(value: str) -> bool:
    return any(found["random"] for found in PLACEHOLDER.finditer(value))
