"""The routes that list and tag templates. A name may hold a slash."""

import dataclasses
from dataclasses import dataclass

from agentenv_host.plugin.builder import Names, Resolver
from agentenv_host.plugin.callers import DEFAULT_TEAM, Access
from agentenv_host.plugin.operations import Call, moment, operation
from agentenv_host.plugin.pages import Page
from agentenv_host.plugin.templates import Template, check_own, not_found, split_reference
from agentenv_plugins.builder import bodies
from agentenv_plugins.builder import template_replies as replies
from agentenv_plugins.builder.tags import tags_of


@dataclass(frozen=True)
class TemplateRoutes:
    names: Names
    resolver: Resolver

    @operation("GET", "/v2/templates", status=200, access=Access.TEAM)
    async def search(self, call: Call, query: Page) -> list[replies.Described]:
        """List templates, a tag an item, newest first. The header X-Next-Token leads to the next page."""
        found = await self.names.page(of_sandboxes=False, after=query.next_token, limit=query.limit + 1)
        return [await self._described(t) for t in query.cut(found, call.headers, lambda t: (t.created_at, t.reference))]

    @operation("GET", "/v2/templates/{id:.+}", status=200, access=Access.TEAM)
    async def get(self, call: Call) -> replies.Described:
        """Describe a template."""
        return await self._described(await self.names.get(call.id))

    @operation("PATCH", "/v2/templates/{id:.+}", status=200, access=Access.TEAM)
    async def publish(self, call: Call, body: bodies.Publish) -> replies.Published:
        """Let every team use a template, with all its tags, or stop that."""
        template = await self.names.set_public(call.id, body.public)
        prefix = "" if template.team == DEFAULT_TEAM else f"{template.team}/"
        return replies.Published(names=[prefix + template.name])

    @operation("GET", "/templates/aliases/{id:.+}", status=200, access=Access.TEAM)
    async def exists(self, call: Call) -> replies.Alias:
        """Check for NAME:TAG, or for any tag of NAME. A template exists once it is built."""
        name, tag = split_reference(call.id, default_tag="")
        found = await self.names.find(call.id) if tag else next(iter(await self.names.tags(name)), None)
        if not found:
            raise not_found(call.id)
        return replies.Alias(template_id=name, public=found.public)

    @operation("GET", "/templates/{id:.+}/tags", status=200, access=Access.TEAM)
    async def tags(self, call: Call) -> list[replies.Tag]:
        """List a template's tags."""
        if not (found := await self.names.tags(call.id)):
            raise not_found(call.id)
        return [replies.Tag(tag=t.tag, build_id=t.build_id, created_at=moment(t.created_at)) for t in found]

    @operation("POST", "/templates/tags", status=201, access=Access.TEAM)
    async def assign_tags(self, call: Call, body: bodies.AssignTags) -> replies.AssignedTags:
        """Give a build more tags, taking them from whichever build had them."""
        check_own(target := await self.names.get(body.target))
        given = tags_of(target.name, body.tags)
        for tag in given:
            await self.names.check_free_for_image(f"{target.name}:{tag}")
        await self.names.assign(dataclasses.replace(target, tag=given[0], recipe=None), given[1:])
        return replies.AssignedTags(tags=given, build_id=target.build_id)

    @operation("DELETE", "/templates/tags", status=204, access=Access.TEAM)
    async def delete_tags(self, call: Call, body: bodies.DeleteTags) -> None:
        """Remove tags. A build goes with its last."""
        await self.names.delete_tags(body.name, tags_of(body.name, body.tags))

    async def _described(self, template: Template) -> replies.Described:
        return replies.Described.of(template, await self.resolver.manifest_of(template))
