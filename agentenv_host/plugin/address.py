"""Where the agent listens, as HOST:PORT, and where it keeps its API key."""

from pathlib import Path

DEFAULT_LISTEN = "127.0.0.1:7480"


def split_address(address: str) -> tuple[str, int]:
    """Raises ValueError."""
    host, _, port = address.rpartition(":")
    if not (host and port.isascii() and port.isdigit() and 0 < int(port) < 65536):
        raise ValueError(f"{address!r} is not HOST:PORT, such as {DEFAULT_LISTEN}")
    return host.strip("[]"), int(port)


def local_url(address: str) -> str:
    """Where a client on the same machine reaches an agent that listens on `address`."""
    host, port = split_address(address)
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def api_key_path(home: Path) -> Path:
    return home / "api_key"
