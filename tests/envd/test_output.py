from envd.output import BUFFER_BYTES, CHUNK_BYTES, Output


async def read_rest(output, reader):
    output.close()
    data = b""
    while chunk := await output.read(reader):
        data += chunk.data
    return data


async def test_with_no_reader_the_command_runs_on_and_its_latest_output_is_kept():
    flowing = []
    output = Output(flowing.append)
    lines = [b"%099d\n" % number for number in range(30_000)]
    for line in lines:
        output.append(b"stdout", line)
    assert all(flowing)
    with output.attach() as reader:
        kept = await read_rest(output, reader)
    assert b"".join(lines).endswith(kept)
    assert BUFFER_BYTES - 2 * CHUNK_BYTES < len(kept) <= BUFFER_BYTES


async def test_a_new_reader_gets_only_what_no_reader_has_had():
    output = Output(lambda flowing: None)
    with output.attach() as first:
        output.append(b"stdout", b"seen")
        await output.read(first)
        output.append(b"stdout", b"missed")
    with output.attach() as second:
        assert await read_rest(output, second) == b"missed"


async def test_the_slowest_reader_sets_the_pace_until_it_leaves():
    flowing = [True]
    output = Output(flowing.append)
    with output.attach() as fast:
        with output.attach():
            for _ in range(BUFFER_BYTES // CHUNK_BYTES + 1):
                assert flowing[-1]
                output.append(b"stdout", bytes(CHUNK_BYTES))
                await output.read(fast)
            assert not flowing[-1]
        assert flowing[-1]
