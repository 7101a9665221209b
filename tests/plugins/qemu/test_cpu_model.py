"""`qemu.cpu`, tried on the real emulator."""

import pytest
from pydantic import ValidationError

from agentenv_host.plugin import cpu
from agentenv_host.plugin.errors import InvalidError
from agentenv_plugins.qemu.vmm import Qemu, QemuSettings

INTEL = {"vendor_id": "GenuineIntel", "cpu family": "6", "model": "85", "bogomips": "4999.98"}
AMD = {"vendor_id": "AuthenticAMD", "cpu family": "25", "model": "1", "bogomips": "5000.04"}


async def started(model):
    await (qemu := Qemu(QemuSettings(accelerator="emulated", cpu=model))).start()
    return qemu


async def test_with_a_model_emulated_hosts_differ_only_by_the_rate_of_their_counter(monkeypatch):
    def identities(qemu):
        for host in (INTEL, AMD, INTEL | {"bogomips": "6000.00"}):
            monkeypatch.setattr(cpu, "_first_processor", lambda host=host: host)
            yield qemu.identity()

    plain, named = await started(None), await started("Nehalem-v1,+rdrand")
    first, second, faster = identities(named)
    assert first == second != faster
    first, second, _ = identities(plain)
    assert first != second
    assert list(identities(named.without_cpu_template())) == list(identities(plain))


@pytest.mark.parametrize(("model", "words"), [("Pentium9", "Pentium9.*unable to find"), ("qemu64,+avx512f", "avx512f")])
async def test_one_that_the_host_cannot_provide_stops_the_agent_from_starting(model, words):
    with pytest.raises(InvalidError, match=f"cannot give guests the processor .*{words}"):
        await started(model)


@pytest.mark.parametrize("model", ["host", "max,-avx", "help", "", "-s", "Nehalem -s", "Nehalem,"])
def test_one_that_depends_on_the_host_or_is_misspelt_is_refused(model):
    with pytest.raises(ValidationError):
        QemuSettings(cpu=model)
