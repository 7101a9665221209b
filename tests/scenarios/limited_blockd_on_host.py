"""Runs on a host: the block server, with a driver that refuses to have more devices than the first argument says.

Older kernels do that at `ublks_max`. The lab's holds only unprivileged users to it.
"""

import errno
import sys
from pathlib import Path

from agentenv_plugins.ublk_overlaybd import blockd, ublk_front
from agentenv_plugins.ublk_overlaybd._engine import lib


class LimitedDriver:
    def __getattr__(self, name):
        return getattr(lib, name)

    def ublk_add(self, control, owner):
        if len(list(Path("/dev").glob("ublkc*"))) < int(sys.argv[1]):
            return lib.ublk_add(control, owner)
        with Path(__file__).with_name("refusals").open("a") as refusals:
            refusals.write("refused\n")
        return -errno.EACCES


ublk_front.lib = LimitedDriver()
blockd.main(args=sys.argv[2:])
