"""A guest: a few pages of memory, and the disks that it has mounted. It refuses what would hang or corrupt Linux."""

import dataclasses
import pickle

from agentenv_host.plugin.errors import InvalidError
from tests.orchestration.in_memory.blocks import PAGES, Image

BOOTED_MEMORY = tuple(range(1 << 50, (1 << 50) + PAGES))
"""Not zeros, which a capture would also hold if it had lost the layer under it."""
ROOT = 0
NOT_A_FILESYSTEM = 1 << 60
"""A disk that begins with it cannot be mounted."""
KERNEL, FIRST_KERNEL = "envd mounts the root disk", "the init script mounts the root disk"


class Guest:
    def __init__(self, host, machine, disks):
        """`disks` are the devices that are not empty, by number. Call `boot` or `restore` next."""
        self._require = host.require
        self._hardware = dataclasses.replace(machine, empty=())
        self._disks = disks
        self.is_frozen = True
        self.balloon_bytes = 0
        self.identity = None
        self.is_busy = False

    def boot(self, kernel):
        self.kernel, self.was_booted = kernel, True
        self.memory, self.dirty = list(BOOTED_MEMORY), set(range(PAGES))
        self._mounts = {ROOT: "/"} if kernel == FIRST_KERNEL else {}
        self.notice_root_size()

    def state(self):
        return pickle.dumps((self._hardware, self.kernel, self.memory, self.root_mib, self._mounts, self.mounted()))

    def restore(self, state, memory):
        hardware, self.kernel, self.memory, self.root_mib, self._mounts, mounted = pickle.loads(state)
        self.was_booted, self.dirty = False, set()
        self._require(hardware == self._hardware, f"a guest of {hardware} is restored on {self._hardware}")
        self._require(list(memory) == self.memory, f"the memory {memory} is not the one captured, {self.memory}")
        self._require(
            self._mounts.keys() <= self._disks.keys() and self.mounted() == mounted,
            "a disk has changed under its mounted filesystem",
        )

    @property
    def has_all_its_disks(self):
        return self._mounts.keys() == self._disks.keys() and self.root_mib == self._disks[ROOT].mib

    def notice_root_size(self):
        self.root_mib = self._disks[ROOT].mib

    def greet(self, identity, disks):
        if disks and self.kernel != FIRST_KERNEL:
            self._require(disks.root_mib == self.root_mib, "the guest waits for a root size that it is never told")
            if ROOT not in self._mounts:
                self._mount(ROOT, "/", read_only=False)
            self.mount_drives(disks.drives)
        is_to_be_shared = self.was_booted and not self._mounts
        self._require(self.has_all_its_disks or is_to_be_shared, "a guest is greeted without its disks")
        self.identity = identity

    def mount_drives(self, drives):
        for number, drive in drives.items():
            self._mount(number, drive.mount_path, read_only=drive.read_only)

    def _mount(self, number, path, *, read_only):
        self._require(number in self._disks.keys() - self._mounts.keys(), f"device {number} is empty or mounted")
        self._require(self._disks[number].writable != read_only, f"device {number} is of the wrong kind for {path}")
        if self._disks[number].values()[0] == NOT_A_FILESYSTEM:
            raise InvalidError(f"cannot mount the disk for {path}")
        self._mounts[number] = path

    def mounted(self):
        """The path of each, whether it is read-only, and what it holds, in the order of their mounting."""
        return tuple((path, not self._disks[n].writable, self._disks[n].values()) for n, path in self._mounts.items())

    def write(self, page, value):
        """To that page of its memory and that block of its root disk. Each writable drive gets a value of its own."""
        assert self.has_all_its_disks
        assert not self.is_frozen
        self.memory[page] = value
        self.dirty.add(page)
        for number, disk in self._disks.items():
            if disk.writable:
                disk.write(Image.of_values(PAGES, {page: value + (number << 32)}))
