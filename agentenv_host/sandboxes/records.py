"""What is stored about each sandbox. Transient states are not: a crash in one falls back to the last record."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from sqlite3 import Connection
from typing import Any, Literal

from pydantic import Field, ValidationError

from agentenv_host.plugin.callers import DEFAULT_TEAM
from agentenv_host.plugin.connections import ConnectionLog
from agentenv_host.plugin.errors import ConflictError, DamagedError
from agentenv_host.plugin.idempotency import Write
from agentenv_host.plugin.manifest import Defaults, Size
from agentenv_host.plugin.network import EgressPolicy
from agentenv_host.plugin.proxy import Ingress
from agentenv_host.plugin.sandboxes import Proposal, Summary
from agentenv_host.plugin.snapshots import Snapshot
from agentenv_host.plugin.startup import Starter, Starting
from agentenv_host.plugin.stored import Stored, Team, Whole
from agentenv_host.plugin.volumes import Mount
from agentenv_host.sandboxes.lifecycle import State
from agentenv_host.state.database import Database
from agentenv_host.state.metrics import phase
from agentenv_host.vm.capture import Lineage
from agentenv_host.vm.envd_client import Identity
from agentenv_host.vm.network_extensions import ByExtension
from agentenv_host.vm.spec import VmSpec

COMMON_LABEL = 1000
"""Counting how many have a label stops here."""


class Policy(Stored):
    """What happens to a sandbox when nobody asks."""

    timeout_s: int
    on_timeout: Literal["kill", "pause", "pause-disk"] = "kill"
    auto_resume: bool = False
    paused_retention_s: int | None = None
    hibernate_after_s: int | None = None
    """Zero is never, and None is the host's default."""


class Used(Stored):
    """What a sandbox's VMs have taken of the host."""

    cpu_s: float = 0
    peak_memory_bytes: int = 0

    def plus(self, cpu_s: float, peak_memory_bytes: int) -> "Used":
        totals = {"cpu_s": self.cpu_s + cpu_s, "peak_memory_bytes": max(self.peak_memory_bytes, peak_memory_bytes)}
        return self.model_copy(update=totals)


class Record(Stored):
    format: Literal[1] = 1
    id: str
    team: Team = DEFAULT_TEAM
    access_token: str
    ingress: Whole[Ingress] = Ingress()
    template: str
    template_version: str | None = Field(default=None, exclude_if=lambda version: not version)
    """Which build of it. Without this, its snapshots do not keep the disk that it started from either."""
    parent_id: str | None = None
    """The sandbox that it was forked from."""
    metadata: dict[str, str]
    defaults: Defaults
    size: Size
    disk_mib: int
    policy: Policy
    egress: EgressPolicy = EgressPolicy()
    network: ByExtension = Field(default={}, exclude_if=lambda network: not network)
    """What each network extension keeps of the fields that it owns."""
    started_at: float
    resumed_at: float | None = Field(default=None, exclude_if=lambda at: not at)
    """When this node last resumed it."""
    end_at: float
    """When it times out or, once paused, when it stopped running."""
    paused: bool = False
    paused_with_memory: bool = False
    released: bool = False
    """It is paused, and another node may have taken it."""
    hibernated: bool = False
    """It has no VM until its next request, but to clients it is running."""
    slot: int | None = None
    snapshot_id: str
    """Its last capture, or else what it started from. A paused sandbox is this snapshot."""
    memory_snapshot_id: str | None = None
    """While it runs: the snapshot whose memory its next capture builds on. None after a boot."""
    io_error: str | None = None
    """How the host has failed its disks or its snapshot, if it has."""
    used: Used | None = Field(default=None, exclude_if=lambda used: not used)
    """By the VMs that it has had on this node, before any that it has now."""
    connections: ConnectionLog | None = Field(default=None, exclude_if=lambda connections: not connections)
    """Of those VMs too."""
    volumes: tuple[Mount, ...] = Field(default=(), exclude_if=lambda volumes: not volumes)
    uppers: dict[str, str] = Field(default={}, exclude_if=lambda uppers: not uppers)
    """While it runs: by the path of each writable volume, the first upper layer above what its snapshot has."""

    def changed(self, **fields: Any) -> "Record":
        return self.model_copy(update=fields)

    def for_other_nodes(self) -> "Record":
        """Those of the first release would refuse it with these."""
        return self.changed(used=None, connections=None, resumed_at=None)

    def summary(self, state: str) -> Summary:
        size = self.size.cpu_count, self.size.memory_mib
        return Summary(self.id, str(state), self.template, dict(self.metadata), *size, self.parent_id, self.team)

    def proposal(self, action: Literal["fork", "resume"], timeout_s: int) -> Proposal:
        given = self.template, self.metadata, self.defaults.environment, timeout_s, self.egress
        return Proposal(action, self.id, (), *given, self.size.cpu_count, self.size.memory_mib, team=self.team)

    def starting(self, action: Literal["create", "restart"]) -> Starting:
        return Starting(action, self.defaults, self.metadata)

    def vm_spec(
        self, snapshot: Snapshot, *, boot: bool, memory_from: Snapshot | None = None, starter: Starter | None = None
    ) -> VmSpec:
        given = self.identity, snapshot, self.size, self.egress, boot, memory_from
        return VmSpec(*given, starter=starter, network=self.network, team=self.team, kept_paths=self.written_paths)

    @property
    def written_paths(self) -> tuple[str, ...]:
        """Of its writable volumes."""
        return tuple(mount.path for mount in self.volumes if not mount.read_only)

    @property
    def identity(self) -> Identity:
        return Identity(self.id, self.access_token, self.defaults)

    @property
    def lineage(self) -> Lineage:
        return Lineage(self.snapshot_id, self.memory_snapshot_id, self.template_version and self.id)

    @property
    def state(self) -> State:
        return State.PAUSED if self.paused else State.HIBERNATED if self.hibernated else State.RUNNING

    @property
    def deadline(self) -> float | None:
        """When it times out or, if paused, is deleted."""
        if not self.paused:
            return self.end_at
        retention_s = self.policy.paused_retention_s
        return None if retention_s is None else self.end_at + retention_s


@dataclass(frozen=True)
class Query:
    limit: int
    paused: bool | None = None
    metadata: Mapping[str, str] = field(default_factory=dict)
    template: str | None = None
    started_after: float | None = None
    oldest_first: bool = False
    after: tuple[float, str] | None = None
    """The start time and id of the last one seen."""
    team: str | None = None
    """None is every team."""


@dataclass(frozen=True)
class Unreadable:
    """What the indexes still say of a sandbox whose record is damaged."""

    id: str
    started_at: float
    template: str
    metadata: dict[str, str]
    team: str


class RecordStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def save(self, *records: Record, durable: bool, also: Write = lambda _: None) -> None:
        """All of them or none."""
        rows = [(r.id, r.model_dump_json(), r.started_at, r.snapshot_id, r.memory_snapshot_id) for r in records]
        labels = [(*label, r.started_at, r.id) for r in records for label in _labels(r)]

        def replace(db: Connection) -> None:
            db.executemany("REPLACE INTO sandboxes VALUES (?, ?, ?, ?, ?)", rows)  # their old labels go with them
            db.executemany("INSERT INTO sandbox_labels VALUES (?, ?, ?, ?)", labels)
            also(db)

        with phase("record"):
            await self._database.run(replace, durable=durable)

    async def delete(self, sandbox_id: str) -> None:
        await self._database.run(lambda db: db.execute("DELETE FROM sandboxes WHERE id = ?", (sandbox_id,)).close())

    async def all(self) -> list[Record]:
        return await self.search(Query(limit=-1))

    async def search(self, query: Query) -> list[Record]:
        def select(db: Connection) -> list[Record]:
            # All at once, or a damaged one's traceback would keep the statement open, and with it the table locked.
            return [_parse(text) for (text,) in db.execute(*_search(db, query)).fetchall()]

        return await self._database.run(select)

    async def blank_unreadable(self) -> list[Unreadable]:
        """Empties the records that are damaged, so that they can be deleted."""

        def blank(db: Connection) -> list[Unreadable]:
            rows = db.execute("SELECT id, started_at, CAST(record AS BLOB) FROM sandboxes")
            found = [_from_labels(db, *row) for *row, text in rows if not _is_readable(text)]
            # SQLite can neither change nor delete a row while it has to parse broken JSON for an index.
            (index,) = db.execute("SELECT sql FROM sqlite_schema WHERE name = 'sandboxes_by_state'").fetchone()
            db.execute("DROP INDEX sandboxes_by_state")
            db.executemany("UPDATE sandboxes SET record = '{}' WHERE id = ?", [(each.id,) for each in found])
            db.execute(index)
            return found

        return await self._database.run(blank)


def _parse(text: bytes) -> Record:
    try:
        return Record.model_validate_json(text)
    except ValidationError as error:
        if all(each["type"] == "extra_forbidden" for each in error.errors()):
            message = "a sandbox has a network rule that only a newer agent can enforce"
            raise ConflictError(message, hint="upgrade agentenv-host on this host") from None
        raise DamagedError("a sandbox's record is damaged", hint="restart the agent, which ends that one") from None


def _is_readable(text: bytes) -> bool:
    try:
        return bool(_parse(text))
    except DamagedError:
        return False


def _from_labels(db: Connection, sandbox_id: str, started_at: float) -> Unreadable:
    labels = dict(db.execute("SELECT name, value FROM sandbox_labels WHERE id = ?", (sandbox_id,)))
    metadata = {name.removeprefix("metadata."): value for name, value in labels.items() if name.startswith("metadata.")}
    return Unreadable(sandbox_id, started_at, labels.get("template", ""), metadata, labels.get("team", DEFAULT_TEAM))


def _labels(of: Record | Query) -> list[tuple[str, str]]:
    """The default team has none."""
    fields = {"paused": of.paused, "template": of.template, "team": None if of.team == DEFAULT_TEAM else of.team}
    own = [(name, str(value)) for name, value in fields.items() if value is not None]
    return own + [(f"metadata.{key}", value) for key, value in of.metadata.items()]


def _search(db: Connection, query: Query) -> tuple[str, list[object]]:
    """A statement and its values. It walks the sandboxes that have the rarest label, and no others."""

    def frequency(label: tuple[str, str]) -> int:
        some = "SELECT 1 FROM sandbox_labels WHERE name = ? AND value = ? LIMIT ?"
        return int(db.execute(f"SELECT count(*) FROM ({some})", (*label, COMMON_LABEL)).fetchone()[0])

    source, conditions = "sandboxes AS walked", list[tuple[str, tuple[object, ...]]]()
    if labels := _labels(query):
        rarest, *others = sorted(labels, key=frequency)
        source = "sandbox_labels AS walked CROSS JOIN sandboxes USING (id)"
        also = "SELECT 1 FROM sandbox_labels WHERE (name, value, started_at, id) = (?, ?, walked.started_at, walked.id)"
        conditions += [("name = ? AND value = ?", rarest), *((f"EXISTS ({also})", label) for label in others)]
    if query.team == DEFAULT_TEAM:
        conditions.append(("walked.id NOT IN (SELECT id FROM sandbox_labels WHERE name = 'team')", ()))
    if query.started_after is not None:
        # Clients see times rounded to the microsecond, and may ask with one of those.
        conditions.append(("walked.started_at > ?", (query.started_after - 1e-6,)))
    if query.after is not None:
        conditions.append((f"(walked.started_at, walked.id) {'>' if query.oldest_first else '<'} (?, ?)", query.after))

    where = " AND ".join(condition for condition, _ in conditions) or "TRUE"
    way = "ASC" if query.oldest_first else "DESC"
    order = f"walked.started_at {way}, walked.id {way}"
    statement = f"SELECT CAST(record AS BLOB) FROM {source} WHERE {where} ORDER BY {order} LIMIT ?"
    return statement, [*(value for _, values in conditions for value in values), query.limit]
