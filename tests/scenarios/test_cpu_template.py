"""A CPU template hides instruction sets from the guests that boot with it, and their snapshots need it."""

import json
from contextlib import contextmanager

import pytest

from tests.hosts.lab_image import CONFIG
from tests.scenarios.shell import run

pytestmark = pytest.mark.full

TEMPLATE = "/var/tmp/cpu.json"
_LEAF_1 = {"eax": "0bxxxx_00001000_0011_xx00_1111_0001_0000", "ecx": "0b0" + "x" * 20}
_MODIFIERS = [{"register": register, "bitmap": bitmap} for register, bitmap in _LEAF_1.items()]
MODEL_49_WITHOUT_SSE4_2 = {"cpuid_modifiers": [{"leaf": "0x1", "subleaf": "0x0", "flags": 0, "modifiers": _MODIFIERS}]}


@contextmanager
def with_firecrackers(host):
    usual = host.run("cat", CONFIG)
    host.sh('printf %s "$1" >"$2"', json.dumps(MODEL_49_WITHOUT_SSE4_2), TEMPLATE)
    host.sh(
        'printf %s "$1" >"$2"', usual.replace("[firecracker]", f'[firecracker]\ncpu_template = "{TEMPLATE}"'), CONFIG
    )
    try:
        host.restart_agent()
        yield
    finally:
        host.sh('printf %s "$1" >"$2"; rm "$3"', usual, CONFIG, TEMPLATE)
        host.restart_agent()


def with_qemus(host):
    return host.configured(qemu={"cpu": "qemu64,model=49,+ssse3,+sse4.1,+popcnt,+rdrand,+arat"})


def processor_of(sandbox):
    """Its model, and whether it has SSE 4.2."""
    lines = run(sandbox, "cat /proc/cpuinfo").splitlines()
    fields = {name.strip(): value for name, _, value in (line.partition(":") for line in lines)}
    return int(fields["model"]), "sse4_2" in fields["flags"].split()


@pytest.mark.parametrize(
    "template",
    [pytest.param(with_firecrackers, marks=pytest.mark.lab), pytest.param(with_qemus, marks=pytest.mark.portable)],
)
def test_new_guests_get_it_and_older_ones_resume_as_they_were(host, sandbox, template):
    plain = processor_of(sandbox)
    assert plain[0] != 49
    assert plain[1]
    sandbox.pause()
    with template(host):
        reply = host.api("POST", "/sandboxes-cold", {"image": "base", "timeout": 3600}).raise_for_status()
        booted = host.connect(reply.json()["sandboxID"])
        run(booted, "echo kept >/dev/shm/note")
        booted.pause()
        booted.connect(timeout=3600)
        assert (processor_of(booted), run(booted, "cat /dev/shm/note")) == ((49, False), "kept\n")
        booted.pause()
        assert processor_of(sandbox.connect(timeout=3600)) == plain
        sandbox.pause()

    refusal = host.api("POST", f"/sandboxes/{booted.sandbox_id}/resume", {"timeout": 3600})
    assert (refusal.status_code, "was made on the processor" in refusal.text) == (409, True)
    assert processor_of(sandbox.connect(timeout=3600)) == plain
