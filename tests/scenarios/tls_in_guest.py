"""An HTTPS server in a guest, on port 8443 of all addresses and port 8444 of loopback."""

from tests.scenarios.shell import run

_SERVER = r"""
import os, select, socket, ssl
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain("certificate.pem", "key.pem")
listeners = [socket.create_server(address) for address in (("", 8443), ("127.0.0.1", 8444))]
if os.fork():
    os._exit(0)
os.setsid()
os.closerange(0, 3)
while True:
    for listener in select.select(listeners, [], [])[0]:
        with context.wrap_socket(listener.accept()[0], server_side=True) as connection:
            connection.recv(65536)
            connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 6\r\nConnection: close\r\n\r\nby TLS")
"""
_CERTIFY = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=elsewhere.invalid"


def serve_tls(sandbox):
    sandbox.files.write("tls_server.py", _SERVER)
    run(sandbox, f"{_CERTIFY} -out certificate.pem -keyout key.pem && python3 -IS tls_server.py")
