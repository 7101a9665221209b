"""Parses image references as Docker does. No I/O."""

import ipaddress
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

from agentenv_host.plugin.errors import InvalidError

DOCKER_HUB = "docker.io"
DIGEST = r"sha256:[0-9a-f]{64}|sha512:[0-9a-f]{128}"

_LABEL = r"[A-Za-z0-9](?:[A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_HOST = re.compile(rf"(?:{_LABEL}(?:\.{_LABEL})*|\[[0-9A-Fa-f:]+\])(?::(\d{{1,5}}))?", re.ASCII)
_PART = r"[a-z0-9]+(?:(?:\.|__?|-+)[a-z0-9]+)*"
_REST = re.compile(rf"({_PART}(?:/{_PART})*)(?::(\w[\w.-]{{0,127}}))?(?:@({DIGEST}))?", re.ASCII)


@dataclass(frozen=True)
class Reference:
    registry: str
    repository: str
    tag: str | None
    digest: str | None

    @classmethod
    def parse(cls, text: str) -> Self:
        registry, slash, rest = text.partition("/")
        if not (slash and (registry == "localhost" or "." in registry or ":" in registry)):
            registry, rest = DOCKER_HUB, text
        host, parts = _HOST.fullmatch(registry), _REST.fullmatch(rest)
        if not (host and parts and int(host[1] or 0) < 1 << 16):
            hint = "write [REGISTRY/]NAME[:TAG][@DIGEST], with the name in lower case"
            raise InvalidError(f"{text[:200]!r} cannot name an image", hint=hint)
        registry = canonical_registry(registry)
        repository = f"library/{parts[1]}" if registry == DOCKER_HUB and "/" not in parts[1] else parts[1]
        return cls(registry, repository, parts[2], parts[3])

    @property
    def name(self) -> str:
        return f"{self.registry}/{self.repository}"

    @property
    def version(self) -> str:
        """The digest or tag to request from the registry."""
        return self.digest or self.tag or "latest"

    def __str__(self) -> str:
        return f"{self.name}{'@' if self.digest else ':'}{self.version}"

    def with_mirror(self, mirrors: Mapping[str, str]) -> Self:
        """Replaces the longest prefix of the name that has a mirror."""
        for prefix in sorted(mirrors, key=len, reverse=True):
            if f"{self.name}/".startswith(f"{prefix}/"):
                return replace(self.parse(mirrors[prefix] + self.name[len(prefix) :]), tag=self.tag, digest=self.digest)
        return self


def canonical_registry(registry: str) -> str:
    return DOCKER_HUB if registry.lower() in ("index.docker.io", "registry-1.docker.io") else registry.lower()


def is_loopback(registry: str) -> bool:
    host = re.sub(r":\d+$", "", registry).strip("[]")
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
