"""The routes that start pulls, imports, pushes and copies, and the one that looks at an image."""

from dataclasses import dataclass

from agentenv_host.plugin.callers import Access
from agentenv_host.plugin.manifest import Defaults
from agentenv_host.plugin.operations import Call, Reply, operation
from agentenv_plugins.builder import bodies
from agentenv_plugins.builder import job_replies as replies
from agentenv_plugins.builder.lazy_copies import LazyCopies
from agentenv_plugins.builder.pushes import Pushes
from agentenv_plugins.builder.transfers import Transfers
from agentenv_plugins.builder.uploads import Uploads


class Base(Reply):
    defaults: Defaults
    """As a manifest stores them."""


@dataclass(frozen=True)
class TransferRoutes:
    transfers: Transfers
    pushes: Pushes
    copies: LazyCopies
    uploads: Uploads

    @operation("POST", "/templates/pulls", status=202, access=Access.TEAM)
    async def pull(self, call: Call, body: bodies.Pull) -> replies.Started:
        """Start to make a template from an image in a registry."""
        return replies.Started.of(
            (await self.transfers.pull(body.image, name=body.name, if_missing=body.if_missing)).report
        )

    @operation("POST", "/templates/bases", status=200, access=Access.TEAM)
    async def describe_base(self, call: Call, body: bodies.BaseOfBuild) -> Base:
        """Say what a build would inherit from a template or an image. No layer is pulled from a registry."""
        return Base(defaults=await self.transfers.defaults_of(body.name, fresh=body.force))

    @operation("POST", "/templates/imports", status=202, access=Access.TEAM, stores=True)
    async def import_archive(self, call: Call, query: bodies.Named) -> replies.Started:
        """Start to make a template from the request's body: a tar of an OCI layout, or one from `docker save`."""
        await self.transfers.check_import(query.name)
        archive = await self.uploads.spool(call.request.content.iter_any())
        return replies.Started.of(self.transfers.import_archive(archive, query.name).report)

    @operation("POST", "/templates/pushes", status=202, access=Access.ADMIN)
    async def push(self, call: Call, body: bodies.Push) -> replies.Started:
        """Start to send the disk of a template or snapshot to a registry, as an overlaybd image."""
        return replies.Started.of((await self.pushes.push(body.template, body.image)).report)

    @operation("POST", "/templates/copies", status=202, access=Access.ADMIN)
    async def copy(self, call: Call, body: bodies.LazyCopy) -> replies.Started:
        """Start to push an image from a registry as an overlaybd image, unless that is done. It makes no template."""
        return replies.Started.of(self.copies.start(body.image, body.destination).report)
