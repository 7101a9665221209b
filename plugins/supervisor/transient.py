"""The supervisor for hosts with systemd: each program is a transient unit, made over D-Bus."""

import asyncio
import itertools
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from dbus_fast import BusType, DBusError, Message, MessageType, Variant
from dbus_fast.aio import MessageBus
from systemd import journal

from agentenv_host.plugin.errors import HostError, host_failure
from agentenv_host.plugin.provider import Check
from agentenv_host.plugin.supervisor import MAX_OUTPUT_LINES, Confinement, Exit, Line, Process, Program, Supervisor
from agentenv_plugins.supervisor.aliases import Aliases, relabel
from agentenv_plugins.supervisor.console import MAX_LINE_BYTES
from agentenv_plugins.supervisor.pidfd import WatchedProcess
from agentenv_plugins.supervisor.unit_properties import Properties, alias_properties, allowances, label, unit_properties

JOB_TIMEOUT_S = 60
MAX_CALLS = 64
"""At once. The system bus refuses a connection more than 128."""
_SYSTEMD = "org.freedesktop.systemd1"
_MANAGER_PATH = "/org/freedesktop/systemd1"
_MANAGER = f"{_SYSTEMD}.Manager"
_NO_SUCH_UNIT = f"{_SYSTEMD}.NoSuchUnit"


class SystemdSupervisor(Supervisor):
    name = "systemd"
    rank = 10
    has_aliases = True

    def __init__(self, timeout_scale: float) -> None:
        self._timeout_s = JOB_TIMEOUT_S * timeout_scale
        self._bus: MessageBus | None = None
        self._connecting = asyncio.Lock()
        self._calls = asyncio.Semaphore(MAX_CALLS)
        self._finished_jobs: dict[str, list[asyncio.Queue[tuple[str, str]]]] = {}
        self._aliases = Aliases()

    def checks(self) -> Sequence[Check]:
        return [
            Check("systemd as the init system", Path("/run/systemd/system").is_dir(), "boot with systemd"),
            Check("the system bus", Path("/run/dbus/system_bus_socket").exists(), "apt install dbus"),
        ]

    async def start(self) -> None:
        self._aliases.load()

    async def stop(self) -> None:
        if self._bus:
            self._bus.disconnect()

    async def run(self, program: Program) -> Process:
        unit = f"{program.name}.service"
        result = await self._start_unit(unit, unit_properties(program))
        if result == "done" and (process := await self.find(program.name)):
            return process
        output = await self.last_output(program.name)
        raise HostError(f"{unit} did not start: {output or result}", hint=f"see journalctl -u {unit}")

    async def add_alias(self, name: str, alias: str, process: Process, sandbox_id: str) -> None:
        """If the process has died, the alias fails to start. That is found out as any other death is."""
        with host_failure(f"name {name} {alias}"):
            pid_file = self._aliases.add(name, alias, process.pid)
            relabel(name, label(sandbox_id))
        await self._start_unit(f"{alias}.service", alias_properties(name, pid_file, sandbox_id))

    async def _start_unit(self, unit: str, wanted: Properties) -> str:
        properties = [[name, Variant(*value)] for name, value in wanted.items()]
        try:
            return await self._run_job("StartTransientUnit", "ssa(sv)a(sa(sv))", unit, "fail", properties, [])
        except DBusError as error:
            raise HostError(f"systemd refused to start {unit}: {error.text}") from error

    def _unit_of(self, name: str) -> str:
        return f"{self._aliases.names_of(name)[0]}.service"

    async def amend(self, name: str, confinement: Confinement) -> None:
        wanted = allowances(confinement).items()
        # A list is added to the one that the unit has, unless an empty one comes first.
        properties = [[key, Variant(signature, [])] for key, (signature, _) in wanted if signature.startswith("a")]
        properties += [[key, Variant(*value)] for key, value in wanted]
        try:
            await self._call(
                _MANAGER_PATH, _MANAGER, "SetUnitProperties", "sba(sv)", self._unit_of(name), True, properties
            )
        except DBusError as error:
            raise HostError(f"systemd refused to change {name}: {error.text}") from error

    async def find(self, name: str) -> Process | None:
        if pid := await self._property(self._unit_of(name), "Service", "MainPID"):
            with suppress(ProcessLookupError):
                return WatchedProcess(pid)
        return None

    async def is_wanted(self, name: str) -> bool:
        """Between the halves of a restart a unit is inactive, and only its job shows what is coming."""
        job, state = [await self._property(self._unit_of(name), "Unit", field) for field in ("Job", "ActiveState")]
        return bool(job and job[0]) or state in ("active", "activating")

    async def output(self, name: str) -> list[Line]:
        with host_failure("read the journal"):
            return await asyncio.to_thread(_journal_tail, name)

    async def exit_of(self, name: str) -> Exit:
        """A VM's unit remains, exited or failed, until it is stopped. So one that is gone was stopped."""
        unit, alias = self._unit_of(name), self._aliases.names_of(name)[1]
        with host_failure(f"learn how {unit} ended"):
            async with asyncio.timeout(self._timeout_s):
                for each in (f"{alias}.service", unit) if alias else (unit,):
                    while (state := await self._property(each, "Unit", "SubState")) not in ("exited", "failed"):
                        if state in (None, "dead"):
                            return Exit("stopped")
                        await asyncio.sleep(0.01)  # we may have seen the exit before systemd has
        result, code, number = [
            await self._property(unit, "Service", field) for field in ("Result", "ExecMainCode", "ExecMainStatus")
        ]
        if number is None:
            return Exit("stopped")
        if result == "oom-kill":
            return Exit("out of memory")
        return Exit("status" if code == os.CLD_EXITED else "signal", number)

    async def end(self, name: str) -> None:
        unit, alias = self._aliases.names_of(name)
        await self._stop_unit(unit)
        if alias:
            await self._stop_unit(alias)
            self._aliases.remove(alias)

    async def _stop_unit(self, name: str) -> None:
        # systemd collects a stopped unit before it reads its next message, so the name is free on return.
        try:
            # At a shutdown the unit's stop is ordered after the drain, which is what asks for it here.
            await self._run_job("StopUnit", "ss", f"{name}.service", "ignore-dependencies")
            await self._call(_MANAGER_PATH, _MANAGER, "ResetFailedUnit", "s", f"{name}.service")
        except DBusError as error:
            if error.type != _NO_SUCH_UNIT:
                raise HostError(f"systemd refused to stop {name}: {error.text}") from error

    async def _property(self, unit: str, interface: str, name: str) -> Any:
        """None if the unit is not loaded."""
        try:
            (path,) = await self._call(_MANAGER_PATH, _MANAGER, "GetUnit", "s", unit)
            (value,) = await self._call(
                path, "org.freedesktop.DBus.Properties", "Get", "ss", f"{_SYSTEMD}.{interface}", name
            )
        except DBusError as error:
            if error.type in (_NO_SUCH_UNIT, "org.freedesktop.DBus.Error.UnknownObject"):
                return None
            raise HostError(f"cannot ask systemd about {unit}: {error.text}") from error
        return value.value

    async def _run_job(self, method: str, signature: str, unit: str, *arguments: object) -> str:
        """Returns the job's result. Its end may be announced before we learn its name, so listen first."""
        finished = asyncio.Queue[tuple[str, str]]()
        listeners = self._finished_jobs.setdefault(unit, [])
        listeners.append(finished)
        try:
            (job,) = await self._call(_MANAGER_PATH, _MANAGER, method, signature, unit, *arguments)
            with host_failure(f"wait for {unit}"):
                async with asyncio.timeout(self._timeout_s):
                    while (news := await finished.get())[0] != job:
                        pass
            return news[1]
        finally:
            listeners.remove(finished)
            if not listeners:
                del self._finished_jobs[unit]

    def _on_message(self, message: Message) -> None:
        if message.interface == _MANAGER and message.member == "JobRemoved":
            _, job, unit, result = message.body
            for listener in self._finished_jobs.get(unit, ()):
                listener.put_nowait((job, result))

    async def _call(self, path: str, interface: str, member: str, signature: str, *body: object) -> list[Any]:
        with host_failure("talk to systemd"):
            async with self._calls, asyncio.timeout(self._timeout_s):
                message = Message(_SYSTEMD, path, interface, member, signature=signature, body=list(body))
                return await _exchange(await self._connection(), message)

    async def _connection(self) -> MessageBus:
        """Connects again if the bus has been restarted.

        It does not Subscribe, which would have systemd announce every change of every unit. A job's end is announced
        anyway, for whoever queued it.
        """
        async with self._connecting:
            if not (self._bus and self._bus.connected):
                bus = await MessageBus(bus_type=BusType.SYSTEM).connect()
                bus.add_message_handler(self._on_message)
                rule = f"type='signal',sender='{_SYSTEMD}',interface='{_MANAGER}',member='JobRemoved'"
                daemon = "org.freedesktop.DBus"
                await _exchange(
                    bus, Message(daemon, "/org/freedesktop/DBus", daemon, "AddMatch", signature="s", body=[rule])
                )
                self._bus = bus
            return self._bus


async def _exchange(bus: MessageBus, message: Message) -> list[Any]:
    reply = await bus.call(message)
    if reply.message_type is MessageType.ERROR:
        raise DBusError(reply.error_name or "", str(reply.body[0]) if reply.body else "")
    return list(reply.body)


def _journal_tail(name: str) -> list[Line]:
    """A sandbox's name ends in its id, which also labels what its VMs have printed under other names."""
    as_sent = {"MESSAGE": bytes, "__REALTIME_TIMESTAMP": int}
    with journal.Reader(converters=as_sent) as reader:
        reader.add_match(_SYSTEMD_UNIT=f"{name}.service")
        reader.add_disjunction()
        reader.add_match(_SYSTEMD_SLICE="agentenv.slice", SANDBOX_ID=name.rpartition("-")[2])
        reader.seek_tail()
        entries = list(itertools.islice(iter(reader.get_previous, {}), MAX_OUTPUT_LINES))
    return [
        Line(entry["__REALTIME_TIMESTAMP"] / 1e6, entry.get("MESSAGE", b"")[:MAX_LINE_BYTES].decode(errors="replace"))
        for entry in reversed(entries)
    ]
