"""Errors meant for people. The API maps each class to a status; the CLI prints them without a traceback."""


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


class NotFoundError(AgentenvError):
    """No such sandbox, template or snapshot."""


class ConflictError(AgentenvError):
    """The request is well formed, but does not fit the object's present state."""


class CapacityError(AgentenvError):
    """The host is full. The same request may succeed later."""


class HostError(AgentenvError):
    """The host lacks something, or one of its components failed."""


class GuestError(AgentenvError):
    """The guest did not answer, or answered nonsense."""
