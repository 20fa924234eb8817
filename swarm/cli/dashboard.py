"""`swarm dashboard`: a run's page from its output alone, while it trains or afterwards."""

import sys
import time
from contextlib import suppress

from swarm.errors import InputError, describe
from swarm.logs import log_exception
from swarm.storage.output import EventLogReader, Output
from swarm.web.checkpoint_list import CheckpointList
from swarm.web.page_feed import PageFeed
from swarm.web.run_summary import RunSummary
from swarm.web.server import HttpServer, bind

_REFRESH_SECONDS = 10.0


def dashboard(url: str, port: int | None) -> None:
    output = Output(url)
    summary = RunSummary(is_caught_up=False)
    if output.record() is None:
        raise InputError(f"{url} holds no run")
    history = EventLogReader(output)
    listener = bind("127.0.0.1", port)

    def refresh() -> None:
        try:
            for event in history.news():
                summary.add(event)
        except Exception as error:
            is_outage = isinstance(error, OSError)
            problem = describe(error) if is_outage else log_exception(error, "reading the run's events")
            print(f"swarm: cannot read the run's events: {problem}", file=sys.stderr)

    refresh()
    checkpoints = CheckpointList(url)
    checkpoints.refresh()
    feed = PageFeed(summary, checkpoints, is_live=False)
    server = HttpServer(feed, token=lambda: "")  # With no token, it answers only on loopback.
    server.start([(listener, None)])
    print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    with suppress(KeyboardInterrupt):
        while True:
            time.sleep(_REFRESH_SECONDS)
            refresh()
