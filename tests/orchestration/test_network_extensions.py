"""A plugin's fields of `network` are stored with the sandbox, and shape the policy of each of its VMs."""

import json
from dataclasses import replace

import pytest

from agentenv_host.api import bodies, replies
from agentenv_host.plugin.errors import ConflictError, HostError, InvalidError
from agentenv_host.plugin.hooks import hookimpl
from agentenv_host.plugin.network import EgressPolicy
from agentenv_host.plugin.network_extension import NetworkExtension
from agentenv_host.plugin.operations import Body
from tests.orchestration.operations import Fork, Kill, Pause, Resume

MIRROR = "203.0.113.9"


class Mirror(NetworkExtension):
    name = "mirror"

    class body(Body):
        use_mirror: bool = False

    def __init__(self):
        self.attached = set()

    async def attach(self, sandbox_id, stored, egress):
        self.attached.add(sandbox_id)
        return replace(egress, policy=egress.policy.model_copy(update={"allow": (MIRROR,)}))

    async def detach(self, sandbox_id):
        self.attached.discard(sandbox_id)


class Colour(NetworkExtension):
    name, fixed = "colour", True

    class body(Body):
        cable_colour: str = "grey"


class Offering:
    def __init__(self):
        self.offers = [Mirror(), Colour()]

    @hookimpl
    def agentenv_network_extension(self):
        return self.offers


@pytest.fixture
def plugins():
    return [Offering()]


def create(sim, **network):
    body = bodies.Create.model_validate_json(json.dumps({"templateID": "base", "network": network}))
    return sim.run(sim.agent.creator.create, body.request()).id


def shown(sim, sandbox):
    detail = replies.Detail.of(sim.records()[sandbox], sim.agent.node).model_dump(by_alias=True)
    return {name: value for name, value in detail["network"].items() if name in ("useMirror", "cableColour")}


def allowed(sim, sandbox):
    return sim.host.networks[sim.vmm_of(sandbox).slot].allow


def test_hook_network_extension_owns_fields_through_forks_pauses_restarts_and_updates(sim, plugins):
    mirror, fields = plugins[0].offers[0], {"useMirror": True, "cableColour": "red"}
    parent, plain = create(sim, **fields), create(sim, cableColour=None)
    sim.do(Fork(parent, count=1))
    (child,) = sim.records().keys() - {parent, plain}
    sim.do(Pause(parent))
    assert mirror.attached == {child}
    sim.restart()
    sim.do(Resume(parent))
    assert mirror.attached == {parent, child}
    assert [(shown(sim, each), allowed(sim, each)) for each in (parent, child)] == [(fields, (MIRROR,))] * 2
    assert (shown(sim, plain), allowed(sim, plain)) == ({}, ())
    assert "network" not in sim.records()[plain].model_dump(), "the first release would refuse it"

    sim.run(sim.agent.orchestrator.set_egress, parent, EgressPolicy())
    assert (shown(sim, parent), allowed(sim, parent)) == ({"cableColour": "red"}, ())
    sim.do(Kill(child))
    assert not mirror.attached


def test_wrong_unknown_and_fixed_fields_are_refused(sim):
    with pytest.raises(InvalidError, match="network: useMirror: Input should be a valid boolean"):
        create(sim, useMirror="yes")
    with pytest.raises(InvalidError, match="useProxy is not supported"):
        create(sim, useProxy=False)
    with pytest.raises(InvalidError, match="only a create can set cableColour"):
        sim.run(sim.agent.orchestrator.set_egress, create(sim), EgressPolicy(), {"cableColour": "red"})


def test_a_start_that_fails_is_detached(sim, plugins):
    sim.calls.failing.add("network.set_policy")
    with pytest.raises(HostError):
        create(sim, useMirror=True)
    assert not plugins[0].offers[0].attached


def test_a_sandbox_whose_plugin_has_gone_is_kept_and_gets_no_vm(sim, plugins):
    sim.do(Pause(sandbox := create(sim, useMirror=True)))
    plugins[0].offers.clear()
    sim.restart()
    with pytest.raises(ConflictError, match="needs the plugin mirror"):
        sim.do(Resume(sandbox))
    assert sim.states() == {sandbox: "paused"}
