"""GET /metrics."""

from collections.abc import Iterator

from aiohttp import web
from prometheus_client import generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from agentenv_host import metrics
from agentenv_host.agent import Agent
from agentenv_host.sandboxes.lifecycle import State


class _Gauges(Collector):
    """They come from the last measurement, so a scrape touches no guest."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent

    def collect(self) -> Iterator[GaugeMetricFamily]:
        admission, states = self._agent.admission, self._agent.registry.count_by_state()
        sandboxes = GaugeMetricFamily("agentenv_sandboxes", "Sandboxes in each state.", labels=["state"])
        for state in State:
            if state is not State.GONE:
                sandboxes.add_metric([state], states[state])
        yield sandboxes
        balance = admission.balance()
        for name, meaning, value in (
            ("waiting_starts", "VMs in the queue to start.", admission.waiting_count),
            ("drained", "Whether the host is drained.", admission.drained),
            ("memory_budget_bytes", "What VMs may hold in all.", balance.budget),
            ("memory_free_bytes", "What is left of that.", balance.free),
            ("memory_promised_bytes", "The sizes of the running VMs.", balance.promised),
            ("memory_private_bytes", "What they hold and do not share.", balance.private),
            ("memory_pressure", "From 0, none, to 4, emergency.", balance.pressure),
            ("disk_free_bytes", "Of the home's filesystem.", balance.host.disk_free),
        ):
            yield GaugeMetricFamily(f"agentenv_{name}", meaning, value=float(value))


async def scrape(agent: Agent, request: web.Request) -> web.Response:
    text = generate_latest(metrics.REGISTRY) + generate_latest(_Gauges(agent))
    return web.Response(body=text, headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"})
