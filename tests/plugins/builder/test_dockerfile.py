"""From a Dockerfile to the commands that the agent would run."""

import io
import json
import os
import re
import tarfile

import pytest

from agentenv_host.plugin.errors import InvalidError
from agentenv_host.plugin.manifest import Defaults
from agentenv_host.plugin.text import read_text
from agentenv_plugins.builder.build_context import BuildContext
from agentenv_plugins.builder.dockerfile import translate
from agentenv_plugins.builder.plan import plan

CLEAN = """\
# A comment
ARG TAG=1
FROM image:$TAG AS first
RUN one \\
    # a comment inside
    two
RUN <<END
three
four
END

FROM first
ENV A="b c" \\
    D=e
WORKDIR /app
COPY --from=first /a /b
COPY file .
USER 7
RUN ["five", "six"]
"""


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "context").mkdir()
    (folder / "file").write_text("file")
    return folder


@pytest.fixture
def read(folder):
    def recipe_of(content, target=None, **arguments):
        (path := folder.parent / "Dockerfile").write_bytes(content if isinstance(content, bytes) else content.encode())
        recipe_of.context, recipe_of.warnings = BuildContext(folder, path), []
        return translate(read_text(path), recipe_of.context, arguments, target, recipe_of.warnings.append)

    return recipe_of


def planned(recipe, **environment):
    base = Defaults(user="root", environment=environment)
    actions, defaults = plan(recipe, recipe.stages[-1], base, {0: "first"}, add_account=False)
    return [action.command for action in actions], defaults


SAVINGS = {
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "a BOM": "\ufeff" + CLEAN,
    "UTF-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "no last newline": CLEAN.rstrip(),
    "lower case": re.sub(r"(?m)^(?!END)[A-Z]+| AS ", lambda word: word[0].lower(), CLEAN),
}


@pytest.mark.parametrize("saving", SAVINGS)
def test_a_file_reads_the_same_however_it_was_saved(read, saving):
    clean = read(CLEAN)
    assert [step.argv[-1].split() for step in clean.stages[0].steps] == [["one", "two"], ["three", "four"]]
    assert planned(clean)[1] == Defaults(user="7", workdir="/app", environment={"A": "b c", "D": "e"})
    assert planned(read(SAVINGS[saving])) == planned(clean)
    assert read(SAVINGS[saving]).stages[0] == clean.stages[0]


def test_variables_follow_dockers_rules(read):
    text = """
        ARG OUTER=outer
        FROM image
        ARG OUTER
        ARG GIVEN=unused
        ENV OLD=new COPY=$OLD PATH=/first:${PATH} QUOTED='$OLD' OTHERWISE=${UNSET:-otherwise}
        ENV SPACED a  b
        RUN true
    """
    (command,), defaults = planned(read(text, GIVEN='$a "b" \\', UNKNOWN="1"), OLD="old", PATH="/bin")
    kept = {"OLD": "new", "COPY": "old", "PATH": "/first:/bin", "QUOTED": "$OLD", "OTHERWISE": "otherwise"}
    assert defaults.environment == kept | {"SPACED": "a  b"}
    assert command.environment == defaults.environment | {"OUTER": "outer", "GIVEN": '$a "b" \\'}
    assert read.warnings == ["no ARG declares UNKNOWN"]


def test_a_target_ends_the_file(read):
    assert len(read(CLEAN, "FIRST").stages) == 1
    with pytest.raises(InvalidError, match="no stage 'other'"):
        read(CLEAN, "other")


def test_a_copy_is_known_by_its_content_and_leaves_out_what_is_ignored(read, folder):
    def upload():
        (name,) = read("FROM image\nCOPY . /app").uploads()
        return name

    (folder / ".dockerignore").write_text("*.log\n!kept.log\n")
    for name in ("kept.log", "other.log"):
        (folder / name).touch()
    first = upload()
    read.context.write_tar(first, stream := io.BytesIO())
    with tarfile.open(fileobj=io.BytesIO(stream.getvalue())) as archive:
        assert archive.getnames() == [".", ".dockerignore", "file", "kept.log"]

    os.utime(folder / "file", (1, 1))
    (folder / "other.log").write_text("changed")
    assert upload() == first
    (folder / "file").chmod(0o700)
    assert upload() != first


def test_a_name_with_a_wildcard_in_it_stays_a_name(read, folder):
    (folder / "[$a]").touch()
    (command,), _ = planned(read("FROM image\nCOPY *a] /"))
    assert json.loads(command.argv[-1])["patterns"] == ["[[]$a]"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "no FROM|no instructions"),
        ("RUN true", "line 1: RUN comes before any FROM"),
        ("FROM a b", "line 1: write FROM IMAGE"),
        ("FROM --platform=linux/arm64 a", "only linux/amd64"),
        ("FROM a\n\nRNU true", "line 3"),
        ("FROM a\nRUN --mount=type=secret,id=s true", "not supported"),
        ("FROM a\nADD https://files.invalid/a /", "from a URL"),
        ("FROM a\nCOPY absent /", "'absent' is not in"),
        ("FROM a\nCOPY ../Dockerfile /", "is not in"),
        ("FROM a\nCOPY outside /", "leads nowhere, or out of"),
        ("FROM a\nRUN <<END\nunfinished", "heredoc"),
        ("FROM a\nRUN a\0b", "NUL"),
    ],
)
def test_a_mistake_is_named(read, folder, text, words):
    (folder / "outside").symlink_to("../Dockerfile")
    with pytest.raises(InvalidError, match=words):
        read(text)
