"""Test hosts that play the internet, in namespaces that only the host under test can reach.

The host gets no default route, so a packet for any address but these goes nowhere.
"""

import json
from contextlib import ExitStack, contextmanager
from pathlib import Path

PORT = 8080
RESOLVER = "127.0.0.53"
"""On the host's loopback, where systemd-resolved has its stub."""
HOST, HOST_ON_LAN, NEIGHBOUR = "203.0.113.1", "198.51.100.1", "198.51.100.2"
FIRST, SECOND, THIRD = "203.0.113.10", "203.0.113.20", "203.0.113.30"
OPENED_RANGE, OPENED_PRIVATE, PRIVATE, LINK_LOCAL = "10.77.1.0/24", "10.77.1.5", "10.77.2.5", "169.254.77.7"
NAMES = {"first.test": FIRST, "deep.files.second.test": SECOND, "second.test": THIRD, "private.test": PRIVATE}

_ATTACH = r"""
namespace=$1 link=$2 ours=$3
shift 3
ip link add "$link" type veth peer name eth0 netns "$namespace"
ip address add "$ours/32" dev "$link"
ip link set "$link" up
printf 'route add %s '"dev $link src $ours\n" "$@" | ip -batch -
{
    printf 'address add %s/32 dev eth0\n' "$@"
    printf '%s\n' 'link set eth0 up' "route add default via $ours dev eth0 onlink"
} | nsenter --net="$namespace" ip -batch -
"""


class Internet:
    def __init__(self, host, folder):
        self._host = host
        self._folder = folder

    def publish(self, names):
        """Besides NAMES."""
        self._host.sh('echo "$2" >"$1/draft"; mv "$1/draft" "$1/names"', self._folder, json.dumps(NAMES | names))

    def seen(self, kind):
        """What has reached the test hosts: each "connection" by address, "query" by name or "datagram" by text."""
        lines = self._host.run("cat", f"{self._folder}/log").splitlines()
        return [line.removeprefix(f"{kind} ") for line in lines if line.startswith(kind)]

    @property
    def world(self):
        """The namespace that has the public addresses."""
        return f"{self._folder}/world"

    def on_neighbour(self, script):
        self._host.run("nsenter", f"--net={self._folder}/lan", "bash", "-euc", script)


@contextmanager
def internet_around(host):
    with ExitStack() as undo:
        folder = host.run("mktemp", "-d").strip()
        undo.callback(host.run, "rm", "-r", folder)
        for name, ours, theirs in (
            ("world", HOST, (FIRST, SECOND, THIRD, OPENED_PRIVATE, PRIVATE, LINK_LOCAL)),
            ("lan", HOST_ON_LAN, (NEIGHBOUR,)),
        ):
            host.sh('touch "$1"; unshare --net="$1" true', f"{folder}/{name}")
            undo.callback(host.run, "umount", f"{folder}/{name}")
            undo.callback(host.run, "ip", "link", "delete", name)
            host.sh(_ATTACH, f"{folder}/{name}", name, ours, *theirs)

        internet = Internet(host, folder)
        internet.publish({})
        host.run("touch", f"{folder}/log")
        serve = ["python3", "-IS", "-c", Path(__file__).with_name("internet_servers.py").read_text(), folder, PORT]
        for argv in (["nsenter", f"--net={folder}/world", *serve], [*serve, RESOLVER]):
            undo.callback(host.sh, 'kill -9 "$1"', int(host.run(*argv)))
        yield internet
