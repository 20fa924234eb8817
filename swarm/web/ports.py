"""The ports that a command answers HTTP on: plain on loopback, and over TLS anywhere else."""

import socket
import ssl
from typing import NamedTuple

from swarm.coordinator.state_dir import StateDir
from swarm.web.server import bind, is_loopback


class Ports(NamedTuple):
    sockets: list[tuple[socket.socket, ssl.SSLContext | None]]
    urls: dict[str, str]  # By scheme.


def open_ports(state: StateDir, asked: tuple[int | None, int | None], host: str, advertised_host: str) -> Ports:
    """`asked` has the ports for HTTP and HTTPS. One that is not asked for stays as at the last start."""
    asked_http, asked_https = asked
    http_port, https_port = state.http_ports
    plain = bind("127.0.0.1", asked_http, http_port)
    http_port = plain.getsockname()[1]
    ports = Ports([(plain, None)], {"http": f"http://127.0.0.1:{http_port}"})
    if not is_loopback(host) or asked_https is not None:
        secure = bind(host, asked_https, https_port)
        https_port = secure.getsockname()[1]
        ports.sockets.append((secure, _tls_context(state, advertised_host)))
        ports.urls["https"] = f"https://{advertised_host}:{https_port}"
    state.update(http_ports=(http_port, https_port))
    return ports


def _tls_context(state: StateDir, host: str) -> ssl.SSLContext:
    """Issue a certificate for HTTPS, and leave the root certificate beside it for clients to trust."""
    state.write("https.pem", state.authority.certify_https([host, "localhost", "127.0.0.1"]))
    state.write("authority.crt", state.authority.root.pem)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(state.folder / "https.pem")
    return context
