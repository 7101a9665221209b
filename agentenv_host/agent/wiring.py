"""Builds the agent from the bottom layer up, for `agentenv serve` and `agentenv setup` alike, and takes it down."""

import asyncio
import resource
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from aiohttp import web

from agentenv_host.agent.node import Node
from agentenv_host.agent.providers import Providers, Survey
from agentenv_host.cluster import shared_templates
from agentenv_host.cluster.node import ThisNode, stand_alone
from agentenv_host.cluster.ownership import ClusterOwnership
from agentenv_host.cluster.remote import RemoteSnapshots
from agentenv_host.cluster.store_location import use_store
from agentenv_host.cluster.throttle import Throttle
from agentenv_host.cluster.uploader import Uploader
from agentenv_host.plugin.access import Usage
from agentenv_host.plugin.builder import BuilderServices
from agentenv_host.plugin.disks import DiskServices
from agentenv_host.plugin.errors import host_failure
from agentenv_host.plugin.host import Host
from agentenv_host.plugin.idempotency import Idempotency
from agentenv_host.plugin.manager import PluginManager
from agentenv_host.plugin.operations import Operation
from agentenv_host.plugin.periodic import repeat
from agentenv_host.plugin.provider import Report
from agentenv_host.plugin.proxy import Router
from agentenv_host.plugin.runtime import mount_runtime, unmount_runtime_if_unused
from agentenv_host.plugin.sandbox_api import Sandboxes
from agentenv_host.plugin.startup import Envd
from agentenv_host.plugin.volumes import VolumeServices
from agentenv_host.sandboxes.create import Creator
from agentenv_host.sandboxes.disks import LocalDisks
from agentenv_host.sandboxes.drain import Drain
from agentenv_host.sandboxes.endings import Endings
from agentenv_host.sandboxes.events import Events
from agentenv_host.sandboxes.fork import Forker
from agentenv_host.sandboxes.guest_calls import SandboxEnvd
from agentenv_host.sandboxes.hibernation import Hibernation
from agentenv_host.sandboxes.memory_pressure import MemoryMonitor
from agentenv_host.sandboxes.monitor import poll_for_failures
from agentenv_host.sandboxes.mounts import Mounts
from agentenv_host.sandboxes.orchestrator import Orchestrator
from agentenv_host.sandboxes.outboxes import Outboxes
from agentenv_host.sandboxes.ownership import Ownership
from agentenv_host.sandboxes.quotas import Quotas
from agentenv_host.sandboxes.records import RecordStore
from agentenv_host.sandboxes.recovery import recover, taking_over
from agentenv_host.sandboxes.registry import Registry
from agentenv_host.sandboxes.reviews import Reviews
from agentenv_host.sandboxes.routing import SandboxRouter
from agentenv_host.sandboxes.sandbox import SandboxServices
from agentenv_host.snapshots.cache import Cache
from agentenv_host.snapshots.catalog import Catalog
from agentenv_host.snapshots.gc import GarbageCollector
from agentenv_host.snapshots.kept import KeptTable
from agentenv_host.snapshots.sizes import Sizes
from agentenv_host.state.config import Config
from agentenv_host.state.database import open_database
from agentenv_host.state.home import exclusive_use, stored_node_id
from agentenv_host.templates.build_vm import BuildVms
from agentenv_host.templates.job_table import JobTable
from agentenv_host.templates.names import TemplateNames
from agentenv_host.templates.resolver import Resolver
from agentenv_host.templates.warm import WarmSnapshots
from agentenv_host.vm.admission import Admission
from agentenv_host.vm.backends import Backends
from agentenv_host.vm.capture import Capturer
from agentenv_host.vm.guest_files import GuestStore
from agentenv_host.vm.launcher import Launcher
from agentenv_host.vm.network_extensions import NetworkExtensions
from agentenv_host.vm.pool import Pool
from agentenv_host.vm.provisioner import Provisioner
from agentenv_host.vm.slots import SlotTable
from agentenv_host.vm.teardown import Teardown
from agentenv_host.vm.vmm_versions import collect_versions


@dataclass(frozen=True)
class Agent:
    """For the API's server and `agentenv setup`, which pass on to each of their parts only what it uses."""

    node: Node
    providers: Providers
    catalog: Catalog
    guests: GuestStore
    warm: WarmSnapshots
    creator: Creator
    forker: Forker
    orchestrator: Orchestrator
    endings: Endings
    events: Events
    names: TemplateNames
    resolver: Resolver
    envd_of: Callable[[str], Envd]
    provider_operations: Sequence[Operation]
    plugin_operations: Callable[[Sandboxes], Sequence[Operation]]
    idempotency: Callable[[Sandboxes], Idempotency | None]
    plugin_routes: Mapping[str, Sequence[web.RouteDef]]
    router: Router
    quotas: Quotas


@asynccontextmanager
async def open_agent(config: Config, plugins: PluginManager, *, set_up: Report | None = None) -> AsyncIterator[Agent]:
    """With `set_up`, the providers first fetch what they need, and no cluster is joined. VMs outlive the block."""
    survey = Survey(config, plugins, before_setup=set_up is not None)
    host, providers = survey.host, survey.pick()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with exclusive_use(host.home):
        with host_failure("mount the runtime folder"):
            mount_runtime(host.home)
        try:
            async with AsyncExitStack() as stack:
                yield await _start(stack, config, plugins, host, providers, set_up)
        finally:
            unmount_runtime_if_unused(host.home)


async def _start(
    stack: AsyncExitStack,
    config: Config,
    plugins: PluginManager,
    host: Host,
    providers: Providers,
    set_up: Report | None,
) -> Agent:
    """`stack` stops what this starts, in the reverse order."""
    scale, storage, cluster = host.timeout_scale, providers.storage, providers.cluster
    database, node_id = await stack.enter_async_context(open_database(host.home)), stored_node_id(host.home)
    await (catalog := Catalog(database)).start()
    remote, uploader, shared = None, None, providers.store if cluster else None
    if providers.store:
        paced = Throttle(config, storage.last_fetch_at).paced
        remote = RemoteSnapshots(providers.store, storage, database, host.home, node_id, scale, paced)
        uploader = Uploader(remote, catalog, database, config)
        await use_store(providers.store.location, host.home, database)
        await remote.pins.start()

    # VMs.
    offered = plugins.network_extensions(host, providers.network, shared)
    extensions = NetworkExtensions(offered := [*offered, *providers.proxy.network_extensions()])
    backends = Backends(providers.supervisor, providers.jailer, providers.vmm, storage, providers.network, extensions)
    slots, admission = SlotTable(database), Admission(config)
    teardown = Teardown(backends, slots, admission, catalog)
    provisioner = Provisioner(backends, slots, teardown, config)
    pool, guests = Pool(provisioner, teardown, catalog, admission, config), GuestStore(host.home, database)
    launcher = Launcher(backends, providers.density, guests, admission, pool, provisioner, teardown, scale)
    capturer = Capturer(storage, admission, scale)

    # Templates.
    share = partial(shared_templates.share, cluster, remote) if cluster and remote else None
    names = TemplateNames(database, catalog, share)
    build_vms, starter_for = BuildVms(launcher, capturer), partial(plugins.starter, host)
    warm = WarmSnapshots(launcher, build_vms, providers.builder, starter_for)
    resolver = Resolver(config, names, catalog, build_vms, warm, providers.builder, remote)

    # Sandboxes.
    endings, events = Endings(database, config), Events(plugins.observers(host), scale)
    stack.callback(events.close)
    registry = Registry(endings)
    reviews = Reviews(plugins.reviewers(host), lambda: registry.summaries(paused=False), config)
    quotas = Quotas(registry.unpaused)
    ownership = ClusterOwnership(cluster, remote, uploader, catalog) if remote and uploader else Ownership()
    records, outboxes = RecordStore(database), plugins.outboxes(host, database, shared)
    drain, router = Drain(host.tag, registry, admission, teardown, cluster, config), SandboxRouter(registry, cluster)
    envd_of = partial(SandboxEnvd, registry, router)
    guest_disks = LocalDisks(registry, catalog, resolver, build_vms)
    disks = DiskServices(guest_disks, storage, providers.filesystem, extensions.guest_files)
    kept = KeptTable(database, catalog, remote.take_if_stored if remote else None)
    joined = (lambda: cluster.nodes) if cluster else None
    of_sandboxes = registry.mounts_of, envd_of, quotas.check_storage
    for_volumes = VolumeServices(database, kept, disks, resolver, *of_sandboxes, joined)
    mounts = Mounts(volumes := plugins.volumes(host, for_volumes), catalog, storage, launcher)
    for_sandboxes = launcher, capturer, catalog, records, endings, events, Outboxes(outboxes), reviews, quotas
    services = SandboxServices(*for_sandboxes, ownership, starter_for, mounts)
    forker = Forker(services, registry, admission)
    admission.set_drained(admission.drained and not set_up)  # an upgrade drains the host, and then runs setup

    # The providers start, and the last agent's VMs are adopted.
    with taking_over(host.runtime, backends, vms_exist=bool(await slots.all())) as host_restarted:
        for provider in (*providers, *offered, *outboxes):
            if set_up:
                await provider.set_up(set_up)
            with host_failure(f"start the {provider.name} provider"):
                await provider.start()
            stack.push_async_callback(provider.stop)
        for sandbox in await recover(services, teardown, await slots.all(), host_restarted=host_restarted):
            registry.add(sandbox)
        await extensions.recovered({sandbox.record.id for sandbox, _ in registry.with_vms()})

    # Background tasks.
    cache = Cache(database, config.templates.cache_mib << 20)
    collector = GarbageCollector(catalog, cache, storage, uploader.wake if uploader else lambda: None)
    versions = partial(collect_versions, providers.vmm, database, in_a_cluster=bool(cluster))
    _run_in_background(stack, repeat("remove unused versions of the VMM", versions))
    _run_in_background(stack, collector.run_forever())
    stack.push_async_callback(pool.empty)
    _run_in_background(stack, repeat("shrink the pool", pool.shrink))
    _run_in_background(stack, repeat("remove leftover VMs", teardown.retry))
    stack.push_async_callback(_disconnect_all, registry)
    stack.push_async_callback(providers.density.finish)
    memory = MemoryMonitor(backends, providers.density, registry, admission, Hibernation(registry, admission, config))
    _run_in_background(stack, memory.run_forever())
    _run_in_background(stack, poll_for_failures(registry, storage, events))
    if uploader and not set_up:
        _run_in_background(stack, uploader.run_forever(partial(_notice_stored, registry, ownership)))

    if not cluster:
        await stand_alone(host, registry)
    elif remote and not set_up:
        vmm = providers.vmm
        parts = services, registry, router, admission, names, remote, forker, database, volumes
        await cluster.join(ThisNode(node_id, host, config, plugins, vmm, *parts))
        stack.push_async_callback(cluster.leave)
        _run_in_background(stack, repeat("drop snapshots that got no name", names.drop_unnamed))
    if volumes and not set_up:
        _run_in_background(stack, volumes.run_forever())
    stack.callback(admission.close)
    sources = node_id, storage, providers.images, providers.filesystem, catalog.lease
    for_builder = BuilderServices(*sources, names, resolver, build_vms, warm, JobTable(database), quotas.check_build)
    # It stops first, since creates may be waiting for its jobs.
    operations = await stack.enter_async_context(providers.builder.serving(for_builder))
    for_node = (storage, drain, catalog, collector, providers.builder, versions)
    sizes, nodes = Sizes(database), cluster.nodes if cluster else None
    if not set_up:
        usage = Usage(quotas.running, admission.waiting_by_team, sizes.of_team)
        quotas.policies = plugins.access(host, usage, nodes if cluster and cluster.knows_teams else None)
        for name, task in plugins.tasks(host, nodes):
            _run_in_background(stack, repeat(f"run a task of the plugin {name}", task))
    for policy in quotas.policies:
        await policy.start()
        stack.push_async_callback(policy.stop)
    return Agent(
        node=Node(node_id, config, registry, admission, pool, sizes, extensions, *for_node),
        providers=providers,
        catalog=catalog,
        guests=guests,
        warm=warm,
        creator=Creator(services, registry, resolver, envd_of),
        forker=forker,
        orchestrator=Orchestrator(services, registry, names, resolver),
        endings=endings,
        events=events,
        names=names,
        resolver=resolver,
        envd_of=envd_of,
        provider_operations=[
            *operations,
            *(route for each in (*offered, volumes) if each for route in each.operations()),
            *(route for each in outboxes for route in each.operations(nodes)),
        ],
        plugin_operations=partial(
            plugins.operations, host, nodes=nodes, builds=providers.builder.builds(), disks=disks
        ),
        idempotency=partial(plugins.idempotency, host, database, nodes=nodes),
        plugin_routes=plugins.routes(host, registry.summaries),
        router=router,
        quotas=quotas,
    )


def _notice_stored(registry: Registry, ownership: Ownership, snapshot_id: str) -> None:
    for sandbox in registry:
        if sandbox.record.snapshot_id == snapshot_id:
            ownership.notice(sandbox.record.id)


async def _disconnect_all(registry: Registry) -> None:
    for vm in await registry.close():
        await vm.disconnect()


def _run_in_background(stack: AsyncExitStack, work: Coroutine[Any, Any, None]) -> None:
    task = asyncio.create_task(work)
    stack.push_async_callback(asyncio.wait, [task])
    stack.callback(task.cancel)
