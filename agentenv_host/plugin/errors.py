"""Errors meant for people. The API maps each class to a status; the CLI prints them without a traceback."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

FULL_DISK_HINT = "free space on the host, for example by deleting snapshots or paused sandboxes"
HOST_IS_FULL = "this host has the maximum number of concurrent sandboxes"  # Harbor waits when it reads this
SLOW_HOST_HINT = "if the host is merely slow, raise timeout_scale"


class AgentenvError(Exception):
    """Says what failed and, in `hint`, what to do about it."""

    def __init__(self, message: str, *, hint: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint

    def __str__(self) -> str:
        return f"{self.message} ({self.hint})" if self.hint else self.message


class InvalidError(AgentenvError):
    """The request, file or setting is wrong."""


class UnauthorizedError(AgentenvError):
    """The request has no valid key."""


class DeniedError(AgentenvError):
    """The caller may not do that, or a plugin has vetoed it."""


class NotFoundError(AgentenvError):
    """No such sandbox, template or snapshot."""


class ConflictError(AgentenvError):
    """The request is well formed, but does not fit the object's present state."""


class CapacityError(AgentenvError):
    """The host is full. The same request may succeed later."""

    retry_after_s = 2


class HostError(AgentenvError):
    """The host lacks something, or one of its components failed."""


class DamagedError(HostError):
    """Something that the host stored is missing, or is not what was written. Trying again will not help."""


class SourceError(AgentenvError):
    """A registry or an archive failed, or gave bytes that are not what it promised."""


class UnavailableError(AgentenvError):
    """Something beyond this host, such as the snapshot store, is not answering. The request may be repeated."""


class MovedError(UnavailableError):
    """Another node has taken the sandbox, and nothing was done to it here."""


class GuestError(AgentenvError):
    """The guest did not answer, or answered nonsense."""


class WorkloadError(GuestError):
    """What ran in the guest has broken it, and there is evidence that the host did not."""


class UnreplayedError(WorkloadError):
    """A filesystem cannot be read until its journal has been replayed."""


class BusyError(GuestError):
    """The guest is not answering just now. Nothing was changed, so the request may be repeated."""


# The SDKs repeat a request after 429 and 503, so those are only for errors that changed nothing.
STATUSES = {
    InvalidError: 400,
    UnauthorizedError: 401,
    DeniedError: 403,
    NotFoundError: 404,
    ConflictError: 409,
    WorkloadError: 422,
    SourceError: 424,
    CapacityError: 429,
    BusyError: 503,
    UnavailableError: 503,
}


def status_of(error: AgentenvError) -> int:
    return next((status for kind, status in STATUSES.items() if isinstance(error, kind)), 500)


@contextmanager
def host_failure(doing: str) -> Iterator[None]:
    """Turn an OSError into a HostError that reads "cannot <doing>: <reason>"."""
    try:
        yield
    except TimeoutError as error:
        raise HostError(f"cannot {doing}: timed out", hint=SLOW_HOST_HINT) from error
    except OSError as error:
        hint = FULL_DISK_HINT if error.errno in (errno.ENOSPC, errno.EDQUOT) else None
        where = f" ({error.filename})" if error.filename else ""
        raise HostError(f"cannot {doing}: {error.strerror or error}{where}", hint=hint) from error
