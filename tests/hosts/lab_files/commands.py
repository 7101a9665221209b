#!/usr/bin/python3
"""The lab's command channel: a line of JSON with the arguments in, a line with the outcome out."""

import json
import socketserver
import subprocess


class Command(socketserver.StreamRequestHandler):
    def handle(self):
        done = subprocess.run(json.loads(self.rfile.readline()), capture_output=True, text=True, errors="replace")
        self.wfile.write(json.dumps([done.returncode, done.stdout, done.stderr]).encode() + b"\n")


socketserver.ThreadingTCPServer(("", 7479), Command).serve_forever()
