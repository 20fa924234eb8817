"""Real fleets whose actors only occupy their GPU, so that they can run on a mock cloud's make-believe cards.

Run as a program, it starts a fleet for each line of its input, which is JSON with settings. It prints their events.
"""

import json
import sys
import time
from types import SimpleNamespace

import ray

from swarm.fleet import actor_pool
from swarm.fleet.cluster import ray_cluster
from swarm.settings import parse_settings


class IdleActor:
    def __init__(self, *_):
        pass

    def status(self, seconds=0.0):
        time.sleep(seconds)
        return ray.get_runtime_context().get_node_id(), ""


def say(event, **fields):
    print(json.dumps({"event": event, **fields}) + "\n", end="", flush=True)  # One write keeps threads apart.


def main():
    actor_pool._RemoteWorker = ray.remote(IdleActor)
    actor_pool.ActorOptions = SimpleNamespace  # Unpickling the real one would have each actor import PyTorch.
    settings = {"model": "m", "data": {"path": "d"}, "device": "cuda", "steps": 1}
    listener = SimpleNamespace(
        started=lambda worker: say("started"),
        died=lambda worker, cause: say("died", cause=cause),
        failed=lambda error: say("died", cause=str(error)),
    )
    with ray_cluster() as cluster:
        for number, line in enumerate(sys.stdin):
            run = parse_settings(settings | {"output": f"memory://{number}"} | json.loads(line))
            run, fleet = actor_pool.training_fleet(cluster, run, "run", lambda text: say("notice", text=text))
            say("plan", precision=run.precision)
            fleet.start("invite", 1, listener)


if __name__ == "__main__":
    main()
