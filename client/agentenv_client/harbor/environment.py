"""The environment class. Where Harbor's interface leaves room, it does what Harbor's Docker environment does."""

import asyncio
import math
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

from harbor.environments.base import (
    BaseEnvironment,
    ExecResult,
    SandboxBuildFailedError,
    ServiceOperationsUnsupportedError,
)
from harbor.environments.capabilities import EnvironmentCapabilities, EnvironmentResourceCapabilities
from harbor.environments.definition import (
    COMPOSE_FILE_NAME,
    require_agent_environment_definition,
    should_use_prebuilt_docker_image,
)
from harbor.environments.options import EnvironmentOptions
from harbor.models.task.config import NetworkMode, NetworkPolicy
from harbor.models.trial.config import ResourceMode
from pydantic import Field

from agentenv_client import commands, copying
from agentenv_client.agent import Agent
from agentenv_client.commands import Command
from agentenv_client.errors import AgentenvError, BuildError, NotStartedError
from agentenv_client.harbor.compose import MAIN, project_of
from agentenv_client.leased_sandbox import LeasedSandbox, Network
from agentenv_client.services import Services
from agentenv_client.templates import ComposeProject, Size, Templates
from agentenv_client.tree_archive import DEFAULT_MAX_MIB

DEFAULT_SIZE = Size(cpu_count=1, memory_mib=2048)
"""For a task that names none."""
MAIN_PROCESS = {"agentenv.process": "ready", "agentenv.process.cmd": '["sh", "-c", "sleep infinity"]'}
"""As under Docker, Harbor replaces the image's CMD, keeps its ENTRYPOINT, and waits for its HEALTHCHECK."""
NOT_STARTED = 126
"""The status of `docker exec` when it cannot start the command."""
PROBE_TIMEOUT_S = 300


class AgentenvOptions(EnvironmentOptions):
    build_memory_mb: int = Field(default=2048, ge=128, description="A build gets this, or the task's if that is more.")
    compose_memory_mb: int = Field(default=1024, ge=128, description="For Docker and the services other than main.")
    allow_private_urls: bool = Field(default=False, description="Let ADD download from addresses that are not public.")
    max_download_mb: int = Field(default=DEFAULT_MAX_MIB, ge=1, description="The most that one download may take.")


class AgentenvEnvironment(BaseEnvironment):
    options_model = AgentenvOptions
    options: AgentenvOptions

    _sandbox: LeasedSandbox | None = None
    _services: Services | None = None
    """Of a Compose task."""
    _image_workdir: str | None = None

    @staticmethod
    def type() -> str:
        return "agentenv"

    @classmethod
    def preflight(cls, kwargs: dict[str, Any] | None = None) -> None:
        super().preflight(kwargs)
        try:
            Agent.from_environment()
        except AgentenvError as error:
            raise SystemExit(str(error)) from None

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        return EnvironmentResourceCapabilities(cpu_limit=True, memory_limit=True, fractional_cpus=True)

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        return EnvironmentCapabilities(
            docker_compose=True,
            disable_internet=True,
            dynamic_network_policy=True,
            network_allowlist=True,
            network_allowlist_hostnames=True,
            network_allowlist_wildcard_hostnames=True,
            network_allowlist_ipv4_addresses=True,
            network_allowlist_ipv4_cidrs=True,
        )

    @property
    def _uses_compose(self) -> bool:
        return bool((self.environment_dir / COMPOSE_FILE_NAME).exists() or self.extra_docker_compose_paths)

    def _validate_definition(self) -> None:
        require_agent_environment_definition(
            self.environment_dir,
            docker_image=self.task_env_config.docker_image,
            extra_docker_compose_paths=self.extra_docker_compose_paths,
        )
        if targets := [mount["target"] for mount in self._host_mounts]:
            raise ValueError(f"agentenv cannot mount this machine's files in a sandbox, as asked for {targets}")

    @property
    def size(self) -> Size:
        """A VM has whole processors. That of a Compose task holds more than `main`, and is the one that builds it."""
        cpus, memory_mib = self._effective_cpus, self._effective_memory_mb or DEFAULT_SIZE.memory_mib
        if self._uses_compose:
            memory_mib = max(memory_mib + self.options.compose_memory_mb, self.options.build_memory_mb)
        return Size(math.ceil(cpus or DEFAULT_SIZE.cpu_count), _even(memory_mib))

    async def template(self, force_build: bool, say: Callable[[str], None]) -> str:
        """Pulls or builds it, unless the host has it."""
        size, image = self.size, self.task_env_config.docker_image
        if not should_use_prebuilt_docker_image(self.environment_dir, docker_image=image, force_build=force_build):
            image = None
        templates = Templates(
            Agent.from_environment(),
            say,
            build_size=Size(size.cpu_count, max(size.memory_mib, _even(self.options.build_memory_mb))),
            free_disk_mib=self._effective_storage_mb or 0,
            force=force_build,
            allow_private_urls=self.options.allow_private_urls,
            prefix="harbor",
        )
        try:
            if self._uses_compose:
                return await templates.of_compose(await asyncio.to_thread(self._compose_project, image))
            return await (templates.of_image(image) if image else templates.of_context(self.environment_dir))
        except BuildError as error:
            raise SandboxBuildFailedError(str(error)) from error

    def _compose_project(self, image: str | None) -> ComposeProject:
        return project_of(
            self.environment_dir,
            self.extra_docker_compose_paths,
            image=image,
            cpus=self._resource_limit_value("cpu", auto_mode=ResourceMode.LIMIT),
            memory_mib=self._resource_limit_value("memory", auto_mode=ResourceMode.LIMIT),
            environment=self._startup_env(),
            offline=self.network_policy.network_mode != NetworkMode.PUBLIC,
        )

    async def start(self, force_build: bool) -> None:
        metadata = {"harbor.task": self.environment_name, "harbor.session": self.session_id}
        self._sandbox = await LeasedSandbox.create(
            Agent.from_environment(),
            await self.template(force_build, self.logger.debug),
            self.size,
            network=_network(self.network_policy),
            environment={} if self._uses_compose else self._startup_env(),
            metadata=metadata if self._uses_compose else metadata | MAIN_PROCESS,
        )
        self.logger.debug("Started sandbox %s", self._main.sdk.sandbox_id)
        if self._uses_compose:
            self._services = Services(self._main.sdk)
        else:
            self._image_workdir = await commands.docker_workdir(self._main.sdk)
        await self._upload_environment_dir_after_start()  # first, since it may make the folder that commands start in
        made = await self.ensure_dirs(self._mount_targets(writable_only=True))
        if made and made.return_code:
            raise AgentenvError(f"cannot make Harbor's folders in the sandbox: {made.stderr}")

    async def stop(self, delete: bool) -> None:
        """The template stays either way, for other trials."""
        sandbox, self._sandbox, self._services = self._sandbox, None, None
        if sandbox:
            await sandbox.kill()

    async def _apply_network_policy(self, network_policy: NetworkPolicy) -> None:
        await self._main.set_network(_network(network_policy))

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        user = self._resolve_user(user)
        cwd = cwd or self.task_env_config.workdir or self._image_workdir
        launch = Command(["bash", "-c", command], None if user is None else str(user), cwd, self._merge_env(env))
        return await self._run(None, launch, timeout_sec)

    async def service_exec(
        self,
        command: str,
        *,
        service: str | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        """Another service has none of the task's defaults, and may lack bash."""
        if self.is_main_service(service):
            return await self.exec(command, cwd, env, timeout_sec, user)
        launch = Command(["sh", "-c", command], None if user is None else str(user), cwd, env)
        return await self._run(service, launch, timeout_sec)

    async def _run(self, service: str | None, launch: Command, timeout_sec: int | None) -> ExecResult:
        if services := self._services_for(service):
            launch = await services.command_in(service or MAIN, launch)
        try:
            async with asyncio.timeout(timeout_sec or None) as deadline:
                result = await commands.run(self._main.sdk, launch, self._output_callback())
        except NotStartedError as error:
            return ExecResult(stderr=str(error), return_code=NOT_STARTED)
        except TimeoutError:
            if not deadline.expired():
                raise
            # Harbor would take a TimeoutError for the end of the agent's or the verifier's time.
            raise RuntimeError(f"Command timed out after {timeout_sec} seconds") from None
        return ExecResult(stdout=result.stdout, stderr=result.stderr, return_code=result.status)

    async def service_is_dir(self, path: str, *, service: str | None = None, user: str | int | None = None) -> bool:
        """Harbor's own waits 10 s and then guesses from the name, which loses an artifact on a busy host."""
        probe = shlex.join(["test", "-d", path])
        result = await self.service_exec(probe, service=service, timeout_sec=PROBE_TIMEOUT_S, user=user)
        return not result.return_code

    async def stop_service(self, service: str) -> None:
        await (self._services.stop(service) if self._services else super().stop_service(service))

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        if self._services:
            await self._services.upload(MAIN, str(source_path), target_path)
        else:
            await copying.upload(self._main.sdk, str(source_path), target_path)

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        await self.upload_file(f"{source_dir}/.", target_dir)

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        await self.service_download_file(source_path, target_path)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        await self.service_download_dir(source_dir, target_dir)

    async def service_download_file(
        self, source_path: str, target_path: Path | str, *, service: str | None = None
    ) -> None:
        if services := self._services_for(service):
            await services.download(service or MAIN, source_path, str(target_path), self.options.max_download_mb)
        else:
            await copying.download(self._main.sdk, source_path, str(target_path), self.options.max_download_mb)

    async def service_download_dir(
        self, source_dir: str, target_dir: Path | str, *, service: str | None = None
    ) -> None:
        await self.service_download_file(f"{source_dir}/.", target_dir, service=service)

    def _services_for(self, service: str | None) -> Services | None:
        """None for a task without Compose, whose one service is the sandbox itself."""
        if not (self._uses_compose or self.is_main_service(service)):
            raise ServiceOperationsUnsupportedError(f"the task has no Compose file, and so no service {service!r}")
        return self._services

    @property
    def _main(self) -> LeasedSandbox:
        """Where the task's main service runs."""
        if not self._sandbox:
            raise AgentenvError("the environment has not been started, or has been stopped")
        return self._sandbox


def _network(policy: NetworkPolicy) -> Network:
    return Network(None if policy.network_mode == NetworkMode.PUBLIC else tuple(policy.allowed_hosts))


def _even(number: int) -> int:
    return number + number % 2
