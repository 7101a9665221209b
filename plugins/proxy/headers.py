"""Which headers may cross the proxy. No I/O."""

from multidict import CIMultiDict, MultiMapping

from agentenv_host.plugin import envd
from agentenv_host.plugin.proxy import PEER_HEADER

TRAFFIC_TOKEN = "E2B-Traffic-Access-Token"

_ONE_HOP = {
    *("connection", "expect", "keep-alive", "proxy-authenticate", "proxy-authorization"),
    *("proxy-connection", "te", "trailer", "transfer-encoding", "upgrade"),
}
_NEVER_FOR_GUESTS = {"x-api-key", envd.CONTROL_HEADER.lower(), TRAFFIC_TOKEN.lower(), PEER_HEADER.lower()}
_UPGRADE = {"Connection": "Upgrade", "Upgrade": "websocket"}


def asks_for_websocket(headers: MultiMapping[str]) -> bool:
    return headers.get("Upgrade", "").lower() == "websocket" and "upgrade" in _connection_options(headers)


def for_guest(headers: MultiMapping[str], host: str | None) -> CIMultiDict[str]:
    """`host` replaces the client's Host header."""
    crossing = _without(headers, _NEVER_FOR_GUESTS)
    if asks_for_websocket(headers):
        crossing.update(_UPGRADE)
    if host:
        crossing.update({"X-Forwarded-Host": headers.get("Host", ""), "Host": host})
    return crossing


def for_peer(headers: MultiMapping[str], proof: str) -> CIMultiDict[str]:
    crossing = _without(headers, {"x-api-key"})
    crossing.update({PEER_HEADER: proof} | (_UPGRADE if asks_for_websocket(headers) else {}))
    return crossing


def for_client(headers: MultiMapping[str], *, upgraded: bool = False) -> CIMultiDict[str]:
    crossing = _without(headers, set())
    if upgraded:
        crossing.update(_UPGRADE)
    return crossing


def _connection_options(headers: MultiMapping[str]) -> set[str]:
    return {name.strip().lower() for value in headers.getall("Connection", []) for name in value.split(",")}


def _without(headers: MultiMapping[str], names: set[str]) -> CIMultiDict[str]:
    dropped = names | _ONE_HOP | _connection_options(headers)
    return CIMultiDict((name, value) for name, value in headers.items() if name.lower() not in dropped)
