"""What `agentenv install` would write. tests/scenarios/test_systemd.py runs it."""

from pathlib import Path

import pytest

from agentenv_host.cli import installation
from agentenv_host.cli.installation import AGENT, BLOCKD, DRAIN, ENVIRONMENT, SOCKET, TARGETS
from agentenv_host.plugin.config_file import AgentSettings
from agentenv_host.plugin.errors import InvalidError


def lines(name, programs="/opt/my env/bin", environment=None, **settings):
    files = installation.render(AgentSettings(**settings), Path(programs), environment or {})
    return files[TARGETS.get(name, name)].splitlines()


def test_the_units_run_this_copy_with_these_settings():
    assert {'ExecStart="/opt/my env/bin/agentenv" serve', "WatchdogSec=180"} <= set(lines(AGENT, timeout_scale=3))
    assert 'ExecStop="/opt/my env/bin/agentenv" drain' in lines(DRAIN)
    assert "ListenStream=[::]:80" in lines(SOCKET, listen="[::]:80")
    assert {"ListenStream=127.0.0.1:81", "ListenStream=[::1]:81"} & set(lines(SOCKET, listen="localhost:81"))


def test_text_stays_text():
    expected = r'ExecStart="/bin/agentenv-blockd" --home "/srv/%%h $$A\"\\" --timeout-scale 1.0'
    assert expected in lines(BLOCKD, "/bin", home='/srv/%h $A"\\')
    given = {"AGENTENV_API_KEY": '$a`"', "AGENTENV_CONFIG": "my.toml", "OTHER": "1"}
    expected = [f'AGENTENV_CONFIG="{Path.cwd()}/my.toml"', r'AGENTENV_API_KEY="\$a\`\""']
    assert lines(ENVIRONMENT, environment=given)[1:] == expected
    for bad in ({"home": "/srv/a\nUser=nobody"}, {"programs": '/opt/"'}):
        with pytest.raises(InvalidError):
            lines(AGENT, **bad)


def test_a_higher_limit_of_the_hosts_is_kept(monkeypatch):
    monkeypatch.setattr(installation, "_number_in", lambda path: 2_000_000 if path.name == "max_map_count" else 1)
    assert {"vm.max_map_count = 2000000", "net.ipv4.neigh.default.gc_thresh3 = 32768"} <= set(lines("sysctl.conf"))
