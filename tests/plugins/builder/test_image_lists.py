import pytest
from click.testing import CliRunner

from agentenv_host.plugin.text import read_text
from agentenv_plugins.builder.commands import template
from agentenv_plugins.builder.image_lists import Copy, copies

DIGEST = "sha256:" + "a" * 64


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_list_as_people_save_it_means_what_a_clean_one_does(tmp_path, encoding, newline):
    lines = ["a:1  # why", "", "# b:0", " \t", "\tb:1 \t there/b:2 ", "\ufeffc", "a:1", "b:1 there/b:2", "c:latest"]
    (listing := tmp_path / "list").write_bytes(newline.join(lines).encode(encoding))
    clean = [Copy("a:1", "to/a:1"), Copy("b:1", "there/b:2"), Copy("c", "to/c:latest")]
    assert copies(read_text(listing), "to") == copies("a:1\nb:1 there/b:2\nc\n", "to") == clean


@pytest.mark.parametrize("prefix", ["localhost:5000/lazy", "localhost:5000/lazy/"])
@pytest.mark.parametrize(
    ("source", "rest"),
    [
        ("python", "python:latest"),
        ("team/app:1", "team/app:1"),
        ("registry.invalid/team/app:1", "team/app:1"),
        ("localhost/app", "app:latest"),
        ("[::1]:5000/app", "app:latest"),
        (f"app:1@{DIGEST}", "app:1"),
        (f"localhost:5000/app@{DIGEST}", f"app:sha256-{'a' * 64}"),
    ],
)
def test_the_prefix_takes_the_place_of_the_registry(prefix, source, rest):
    assert copies(source, prefix) == [Copy(source, f"localhost:5000/lazy/{rest}")]


def test_a_bad_line_spoils_only_itself():
    found = copies("a\nb c d\ne to/e\nf to/e:latest\ne to/again", None)
    assert [(copy.source, copy.problem) for copy in found] == [
        ("a", "it has no destination (put one after it, or give --to)"),
        ("b", "its line has more than a source and a destination"),
        ("e", None),
        ("f", "to/e:latest is already the destination of e"),
        ("e", None),
    ]


@pytest.mark.parametrize("arguments", [[], ["name"], ["name", "image", "--to=to"], ["name", "--from-file", __file__]])
def test_a_push_takes_a_template_or_a_list(arguments):
    done = CliRunner().invoke(template, ["push", *arguments])
    assert done.exit_code == 2
    assert "give either NAME and IMAGE, or --from-file" in done.output
