"""Asks plugins before a sandbox runs. Whatever goes wrong with one of them, the answer is no."""

import asyncio
import dataclasses
import logging
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import asynccontextmanager

from pydantic import TypeAdapter

from agentenv_host.plugin.callers import DEFAULT_TEAM
from agentenv_host.plugin.errors import CapacityError, DeniedError
from agentenv_host.plugin.sandboxes import Proposal, Summary
from agentenv_host.plugin.threads import in_own_thread
from agentenv_host.state import metrics
from agentenv_host.state.config import Config

log = logging.getLogger(__name__)

MAX_THREADS = 32
"""For each plugin. One that hangs keeps its threads, and cannot take more."""

_PROPOSAL = TypeAdapter(Proposal)


class _Reviewer:
    def __init__(self, plugin: str, call: Callable[[Proposal], object]) -> None:
        self._plugin = plugin
        self._call = call
        self._threads = asyncio.Semaphore(MAX_THREADS)

    async def review(self, proposal: Proposal, timeout_s: float) -> Proposal:
        try:
            async with asyncio.timeout(timeout_s):
                await self._threads.acquire()
                asking = asyncio.create_task(in_own_thread(lambda: self._ask(proposal)))
                asking.add_done_callback(lambda _: self._threads.release())
                answer = await asyncio.shield(asking)
        except TimeoutError:
            log.error("the plugin %s did not finish a review within %g s", self._plugin, timeout_s)
            answer = self._failure("took too long")
        if isinstance(answer, Proposal):
            return answer
        raise answer

    def _ask(self, proposal: Proposal) -> Proposal | DeniedError | CapacityError:
        copy = dataclasses.replace(proposal, metadata=dict(proposal.metadata), environment=dict(proposal.environment))
        try:
            answer = self._call(copy)
            return proposal if answer is None else _amended(proposal, answer)
        except (DeniedError, CapacityError) as veto:
            return veto
        except BaseException:
            log.exception("the plugin %s failed in a review", self._plugin)
            return self._failure("failed")

    def _failure(self, how: str) -> DeniedError:
        metrics.PLUGIN_FAILURES.labels(self._plugin).inc()
        return DeniedError(f"denied, because the review by the plugin {self._plugin} {how}", hint="see the agent's log")


def _amended(proposal: Proposal, answer: object) -> Proposal:
    if not isinstance(answer, Proposal):
        raise TypeError(f"a review returns None or a Proposal, not {type(answer).__name__}")
    amended = _PROPOSAL.validate_python(vars(answer))
    if (amended.action, amended.sandbox_id) != (proposal.action, proposal.sandbox_id):
        raise ValueError("a proposal's action and id cannot be amended")
    if amended.drive_sources not in ((), proposal.drive_sources):
        raise ValueError("a proposal's drives cannot be amended")
    if amended.team not in (DEFAULT_TEAM, proposal.team):
        raise ValueError("a proposal's team cannot be amended")
    amended = dataclasses.replace(
        amended, others=proposal.others, drive_sources=proposal.drive_sources, team=proposal.team
    )
    if proposal.action != "create" and amended != proposal:
        raise ValueError(f"a {proposal.action} cannot be amended")
    return amended


class Reviews:
    def __init__(
        self,
        reviewers: Mapping[str, Callable[[Proposal], object]],
        unpaused: Callable[[], Iterable[Summary]],
        config: Config,
    ) -> None:
        self._reviewers = [_Reviewer(plugin, call) for plugin, call in reviewers.items()]
        self._unpaused = unpaused
        self._config = config
        self._proposed: dict[str, Summary] = {}

    @asynccontextmanager
    async def approval(self, proposal: Proposal) -> AsyncIterator[Proposal]:
        """Fills in its `others`. Until the block ends, it is among those of later proposals."""
        if not self._reviewers:
            yield proposal
            return
        others = self._proposed | {summary.sandbox_id: summary for summary in self._unpaused()}
        others.pop(proposal.sandbox_id, None)
        proposal = dataclasses.replace(proposal, others=tuple(others.values()))
        timeout_s = self._config.plugins.review_timeout_s * self._config.agent.timeout_scale
        try:
            self._note(proposal)
            with metrics.phase("review"):
                for reviewer in self._reviewers:
                    self._note(proposal := await reviewer.review(proposal, timeout_s))
            yield proposal
        finally:
            del self._proposed[proposal.sandbox_id]

    def _note(self, proposal: Proposal) -> None:
        size = proposal.cpu_count, proposal.memory_mib
        summary = Summary(
            proposal.sandbox_id, "proposed", proposal.template, dict(proposal.metadata), *size, team=proposal.team
        )
        self._proposed[proposal.sandbox_id] = summary
