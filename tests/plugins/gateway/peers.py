"""A strict HTTP server that keeps what it is sent, and a client's side of an exchange."""

import h11

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"


class Recording:
    def __init__(self):
        self.requests, self.bodies, self.connections = [], [], 0

    async def __call__(self, reader, writer):
        self.connections += 1
        parser = h11.Connection(h11.SERVER)
        while not isinstance(event := parser.next_event(), h11.ConnectionClosed):
            if event is h11.NEED_DATA:
                parser.receive_data(await reader.read(1 << 16))
            elif isinstance(event, h11.Request):
                self.requests.append(event)
                self.bodies.append(b"")
            elif isinstance(event, h11.Data):
                self.bodies[-1] += event.data
            else:
                assert not event.headers, "a trailer has been passed on"
                for part in (
                    h11.Response(status_code=200, reason="OK", headers=[("Content-Length", "2")]),
                    h11.Data(b"ok"),
                ):
                    writer.write(parser.send(part))
                parser.send(h11.EndOfMessage())
                if parser.our_state is h11.MUST_CLOSE:
                    return
                parser.start_next_cycle()

    def values(self, part):
        """For each request, those of the headers whose names have that part."""
        return [[value.decode() for name, value in each.headers if part.encode() in name] for each in self.requests]


def get(*lines, host="site.test"):
    return "\r\n".join(["GET / HTTP/1.1", f"Host: {host}", *lines, "", ""]).encode()


async def exchange(streams, request):
    """The head and the body of a reply that has a length."""
    reader, writer = streams
    writer.write(request)
    head = await reader.readuntil(b"\r\n\r\n")
    return head, await reader.readexactly(int(head.lower().partition(b"content-length: ")[2].split()[0]))
