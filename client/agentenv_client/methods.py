"""Makes the blocking and the asynchronous methods of a sandbox from one coroutine function each."""

import functools
from collections.abc import Callable, Coroutine
from types import MethodType
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar, overload

import e2b
from e2b.connection_config import ApiParams

from agentenv_client.agent import Agent, BlockingAgent
from agentenv_client.blame import Blame
from agentenv_client.creation import handle_of
from agentenv_client.errors import AgentenvError

API_TIMEOUT_S = 3600
"""A guest can make a pause or a comparison slow, so this is far longer than any takes."""
_E2BS_OWN_URL = "https://api.e2b.app"

P = ParamSpec("P")
ResultT = TypeVar("ResultT")


def finish(coroutine: Coroutine[Any, Any, ResultT]) -> ResultT:
    """Runs one that awaits only a BlockingAgent."""
    try:
        coroutine.send(None)
    except StopIteration as end:
        result: ResultT = end.value
        return result
    raise AssertionError("a blocking call has waited for an event loop")


def blocking(function: Callable[P, Coroutine[Any, Any, ResultT]]) -> Callable[P, ResultT]:
    @functools.wraps(function)
    def run(*arguments: P.args, **options: P.kwargs) -> ResultT:
        return finish(function(*arguments, **options))

    return run


def take_api_options(options: dict[str, Any]) -> dict[str, Any]:
    """Removes those that every call of the SDK takes, such as `api_key`."""
    return {name: options.pop(name) for name in (*ApiParams.__annotations__, "logger") if name in options}


def config_of(kind: Any, api_options: dict[str, Any]) -> e2b.ConnectionConfig:
    return e2b.ConnectionConfig(**kind._resolve_api_params(**api_options))


def agent_of(kind: Any, config: e2b.ConnectionConfig) -> Agent:
    if config.api_url == _E2BS_OWN_URL or not config.api_key:
        raise AgentenvError("set the variables that `agentenv env` prints on the host, or pass api_url and api_key")
    return (Agent if issubclass(kind, e2b.AsyncSandbox) else BlockingAgent)(
        config.api_url.rstrip("/"),
        config.api_key,
        busy_patience_s=kind.patience_s,
        outage_patience_s=kind.patience_s,
        read_timeout_s=API_TIMEOUT_S,
        headers=config.headers,
        proxy=config.proxy,
    )


def blame_of(sandbox: Any) -> Blame:
    return Blame(agent_of(type(sandbox), sandbox.connection_config), sandbox.sandbox_id)


class Method(Generic[P, ResultT]):
    """Like the SDK's methods, it takes the options for the API. On the class it takes a sandbox's id first."""

    def __init__(self, function: Callable[Concatenate[Any, P], ResultT]) -> None:
        self._function: Callable[..., ResultT] = function

    @overload
    def __get__(self, sandbox: None, kind: type) -> Callable[..., ResultT]: ...
    @overload
    def __get__(self, sandbox: object, kind: type) -> Callable[P, ResultT]: ...
    def __get__(self, sandbox: Any, kind: type) -> Callable[..., ResultT]:
        @functools.wraps(self._function)
        def call(*arguments: Any, **options: Any) -> ResultT:
            target, api_options = sandbox, take_api_options(options)
            if target is None:
                target, *rest = arguments or (options.pop("sandbox_id"),)
                arguments = tuple(rest)
            if isinstance(target, str):
                target = handle_of(kind, {"sandboxID": target}, config_of(kind, api_options))
            elif api_options:
                config = config_of(kind, target.connection_config.get_api_params(**api_options))
                target = handle_of(kind, {"sandboxID": target.sandbox_id}, config)
            return self._function(target, *arguments, **options)

        return call


class ClassMethod(Generic[P, ResultT]):
    """As `classmethod`, which type checkers do not understand when it is called."""

    def __init__(self, function: Callable[Concatenate[Any, P], ResultT]) -> None:
        self._function = function

    def __get__(self, sandbox: object, kind: type) -> Callable[P, ResultT]:
        return MethodType(self._function, kind)
