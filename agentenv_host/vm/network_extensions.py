"""Passes each field of `network` that the core does not know to the plugin that owns it."""

from collections.abc import Collection, Mapping, Sequence

from pydantic import ValidationError
from pydantic_core import to_json

from agentenv_host.plugin.disks import PlatformFile
from agentenv_host.plugin.errors import ConflictError, HostError, InvalidError
from agentenv_host.plugin.network import EgressPolicy
from agentenv_host.plugin.network_extension import Egress, Fields, NetworkExtension, Run
from agentenv_host.plugin.operations import refusal_of

ByExtension = Mapping[str, Fields]


class NetworkExtensions:
    def __init__(self, extensions: Sequence[NetworkExtension]) -> None:
        self._by_name = {each.name: each for each in extensions}
        self._owners: dict[str, NetworkExtension] = {}
        for each in extensions:
            for name, field in each.body.model_fields.items():
                if self._owners.setdefault(field.alias or name, each) is not each:
                    raise HostError(f"two plugins claim network.{field.alias}", hint="uninstall one of them")

    async def accept(self, given: Fields, policy: EgressPolicy, before: ByExtension | None = None) -> ByExtension:
        """What to store. With `before` it is an update. An unknown field is refused, since it may be a restriction."""
        given = {name: value for name, value in given.items() if value is not None}
        for name, value in given.items():
            if not (owner := self._owners.get(name)) and value not in ([], {}):
                raise InvalidError(f"bad request body: network: {name[:64]} is not supported")
            if owner and owner.fixed and before is not None and value not in ([], {}):
                raise InvalidError(f"bad request body: network: only a create can set {name}")
        stored = dict(before or {})
        for each in self._by_name.values():
            if before is None or not each.fixed:
                own = {name: value for name, value in given.items() if self._owners.get(name) is each}
                try:
                    body = each.body.model_validate_json(to_json(own))
                except ValidationError as error:
                    raise refusal_of(error, "body: network") from None
                stored[each.name] = await each.accept(body, policy)
        return {name: fields for name, fields in stored.items() if fields}

    def guest_files(self) -> list[PlatformFile]:
        return [file for each in self._by_name.values() for file in each.guest_files()]

    def describe(self, stored: ByExtension) -> Fields:
        parts = [self._by_name[name].describe(fields) for name, fields in stored.items() if name in self._by_name]
        return {name: value for part in parts for name, value in part.items()}

    async def attach(self, sandbox_id: str, stored: ByExtension, policy: EgressPolicy) -> Egress:
        egress = Egress(policy)
        for name, fields in stored.items():
            egress = await self._named(name).attach(sandbox_id, fields, egress)
        return egress

    async def prepare_guest(self, sandbox_id: str, stored: ByExtension, run: Run) -> None:
        for name, fields in stored.items():
            await self._named(name).prepare_guest(sandbox_id, fields, run)

    async def detach(self, sandbox_id: str, *, keeping: Collection[str] = ()) -> None:
        for name, each in self._by_name.items():
            if name not in keeping:
                await each.detach(sandbox_id)

    async def recovered(self, running: Collection[str]) -> None:
        for each in self._by_name.values():
            await each.recovered(running)

    def _named(self, name: str) -> NetworkExtension:
        if name not in self._by_name:
            raise ConflictError(f"the sandbox's network needs the plugin {name}", hint="install it on this host")
        return self._by_name[name]
