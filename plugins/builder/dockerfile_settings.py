"""The instructions that change an image's settings, and none of its files. No I/O. Mistakes raise ValueError."""

import itertools
import re
import signal
from decimal import Decimal

from agentenv_host.plugin.manifest import Healthcheck, ImageSettings
from agentenv_plugins.builder.dockerfile_syntax import Flags, Line, Scope

MAX_PORT = 65535
MAX_EXPOSED_PORTS = 1 << 16

_SECONDS = {"ns": "1e-9", "us": "1e-6", "\u00b5s": "1e-6", "\u03bcs": "1e-6", "ms": "1e-3", "s": 1, "m": 60, "h": 3600}
_DURATION = rf"([0-9]+(?:\.[0-9]*)?|\.[0-9]+)({'|'.join(_SECONDS)})"
_TIMES = "interval", "timeout", "start-period", "start-interval"
_PORTS = re.compile(r"(?:.*:)?([0-9]{1,9})(?:-([0-9]{1,9}))?(?:/(tcp|udp|sctp|))?", re.IGNORECASE)
_SIGNAL = re.compile(rf"[1-9][0-9]*|(SIG)?({'|'.join(n[3:] for n in signal.Signals.__members__)}|RTM(IN\+|AX-)[0-9]+)")


def with_shell(settings: ImageSettings, script: str) -> tuple[str, ...]:
    return *(settings.shell or ("/bin/sh", "-c")), script


def changed_by(line: Line, settings: ImageSettings, scope: Scope, *, has_own_cmd: bool) -> ImageSettings:
    """An ENTRYPOINT drops the CMD that its stage has inherited. `Settings.of` sorts the ports and volumes."""
    flags = Flags(line, single=(*_TIMES, "retries") if line.name == "HEALTHCHECK" else ())
    command = tuple(line.args) if line.json else with_shell(settings, " ".join(line.args))
    changes: dict[str, object] = {}
    match line.name:
        case "CMD":
            changes["cmd"] = command
        case "ENTRYPOINT":
            changes = {"entrypoint": command, "cmd": settings.cmd if has_own_cmd else ()}
        case "HEALTHCHECK":
            changes["healthcheck"] = _healthcheck(line, flags)
        case "SHELL":
            if not line.json:
                raise ValueError('SHELL takes a JSON list, such as ["/bin/bash", "-c"]')
            changes["shell"] = command
        case "LABEL":
            changes["labels"] = settings.labels | scope.pairs(line)
        case "EXPOSE":
            ports = (port for word in line.args for each in scope.expand_to_words(word) for port in _ports(each))
            exposed = *settings.exposed_ports, *itertools.islice(ports, MAX_EXPOSED_PORTS + 1)
            if len(exposed) > MAX_EXPOSED_PORTS:
                raise ValueError(f"an image may expose at most {MAX_EXPOSED_PORTS} ports")
            changes["exposed_ports"] = exposed
        case "VOLUME":
            if "" in (paths := [scope.expand(word.strip()) for word in line.args]):
                raise ValueError("a VOLUME cannot be empty")
            changes["volumes"] = *settings.volumes, *paths
        case "STOPSIGNAL":
            if not _SIGNAL.fullmatch((name := scope.expand(line.args[0])).upper()):
                raise ValueError(f"{name[:64]!r} is no signal")
            changes["stop_signal"] = name
        case "ONBUILD":
            if (name := line.args[0].split()[0].upper()) in ("ONBUILD", "FROM", "MAINTAINER"):
                raise ValueError(f"{name} cannot follow ONBUILD")
            changes["on_build"] = *settings.on_build, line.args[0]
    return settings.model_copy(update=changes)


def _healthcheck(line: Line, flags: Flags) -> Healthcheck:
    kind, *command = line.args
    if kind.upper() == "NONE" and not command:
        return Healthcheck(test=("NONE",))
    if kind.upper() != "CMD" or not command:
        raise ValueError("write HEALTHCHECK NONE, or HEALTHCHECK CMD and a command")
    if not re.fullmatch("[0-9]{0,9}", retries := flags.text("retries")):
        raise ValueError(f"--retries takes a count, not {retries[:64]!r}")
    times = {f"{name.replace('-', '_')}_s": _seconds(name, flags.text(name)) for name in _TIMES}
    return Healthcheck(test=("CMD" if line.json else "CMD-SHELL", *command), retries=int(retries or 0), **times)


def _seconds(flag: str, text: str) -> float:
    """Of a duration as Go writes it."""
    if len(text) < 100 and re.fullmatch(rf"\+?(0|({_DURATION})*)", text):
        total = sum(Decimal(count) * Decimal(str(_SECONDS[unit])) for count, unit in re.findall(_DURATION, text))
        if total == 0 or 10**6 <= total * 10**9 < 2**63:
            return float(total)
    raise ValueError(f"--{flag} takes a time of at least 1ms, such as 30s or 1m30s, not {text[:64]!r}")


def _ports(text: str) -> list[str]:
    """A host's address and port before it have no effect."""
    if found := _PORTS.fullmatch(text):
        first, last, protocol = int(found[1]), int(found[2] or found[1]), (found[3] or "tcp").lower()
        if first <= last <= MAX_PORT:
            return [f"{port}/{protocol}" for port in range(first, last + 1)]
    raise ValueError(f"EXPOSE takes ports such as 80, 53/udp or 8000-8009, not {text[:64]!r}")
