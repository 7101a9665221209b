"""Puts the parts together, for `agentenv serve` and `agentenv setup` alike."""

import asyncio
import resource
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial

from aiohttp import web

from agentenv_host.builds.builder import Tools
from agentenv_host.builds.desk import BuildDesk
from agentenv_host.builds.uploads import Uploads
from agentenv_host.capacity.admission import Admission
from agentenv_host.capacity.drain import Drain
from agentenv_host.capacity.governor import Governor
from agentenv_host.capacity.hibernation import Hibernation
from agentenv_host.config import Config
from agentenv_host.database import open_database
from agentenv_host.depot.courier import Courier
from agentenv_host.depot.depot import Depot
from agentenv_host.depot.relocation import settle_on
from agentenv_host.home import exclusive_use, stored_node_id
from agentenv_host.node import ThisNode, stand_alone
from agentenv_host.plugin.errors import host_failure
from agentenv_host.plugin.manager import PluginManager
from agentenv_host.plugin.provider import Report
from agentenv_host.plugin.runtime import mount_runtime, unmount_runtime_if_unused
from agentenv_host.providers import Providers, Survey
from agentenv_host.sandboxes.capture import Capturer
from agentenv_host.sandboxes.custody import Custody
from agentenv_host.sandboxes.endings import Endings
from agentenv_host.sandboxes.events import Events
from agentenv_host.sandboxes.fitter import Fitter
from agentenv_host.sandboxes.launcher import Launcher
from agentenv_host.sandboxes.orchestrator import Orchestrator
from agentenv_host.sandboxes.origins import Origins
from agentenv_host.sandboxes.pool import Pool
from agentenv_host.sandboxes.records import RecordStore
from agentenv_host.sandboxes.recovery import recover, taking_over
from agentenv_host.sandboxes.registry import Registry
from agentenv_host.sandboxes.reviews import Reviews
from agentenv_host.sandboxes.rounds import make_rounds
from agentenv_host.sandboxes.sandbox import Machinery
from agentenv_host.sandboxes.slots import SlotTable
from agentenv_host.sandboxes.traffic import SandboxRouter
from agentenv_host.snapshots.cache import Cache
from agentenv_host.snapshots.catalog import Catalog
from agentenv_host.snapshots.upkeep import Upkeep
from agentenv_host.templates import sharing
from agentenv_host.templates.conversion import Converter
from agentenv_host.templates.guest import GuestStore
from agentenv_host.templates.jobs import Jobs
from agentenv_host.templates.library import Library
from agentenv_host.templates.names import TemplateNames
from agentenv_host.templates.warm import WarmSnapshots
from agentenv_host.templates.workshop import Workshop


@dataclass(frozen=True)
class Agent:
    config: Config
    node_id: str
    providers: Providers
    admission: Admission
    pool: Pool
    drain: Drain
    registry: Registry
    endings: Endings
    events: Events
    plugin_routes: Mapping[str, Sequence[web.RouteDef]]
    catalog: Catalog
    upkeep: Upkeep
    depot: Depot | None
    cache: Cache
    guests: GuestStore
    names: TemplateNames
    jobs: Jobs
    library: Library
    uploads: Uploads
    builds: BuildDesk
    warm: WarmSnapshots
    orchestrator: Orchestrator
    router: SandboxRouter


@asynccontextmanager
async def open_agent(config: Config, plugins: PluginManager, *, set_up: Report | None = None) -> AsyncIterator[Agent]:
    """With `set_up`, the providers first fetch what they need. On the way out, running VMs are left running."""
    survey = Survey(config, plugins, before_setup=set_up is not None)
    host, providers = survey.host, survey.pick()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    async with AsyncExitStack() as stack:
        stack.enter_context(exclusive_use(host.home))
        with host_failure("mount the runtime folder"):
            mount_runtime(host.home)
        stack.callback(unmount_runtime_if_unused, host.home)
        database = await stack.enter_async_context(open_database(host.home))
        slots = SlotTable(database)
        catalog, endings = Catalog(database), Endings(database, config)
        await catalog.start()
        node_id, cluster = stored_node_id(host.home), providers.cluster
        depot = Depot(providers.store, providers.storage, database, host.home, node_id) if providers.store else None

        if providers.store:
            await settle_on(providers.store.location, host.home, database)
        share = partial(sharing.share, cluster, depot) if cluster and depot else None
        guests, names = GuestStore(host.home, database), TemplateNames(database, catalog, share)
        registry, admission = Registry(endings), Admission(config)
        drain = Drain(host.tag, registry, admission, cluster)
        events = Events(plugins.observers(host), host.timeout_scale)
        stack.callback(events.close)
        reviews = Reviews(plugins.reviewers(host), lambda: registry.summaries(paused=False), config)
        fitter = Fitter(host.runtime, providers, slots, config, on_freed=catalog.changed.set)
        pool = Pool(fitter, catalog, config, lambda: admission.drained)
        launcher = Launcher(host, providers, fitter, pool, guests, admission)
        capturer = Capturer(providers.storage, host.timeout_scale)
        custody = Custody(cluster, depot, catalog)
        machinery = Machinery(launcher, capturer, catalog, RecordStore(database), endings, events, reviews, custody)

        with taking_over(host.runtime, providers, vms_exist=bool(await slots.all())) as host_restarted:
            for provider in providers:
                if set_up:
                    await provider.set_up(set_up)
                with host_failure(f"start the {provider.name} provider"):
                    await provider.start()
                stack.push_async_callback(provider.stop)
            for sandbox in await recover(machinery, await slots.all(), host_restarted=host_restarted):
                registry.add(sandbox)

        settings = config.templates
        cache, jobs = Cache(database, settings.cache_mib << 20), Jobs(database, catalog, settings.max_jobs, node_id)
        tools = _template_tools(config, providers, machinery, names, jobs, depot)
        courier = Courier(depot, catalog, database, partial(_tell_of_stored, registry, custody)) if depot else None
        upkeep = Upkeep(catalog, cache, providers.storage, courier.wake if courier else lambda: None)
        for chore in (upkeep.run_forever(), tools.uploads.sweep_forever()):
            stack.push_async_callback(_cancel, asyncio.create_task(chore))
        stack.push_async_callback(pool.empty)
        stack.push_async_callback(_let_go, registry, launcher)
        stack.push_async_callback(providers.density.finish)
        governor = Governor(providers, registry, admission, Hibernation(registry, admission, config))
        for chore in (governor.run_forever(), make_rounds(registry, providers.storage, events)):
            stack.push_async_callback(_cancel, asyncio.create_task(chore))
        router = SandboxRouter(registry, cluster)
        if courier and not set_up:
            stack.push_async_callback(_cancel, asyncio.create_task(courier.run_forever()))
        if not cluster:
            await stand_alone(host, registry)
        elif depot and not set_up:
            parts = machinery, registry, router, admission, names, depot
            await cluster.join(ThisNode(node_id, host, config, plugins, providers, *parts))
            stack.push_async_callback(cluster.leave)
        stack.callback(admission.close)
        stack.push_async_callback(jobs.close)  # first, since creates may be waiting for them

        yield Agent(
            config=config,
            node_id=node_id,
            providers=providers,
            admission=admission,
            pool=pool,
            drain=drain,
            registry=registry,
            endings=endings,
            events=events,
            plugin_routes=plugins.routes(host, registry.summaries),
            catalog=catalog,
            upkeep=upkeep,
            depot=depot,
            cache=cache,
            guests=guests,
            names=names,
            jobs=jobs,
            library=tools.library,
            uploads=tools.uploads,
            builds=BuildDesk(tools, names, jobs),
            warm=tools.warm,
            orchestrator=Orchestrator(
                machinery, registry, names, Origins(config, tools.library, tools.converter, tools.warm)
            ),
            router=router,
        )


def _template_tools(
    config: Config, providers: Providers, machinery: Machinery, names: TemplateNames, jobs: Jobs, depot: Depot | None
) -> Tools:
    settings, home, launcher = config.templates, config.agent.home, machinery.launcher
    disk_bytes = settings.disk_gib << 30
    converter = Converter(launcher, providers.storage, home, disk_bytes)
    workshop = Workshop(launcher, machinery.capturer)
    library = Library(config, providers, names, jobs, converter, workshop, depot)
    warm = WarmSnapshots(launcher, workshop, settings.ready_timeout_s * config.agent.timeout_scale)
    uploads = Uploads(home / "uploads", limit_bytes=2 * disk_bytes)  # an archive also holds what its layers replace
    return Tools(config, library, converter, workshop, warm, uploads)


def _tell_of_stored(registry: Registry, custody: Custody, snapshot_id: str) -> None:
    for sandbox in registry:
        if sandbox.record.snapshot_id == snapshot_id:
            custody.notice(sandbox.record.id)


async def _let_go(registry: Registry, launcher: Launcher) -> None:
    for instance in await registry.close():
        await launcher.let_go(instance)


async def _cancel(task: asyncio.Task[None]) -> None:
    task.cancel()
    await asyncio.wait([task])
