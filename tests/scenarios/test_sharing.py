"""Sandboxes that have been restored from their own captures map their template's memory image."""

import pytest

from tests.scenarios.shell import run
from tests.scenarios.vmm import vmm_pid


def image_of(host, sandbox):
    return host.run("stat", "--format=%i", f"/proc/{vmm_pid(host, sandbox)}/root/vm/memory")


@pytest.mark.full_in_lab
def test_a_resumed_sandbox_and_its_child_share_their_templates_image_and_lose_nothing(host, sandbox, keeper):
    template = image_of(host, sandbox)
    for _ in range(2):
        keeper.grow(512, 64)
        sandbox.pause()
        sandbox.connect(timeout=3600)
        assert image_of(host, sandbox) == template
        keeper.verify()
    (child,) = sandbox.fork(timeout=3600)
    assert image_of(host, child) == template
    keeper.copy(child.sandbox_id).verify()


@pytest.mark.full
@pytest.mark.portable
def test_one_that_has_changed_much_maps_its_own(host, sandbox):
    template = image_of(host, sandbox)
    digest = run(sandbox, "head -c 50M /dev/urandom | tee /dev/shm/held | cksum")
    sandbox.pause()
    sandbox.connect()
    assert image_of(host, sandbox) != template
    assert run(sandbox, "cksum </dev/shm/held") == digest
