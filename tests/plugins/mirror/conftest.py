import pytest

from tests.plugins.mirror.peers import SECRET, Peer, introduce
from tests.plugins.ublk_overlaybd.conftest import blob, packed, push  # noqa: F401


@pytest.fixture
def make_peer(tmp_path):
    made = []

    def make(secret=SECRET):
        made.append(Peer(tmp_path / f"node{len(made)}", f"{len(made):08x}", secret))
        return made[-1]

    yield make
    for peer in made:
        peer.stop()


@pytest.fixture
def make_cluster(make_peer):
    def make(size):
        introduce(peers := [make_peer() for _ in range(size)])
        return peers

    return make
