"""`agentenv quota`. It is a client of the plugin's route, so it works wherever the other commands do."""

import click

from agentenv_host.plugin.commands import call_agent, json_option, print_json, print_table


@click.command()
@json_option
def quota(as_json: bool) -> None:
    """Show how much of its quota each team uses."""
    teams = call_agent("GET", "/plugins/team_quota/usage")
    if as_json:
        print_json(teams)
    else:
        print_table(["TEAM", "USED", "LIMIT"], [(team["team"], team["used"], team["limit"]) for team in teams])
