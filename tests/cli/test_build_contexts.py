"""POST /templates/contexts, as far as it goes without a VM."""

import pytest
import zstandard

from tests.images.tars import member, symlink, tar

SECRET = "a-secret-of-the-host"


def refusal(host, content, **query):
    reply = host.api("POST", "/templates/contexts", content=content, params={"name": "made"} | query)
    assert reply.status_code == 400, reply.text + host.log()
    assert list((host.home / "contexts").iterdir()) == []
    return reply.json()["message"]


def dockerfile(text, encoding="utf-8"):
    return member("Dockerfile", text.encode(encoding))


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "not a plain tar"),
        (tar(member("other")), "no Dockerfile"),
        (tar(member("../Dockerfile")), "outside it"),
        (tar(dockerfile("FROM scratch\r\nMISTAKE x\r\n", "utf-16")), "line 2"),
        (tar(dockerfile("FROM scratch\nCOPY é /\n"), member("é"), member(".dockerignore", "é".encode())), "é"),
        (tar(dockerfile("#" * (2 << 20))), "1 MiB"),
    ],
    ids=["empty", "no Dockerfile", "outside", "from PowerShell", "ignored", "large"],
)
def test_a_bad_context_is_refused_with_the_reason(host, content, reason):
    assert reason in refusal(host, content)


def test_a_dockerfile_cannot_take_the_hosts_memory(host):
    squaring = f"ARG A={'x' * 100_000}\nARG A=${{A//x/$A}}\n"
    assert "expand to more than" in refusal(host, tar(dockerfile(f"{squaring}FROM scratch\n")))


def test_no_link_leads_to_a_file_of_the_host(host, tmp_path):
    (secret := tmp_path / SECRET).write_text(f"{SECRET} x\n")
    assert "no Dockerfile" in refusal(host, tar(symlink("Dockerfile", str(secret))))
    copying = dockerfile(f"FROM scratch\nCOPY link/{SECRET} /\n")
    assert "line 2" in refusal(host, tar(copying, symlink("link", str(tmp_path))))


def test_a_parameter_that_would_have_no_effect_is_refused(host):
    assert "buildArgs" in refusal(host, tar(dockerfile("FROM scratch\n")), buildArgs="{}")


def test_the_host_names_the_urls_of_add_and_fetches_none(host):
    urls = [f"{host.url}/{name}" for name in ("first", "second")]
    text = f"FROM scratch\nARG URL={urls[1]}\nADD {urls[0]} /\nADD --unpack=true $URL /\n"
    reply = host.api("POST", "/templates/contexts?name=made", content=tar(dockerfile(text)))
    assert (reply.status_code, [each["url"] for each in reply.json()["downloads"]]) == (200, urls)


def test_the_confined_reader_has_all_the_code_that_it_needs(host):
    """It can import nothing. The URL at the end shows that it got there, and keeps the build from starting."""
    text = f"""# syntax=docker/dockerfile:1
FROM scratch AS first
ENV A="é ${{B:-b}}" C=${{A/é/e}}
COPY --parents --exclude=*.md --chmod=u+x **/f[a-z]* /
ADD packed /
COPY <<END /inline
$A
END
FROM base
RUN --mount=type=cache,target=/a --mount=from=first,target=/first --mount=target=/context ["true"]
HEALTHCHECK --interval=1m5s CMD true
EXPOSE 80-82/udp
STOPSIGNAL SIGINT
ONBUILD RUN true
ADD {host.url}/last /
"""
    files = member("a/file"), member("packed", zstandard.compress(tar(member("inner"))))
    reply = host.api("POST", "/templates/contexts?name=made", content=tar(dockerfile(text), *files))
    assert reply.status_code == 200, reply.text + host.log()
