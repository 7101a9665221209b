"""The extra drives of a create, in AgentENV's spelling, and its volumes."""

import posixpath
from typing import Self

from pydantic import Field, model_validator

from agentenv_host.plugin.builder import WantedDrive
from agentenv_host.plugin.operations import Body, DiskMib, Name, Text
from agentenv_host.plugin.volumes import Mount

_RESERVED = ("/.agentenv", "/dev", "/proc", "/sys")


def _check_path(field: str, path: str) -> None:
    if path == "/" or not path.startswith("/") or any(f"{path}/".startswith(f"{own}/") for own in _RESERVED):
        raise ValueError(f"{field} must be absolute, and neither / nor within {', '.join(_RESERVED)}")


class VolumeMount(Body):
    name: Name
    path: Text = Field(max_length=1024)
    read_only: bool = False

    @model_validator(mode="after")
    def _is_possible(self) -> Self:
        _check_path("path", self.path)
        if posixpath.normpath(self.path) != self.path or self.path.startswith("//"):
            raise ValueError("path must be normalised: no . or .., and no slash too many")
        return self

    def wanted(self) -> Mount:
        return Mount(name=self.name, path=self.path, read_only=self.read_only)


class DriveSource(Body):
    image: Name
    """Or a template, or a snapshot."""


class AttachedDrive(Body):
    drive_id: str = Field(alias="driveID", pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}$")
    source: DriveSource | None = None
    read_only: bool = True
    mount_path: Text | None = Field(default=None, max_length=1024)
    sub_path: Text = Field(default="", max_length=1024)
    disk_size_mb: DiskMib | None = Field(default=None, alias="diskSizeMB")

    @model_validator(mode="after")
    def _is_possible(self) -> Self:
        _check_path("mountPath", self.wanted().mount_path)
        if self.sub_path.startswith("/") or ".." in self.sub_path.split("/"):
            raise ValueError("subPath must be relative, without ..")
        if self.read_only and (self.disk_size_mb or not self.source):
            raise ValueError("a read-only drive needs a source, and cannot be resized")
        return self

    def wanted(self) -> WantedDrive:
        path = posixpath.normpath(self.mount_path or f"/mnt/{self.drive_id}").replace("//", "/")
        image = self.source.image if self.source else None
        return WantedDrive(image, path, self.read_only, self.sub_path, self.disk_size_mb)
