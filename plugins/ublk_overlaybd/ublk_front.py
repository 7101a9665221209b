"""Adds, recovers and deletes ublk devices. Calls about different devices may overlap."""

import errno
import os
import time
from collections.abc import Collection
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pyudev

from agentenv_host.plugin.errors import HOST_IS_FULL, CapacityError, HostError
from agentenv_plugins.ublk_overlaybd._engine import ffi, lib
from agentenv_plugins.ublk_overlaybd.engine import Disk, check
from agentenv_plugins.ublk_overlaybd.protocol import UBLK_CONTROL

CONTROL_TIMEOUT_S = 30
_OWNER_PREFIX = int.from_bytes(b"aenv") << 32


class UblkFront:
    def __init__(self, tag: str, timeout_scale: float) -> None:
        self._owner = _OWNER_PREFIX | int(tag, 16)
        self._timeout_s = CONTROL_TIMEOUT_S * timeout_scale
        fd = os.open(UBLK_CONTROL, os.O_RDWR)
        self._control = ffi.new("struct ublk_control *", (fd, int(self._timeout_s * 1000)))
        self._queues: dict[int, tuple[int, Any]] = {}
        check(lib.ublk_serve())

    def add(self, disk: Disk, *, writable: bool) -> int:
        """Returns the device's number."""
        number: int = lib.ublk_add(self._control, self._owner)
        if number == -errno.EACCES:
            raise CapacityError(
                f"{HOST_IS_FULL}: all of the kernel's ublk devices are in use",
                hint="raise /sys/module/ublk_drv/parameters/ublks_max",
            )
        check(number)
        with ExitStack() as undo:
            undo.callback(self.remove, number)
            self._attach(number, disk)
            check(lib.ublk_start(self._control, number, disk.size, writable))
            undo.pop_all()
        return number

    def recover(self, number: int, disk: Disk) -> None:
        """Serve a device whose server died."""
        deadline = time.monotonic() + self._timeout_s
        # The kernel quiesces the device in the background, and sends no event when it is done.
        while (result := lib.ublk_begin_recovery(self._control, number)) == -errno.EBUSY:
            if time.monotonic() > deadline:
                raise HostError(f"ublk device {number} is still held by another server")
            time.sleep(0.01)
        check(result)
        self._attach(number, disk)
        check(lib.ublk_end_recovery(self._control, number))

    def remove(self, number: int) -> None:
        check(lib.ublk_stop(self._control, number))
        if number in self._queues:
            fd, queue = self._queues.pop(number)
            lib.ublk_detach(queue)
            os.close(fd)
        check(lib.ublk_delete(self._control, number))

    def orphans(self, known: Collection[int]) -> list[int]:
        """The devices that belong to this home but are not in `known`."""
        numbers = (int(device.sys_number) for device in pyudev.Context().list_devices(subsystem="ublk-char"))
        owner = ffi.new("uint64_t *")
        return [
            number
            for number in numbers
            if number not in known and lib.ublk_owner(self._control, number, owner) == 0 and owner[0] == self._owner
        ]

    def node(self, number: int) -> Path:
        return _node("block", f"ublkb{number}")

    def _attach(self, number: int, disk: Disk) -> None:
        with ExitStack() as undo:
            fd = os.open(_node("ublk-char", f"ublkc{number}"), os.O_RDWR)
            undo.callback(os.close, fd)
            queue = ffi.new("struct ublk_queue **")
            check(lib.ublk_attach(fd, disk.native, queue))
            undo.pop_all()
        self._queues[number] = fd, queue[0]


def _node(subsystem: str, name: str) -> Path:
    """The kernel makes a node before it answers the command that adds it, so there is nothing to wait for.

    A udev context is not safe between threads, hence a new one each time.
    """
    return Path(pyudev.Devices.from_name(pyudev.Context(), subsystem, name).device_node)
