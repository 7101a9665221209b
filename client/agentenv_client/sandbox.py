"""The SDK's two sandbox classes, with what a trainer needs besides. `operations` describes each method."""

import functools
from collections.abc import Coroutine
from typing import Any, TypeVar

import e2b

from agentenv_client import operations
from agentenv_client.guards import ApiCall, guard_guest_calls, guest_call
from agentenv_client.methods import ClassMethod, Method, blame_of, blocking

_API_CALLS = (
    *("connect", "kill", "pause", "beta_pause", "get_info", "get_metrics"),
    *("set_timeout", "set_paused_retention", "update_network"),
)

_ResultT = TypeVar("_ResultT")
_Later = Coroutine[Any, Any, _ResultT]


class _Guarded:
    patience_s: float = 60
    """How long a request of ours is repeated while the host is full or does not answer. Then it is a PlatformError."""

    def __init__(self: Any, **options: Any) -> None:
        super().__init__(**options)
        for part in (self.commands, self.files, self.pty, self.git):
            guard_guest_calls(part, self._blame)

    _blame = functools.partialmethod(blame_of)


class Sandbox(_Guarded, e2b.Sandbox):
    create: "ClassMethod[..., Sandbox]" = ClassMethod(blocking(operations.create))
    fork: "Method[..., list[Sandbox | Exception]]" = Method(blocking(operations.fork))
    create_snapshot = Method(blocking(operations.create_snapshot))  # type: ignore[assignment]
    rollback = Method(blocking(operations.rollback))
    changes = Method(blocking(operations.changes))
    list_disk = Method(blocking(operations.list_disk))
    read_disk = Method(blocking(operations.read_disk))
    grader: "Method[..., Sandbox]" = Method(blocking(operations.grader))
    check_host = Method(blocking(operations.check_host))
    ending = Method(blocking(operations.ending))
    endings = ClassMethod(blocking(operations.endings))
    pause_group = ClassMethod(blocking(operations.pause_group))
    resume_group = ClassMethod(blocking(operations.resume_group))
    kill_group = ClassMethod(blocking(operations.kill_group))
    is_running = guest_call(e2b.Sandbox.is_running)
    __exit__ = blocking(operations.leave)


class AsyncSandbox(_Guarded, e2b.AsyncSandbox):
    create: "ClassMethod[..., _Later[AsyncSandbox]]" = ClassMethod(operations.create)
    fork: "Method[..., _Later[list[AsyncSandbox | Exception]]]" = Method(operations.fork)
    create_snapshot = Method(operations.create_snapshot)  # type: ignore[assignment]
    rollback = Method(operations.rollback)
    changes = Method(operations.changes)
    list_disk = Method(operations.list_disk)
    read_disk = Method(operations.read_disk)
    grader: "Method[..., _Later[AsyncSandbox]]" = Method(operations.grader)
    check_host = Method(operations.check_host)
    ending = Method(operations.ending)
    endings = ClassMethod(operations.endings)
    pause_group = ClassMethod(operations.pause_group)
    resume_group = ClassMethod(operations.resume_group)
    kill_group = ClassMethod(operations.kill_group)
    is_running = guest_call(e2b.AsyncSandbox.is_running)
    __aexit__ = operations.leave


for _kind in (Sandbox, AsyncSandbox):  # here, so that type checkers see the SDK's signatures
    for _name in filter(functools.partial(hasattr, _kind), _API_CALLS):
        setattr(_kind, _name, ApiCall(_kind, _name))
