"""A host that lacks something gets an error with its fix, and is left as it was."""

import json
import signal
import socket
import subprocess
import sys

import click
import pytest

from agentenv_host.cli import main
from agentenv_host.plugin.runtime import runtime_of
from agentenv_host.plugin.text import printable
from tests.hosts.host import AGENTENV


@pytest.fixture
def agentenv(tmp_path):
    def call(*arguments, config="", wrapper=(), **environment):
        (tmp_path / "config.toml").write_text(config)
        environment |= {"AGENTENV_CONFIG": str(tmp_path / "config.toml"), "AGENTENV_HOME": str(tmp_path / "home")}
        environment["PATH"] = "/usr/sbin:/usr/bin"
        done = subprocess.run([*wrapper, AGENTENV, *arguments], env=environment, capture_output=True, text=True)
        assert "Traceback" not in done.stderr
        assert not (tmp_path / "home").exists()
        assert not runtime_of(tmp_path / "home").exists()
        return done

    return call


NO_QEMU = '[providers]\nvmm = "qemu"\n[qemu]\nbinary = "qemu-absent"\n'


@pytest.mark.parametrize("command", ["setup", "serve"])
def test_a_missing_vmm_names_its_package(agentenv, command):
    done = agentenv(command, config=NO_QEMU)
    assert done.returncode == 1
    assert done.stderr.endswith("needs qemu-absent, under /usr\nHint: apt install qemu-system-x86\n")


def test_a_missing_device_names_its_module(agentenv):
    without_dev = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs empty /dev/net && exec "$@"', "sh"]
    done = agentenv("serve", wrapper=without_dev)
    assert done.stderr.endswith("needs tap devices (/dev/net/tun)\nHint: modprobe tun\n")


def test_doctor_fails_and_gives_each_fix(agentenv):
    done = agentenv("doctor", config=NO_QEMU)
    assert done.returncode == 1
    assert {"host: NOT READY", "vmm: NOT READY"} <= set(done.stdout.splitlines())
    assert "fix: agentenv setup" in done.stdout
    assert "fix: apt install qemu-system-x86" in done.stdout
    findings = json.loads(agentenv("doctor", "--json", config=NO_QEMU).stdout)
    assert [finding["part"] for finding in findings if not finding["works"]] == ["host", "vmm"]


def test_a_client_says_how_to_reach_an_agent(agentenv):
    assert "Hint: set AGENTENV_API_KEY" in agentenv("ls").stderr
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        done = agentenv("ls", AGENTENV_URL=f"http://127.0.0.1:{closed.getsockname()[1]}", AGENTENV_API_KEY="key")
    assert "Hint: start it with agentenv serve" in done.stderr
    assert "looks like http://" in agentenv("ls", AGENTENV_URL="no-scheme", AGENTENV_API_KEY="key").stderr


def test_an_interrupt_ends_a_list_of_pulls_without_waiting_for_them(tmp_path):
    (tmp_path / "list").write_text("first:1\nsecond:1\n")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        silent.settimeout(60)
        agent = {"AGENTENV_URL": f"http://127.0.0.1:{silent.getsockname()[1]}", "AGENTENV_API_KEY": "key"}
        # A test run in the background inherits an ignored SIGINT.
        argv = ["env", "--default-signal=INT", AGENTENV, "template", "pull", "--from-file", tmp_path / "list"]
        with subprocess.Popen(argv, env=agent) as command, silent.accept()[0], silent.accept()[0]:
            command.send_signal(signal.SIGINT)
            assert command.wait(timeout=30) == 1


def test_help_imports_nothing_heavy():
    imports = subprocess.run([sys.executable, "-X", "importtime", AGENTENV, "--help"], capture_output=True, text=True)
    assert "layer" in imports.stdout
    assert not {"aiohttp", "pluggy", "pydantic", "rich", "systemd"} & set(imports.stderr.split())


def test_every_command_that_reports_anything_has_json():
    def without(name, command):
        if isinstance(command, click.Group):
            return {each for n in command.list_commands(None) for each in without(n, command.get_command(None, n))}
        return set() if any("--json" in parameter.opts for parameter in command.params) else {name}

    assert without("agentenv", main) == {"cat", "cp", "exec", "export", "logs", "run", "serve", "shell"}  # process logs


def test_a_broken_plugin_gives_no_traceback_and_leaves_help_working(agentenv, tmp_path):
    (info := tmp_path / "broken-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: broken\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[agentenv]\nb = absent\n[agentenv.commands]\nb = absent:b\nbug = bug:bug\n")
    (tmp_path / "bug.py").write_text("import click\nbug = click.Command('bug', callback=lambda: 1 / 0)")

    def call(*arguments):
        return agentenv(*arguments, PYTHONPATH=str(tmp_path))

    assert "Its plugin does not load" in call("--help").stdout
    assert "cannot load absent:b: ModuleNotFoundError" in call("b", "--any").stderr
    assert "Hint: mend or uninstall broken 1" in call("serve").stderr
    assert call("bug").stderr.startswith("Error: ZeroDivisionError")


def test_another_plugins_command_does_not_replace_a_built_in_one(agentenv, tmp_path):
    (info := tmp_path / "other-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: other\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[agentenv.commands]\nls = absent:ls\nserve = absent:serve\n")
    for command in ("ls", "serve"):
        assert agentenv(command, "--help", PYTHONPATH=str(tmp_path)).stdout == agentenv(command, "--help").stdout


def test_install_needs_systemd(agentenv):
    without_run = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs empty /run && exec "$@"', "sh"]
    assert agentenv("install", wrapper=without_run).stderr.endswith("Hint: start the agent with agentenv serve\n")


def test_control_characters_never_reach_the_terminal():
    assert printable("é\x1b[2J\n\u202e") == "é\\x1b[2J\\n\\u202e"


def test_config_prints_every_setting_but_the_key(agentenv):
    config = '[agent]\napi_key = "secret"\n[balloon]\nidle_s = 7\n'
    lines = [line.split() for line in agentenv("config", config=config).stdout.splitlines()]
    assert all(line in lines for line in (["agent.api_key", "(hidden)"], ["balloon.idle_s", "7.0"]))
    assert json.loads(agentenv("config", "--json").stdout)["capacity"]["memory_overcommit"] == 16
    assert "did you mean idle_s?" in agentenv("config", config="[balloon]\nidle = 7").stderr


@pytest.mark.parametrize(
    ("config", "error"),
    [
        ('providers.vmm = "firecraker"', "there is no vmm provider 'firecraker'\nHint: choose auto, "),
        ('providers.store = "s3"', "there is no store provider 's3'"),
        ("[sandboxes]\nmemory_mib = 2048\nmax_memory_mib = 1024", "memory_mib, 2048, is above max_memory_mib, 1024"),
        ("templates.prepared_sizes = [{cpu_count = 1, memory_mib = 70000}]", "no sandbox can have cpu_count=1 memory"),
    ],
)
def test_config_refuses_settings_that_no_agent_could_follow(agentenv, config, error):
    done = agentenv("config", config=config)
    assert (done.returncode, done.stdout) == (1, "")
    assert error in done.stderr


def test_config_leaves_what_the_host_lacks_to_doctor(agentenv):
    assert agentenv("config", "--check", config=NO_QEMU).returncode == 0


def test_plugins_lists_each_with_its_hooks(agentenv):
    found = {plugin["name"]: plugin for plugin in json.loads(agentenv("plugins", "--json").stdout)}
    assert sorted(found["qemu"]["hooks"]) == ["agentenv_settings", "agentenv_vmm"]
    assert "agentenv-host" in agentenv("plugins").stdout.splitlines()[1]


def test_a_cluster_needs_a_store_and_its_secret_is_not_printed(agentenv):
    config = '[cluster]\netcd = ["http://127.0.0.1:1"]\nurl = "http://127.0.0.1:2"\nsecret = "sixteen letters!"\n'
    for command in ("serve", "config"):
        assert "Hint: add the table [s3] or [folder]" in agentenv(command, config=config).stderr
    shown = agentenv("config", config=f'{config}[folder]\npath = "/store"').stdout
    assert "cluster.secret" in shown
    assert "sixteen" not in shown


def test_doctor_holds_the_chosen_providers_to_a_number_of_sandboxes(agentenv):
    def checks(*arguments):
        done = agentenv("doctor", "--json", *arguments, wrapper=["unshare", "--net", "prlimit", "--nofile=1000"])
        parts = {finding["part"]: finding for finding in json.loads(done.stdout)}
        found = [check for finding in parts.values() for each in finding["checks"].values() for check in each]
        return parts["storage"]["works"], {check["need"]: check for check in found}

    files = "4256 descriptors for the block server, 40 a sandbox; the limit is 1000"
    (works, usual), (works_for_many, for_many) = checks(), checks("--sandboxes", "100")
    assert (works, works_for_many, checks("--sandboxes", "2")[0]) == (True, False, True)
    assert not for_many[files]["met"]
    assert "ulimit -n 4256" in for_many[files]["fix"]
    for limit in ("descriptors for the agent", "gc_thresh3", "nf_conntrack_max", "max_map_count"):
        assert any(limit in need for need in for_many.keys() - usual.keys()), limit
    assert "is not in the range" in agentenv("doctor", "--sandboxes", "0").stderr


def test_setup_names_what_it_can_add_before_it_does_anything(agentenv):
    done = agentenv("setup", "--with=jupyter")
    assert done.returncode == 2
    assert "'jupyter' is not one of code-interpreter, docker" in done.stderr
