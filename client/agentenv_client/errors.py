"""What the client raises. All of it can be pickled, since trainers send errors between processes."""

import functools
from typing import Any

from agentenv_client.replies import Ending


class AgentenvError(Exception):
    ending: Ending | None = None
    """Of the sandbox, if it has ended."""


class PlatformError(AgentenvError):
    """The host failed, or cannot be reached. The rollout's outcome says nothing about it, so do not score it."""


class RolloutError(AgentenvError):
    """A call failed, and the host has not failed the sandbox. If the SDK raised the error, it keeps its class too."""


class RefusedError(AgentenvError):
    """The agent answered with an error. From a sandbox's methods, it means that the request itself is wrong."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


class BuildError(AgentenvError):
    """A template could not be built or pulled."""


class NotStartedError(AgentenvError):
    """A command's program, user or folder does not exist."""


class CopyError(AgentenvError):
    pass


def also(ours: type[AgentenvError], error: Exception) -> AgentenvError:
    """An error of the SDK becomes one of `ours` too, so that code which is written for the SDK still catches it."""
    if type(error).__module__.partition(".")[0] != "e2b":
        return ours(f"{type(error).__name__}: {error}")
    return _rebuilt(ours, type(error), error.args, vars(error))


def _rebuilt(ours: type[AgentenvError], theirs: type[Exception], args: Any, fields: dict[str, Any]) -> AgentenvError:
    error = Exception.__new__(_both(ours, theirs))  # type: ignore[arg-type]
    error.args = args
    vars(error).update(fields)
    return error


@functools.cache
def _both(ours: type[AgentenvError], theirs: type[Exception]) -> type[AgentenvError]:
    def reduce(error: Exception) -> object:
        return _rebuilt, (ours, theirs, error.args, vars(error))

    return type(theirs.__name__, (theirs, ours), {"__module__": __name__, "__reduce__": reduce})
