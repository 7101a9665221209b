"""No Dockerfile, context, image or web server takes unbounded time, memory or disk."""

import gzip
import os
import random
import re
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress

import pytest
import zstandard
from e2b_dockerfile_utils import PatternMatcher, ShellLex

from agentenv_host.plugin.errors import InvalidError
from agentenv_host.plugin.images import ImageConfig
from agentenv_host.plugin.manifest import ImageSettings
from agentenv_plugins.builder import add_sources, context_reader, transfers
from agentenv_plugins.builder.add_sources import AddSources
from agentenv_plugins.builder.expansion import Expansion
from agentenv_plugins.builder.patterns import regex_of
from agentenv_plugins.builder.recipe import Recipe
from tests.images.tars import member, tar

MANY_STARS = "*a" * 30 + "*b"


def expanded_by_the_agent(read, value, word):
    steps = [{"kind": "env", "label": "ENV", "variables": [["A", text]]} for text in (value, word)]
    return read.plan(Recipe.model_validate({"stages": [{"base": "image", "steps": steps}]}))[1].environment["A"]


@pytest.mark.parametrize(
    ("word", "words"),
    [("${A//a/$A}", "expand to more than"), ("${A/a*b/}", "too long for the patterns"), ("${A#$A}", "a pattern may")],
)
def test_a_pattern_cannot_multiply_a_value_or_its_cost(read, word, words):
    with pytest.raises(InvalidError, match=words):
        expanded_by_the_agent(read, "a" * 100_000, word)


@pytest.mark.parametrize("word", ["#%s", "##%s", "%%b%s", "%%%%b%s", "/%s/", "//%s/"])
def test_a_variables_pattern_does_not_backtrack(read, word):
    assert expanded_by_the_agent(read, "a" * 500, "${A" + word % MANY_STARS + "}") == "a" * 500


def test_patterns_in_variables_give_what_the_library_gives():
    def outcome(lexer, word):
        with suppress(ValueError):
            return lexer.process_word(word), lexer.process_words(word)

    rng, changed = random.Random(1), 0
    for _ in range(5000):
        variables = {"A": "".join(rng.choices("aab/*\n ", k=rng.randrange(9))), "B": "b*"}
        pattern = "".join(rng.choices([*"aab**?\n", "\\*", "\\/", "\\a", "$B", "${B%?}"], k=rng.randrange(5)))
        operator = rng.choice(["#", "##", "%", "%%", "/", "//", ":-"])
        word = f"${{{rng.choice('AAAAC')}{operator}{pattern}{'/x$B' if '/' in operator else ''}}}"
        expected = outcome(ShellLex("\\", env=variables, skip_unset_env=False), word)
        assert outcome(Expansion().lexer("\\", variables), word) == expected, (variables, word)
        changed += bool(expected and expected[0] not in ("", variables["A"]))
    assert changed > 500


def test_patterns_of_paths_match_what_the_plain_regular_expression_does():
    plain, rng, matched = {"*": "[^/]*", "?": "[^/]", "**": "(?:.*/)?", "**/": "(?:.*/)?"}, random.Random(1), 0
    for _ in range(2000):
        pattern = "".join(rng.choices(["a", "b", "/", "a/", "?", "*", "*", "**/"], k=rng.randrange(1, 7)))
        tokens = re.findall(r"\*\*/?|.", pattern)
        pieces = [plain.get(token, token) for token in tokens]
        expected = re.compile("".join([*pieces[:-1], ".*" if "**" in tokens[-1] else pieces[-1]]))
        with suppress(ValueError):
            ours = re.compile(regex_of(pattern))
            for path in ("".join(rng.choices("aab/", k=rng.randrange(9))) for _ in range(30)):
                assert bool(ours.fullmatch(path)) == bool(expected.fullmatch(path)), (pattern, path)
                matched += bool(ours.fullmatch(path))
    assert matched > 3000


@pytest.mark.parametrize("pattern", [MANY_STARS, "**/a/" * 20 + "b"], ids=["stars", "globstars"])
def test_a_pattern_of_paths_does_not_backtrack(read, folder, pattern):
    (folder / ("a/" * 60)).mkdir(parents=True)
    (folder / ("a" * 200)).touch()
    whole = read("FROM image\nCOPY . /").uploads()
    assert read(f"FROM image\nCOPY --exclude={pattern} . /").uploads() == whole
    assert read(f"FROM image\nCOPY --parents {pattern} /").stages[0].steps
    (folder.parent / "Dockerfile.dockerignore").write_text(pattern)
    assert read("FROM image\nCOPY . /").uploads() == whole


def test_an_ignore_rule_with_many_stars_still_applies(read, folder):
    whole, rule = read("FROM image\nCOPY . /").uploads(), "**/*.*.*"
    (folder / "a.tar.gz").touch()
    (folder.parent / "Dockerfile.dockerignore").write_text(rule)
    assert PatternMatcher([rule]).matches("a.tar.gz")
    assert read("FROM image\nCOPY . /").uploads() == whole


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("LABEL a=b\n" * 1001, "line 1002: .*at most 1000 lines"),
        ("EXPOSE " + "1-65535 " * 10_000, "at most 65536 ports"),
        ("FROM image\n" * 1000, "at most 1000 FROM lines"),
        ("COPY --exclude=a**a**a**a . /", "inside of names"),
    ],
    ids=["lines", "ports", "stages", "globstars"],
)
def test_too_much_of_anything_is_refused(read, text, words):
    with pytest.raises(InvalidError, match=words):
        read(f"FROM image\n{text}")


def test_ports_and_volumes_end_up_sorted_and_once(read):
    settings = read("FROM image\nEXPOSE 9 8\nEXPOSE 8\nVOLUME /b /a\nVOLUME /b").stages[0].settings
    assert (settings.exposed_ports, settings.volumes) == (("8/tcp", "9/tcp"), ("/a", "/b"))


def test_a_template_keeps_only_so_much_of_an_images_settings():
    labels, warnings = {"large": "x" * 70_000, "small": "x", "medium": "x" * 60_000}, []
    kept = transfers._defaults_of(ImageConfig(labels=labels), warnings.append).image.labels
    assert (list(kept), len(warnings), "'large'" in warnings[0]) == (["small", "medium"], 1, True)
    with pytest.raises(InvalidError, match="over 1 MiB"):
        transfers._defaults_of(ImageConfig(settings=ImageSettings(volumes=("x" * 2**20,))))


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("ADD packed /\nCOPY plain /", ""),
        ("ADD packed /\n" * 2, "decompresses takes over 1 MiB"),
        ("".join(f"COPY plain {'Dockerfile ' * count} /\n" for count in range(4)), "copy more than 2 MiB"),
    ],
    ids=["within", "decompressed", "copied"],
)
def test_all_that_a_context_becomes_is_counted(tmp_path, text, error):
    packed = member("packed", zstandard.compress(tar(member("zeros", bytes(600_000)))))
    dockerfile = member("Dockerfile", f"FROM scratch\n{text}".encode())
    (tmp_path / "tar").write_bytes(tar(dockerfile, packed, member("plain", bytes(600_000))))
    (folder := tmp_path / "root").mkdir()
    with (tmp_path / "tar").open("rb") as file:
        task = context_reader.Task(tar_fd=file.fileno(), folder=folder, max_bytes=1 << 20, processor_s=60)
        argv = sys.executable, "-m", context_reader.__name__, task.model_dump_json()
        reading = context_reader.Reading.model_validate_json(subprocess.check_output(argv, pass_fds=[task.tar_fd]))
    assert error in reading.error
    assert bool(reading.recipe) == (not error)


@pytest.fixture
def download(tmp_path, monkeypatch):
    """Of a reply that starts with the given bytes, and then repeats `endless`."""
    monkeypatch.setenv("no_proxy", "*")

    @contextmanager
    def serving(start, endless):
        def serve():
            with listener.accept()[0] as connection, suppress(OSError):
                connection.recv(4096)
                connection.sendall(start)
                while endless:
                    connection.sendall(endless)

        with socket.create_server(("127.0.0.1", 0)) as listener:
            (thread := threading.Thread(target=serve)).start()
            try:
                yield f"http://127.0.0.1:{listener.getsockname()[1]}/file"
            finally:
                thread.join()

    def download(header, body=b"", endless=b"", status=b"200 OK"):
        with serving(b"HTTP/1.1 %s\r\n%s\r\n\r\n%s" % (status, header, body), endless) as url:
            return AddSources(tmp_path, allow_private=True, max_bytes=1 << 20).download(url, "")[1]

    return download


def test_only_one_gzip_encoding_is_undone_and_only_so_far(download):
    once = gzip.compress(b"content")
    assert download(b"Content-Encoding: GZip", once).read_bytes() == b"content"
    assert download(b"Content-Encoding: gzip, gzip", twice := gzip.compress(once)).read_bytes() == twice
    for body, words in {gzip.compress(bytes(2 << 20)): "over 1 MiB", once[:-4]: "damaged", b"plain": "damaged"}.items():
        with pytest.raises(ValueError, match=words):
            download(b"Content-Encoding: gzip", body)


def test_a_download_has_a_deadline(download, monkeypatch):
    monkeypatch.setattr(add_sources, "DEADLINE_S", 1)
    with pytest.raises(ValueError, match="took over 1 s"):
        download(b"A: b", endless=b"HTTP/1.1 103 Early Hints\r\n\r\n", status=b"103 Early Hints")


@pytest.mark.parametrize("date", [b"soon", b"1 Jan 99999999999999999999 00:00 GMT", b"31 Feb 2001 25:00 +9999"])
def test_a_bad_last_modified_counts_as_none(download, date):
    assert os.stat(download(b"Last-Modified: " + date)).st_mtime == 0
