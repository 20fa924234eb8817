"""A program that joins a Ray cluster and then calls `swarm.train`. Its arguments are an address and a run file."""

import json
import sys

import ray

import swarm

if __name__ == "__main__":
    address, run_file = sys.argv[1:]
    ray.init(address=address)
    mine = ray.put("mine")
    events = []
    result = swarm.train(run_file, callbacks=[events.append], quiet=True)
    assert ray.get(mine) == "mine"
    facts = {
        "workers": sorted({event["pid"] for event in events if event["event"] == "worker"}),
        "actors": [actor["Pid"] for actor in ray._private.state.actors().values()],
        "losses": [event["loss"] for event in result.history],
    }
    ray.shutdown()
    print(json.dumps(facts))
