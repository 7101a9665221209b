"""The suites for network providers. They need iproute2, and run the provider in a namespace of its own."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, closing, suppress
from pathlib import Path

import pytest
import pytest_asyncio

from agentenv_host.plugin.errors import InvalidError
from agentenv_host.plugin.host import Host
from agentenv_host.plugin.network import GUEST_ADDRESS, EgressPolicy, Networking
from agentenv_host.testing.hosts import TIMEOUT_SCALE, jailer_of, running
from agentenv_host.testing.namespaces import Namespace
from agentenv_host.testing.peers import FIRST, SECOND, Connection, plugged_in, world_around
from agentenv_host.testing.provider import ProviderSuite

SLOTS = (0, 1)
OPEN, CLOSED = EgressPolicy(), EgressPolicy(internet_access=False)
SILENCE_S = 0.3
"""After this long without an answer, a packet counts as dropped."""

Plug = Callable[[int], Awaitable[Namespace]]


class _CommonSuite(ProviderSuite[Networking]):
    @pytest.fixture(autouse=True)
    def host_namespace(self) -> Iterator[Namespace]:
        with closing(Namespace.create()) as namespace, namespace.entered():
            yield namespace

    @pytest_asyncio.fixture
    async def plug(self, host_namespace: Namespace, plugin_host: Host, provider: Networking) -> AsyncIterator[Plug]:
        """Attaches a slot and returns its guest, whose server's name is "guest" and the slot's number."""

        async def release(slot: int) -> None:
            await self._latest.release(slot)

        async def plug(slot: int) -> Namespace:
            async with running(jailer_of(plugin_host)) as jailer:
                uid = jailer.uid_of(slot)
            path = await self._latest.attach(slot, uid)
            return await self._guests.enter_async_context(plugged_in(path, uid, f"guest {slot}"))

        async with world_around(host_namespace), AsyncExitStack() as undo:
            for slot in SLOTS:
                undo.push_async_callback(release, slot)
            self._guests = await undo.enter_async_context(AsyncExitStack())
            yield plug

    async def connect(self, guest: Namespace, address: str) -> Connection:
        """It must get through."""
        connection = self._guests.enter_context(closing(Connection(guest.socket(), address)))
        assert await self.in_time(connection.greeting(), f"the guest reaches {address}") == address
        return connection

    async def is_blocked(self, guest: Namespace, address: str) -> bool:
        with closing(Connection(guest.socket(), address)) as connection:
            return await _comes_to_nothing(connection.greeting())

    async def guest_of(self, slot: int) -> str | None:
        with closing(Connection(self._latest.open_socket(slot), GUEST_ADDRESS)) as connection:
            return await self.in_time(connection.greeting(), "the host reaches the guest")

    async def test_a_socket_reaches_the_guest_of_its_own_slot(self, plug: Plug) -> None:
        for slot in SLOTS:
            await plug(slot)
        assert [await self.guest_of(slot) for slot in SLOTS] == ["guest 0", "guest 1"]

    async def test_there_is_no_way_out_without_a_policy(self, plug: Plug) -> None:
        assert await self.is_blocked(await plug(0), FIRST)

    async def test_a_later_agent_reaches_a_guest_that_has_no_internet(
        self, plug: Plug, provider: Networking, start_agent: Callable[[], Awaitable[Networking]]
    ) -> None:
        guest = await plug(0)
        await provider.set_policy(0, CLOSED)
        await (await start_agent()).set_policy(0, CLOSED)
        assert await self.guest_of(0) == "guest 0"
        assert await self.is_blocked(guest, FIRST)

    async def test_release_removes_what_exists_and_frees_the_slot(
        self, plug: Plug, provider: Networking, plugin_host: Host, host_namespace: Namespace
    ) -> None:
        def traces() -> tuple[int, int]:
            mounts = Path("/proc/self/mountinfo").read_text()
            return mounts.count(str(plugin_host.runtime)), len(host_namespace.ip("link show").splitlines())

        async def use_slot() -> None:
            await plug(0)
            await provider.set_policy(0, CLOSED)
            assert await self.guest_of(0) == "guest 0"
            await self._guests.aclose()
            await provider.release(0)

        await provider.release(0)
        await use_slot()  # which may make what all slots share
        before = traces()
        await plug(1)
        await provider.set_policy(1, CLOSED)
        await self._guests.aclose()
        for _ in range(2):
            await provider.release(1)
        assert traces() == before
        await use_slot()


class NetworkingSuite(_CommonSuite):
    """For a provider that lets guests out. Policies that name domains are not covered."""

    async def test_allow_beats_deny_and_what_neither_names_is_allowed(self, plug: Plug, provider: Networking) -> None:
        guest = await plug(0)
        for policy in (
            EgressPolicy(deny=(SECOND,)),
            EgressPolicy(allow=(FIRST,), deny=(f"{FIRST}/24",)),
            EgressPolicy(allow=(FIRST,), internet_access=False),
        ):
            await provider.set_policy(0, policy)
            await self.connect(guest, FIRST)
            assert await self.is_blocked(guest, SECOND), policy
        await provider.set_policy(0, EgressPolicy(allow=(FIRST,)))
        await self.connect(guest, SECOND)

    async def test_a_policy_is_for_one_slot_and_goes_with_it(self, plug: Plug, provider: Networking) -> None:
        let_out, kept_in = await plug(0), await plug(1)
        await provider.set_policy(1, CLOSED)
        await provider.set_policy(0, OPEN)
        await self.connect(let_out, FIRST)
        assert await self.is_blocked(kept_in, FIRST)
        await self._guests.aclose()
        await provider.release(0)
        assert await self.is_blocked(await plug(0), FIRST)

    async def test_a_new_policy_holds_for_open_connections(self, plug: Plug, provider: Networking) -> None:
        guest = await plug(0)
        await provider.set_policy(0, OPEN)
        allowed, denied = await self.connect(guest, FIRST), await self.connect(guest, SECOND)
        await provider.set_policy(0, EgressPolicy(deny=(SECOND,)))
        assert await _comes_to_nothing(denied.echoes())
        assert await self.in_time(allowed.echoes(), "an echo")

    async def test_a_change_of_agent_disturbs_no_connection(
        self, plug: Plug, provider: Networking, start_agent: Callable[[], Awaitable[Networking]]
    ) -> None:
        guest = await plug(0)
        await provider.set_policy(0, OPEN)
        connection = await self.connect(guest, FIRST)
        later = await start_agent()
        assert await self.in_time(connection.echoes(), "an echo before the adoption")
        await later.set_policy(0, OPEN)
        assert await self.in_time(connection.echoes(), "an echo after the adoption")


class OfflineNetworkingSuite(_CommonSuite):
    """For a provider that never lets a guest out."""

    @pytest.mark.parametrize("policy", [OPEN, EgressPolicy(allow=(FIRST,), internet_access=False)], ids=["all", "one"])
    async def test_a_policy_that_asks_for_a_way_out_is_refused(
        self, plug: Plug, provider: Networking, policy: EgressPolicy
    ) -> None:
        guest = await plug(0)
        with pytest.raises(InvalidError):
            await provider.set_policy(0, policy)
        assert await self.is_blocked(guest, FIRST)


async def _comes_to_nothing(attempt: Awaitable[object]) -> bool:
    with suppress(TimeoutError):
        return not await asyncio.wait_for(attempt, SILENCE_S * TIMEOUT_SCALE)
    return True
