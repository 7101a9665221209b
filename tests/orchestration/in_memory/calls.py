"""Every call to a provider passes through here, to be recorded, delayed, failed or cancelled."""

import asyncio
import enum
import functools
from contextlib import asynccontextmanager
from dataclasses import dataclass

from agentenv_host.plugin.errors import HostError
from agentenv_host.state.metrics import current_operation

INJECTED = "injected failure"


class Kind(enum.StrEnum):
    FAIL = "fail"
    FAIL_AFTER = "fail after"
    """The call takes effect and then fails, as when its reply is lost."""
    CANCEL = "cancel"
    CANCEL_AFTER = "cancel after"
    CRASH = "crash"
    """The agent dies just after the call has taken effect."""


@dataclass(eq=False)
class Fault:
    kind: Kind
    call: str
    operation: str | None = None
    """As the agent's metrics name it: "create", "pause", "prepare" for the pool, "clear" for teardown. None is any."""
    skip: int = 0
    """How many such calls pass first."""


def can_happen(kind, call):
    """A transaction that fails has changed nothing, and nothing cancels an operation's transactions."""
    return kind in (Kind.FAIL, Kind.CRASH) or not call.startswith("database.")


class Calls:
    def __init__(self):
        self.made = []
        """The operation and the name of each call. Those of periodic tasks have no operation, and are left out."""
        self.armed = []
        self.fired = []
        self.is_exempt = lambda operation, call: False
        self.failing = set()
        """Calls that fail every time, in periodic tasks too."""
        self.slow_s = {}
        self.latency_s = lambda: 0.001
        self.agent_is_dead = False
        self.on_crash = lambda: None

    def names(self, operation):
        return [call for made_in, call in self.made if made_in == operation]

    def count(self, call):
        return sum(made == call for _, made in self.made)

    def stop_if_dead(self):
        """Python cannot drop a task without unwinding it, so a dead agent's tasks unwind with no effect on the host."""
        if self.agent_is_dead:
            raise asyncio.CancelledError

    def crash(self):
        if not self.agent_is_dead:
            self.agent_is_dead = True
            self.on_crash()

    @asynccontextmanager
    async def making(self, call, error=HostError):
        """The block is the call's effect."""
        self.stop_if_dead()
        kind = self._fault_for(call)
        if kind is Kind.CANCEL:
            asyncio.current_task().cancel()
        await asyncio.sleep(self.slow_s.get(call) or self.latency_s())
        self.stop_if_dead()
        if kind is Kind.FAIL or call in self.failing:
            raise error(f"{INJECTED} of {call}")
        yield
        if kind is Kind.FAIL_AFTER:
            raise error(f"{INJECTED} after {call}")
        if kind is Kind.CANCEL_AFTER:
            asyncio.current_task().cancel()
            await asyncio.sleep(0)
        if kind is Kind.CRASH:
            self.crash()
        self.stop_if_dead()

    def _fault_for(self, call):
        if not (operation := current_operation.get()):
            return None
        self.made.append((operation, call))
        for fault in self.armed:
            if fault.call == call and fault.operation in (None, operation) and not self.is_exempt(operation, call):
                if not fault.skip:
                    self.armed.remove(fault)
                    self.fired.append(Fault(fault.kind, call, operation))
                    return fault.kind
                fault.skip -= 1
        return None


def call_of(provider, error=HostError):
    """Makes a plain method the effect of an async call, named `<provider>.<method>`."""

    def decorate(effect):
        @functools.wraps(effect)
        async def call(self, *arguments, **options):
            async with self._host.calls.making(f"{provider}.{effect.__name__}", error):
                return effect(self, *arguments, **options)

        return call

    return decorate
