"""A single file, installed on a host as a plugin."""

from contextlib import contextmanager
from pathlib import Path

_LAY_OUT = """
    cd "$1"
    printf %s "$3" >"$2.py"
    mkdir "$2-1.dist-info"
    printf 'Name: %s\\nVersion: 1\\n' "$2" >"$2-1.dist-info/METADATA"
    printf '[agentenv]\\n%s = %s\\n' "$2" "$2" >"$2-1.dist-info/entry_points.txt"
"""


def lay_out(host, folder, source):
    host.sh(_LAY_OUT, folder, source.stem, source.read_text())


@contextmanager
def installed(host, source, **tables):
    """Yields the plugin's folder on the host."""
    folder = Path(host.run("mktemp", "-d").strip())
    try:
        lay_out(host, folder, source)
        with host.with_plugins(folder, **tables):
            yield folder
    finally:
        host.run("rm", "-r", folder)
