"""A program, as the properties of a transient unit. No I/O."""

import signal
from pathlib import Path

from agentenv_host.plugin.supervisor import Confinement, Program

Properties = dict[str, tuple[str, object]]
"""Each property's D-Bus signature and value."""

MAX_FILES = 2048
"""As Firecracker's jailer allows."""
_MS_REC = 0x4000


def unit_properties(program: Program) -> Properties:
    return _common(program) | (_confined(program.confinement) if program.confinement else _SERVICE)


def _common(program: Program) -> Properties:
    common: Properties = {
        "Description": ("s", program.description),
        # Arguments travel as a list, and without expansion, so none is ever parsed as unit syntax.
        "ExecStartEx": ("a(sasas)", [[program.argv[0], list(program.argv), ["no-env-expand"]]]),
        "Environment": ("as", [f"{name}={value}" for name, value in program.environment.items()]),
        # Units stop in the reverse order, so at a shutdown all of ours outlast the drain.
        "Before": ("as", ["agentenv-drain.service"]),
    }
    if program.sandbox_id:
        common["LogExtraFields"] = "aay", [label(program.sandbox_id)]
    return common


def label(sandbox_id: str) -> bytes:
    return f"SANDBOX_ID={sandbox_id}".encode()


def alias_properties(unit: str, pid_file: Path, sandbox_id: str) -> Properties:
    """A unit that starts nothing, and takes another's process for its main one. To stop it ends that process."""
    program = Program("", f"agentenv sandbox, run by {unit}.service", ["/bin/true"], sandbox_id=sandbox_id)
    following: Properties = {"Type": ("s", "forking"), "PIDFile": ("s", str(pid_file))}
    return _common(program) | _VMM | following


_SERVICE: Properties = {
    "Type": ("s", "notify"),
    "Restart": ("s", "on-failure"),
    "CollectMode": ("s", "inactive-or-failed"),
    "FileDescriptorStoreMax": ("u", 1),
    "OOMScoreAdjust": ("i", -900),
}
_VMM: Properties = {
    "Slice": ("s", "agentenv.slice"),
    "After": ("as", ["agentenv-blockd.service"]),
    # However it ends, the unit stays to say how, even while no agent runs.
    "RemainAfterExit": ("b", True),
    "KillSignal": ("i", int(signal.SIGKILL)),  # a VMM has nothing to save
    "SuccessExitStatus": ("(aiai)", [[], [int(signal.SIGKILL)]]),
}


def _confined(jail: Confinement) -> Properties:
    def binds(*, writable: bool) -> list[list[object]]:
        return [[str(b.source), b.target, False, _MS_REC] for b in jail.binds if b.writable == writable]

    return {
        "Type": ("s", "exec"),
        **_VMM,
        "OOMPolicy": ("s", "kill"),
        # Only a dynamic user may be a number that the user database lacks. It also makes the root read-only.
        "DynamicUser": ("b", True),
        "User": ("s", str(jail.uid)),
        "NoNewPrivileges": ("b", True),
        "CapabilityBoundingSet": ("t", 0),
        "PrivateIPC": ("b", True),
        "LimitNOFILE": ("t", MAX_FILES),
        "LimitNOFILESoft": ("t", MAX_FILES),
        "LimitCORE": ("t", 0),
        "LimitCORESoft": ("t", 0),
        "RootDirectory": ("s", str(jail.root)),
        "MountAPIVFS": ("b", False),
        # systemd mounts these even so, for a dynamic user and for a unit with namespaces of its own.
        "InaccessiblePaths": ("as", [f"-+{path}" for path in ("/dev/mqueue", "/sys", "/tmp", "/var/tmp")]),
        "BindPaths": ("a(ssbt)", binds(writable=True)),
        "BindReadOnlyPaths": ("a(ssbt)", binds(writable=False)),
        "NetworkNamespacePath": ("s", str(jail.network_namespace)),
        "DevicePolicy": ("s", "closed"),
        **allowances(jail),
        # A guest writes the console. It may neither push the host's own lines out of the journal, nor set a priority.
        "LogRateLimitIntervalUSec": ("t", 300_000_000),
        "LogRateLimitBurst": ("u", 300),
        "SyslogLevelPrefix": ("b", False),
    }


def allowances(jail: Confinement) -> Properties:
    """The properties that can change while the unit runs."""

    def on_disks(limit: int) -> tuple[str, object]:
        return "a(st)", [[str(disk), limit] for disk in jail.disks]

    limits = jail.limits
    return {
        "DeviceAllow": ("a(ss)", [[str(device), "rw"] for device in jail.devices]),
        "CPUQuotaPerSecUSec": ("t", int(limits.processors * 1_000_000)),
        "MemoryMax": ("t", limits.memory_bytes),
        "TasksMax": ("t", limits.tasks),
        "IOReadBandwidthMax": on_disks(limits.disk_bytes_per_s),
        "IOWriteBandwidthMax": on_disks(limits.disk_bytes_per_s),
        "IOReadIOPSMax": on_disks(limits.disk_requests_per_s),
        "IOWriteIOPSMax": on_disks(limits.disk_requests_per_s),
    }
