"""Ways to get a dashboard and to read its server, and the events of a long run for one to show."""

import math
import os
import random
import tempfile
import urllib.error
import urllib.request
from contextlib import closing, contextmanager
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from swarm.web.page_feed import PageFeed
from swarm.web.server import HttpServer, bind
from tests.support.cli import run_main
from tests.support.training_swarm import PROCESSES, eventually

HOSTILE = '<img src=x onerror="throw 1">"\\{x}'


def get(url, context=None, **headers):
    try:
        with urllib.request.urlopen(urllib.request.Request(url, headers=headers), context=context) as answer:
            return answer.status, answer.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, ""


def samples(url):
    families = text_string_to_metric_families(get(f"{url}/metrics")[1])
    return {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}


@contextmanager
def dashboard_command(output):
    """Run `swarm dashboard`, and yield its URL."""
    with tempfile.TemporaryDirectory() as folder:
        process = PROCESSES.Process(target=run_main, args=(["dashboard", str(output)], dict(os.environ), folder, None))
        process.start()
        printed = Path(folder, "out")
        try:
            eventually(lambda: (printed.exists() and printed.read_text().endswith("\n")) or not process.is_alive())
            assert process.is_alive(), Path(folder, "err").read_text()
            yield printed.read_text().strip()
        finally:
            process.kill()
            process.join()


@contextmanager
def showing(summary):
    """Serve a summary's page, and yield its URL."""
    listener = bind("127.0.0.1", None)
    with closing(HttpServer(PageFeed(summary), lambda: "token")) as server:
        server.start([(listener, None)])
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"


def loss_at(step):
    return round(2 + 100 / (step + 20) + 0.1 * math.sin(step), 4)


def long_run(steps, incidents, workers, now):
    """Yield the events of a run in 16 stages that has taken a step each second, and ends at about `now`."""
    chance = random.Random(0)
    time = now - steps - 10 * incidents
    blocks = {f"w-{number:08x}": [[number % 16 * 2, number % 16 * 2 + 2]] for number in range(workers)}
    where = {"host": HOSTILE, "device": "NVIDIA H100 80GB HBM3", "devices": 1, "parallel": {}}

    def event(kind, **fields):
        return {"event": kind, "time": time, **fields}

    yield event("plan", steps=2 * steps)
    for name, held in blocks.items():
        yield event("worker", worker=name, state="active", blocks=held, reason="", **where)
    for step in range(1, steps + 1):
        time += 1
        sizes = {"tokens": 1000, "input_tokens": 1000, "seconds": 1.0}
        scalars = {"margin": step / steps, HOSTILE: 1.0}
        yield event("step", step=step, loss=loss_at(step), grad_norm=1.0, scalars=scalars, **sizes)
        if (step + 1) % (steps // incidents) == 0:
            name = chance.choice(list(blocks))
            held = blocks[f"r-{step:08x}"] = blocks.pop(name)
            yield event("worker", worker=name, state="lost", blocks=[], reason=HOSTILE, **where)
            time += 10
            yield event("worker", worker=f"r-{step:08x}", state="active", blocks=held, reason="", **where)
    yield event("samples", step=steps, samples=[{"prompt": HOSTILE, "completion": HOSTILE, "is_truncated": False}])
    load = {"state": "active", "memory": 80 << 30, "memory_used": 61 << 30, "peak_flops": 1e6, "tokens": 10**9}
    load |= {"tokens_per_second": 1234.5, "busy": 0.9, "share": 1 / workers, "volunteer": False}
    rows = [{"worker": name, "blocks": held, **where, **load} for name, held in blocks.items()]
    stages = [[first, first + 2, 1000.0 + first] for first in range(0, 32, 2)]
    overview = {"model": HOSTILE, "blocks": 32, "missing": 0, "flops_per_token": 1e3}
    overview["has_checkpoint"] = False
    overview["risks"] = [
        {"blocks": [0, 2], "fallback": "backup", "steps": 2, "is_of_node": True},
        {"blocks": [2, 4], "fallback": "backup", "steps": 0, "is_of_node": False},
        {"blocks": [4, 6], "fallback": "checkpoint", "steps": steps - 1, "is_of_node": False},
    ]
    yield event("vitals", workers=rows, stages=stages, **overview) | {"kind": "training"}
