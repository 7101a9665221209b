"""Which addresses a webhook may have. Nothing here sends a packet."""

import subprocess
from ipaddress import ip_address, ip_network

import pytest

from agentenv_plugins.events.destinations import is_allowed, is_public
from tests.hosts.local import inside, network_namespace

CLOSED_V4 = """
    0.0.0.0 0.1.2.3 10.0.0.1 100.64.0.1 100.100.100.200 127.0.0.1 127.9.9.9 168.63.129.16 169.254.169.254 172.31.0.1
    192.0.0.192 192.168.1.1 198.18.0.1 224.0.0.1 239.1.1.1 240.0.0.1 255.255.255.255
""".split()  # noqa: SIM905
CLOSED_V6 = "::", "::1", "fe80::1", "fe80::1%lo", "fec0::1", "fd00:ec2::254", "ff02::1", "ff0e::1", "64:ff9b:1::1"
PUBLIC_V4, PUBLIC_V6 = "11.22.33.44", "2a00:1:2::3"


def forms_of(text):
    """Mapped, compatible, translated, NAT64, 6to4 and Teredo."""
    high, low = divmod(int(ip_address(text)), 1 << 16)
    embedded = [f"{prefix}{text}" for prefix in ("::ffff:", "::", "::ffff:0:", "64:ff9b::")]
    return [text, *embedded, f"2002:{high:x}:{low:x}::1", f"2001:0:1:1::{high ^ 0xFFFF:x}:{low ^ 0xFFFF:x}"]


def test_what_is_not_public_is_closed_in_all_its_forms():
    spellings = "127.1", "2130706433", "0x7f.0.0.1", "0177.0.0.1", "localhost", ""
    closed = [*(form for each in CLOSED_V4 for form in forms_of(each)), *CLOSED_V6, *spellings]
    assert [each for each in closed if is_allowed(each, ())] == []


def test_public_addresses_are_public():
    assert all(is_public(ip_address(each)) for each in (PUBLIC_V4, PUBLIC_V6, f"64:ff9b::{PUBLIC_V4}"))


def test_the_operator_opens_exactly_the_ranges_that_it_names():
    allowed = ip_network("10.1.0.0/16"), ip_network("::1/128")
    asked = "10.1.2.3", "::ffff:10.1.2.3", "::1", "10.2.0.1", "127.0.0.1"
    assert [is_allowed(each, allowed) for each in asked] == [True, True, True, False, False]


@pytest.mark.parametrize("address", [PUBLIC_V4, PUBLIC_V6])
def test_a_public_address_is_closed_on_the_host_that_has_it(tmp_path, address):
    with network_namespace(tmp_path / "netns") as namespace:
        assert inside(namespace, lambda: is_allowed(address, ()))
        subprocess.run(["nsenter", f"--net={namespace}", "ip", "address", "add", address, "dev", "lo"], check=True)
        assert not inside(namespace, lambda: is_allowed(address, ()))
        assert inside(namespace, lambda: is_allowed(address, [ip_network(address)]))
