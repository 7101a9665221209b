"""Mutual TLS between mirrors: each end trusts only the certificate that it has itself."""

import os
import ssl


def tls_context(identity: str, *, for_server: bool) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if for_server else ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_REQUIRED
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    with open(os.memfd_create("identity"), "w") as file:  # ssl takes a key only from a path
        print(identity, file=file, flush=True)
        context.load_cert_chain(path := f"/proc/self/fd/{file.fileno()}")
        context.load_verify_locations(path)
    return context
