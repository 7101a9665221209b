"""The suites can fail: each class here is a built-in provider with one fault, which the named check catches."""

import asyncio
import dataclasses
import shutil
from contextlib import asynccontextmanager
from unittest import mock

import pytest

from agentenv_host.plugin.errors import GuestError
from agentenv_host.plugin.network import EgressPolicy
from agentenv_host.testing.density import DensitySuite
from agentenv_host.testing.network import NetworkingSuite, OfflineNetworkingSuite
from agentenv_host.testing.proxy import FIRST, ProxySuite
from agentenv_host.testing.storage import StorageSuite
from agentenv_plugins.balloon.controller import BalloonDensity
from agentenv_plugins.netns.networking import NamespaceNetworking
from agentenv_plugins.oci.source import OciSettings, OciSource
from agentenv_plugins.proxy import heads, relay
from agentenv_plugins.proxy.provider import HttpProxy
from agentenv_plugins.proxy.settings import ProxySettings
from agentenv_plugins.proxy.target import Target
from agentenv_plugins.ublk_overlaybd.storage import FuseStorage
from tests.conformance.faults import caught_by
from tests.conformance.offers import OciSuite

# Any kind.


@caught_by(DensitySuite, "test_making_and_checking_it_changes_nothing")
class TestChecksThatWrite(BalloonDensity):
    def checks(self):
        (self._host.home / "probe").touch()
        return ()


# Density.


@caught_by(DensitySuite, "test_finish_ends_its_tasks_and_empties_every_balloon")
class TestFinishThatDoesNotWait(BalloonDensity):
    async def finish(self):
        for task in self._rounds.values():
            task.cancel()


@caught_by(DensitySuite, "test_it_takes_memory_back_but_none_that_the_guest_needs")
class TestGreedyBalloon(BalloonDensity):
    async def _reclaim(self, tenant, under_pressure):
        await tenant.resize_balloon((await tenant.memory()).total)


@caught_by(DensitySuite, "test_guests_that_fail_or_hang_harm_no_other")
class TestErrorThatEscapes(BalloonDensity):
    async def _reclaim(self, tenant, under_pressure):
        try:
            return await super()._reclaim(tenant, under_pressure)
        except GuestError as error:
            raise RuntimeError from error


# Storage.


@caught_by(StorageSuite, "test_a_capture_holds_the_writes_before_its_switch")
class TestSwitchPutOffUntilTheSeal(FuseStorage):
    async def switch_disk(self, slot, drive):
        pass

    async def seal_disk(self, slot, drive):
        await super().switch_disk(slot, drive)
        return await super().seal_disk(slot, drive)


@pytest.mark.full
@caught_by(StorageSuite, "test_a_capture_is_whole_after_others_were_given_up")
class TestSealOfTheLastLayerAlone(FuseStorage):
    async def seal_disk(self, slot, drive):
        return (await super().seal_disk(slot, drive))[-1:]


@pytest.mark.full
@caught_by(StorageSuite, "test_what_slots_share_never_changes_and_outlasts_each_of_them")
class TestMemoryCopiedForEachSlot(FuseStorage):
    async def attach_memory(self, slot, key, layers, *, write_open):
        image = await super().attach_memory(slot, key, layers, write_open=write_open)
        return shutil.copyfile(image, self._places.layers.with_name(f"copy-{slot}"))


@pytest.mark.full
@caught_by(StorageSuite, "test_a_merged_layer_stands_in_anywhere_in_a_stack")
class TestMergeWithoutItsLowestLayer(FuseStorage):
    async def merge_layers(self, layer_id, layers):
        return await super().merge_layers(layer_id, layers[1:])


# Network.


@caught_by(NetworkingSuite, "test_a_socket_reaches_the_guest_of_its_own_slot")
class TestSocketsAllInOneSlot(NamespaceNetworking):
    def open_socket(self, slot):
        return super().open_socket(0)


@caught_by(NetworkingSuite, "test_a_socket_reaches_the_guest_of_its_own_slot")
class TestTapOfAnotherUser(NamespaceNetworking):
    async def attach(self, slot, uid):
        return await super().attach(slot, uid + 1)


@pytest.mark.full
@caught_by(NetworkingSuite, "test_there_is_no_way_out_without_a_policy")
class TestOpenFromTheStart(NamespaceNetworking):
    async def attach(self, slot, uid):
        namespace = await super().attach(slot, uid)
        await self.set_policy(slot, EgressPolicy())
        return namespace


@pytest.mark.full
@caught_by(NetworkingSuite, "test_a_new_policy_holds_for_open_connections")
class TestDenyListIgnored(NamespaceNetworking):
    async def set_policy(self, slot, policy):
        await super().set_policy(slot, policy.model_copy(update={"deny": ()}))


@caught_by(OfflineNetworkingSuite, "test_a_policy_that_asks_for_a_way_out_is_refused")
class TestOfflineWithoutAWord(NamespaceNetworking):
    async def set_policy(self, slot, policy):
        pass


# Proxy.


class Http(HttpProxy):
    """Without workers, which a patch in this process would not reach."""

    def __init__(self, host):
        super().__init__(dataclasses.replace(host, tables={"proxy": ProxySettings(workers=0)}))


class Patched(Http):
    @asynccontextmanager
    async def serving(self, router, api):
        with mock.patch.object(*self.fault):
            async with super().serving(router, api) as protocol:
                yield protocol


@caught_by(ProxySuite, "test_one_connection_reaches_the_api_and_each_guest")
class TestClaimOnEverything(Patched):
    fault = relay, "target_of", lambda request: Target(FIRST, 8000, request.path)


@caught_by(ProxySuite, "test_no_guest_sees_the_control_header_or_the_api_key")
class TestControlHeaderLetThrough(Patched):
    fault = heads, "_NOT_FOR_GUESTS", heads._NOT_FOR_PEERS


@caught_by(ProxySuite, "test_private_ports_need_their_token_before_anything_is_woken")
class TestRouteBeforeTheToken(Http):
    def serving(self, router, api):
        async def ingress(sandbox_id, real=router.ingress):
            async with router.route(sandbox_id):
                return await real(sandbox_id)

        router.ingress = ingress
        return super().serving(router, api)


@pytest.mark.full
@caught_by(ProxySuite, "test_a_stream_breaks_when_its_vm_stops", hangs=True)
class TestDeafToTheEndOfAVm(Http):
    def serving(self, router, api):
        @asynccontextmanager
        async def route(sandbox_id, real=router.route):
            async with real(sandbox_id) as found:
                yield dataclasses.replace(found, ended=asyncio.Future())

        router.route = route
        return super().serving(router, api)


# Images.


class Oci(OciSource):
    def __init__(self, host):
        super().__init__(host.settings(OciSettings), host.timeout_scale)


@caught_by(OciSuite, "test_a_pinned_reference_does_not_follow_its_tag")
class TestPinThatIsATag(Oci):
    def fetch(self, reference, credentials):
        return dataclasses.replace(super().fetch(reference, credentials), pinned=reference)


@caught_by(OciSuite, "test_a_pushed_image_is_fetched_as_it_was")
class TestLayersInReverse(Oci):
    def push_image(self, reference, config, layers):
        return super().push_image(reference, config, layers[::-1])
