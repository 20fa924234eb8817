"""`swarm serve`."""

import signal
from contextlib import ExitStack
from typing import Any

from swarm.cli.display import display
from swarm.cli.doors import Doors
from swarm.settings import ServeSettings, parse_section


def serve(options: dict[str, Any], as_json: bool, doors: Doors) -> None:
    settings = parse_section(ServeSettings, {name: value for name, value in options.items() if value is not None})
    # Imported only now, so that a mistake in the options is reported at once.
    from swarm.client import probe
    from swarm.coordinator.events import Reporter
    from swarm.coordinator.hub import Fleet, NoFleet
    from swarm.coordinator.served import prepare_serving
    from swarm.coordinator.serving import ServingCoordinator
    from swarm.coordinator.state import State
    from swarm.fleet.cluster import ray_cluster
    from swarm.web.site import Site
    from swarm.wire.channels import split_address

    if doors.listen:
        split_address(doors.listen)
    with display(as_json) as show, ExitStack() as stack:
        notify = Reporter(show).notice
        served = prepare_serving(settings, notify)
        state = State(doors.state, served.settings.model)
        fleet: Fleet = NoFleet()
        if settings.workers == 0:
            served.choose_precision(has_gpus=False)
        else:
            cluster = stack.enter_context(ray_cluster())
            from swarm.fleet.fleet import serving_fleet

            fleet = serving_fleet(cluster, served, state.authority.root.pin.hex(), notify)
        site = Site(doors.http_ports, notify)
        coordinator = ServingCoordinator(served, fleet, show, probe, state, doors.listen, doors.advertise, site)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: coordinator.stop())
        coordinator.serve()
