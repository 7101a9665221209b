"""The SDKs' protocol for builds: reserve, upload, start, and poll."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from aiohttp import web

from agentenv_host.plugin.builder import BuilderServices
from agentenv_host.plugin.callers import Access, Caller, acting_as, scoped, unscoped
from agentenv_host.plugin.errors import InvalidError
from agentenv_host.plugin.operations import Call, operation
from agentenv_host.plugin.templates import Template, not_found
from agentenv_plugins.builder import bodies
from agentenv_plugins.builder import job_replies as replies
from agentenv_plugins.builder.build_requests import BuildRequests
from agentenv_plugins.builder.jobs import Jobs, Report
from agentenv_plugins.builder.recipe import UPLOAD_HASH
from agentenv_plugins.builder.uploads import Uploads

UPLOADS = "/uploads/"
"""The SDKs send no API key there, so each link authorises itself."""


@dataclass(frozen=True)
class BuildRoutes:
    core: BuilderServices
    builds: BuildRequests
    jobs: Jobs
    uploads: Uploads

    @operation("POST", "/v3/templates", status=202, access=Access.TEAM, stores=True)
    async def reserve(self, call: Call, body: bodies.ReserveBuild) -> replies.Reserved:
        """Name a build. The template does not change until that build is ready."""
        size = self.core.resolver.size(body.cpu_count, body.memory_mb)
        reserved = await self.builds.reserve(body.name, body.tags or [], size, body.min_free_disk_mb)
        started = replies.Started.of(reserved.job.report)
        names = [started.template_id]
        return replies.Reserved(**dict(started), public=False, names=names, aliases=names, tags=reserved.tags)

    @operation("GET", "/templates/{id:.+}/files/{hash}", status=201, access=Access.TEAM)
    async def upload_link(self, call: Call) -> replies.UploadLink:
        """Say whether the files of a COPY are here, and where to put them."""
        request, uploads = call.request, self.uploads
        if not re.fullmatch(UPLOAD_HASH, name := request.match_info["hash"]):
            raise InvalidError("the hash of the files must be 16 to 128 hex digits")
        scheme = "https" if request.headers.get("X-Forwarded-Proto", request.scheme) == "https" else "http"
        key = scoped(name)
        url = f"{scheme}://{request.host}{UPLOADS}{key}?permit={uploads.permit(key)}&node={self.core.node_id}"
        return replies.UploadLink(present=uploads.has(name), url=url)

    @operation("PUT", UPLOADS + "{id}", status=200, access=Access.OPEN)
    async def upload(self, call: Call, query: bodies.Permit) -> None:
        """Take the files of a COPY: a tar, perhaps compressed."""
        if not self.uploads.permits(call.id, query.permit):
            raise web.HTTPForbidden(reason="the link is wrong or has expired")
        name, team = unscoped(call.id)
        with acting_as(Caller(team)):
            await self.uploads.put(name, call.request.content.iter_any())

    @operation("POST", "/v2/templates/{id:.+}/builds/{build}", status=202, access=Access.TEAM, stores=True)
    async def start(self, call: Call, body: bodies.StartBuild) -> None:
        """Start a build that has been named."""
        report = await self.builds.report(call.id, call.request.match_info["build"])
        recipe, from_template = body.to_recipe(), bool(body.from_template)
        await self.builds.start(report.id, recipe, body.credentials(), body.secrets, from_template=from_template)

    @operation("GET", "/templates/{id:.+}/builds/{build}/status", status=200, access=Access.TEAM)
    async def status(self, call: Call, query: bodies.LogPage) -> replies.Progress:
        """Report on a build, pull, import or push, with a page of its log."""
        report = await self.builds.report(call.id, call.request.match_info["build"])
        return replies.Progress.page(report, query.level, query.logs_offset, query.limit)

    @operation("GET", "/builds", status=200, access=Access.TEAM)
    async def search_all(self, call: Call, query: bodies.JobPage) -> list[replies.ListedJob]:
        """List all builds, pulls, imports and pushes, newest first. The header X-Next-Token leads to the next page."""
        found = await self.jobs.page("", query.statuses, query.next_token, query.limit + 1)
        return [replies.ListedJob.of(report) for report in query.cut(found, call.headers, Report.position)]

    @operation("GET", "/templates/{id:.+}/builds", status=200, access=Access.TEAM)
    async def search(self, call: Call, query: bodies.BuildPage) -> list[replies.Build]:
        """List those of one template. With `tags`, only the builds that those tags lead to."""
        made = defaultdict[str, list[Template]](list)
        for template in await self.core.names.tags(call.id):
            if template.team == call.caller.team:  # a public template's builds stay its owner's
                made[template.build_id].append(template)
        if not (made or await self.core.jobs.reports(template=call.id)):
            raise not_found(call.id)
        if query.tags:
            tagged = [build_id for build_id, each in made.items() if any(one.tag in query.tags for one in each)]
            found = await self.jobs.page_of(tagged, query.statuses, query.next_token)
        else:
            found = await self.jobs.page(call.id, query.statuses, query.next_token, query.limit + 1)
        page = query.cut(found, call.headers, Report.position)
        return [await self._described(report, made[report.id]) for report in page]

    async def _described(self, report: Report, made: Sequence[Template]) -> replies.Build:
        manifest = await self.core.resolver.manifest_of(made[0]) if made else None
        cpu_count, memory_mib = (manifest.size.cpu_count, manifest.size.memory_mib) if manifest else (0, 0)
        return replies.Build.of(report, cpu_count=cpu_count, memory_mb=memory_mib, tags=[each.tag for each in made])
