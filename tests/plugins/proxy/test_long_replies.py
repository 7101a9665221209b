"""A long reply with a length goes through a pipe in the kernel, and must behave as one that is copied."""

import os
import random
import socket
from contextlib import suppress

import pytest

from tests.plugins.proxy.ends import OK, opened, request, until

BODY = random.Random(1).randbytes(5 << 20)


def head(length):
    return b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % length


def pipes():
    targets = set()
    for name in os.listdir("/proc/self/fd"):
        with suppress(FileNotFoundError):
            targets.add(os.readlink(f"/proc/self/fd/{name}"))
    return {target for target in targets if target.startswith("pipe:")}


async def begun(rig, length):
    client, guest = await opened(rig)
    before = pipes()
    guest.send(head(length))
    await client.expect(head(length))
    rig.pipes = pipes() - before
    assert rig.pipes
    return client, guest


async def test_it_arrives_whole_and_both_connections_are_used_again(rig):
    client, guest = await begun(rig, len(BODY))
    guest.send(BODY)
    await client.expect(BODY)
    for reply in (head(len(BODY)) + BODY, OK):
        client.send(request())
        await guest.expect(request())
        guest.send(reply)
        await client.expect(reply)


async def test_what_follows_it_reaches_no_client(rig):
    client, guest = await begun(rig, len(BODY))
    guest.send(BODY + OK)
    await client.expect(BODY)
    client.send(request())
    (await rig.accept()).send(fresh := OK.replace(b"ok", b"no"))
    await client.expect(fresh)


async def test_one_that_breaks_off_ends_in_a_reset(rig):
    client, guest = await begun(rig, len(BODY))
    guest.writer.close()
    with pytest.raises(ConnectionResetError):
        await client.read(1)


async def test_urgent_data_does_not_stall_it(rig):
    client, guest = await begun(rig, len(BODY))
    with guest.writer.get_extra_info("socket").dup() as bare:
        bare.send(b"!", socket.MSG_OOB)
    guest.send(BODY)
    await client.expect(BODY)


@pytest.mark.parametrize("ending", ["the client leaves", "the VM stops"])
async def test_a_client_that_does_not_read_holds_the_guest_back_until(rig, ending):
    client, guest = await begun(rig, 1 << 40)
    assert await guest.flood(bytes(1 << 20)) < 64 << 20
    if ending == "the client leaves":
        client.writer.write_eof()
    else:
        rig.guest.route.ended.set_result("it was killed")
    await guest.rest()
    await until(lambda: not (pipes() & rig.pipes or rig.guest.routes_open))
