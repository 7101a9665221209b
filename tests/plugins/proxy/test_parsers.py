"""The bytes that are handed to another process begin exactly with the request that is to be answered next."""

import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from agentenv_plugins.proxy.parsers import RequestParser
from tests.plugins.proxy.ends import CHUNKED, request

H2C = b"Connection: Upgrade\r\nUpgrade: h2c\r\n"
bodies = st.lists(st.sampled_from([b"\r", b"\n", b"\r\n\r\n", b"0", request()]), min_size=1, max_size=4).map(b"".join)


@st.composite
def requests(draw):
    offer, body = draw(st.sampled_from([b"", H2C])), draw(bodies)
    trailer = draw(st.sampled_from([b"", b"A: b\r\n"]))
    forms = [
        request(offer),
        request(offer + b"Content-Length: 0\r\n", b"PUT"),
        request(offer + b"Content-Length: %d\r\n" % len(body), b"PUT") + body,
        request(offer + CHUNKED, b"PUT") + b"%x\r\n%b\r\n0\r\n%b\r\n" % (len(body), body, trailer),
    ]
    return draw(st.sampled_from([b"", b"\r\n"])) + draw(st.sampled_from(forms))


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(st.lists(requests(), min_size=1, max_size=5), st.lists(st.integers(1, 200), min_size=1, max_size=5))
def test_however_requests_are_split_into_reads(sent, read_sizes):
    parser, data, sizes = RequestParser(), b"".join(sent), itertools.cycle(read_sizes)
    while data:
        parser.feed(data[: (size := next(sizes))])
        data = data[size:]
    assert len(parser.messages) == len(sent)
    for index, message in enumerate(parser.messages):
        parser.forget_before(message)
        assert parser.unserved().lstrip(b"\r\n") == b"".join(sent[index:]).lstrip(b"\r\n")
