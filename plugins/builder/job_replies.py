"""The replies about jobs. A template's id is its name, and any job counts as a build."""

from datetime import datetime
from typing import Any, Self, get_args

from agentenv_host.plugin import builds
from agentenv_host.plugin.log_pages import LogEntry
from agentenv_host.plugin.operations import Reply, moment
from agentenv_plugins.builder.jobs import Level, Report, Status


class Started(builds.Started):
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


class JobFailure(Reply):
    message: str
    step: str | None = None

    @classmethod
    def of(cls, report: Report) -> Self | None:
        return cls(message=report.error, **{"step": report.step} if report.step else {}) if report.error else None


class Progress(Started):
    status: Status
    logs: list[str]
    log_entries: list[LogEntry]
    reason: JobFailure | None = None

    @classmethod
    def page(cls, report: Report, level: Level, offset: int, limit: int) -> Self:
        shown = get_args(Level)[get_args(Level).index(level) :]
        entries = [entry for entry in report.entries if entry.level in shown][offset : offset + limit]
        progress = cls(
            **dict(Started.of(report)),
            status=report.status,
            logs=[entry.message for entry in entries],
            log_entries=[LogEntry(timestamp=moment(e.at), level=e.level, message=e.message) for e in entries],
        )
        if reason := JobFailure.of(report):
            progress.reason = reason
        return progress


class ListedJob(Started):
    status: Status
    created_at: datetime
    updated_at: datetime
    reason: JobFailure | None = None

    @classmethod
    def of(cls, report: Report, **more: Any) -> Self:
        if reason := JobFailure.of(report):
            more["reason"] = reason
        return cls(
            **dict(Started.of(report)),
            status=report.status,
            created_at=moment(report.created_at),
            updated_at=moment(report.entries[-1].at if report.entries else report.created_at),
            **more,
        )


class Build(ListedJob):
    cpu_count: int
    memory_mb: int
    tags: list[str]
