"""Runs on a host, and does to its ublk driver what the first argument names. It deletes only devices that it added."""

import errno
import os
import signal
import sys
import time
from pathlib import Path


def _driver(timeout_s):
    from agentenv_plugins.ublk_overlaybd._engine import ffi, lib  # slow in the lab, and not all orders need it

    return lib, ffi.new("struct ublk_control *", (os.open("/dev/ublk-control", os.O_RDWR), int(timeout_s * 1000)))


def take_up_to(total):
    """Prints the numbers of the devices that it adds."""
    lib, control = _driver(60)
    for _ in range(int(total) - len(list(Path("/dev").glob("ublkc*")))):
        number = lib.ublk_add(control, 0)
        assert number >= 0
        print(number)


def give_back(*numbers):
    lib, control = _driver(60)
    for number in numbers:
        assert lib.ublk_delete(control, int(number)) == 0


def start_unserved(timeout_s):
    """The kernel answers a start only once a server is waiting for requests, which none will be."""
    lib, control = _driver(float(timeout_s))
    number = lib.ublk_add(control, 0)
    assert number >= 0
    print(errno.errorcode.get(-lib.ublk_start(control, number, 1 << 20, False)))
    give_back(number)


def await_disk(ready_path, scale, *doomed_pids):
    """Ends as the node of a new disk appears. The file at `ready_path` exists while it is watching."""

    def disks():
        return {name for name in os.listdir("/dev") if name.startswith("ublkb")}

    before, deadline = disks(), time.monotonic() + 30 * float(scale)
    Path(ready_path).touch()
    while not (new := disks() - before) and time.monotonic() < deadline:
        time.sleep(0.0005 * float(scale))
    for pid in doomed_pids if new else ():
        os.kill(int(pid), signal.SIGKILL)
    Path(ready_path).unlink()
    assert new, "no disk appeared"


globals()[sys.argv[1]](*sys.argv[2:])
