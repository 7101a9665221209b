"""Why a request is refused, and with which status. No I/O."""

import hmac

from agentenv_host.plugin import envd
from agentenv_host.plugin.errors import AgentenvError, CapacityError, InvalidError, UnavailableError
from agentenv_host.plugin.proxy import Ingress
from agentenv_plugins.proxy.heads import TRAFFIC_TOKEN

_STATUSES = {InvalidError: 400, CapacityError: 429, UnavailableError: 503}
"""All else is a 502, since the SDKs take any other status for an error in their own request."""


class RefusalError(AgentenvError):
    def __init__(self, status: int, message: str, retry_after_s: int | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after_s = retry_after_s


def refusal_for(error: AgentenvError) -> RefusalError:
    if isinstance(error, RefusalError):
        return error
    status = next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 502)
    return RefusalError(status, str(error), error.retry_after_s if isinstance(error, CapacityError) else None)


def check_token(ingress: Ingress, port: int, given: bytes) -> None:
    """envd checks a token of its own."""
    token = ingress.traffic_token
    if token and port != envd.PORT and not hmac.compare_digest(given, token.encode()):
        raise RefusalError(403, f"the sandbox's ports are private, and {TRAFFIC_TOKEN} is not its token")
