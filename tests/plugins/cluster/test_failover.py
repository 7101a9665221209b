from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

from agentenv_host.plugin.sandboxes import Reason
from agentenv_plugins.cluster.failover import Failover
from agentenv_plugins.cluster.schema import Entry


async def test_the_kill_of_a_sandbox_that_is_paused_only_on_a_dead_node_is_the_hosts_fault():
    table, entry = AsyncMock(), Entry(node="dead", state="paused", template="base", started_at=0)
    failover = Failover(Mock(may_fail_over=True), table, None, AsyncMock())
    await failover.fail_over(SimpleNamespace(sandbox_id="id", entry=entry), killing=True)
    _, ending = table.end.await_args.args
    assert (ending.reason, ending.host_fault) == (Reason.KILLED, True)
