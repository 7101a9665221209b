"""A create, timed at the client, beside the same VMM restoring the same snapshot with no agent."""

from contextlib import contextmanager
from pathlib import Path
from statistics import median

from benchmarks.rows import Row, timed

TARGET = 1.15


@contextmanager
def bare_vmm(host):
    """Yields a function that does one bare restore and returns its milliseconds."""
    folder = host.home / "bare"
    script = Path(__file__).with_name("bare_on_host.py").read_text()
    start = 'mkdir "$1"; cd "$1"; mkfifo orders times; unshare --mount --net python3 -c "$2" >log 2>&1 &'
    host.sh(start, folder, script)

    def order(word):
        exchange = 'cd "$1"; timeout "$3" sh -c "echo $2 >orders; cat times" || cat log'
        return host.sh(exchange, folder, word, 50 * host.scale)

    yield lambda: float(order("restore"))
    order("stop")
    host.run("rm", "-r", folder)


def measure(host):
    ours, bare = [], []
    with bare_vmm(host) as restore_bare:
        for _ in range(1 + (10 if host.emulated_twice else 50)):
            elapsed, sandbox = timed(host.create)
            ours.append(elapsed)
            sandbox.kill()
            bare.append(restore_bare())
    # The first of each fills the page cache.
    return [Row("create", median(ours[1:]), median(bare[1:]), TARGET)]
