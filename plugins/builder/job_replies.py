"""The replies about jobs. A template's id is its name, and any job counts as a build."""

from datetime import datetime
from typing import Self

from agentenv_host.plugin.operations import Reply, moment
from agentenv_plugins.builder.jobs import Level, Report, Status


class Started(Reply):
    template_id: str
    build_id: str

    @classmethod
    def of(cls, report: Report) -> Self:
        return cls(template_id=report.template, build_id=report.id)


class Reserved(Started):
    public: bool
    names: list[str]
    aliases: list[str]
    tags: list[str]


class UploadLink(Reply):
    present: bool
    url: str


class LogEntry(Reply):
    timestamp: datetime
    level: Level
    message: str


class Reason(Reply):
    message: str
    step: str | None = None


class Progress(Started):
    status: Status
    logs: list[str]
    log_entries: list[LogEntry]
    reason: Reason | None = None

    @classmethod
    def page(cls, report: Report, offset: int, limit: int) -> Self:
        entries = report.entries[offset : offset + limit]
        progress = cls(
            **dict(Started.of(report)),
            status=report.status,
            logs=[entry.message for entry in entries],
            log_entries=[LogEntry(timestamp=moment(e.at), level=e.level, message=e.message) for e in entries],
        )
        if report.error:
            progress.reason = Reason(message=report.error, **{"step": report.step} if report.step else {})
        return progress


class Build(Reply):
    build_id: str
    status: Status
    created_at: datetime
    updated_at: datetime
    cpu_count: int
    memory_mb: int
    tags: list[str]
