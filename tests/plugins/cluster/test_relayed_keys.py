"""An Idempotency-Key means the same on the node that a request is relayed to."""

import pytest

from agentenv_plugins.cluster.peers import relayed_key


@pytest.mark.parametrize("key", ["run-7", "Run 7:a=b,%41", ":" * 255, "x" * 256])
def test_a_printable_key_is_relayed_as_it_came(key):
    assert relayed_key([key]) == key


@pytest.mark.parametrize("given", [[""], ["\u00e9"], ["\udcff"], ["a\tb"], ["one", "two"]])
def test_any_other_stays_invalid(given):
    assert relayed_key(given) == ""
