"""The fixtures that all suites share, and what holds for a provider of any kind."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Generic, TypeVar

import pytest
import pytest_asyncio

from agentenv_host.plugin.host import Host, Settings
from agentenv_host.plugin.manager import PluginManager
from agentenv_host.plugin.runtime import runtime_of
from agentenv_host.plugin.supervisor import Supervisor
from agentenv_host.testing.hosts import TIMEOUT_SCALE, ProviderT, mounted, new_host, running

ResultT = TypeVar("ResultT")


@pytest.mark.asyncio
class ProviderSuite(Generic[ProviderT]):
    patience_s: float = 30
    """How long anything may take that must happen, before AGENTENV_TIMEOUT_SCALE multiplies it."""

    # For a subclass to override.

    @pytest.fixture
    def make_provider(self) -> Callable[[Host], ProviderT]:
        """What the plugin's hook does. A suite calls it again to play a later agent."""
        raise NotImplementedError(f"{type(self).__name__} needs the fixture make_provider")

    @pytest.fixture
    def settings(self) -> Sequence[Settings]:
        """The tables that are not to have their defaults."""
        return ()

    @pytest.fixture
    def supervisor(self, home: Path) -> Supervisor:
        offers = PluginManager().supervisor(home, runtime_of(home), TIMEOUT_SCALE)
        return next(offer for offer in offers if offer.name == "process")

    # For tests to use.

    @pytest.fixture
    def home(self, tmp_path: Path) -> Path:
        (tmp_path / "home").mkdir()
        return tmp_path / "home"

    @pytest_asyncio.fixture
    async def plugin_host(
        self, home: Path, supervisor: Supervisor, settings: Sequence[Settings]
    ) -> AsyncIterator[Host]:
        host = new_host(home, supervisor, settings)
        with mounted(host):
            async with running(supervisor):
                yield host

    @pytest_asyncio.fixture
    async def start_agent(
        self, plugin_host: Host, make_provider: Callable[[Host], ProviderT]
    ) -> AsyncIterator[Callable[[], Awaitable[ProviderT]]]:
        """Each call stops the provider that the last one returned, and starts another on the same host."""
        async with AsyncExitStack() as agent:

            async def start() -> ProviderT:
                await agent.aclose()
                self._latest = await agent.enter_async_context(running(make_provider(plugin_host)))
                return self._latest

            yield start

    @pytest_asyncio.fixture
    async def provider(self, start_agent: Callable[[], Awaitable[ProviderT]]) -> ProviderT:
        return await start_agent()

    async def in_time(self, work: Awaitable[ResultT], what: str) -> ResultT:
        try:
            async with asyncio.timeout(self.patience_s * TIMEOUT_SCALE):
                return await work
        except TimeoutError:
            raise AssertionError(f"not within {self.patience_s * TIMEOUT_SCALE:g} s: {what}") from None

    async def until(self, condition: Callable[[], Awaitable[object]], what: str) -> None:
        async def poll() -> None:
            while not await condition():
                await asyncio.sleep(0.02)

        await self.in_time(poll(), what)

    # Tests.

    async def test_making_and_checking_it_changes_nothing(
        self, plugin_host: Host, make_provider: Callable[[Host], ProviderT]
    ) -> None:
        def traces() -> set[object]:
            return {*plugin_host.home.rglob("*"), *plugin_host.runtime.rglob("*"), *asyncio.all_tasks()}

        before = traces()
        provider = make_provider(plugin_host)
        checks = provider.checks()
        assert traces() == before
        assert provider.name not in ("", "auto"), "[providers] could not pick it"
        assert all(check.need and check.fix for check in checks), "doctor shows both"
