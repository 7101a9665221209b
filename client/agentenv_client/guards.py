"""Has the errors of the SDK's own methods say whose fault they are."""

import functools
import inspect
import re
from collections.abc import Callable, Coroutine, Iterator
from typing import Any, NoReturn

import e2b
import httpx

from agentenv_client.agent import BlockingAgent
from agentenv_client.blame import Blame, by_status
from agentenv_client.errors import AgentenvError, PlatformError
from agentenv_client.methods import API_TIMEOUT_S, agent_of, blame_of, config_of, finish, take_api_options

_HANDLES = "Handle", "StreamReader"
"""How the names end of what a call returns for further calls to the guest."""
_ITERATION = "__iter__", "__next__", "__anext__"
_FROM_CALLBACK = "_agentenv_from_callback"
_STATUSES = {e2b.AuthenticationException: 401, e2b.NotFoundException: 404}
"""Of the errors whose message does not start with it."""

Judge = Callable[[Exception], Coroutine[Any, Any, Exception]]


def guard_guest_calls(part: Any, blame: Callable[[], Blame]) -> None:
    """`part` is such as a sandbox's `commands`, or a command's handle. It stays an instance of its class."""
    if not hasattr(part, "_blame"):
        part.__class__, part._blame = _guarded_class(part.__class__), blame


@functools.cache
def _guarded_class(kind: type) -> type:
    methods = inspect.getmembers(kind, inspect.isfunction)
    guarded = {name: guest_call(method) for name, method in methods if name in _ITERATION or name[0] != "_"}
    return type(kind.__name__, (kind,), guarded)


def guest_call(method: Callable[..., Any]) -> Callable[..., Any]:
    """Of an object whose `_blame()` gives its sandbox's."""

    def start(part: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        return method(part, *map(_marking, arguments), **{name: _marking(each) for name, each in options.items()})

    def judge(part: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Judge:
        async def judged(error: Exception) -> Exception:
            if isinstance(error, (AgentenvError, StopIteration, StopAsyncIteration)) or hasattr(error, _FROM_CALLBACK):
                return error
            try:
                inspect.signature(method).bind(part, *arguments, **options)
            except TypeError:  # a mistake in the call, which would otherwise score every rollout 0
                return error
            verdict: Exception = await part._blame().of_guest_call(error)
            return verdict

        return judged

    def guarded(part: Any, result: Any, judged: Judge) -> Any:
        if type(result).__name__.endswith(_HANDLES):
            guard_guest_calls(result, part._blame)
        return _iterate(result, judged) if inspect.isgenerator(result) else result

    @functools.wraps(method)
    def call(part: Any, *arguments: Any, **options: Any) -> Any:
        judged = judge(part, arguments, options)
        return guarded(part, _call(lambda: start(part, arguments, options), judged), judged)

    @functools.wraps(method)
    async def call_async(part: Any, *arguments: Any, **options: Any) -> Any:
        judged = judge(part, arguments, options)
        return guarded(part, await _call_async(lambda: start(part, arguments, options), judged), judged)

    return call_async if inspect.iscoroutinefunction(method) else call


class ApiCall:
    """An inherited method that calls the agent's API, on a sandbox or with its id."""

    def __init__(self, owner: type, name: str) -> None:
        self._owner = owner
        self._name = name

    def __get__(self, sandbox: Any, kind: type) -> Callable[..., Any]:
        inherited = getattr(super(self._owner, sandbox or kind), self._name)

        @functools.wraps(inherited)
        def call(*arguments: Any, **options: Any) -> Any:
            target = sandbox or (arguments[0] if arguments else options.get("sandbox_id"))
            if isinstance(target, kind):
                blame = blame_of(target)
            else:
                blame = Blame(agent_of(kind, config_of(kind, take_api_options(dict(options)))), str(target))
            if sandbox or self._name != "connect":  # the new handle would keep it for its calls to the guest
                options.setdefault("request_timeout", API_TIMEOUT_S)
            judged = functools.partial(_of_api_call, blame, is_strict=bool(options.get("strict")))
            run = _call if isinstance(blame.agent, BlockingAgent) else _call_async
            return run(lambda: inherited(*arguments, **options), judged)

        return call


async def _of_api_call(blame: Blame, error: Exception, *, is_strict: bool) -> Exception:
    """The SDK's messages start with the agent's status, in releases whose errors do not have it too."""
    found = re.match(r"(\d{3}): ", str(error))
    status = int(found[1]) if found else next((code for kind, code in _STATUSES.items() if isinstance(error, kind)), 0)
    if isinstance(error, AgentenvError):
        return error
    if isinstance(error, (TimeoutError, httpx.TimeoutException)) or (is_strict and status == 503):
        return await blame.of_guest_call(error)  # a guest can cause both
    if status:
        return by_status(error, status) if status == 401 else await blame.of_api_call(error, status)
    if isinstance(error, (OSError, httpx.TransportError)) or type(error).__module__.startswith("pyqwest"):
        return PlatformError(f"cannot reach the agent at {blame.agent.url}: {error!r}")
    return error


def _call(work: Callable[[], Any], judged: Judge) -> Any:
    try:
        return work()
    except Exception as error:
        _raise(finish(judged(error)), error)


async def _call_async(work: Callable[[], Any], judged: Judge) -> Any:
    try:
        return await work()
    except Exception as error:
        _raise(await judged(error), error)


def _iterate(items: Iterator[Any], judged: Judge) -> Iterator[Any]:
    try:
        yield from items
    except Exception as error:
        _raise(finish(judged(error)), error)


def _raise(verdict: Exception, error: Exception) -> NoReturn:
    if verdict is error:
        raise error
    raise verdict from error


def _marking(argument: Any) -> Any:
    """What a callback raises is the caller's own, and comes back to it as it is."""

    async def awaited(result: Any) -> Any:
        try:
            return await result
        except Exception as error:
            setattr(error, _FROM_CALLBACK, True)
            raise

    def call(*arguments: Any) -> Any:
        try:
            result = argument(*arguments)
        except Exception as error:
            setattr(error, _FROM_CALLBACK, True)
            raise
        return awaited(result) if inspect.isawaitable(result) else result

    return call if callable(argument) else argument
