"""What clients ask of the agent, and a model of what each request does to its sandbox."""

import itertools
from dataclasses import dataclass, field

from agentenv_host.plugin.builder import Disks, WantedDrive
from agentenv_host.plugin.network import EgressPolicy
from agentenv_host.plugin.templates import BASE
from agentenv_host.sandboxes import capture
from agentenv_host.sandboxes.records import Policy
from agentenv_host.sandboxes.requests import CreateRequest
from agentenv_host.templates.resolver import Start
from tests.orchestration.contents import GONE, Seen
from tests.orchestration.in_memory.blocks import PAGES
from tests.orchestration.in_memory.plugin import VETOED

LONG_S = 1_000_000
_timeouts_s = itertools.count(LONG_S)


def _own_timeout():
    """A sandbox's timeout tells which request made it, even if that got no reply."""
    return field(default_factory=lambda: next(_timeouts_s), repr=False)


class Operation:
    """Each also has a `sandbox_id`, which is None if it is for no sandbox that exists."""

    template = None
    ends_vmm = False

    def whole(self, seen, templates):
        """The sandbox after a success, or None if the request must be refused."""
        raise NotImplementedError

    def without_room(self, seen, templates):
        """What a success may leave instead, on a host that is full."""
        return set()

    def despite_failure(self, seen, templates):
        """What a failure may leave, besides the sandbox as it was. A VMM is ended only after the record has changed."""
        return {self.whole(seen, templates)} if self.ends_vmm else set()


def _awake(seen):
    return Seen("running", seen.contents.started()) if seen.state == "hibernated" else seen


def drive(mount_path, source=BASE, *, read_only=False):
    """Without a source it is empty."""
    return WantedDrive(source, mount_path, read_only, "", None)


@dataclass
class Create(Operation):
    sandbox_id = None
    template: str = BASE
    boot: bool = False
    online: bool = True
    vetoed: bool = False
    disk_mib: int | None = None
    drives: tuple[WantedDrive, ...] = ()
    memory_mib: int | None = None
    policy: dict = field(default_factory=dict)
    timeout_s: int = _own_timeout()

    async def run(self, agent):
        policy, egress = Policy(timeout_s=self.timeout_s, **self.policy), EgressPolicy(internet_access=self.online)
        metadata = VETOED if self.vetoed else {}
        disks = Disks(self.disk_mib, self.drives) if self.disk_mib or self.drives else None
        start = Start(self.boot, memory_mib=self.memory_mib, disks=disks)
        request = CreateRequest(self.template, policy, start, metadata=metadata, egress=egress)
        return (await agent.creator.create(request)).id

    def begins_with(self, templates):
        """None if it must be refused. The model knows of no start commands, and no limit to the number of drives."""
        if self.vetoed or not (first := templates.get(self.template)):
            return None
        disk_mib, taken = self.disk_mib or first.disk_mib, {path for path, _, _ in first.drives}
        if disk_mib < first.disk_mib or any(each.mount_path in taken for each in self.drives):
            return None
        added = tuple(
            (each.mount_path, each.read_only, templates[each.image].disk if each.image else (0,) * PAGES)
            for each in self.drives
        )
        return first.started(boot=self.boot)._replace(disk_mib=disk_mib, drives=first.drives + added)


@dataclass
class Fork(Operation):
    sandbox_id: str
    count: int = 2
    timeout_s: int = _own_timeout()

    async def run(self, agent):
        """Gives each child's id, or its error."""
        children, _ = await agent.forker.fork(self.sandbox_id, self.count, self.timeout_s)
        return [child if isinstance(child, Exception) else child.id for child in children]

    def whole(self, seen, templates):
        return seen


@dataclass
class Pause(Operation):
    sandbox_id: str
    memory: bool = True
    ends_vmm = True

    async def run(self, agent):
        await agent.orchestrator.pause(self.sandbox_id, memory=self.memory, require_healthy=False)

    def whole(self, seen, templates):
        return None if seen.state == "paused" else Seen("paused", seen.contents.captured(memory=self.memory))

    def despite_failure(self, seen, templates):
        return {self.whole(seen, templates), seen if self.memory else _awake(seen)}


@dataclass
class Resume(Operation):
    sandbox_id: str
    boot: bool = False

    async def run(self, agent):
        await agent.orchestrator.resume(self.sandbox_id, LONG_S, Start(self.boot))

    def whole(self, seen, templates):
        return Seen("running", seen.contents.started(boot=self.boot)) if seen.state == "paused" else None


@dataclass
class Snapshot(Operation):
    sandbox_id: str
    template: str = "saved"
    memory: bool = True

    async def run(self, agent):
        await agent.orchestrator.snapshot(self.sandbox_id, self.template, memory=self.memory)

    def whole(self, seen, templates):
        if self.memory:
            return seen
        return None if seen.state == "paused" and seen.contents.memory else _awake(seen)

    def despite_failure(self, seen, templates):
        return {self.whole(seen, templates)}


@dataclass
class DeleteSnapshot(Operation):
    sandbox_id = None
    template: str = "saved"

    async def run(self, agent):
        await agent.node.registry.shielded(agent.names.delete(self.template))


@dataclass
class RollBack(Operation):
    sandbox_id: str
    template: str = "saved"
    boot: bool = False

    async def run(self, agent):
        await agent.orchestrator.roll_back(self.sandbox_id, self.template, boot=self.boot)

    def whole(self, seen, templates):
        if not (contents := templates.get(self.template)):
            return None
        if seen.state == "paused":
            return None if self.boot and contents.memory else Seen("paused", contents)
        return Seen("running", contents.started(boot=self.boot))

    def without_room(self, seen, templates):
        return {each for each in self.despite_failure(seen, templates) if each.state == "hibernated"}

    def despite_failure(self, seen, templates):
        """It is at the snapshot, without a VM."""
        if seen.state == "paused" or not (contents := templates.get(self.template)):
            return set()
        return {Seen(state, contents.captured(memory=not self.boot)) for state in ("paused", "hibernated")}


@dataclass
class Hibernate(Operation):
    """As the memory monitor does it, once it has chosen the sandbox."""

    sandbox_id: str
    ends_vmm = True

    async def run(self, agent):
        async def hibernate():
            async with agent.node.registry.locked(self.sandbox_id) as sandbox:
                await capture.hibernate(sandbox, "a test chose it")

        await agent.node.registry.run_operation("hibernate", hibernate())

    def whole(self, seen, templates):
        return Seen("hibernated", seen.contents) if seen.state == "running" else None


@dataclass
class Request(Operation):
    """A request for the guest, which wakes it if need be."""

    sandbox_id: str

    async def run(self, agent):
        async with agent.router.route(self.sandbox_id) as route:
            return route

    def whole(self, seen, templates):
        return None if seen.state == "paused" else _awake(seen)


@dataclass
class Kill(Operation):
    sandbox_id: str
    ends_vmm = True

    async def run(self, agent):
        await agent.orchestrator.kill(self.sandbox_id)

    def whole(self, seen, templates):
        return GONE
