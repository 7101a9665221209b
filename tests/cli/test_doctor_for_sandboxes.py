"""`agentenv doctor --sandboxes`, on limits that the test makes up."""

import re

import pytest

from agentenv_host.cli import installation
from agentenv_host.cli.diagnosis import agent_checks
from agentenv_host.plugin import limits, linux
from agentenv_host.plugin.provider import Demand
from agentenv_host.state.config import CapacitySettings, SandboxSettings
from agentenv_plugins.firecracker.limits import mappings_check
from agentenv_plugins.netns import limits as network
from agentenv_plugins.netns.settings import NetnsSettings
from agentenv_plugins.ublk_overlaybd import limits as storage

MAPS, CONNTRACK, NEIGHBOURS = "vm.max_map_count", "net.netfilter.nf_conntrack_max", "net.ipv4.neigh.default.gc_thresh3"
STOCK = {MAPS: 65530, CONNTRACK: 262144, NEIGHBOURS: 1024, "ublks_max": 64, "files": 4096}
SYSTEMDS_FILES = 524288
"""The hard limit of a unit that sets none."""


@pytest.fixture
def unmet(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "SYSCTLS", tmp_path)
    monkeypatch.setattr(storage, "UBLKS_MAX", tmp_path / "ublks_max")

    def checks(sandboxes, values, kernel=(6, 12)):
        monkeypatch.setattr(linux, "kernel_version", lambda: kernel)
        monkeypatch.setattr(network, "neighbour_limit", lambda: values[NEIGHBOURS])
        for key, value in values.items():
            (path := tmp_path.joinpath(*key.split("."))).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{value}\n")
        demand = Demand(sandboxes, SandboxSettings().memory_mib, values["files"], "files={}")
        found = [*agent_checks(demand, CapacitySettings()), *network.network_checks(demand, NetnsSettings())]
        found += [*storage.server_checks(demand), storage.device_check(demand), mappings_check(demand)]
        return [check for check in found if not check.met]

    return checks


def test_each_limit_of_a_stock_host_is_found_and_its_fix_is_enough(unmet):
    values = dict(STOCK)
    for check in unmet(2000, STOCK):
        key, value = re.search(r"([\w.]+)=(\d+)", check.fix).groups()
        values[key] = max(values[key], int(value))
    assert all(values[key] > STOCK[key] for key in STOCK)
    assert unmet(2000, values) == []
    for key in STOCK:
        assert len(unmet(2000, values | {key: values[key] - 1})) == 1, key


def test_a_few_sandboxes_need_nothing_raised(unmet):
    assert [check.need for check in unmet(20, STOCK) if not check.optional] == []


def test_a_newer_kernel_does_not_hold_root_to_ublks_max(unmet):
    for kernel, count in (((6, 14), 1), ((6, 15), 0)):
        assert sum("ublk" in check.need for check in unmet(100, STOCK, kernel)) == count


def test_a_table_whose_module_is_not_loaded_is_a_warning(unmet):
    lacks = [
        check for check in unmet(1, {key: STOCK[key] for key in STOCK if key != CONNTRACK}) if CONNTRACK in check.need
    ]
    assert [(check.optional, check.need.endswith("not loaded")) for check in lacks] == [(True, True)] * 2


def test_what_install_sets_is_enough_for_as_many_vms_as_are_admitted(unmet):
    text = "".join((installation.SOURCES / name).read_text() for name in installation.TARGETS)
    values = {key: int(value) for key, value in re.findall(r"(?m)^(?:options \w+ )?([\w.]+) ?= ?(\d+)$", text)}
    values["files"] = min(map(int, re.findall(r"LimitNOFILE=(?:\d+:)?(\d+)", text)), default=SYSTEMDS_FILES)
    most = CapacitySettings().max_vms
    (worst_case,) = unmet(most, values)
    assert (worst_case.optional, "netns.max_connections" in worst_case.need) == (True, True)
    assert any("capacity.max_vms" in check.fix for check in unmet(most + 1, values))
