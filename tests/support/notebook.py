"""A user's program that calls `swarm.train` before its own `ray.init` and after it. Its argument is a run file."""

import asyncio
import faulthandler
import json
import logging
import os
import signal
import sys
import tempfile

import psutil
import torch

import swarm


def process_state():
    return {
        "environment": dict(os.environ),
        "signals": [signal.getsignal(number) for number in signal.valid_signals()],
        "mask": signal.pthread_sigmask(signal.SIG_BLOCK, []),
        "switch interval": sys.getswitchinterval(),
        "logging": (logging.root.level, logging.root.handlers[:]),
        "hooks": (sys.excepthook, sys.stdout, sys.stderr, faulthandler.is_enabled()),
        "torch": (torch.get_num_threads(), torch.get_rng_state().tolist()),
        "children": {child.pid for child in psutil.Process().children()},
    }


def assert_same(before):
    after = process_state()
    changed = [name for name in before if before[name] != after[name]]
    assert not changed, (changed, before["environment"].items() ^ after["environment"].items())


def interrupt_the_group(event):
    if (event["event"], event.get("step")) == ("step", 3):
        os.killpg(0, signal.SIGINT)  # A notebook's stop button does the same.


async def first_cell(run_file):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A notebook's kernel has this one, and not asyncio's.
    before = process_state()
    try:
        swarm.train(run_file, callbacks=[interrupt_the_group])
    except KeyboardInterrupt:
        assert_same(before)
    else:
        raise AssertionError("the run was not interrupted")
    assert "ray" not in sys.modules


async def second_cell(run_file, home):
    from swarm.fleet.cluster import quiet_environment

    os.environ.update(quiet_environment(home))
    import ray

    options = {"resources": {"TPU": 0}, "include_dashboard": False, "object_store_memory": 80 << 20}
    ray.init(num_cpus=0, _temp_dir=home, **options)
    mine = ray.put("mine")
    before = process_state()
    result = await asyncio.to_thread(swarm.train, run_file)
    assert_same(before)
    assert ray.get(mine) == "mine" and len(ray.nodes()) == 1
    ray.shutdown()
    print(json.dumps([event["loss"] for event in result.history]))


if __name__ == "__main__":
    sys.setswitchinterval(0.003)
    asyncio.run(first_cell(sys.argv[1]))
    with tempfile.TemporaryDirectory(prefix="swarm", ignore_cleanup_errors=True) as folder:
        asyncio.run(second_cell(sys.argv[1], folder))
