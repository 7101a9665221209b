"""The table [cluster]."""

import ssl
from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, SecretStr, model_validator

from agentenv_host.plugin.errors import InvalidError
from agentenv_host.plugin.host import Settings

_Url = Annotated[str, Field(pattern=r"^https?://[^/\s@]+$")]


class ClusterSettings(Settings):
    table = "cluster"
    etcd: tuple[_Url, ...] = ()
    url: _Url | None = None
    """Where the other nodes reach this one."""
    secret: SecretStr | None = Field(default=None, min_length=16)
    name: str = Field(default="agentenv", pattern=r"^[A-Za-z0-9_-]+$")
    """The prefix of the cluster's keys in etcd."""
    etcd_user: str | None = None
    etcd_password: SecretStr | None = None
    etcd_certificate: Path | None = None
    etcd_key: Path | None = None
    authority: Path | None = None
    """A CA certificate for etcd and the nodes, trusted besides the system's."""
    certificate: Path | None = None
    """A client certificate for the other nodes."""
    key: Path | None = None
    mutual_tls: bool = False
    """Whether to refuse another node's call that comes without a client certificate."""
    labels: dict[str, str] = Field(default={})
    candidates: int = Field(default=4, ge=2)
    lost_after_s: int = Field(default=60, ge=2)
    timeout_s: float = Field(default=5, gt=0)
    store_timeout_s: float = Field(default=600, gt=0)
    """How long a drain waits for a sandbox to be stored."""
    endings_kept_s: int = Field(default=3600, ge=1)

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if self.model_fields_set and not (self.etcd and self.url and self.secret):
            raise ValueError("it needs etcd, url and secret")
        for first, second in (("etcd_user", "etcd_password"), ("etcd_certificate", "etcd_key"), ("certificate", "key")):
            if bool(getattr(self, first)) != bool(getattr(self, second)):
                raise ValueError(f"give both {first} and {second}, or neither")
        if self.mutual_tls and not (self.certificate and str(self.url).startswith("https:")):
            raise ValueError("mutual_tls needs a certificate, and a url with https")
        return self

    def tls(self, *, for_etcd: bool) -> ssl.SSLContext:
        context = ssl.create_default_context()
        # From 3.13 on, Python would refuse a home-made certificate without key identifiers, which etcdctl accepts.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        try:
            if self.authority:
                context.load_verify_locations(self.authority)
            certificate, key = (self.etcd_certificate, self.etcd_key) if for_etcd else (self.certificate, self.key)
            if certificate:
                context.load_cert_chain(certificate, key, password=b"")
        except OSError as error:
            hint = "they must be PEM files, and the key without a password"
            raise InvalidError(f"cannot load the certificates of [cluster]: {error.strerror}", hint=hint) from error
        return context
