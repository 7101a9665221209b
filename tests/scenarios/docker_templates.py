"""Gives a host the `docker` template, and the images of the Compose task."""

from pathlib import Path

import httpx

from tests.images import services

TASK = Path(__file__).with_name("compose_task")
PROJECT = TASK / "environment"
MEMORY_MIB = 768


def set_up_docker(host):
    host.set_up_extra("docker", MEMORY_MIB)


def publish_services(registry):
    for name, image in services.images().items():
        registry.publish(f"hub/library/{name}:1", image)


def build_project(host, folder=PROJECT, *options):
    return host.cli("compose", "build", folder, "--name=shop", f"--memory-mib={MEMORY_MIB}", *options)


def page(host, sandbox, path, port=8080):
    """Through the proxy."""
    headers = {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": str(port)}
    return httpx.get(host.url + path, headers=headers, timeout=120 * host.scale, trust_env=False).text
