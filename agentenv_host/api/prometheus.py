"""GET /metrics."""

from collections.abc import Iterator, Sequence

from aiohttp import web
from prometheus_client import generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from agentenv_host.agent.node import Node
from agentenv_host.plugin.access import AccessPolicy
from agentenv_host.sandboxes.lifecycle import State
from agentenv_host.state import metrics


class _Gauges(Collector):
    """They come from the last measurement, so a scrape touches no guest."""

    def __init__(self, node: Node) -> None:
        self._node = node

    def collect(self) -> Iterator[GaugeMetricFamily]:
        admission, states = self._node.admission, self._node.registry.count_by_state()
        sandboxes = GaugeMetricFamily("agentenv_sandboxes", "Sandboxes in each state.", labels=["state"])
        for state in State:
            if state is not State.GONE:
                sandboxes.add_metric([state], states[state])
        yield sandboxes
        capacity = admission.capacity()
        for name, meaning, value in (
            ("waiting_starts", "VMs in the queue to start.", admission.waiting_count),
            ("drained", "Whether the host is drained.", admission.drained),
            ("memory_budget_bytes", "What VMs may hold in all.", capacity.budget),
            ("memory_free_bytes", "What is left of that.", capacity.free),
            ("memory_promised_bytes", "The sizes of the running VMs.", capacity.promised),
            ("memory_private_bytes", "What they hold and do not share.", capacity.private),
            ("memory_pressure", "From 0, none, to 4, emergency.", capacity.pressure),
            ("disk_free_bytes", "Of the home's filesystem.", capacity.host.disk_free),
        ):
            yield GaugeMetricFamily(f"agentenv_{name}", meaning, value=float(value))


async def scrape(node: Node, policies: Sequence[AccessPolicy], request: web.Request) -> web.Response:
    text = generate_latest(metrics.REGISTRY) + generate_latest(_Gauges(node))
    text += b"".join([await policy.metrics() for policy in policies])
    return web.Response(body=text, headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"})
