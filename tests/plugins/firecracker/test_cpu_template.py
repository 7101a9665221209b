"""Which hosts can restore a guest that booted with a CPU template, and what Firecracker is told."""

import json

import pytest
from pydantic import ValidationError

from agentenv_host.plugin import cpu
from agentenv_host.plugin.errors import InvalidError
from agentenv_host.plugin.vmm import Machine
from agentenv_plugins.firecracker.release import FirecrackerSettings
from agentenv_plugins.firecracker.vmm import Firecracker

HASWELL = "sse sse2 ssse3 sse4_1 sse4_2 aes pclmulqdq xsave avx f16c avx2 fma bmi1 bmi2 movbe"
SKYLAKE = {
    "vendor_id": "GenuineIntel",
    "cpu family": "6",
    "model": "85",
    "stepping": "4",
    "flags": f"{HASWELL} adx avx512f pku",
}
CASCADE_LAKE = SKYLAKE | {"stepping": "7", "flags": SKYLAKE["flags"] + " avx512_vnni"}
ICE_LAKE = SKYLAKE | {"model": "106", "stepping": "6", "flags": CASCADE_LAKE["flags"] + " sha_ni gfni"}
MILAN = {"vendor_id": "AuthenticAMD", "cpu family": "25", "model": "1", "stepping": "1", "flags": ICE_LAKE["flags"]}

SIGNATURE = "0x1", "eax", "0bxxxx_00000000_0101_xx00_0110_0101_0100"
NO_SHA = "0x7", "ebx", "0b0" + "x" * 29
NO_VNNI_OR_GFNI = "0x7", "ecx", "0b0xx0xxxxxxxx"


def custom(*modifiers):
    leaves = [
        {"leaf": leaf, "subleaf": "0x0", "flags": 0, "modifiers": [{"register": register, "bitmap": bitmap}]}
        for leaf, register, bitmap in modifiers
    ]
    return {"cpuid_modifiers": leaves}


@pytest.fixture
def started(tmp_path, monkeypatch):
    (binary := tmp_path / "firecracker").write_text("#!/bin/sh\necho Firecracker v1.16.1\n")
    binary.chmod(0o755)

    async def started(host, template, **layout):
        monkeypatch.setattr(cpu, "_first_processor", lambda: host)
        if isinstance(template, dict):
            (path := tmp_path / "cpu.json").write_text(json.dumps(template, **layout))
            template = str(path)
        await (provider := Firecracker(FirecrackerSettings(binary=binary, cpu_template=template), tmp_path)).start()
        return provider

    return started


@pytest.mark.parametrize(
    ("template", "made_on", "restored_on", "obstacle"),
    [
        (None, CASCADE_LAKE, SKYLAKE, "stepping 7"),
        ("T2S", CASCADE_LAKE, SKYLAKE, None),
        ("T2CL", ICE_LAKE, CASCADE_LAKE, None),
        ("C3", ICE_LAKE, SKYLAKE, "with gfni, which"),
        (custom(SIGNATURE, NO_SHA, NO_VNNI_OR_GFNI), ICE_LAKE, SKYLAKE, None),
        (custom(SIGNATURE, NO_VNNI_OR_GFNI), ICE_LAKE, SKYLAKE, "with sha_ni, which"),
        (custom(SIGNATURE), SKYLAKE, ICE_LAKE, None),
        (custom(SIGNATURE), SKYLAKE, MILAN, "another identity"),
        (custom(NO_SHA, NO_VNNI_OR_GFNI), ICE_LAKE, SKYLAKE, "another identity"),
        (custom(NO_VNNI_OR_GFNI), CASCADE_LAKE, SKYLAKE, "stepping 7"),
    ],
)
async def test_a_snapshot_needs_what_its_template_has_left_visible(started, template, made_on, restored_on, obstacle):
    maker = await started(made_on, template)
    identity, needed = maker.identity(), maker.guest_processor()
    host = await started(restored_on, template, indent=2, sort_keys=True)
    found = host.processor.obstacle_to(needed) if host.identity() == identity else "another identity"
    assert obstacle in found if obstacle else found is None


async def test_each_template_has_an_identity_and_what_was_made_without_one_still_restores(started):
    plain, *others = [await started(SKYLAKE, each) for each in (None, "T2", "T2S", custom(SIGNATURE), custom())]
    assert len({each.identity() for each in (plain, *others)}) == 5
    for provider in (plain, *others):
        without = provider.without_cpu_template()
        assert (without.identity(), without.guest_processor()) == (plain.identity(), plain.processor)


@pytest.mark.parametrize("template", [None, "T2S", custom(SIGNATURE)])
async def test_a_boot_is_given_it(started, template):
    puts = dict((await started(SKYLAKE, template))._configuration(Machine(1, 128, None), ()))
    assert puts.get("/cpu-config", puts["/machine-config"].get("cpu_template")) == template


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("T2A", "is for AuthenticAMD family 25 model 1 stepping 1, and this is GenuineIntel family 6 model 85"),
        ("/nowhere/cpu.json", "cannot read the CPU template"),
        ("/dev/null", "is not a CPU template: Invalid JSON"),
        ({"cpuid": []}, "is not a CPU template: cpuid: Extra inputs"),
        (custom(("7", "ebx", "0b0")), "cpuid_modifiers.0.leaf"),
        (custom(("0x7", "ebx", "0b" + "0" * 33)), "cpuid_modifiers.0.modifiers.0.bitmap"),
        (custom(("0x7", "ebx", "0b1" + "x" * 29)), "shows guests sha_ni, which this host lacks"),
    ],
)
async def test_one_that_cannot_work_here_stops_the_agent_from_starting(started, template, words):
    with pytest.raises(InvalidError, match=words):
        await started(SKYLAKE, template)


@pytest.mark.parametrize("template", ["t2s", "None", "cpu.json", ""])
def test_a_setting_that_is_neither_a_name_nor_an_absolute_path_is_refused(template):
    with pytest.raises(ValidationError):
        FirecrackerSettings(cpu_template=template)
