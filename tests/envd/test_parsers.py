"""The incremental parsers give the same answer wherever their input is split."""

import gzip
import random
from itertools import pairwise

import httpx
import pytest

from envd.errors import InvalidRequest
from envd.framing import END_OF_STREAM, frame, only_message
from envd.gunzip import PIECE_BYTES, Gunzip
from envd.http_wire import ChunkedBody
from envd.multipart import MultipartParser, Part

CONTENT_TYPE = "multipart/form-data; boundary=edge"


@pytest.fixture(params=range(4))
def rng(request):
    return random.Random(request.param)


def split(rng, data):
    cuts = rng.sample(range(len(data) + 1), rng.randint(0, min(len(data), 300)))
    return [data[start:end] for start, end in pairwise([0, *sorted(cuts), len(data)]) if start < end]


def near_misses(rng):
    """Content that keeps resembling a delimiter without being one."""
    return b"".join(rng.choices([b"\r\n--edg", b"\r\n", b"--", b"\r", b"x--edge", b"\0"], k=rng.randrange(12)))


def parse_form(pieces):
    parser, files = MultipartParser(CONTENT_TYPE), []
    for piece in pieces:
        for item in parser.feed(piece):
            if isinstance(item, Part):
                files.append((item.filename, bytearray()))
            else:
                files[-1][1].extend(item)
    parser.finish()
    return files


def encode_form(files):
    fields = [("file", file) for file in files]
    return httpx.Request("POST", "/", files=fields, headers={"Content-Type": CONTENT_TYPE}).read()


def test_a_form_yields_its_files(rng):
    for _ in range(100):
        files = [("".join(rng.choices('a/é ;="\\\r\n', k=6)), near_misses(rng)) for _ in range(rng.randint(1, 4))]
        body = rng.choice([b"", b"preamble\r\n"]) + encode_form(files) + rng.choice([b"", b"epilogue"])
        assert parse_form(split(rng, body)) == files


def test_a_form_cut_short_anywhere_is_refused():
    body = encode_form([("a", b"one"), ("b", b"two")]).rstrip()
    for size in range(len(body)):
        with pytest.raises(InvalidRequest):
            parse_form([body[:size]])


def test_an_endless_part_head_is_refused():
    with pytest.raises(InvalidRequest, match="longer than"):
        parse_form([b"--edge\r\n", b"x" * 20_000])


def test_a_chunked_body_yields_its_content_and_leaves_what_follows(rng):
    for _ in range(100):
        chunks = [near_misses(rng) + b"0\r\n" for _ in range(rng.randrange(5))]
        wire = b"".join(b"%X%b\r\n%b\r\n" % (len(c), rng.choice([b"", b";a=b"]), c) for c in chunks)
        wire += b"0\r\n" + rng.choice([b"", b"Trailer: x\r\n"]) + b"\r\nNEXT"
        body, buffer, content = ChunkedBody(), bytearray(), b""
        for piece in split(rng, wire):
            buffer += piece
            content += body.take(buffer)
        assert (content, body.done, buffer) == (b"".join(chunks), True, b"NEXT")


def test_gzip_members_come_out_whole_and_in_bounded_pieces(rng):
    members = [b"", rng.randbytes(1000), bytes(4 * PIECE_BYTES), bytes(rng.randrange(4 * PIECE_BYTES))]
    rng.shuffle(members)
    packed = b"".join(map(gzip.compress, members))
    for inputs in ([packed], split(rng, packed)):
        gunzip = Gunzip()
        pieces = [piece for data in inputs for piece in gunzip.feed(data)]
        gunzip.finish()
        assert b"".join(pieces) == b"".join(members)
        assert max(map(len, pieces)) <= PIECE_BYTES


def test_a_request_stream_must_be_exactly_one_plain_frame(rng):
    payload = rng.randbytes(rng.randrange(600))
    whole = frame(payload)
    assert whole == b"\0" + len(payload).to_bytes(4) + payload
    assert only_message(whole) == payload
    prefixes = [whole[:size] for size in range(len(whole))]
    for wrong in [*prefixes, whole + whole, frame(payload, 1), frame(payload, END_OF_STREAM)]:
        with pytest.raises(InvalidRequest):
            only_message(wrong)
