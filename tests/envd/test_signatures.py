import httpx
import pytest
from e2b.sandbox.signature import get_signature


@pytest.fixture
def stranger(envd):
    with httpx.Client(base_url=envd.http.base_url, trust_env=False) as client:
        yield client


def signed(envd, path, operation, user=None, seconds=None):
    signature = get_signature(str(path), operation, user, envd.token, seconds)
    query = {"path": str(path), "username": user, "signature_expiration": signature["expiration"]}
    return {name: value for name, value in query.items() if value} | {"signature": signature["signature"]}


@pytest.mark.parametrize(("user", "seconds"), [(None, None), ("root", 60)])
def test_a_signature_stands_in_for_the_token(envd, stranger, folder, user, seconds):
    path = folder / "é +:x"
    stranger.post("/files", params=signed(envd, path, "write", user, seconds), files={"file": b"text"})
    assert path.owner() == (user or "nobody")
    assert stranger.get("/files", params=signed(envd, path, "read", user, seconds)).text == "text"


def test_a_signature_grants_nothing_else(envd, stranger, folder):
    query = signed(envd, folder / "file", "read", seconds=60)
    for change in [
        {"path": f"{folder}/other"},
        {"username": "root"},
        {"signature_expiration": query["signature_expiration"] + 1},
        {"signature_expiration": "soon"},
        {"signature": "é"},
    ]:
        assert stranger.get("/files", params=query | change).status_code == 401
    assert stranger.post("/files", params=query, files={"file": b""}).status_code == 401
    query = signed(envd, folder / "file", "write")
    assert stranger.post("/process.Process/List", params=query, json={}).status_code == 401


def test_an_expired_signature_says_so(envd, stranger, folder):
    reply = stranger.get("/files", params=signed(envd, folder / "file", "read", seconds=-5))
    assert (reply.status_code, reply.json()) == (401, {"code": 401, "message": "signature is already expired"})
