"""Other people's plugins rely on agentenv_host.plugin, so no change to it goes unseen."""

from tests.plugin.api_listing import PINNED, listing


def test_nothing_has_been_removed_or_changed():
    assert set(PINNED.read_text().splitlines()) - set(listing()) == set(), "that would break plugins"


def test_every_addition_is_pinned():
    advice = "raise API_VERSION once in each release that adds, and run python -m tests.plugin.api_listing"
    assert listing() == PINNED.read_text().splitlines(), advice
