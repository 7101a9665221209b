"""The SDK as it talks to E2B itself: over TLS, with every address made from one domain.

Runs in a mount namespace whose /etc/hosts is its own, and adds there what a wildcard record would answer. The SDK
reads that file once, so the sandbox that takes the command is made beforehand.
"""

import sys

import httpx
from e2b import Sandbox

sandbox_id = sys.argv[1]
with open("/etc/hosts", "a") as hosts:
    print(f"127.0.0.1 api.sandbox.invalid 49983-{sandbox_id}.sandbox.invalid", file=hosts)

sandbox = Sandbox.connect(sandbox_id)
print(sandbox.commands.run("echo over TLS").stdout, end="")
print(httpx.get(f"https://{sandbox.get_host(49983)}/health").status_code)
