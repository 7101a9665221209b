"""The SDK as it talks to E2B itself: over TLS, with every address made from one domain.

Runs in a mount namespace whose /etc/hosts is its own, and adds there what a wildcard record would answer.
"""

import httpx
from e2b import Sandbox


def resolve(name):
    with open("/etc/hosts", "a") as hosts:
        print("127.0.0.1", name, file=hosts)


resolve("api.sandbox.invalid")
with Sandbox.create() as sandbox:
    resolve(sandbox.get_host(49983))
    print(sandbox.commands.run("echo over TLS").stdout, end="")
    print(httpx.get(f"https://{sandbox.get_host(49983)}/health").status_code)
