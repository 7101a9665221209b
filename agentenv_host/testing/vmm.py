"""The suite for VMM providers. It boots real guests, so it has few tests, and each is a story."""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path

import pytest
import pytest_asyncio

from agentenv_host.plugin import network
from agentenv_host.plugin.config_file import load_agent_settings
from agentenv_host.plugin.host import Host
from agentenv_host.plugin.storage import Layers
from agentenv_host.plugin.vmm import MAX_STATE_BYTES, Vmm
from agentenv_host.testing.hosts import TIMEOUT_SCALE
from agentenv_host.testing.machines import MACHINE, Guest, Machines, Memory, Saved, machines_on
from agentenv_host.testing.provider import ProviderSuite

SILENCE_S = 0.5
BALLOON_MIB = 16
MAX_LOAD_WRITES = 8
"""Pieces of 16 bytes that a load may change in the guest's memory, such as its generation id and its clock."""
_BALLOONED_PAGES = "awk '/^balloon_inflate/ {n += $2} /^balloon_deflate/ {n -= $2} END {print n}' /proc/vmstat"
_DIGESTS = "md5sum /kept /changed"


def _noise(name: str) -> str:
    return f"head -c 1048576 /dev/urandom >/{name}"


async def _differences(one: Memory, other: Memory) -> set[int]:
    return await asyncio.to_thread(one.differences_from, other)


class VmmSuite(ProviderSuite[Vmm]):
    patience_s = 120

    @pytest.fixture
    def prepared_home(self) -> Path:
        """A home that `agentenv setup` has made, whose guest kernel is borrowed. By default, this machine's."""
        return load_agent_settings().home

    @pytest_asyncio.fixture
    async def machines(self, plugin_host: Host, provider: Vmm, prepared_home: Path) -> AsyncIterator[Machines]:
        kernels = await asyncio.to_thread(lambda: list(prepared_home.glob("guest/*/kernel")))
        assert kernels, f"{prepared_home} has no guest kernel: run agentenv setup, or set AGENTENV_HOME"
        async with machines_on(plugin_host, kernels[0].parent) as self._machines:
            yield self._machines

    async def start(self, saved: Saved | None = None, *, ahead: bool = False, base: Layers = ()) -> Guest:
        return await self.in_time(self._machines.start(self._latest, saved, ahead=ahead, base=base), "the VM starts")

    async def run(self, guest: Guest, script: str) -> str:
        try:
            return await self.in_time(self._machines.run(guest, script), "the guest answers")
        except AssertionError as error:
            error.add_note(f"The VMM's last output:\n{await self._machines.console(guest)}")
            raise

    async def save(self, guest: Guest, *, previous_lost: bool = False, sparingly: bool = False) -> Saved:
        await guest.vm.freeze()
        capture = await (guest.vm.capture_sparingly if sparingly else guest.vm.capture)(previous_lost=previous_lost)
        assert len(capture.state) <= MAX_STATE_BYTES
        assert os.fstat(capture.pages.fileno()).st_size == MACHINE.memory_mib << 20
        await guest.vm.thaw()
        return await self._machines.keep(guest, capture)

    async def test_a_guest_has_its_machine_and_outlives_the_agent(
        self, machines: Machines, provider: Vmm, start_agent: Callable[[], Awaitable[Vmm]]
    ) -> None:
        guest = await self.start()
        assert "conformance=yes" in (await self.run(guest, "cat /proc/cmdline")).split()
        hardware = await self.run(guest, "nproc; cat /sys/class/net/eth0/address")
        assert hardware.split() == [str(MACHINE.cpu_count), network.GUEST_MAC]
        disks = await self.run(guest, "for d in /dev/vd?; do head -n1 $d; cat /sys/block/${d#/dev/}/ro; done")
        assert disks == "".join(f"{path}\n{read_only:d}\n" for path, read_only in MACHINE.disks())

        await guest.vm.thaw()
        await self.run(guest, "echo written | dd of=/dev/vda conv=fsync")
        await guest.vm.freeze()
        assert (await asyncio.to_thread(guest.disks[0].read_bytes)).startswith(b"written\n")
        await self._check_silence(guest)

        await guest.vm.disconnect()
        later = await start_agent()
        assert later.identity() == provider.identity()
        assert later.identity().name == later.name
        guest.vm = await self.in_time(later.attach(guest.jail, MACHINE), "a later agent attaches")
        await guest.vm.thaw()
        await self._check_balloon(guest)

        await self.run(guest, "(sleep 0.1; reboot -f) </dev/null >/dev/null 2>&1 & true")
        await self.in_time(guest.jail.process.wait(), "the VMM ends when its guest reboots")
        assert await guest.vm.ended_by_guest() in (True, None)

    async def test_clones_continue_from_their_captures(self, machines: Machines, provider: Vmm) -> None:
        original = await self.start(ahead=provider.starts_ahead)
        await self.run(original, "echo booted >/story")
        first = await self.save(original)
        await self.run(original, "echo original >>/story")

        clone = await self.start(first, ahead=provider.starts_ahead)
        if provider.starts_ahead:
            await self._check_silence(clone)
            await clone.vm.thaw()
        assert await self.run(clone, "cat /story; echo clone >>/story") == "booted\n"
        assert await self.run(original, "cat /story") == "booted\noriginal\n"
        second = await self.save(clone, sparingly=True)
        assert await self.run(await self.start(second), "cat /story") == "booted\nclone\n"

        digest = await self.run(clone, "head -c 65536 /dev/urandom >/noise; md5sum /noise")
        await clone.vm.freeze()
        (await clone.vm.capture(previous_lost=False)).pages.close()
        await clone.vm.thaw()
        third = await self.start(await self.save(clone, previous_lost=True))
        assert await self.run(third, "md5sum /noise") == digest, "the pages of a lost capture are missing"
        await self._check_balloon(third)

    async def test_a_patched_guest_has_its_snapshots_memory_and_so_have_its_captures(
        self, machines: Machines, provider: Vmm, start_agent: Callable[[], Awaitable[Vmm]]
    ) -> None:
        if not provider.patches_memory:
            pytest.skip("it does not patch memory")
        original = await self.start()
        await self.run(original, f"{_noise('kept')}; {_noise('freed')}")
        base, clone = (first := await self.save(original)).memory, await self.start(first)
        await original.vm.freeze()
        await self.run(clone, f"rm /freed; {_noise('changed')}")
        await self.save(clone)
        digests = await self.run(clone, f"{_noise('changed')}; {_DIGESTS}")
        await self._check_balloon(clone)
        saved = await self.save(clone)
        await clone.vm.freeze()

        # Between two others, so that a clock which reads the same in those reads the same in it.
        whole = () if provider.starts_ahead else saved.memory
        before = machines.memory_of(await self.start(saved, ahead=provider.starts_ahead, base=whole))
        patched = await self.start(saved, ahead=provider.starts_ahead, base=base)
        after = machines.memory_of(await self.start(saved, ahead=provider.starts_ahead, base=whole))
        assert len(await _differences(before, await machines.memory_in(saved))) <= MAX_LOAD_WRITES
        differences = await _differences(before, machines.memory_of(patched))
        assert differences == await _differences(before, after), "only what differs between any two loads may differ"

        await patched.vm.thaw()
        assert await self.run(patched, _DIGESTS) == digests
        await self._check_capture(patched, previous_lost=False)
        await patched.vm.disconnect()
        patched.vm = await (await start_agent()).attach(patched.jail, MACHINE)
        await self.run(patched, _noise("kept"))
        await self._check_capture(patched, previous_lost=True)

        # A page that it gives back loses the patch, and may then be used again.
        await self.run(patched, "rm /changed")
        await self._check_balloon(patched)
        digests = await self.run(patched, f"{_noise('changed')}; {_DIGESTS}")
        last = await self.start(await self.save(patched), base=base)
        await last.vm.thaw()
        assert await self.run(last, _DIGESTS) == digests

    async def _check_capture(self, guest: Guest, *, previous_lost: bool) -> None:
        await guest.vm.freeze()
        saved = await self._machines.keep(guest, await guest.vm.capture(previous_lost=previous_lost))
        assert not await _differences(self._machines.memory_of(guest), await self._machines.memory_in(saved))
        await guest.vm.thaw()

    async def _check_silence(self, guest: Guest) -> None:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(self._machines.run(guest, "true"), SILENCE_S * TIMEOUT_SCALE)

    async def _check_balloon(self, guest: Guest) -> None:
        async def holds(size_mib: int) -> bool:
            return int(await self.run(guest, _BALLOONED_PAGES)) == size_mib << 8

        await guest.vm.resize_balloon(BALLOON_MIB << 20)
        await self.until(lambda: holds(BALLOON_MIB), "the balloon fills")
        await guest.vm.resize_balloon(0)
        await self.until(lambda: holds(0), "the balloon empties")
