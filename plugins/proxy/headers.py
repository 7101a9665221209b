"""Which headers name a guest, and which may cross the proxy. No I/O."""

from multidict import CIMultiDict, MultiMapping

from agentenv_host.plugin import envd
from agentenv_host.plugin.errors import InvalidError

SANDBOX_ID = "E2b-Sandbox-Id"
SANDBOX_PORT = "E2b-Sandbox-Port"

_ONE_HOP = {
    *("connection", "expect", "keep-alive", "proxy-authenticate", "proxy-authorization"),
    *("proxy-connection", "te", "trailer", "transfer-encoding", "upgrade"),
}
_NEVER_FOR_GUESTS = {"x-api-key", envd.CONTROL_HEADER.lower()}


def target_port(headers: MultiMapping[str]) -> int:
    text = headers.get(SANDBOX_PORT, str(envd.PORT))
    if not (text.isascii() and text.isdigit() and len(text) <= 5 and 0 < int(text) < 65536):
        raise InvalidError(f"{SANDBOX_PORT} must be a port number from 1 to 65535")
    return int(text)


def for_guest(headers: MultiMapping[str]) -> CIMultiDict[str]:
    return _without(headers, _NEVER_FOR_GUESTS)


def for_client(headers: MultiMapping[str]) -> CIMultiDict[str]:
    return _without(headers, set())


def _without(headers: MultiMapping[str], names: set[str]) -> CIMultiDict[str]:
    named = {name.strip().lower() for value in headers.getall("Connection", []) for name in value.split(",")}
    dropped = names | _ONE_HOP | named
    return CIMultiDict((name, value) for name, value in headers.items() if name.lower() not in dropped)
