import signal

import pytest

from agentenv_host.plugin.storage import DiskFault
from agentenv_host.plugin.supervisor import Exit
from agentenv_host.vm.exit_reason import exit_reason


@pytest.mark.parametrize(
    ("exit", "by_guest", "reason", "after_a_disk_fault"),
    [
        (Exit("status", 0), None, "guest_crash", "io_error"),
        (Exit("status", 0), True, "guest_crash", "io_error"),
        (Exit("unknown"), True, "guest_crash", "io_error"),
        (Exit("status", 0), False, "stopped", "stopped"),
        (Exit("unknown"), None, "vmm_failure", "io_error"),
        (Exit("status", 1), True, "vmm_failure", "io_error"),
        (Exit("signal", signal.SIGBUS), None, "vmm_failure", "io_error"),
        (Exit("signal", signal.SIGKILL), None, "stopped", "stopped"),
        (Exit("stopped"), None, "stopped", "stopped"),
        (Exit("out of memory"), None, "host_oom", "host_oom"),
    ],
)
def test_the_guest_is_blamed_only_on_evidence(exit, by_guest, reason, after_a_disk_fault):
    alone, with_fault = (
        exit_reason(exit, by_guest, None),
        exit_reason(exit, by_guest, DiskFault("no space", fatal=False)),
    )
    assert (alone.reason, alone.host_fault) == (reason, reason != "guest_crash")
    assert (with_fault.reason, with_fault.host_fault, with_fault.io_error) == (after_a_disk_fault, True, "no space")
