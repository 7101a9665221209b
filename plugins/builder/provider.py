"""The builder provider: wires the plugin's parts together while the agent runs."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from agentenv_host.plugin.builder import Builder, BuilderServices, BuildVm, Disks
from agentenv_host.plugin.builds import Builds
from agentenv_host.plugin.host import Host
from agentenv_host.plugin.manifest import Size, Startup
from agentenv_host.plugin.operations import Operation, operations_of
from agentenv_host.plugin.provider import Report
from agentenv_host.plugin.snapshots import Lease, Snapshot
from agentenv_host.plugin.templates import Template, TemplateSettings
from agentenv_plugins.builder import guest_commands
from agentenv_plugins.builder.build import BuildServices
from agentenv_plugins.builder.build_requests import BuildRequests
from agentenv_plugins.builder.build_routes import BuildRoutes
from agentenv_plugins.builder.context_routes import ContextRoutes
from agentenv_plugins.builder.conversion import Converter
from agentenv_plugins.builder.drives import Drives
from agentenv_plugins.builder.jobs import Jobs
from agentenv_plugins.builder.lazy_copies import LazyCopies
from agentenv_plugins.builder.overview_routes import OverviewRoutes
from agentenv_plugins.builder.plugin_builds import PluginBuilds
from agentenv_plugins.builder.popular_templates import PopularTemplates
from agentenv_plugins.builder.prepare_routes import PrepareRoutes
from agentenv_plugins.builder.pushes import Pushes
from agentenv_plugins.builder.template_routes import TemplateRoutes
from agentenv_plugins.builder.transfer_routes import TransferRoutes
from agentenv_plugins.builder.transfers import Transfers
from agentenv_plugins.builder.uploads import Uploads


class TemplateBuilder(Builder):
    name = "builtin"

    def __init__(self, host: Host) -> None:
        self._host = host

    @asynccontextmanager
    async def serving(self, services: BuilderServices) -> AsyncIterator[Sequence[Operation]]:
        host, settings = self._host, self._host.settings(TemplateSettings)
        disk_bytes, jobs = settings.disk_gib << 30, Jobs(services, settings.max_jobs)
        converter = Converter(services, host.home, disk_bytes)
        self._transfers = Transfers(host, services, jobs, converter)
        self._drives = Drives(services.resolver, self._transfers, converter)
        self._uploads = Uploads(host.home / "uploads", 2 * disk_bytes)  # an archive also holds what its layers replace
        build_services = BuildServices(host, services, self._transfers, converter, self._uploads)
        builds = BuildRequests(build_services, jobs)
        self._plugin_builds = PluginBuilds(build_services, jobs, builds.queue)
        pushes, self._popular = Pushes(host, services, jobs, self._transfers), PopularTemplates(host, services)
        copies = LazyCopies(services.images, jobs, self._transfers, pushes)
        tasks = [asyncio.create_task(work) for work in (self._uploads.sweep_forever(), self._popular.capture_forever())]
        try:
            yield operations_of(
                TemplateRoutes(services.names, services.resolver),
                PrepareRoutes(services),
                TransferRoutes(self._transfers, pushes, copies, self._uploads),
                build_routes := BuildRoutes(services, builds, jobs, self._uploads),
                OverviewRoutes(build_routes),
                ContextRoutes(build_services, builds),
            )
        finally:
            for task in tasks:
                task.cancel()
            await jobs.close()
            await asyncio.wait(tasks)

    def builds(self) -> Builds:
        return self._plugin_builds

    async def names_an_image(self, reference: str) -> bool:
        return await self._transfers.names_an_image(reference)

    async def pull(self, reference: str, lease: Lease) -> Snapshot:
        return await self._transfers.pulled(reference, lease)

    async def pull_again(self, template: Template, lease: Lease) -> Snapshot:
        return await self._transfers.pulled_again(template, lease)

    async def with_disks(self, image: Snapshot, disks: Disks, lease: Lease) -> Snapshot:
        return await self._drives.added_to(image, disks, lease)

    def note_shared_start(self, image: Snapshot, size: Size) -> None:
        self._popular.count_start(image.id, size)

    async def start_up(self, vm: BuildVm, startup: Startup, user: str, say: Report) -> None:
        timeout_s = self._host.settings(TemplateSettings).ready_timeout_s * self._host.timeout_scale
        await guest_commands.start_up(vm, startup, user, say, timeout_s)

    async def delete_unused(self) -> None:
        self._uploads.sweep(kept_s=0)
