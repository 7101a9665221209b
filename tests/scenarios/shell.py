"""Short ways to ask a guest something."""

from concurrent.futures import ThreadPoolExecutor


def run(sandbox, command, **options):
    """The test's own timeout bounds the command."""
    return sandbox.commands.run(command, timeout=0, **options).stdout


def boot_mark(sandbox):
    """Where init's stack is, which each boot draws at random. The kernel's boot_id is drawn only when first read."""
    return run(sandbox, "grep stack /proc/1/maps", user="root")


def at_once(work, items):
    items = list(items)
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(work, items))
