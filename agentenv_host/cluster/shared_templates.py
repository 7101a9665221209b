"""A template as the nodes of a cluster share it."""

from dataclasses import replace
from typing import Literal

from agentenv_host.cluster.remote import RemoteSnapshots
from agentenv_host.plugin.callers import unscoped
from agentenv_host.plugin.cluster import Cluster, Names
from agentenv_host.plugin.stored import Stored
from agentenv_host.plugin.templates import Template
from agentenv_host.templates.names import Changes


class _SharedTemplate(Stored):
    """This is a stored format."""

    format: Literal[1] = 1
    template: Template
    """Unless it was pulled, its source is "stored", its name in the store, and its id on the node that keeps it."""


async def encode(changes: Changes, remote: RemoteSnapshots) -> Names:
    async def text_of(template: Template) -> str:
        if template.snapshot_id:
            source = f"stored {await remote.name_of(template.snapshot_id)} {template.snapshot_id}"
            template = replace(template, snapshot_id=None, source=source)
        # The first release refuses both fields. The team is in the key.
        left_out = {"team"} if template.public else {"team", "public"}
        return _SharedTemplate(template=template).model_dump_json(exclude={"template": left_out})

    return {reference: await text_of(template) if template else None for reference, template in changes.items()}


async def share(cluster: Cluster, remote: RemoteSnapshots, changes: Changes) -> None:
    await cluster.rename(await encode(changes, remote))


def decode(names: Names) -> Changes:
    def template_of(reference: str, text: str) -> Template:
        key, _, tag = reference.rpartition(":")
        name, team = unscoped(key)
        template = replace(_SharedTemplate.model_validate_json(text).template, name=name, tag=tag, team=team)
        return (
            replace(template, snapshot_id=template.source.split()[2])
            if template.source and not template.image
            else template
        )

    return {reference: template_of(reference, text) if text else None for reference, text in names.items()}
