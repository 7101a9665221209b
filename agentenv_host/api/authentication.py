"""Finds out who sent a request."""

import hmac
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from aiohttp import web

from agentenv_host.plugin.access import AccessPolicy
from agentenv_host.plugin.callers import ADMINISTRATOR, TEAM_HEADER, TEAM_PATTERN, Caller
from agentenv_host.plugin.errors import DeniedError, HostError, InvalidError, UnauthorizedError


@dataclass(frozen=True)
class Authenticator:
    _admin_key: Callable[[], str]
    _policies: Sequence[AccessPolicy]

    async def caller_of(self, request: web.Request) -> Caller:
        caller = await self._by_key(request)
        if (team := request.headers.get(TEAM_HEADER, caller.team)) == caller.team:
            return caller
        if not caller.is_admin:
            raise DeniedError(f"this key is of the team {caller.team}, and only an administrator acts for another")
        if not re.fullmatch(TEAM_PATTERN, team):
            raise InvalidError(f"{TEAM_HEADER} cannot be {team[:64]!r}", hint="a team's name has a-z, 0-9, _ and -")
        return replace(caller, team=team)

    async def _by_key(self, request: web.Request) -> Caller:
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        key = request.headers.get("X-API-Key", token if scheme == "Bearer" else "")
        if hmac.compare_digest(key.encode(errors="surrogateescape"), self._admin_key().encode()):
            return ADMINISTRATOR
        for policy in self._policies:
            if caller := await policy.authenticate(key, request):
                if not re.fullmatch(TEAM_PATTERN, caller.team):
                    raise HostError(f"{type(policy).__name__} gave {caller.team[:64]!r}, which cannot name a team")
                return caller
        raise UnauthorizedError(f"the X-API-Key header is {'wrong' if key else 'missing'}")
