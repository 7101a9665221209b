"""What `agentenv doctor` finds."""

from dataclasses import asdict, dataclass

import click

from agentenv_host.cli.output import print_json
from agentenv_host.config import Config
from agentenv_host.plugin.manager import PluginManager
from agentenv_host.plugin.provider import Check
from agentenv_host.providers import Survey, basic_checks
from agentenv_host.setup.debian import missing_tools
from agentenv_host.setup.steps import is_up_to_date


@dataclass(frozen=True)
class Finding:
    part: str
    works: bool
    chosen: str | None
    checks: dict[str, list[Check]]
    """By provider, best first."""


def examine(config: Config, plugins: PluginManager) -> list[Finding]:
    missing = " ".join(missing_tools())
    own = [
        *basic_checks(),
        Check("the tools that setup builds with", not missing, f"apt install {missing}", optional=True),
        Check(
            f"an up-to-date guest and base in {config.agent.home}", is_up_to_date(config.agent.home), "agentenv setup"
        ),
    ]
    findings = [Finding("host", all(check.met or check.optional for check in own), None, {"agent": own})]
    survey = Survey(config, plugins)
    for choice in survey.choices():
        best = choice.best()
        checks = {offer.name: list(checks) for offer, checks in choice.offers}
        findings.append(Finding(choice.kind, best is not None, best.name if best else None, checks))
    if by_plugin := {name: list(checks) for name, checks in survey.plugin_checks.items() if checks}:
        works = all(check.met or check.optional for checks in by_plugin.values() for check in checks)
        findings.append(Finding("plugins", works, None, by_plugin))
    return findings


def is_healthy(findings: list[Finding]) -> bool:
    return all(finding.works for finding in findings)


def show(findings: list[Finding], *, as_json: bool) -> None:
    if as_json:
        print_json([asdict(finding) for finding in findings])
        return
    for finding in findings:
        verdict = finding.chosen or ("ready" if finding.works else "NOT READY")
        click.secho(f"{finding.part}: {verdict}", bold=True, fg=None if finding.works else "red")
        for provider, checks in finding.checks.items():
            for check in checks:
                mark, colour = (
                    ("ok", "green") if check.met else ("warn", "yellow") if check.optional else ("lacks", "red")
                )
                click.echo(f"  {click.style(mark.ljust(5), fg=colour)} {provider}: {check.need}")
                if not check.met:
                    click.echo(f"        fix: {check.fix}")
