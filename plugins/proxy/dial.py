"""Opens connections to guests. Only the agent does, so that no worker can reach a later guest of the same slot."""

import errno
import os
import socket

from agentenv_host.plugin.network import GUEST_ADDRESS
from agentenv_host.plugin.proxy import Route


def dial(route: Route, port: int) -> socket.socket:
    """Returns a socket that has begun to connect."""
    if route.ended.done():
        raise OSError(errno.EHOSTDOWN, "the VM has stopped")
    connection = route.open_socket()
    connection.setblocking(False)
    if (error := connection.connect_ex((GUEST_ADDRESS, port))) not in (0, errno.EINPROGRESS):
        connection.close()
        raise OSError(error, os.strerror(error))
    return connection
