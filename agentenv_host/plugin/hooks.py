"""The hook specs. A plugin is a module of `@hookimpl` functions, named in the `agentenv` entry point group.

pluggy never awaits, so hooks are synchronous. Most are cheap, and return providers whose methods do the work. The two
that are about one sandbox run in threads, and may block.
"""

from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path

import pluggy
from aiohttp import web

from agentenv_host.plugin.access import AccessPolicy, Usage
from agentenv_host.plugin.builder import Builder
from agentenv_host.plugin.builds import Builds
from agentenv_host.plugin.cluster import Cluster
from agentenv_host.plugin.density import Density
from agentenv_host.plugin.disks import DiskServices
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
from agentenv_host.plugin.provider import Check
from agentenv_host.plugin.proxy import Proxy
from agentenv_host.plugin.sandbox_api import Sandboxes
from agentenv_host.plugin.sandboxes import Proposal, Summary, Transition
from agentenv_host.plugin.startup import Starter, Starting
from agentenv_host.plugin.storage import BlockStorage
from agentenv_host.plugin.store import SnapshotStore
from agentenv_host.plugin.supervisor import Supervisor
from agentenv_host.plugin.vmm import Vmm
from agentenv_host.plugin.volumes import Volumes, VolumeServices

PROJECT = "agentenv"

hookimpl = pluggy.HookimplMarker(PROJECT)
hookspec = pluggy.HookspecMarker(PROJECT)


@hookspec
def agentenv_settings() -> type[Settings]:
    """Claim a table of the configuration file. Read it back with `host.settings`."""
    raise NotImplementedError


@hookspec
def agentenv_supervisor(home: Path, runtime: Path, timeout_scale: float) -> Sequence[Supervisor]:
    """Offer ways to run processes that outlive the agent. It gets no `Host`, since that holds the chosen one."""
    raise NotImplementedError


@hookspec
def agentenv_jailer(host: Host) -> Sequence[Jailer]:
    """Offer ways to confine a VMM."""
    raise NotImplementedError


@hookspec
def agentenv_vmm(host: Host) -> Sequence[Vmm]:
    """Offer ways to run a VM."""
    raise NotImplementedError


@hookspec
def agentenv_storage(host: Host) -> Sequence[BlockStorage]:
    """Offer ways to keep layers and present them as disks and memory images."""
    raise NotImplementedError


@hookspec
def agentenv_images(host: Host) -> Sequence[ImageSource]:
    """Offer ways to read and write images."""
    raise NotImplementedError


@hookspec
def agentenv_network(host: Host) -> Sequence[Networking]:
    """Offer ways to connect a guest."""
    raise NotImplementedError


@hookspec
def agentenv_network_extension(
    host: Host, network: Networking, shared: SnapshotStore | None
) -> Sequence[NetworkExtension]:
    """Own fields of a sandbox's `network`. `shared` is the store of the host's cluster, if it is in one."""
    raise NotImplementedError


@hookspec
def agentenv_density(host: Host) -> Sequence[Density]:
    """Offer ways to take memory back from guests."""
    raise NotImplementedError


@hookspec
def agentenv_proxy(host: Host) -> Sequence[Proxy]:
    """Offer ways to carry clients' traffic to guests."""
    raise NotImplementedError


@hookspec
def agentenv_store(host: Host) -> Sequence[SnapshotStore]:
    """Offer places to keep snapshots beyond this host. Offer none that has not been configured."""
    raise NotImplementedError


@hookspec
def agentenv_cluster(host: Host) -> Sequence[Cluster]:
    """Offer ways to work with other hosts. Offer none that has not been configured."""
    raise NotImplementedError


@hookspec
def agentenv_filesystem(host: Host) -> Sequence[Filesystem]:
    """Offer ways to turn tars into a guest's filesystem."""
    raise NotImplementedError


@hookspec
def agentenv_guest(host: Host) -> Sequence[GuestBuilder]:
    """Offer ways to build the guest's kernel and tools, and the `base` template."""
    raise NotImplementedError


@hookspec
def agentenv_builder(host: Host) -> Sequence[Builder]:
    """Offer ways to pull, import, build and push templates."""
    raise NotImplementedError


@hookspec(firstresult=True)
def agentenv_place(host: Host, placing: Placing, candidates: Sequence[Candidate]) -> Sequence[Candidate] | None:
    """Return the nodes to try, best first, or None to leave it to the next plugin. It runs on the event loop."""
    raise NotImplementedError


@hookspec
def agentenv_checks(host: Host) -> Sequence[Check]:
    """Say what the plugin needs of the host. `doctor` shows it, and the agent does not start without it."""
    raise NotImplementedError


@hookspec(firstresult=True)
def agentenv_prove(host: Host, request: ProofRequest) -> bool | None:
    """Carry out `doctor --prove`, in that command's process: print a report, and return whether the host passed."""
    raise NotImplementedError


@hookspec
def agentenv_routes(host: Host, sandboxes: Callable[[], Sequence[Summary]]) -> Sequence[web.RouteDef]:
    """Add routes under /plugins/<the plugin's name>, for the administrator. Their handlers run on the event loop."""
    raise NotImplementedError


@hookspec
def agentenv_operations(
    host: Host, sandboxes: Sandboxes, nodes: Nodes | None, builds: Builds, disks: DiskServices
) -> Sequence[Operation]:
    """Add routes to the API itself, and to its OpenAPI document."""
    raise NotImplementedError


@hookspec
def agentenv_tasks(host: Host, nodes: Nodes | None) -> Sequence[Callable[[], Awaitable[float]]]:
    """Run periodic tasks while the agent serves. Each returns the seconds until it is to be called again."""
    raise NotImplementedError


@hookspec
def agentenv_access(host: Host, usage: Usage, nodes: Nodes | None) -> AccessPolicy:
    """Authenticate callers besides the administrator, audit requests, or limit teams. Every plugin's policy is used."""
    raise NotImplementedError


@hookspec(firstresult=True)
def agentenv_idempotency(host: Host, database: Database, sandboxes: Sandboxes, nodes: Nodes | None) -> Idempotency:
    """Answer the requests that have an Idempotency-Key. If no plugin does, they are refused."""
    raise NotImplementedError


@hookspec
def agentenv_outbox(host: Host, database: Database, shared: SnapshotStore | None) -> Sequence[Outbox]:
    """Store each lifecycle event in the transaction of its change. `shared` is the store of the host's cluster."""
    raise NotImplementedError


@hookspec(firstresult=True)
def agentenv_volumes(host: Host, services: VolumeServices) -> Volumes:
    """Keep the volumes that a create's `volumeMounts` name. If no plugin does, such a create is refused."""
    raise NotImplementedError


@hookspec(firstresult=True)
def agentenv_start(host: Host, starting: Starting) -> Starter | None:
    """Return what to start in a guest, before its VM exists; or refuse by raising. It runs on the event loop."""
    raise NotImplementedError


@hookspec
def agentenv_review(host: Host, proposal: Proposal) -> Proposal | None:
    """Allow a create, fork or resume by returning None, amend it by returning a copy, or veto it by raising.

    DeniedError gives the client 403 and CapacityError 429. Any other failure denies too, and so does taking longer
    than `plugins.review_timeout_s`. Plugins are asked in order of their names, and many proposals at once.
    """
    raise NotImplementedError


@hookspec
def agentenv_observe(host: Host, transition: Transition) -> None:
    """Learn of every change of a sandbox's state, in order and after the fact. Nothing waits for this."""
    raise NotImplementedError
