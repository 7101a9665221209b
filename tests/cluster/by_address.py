"""A plugin that places each sandbox on the node with the highest address."""

from agentenv_host.plugin.hooks import hookimpl


@hookimpl
def agentenv_place(candidates):
    return sorted(candidates, key=lambda candidate: candidate.labels["address"], reverse=True)
