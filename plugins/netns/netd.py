"""The network daemon: maintains every sandbox's firewall and answers its DNS, so that no guest needs the agent.

While it is down the firewalls stay as they are, and no name resolves.
"""

import asyncio
import logging
import os
import resource
import sys
from collections import defaultdict
from contextlib import closing, suppress
from pathlib import Path

from systemd import daemon

from agentenv_host.plugin.daemons import KEEPING_OPEN
from agentenv_host.plugin.errors import AgentenvError, host_failure
from agentenv_host.plugin.privileges import Capability, keep_capabilities
from agentenv_plugins.netns import namespace
from agentenv_plugins.netns.gateway import Gateway, State
from agentenv_plugins.netns.protocol import MAX_CALL_BYTES, VERSION, Call, Places, Reply

log = logging.getLogger(__name__)

BACKLOG = 4096
CAPABILITIES = (
    Capability.SYS_ADMIN,  # entering a namespace
    Capability.SYS_PTRACE,  # opening one through the agent's or a VMM's /proc
    Capability.NET_ADMIN,  # firewalls, tracked connections and routes
    Capability.NET_BIND_SERVICE,  # port 53
    Capability.DAC_READ_SEARCH,  # modules that load late, from a checkout in another user's folder
)


class Gateways:
    def __init__(self, places: Places) -> None:
        self._places = places
        self._gateways: dict[int, Gateway] = {}
        self._locks = defaultdict[int, asyncio.Lock](asyncio.Lock)
        self._recovered = asyncio.Event()

    async def recover(self) -> None:
        slots = self._places.slots_with_state()
        namespace.find_again([self._places.namespace(slot) for slot in slots])
        for slot in slots:
            try:
                state = State.model_validate_json(self._places.state(slot).read_bytes())
                self._gateways[slot] = await Gateway.open(self._places, slot, state)
            except FileNotFoundError:
                log.info("slot %d has no VM, and its namespace has gone with the last agent", slot)
            except (AgentenvError, OSError, ValueError) as error:
                log.error("slot %d has no DNS until it is next given a policy: %s", slot, error)
        self._recovered.set()

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(ConnectionError):  # the agent has died, and the next one cleans up
            while (line := await reader.readline()).endswith(b"\n"):
                call = Call.model_validate_json(line)
                await self._recovered.wait()
                try:
                    with host_failure("apply the sandbox's network policy"):
                        async with self._locks[call.slot]:
                            reply = await self._apply(call)
                except AgentenvError as error:
                    reply = Reply(error=str(error))
                reply.version = VERSION
                writer.write(reply.model_dump_json().encode() + KEEPING_OPEN)

    async def _apply(self, call: Call) -> Reply:
        gateway = self._gateways.get(call.slot)
        if call.assignment and gateway:
            await gateway.reassign(call.assignment)
        elif call.assignment:
            self._gateways[call.slot] = await Gateway.open(self._places, call.slot, State(assignment=call.assignment))
        elif not call.wipe:
            await self._remove(call.slot)
        elif gateway and (successor := await gateway.wipe()):
            self._gateways[call.slot] = successor
            return Reply(wiped=True)
        return Reply()

    async def _remove(self, slot: int) -> None:
        if gateway := self._gateways.pop(slot, None):
            await gateway.close()
            try:
                if gateway.was_used():  # the slot's next namespace has the same address on the host
                    await gateway.forget_traffic()
            except OSError as error:
                log.warning("the connections of slot %d stay tracked until they time out: %s", slot, error)
        self._places.state(slot).unlink(missing_ok=True)
        self._places.connections(slot).unlink(missing_ok=True)
        namespace.let_go(self._places.namespace(slot))


async def _run(places: Places) -> None:
    gateways = Gateways(places)
    # Listening first makes calls wait for the recovery rather than fail.
    server = await asyncio.start_unix_server(gateways.serve, places.socket, limit=MAX_CALL_BYTES, backlog=BACKLOG)
    daemon.notify("READY=1")
    await gateways.recover()
    await server.serve_forever()


def main() -> None:
    logging.basicConfig(level=logging.INFO, format="%(levelname)s %(message)s")
    keep_capabilities(*CAPABILITIES)
    os.umask(0o077)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    places = Places(Path(sys.argv[1]))
    with namespace.entered(places.host_namespace):  # every thread is started later, and so is in there too
        asyncio.run(_run(places))


if __name__ == "__main__":
    main()
