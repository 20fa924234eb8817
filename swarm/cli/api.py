"""`swarm api`."""

import gc
import hashlib
import hmac
import re
import sys
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from swarm.cli.signals import on_stop_signals, unwind
from swarm.errors import InputError
from swarm.runs.listen_options import ListenOptions
from swarm.settings import ApiSettings, parse_section
from swarm.terminal.display import display
from swarm.wire import access_pb2 as access
from swarm.wire.auth.pki import parse_invite

_HOST = re.compile(r"[\w.-]+|\[[\w:.%]+\]")


def parse_api_settings(options: dict[str, Any], adapters: list[str]) -> ApiSettings:
    """Check the options that `swarm serve` and `swarm api` have in common."""
    named = dict(adapter.partition("=")[::2] for adapter in adapters)
    if len(named) != len(adapters) or not all(named.values()):
        raise InputError("--adapter takes NAME=PATH, with a name of its own for each")
    given = {name: value for name, value in options.items() if value is not None}
    return parse_section(ApiSettings, given | {"adapter": named})


def http_token_of(invites: Sequence[access.Invite]) -> str:
    """Front ends with the same invites have the same token, which gives no more than those invites do."""
    key = b"".join(sorted(invite.mac for invite in invites))
    return hmac.new(key, b"http token", hashlib.sha256).hexdigest()[:40]


def api(
    invites: list[str],
    settings: ApiSettings,
    device_name: str,
    threads: int | None,
    as_json: bool,
    listen_options: ListenOptions,
) -> None:
    parsed = [parse_invite(invite) for invite in invites]
    if len(invites) > 1 and (settings.adapter or settings.draft):
        raise InputError("--adapter and --draft are for one model, so they go with one invite")
    if not re.fullmatch(r"cpu|cuda(:\d+)?", device_name):
        raise InputError(f"--device takes cpu, cuda or cuda:N, not {device_name!r}")
    for flag, host in (("--listen", listen_options.listen), ("--advertise", listen_options.advertise)):
        if host is not None and not _HOST.fullmatch(host):
            raise InputError(f"{flag} takes a HOST, not {host!r}; the port is --https-port")

    # Imported only now, so that a mistake in the options is reported at once.
    import torch

    from swarm.coordinator.access import outward_host
    from swarm.coordinator.events import Reporter
    from swarm.coordinator.state_dir import StateDir
    from swarm.model.serving.span import avoid_cudnn_attention
    from swarm.web.api.deployment import Deployment
    from swarm.web.api.front_end import FrontEnd
    from swarm.web.ports import open_ports
    from swarm.web.server import HttpServer

    device = torch.device(device_name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"--device {device_name}: this machine has {torch.cuda.device_count()} CUDA device(s)")
    torch.set_num_threads(threads or max(1, torch.get_num_threads() // 4))
    avoid_cudnn_attention()  # A draft model may run on this machine's GPU.
    on_stop_signals(unwind)
    with display(as_json) as show, ExitStack() as stack:
        reporter = Reporter(show)
        subject = " ".join(sorted(invite.pin.hex() for invite in parsed))
        state = StateDir(listen_options.state, subject, group="api")
        host = listen_options.listen or "127.0.0.1"
        advertised = listen_options.advertise or (outward_host() if host in ("0.0.0.0", "[::]") else host)
        ports = open_ports(state, listen_options.http_ports, host, advertised)
        deployments = [Deployment.from_invite(invite, settings, device, reporter.notice) for invite in invites]
        front_end = FrontEnd(deployments, settings)
        token = http_token_of(parsed)
        state.write("api.token", token.encode() + b"\n")
        server = HttpServer(None, lambda: token)
        front_end.attach(server, lambda: token)
        stack.callback(front_end.close)
        for deployment in deployments:
            deployment.wait_until_loaded()
        sys.setswitchinterval(0.0005)
        gc.freeze()
        server.start(ports.sockets)
        stack.callback(server.close)
        stopped = threading.Event()
        on_stop_signals(lambda _: stopped.set())
        models = [deployment.name for deployment in deployments]
        reporter.emit("listening", **ports.urls, http_token=token, state=str(state.folder), models=models)
        while not stopped.wait(1):  # On Windows, only a wait with a timeout lets Ctrl-C through.
            pass
