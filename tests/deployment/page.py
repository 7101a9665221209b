"""Runs the blocks of docs/deployment.md on the hosts that their first lines name."""

import re
import shlex
import sys
from dataclasses import dataclass

from tests.hosts.host import REPOSITORY
from tests.scenarios.shell import at_once

PYTHON = f". ~/cluster/client.env; PYTHONPATH={shlex.quote(str(REPOSITORY))} {shlex.quote(sys.executable)}"


@dataclass(frozen=True)
class Block:
    heading: str
    language: str
    place: str
    text: str


def blocks():
    found = []
    for section in (REPOSITORY / "docs/deployment.md").read_text().split("\n## "):
        for language, text in re.findall(r"^```(\w*)\n(.*?)^```$", section, re.MULTILINE | re.DOTALL):
            place = re.match(r"# On (the workstation|each node|node1)\n", text)
            assert place, f"this block does not say where to run it:\n{text}"
            found.append(Block(section.partition("\n")[0], language, place[1], text))
    return found


class Page:
    def __init__(self, workstation, nodes):
        self._workstation, self._nodes, self._replacements = workstation, nodes, {}
        self.not_run = blocks()

    def replace(self, line, replacement):
        """All other lines run as they are written."""
        assert [each for block in blocks() for each in block.text.splitlines()].count(line) == 1
        self._replacements[line] = replacement

    def follow(self, *headings, only_on=None):
        """The sections whose headings start so. With `only_on`, "each node" is those."""
        places = {"the workstation": [self._workstation], "node1": self._nodes[:1], "each node": only_on or self._nodes}
        for block in blocks():
            if block.heading.startswith(headings):
                at_once(lambda machine: self._run(block, machine), places[block.place])  # noqa: B023
                self.not_run = [each for each in self.not_run if each != block]

    def _run(self, block, machine):
        text = "\n".join(self._replacements.get(line, line) for line in block.text.splitlines())
        if block.language == "python":
            machine.sh(PYTHON, text)
        else:
            machine.sh(text, downloads="apt-get " in text)
