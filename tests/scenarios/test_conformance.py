"""The built-in providers that need a VM, or the production stack, pass their conformance suites."""

import base64
import io
import re
import zipfile
from importlib.metadata import distribution

import pytest

from agentenv_host.plugin.memory_patch import MemoryPatch
from agentenv_host.plugin.vmm import Capture
from agentenv_host.testing.vmm import VmmSuite
from agentenv_plugins.qemu.vmm import Qemu, QemuSettings
from tests.conformance.faults import caught_by
from tests.conformance.offers import offered
from tests.hosts.host import REPOSITORY

# All are pure Python. The rest of what pytest needs, the agent needs too.
PYTEST = ("pytest", "pytest-asyncio", "iniconfig", "packaging")
ARGUMENT_BYTES = 100_000
# One at a time, since together they would outlast a command in the lab.
FIRECRACKER_TESTS = [f"TestFirecracker::{name}" for name in dir(VmmSuite) if name.startswith("test_")]


@pytest.mark.portable
@pytest.mark.full
class PortableSuite(VmmSuite):
    @pytest.fixture
    def prepared_home(self, host):
        return host.home


class TestQemu(PortableSuite):
    @pytest.fixture
    def make_provider(self):
        return offered("vmm", "qemu")


class FaultyQemu(Qemu):
    def __init__(self, host):
        super().__init__(host.settings(QemuSettings))


@caught_by(PortableSuite, "test_a_guest_has_its_machine_and_outlives_the_agent")
class TestFreezeThatDoesNothing(FaultyQemu):
    async def attach(self, jail, machine):
        vm = await super().attach(jail, machine)
        vm.freeze = vm.thaw
        return vm


@caught_by(PortableSuite, "test_clones_continue_from_their_captures")
class TestCaptureOfACloneThatIsItsOrigin(FaultyQemu):
    async def restore(self, jail, machine, state):
        async def capture(*, previous_lost):
            (pages := jail.scratch_file()).truncate(machine.memory_mib << 20)
            return Capture(state, pages)

        vm = await super().restore(jail, machine, state)
        vm.capture = capture
        return vm


@caught_by(PortableSuite, "test_a_patched_guest_has_its_snapshots_memory_and_so_have_its_captures")
class TestPatchWithOneWrongBit(FaultyQemu):
    async def load_patched(self, jail, machine, state, patch):
        wrong = patch.data[:-1] + bytes(byte ^ 1 for byte in patch.data[-1:])
        await super().load_patched(jail, machine, state, MemoryPatch(patch.ranges, wrong))


@pytest.fixture(scope="module")
def folder(host):
    """On the host. It holds the suites to run, and pytest, which the lab lacks."""
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(REPOSITORY / "tests/conformance/production_stack.py", "test_stack.py")
        for file in (file for name in PYTEST for file in distribution(name).files):
            if file.suffix != ".pyc" and ".." not in file.parts:
                archive.write(file.locate(), file)
    text, folder = base64.b64encode(content.getvalue()).decode(), host.run("mktemp", "-d", "-p", "/var/tmp").strip()
    for start in range(0, len(text), ARGUMENT_BYTES):
        host.sh('printf %s "$2" | base64 -d >>"$1/all.zip"', folder, text[start : start + ARGUMENT_BYTES])
    host.sh('cd "$1"; python3 -m zipfile -e all.zip .', folder)
    yield folder
    host.run("rm", "-rf", "--one-file-system", folder)


@pytest.mark.production
@pytest.mark.full
@pytest.mark.parametrize("suite", [pytest.param("TestUblk", marks=pytest.mark.ublk), *FIRECRACKER_TESTS])
def test_the_production_providers_conform(host, folder, suite, record_property):
    script = 'cd "$1"; AGENTENV_TIMEOUT_SCALE=$2 python3 -m pytest -q --tb=short --basetemp=scratch test_stack.py::"$3"'
    summary = host.sh(script, folder, host.scale, suite).splitlines()[-1]
    assert re.match(r"\d+ passed in ", summary)
    record_property("on the host", summary)
