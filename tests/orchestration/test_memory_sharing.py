"""Which VMs map one memory image. The in-memory VMM refuses to restore any memory but the one that was captured."""

import pytest

from agentenv_host.snapshots.compaction import MAX_DEPTH
from tests.orchestration.contents import contents_of, write
from tests.orchestration.in_memory.blocks import BLOCK_BYTES, PAGES
from tests.orchestration.in_memory.guest import FIRST_KERNEL
from tests.orchestration.in_memory.vmm import InMemoryVmm
from tests.orchestration.operations import Create, Fork, Hibernate, Kill, Pause, Request, Resume, RollBack, Snapshot


def image_of(sim, sandbox_id):
    return sim.vmm_of(sandbox_id).memory_image


def pause_and_resume(sim, sandbox_id, times=1):
    for _ in range(times):
        contents = write(sim, sandbox_id)
        sim.do(Pause(sandbox_id))
        sim.do(Resume(sandbox_id))
        assert contents_of(sim, sandbox_id) == contents


@pytest.fixture(params=["the shared guest", "its own capture", "a snapshot"])
def template(sim, request):
    if request.param == "a snapshot":
        write(sim, original := sim.do(Create()))
        sim.do(Snapshot(original))
        sim.do(Kill(original))
        return "saved"
    sim.prepare(own_capture=request.param == "its own capture")
    return "base"


@pytest.fixture
def pair(sim, template):
    """Two clones. The second is left alone."""
    return sim.do(Create(template)), sim.do(Create(template))


def test_a_sandbox_keeps_its_templates_image_through_all_that_restores_it(sim, pair):
    used, idle = pair
    pause_and_resume(sim, used, 2)
    assert image_of(sim, used) is image_of(sim, idle)

    contents = write(sim, used)
    sim.do(Snapshot(used, "checkpoint"))
    write(sim, used)
    sim.do(Hibernate(used))
    sim.do(Request(used))
    assert image_of(sim, used) is image_of(sim, idle)

    sim.do(RollBack(used, "checkpoint"))
    assert (image_of(sim, used), contents_of(sim, used)) == (image_of(sim, idle), contents)


@pytest.mark.parametrize("pauses_before", [0, 1])
def test_and_after_it_was_adopted(sim, pair, pauses_before):
    used, idle = pair
    pause_and_resume(sim, used, pauses_before)
    sim.restart()
    pause_and_resume(sim, used, 2)
    assert image_of(sim, used) is image_of(sim, idle)


def test_and_after_compaction(sim, pair):
    used, idle = pair
    for _ in range(2):
        pause_and_resume(sim, used, MAX_DEPTH + 1)
        sim.wait(5)
    assert len(memory_of(sim, used).layers) <= MAX_DEPTH + 1
    pause_and_resume(sim, used)
    assert image_of(sim, used) is image_of(sim, idle)


def memory_of(sim, sandbox_id):
    return sim.run(sim.agent.catalog.peek, sim.records()[sandbox_id].memory_snapshot_id).memory


def test_the_children_of_narrow_forks_share_their_templates_image_and_keep_it(sim, pair):
    children = []
    for parent in pair:
        contents = write(sim, parent)
        children += sim.do(Fork(parent, 2))
        assert contents_of(sim, children[-1]) == contents
    pause_and_resume(sim, children[0])
    assert {image_of(sim, each) for each in children} == {image_of(sim, pair[0])}


def test_those_of_a_wide_fork_share_its_image_and_keep_that(sim, sandbox):
    sim.configure("sandboxes", max_memory_patch_mib=1)
    for page in range(PAGES):
        write(sim, sandbox, page)
    children = sim.do(Fork(sandbox, (1 << 20) // (PAGES * BLOCK_BYTES) + 1))
    pause_and_resume(sim, children[0])
    (image,) = {image_of(sim, each) for each in children}
    assert image is not image_of(sim, sandbox)


def test_a_snapshot_that_any_number_may_start_from_is_mapped_whole(sim, sandbox):
    other = sim.do(Create())
    sim.do(Pause(sandbox))
    sim.do(Snapshot(sandbox))
    sim.do(RollBack(rolled_back := sim.do(Create())))
    (image,) = {image_of(sim, each) for each in (*sim.do(Fork(sandbox, 1)), sim.do(Create("saved")), rolled_back)}
    assert image is not image_of(sim, other)


@pytest.mark.parametrize("cause", ["the setting", "the VMM"])
def test_no_patch_is_read_where_it_is_off(sim, sandbox, cause, monkeypatch):
    if cause == "the setting":
        sim.configure("sandboxes", max_memory_patch_mib=0)
    else:
        monkeypatch.setattr(InMemoryVmm, "patches_memory", False)
    pause_and_resume(sim, sandbox)
    assert not sim.calls.count("storage.read_patch")


def test_a_capture_of_the_first_releases_guest_has_no_field_that_release_would_refuse(sim):
    sim.install_guest(FIRST_KERNEL)
    pause_and_resume(sim, sandbox_id := sim.do(Create()), 2)
    assert "base_id" not in memory_of(sim, sandbox_id).model_dump()
