"""gRPC channels and servers over TLS, set up to notice failures quickly."""

import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from swarm.errors import InputError
from swarm.wire.auth.interceptor import CERTIFICATE_KEY, PROTOCOL, PROTOCOL_KEY, SIGNATURE_KEY, AuthInterceptor
from swarm.wire.auth.pki import Credentials, RootCertificate, host_name

MAX_MESSAGE_BYTES = 64 << 20
VERSION = (PROTOCOL_KEY, str(PROTOCOL))
_MAX_STREAMS = 20_000  # Threads start on demand. A worker takes up to four of the coordinator's.

_COMMON = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    # A fixed, wide window keeps a link with a long round trip full.
    ("grpc.http2.lookahead_bytes", 16 << 20),
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.max_pings_without_data", 0),
]


def _ping_timeout(seconds: float) -> list[tuple[str, int]]:
    interval = max(2, seconds / 3)
    return [
        ("grpc.keepalive_timeout_ms", int(seconds * 1000)),
        ("grpc.http2.ping_timeout_ms", int(seconds * 1000)),
        ("grpc.keepalive_time_ms", int(interval * 1000)),
    ]


def dial(address: str, root: RootCertificate, callee: str, patience: float = 10.0) -> grpc.Channel:
    """Open an unshared connection. It fails unless `callee` answers, or after `patience` seconds of silence."""
    options = [
        *_COMMON,
        *_ping_timeout(patience),
        ("grpc.ssl_target_name_override", host_name(callee)),
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.enable_http_proxy", 0),
        ("grpc.enable_retries", 0),  # They would keep a copy of what was sent.
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.min_reconnect_backoff_ms", int(patience * 1000)),  # It is really the time allowed to connect.
        ("grpc.max_reconnect_backoff_ms", 500),
    ]
    # With a scheme, a host that is called `unix` or the like is still a host.
    return grpc.secure_channel(f"dns:///{address}", grpc.ssl_channel_credentials(root.pem), options)


def signed(credentials: Credentials, callee: str) -> tuple[tuple[str, Any], ...]:
    """Return the metadata that authenticates a call to `callee`."""
    return VERSION, (CERTIFICATE_KEY, credentials.certificate), (SIGNATURE_KEY, credentials.sign_call(callee))


def listen(address: str, auth: AuthInterceptor, patience: float = 60.0) -> tuple[grpc.Server, int]:
    """Return an unstarted server, and its port. Port 0 picks a free one."""
    options = [
        *_COMMON,
        *_ping_timeout(patience),
        ("grpc.so_reuseport", 0),
        ("grpc.http2.min_ping_interval_without_data_ms", 500),
        ("grpc.http2.max_ping_strikes", 0),
    ]
    server = grpc.server(ThreadPoolExecutor(_MAX_STREAMS, "grpc"), interceptors=[auth], options=options)
    try:
        return server, server.add_secure_port(address, grpc.ssl_server_credentials([auth.credentials.pems]))
    except RuntimeError:
        raise InputError(
            f"cannot listen on {address}: the port is taken, or the address is not this machine's"
        ) from None


def close_unstarted(server: grpc.Server) -> None:
    """Free the port of a server that never started. gRPC's `stop` does nothing to such a one."""
    server.start()
    server.stop(None)


def add_health(server: grpc.Server) -> Callable[[str, bool], None]:
    """Add the standard health service, and return a setter for named services. The server as a whole is serving."""
    servicer = health.HealthServicer()
    states = health_pb2.HealthCheckResponse
    health_pb2_grpc.add_HealthServicer_to_server(servicer, server)
    return lambda service, is_serving: servicer.set(service, states.SERVING if is_serving else states.NOT_SERVING)


def split_address(address: str) -> tuple[str, int]:
    host, colon, port = address.rpartition(":")
    if not (colon and host and port.isdecimal() and int(port) < 65536):
        raise InputError(f"an address looks like HOST:PORT, not {address!r}")
    return host, int(port)


def own_host_towards(address: str) -> str:
    """Return this machine's address on the route to another. Nothing is sent."""
    host, port = split_address(address)
    family, kind, _, _, target = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(target)
        own: str = probe.getsockname()[0]
    return f"[{own}]" if ":" in own else own
