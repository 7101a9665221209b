"""Decides whose fault an error is.

Root in a guest can replace envd, and so choose the status, text and timing of every reply to a command or a file call.
So none of those is evidence against the host. Only the agent's API is, which no guest can write to.
"""

from dataclasses import dataclass, replace
from typing import Any

from e2b import CommandExitException, RateLimitException

from agentenv_client.agent import Agent, path_of
from agentenv_client.errors import AgentenvError, PlatformError, RefusedError, RolloutError, also
from agentenv_client.replies import Ending

CHECK_TIMEOUT_S = 60
_ROLLOUTS_STATUS = 422
_PLATFORMS_STATUSES = (424, 429, *range(500, 600))


def by_status(error: Exception, status: int) -> AgentenvError:
    """For an error from the agent's API, with nothing else to go by."""
    if status in _PLATFORMS_STATUSES:
        return PlatformError(str(error))
    if status == _ROLLOUTS_STATUS:
        return _as(RolloutError, error)
    if not isinstance(error, RefusedError):
        error = also(RefusedError, error)
        vars(error)["status"] = status
    return error


@dataclass(frozen=True)
class _State:
    description: Any = None
    ending: Ending | None = None
    """It has one of the two."""


@dataclass(frozen=True)
class Blame:
    """For one sandbox."""

    agent: Agent
    sandbox_id: str

    async def check(self) -> Ending | None:
        """Raises PlatformError if the host has failed the sandbox so far, or cannot say."""
        return (await self._unless_failed(self.agent)).ending

    async def of_guest_call(self, error: Exception) -> AgentenvError:
        """An outage of the agent explains a broken call, even if it ends soon. It does not explain an exit status."""
        is_exit = isinstance(error, CommandExitException)
        try:
            state = await self._unless_failed(self.agent if is_exit else replace(self.agent, outage_patience_s=0))
            if state.description and not is_exit:
                await self._check_can_run(state.description, error)
        except PlatformError as failure:
            return failure
        return _as(RolloutError, error, state.ending)

    async def of_api_call(self, error: Exception, status: int) -> AgentenvError:
        try:
            ending = await self.check()
        except PlatformError as failure:
            return failure
        except RefusedError as refusal:  # such as of the API key
            return refusal
        return _as(RolloutError, error, ending) if ending and status == 404 else by_status(error, status)

    async def _unless_failed(self, agent: Agent) -> _State:
        name = f"sandbox {self.sandbox_id}"
        try:
            asking = replace(agent, read_timeout_s=CHECK_TIMEOUT_S)
            state = _State(description=await asking.call("GET", path_of("sandboxes", self.sandbox_id)))
        except RefusedError as error:
            if error.status != 404:
                raise by_status(error, error.status) from None
            if not error.ending:
                raise PlatformError(f"the host knows nothing of {name}, so it may have lost it") from None
            state = _State(ending=error.ending)
        if (ending := state.ending) and ending.host_fault:
            failure = PlatformError(f"the host failed {name} ({ending.reason}): {ending.io_error or ending.detail}")
            failure.ending = ending
            raise failure
        if state.description and state.description.get("ioError"):
            raise PlatformError(f"the host failed {name}: {state.description['ioError']}")
        return state

    async def _check_can_run(self, description: Any, error: Exception) -> None:
        """Being paused or hibernated is no evidence by itself: a guest that will not resume stays so."""
        if description["hibernated"] and isinstance(error, RateLimitException):
            raise PlatformError(f"the host has no room to wake sandbox {self.sandbox_id}")
        if description["state"] == "paused" and await self._is_draining(description):
            raise PlatformError(f"sandbox {self.sandbox_id} is paused, and its host is being drained")

    async def _is_draining(self, description: Any) -> bool:
        """A team's key cannot ask the node. An agent of the first release has no teams, and does not say."""
        if "nodeDraining" in description:
            return bool(description["nodeDraining"])
        try:
            node = await self.agent.call("GET", path_of("nodes", description["clientID"]))
        except RefusedError as refusal:
            raise PlatformError(f"the node of sandbox {self.sandbox_id} cannot be asked: {refusal}") from None
        return bool(node["status"] == "draining")


def _as(kind: type[AgentenvError], error: Exception, ending: Ending | None = None) -> AgentenvError:
    judged = kind(str(error)) if isinstance(error, RefusedError) else also(kind, error)
    judged.ending = ending
    return judged
