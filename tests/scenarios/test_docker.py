"""Docker in a sandbox, and Compose projects as templates."""

import json

import pytest

from tests.hosts.internet import PORT, SECOND, internet_around
from tests.images import stock
from tests.images.oci import digest_of
from tests.scenarios.docker_templates import PROJECT, build_project, page, publish_services, set_up_docker
from tests.scenarios.shell import at_once, run
from tests.scenarios.test_hibernation import is_hibernated, sleepy, wait_for_hibernation

pytestmark = pytest.mark.full

STOCK = "/cgi-bin/stock"


@pytest.fixture
def docker(host):
    set_up_docker(host)


def test_a_container_serves_counts_as_activity_and_survives_a_pause_and_a_fork(host, docker):
    assert host.templates().keys() == {"base", "docker"}
    sandbox = sleepy(host, 2, template="docker")
    sandbox.files.write("/tmp/image.tar", stock.busybox().layers[0].blob)
    serve = "echo $RANDOM$RANDOM >/dev/shm/index.html; exec httpd -f -h /dev/shm"
    options = "--detach --name web --memory 64m --publish 8080:80 --publish 127.0.0.1:8081:80"
    run(sandbox, f"docker import /tmp/image.tar small && docker run {options} small sh -c '{serve}'")
    word = host.wait(lambda: (text := page(host, sandbox, "/").strip()).isdecimal() and text, 60)
    assert page(host, sandbox, "/", 8081).strip() == word

    run(sandbox, "docker exec --detach web sh -c 'while :; do :; done'")
    wait_for_hibernation(host, sleepy(host, 8))
    assert not is_hibernated(host, sandbox)
    run(sandbox, "docker exec web killall sh")
    host.wait(lambda: is_hibernated(host, sandbox), 60)

    sandbox.pause()
    sandbox.connect(timeout=3600)
    (child,) = sandbox.fork(timeout=3600)
    run(child, "docker exec web sh -c 'echo changed >/dev/shm/index.html'")
    assert [page(host, each, "/").strip() for each in (sandbox, child)] == [word, "changed"]

    with internet_around(host):
        child.update_network({"allow_out": ["first.test"], "deny_out": ["0.0.0.0/0"]})
        reach = f"for to in first.test {SECOND}; do nc $to {PORT} </dev/null >/dev/null; echo $?; done"
        assert run(child, f"docker run --rm small sh -c '{reach}'").split() == ["0", "1"]


def test_forks_of_a_compose_project_change_their_own_databases_and_roll_back(host, registry, docker):
    publish_services(registry)
    done = build_project(host, PROJECT, "--env=SHOP=it's $here")
    assert done.returncode == 0, done.stderr
    parent = host.create("shop")
    assert page(host, parent, STOCK).split() == ["apples|3", "1"]
    listed = run(parent, "docker compose ps --format '{{.Service}} {{.Health}}'")
    assert listed.splitlines() == ["cache healthy", "db healthy", "main healthy"]
    assert run(parent, "docker compose exec main sh -c 'echo $PRICE'") == "$5 at it's $here\n"

    snapshot, forks = parent.create_snapshot().snapshot_id, parent.fork(count=4, timeout=3600)
    at_once(lambda number: page(host, forks[number], f"{STOCK}?{10 + number}"), range(4))
    pages = at_once(lambda each: page(host, each, STOCK).split(), [*forks, parent])
    assert pages == [*([f"apples|{10 + number}", "3"] for number in range(4)), ["apples|3", "2"]]

    for fork, target, visits in ((forks[0], snapshot, "2"), (forks[1], "shop", "1")):
        host.agentenv("rollback", fork.sandbox_id, target)
        assert page(host, fork, STOCK).split() == ["apples|3", visits]
    assert page(host, forks[2], STOCK).split() == ["apples|12", "4"]


@pytest.mark.portable
def test_a_compose_project_that_cannot_run_says_why_and_keeps_its_steps(host, registry, tmp_path):
    def refusal(service, *options):
        if service:
            (tmp_path / "other.yml").write_text(json.dumps({"services": {"web": service}}))
        done = build_project(host, tmp_path, f"--file={tmp_path / 'other.yml'}", *options)
        assert (done.returncode, "Traceback" in done.stderr) == (1, False), done.stderr
        return done.stderr

    assert "run agentenv setup-docker" in refusal({"image": "small:1"})
    set_up_docker(host)
    registry.publish("hub/library/small:1", stock.busybox())
    assert "imagee" in refusal({"imagee": "small:1"}).partition("Error: ")[2]
    assert "the image absent:1" in refusal({"image": "absent:1"})
    assert "mounts ../data, which is outside" in refusal({"image": "small:1", "volumes": ["../data:/data"]})

    sick = {
        "image": f"small@{digest_of(stock.busybox().manifest)}",
        "command": ["sh", "-c", "echo no password; sleep 1000"],
        "healthcheck": {"test": ["CMD", "false"], "interval": "1s", "retries": 1},
        "profiles": ["chosen"],
    }
    log, _, error = refusal(sick, "--env=COMPOSE_PROFILES=chosen").partition("Error: ")
    assert ("| no password" in log, "project-web-1 is unhealthy" in error) == (True, True), log + error
    host.wait_for_collection()
    assert refusal(None, "--env=COMPOSE_PROFILES=chosen").count("CACHED") == 2
    assert ("shop" in host.templates(), host.states()) == (False, {})
