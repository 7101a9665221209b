"""The extra drives of a create, in AgentENV's spelling."""

import posixpath
from typing import Self

from pydantic import Field, model_validator

from agentenv_host.plugin.builder import WantedDrive
from agentenv_host.plugin.operations import Body, DiskMib, Name, Text

_RESERVED = ("/.agentenv", "/dev", "/proc", "/sys")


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
        path = self.wanted().mount_path
        if path == "/" or not path.startswith("/") or any(f"{path}/".startswith(f"{own}/") for own in _RESERVED):
            raise ValueError(f"mountPath must be absolute, and neither / nor within {', '.join(_RESERVED)}")
        if self.sub_path.startswith("/") or ".." in self.sub_path.split("/"):
            raise ValueError("subPath must be relative, without ..")
        if self.read_only and (self.disk_size_mb or not self.source):
            raise ValueError("a read-only drive needs a source, and cannot be resized")
        return self

    def wanted(self) -> WantedDrive:
        path = posixpath.normpath(self.mount_path or f"/mnt/{self.drive_id}").replace("//", "/")
        image = self.source.image if self.source else None
        return WantedDrive(image, path, self.read_only, self.sub_path, self.disk_size_mb)
