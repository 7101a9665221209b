"""The routes that list, tag, pull, import and push templates. A name may hold a slash."""

import dataclasses

from agentenv_host.api import queries
from agentenv_host.api import template_bodies as bodies
from agentenv_host.api import template_replies as replies
from agentenv_host.api.operations import Call, Operations
from agentenv_host.api.replies import moment
from agentenv_host.templates.names import Template, not_found, split_reference, tags_of

operations = Operations()


async def _described(call: Call, template: Template) -> replies.Described:
    return replies.Described.of(template, await call.agent.catalog.peek(template.snapshot_id, template.source))


@operations.add("GET", "/v2/templates", status=200)
async def search(call: Call, query: queries.Page) -> list[replies.Described]:
    """List templates, a tag an item, newest first. The header X-Next-Token leads to the next page."""
    found = await call.agent.names.page(of_sandboxes=False, after=query.next_token, limit=query.limit + 1)
    return [await _described(call, t) for t in query.cut(found, call.headers, lambda t: (t.created_at, t.reference))]


@operations.add("GET", "/v2/templates/{id:.+}", status=200)
async def get(call: Call) -> replies.Described:
    """Describe a template."""
    return await _described(call, await call.agent.names.get(call.id))


@operations.add("GET", "/templates/aliases/{id:.+}", status=200)
async def exists(call: Call) -> replies.Alias:
    """Check for NAME:TAG, or for any tag of NAME. A template exists once it is built."""
    name, tag = split_reference(call.id, default_tag="")
    if not await (call.agent.names.find(call.id) if tag else call.agent.names.tags(name)):
        raise not_found(call.id)
    return replies.Alias(template_id=name, public=False)


@operations.add("GET", "/templates/{id:.+}/tags", status=200)
async def tags(call: Call) -> list[replies.Tag]:
    """List a template's tags."""
    if not (found := await call.agent.names.tags(call.id)):
        raise not_found(call.id)
    return [replies.Tag(tag=t.tag, build_id=t.build_id, created_at=moment(t.created_at)) for t in found]


@operations.add("POST", "/templates/tags", status=201)
async def assign_tags(call: Call, body: bodies.AssignTags) -> replies.AssignedTags:
    """Give a build more tags, taking them from whichever build had them."""
    names = call.agent.names
    target = await names.get(body.target)
    given = tags_of(target.name, body.tags)
    for tag in given:
        await names.check_free_for_image(f"{target.name}:{tag}")
    await names.assign(dataclasses.replace(target, tag=given[0], recipe=None), given[1:])
    return replies.AssignedTags(tags=given, build_id=target.build_id)


@operations.add("DELETE", "/templates/tags", status=204)
async def delete_tags(call: Call, body: bodies.DeleteTags) -> None:
    """Remove tags. A build goes with its last."""
    await call.agent.names.delete_tags(body.name, tags_of(body.name, body.tags))


@operations.add("POST", "/templates/pulls", status=202)
async def pull(call: Call, body: bodies.Pull) -> replies.Started:
    """Start to make a template from an image in a registry."""
    return replies.Started.of(
        (await call.agent.library.pull(body.image, name=body.name, if_missing=body.if_missing)).report
    )


@operations.add("POST", "/templates/imports", status=202)
async def import_archive(call: Call, query: queries.Named) -> replies.Started:
    """Start to make a template from the request's body: a tar of an OCI layout, or one from `docker save`."""
    await call.agent.library.check_import(query.name)
    archive = await call.agent.uploads.spool(call.request.content.iter_any())
    return replies.Started.of(call.agent.library.import_archive(archive, query.name).report)


@operations.add("POST", "/templates/pushes", status=202)
async def push(call: Call, body: bodies.Push) -> replies.Started:
    """Start to send the disk of a template or snapshot to a registry, as an overlaybd image."""
    return replies.Started.of((await call.agent.library.push(body.template, body.image)).report)
