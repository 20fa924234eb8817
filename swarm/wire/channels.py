"""gRPC channels and servers, set up to notice failures quickly, and the token that every call needs."""

import hmac
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc

from swarm.errors import InputError

PROTOCOL = 1
MAX_MESSAGE_BYTES = 64 << 20
_MAX_STREAMS = 20_000  # threads start on demand: a worker takes up to four of the coordinator's

_COMMON = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    # A fixed, wide window keeps a link with a long round trip full.
    ("grpc.http2.lookahead_bytes", 16 << 20),
    ("grpc.http2.bdp_probe", 0),
    ("grpc.keepalive_time_ms", 2000),
    ("grpc.http2.max_pings_without_data", 0),
]


def _ping_timeout(seconds: float) -> list[tuple[str, int]]:
    return [("grpc.keepalive_timeout_ms", int(seconds * 1000)), ("grpc.http2.ping_timeout_ms", int(seconds * 1000))]


def dial(address: str, patience: float = 10.0) -> grpc.Channel:
    """A connection of its own, which fails once the other end has not answered for `patience` seconds."""
    options = [
        *_COMMON,
        *_ping_timeout(patience),
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.enable_http_proxy", 0),
        ("grpc.enable_retries", 0),  # they would keep a copy of what was sent
        ("grpc.initial_reconnect_backoff_ms", 100),
        ("grpc.min_reconnect_backoff_ms", int(patience * 1000)),  # despite its name, the time allowed to connect
        ("grpc.max_reconnect_backoff_ms", 500),
    ]
    return grpc.insecure_channel(address, options)


def credentials(token: str) -> tuple[tuple[str, str], ...]:
    return ("authorization", f"Bearer {token}"), ("swarm-protocol", str(PROTOCOL))


class _Doorkeeper(grpc.ServerInterceptor):
    def __init__(self, token: Callable[[], str]) -> None:
        self._token = token

    def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        given = dict(handler_call_details.invocation_metadata)
        if not hmac.compare_digest(given.get("authorization", "").encode(), f"Bearer {self._token()}".encode()):
            refusal = grpc.StatusCode.UNAUTHENTICATED, "the swarm's token is missing or wrong"
        elif given.get("swarm-protocol") != str(PROTOCOL):
            refusal = grpc.StatusCode.FAILED_PRECONDITION, f"this swarm speaks protocol {PROTOCOL}; install its release"
        else:
            return continuation(handler_call_details)
        return grpc.stream_stream_rpc_method_handler(lambda _, context: context.abort(*refusal))


def listen(address: str, token: Callable[[], str]) -> tuple[grpc.Server, int]:
    """An unstarted server, and its port. Port 0 picks a free one."""
    options = [
        *_COMMON,
        *_ping_timeout(60),
        ("grpc.so_reuseport", 0),
        ("grpc.http2.min_ping_interval_without_data_ms", 500),
        ("grpc.http2.max_ping_strikes", 0),
    ]
    pool = ThreadPoolExecutor(_MAX_STREAMS, "grpc")
    server = grpc.server(pool, interceptors=[_Doorkeeper(token)], options=options)
    try:
        return server, server.add_insecure_port(address)
    except RuntimeError:
        raise InputError(
            f"cannot listen on {address}: the port is taken, or the address is not this machine's"
        ) from None


def split_address(address: str) -> tuple[str, int]:
    host, colon, port = address.rpartition(":")
    if not (colon and host and port.isdecimal() and int(port) < 65536):
        raise InputError(f"an address looks like HOST:PORT, not {address!r}")
    return host, int(port)


def own_host_towards(address: str) -> str:
    """This machine's address on the route to another. Nothing is sent."""
    host, port = split_address(address)
    family, kind, _, _, target = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(target)
        own: str = probe.getsockname()[0]
    return f"[{own}]" if ":" in own else own
