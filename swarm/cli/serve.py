"""`swarm serve`."""

import signal
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from swarm.cli.display import display
from swarm.settings import ServeSettings, parse_section


def serve(
    options: dict[str, Any], as_json: bool, listen: str | None, advertise: str | None, folder: Path | None
) -> None:
    settings = parse_section(ServeSettings, {name: value for name, value in options.items() if value is not None})
    # Imported only now, so that a mistake in the options is reported at once.
    from swarm.client import probe
    from swarm.coordinator.events import Reporter
    from swarm.coordinator.hub import Fleet, NoFleet
    from swarm.coordinator.served import prepare_serving
    from swarm.coordinator.serving import ServingCoordinator
    from swarm.coordinator.state import State
    from swarm.fleet.cluster import ray_cluster
    from swarm.wire.channels import split_address

    if listen:
        split_address(listen)
    with display(as_json) as show, ExitStack() as stack:
        served = prepare_serving(settings, Reporter(show).notice)
        state = State(folder, served.settings.model)
        fleet: Fleet = NoFleet()
        if settings.workers == 0:
            served.choose_precision(has_gpus=False)
        else:
            cluster = stack.enter_context(ray_cluster())
            from swarm.fleet.fleet import count_gpus, serving_fleet

            served.choose_precision(count_gpus() > 0)
            fleet = serving_fleet(cluster, served, state.authority.root.pin.hex())
        coordinator = ServingCoordinator(served, fleet, show, probe, state, listen, advertise)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: coordinator.stop())
        coordinator.serve()
