"""A receiver of webhooks, on a socket that the test has made."""

import base64
import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PREFIX = "sandbox.lifecycle."
KINDS = "created", "forked", "updated", "paused", "resumed", "checkpointed", "killed"
SECRET = "the-signing-secret"


def registration(url, *kinds, **fields):
    events = [PREFIX + kind for kind in kinds or KINDS]
    return {"name": "tests", "url": url, "events": events, "signatureSecret": SECRET} | fields


def kind_of(event):
    return event["type"].removeprefix(PREFIX)


def is_signed(headers, body, secret=SECRET):
    """As E2B's manual has receivers check it."""
    expected = base64.b64encode(hashlib.sha256(secret.encode() + body).digest()).decode().rstrip("=")
    return (headers["e2b-signature-version"], headers["e2b-signature"]) == ("v1", expected)


class Inbox:
    def __init__(self):
        self.events = {}
        """By id, in the order of their first arrival."""

    def kinds(self, sandbox_id):
        return [kind_of(event) for event in list(self.events.values()) if event["sandbox_id"] == sandbox_id]

    @contextmanager
    def serving(self, listener):
        """It refuses what is not signed. The listener is closed afterwards."""
        inbox = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                if is_genuine := is_signed(self.headers, body):
                    event = json.loads(body)
                    inbox.events.setdefault(event["id"], event)
                self.send_response(204 if is_genuine else 401)
                self.end_headers()

            def log_message(self, *_):
                pass

        with ThreadingHTTPServer(None, Handler, bind_and_activate=False) as server:
            server.socket.close()
            server.socket = listener
            threading.Thread(target=server.serve_forever, args=[0.05]).start()
            try:
                yield
            finally:
                server.shutdown()
