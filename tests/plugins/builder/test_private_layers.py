"""An image that claims a layer's digest gets the converted layer only if its team could have had the bytes."""

from types import SimpleNamespace

import pytest

from agentenv_host.plugin.callers import Caller, acting_as
from agentenv_host.plugin.images import TAR, ImageLayer
from agentenv_host.plugin.storage import Layer
from agentenv_plugins.builder.conversion import Converter


@pytest.mark.parametrize("first_team", ["default", "red"])
@pytest.mark.parametrize("second_team", ["default", "red", "blue"])
@pytest.mark.parametrize("first_is_shared", [False, True])
@pytest.mark.parametrize("second_is_shared", [False, True])
async def test_who_finds_a_layer(tmp_path, first_team, second_team, first_is_shared, second_is_shared):
    async def known_layer(key):
        return known.get(key)

    async def remember_layer(key, layer):
        known[key] = layer

    async def unpack(below, tars, lease, diff_id):
        return Layer(f"made {len(known)}", 1)

    async def add(team, shared):
        with acting_as(Caller(team)):
            return await converter.add(
                (Layer("empty", 1),), ImageLayer(None, TAR, "sha256:0"), (), lease, shared=shared
            )

    known, lease = {}, SimpleNamespace(known_layer=known_layer, remember_layer=remember_layer)
    converter = Converter(SimpleNamespace(vms=None, storage=None, filesystem=None), tmp_path, 1)
    converter._unpack = unpack
    is_found = await add(first_team, first_is_shared) == await add(second_team, second_is_shared)
    # A pull that other teams may reuse must not take in a private layer. The default team's may be from before teams.
    is_own = first_team == second_team and (not second_is_shared or first_team == "default")
    assert is_found == (first_is_shared or is_own)
