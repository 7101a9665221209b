"""The operations under /secrets."""

import pytest

from agentenv_host.plugin.errors import ConflictError, NotFoundError


@pytest.fixture
async def node(start_node):
    return await start_node()


async def test_a_secret_is_found_by_name_or_id_until_it_is_deleted(node):
    made = await node.call("create", name="My_Key", value="first value", metadata={"a": "b"})
    assert (made["name"], made["placeholder"], made["currentVersion"]) == ("my_key", "${e2b.secrets.my_key}", 1)
    assert await node.call("get", "MY_KEY") == await node.call("get", made["secretID"]) == made
    assert "placeholder" not in await node.call("get", "my_key", includePlaceholder="false")
    with pytest.raises(ConflictError, match="already a secret"):
        await node.call("create", name="my_key", value="x")

    kept, replaced = [
        await node.call("update", "my_key", value="later value", **more) for more in ({}, {"metadata": {}})
    ]
    assert (kept["metadata"], replaced["metadata"], replaced["currentVersion"]) == ({"a": "b"}, {}, 3)
    assert "placeholder" not in kept
    assert " value" not in str([made, kept, *(path.read_text() for path in node.host.home.glob("secrets/*"))])

    await node.call("delete", made["secretID"])
    await node.call("create", name="my_key", value="x")
    for reference in (made["secretID"], "../gateway_key"):
        with pytest.raises(NotFoundError):
            await node.call("delete", reference)


async def test_pages_list_each_secret_once(node):
    for name in "abcde":
        await node.call("create", name=name, value="x")
    pages = [await node.call("search", limit=2)]
    while token := node.last_call.headers.get("X-Next-Token"):
        pages.append(await node.call("search", limit=2, nextToken=token))
    assert (list(map(len, pages)), sorted(each["name"] for page in pages for each in page)) == ([2, 2, 1], [*"abcde"])


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        ({"name": "SEC_a"}, "marks an id"),
        ({"name": "a\n"}, "pattern"),
        ({"value": "from a file\r\n"}, "line end"),
        ({"value": ""}, "at least 1"),
        ({"metadata": {"é" * 65: ""}}, "128 bytes"),
        ({"metadata": {str(number): "x" * 1000 for number in range(9)}}, "8192 bytes"),
    ],
)
async def test_a_bad_secret_is_refused(node, wrong, words):
    with pytest.raises(ValueError, match=words):
        await node.call("create", **{"name": "a", "value": "b"} | wrong)
