"""A host whose disk is full, or refuses writes."""

from contextlib import contextmanager

_FILL = """
    [ "$(stat -fc '%b * %S' "$1" | xargs expr)" -lt $((32 << 30)) ]  # never fill a disk that is not the test's own
    fallocate -l "$2"M "$1/gap"
    fallocate -l 32G "$1/filler" || :
    cat /dev/zero >"$1/crumbs" || :
    [ "$2" = 1 ] || rm "$1/gap"
"""


@contextmanager
def filled(host, *, leaving_mib):
    host.spares()  # or a slot that is being cleared would make room again
    host.sh(_FILL, host.home, leaving_mib or 1)
    try:
        yield "No space left"
    finally:
        host.sh('rm -f "$1"/{gap,filler,crumbs}; sync', host.home)


@contextmanager
def refusing_new_layers(host):
    host.run("chattr", "+i", host.home / "layers")
    try:
        yield "Operation not permitted"
    finally:
        host.run("chattr", "-i", host.home / "layers")
