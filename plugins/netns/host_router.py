"""Sets up and removes forwarding and NAT on the host, for this home's sandboxes only. Every call blocks."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from agentenv_host.plugin.runtime import all_homes_locked
from agentenv_plugins.netns import host_rules, nftables
from agentenv_plugins.netns.statements import Json, Table

LINK_SETTINGS = Path("/proc/sys/net/ipv4/conf")


def install(tag: str) -> None:
    """Also adds accept rules to forward chains whose policy is drop, as Docker's and ufw's, which would override us."""
    with all_homes_locked():
        commands = [*host_rules.ruleset(tag), *host_rules.guard([]), *_delete_accept_rules(tag)]
        for chain in _forward_chains():
            if chain["policy"] == "drop":
                commands += host_rules.accept_rules(tag, Table(chain["table"], chain["family"]), chain["name"])
        nftables.run(commands)


def forward_replies() -> None:
    """Enables forwarding on the host's own interfaces, where replies arrive. Cheap when it is already on.

    The global sysctl is left alone: when it is on, Docker assumes that someone else firewalls the host.
    """
    if _forwards("all"):
        return
    names = (path.name for path in LINK_SETTINGS.iterdir())
    theirs = (n for n in names if n not in ("all", "default", "lo") and not n.startswith(host_rules.LINK_PREFIX))
    if links := [link for link in theirs if not _forwards(link)]:
        with all_homes_locked():
            nftables.run(host_rules.guard(links))
            for link in links:
                _set_forwarding(link, on=True)


def uninstall(tag: str) -> None:
    """Removes this home's rules. The last home also turns forwarding off again."""
    with all_homes_locked():
        nftables.run([*_delete_accept_rules(tag), *host_rules.home_table(tag).deleted()])
        tables = [table["name"] for table in nftables.find("table", {"tables": {"family": "ip"}})]
        if host_rules.GUARD.name not in tables or any(name.startswith(host_rules.HOME_TABLE_PREFIX) for name in tables):
            return
        if not _forwards("all"):  # otherwise someone else has since enabled it globally
            (guarded,) = nftables.find("set", {"set": host_rules.GUARD.part(host_rules.GUARDED_LINKS)})
            for link in guarded.get("elem", []):
                _set_forwarding(link, on=False)
        nftables.run(host_rules.GUARD.deleted())


def _forward_chains() -> list[dict[str, Any]]:
    chains = nftables.find("chain", {"chains": {}})
    return [chain for chain in chains if chain.get("hook") == "forward" and chain["family"] in ("ip", "inet")]


def _delete_accept_rules(tag: str) -> list[Json]:
    return [
        {"delete": {"rule": {key: rule[key] for key in ("family", "table", "chain", "handle")}}}
        for chain in _forward_chains()
        for rule in nftables.find("rule", {"chain": Table(chain["table"], chain["family"]).part(chain["name"])})
        if rule.get("comment") == host_rules.home_table(tag).name
    ]


def _forwards(link: str) -> bool:
    with suppress(FileNotFoundError):  # links come and go
        return int((LINK_SETTINGS / link / "forwarding").read_text()) != 0
    return False


def _set_forwarding(link: str, *, on: bool) -> None:
    with suppress(FileNotFoundError):
        (LINK_SETTINGS / link / "forwarding").write_text(str(int(on)))
