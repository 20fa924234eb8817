"""`swarm serve`."""

import gc
import re
import sys
from contextlib import ExitStack, closing
from typing import Any

from swarm.cli.api import parse_api_settings
from swarm.cli.signals import on_stop_signals, unwind
from swarm.errors import InputError
from swarm.precision import stored_precision
from swarm.runs.listen_options import ListenOptions
from swarm.settings import ServeSettings, parse_section
from swarm.terminal.display import display


def _given(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def worker_range(text: str | None) -> dict[str, int]:
    """Return the settings for `--workers N` or `--workers MIN:MAX`."""
    if text is None:
        return {}
    if not re.fullmatch(r"[0-9]{1,9}(:[0-9]{1,9})?", text):
        raise InputError(f"--workers takes a number, or MIN:MAX as in 2:8, not {text!r}")
    return dict(zip(("workers", "max_workers"), map(int, text.split(":")), strict=False))


def serve(
    options: dict[str, Any], api: dict[str, Any], adapters: list[str], as_json: bool, listen_options: ListenOptions
) -> None:
    settings = parse_section(ServeSettings, _given(options))
    api_settings = parse_api_settings(api, adapters)

    # Imported only now, so that a mistake in the options is reported at once.
    import torch

    from swarm.client import probe
    from swarm.coordinator.events import Reporter
    from swarm.coordinator.interfaces import Fleet, NoFleet
    from swarm.coordinator.serving.adapter_store import AdapterStore
    from swarm.coordinator.serving.coordinator import ServingCoordinator
    from swarm.coordinator.serving.preflight import resolve_served_model
    from swarm.coordinator.state_dir import StateDir
    from swarm.fleet.source import RayFleets
    from swarm.model.serving.span import avoid_cudnn_attention
    from swarm.web.api.deployment import Deployment
    from swarm.web.api.front_end import FrontEnd
    from swarm.web.app import WebApp
    from swarm.wire.channels import split_address

    if listen_options.listen:
        split_address(listen_options.listen)
    on_stop_signals(unwind)
    with display(as_json) as show, ExitStack() as stack:
        notify = Reporter(show).notice
        served = resolve_served_model(settings, notify)
        deployment = Deployment.beside_coordinator(served, api_settings)
        front_end = FrontEnd([deployment], api_settings)
        state = StateDir(listen_options.state, served.settings.model)
        adapter_store = AdapterStore(state, deployment.name, deployment.load_adapter, api_settings.adapter)
        fleet: Fleet = NoFleet()
        if settings.workers == 0:
            served = served.on_devices(stored_precision(served.config))
            if settings.precision == "auto" and served.model.precision != "fp32":
                advice = "for volunteers on CPUs, use --precision fp32; for T4 and V100 cards, fp16"
                notify(f"serving in {served.model.precision}, as stored; {advice}")
        else:
            fleets = stack.enter_context(closing(RayFleets()))
            served = served.on_devices(fleets.best_precision(served.settings, notify))
            fleet = fleets.for_serving(served.settings, served.id, state.authority.root.pin.hex(), notify)
        web_app = WebApp(listen_options.http_ports, notify, api=front_end)
        coordinator = ServingCoordinator(
            served, fleet, show, probe, state, listen_options.listen, listen_options.advertise, web_app, adapter_store
        )
        on_stop_signals(lambda _: coordinator.stop())
        # The head shares its machine with the coordinator, and often with workers.
        torch.set_num_threads(max(1, torch.get_num_threads() // 4) if settings.threads == "auto" else settings.threads)
        avoid_cudnn_attention()  # A draft model may run on this machine's GPU.
        sys.setswitchinterval(0.0005)
        gc.freeze()
        coordinator.serve()
