"""Makes a registry proxy redirect each download to a signed link, as most public registries do."""

import re
from urllib.parse import urlsplit


class Redirects:
    """Use it as the `interfere` of the registry's proxy, and of the proxy at `address` if that is another."""

    def __init__(self, registry, address):
        self._registry = registry
        self._address = address
        self._blobs = {}
        self.signature = 1
        """Change it, and the links that have been given out expire."""
        self.refuse = lambda exchange: exchange.answer(403)
        self.logins = []
        """The Authorization header of each request for a link."""

    def __call__(self, exchange):
        url = urlsplit(exchange.path)
        if link := re.fullmatch(r"/signed/(\d+)/v2/(.+)/blobs/(.+)", url.path):
            self.logins.append(exchange.asked["Authorization"])
            self._serve(exchange, *link.groups()[1:]) if int(link[1]) == self.signature else self.refuse(exchange)
        elif exchange.gives_blob:
            exchange.answer(307, Location=f"http://{self._address}/signed/{self.signature}{url.path}")

    def _serve(self, exchange, repository, digest):
        if digest not in self._blobs:
            self._blobs[digest] = self._registry.blob(repository, digest)
        blob = self._blobs[digest]
        if wanted := exchange.asked["Range"]:
            first, last = map(int, wanted.removeprefix("bytes=").split("-"))
            exchange.answer(206, blob[first : last + 1], Content_Range=f"bytes {first}-{last}/{len(blob)}")
        else:
            exchange.answer(200, blob)
