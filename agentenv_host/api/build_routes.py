"""The SDKs' protocol for builds: reserve, upload, start, and poll."""

import re

from aiohttp import web

from agentenv_host.api import queries
from agentenv_host.api import template_bodies as bodies
from agentenv_host.api import template_replies as replies
from agentenv_host.api.operations import Call, Operations
from agentenv_host.api.replies import moment
from agentenv_host.builds.recipe import UPLOAD_HASH
from agentenv_host.plugin.errors import InvalidError
from agentenv_host.templates.names import not_found

UPLOADS = "/uploads/"
"""The SDKs send no API key there, so each link authorises itself."""

operations = Operations()


@operations.add("POST", "/v3/templates", status=202)
async def reserve(call: Call, body: bodies.ReserveBuild) -> replies.Reserved:
    """Name a build. The template does not change until that build is ready."""
    size = call.agent.config.sandboxes.size(body.cpu_count, body.memory_mb)
    reserved = await call.agent.builds.reserve(body.name, body.tags or [], size, body.min_free_disk_mb)
    started = replies.Started.of(reserved.job.report)
    names = [started.template_id]
    return replies.Reserved(**dict(started), public=False, names=names, aliases=names, tags=reserved.tags)


@operations.add("GET", "/templates/{id:.+}/files/{hash}", status=201)
async def upload_link(call: Call) -> replies.UploadLink:
    """Say whether the files of a COPY are here, and where to put them."""
    request, uploads = call.request, call.agent.uploads
    if not re.fullmatch(UPLOAD_HASH, name := request.match_info["hash"]):
        raise InvalidError("the hash of the files must be 16 to 128 hex digits")
    scheme = "https" if request.headers.get("X-Forwarded-Proto", request.scheme) == "https" else "http"
    url = f"{scheme}://{request.host}{UPLOADS}{name}?permit={uploads.permit(name)}&node={call.agent.node_id}"
    return replies.UploadLink(present=uploads.has(name), url=url)


@operations.add("PUT", UPLOADS + "{id}", status=200)
async def upload(call: Call, query: queries.Permit) -> None:
    """Take the files of a COPY: a tar, perhaps compressed."""
    if not call.agent.uploads.permits(call.id, query.permit):
        raise web.HTTPForbidden(reason="the link is wrong or has expired")
    await call.agent.uploads.put(call.id, call.request.content.iter_any())


@operations.add("POST", "/v2/templates/{id:.+}/builds/{build}", status=202)
async def start(call: Call, body: bodies.StartBuild) -> None:
    """Start a build that has been named."""
    report = await call.agent.builds.report(call.id, call.request.match_info["build"])
    await call.agent.builds.start(
        report.id, body.to_recipe(), body.credentials(), from_template=bool(body.from_template)
    )


@operations.add("GET", "/templates/{id:.+}/builds/{build}/status", status=200)
async def status(call: Call, query: queries.LogPage) -> replies.Progress:
    """Report on a build, pull, import or push, with a page of its log."""
    report = await call.agent.builds.report(call.id, call.request.match_info["build"])
    return replies.Progress.page(report, query.logs_offset, query.limit)


@operations.add("GET", "/templates/{id:.+}/builds", status=200)
async def search(call: Call) -> list[replies.Build]:
    """List a template's latest builds, pulls, imports and pushes, newest first."""
    agent = call.agent
    templates, reports = await agent.names.tags(call.id), await agent.jobs.reports(call.id)
    if not (templates or reports):
        raise not_found(call.id)
    builds = []
    for report in reports:
        made = [template for template in templates if template.build_id == report.id]
        manifest = await agent.catalog.peek(made[0].snapshot_id, made[0].source) if made else None
        build = replies.Build(
            build_id=report.id,
            status=report.status,
            created_at=moment(report.created_at),
            updated_at=moment(report.entries[-1].at if report.entries else report.created_at),
            cpu_count=manifest.size.cpu_count if manifest else 0,
            memory_mb=manifest.size.memory_mib if manifest else 0,
            tags=[template.tag for template in made],
        )
        builds.append(build)
    return builds
