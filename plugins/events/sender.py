"""Delivers this node's events to one webhook, at least once each.

A round tries the events that are due. If all its tries find the receiver unavailable, the webhook as a whole backs off,
and its events keep their order. Otherwise each event that failed is set aside with a backoff of its own, so that one
which the receiver cannot take holds up no other.
"""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from contextvars import Context

from agentenv_host.plugin.periodic import repeat
from agentenv_plugins.events.queue import Delivery, Queue
from agentenv_plugins.events.receiver import Failure, Receiver
from agentenv_plugins.events.webhook import Webhook

log = logging.getLogger(__name__)

PARALLEL = 8
GATHER_S = 0.05
"""After a quiet time, so that the events of a burst share their commits."""
OUTAGE_WAITS_S = (1, 2, 4, 8, 15, 30, 60)
RETRY_WAITS_S = (10, 60, 300, 1800, 7200, 21600)
"""The last of each goes on until the event expires."""


def _wait_s(waits_s: Sequence[int], failures_before: int) -> int:
    return waits_s[min(failures_before, len(waits_s) - 1)]


class Sender:
    def __init__(self, webhook: Webhook, queue: Queue, receiver: Receiver) -> None:
        self.webhook = webhook
        self.queue = queue
        self.has_news = asyncio.Event()
        self.last_failure: str | None = None
        """Until nothing is pending."""
        self._receiver = receiver
        self._failed_rounds = 0
        rounds = repeat(f"deliver to webhook {webhook.id}", self._round)
        self._task = asyncio.create_task(rounds, context=Context())  # it is no part of the request that starts it

    async def close(self) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])
        await self._receiver.close()

    async def _round(self) -> float:
        """Returns how long to wait before the next."""
        self.has_news.clear()
        due, next_retry_at = await self.queue.due()
        if not due:
            if next_retry_at is None:
                self._note(None)
            with suppress(TimeoutError):
                async with asyncio.timeout(next_retry_at and next_retry_at - time.time()):
                    await self.has_news.wait()
            return GATHER_S
        outcomes = await self._try(due)
        failures = {delivery: failure for delivery, failure in outcomes.items() if failure}
        if failures:
            self._note(next(iter(failures.values())).reason)
        if all(failure and failure.is_outage for failure in outcomes.values()):
            self._failed_rounds += 1
            return _wait_s(OUTAGE_WAITS_S, self._failed_rounds - 1)
        self._failed_rounds = 0
        retry_at = {each.position: time.time() + _wait_s(RETRY_WAITS_S, each.failures) for each in failures}
        await self.queue.settle([each.position for each in outcomes if each not in failures], retry_at)
        return 0

    async def _try(self, due: Sequence[Delivery]) -> dict[Delivery, Failure | None]:
        """Those of one sandbox in turn. A worker stops at an outage, and what it has not tried stays due."""
        outcomes: dict[Delivery, Failure | None] = {}
        by_sandbox = defaultdict[str, list[Delivery]](list)
        for delivery in due:
            by_sandbox[delivery.sandbox_id].append(delivery)

        async def work(lanes: Iterator[list[Delivery]]) -> None:
            for delivery in (each for lane in lanes for each in lane):
                body = await self.queue.body(delivery.position)
                failure = outcomes[delivery] = await self._receiver.post(body) if body else None
                if failure and failure.is_outage:
                    return

        shared = iter(by_sandbox.values())
        async with asyncio.TaskGroup() as workers:
            for _ in range(min(PARALLEL, len(by_sandbox))):
                workers.create_task(work(shared))
        return outcomes

    def _note(self, failure: str | None) -> None:
        """Logs only the first failure and the recovery, or a receiver could fill the log."""
        if failure and not self.last_failure:
            log.warning("webhook %s of team %s is failing: %s", self.webhook.id, self.webhook.team, failure)
        elif self.last_failure and not failure:
            log.info("webhook %s of team %s has caught up", self.webhook.id, self.webhook.team)
        self.last_failure = failure
