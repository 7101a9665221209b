"""Counts all that a sandbox can leave on a host."""

from collections import Counter
from contextlib import contextmanager

_SCRIPT = r"""
home=$1 runtime=$2 agent=$3
first_uid=$(basename "$(find /run/agentenv/uids -lname "$runtime")")
ps -eo uid=,comm= | awk -v first="$first_uid" '$1 >= first && $1 < first + 65536 {print "process", $2}'
[ ! -d /run/systemd/system ] || systemctl list-units --all --plain --no-legend 'agentenv-vm-*' | sed 's/^/unit /'
find /dev -maxdepth 1 -name 'ublk[bc]*' -printf 'ublk device\n'
find "$runtime/blockd/fuse" -mindepth 1 -printf 'FUSE file\n'
find "$runtime/blockd/exports" -mindepth 1 -printf 'export\n'
grep -lE '"kind": "memory.*"layers": \["[^"]*"\].*"slots": \[\]' "$runtime"/blockd/exports/*.json |
    sed 's/.*/idle guest/'
awk -v runtime="$runtime" 'index($2, runtime) == 1 && $2 !~ /gateway.namespace$/ {print "mount", $2}' /proc/mounts
ip -oneline link | cut -d: -f2 | sed 's/^/link/'
nft --terse --stateless list ruleset | sed 's/^/firewall /'
find "$runtime" "$home" -xdev -mindepth 2 -not -path '*/exports/*' -not -path '*/logs/*' -printf 'file %p\n' |
    grep -vE "^file $runtime/(proxy/|blockd/last-fetch$|processes/agentenv-(proxy|gateway)-|gateway/[^/]*$)"
workers=$(pgrep -d '|' -f "(proxy[.]worker|gateway[.]gatewayd) $runtime/")
grep -lE "^Pid:\s($workers)$" "/proc/$agent/fdinfo"/* | sed 's/.*/proxy worker/'
find "/proc/$agent/fd" -type l -not -lname 'socket:*' -printf 'descriptor %l\n' | sed 's/:\[[0-9]*\]//'
"""


def take_census(host):
    host.empty_pool()
    # A file that goes as it is being listed makes find complain, and is rightly left out.
    done = host.execute(["bash", "-c", _SCRIPT, "bash", str(host.home), str(host.runtime), str(host.agent_pid())])
    census = Counter(done.stdout.splitlines())
    assert census[f"mount {host.runtime}"] == 1, f"the census failed: {done.stderr}"
    # The proxy's workers and the gateway start with their first traffic, and stay.
    census -= Counter({"descriptor anon_inode:[pidfd]": census.pop("proxy worker", 0)})
    # The shared guest's memory image, the one that has a single layer, stays for the next clone once it has been used.
    if census.pop("idle guest", 0):
        census -= Counter(["export", "FUSE file"])
    return census


def running_vms(host):
    return sum(count for entry, count in take_census(host).items() if entry.startswith("process "))


class Baseline:
    """A host with no sandbox. Its template has been used, so the devices that all clones share exist."""

    def __init__(self, host):
        self._host = host
        self.renew()

    def renew(self):
        self._host.create().kill()
        self._host.wait_for_collection()
        self._census = take_census(self._host)

    def surplus(self):
        return take_census(self._host) - self._census

    @contextmanager
    def template_of_its_own(self):
        """A copy of `base`, for a test that makes it a snapshot of another size, which would outlast the test."""
        self._host.wait_for_collection()  # so that none runs between the next two statements
        image = "(SELECT snapshot_id FROM templates WHERE name = 'base')"
        copy = f"SELECT 'copy', manifest, depth FROM snapshots WHERE id = {image}"
        self._host.sql(f"INSERT INTO snapshots (id, manifest, depth) {copy}")
        self._host.sql("INSERT INTO templates VALUES ('copy', 'default', 'copy', NULL, NULL, NULL, '', 0, NULL, 0)")
        try:
            yield "copy"
        finally:
            self._host.api("DELETE", "/templates/copy")

    def wait_for_return(self):
        try:
            self._host.wait(lambda: not self.surplus(), 30)
        except AssertionError:
            surplus = self.surplus()
            self._census += surplus  # so that later tests answer only for their own leaks
            raise AssertionError(f"left on the host: {dict(surplus)}") from None
