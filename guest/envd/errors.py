"""Failures that a client is told about."""

import enum
import errno
import logging

log = logging.getLogger(__name__)


class Code(enum.Enum):
    """A kind of failure, under its Connect name and its HTTP status."""

    INVALID_ARGUMENT = "invalid_argument", 400
    FAILED_PRECONDITION = "failed_precondition", 400
    UNAUTHENTICATED = "unauthenticated", 401
    PERMISSION_DENIED = "permission_denied", 403
    NOT_FOUND = "not_found", 404
    ALREADY_EXISTS = "already_exists", 409
    RESOURCE_EXHAUSTED = "resource_exhausted", 429
    INTERNAL = "internal", 500
    DATA_LOSS = "data_loss", 500
    UNIMPLEMENTED = "unimplemented", 501
    DEADLINE_EXCEEDED = "deadline_exceeded", 504
    NO_SPACE = "resource_exhausted", 507

    def __init__(self, connect_name: str, status: int) -> None:
        self.connect_name = connect_name
        self.status = status


_CODES = {
    errno.ENOENT: Code.NOT_FOUND,
    errno.EACCES: Code.PERMISSION_DENIED,
    errno.EPERM: Code.PERMISSION_DENIED,
    errno.EROFS: Code.PERMISSION_DENIED,
    errno.EINVAL: Code.INVALID_ARGUMENT,
    errno.EISDIR: Code.INVALID_ARGUMENT,
    errno.ELOOP: Code.INVALID_ARGUMENT,
    errno.ENAMETOOLONG: Code.INVALID_ARGUMENT,
    errno.ENOTDIR: Code.INVALID_ARGUMENT,
    errno.ETXTBSY: Code.INVALID_ARGUMENT,
    errno.ENOTSUP: Code.INVALID_ARGUMENT,
    errno.EXDEV: Code.INVALID_ARGUMENT,
    errno.EBUSY: Code.FAILED_PRECONDITION,
    errno.EEXIST: Code.FAILED_PRECONDITION,
    errno.ENOTEMPTY: Code.FAILED_PRECONDITION,
    errno.EMFILE: Code.RESOURCE_EXHAUSTED,
    errno.EDQUOT: Code.NO_SPACE,
    errno.EFBIG: Code.NO_SPACE,
    errno.ENOSPC: Code.NO_SPACE,
}


class RequestError(Exception):
    def __init__(self, code: Code, message: str) -> None:
        super().__init__(message)
        self.code = code
        self.message = message


class InvalidRequest(RequestError):
    def __init__(self, message: str) -> None:
        super().__init__(Code.INVALID_ARGUMENT, message)


def for_client(error: Exception) -> RequestError:
    """What to tell the client about `error`. One that no handler foresaw is logged as well."""
    if isinstance(error, RequestError):
        return error
    log.error("a request failed", exc_info=error)
    return RequestError(Code.INTERNAL, f"envd failed: {error!r}")


class explaining:
    """Turns the kernel's refusal of a file operation into an error for the client.

    A class, because each uploaded file enters three, and a generator costs several times as much.
    """

    def __init__(self, action: str, path: str) -> None:
        self._action = action
        self._path = path

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, OSError):
            code = _CODES.get(error.errno or 0, Code.INTERNAL)
            raise RequestError(code, f"cannot {self._action} {self._path!r}: {error.strerror}") from error
