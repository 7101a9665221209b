"""What entries, policies and settings mean."""

from ipaddress import IPv4Address, IPv4Network

import dns.name
import pytest
from pydantic import ValidationError

from agentenv_host.plugin.network import EgressPolicy, parse_destination
from agentenv_plugins.netns.policy import Policy
from agentenv_plugins.netns.settings import NetnsSettings


@pytest.mark.parametrize(
    ("entry", "meaning"),
    [
        ("203.0.113.7", IPv4Network("203.0.113.7/32")),
        ("203.0.113.7/24", IPv4Network("203.0.113.0/24")),
        ("Files.Example.TEST.", "files.example.test"),
        ("*.test", "*.test"),
    ],
)
def test_an_entry_is_a_range_or_a_name(entry, meaning):
    assert parse_destination(entry) == meaning


@pytest.mark.parametrize(
    "entry",
    [
        *("", "*", "a.*.test", "*a.test", "a..test", "a.test\n", "a.test:443", "https://a.test", "bücher.test"),
        *("203.0.113", "203.0.113.256", "203.0.113.0/33", "2001:db8::/32", "a" * 64 + ".test", "a." * 126 + "test"),
    ],
)
def test_any_other_entry_is_refused(entry):
    with pytest.raises(ValidationError, match="is not an IPv4 address"):
        EgressPolicy(allow=(entry,))


@pytest.mark.parametrize(
    ("policy", "resolved", "refused"),
    [
        ({"allow": ["a.test"], "internet_access": False}, "A.Test", "www.a.test"),
        ({"allow": ["*.a.test"], "internet_access": False}, "x.y.a.test", "a.test"),
        ({"allow": ["*.a.test"], "internet_access": False}, "x.a.test", r"x\.a.test"),
        ({"allow": ["*.a.test"], "internet_access": False}, "x.a.test", "xa.test"),
        ({"allow": ["a.test", "203.0.113.0/24"], "deny": ["0.0.0.0/1", "128.0.0.0/1"]}, "a.test", "b.test"),
        ({"allow": ["x.a.test"], "deny": ["*.a.test"]}, "x.a.test", "y.a.test"),
        ({"deny": ["a.test", "203.0.113.0/24"]}, "b.test", "a.test"),
    ],
)
def test_which_names_resolve(policy, resolved, refused):
    resolves = Policy.of(EgressPolicy(**policy)).resolves
    assert (resolves(dns.name.from_text(resolved)), resolves(dns.name.from_text(refused))) == (True, False)


def test_opening_a_private_range_opens_nothing_beside_it():
    closed = NetnsSettings(open_private_ranges=["10.77.1.0/24", "192.168.0.0/16"]).closed_ranges()
    addresses = ["10.77.0.255", "10.77.1.0", "10.77.1.255", "10.77.2.0", "192.168.3.4", "172.16.0.1", "240.0.0.1"]
    still_open = [each for each in addresses if not any(IPv4Address(each) in block for block in closed)]
    assert still_open == ["10.77.1.0", "10.77.1.255", "192.168.3.4"]


@pytest.mark.parametrize("opened", ["169.254.77.0/24", "0.0.0.0/0"])
def test_only_private_ranges_can_be_opened(opened):
    with pytest.raises(ValidationError, match="is not within"):
        NetnsSettings(open_private_ranges=[opened])
