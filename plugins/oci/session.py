"""HTTP with one repository of a registry: logging in, redirects, retries and errors. Every call blocks."""

import base64
import email.utils
import functools
import json
import re
import ssl
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import httpx

from agentenv_host.plugin.errors import NotFoundError, SourceError
from agentenv_host.plugin.images import Credentials
from agentenv_plugins.oci.docker_config import IDENTITY_TOKEN, find_credentials
from agentenv_plugins.oci.reference import DOCKER_HUB, is_loopback

ResultT = TypeVar("ResultT")

FIRST_DELAY_S = 0.25
MAX_DELAY_S = 8
MAX_DOCUMENT_BYTES = 4 << 20
_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
_PARAMETER = re.compile(r'(\w+)=(?:"([^"]*)"|([^\s,]*))')


class TransientError(Exception):
    """A failure that is worth a retry."""

    def __init__(self, reason: str, wait_s: float | None = None) -> None:
        super().__init__(reason)
        self.wait_s = wait_s


@dataclass(frozen=True)
class Access:
    """How to reach a repository. It is kept with every lazy layer, so this is a stored format."""

    registry: str
    repository: str
    plain_http: bool
    docker_config: str
    username: str | None
    password: str | None
    timeout_s: float
    retries: int
    max_wait_s: float
    """The longest that one call waits in total for Retry-After."""


@functools.cache
def _client(*, use_proxies: bool) -> httpx.Client:
    # No limit on connections, so that stalled ones block no others. A redirect to another origin drops
    # the Authorization header.
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=32)
    headers = {"Accept-Encoding": "identity", "User-Agent": "agentenv-host"}
    verify = ssl.create_default_context()
    return httpx.Client(verify=verify, limits=limits, headers=headers, trust_env=use_proxies, max_redirects=10)


class Session:
    def __init__(self, access: Access, actions: str = "pull") -> None:
        self.access = access
        host = "registry-1.docker.io" if access.registry == DOCKER_HUB else access.registry
        self._base = f"{'http' if access.plain_http else 'https'}://{host}/v2/{access.repository}/"
        self._scope = f"repository:{access.repository}:{actions}"
        self._client = _client(use_proxies=not is_loopback(access.registry))
        self._authorization: str | None = None
        self._logging_in = threading.Lock()

    def retrying(self, doing: str, attempt: Callable[[], ResultT]) -> ResultT:
        failures, waited_s = 0, 0.0
        while True:
            try:
                return attempt()
            except (TransientError, httpx.TransportError) as error:
                if isinstance(error, TransientError) and error.wait_s is not None:
                    delay_s = max(error.wait_s, FIRST_DELAY_S)
                    waited_s += delay_s
                else:
                    delay_s = min(FIRST_DELAY_S * 2**failures, MAX_DELAY_S)
                    failures += 1
                if failures > self.access.retries or waited_s > self.access.max_wait_s:
                    raise self._failure(doing, error) from error
                time.sleep(delay_s)
            except (httpx.HTTPError, httpx.InvalidURL) as error:
                raise self._failure(doing, error) from error

    def send(
        self,
        method: str,
        path: str,
        headers: Mapping[str, str] = {},
        body: Callable[[], bytes | Iterable[bytes]] | None = None,
    ) -> httpx.Response:
        """One attempt, logging in on a 401. Returns only a successful reply, which the caller closes."""
        url = httpx.URL(self._base).join(path)

        def send_as(authorization: str | None) -> httpx.Response:
            login = {"Authorization": authorization} if authorization and self._is_registry_origin(url) else {}
            content = body() if body else None
            request = self._client.build_request(
                method, url, headers={**headers, **login}, content=content, timeout=self.access.timeout_s
            )
            return self._client.send(request, stream=True, follow_redirects=not body)

        reply = send_as(used := self._authorization)
        if reply.status_code == 401 and self._is_registry_origin(reply.url):
            reply.close()
            with self._logging_in:
                if self._authorization == used:  # or another thread has just logged in
                    self._authorization = self._log_in(reply.headers.get("WWW-Authenticate", ""))
            reply = send_as(self._authorization)
        return self._checked(reply)

    def _is_registry_origin(self, url: httpx.URL) -> bool:
        base = httpx.URL(self._base)
        return (url.scheme, url.netloc) == (base.scheme, base.netloc)

    def _log_in(self, challenge: str) -> str | None:
        access = self.access
        credentials = (
            Credentials(access.username, access.password or "")
            if access.username
            else find_credentials(Path(access.docker_config), access.registry, access.timeout_s)
        )
        if not challenge.lower().startswith("bearer"):
            return _basic(credentials) if credentials else None
        parameters = {name.lower(): quoted or bare for name, quoted, bare in _PARAMETER.findall(challenge)}
        realm = httpx.URL(parameters.get("realm", ""))
        if realm.scheme != "https" and not (access.plain_http and realm.scheme == "http"):
            raise SourceError(f"{access.registry} wants a login at {str(realm)[:200]!r}, which is not HTTPS")
        query = {"service": parameters.get("service", ""), "scope": self._scope}
        if credentials and credentials.username == IDENTITY_TOKEN:
            form = query | {
                "grant_type": "refresh_token",
                "refresh_token": credentials.password,
                "client_id": "agentenv",
            }
            request = self._client.build_request("POST", realm, data=form, timeout=access.timeout_s)
        else:
            login = {"Authorization": _basic(credentials)} if credentials else {}
            url = realm.copy_merge_params(query)
            request = self._client.build_request("GET", url, headers=login, timeout=access.timeout_s)
        content = read_document(self._checked(self._client.send(request, stream=True, follow_redirects=True)))
        with suppress(ValueError, AttributeError, TypeError):
            answer = json.loads(content)
            if re.fullmatch(r"[!-~]+", token := answer.get("token") or answer.get("access_token")):
                return f"Bearer {token}"
        raise SourceError(f"{access.registry} gave no token")

    def _checked(self, reply: httpx.Response) -> httpx.Response:
        if reply.is_success:
            return reply
        with closing(reply):
            status = f"{reply.status_code} {_error_message(next(reply.iter_raw(), b''))}".strip()
        if reply.status_code in _TRANSIENT_STATUSES:
            raise TransientError(f"it answered {status}", _seconds_to_wait(reply.headers.get("Retry-After")))
        name = f"{self.access.registry}/{self.access.repository}"
        if reply.status_code == 404:
            raise NotFoundError(f"not found in {name}: {status}")
        if reply.status_code in (401, 403):
            hint = f"check the name, or log in so that {self.access.docker_config} has the password"
            raise SourceError(f"access to {name} is denied: {status}", hint=hint)
        raise SourceError(f"{name} answered {status}")

    def _failure(self, doing: str, error: Exception) -> SourceError:
        reason = str(error)[:300] or type(error).__name__
        hint = "if it speaks plain HTTP, add it to oci.plain_http" if "WRONG_VERSION_NUMBER" in reason else None
        return SourceError(f"cannot {doing}: {self.access.registry} failed: {reason}", hint=hint)


def read_document(reply: httpx.Response) -> bytes:
    content = b""
    with closing(reply):
        for chunk in reply.iter_raw():
            if len(content := content + chunk) > MAX_DOCUMENT_BYTES:
                raise SourceError(f"the registry sent a document of over {MAX_DOCUMENT_BYTES} bytes")
    return content


def _basic(credentials: Credentials) -> str:
    return f"Basic {base64.b64encode(f'{credentials.username}:{credentials.password}'.encode()).decode()}"


def _error_message(body: bytes) -> str:
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        return repr(str(json.loads(body)["errors"][0]["message"])[:200])
    return ""


def _seconds_to_wait(retry_after: str | None) -> float | None:
    with suppress(ValueError, OverflowError):
        if retry_after and retry_after.isdecimal():
            return float(retry_after)
        if retry_after:
            return email.utils.parsedate_to_datetime(retry_after).timestamp() - time.time()
    return None
