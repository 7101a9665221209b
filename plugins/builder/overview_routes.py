"""E2B's older routes, to which a template is a name with all its tags; and the log of a build by time."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Literal

from pydantic import Field

from agentenv_host.plugin.callers import Access
from agentenv_host.plugin.log_pages import LogEntry, LogQuery
from agentenv_host.plugin.operations import Call, Reply, moment, operation
from agentenv_host.plugin.pages import MAX_PAGE, Page
from agentenv_host.plugin.templates import DEFAULT_TAG, Template, not_found
from agentenv_plugins.builder import bodies
from agentenv_plugins.builder.build_routes import BuildRoutes
from agentenv_plugins.builder.job_replies import Build
from agentenv_plugins.builder.template_replies import Described


class WithBuilds(Described):
    builds: list[Build]


class BuildLogQuery(LogQuery):
    limit: int = Field(default=100, ge=0, le=100)
    source: Literal["temporary", "persistent"] | None = None
    """A build has one log, which is both."""


class BuildLog(Reply):
    logs: list[LogEntry]


@dataclass(frozen=True)
class OverviewRoutes:
    _builds: BuildRoutes

    @operation("GET", "/templates", status=200, access=Access.TEAM)
    async def search(self, call: Call) -> list[Described]:
        """List all templates, a name an item, latest first. Each is its default tag, or else its newest."""
        by_name, after = defaultdict[str, list[Template]](list), None
        while page := await self._builds.core.names.page(of_sandboxes=False, after=after, limit=MAX_PAGE):
            for template in page:
                by_name[template.name].append(template)
            after = page[-1].created_at, page[-1].reference
        return [await self._described(tags) for tags in by_name.values()]

    @operation("GET", "/templates/{id:.+}/builds/{build}/logs", status=200, access=Access.TEAM)
    async def log(self, call: Call, query: BuildLogQuery) -> BuildLog:
        """List the entries of a build's log, from a time on."""
        report = await self._builds.builds.report(call.id, call.request.match_info["build"])
        entries = (LogEntry(timestamp=moment(e.at), level=e.level, message=e.message) for e in report.entries)
        return BuildLog(logs=query.page(entries))

    @operation("GET", "/templates/{id:.+}", status=200, access=Access.TEAM)
    async def get(self, call: Call, query: Page) -> WithBuilds:
        """Describe a template, with its builds, newest first. The header X-Next-Token leads to more of those."""
        builds = await self._builds.search(call, bodies.BuildPage.model_construct(**dict(query)))
        if tags := await self._builds.core.names.tags(call.id):
            described = await self._described(sorted(tags, key=attrgetter("created_at", "tag"), reverse=True))
        elif builds:  # none of which has succeeded yet
            latest = Template(
                call.id, DEFAULT_TAG, build_id=builds[0].build_id, created_at=builds[0].created_at.timestamp()
            )
            described = Described.of(latest, None).model_copy(update={"build_status": builds[0].status})
        else:
            raise not_found(call.id)
        return WithBuilds(**dict(described), builds=builds)

    async def _described(self, tags: Sequence[Template]) -> Described:
        """`tags` are newest first."""
        shown = next((each for each in tags if each.tag == DEFAULT_TAG), tags[0])
        described = Described.of(shown, await self._builds.core.resolver.manifest_of(shown))
        described.names = [each.short_reference for each in tags]
        described.created_at, described.updated_at = moment(tags[-1].created_at), moment(tags[0].created_at)
        described.build_count = len({each.build_id for each in tags})
        return described
