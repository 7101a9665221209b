"""The built-in commands' client, whose hints name their options."""

from typing import Any

from agentenv_host.plugin.client import AgentClient, RefusedError


class Client(AgentClient):
    def call(self, method: str, path: str, body: object = None) -> Any:
        try:
            return super().call(method, path, body)
        except RefusedError as error:
            if '"memory": false' in error.message:
                error.hint = 'on the command line, "memory": false is --from-disk'
            raise
