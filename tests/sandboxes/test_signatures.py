"""Anyone can send a signed URL, so the work of finding its sandbox is bounded."""

import base64
import hashlib
from types import SimpleNamespace

import pytest

from agentenv_host.plugin.errors import CapacityError
from agentenv_host.sandboxes import signatures
from agentenv_host.sandboxes.signatures import SignatureSearch

SANDBOXES = 100
HASHES_PER_S = 800
"""So a search that finds nothing costs an eighth of a second."""


class Tokens:
    """Counts how many are read, since each one that is read is hashed."""

    def __init__(self):
        self.read = 0

    def __iter__(self):
        for number in range(SANDBOXES):
            self.read += 1
            yield f"sandbox{number}", f"token{number}"


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    clock = SimpleNamespace(now=1000, monotonic=lambda: clock.now)
    monkeypatch.setattr(signatures, "time", clock)
    monkeypatch.setattr(signatures, "WASTED_HASHES_PER_S", HASHES_PER_S)
    return clock


def signed(token, operation="read", expiry=None):
    """As E2B's SDKs sign it."""
    text = f"notes:{operation}:user:{token}" + (f":{expiry}" if expiry else "")
    signature = base64.b64encode(hashlib.sha256(text.encode()).digest()).decode().rstrip("=").replace("+", "%2B")
    url = f"/files?path=notes&username=user&signature=v1_{signature}"
    return f"{url}&signature_expiration={expiry}" if expiry else url


def searches_allowed(search, tokens, url):
    """Of a hundred that come at once."""
    for count in range(100):
        try:
            assert search.find(tokens, "GET", url) is None
        except CapacityError:
            return count
    return 100


@pytest.mark.parametrize(("method", "operation"), [("GET", "read"), ("HEAD", "read"), ("POST", "write")])
@pytest.mark.parametrize("expiry", [None, 1_800_000_000])
def test_a_signature_leads_to_the_sandbox_whose_token_made_it(method, operation, expiry):
    tokens = Tokens()
    assert SignatureSearch().find(tokens, method, signed("token41", operation, expiry)) == "sandbox41"
    assert tokens.read == 42


@pytest.mark.parametrize("signature", ["x", "", "v1_", "v1_" + "A" * 42, "v1_" + "A" * 44, "v2_" + "A" * 43])
def test_a_malformed_signature_hashes_nothing_and_spends_none_of_the_budget(signature):
    search, tokens = SignatureSearch(), Tokens()
    assert (searches_allowed(search, tokens, f"/files?signature={signature}"), tokens.read) == (100, 0)
    assert search.find(tokens, "GET", signed("token0")) == "sandbox0"


def test_wrong_signatures_get_a_seconds_hashes_at_once_and_then_no_more_than_the_rate(clock):
    search, tokens = SignatureSearch(), Tokens()
    assert searches_allowed(search, tokens, signed("wrong")) == 9
    assert tokens.read == HASHES_PER_S + SANDBOXES
    for _ in range(3):
        clock.now += 0.5
        tokens.read = 0
        assert (searches_allowed(search, tokens, signed("wrong")), tokens.read) == (4, HASHES_PER_S / 2)


def test_a_quiet_hour_saves_up_no_more_than_that(clock):
    search = SignatureSearch()
    at_first = searches_allowed(search, Tokens(), signed("wrong"))
    clock.now += 3600
    assert searches_allowed(search, Tokens(), signed("wrong")) == at_first


def test_a_long_expiry_costs_as_much_more_as_it_takes_to_hash():
    assert searches_allowed(SignatureSearch(), Tokens(), signed("wrong", expiry="9" * 1000)) == 1


def test_right_signatures_spend_none_of_the_budget():
    search = SignatureSearch()
    assert {search.find(Tokens(), "GET", signed("token99")) for _ in range(100)} == {"sandbox99"}
