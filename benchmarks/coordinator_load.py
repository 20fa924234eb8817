"""The coordinator's CPU time for a microbatch, with 64 paced workers in 8 stages, over real gRPC.

python -m benchmarks.coordinator_load

The workers are the simulator's, with the real protocol and no tensors, on the real clock in one other process. Each has
its own TLS connection. All of the coordinator's process counts: gRPC, heartbeats, the data and the event log.
"""

import itertools
import math
import multiprocessing
import queue
import statistics
import sys
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from benchmarks.common import report, run_file
from swarm.scheduling.decisions import HEARTBEAT_SECONDS, SchedulerConfig
from swarm.scheduling.training.worker.state_machine import WorkerProtocol
from swarm.simulation.node import Hardware, Node
from swarm.simulation.world import World
from swarm.wire import access_pb2 as access
from swarm.wire import swarm_pb2 as pb
from swarm.wire.auth.pki import parse_invite
from swarm.wire.coordinator_channel import enroll
from swarm.worker.net.coordinator_connection import CoordinatorConnection
from tests.support.fault_schedules import small_job

WORKERS = 64
STAGES = 8
MICROBATCHES = 512
STAGE_SECONDS = 0.075  # Five blocks of Llama-3-8B should take an H100 this long for 4,096 tokens.
STEPS = 4
TINY_LLAMA = {
    "model_type": "llama",
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": STAGES,
    "num_attention_heads": 2,
    "vocab_size": 64,
}


class ConnectedNode(Node):
    """A simulated worker whose control stream is real."""

    def __init__(self, world, invite, name, commands):
        super().__init__(world, name, Hardware(latency=0), WorkerProtocol)
        self._connection = CoordinatorConnection(invite.address, enroll(invite, name))
        machine = self._protocol._machine
        machine.peer.CopyFrom(self._connection.control.sign_address(access.Listening(host="127.0.0.1", port=1)))
        machine.precision = "fp32"
        threading.Thread(target=self._follow, args=(commands,), daemon=True).start()

    def _follow(self, commands):
        for command in self._connection.commands():
            if not isinstance(command, access.Bans):
                commands.put((self, command))

    def _report_now(self, report, stream, bundle=1):
        self._connection.report(report, bundle)

    def beat(self):
        self._connection.beat(pb.Heartbeat(activity=self._activity, memory_used=1))
        self._clock.after(HEARTBEAT_SECONDS, self.beat)


def run_workers(invite):
    job = small_job(STAGES, MICROBATCHES, tied=False, seconds=STAGE_SECONDS)
    world = World(replace(job, weight_parts=1, store_bytes_per_second=math.inf), SchedulerConfig(), 0)
    world.crash_coordinator()
    commands = queue.SimpleQueue()
    for number in range(WORKERS):
        node = world.nodes[f"w{number}"] = ConnectedNode(world, parse_invite(invite), f"w{number}", commands)
        world.clock.after(HEARTBEAT_SECONDS * number / WORKERS, node.beat)
    for node in world.nodes.values():
        node._enqueue(node._protocol.hello)
    start = time.monotonic()
    while True:
        world.run(time.monotonic() - start)
        try:
            node, command = commands.get(timeout=0.002)
        except queue.Empty:
            continue
        node._enqueue(node._protocol.command, command)


class PacedFleet:
    minimum = maximum = WORKERS
    head = None

    def for_training(self, settings, run, notify):
        return settings, self

    def start(self, invite, generation, listener):
        self.process = multiprocessing.get_context("spawn").Process(target=run_workers, args=(invite,), daemon=True)
        self.process.start()
        return []

    def discard(self, worker):
        raise RuntimeError(f"worker {worker} was given up on")

    def stop(self, keep_workers):
        self.process.kill()


def main():
    from swarm.runs.assembly import TrainingRun
    from swarm.runs.listen_options import ListenOptions
    from swarm.settings import parse_settings

    marks = []

    def show(event):
        if event["event"] == "notice" or event.get("state") == "lost":
            print(event, file=sys.stderr)
        if event["event"] == "step":
            marks.append((time.monotonic(), time.process_time()))
            if len(marks) > STEPS:
                raise KeyboardInterrupt

    with tempfile.TemporaryDirectory() as folder, suppress(KeyboardInterrupt):
        shape = {"stages": STAGES, "batch_size": MICROBATCHES, "microbatch_size": 1, "timeouts": {"silence": 30}}
        settings = run_file(folder, TINY_LLAMA, rows=MICROBATCHES, seq_len=8, **shape)
        options = ListenOptions(state=Path(folder, "state"))
        TrainingRun(parse_settings(settings), PacedFleet(), show, options, None).train()
    steps = list(itertools.pairwise(marks))
    rate = MICROBATCHES / statistics.median(after[0] - before[0] for before, after in steps)
    costs = sorted(1000 * (after[1] - before[1]) / MICROBATCHES for before, after in steps)
    detail = f"target under 0.5 ms; range {costs[0]:.2f}-{costs[-1]:.2f}; {rate:.0f} microbatches/s"
    report(f"the coordinator's CPU for a microbatch, {WORKERS} workers", f"{statistics.median(costs):.2f} ms", detail)


if __name__ == "__main__":
    main()
