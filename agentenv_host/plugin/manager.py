"""Finds the plugins, and is the only caller of their hooks."""

import inspect
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, TypeVar

import pluggy
from aiohttp import web

from agentenv_host.plugin import API_VERSION, hooks
from agentenv_host.plugin.access import AccessPolicy, Usage
from agentenv_host.plugin.builder import Builder
from agentenv_host.plugin.builds import Builds
from agentenv_host.plugin.cluster import Cluster
from agentenv_host.plugin.density import Density
from agentenv_host.plugin.disks import DiskServices
from agentenv_host.plugin.errors import HostError
from agentenv_host.plugin.filesystem import Filesystem
from agentenv_host.plugin.guest import GuestBuilder
from agentenv_host.plugin.host import Host, Settings
from agentenv_host.plugin.idempotency import Database, Idempotency
from agentenv_host.plugin.images import ImageSource
from agentenv_host.plugin.jailer import Jailer
from agentenv_host.plugin.network import Networking
from agentenv_host.plugin.network_extension import NetworkExtension
from agentenv_host.plugin.nodes import Nodes
from agentenv_host.plugin.operations import Operation
from agentenv_host.plugin.outbox import Outbox
from agentenv_host.plugin.placement import Candidate, Placing
from agentenv_host.plugin.proof import ProofRequest
from agentenv_host.plugin.provider import Check, Provider
from agentenv_host.plugin.proxy import Proxy
from agentenv_host.plugin.sandbox_api import Sandboxes
from agentenv_host.plugin.sandboxes import Proposal, Summary, Transition
from agentenv_host.plugin.startup import Starter, Starting
from agentenv_host.plugin.storage import BlockStorage
from agentenv_host.plugin.store import SnapshotStore
from agentenv_host.plugin.supervisor import Supervisor
from agentenv_host.plugin.vmm import Vmm
from agentenv_host.plugin.volumes import Volumes, VolumeServices

ProviderT = TypeVar("ProviderT", bound=Provider)


@dataclass(frozen=True)
class InstalledPlugin:
    name: str
    distribution: str
    """With its version."""
    hooks: list[str]


class PluginManager:
    def __init__(self, extra: Iterable[object] = ()) -> None:
        """Load every installed plugin, and the `extra` ones."""
        self._pluggy = pluggy.PluginManager(hooks.PROJECT)
        self._pluggy.add_hookspecs(hooks)
        self._distributions: dict[str, str] = {}
        found = sorted(entry_points(group=hooks.PROJECT), key=lambda entry: entry.name)
        _refuse_duplicates("plugin name", [entry.name for entry in found])
        for entry in found:
            source = self._distributions[entry.name] = f"{entry.dist.name} {entry.dist.version}" if entry.dist else ""
            try:
                self._register(entry.load(), entry.name)
            except Exception as error:
                raise HostError(
                    f"cannot load the plugin {entry.name}: {type(error).__name__}: {error}",
                    hint=f"mend or uninstall {source}",
                ) from error
        for plugin in extra:
            self._register(plugin, type(plugin).__name__)

    def _register(self, plugin: object, name: str) -> None:
        if (needed := getattr(plugin, "AGENTENV_API", 1)) > API_VERSION:
            raise HostError(f"it needs version {needed} of the plugin API, and this is {API_VERSION}")
        self._pluggy.register(plugin, name)
        self._pluggy.check_pending()
        for hook in self._pluggy.get_hookcallers(plugin) or ():
            if any(inspect.iscoroutinefunction(each.function) for each in hook.get_hookimpls()):
                raise HostError(f"its {hook.name} is async, and hooks are never awaited")

    def describe(self) -> list[InstalledPlugin]:
        def hooks_of(name: str) -> list[str]:
            return [hook.name for hook in self._pluggy.get_hookcallers(self._pluggy.get_plugin(name)) or ()]

        return [InstalledPlugin(name, source, hooks_of(name)) for name, source in self._distributions.items()]

    def settings(self) -> Sequence[type[Settings]]:
        models: list[type[Settings]] = self._pluggy.hook.agentenv_settings()
        _refuse_duplicates("configuration table", [model.table for model in models])
        return models

    def supervisor(self, home: Path, runtime: Path, timeout_scale: float) -> Sequence[Supervisor]:
        offers = self._pluggy.hook.agentenv_supervisor(home=home, runtime=runtime, timeout_scale=timeout_scale)
        return _flatten("supervisor", offers)

    def jailer(self, host: Host) -> Sequence[Jailer]:
        return _flatten("jailer", self._pluggy.hook.agentenv_jailer(host=host))

    def vmm(self, host: Host) -> Sequence[Vmm]:
        return _flatten("vmm", self._pluggy.hook.agentenv_vmm(host=host))

    def storage(self, host: Host) -> Sequence[BlockStorage]:
        return _flatten("storage", self._pluggy.hook.agentenv_storage(host=host))

    def images(self, host: Host) -> Sequence[ImageSource]:
        return _flatten("images", self._pluggy.hook.agentenv_images(host=host))

    def network(self, host: Host) -> Sequence[Networking]:
        return _flatten("network", self._pluggy.hook.agentenv_network(host=host))

    def network_extensions(
        self, host: Host, network: Networking, shared: SnapshotStore | None
    ) -> Sequence[NetworkExtension]:
        offers = self._pluggy.hook.agentenv_network_extension(host=host, network=network, shared=shared)
        return _flatten("network extension", offers)

    def density(self, host: Host) -> Sequence[Density]:
        return _flatten("density", self._pluggy.hook.agentenv_density(host=host))

    def proxy(self, host: Host) -> Sequence[Proxy]:
        return _flatten("proxy", self._pluggy.hook.agentenv_proxy(host=host))

    def store(self, host: Host) -> Sequence[SnapshotStore]:
        return _flatten("store", self._pluggy.hook.agentenv_store(host=host))

    def cluster(self, host: Host) -> Sequence[Cluster]:
        return _flatten("cluster", self._pluggy.hook.agentenv_cluster(host=host))

    def filesystem(self, host: Host) -> Sequence[Filesystem]:
        return _flatten("filesystem", self._pluggy.hook.agentenv_filesystem(host=host))

    def guest(self, host: Host) -> Sequence[GuestBuilder]:
        return _flatten("guest", self._pluggy.hook.agentenv_guest(host=host))

    def builder(self, host: Host) -> Sequence[Builder]:
        return _flatten("builder", self._pluggy.hook.agentenv_builder(host=host))

    def place(self, host: Host, placing: Placing, candidates: Sequence[Candidate]) -> Sequence[Candidate]:
        return list(self._pluggy.hook.agentenv_place(host=host, placing=placing, candidates=candidates) or ())

    def prove(self, host: Host, request: ProofRequest) -> bool:
        if (passed := self._pluggy.hook.agentenv_prove(host=host, request=request)) is None:
            raise HostError("no plugin that proves a host is installed", hint="reinstall agentenv-host")
        return bool(passed)

    def operations(
        self, host: Host, sandboxes: Sandboxes, nodes: Nodes | None, builds: Builds, disks: DiskServices
    ) -> Sequence[Operation]:
        hook = self._pluggy.hook.agentenv_operations
        offers = hook(host=host, sandboxes=sandboxes, nodes=nodes, builds=builds, disks=disks)
        return [each for offer in offers for each in offer]

    def idempotency(
        self, host: Host, database: Database, sandboxes: Sandboxes, nodes: Nodes | None
    ) -> Idempotency | None:
        hook = self._pluggy.hook.agentenv_idempotency
        idempotency: Idempotency | None = hook(host=host, database=database, sandboxes=sandboxes, nodes=nodes)
        return idempotency

    def outboxes(self, host: Host, database: Database, shared: SnapshotStore | None) -> Sequence[Outbox]:
        return _flatten("outbox", self._pluggy.hook.agentenv_outbox(host=host, database=database, shared=shared))

    def volumes(self, host: Host, services: VolumeServices) -> Volumes | None:
        volumes: Volumes | None = self._pluggy.hook.agentenv_volumes(host=host, services=services)
        return volumes

    def starter(self, host: Host, starting: Starting) -> Starter | None:
        starter: Starter | None = self._pluggy.hook.agentenv_start(host=host, starting=starting)
        return starter

    # The rest are by plugin, so that each answers for its own failures.

    def checks(self, host: Host) -> Mapping[str, Sequence[Check]]:
        return {name: call() or () for name, call in self._each("agentenv_checks", host=host).items()}

    def routes(self, host: Host, sandboxes: Callable[[], Sequence[Summary]]) -> Mapping[str, Sequence[web.RouteDef]]:
        callers = self._each("agentenv_routes", host=host, sandboxes=sandboxes)
        return {name: call() or () for name, call in callers.items()}

    def access(self, host: Host, usage: Usage, nodes: Nodes | None) -> Sequence[AccessPolicy]:
        callers = self._each("agentenv_access", host=host, usage=usage, nodes=nodes)
        return [policy for call in callers.values() if (policy := call())]

    def tasks(self, host: Host, nodes: Nodes | None) -> Sequence[tuple[str, Callable[[], Awaitable[float]]]]:
        callers = self._each("agentenv_tasks", host=host, nodes=nodes)
        return [(name, task) for name, call in callers.items() for task in call() or ()]

    def reviewers(self, host: Host) -> Mapping[str, Callable[[Proposal], object]]:
        return self._each("agentenv_review", "proposal", host=host)

    def observers(self, host: Host) -> Mapping[str, Callable[[Transition], object]]:
        return self._each("agentenv_observe", "transition", host=host)

    def _each(self, hook: str, *later: str, **given: object) -> dict[str, Callable[..., Any]]:
        """For each plugin that has the hook, a call of that plugin alone. It takes the arguments named `later`."""

        def call(caller: pluggy.HookCaller, *values: object) -> Any:
            return next(iter(caller(**given, **dict(zip(later, values, strict=True)))), None)

        plugins = {each.plugin_name: each.plugin for each in getattr(self._pluggy.hook, hook).get_hookimpls()}
        return {
            name: partial(call, self._pluggy.subset_hook_caller(hook, [p for p in plugins.values() if p is not plugin]))
            for name, plugin in sorted(plugins.items())
        }


def _flatten(kind: str, offers: Iterable[Sequence[ProviderT]]) -> list[ProviderT]:
    providers = [provider for offer in offers for provider in offer]
    _refuse_duplicates(f"{kind} provider", [provider.name for provider in providers])
    return providers


def _refuse_duplicates(what: str, names: list[str]) -> None:
    for name in names:
        if names.count(name) > 1:
            raise HostError(f"two plugins claim the {what} {name!r}", hint="uninstall one of them")
