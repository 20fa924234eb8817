"""Small simulated swarms, and seeded schedules of everything that can go wrong with them."""

import math
import random
from collections import Counter

from swarm.scheduling import decisions as out
from swarm.scheduling.decisions import SchedulerConfig
from swarm.scheduling.training import repartition
from swarm.scheduling.training.planning.cost_model import ModelCosts, ParameterBytes, PartSize
from swarm.scheduling.training.planning.layout import Layout
from swarm.simulation.engine import SimulatedRun
from swarm.simulation.node import Hardware
from swarm.simulation.world import NetworkFaults, World
from swarm.wire import swarm_pb2 as pb

FAULTS = (
    "crash",
    "vanish",
    "freeze",
    "mute",
    "deaf",
    "cut",
    "error",
    "slow",
    "join",
    "drain",
    "overflow",
    "store",
    "coordinator",
)
OPERATIONS = ("forward", "backward", "weights", "reduce", "apply", "transfer", "save", "load")
COPY_OPERATIONS = ("copy", "replay")


def small_job(
    stages=2, microbatches=6, tied=True, precision="fp32", seconds=0.3, is_sharded=False, is_interleaved=False, each=1
):
    if is_interleaved:
        stages *= 2
    count = stages * each
    blocks = tuple(PartSize(f"block-{n}", 1000 // each) for n in range(count))
    ends = (PartSize("tied", 500),) * tied
    model = ModelCosts(
        (),
        blocks,
        (),
        ends,
        (seconds / each,) * count,
        0.0,
        (0,) * count,
        0,
        ParameterBytes(12, 8),
        boundary_bytes=1000,
    )
    layout = Layout(model, range(0, count + 1, each), pb.Partition(precision=precision, shards=[1] * is_sharded))
    layout.partition.is_interleaved = is_interleaved
    layout.partition.shards[:] = [6] * len(layout.partition.shards)
    return SimulatedRun(
        layout,
        microbatches,
        microbatches * 8,
        1000,
        memory_bytes_per_second=1e7,
        store_bytes_per_second=5e4,
        host_bytes_per_second=1e5,
        weight_parts=2,
    )


def small_world(workers, job=None, steps=8, hardware=None, seed=0, workers_at_most=0, **config):
    world = World(job or small_job(), SchedulerConfig(workers=workers_at_most, **config), seed, steps)
    for _ in range(workers):
        world.add(hardware or Hardware(bytes_per_second=1e5))
    return world


def run_schedule(
    seed,
    is_sharded=False,
    local_steps=0,
    is_brief=False,
    is_interleaved=False,
    copies=False,
    in_backward=False,
    fragments=0,
    **mutations,
):
    """A storm of faults, then calm. Returns the world and the count of each fault that struck.

    With `copies` there are backups, and blocks to move. The caller must let moves be quick: see `hasten_moves`.
    """
    rng = random.Random(seed)
    steps, storm_seconds, most = (4, 6, 4) if is_brief else (12, 25, 7)
    shape = rng.randint(1, 2 if is_sharded or local_steps or is_brief else 4), rng.randint(1, most), rng.random() < 0.5
    is_sparse = copies and rng.random() < 0.6  # Most stages have one holder, so most losses need a backup.
    if is_sparse:
        shape = rng.randint(2, 3), *shape[1:]
    if in_backward:
        shape = shape[0], 1, shape[2]
    job = small_job(*shape, "fp16", rng.choice([0.1, 0.3, 0.6]), is_sharded, is_interleaved, 1 + 3 * copies)
    job.layout.partition.in_backward = in_backward
    sizes = {"save_every": rng.choice([1, 3, 5]), "bucket_size": rng.choice([400 + 600 * is_brief, 2000])}
    if copies:
        sizes |= {"backup": rng.choice(["auto", "auto", 1, 2, 3, "off"]), "is_stage_count_fixed": rng.random() < 0.5}
    config = SchedulerConfig(
        grace=6, pause=3, local_steps=local_steps, fragments=fragments, bundle_reports_from=4, **sizes
    )
    world = World(job, config, seed, steps=steps, eval_every=rng.choice([None, 3]), **mutations)
    world.network_faults = NetworkFaults(
        0.3, rng.choice([0, 0, 0.01]), rng.choice([0, 0.1]), rng.choice([0, 0.02, 0.1])
    )
    struck = Counter()

    def add():
        memory = job.layout.memory(job.layout.stages) if rng.random() < 0.6 else job.layout.memory([0])
        world.add(Hardware(rng.choice([1, 1, 3]), rng.choice([3e4, 1e6]), 0.005, memory, rng.choice("aab")))

    def strike(fault):
        if not world.nodes:
            return
        node, other = (rng.choice(list(world.nodes.values())) for _ in range(2))
        seconds = rng.choice([0.5, 4, 10]) * rng.uniform(0.5, 1.5)
        until = world.clock.now + seconds
        struck[fault] += 1
        match fault:
            case "crash" | "vanish":
                world.crash(node.id, is_noticed=fault == "crash")
                world.clock.after(seconds, add)
            case "freeze":
                node.frozen_until = until
            case "mute":
                node.mute_until = until
            case "deaf":
                node.deaf_until = until
            case "cut":
                world.sever(node.id, other.id, 10 * seconds)
            case "error":
                node.engine.fail_in.add(rng.choice(OPERATIONS + COPY_OPERATIONS * 2 * copies))
            case "slow":
                node.slowdown = rng.choice([1, 8])
            case "join":
                add()
            case "drain":
                world.drain(node.id, seconds)
                world.clock.after(seconds * rng.random(), add)
            case "overflow":
                node.engine.overflow = True
            case "store":
                world.store_down_until = until
            case "coordinator":
                world.crash_coordinator()
                world.clock.after(seconds / 4, world.start_coordinator)

    def heal():
        world.network_faults = NetworkFaults(0.3)
        for node in world.nodes.values():
            node.engine.fail_in.clear()
            node.slowdown = 1
        world.add(Hardware())

    for _ in range(shape[0] + rng.randint(0, 1) if is_sparse else rng.randint(2, most)):
        add()
    if is_sparse:
        world.clock.at(rng.uniform(3, storm_seconds + 3), strike, rng.choice(["crash", "vanish"]))
    for _ in range(rng.randint(1, 4 if is_brief else 10)):
        world.clock.at(rng.uniform(1, storm_seconds), strike, rng.choice(FAULTS))
    world.clock.at(storm_seconds + 15, heal)
    world.run(1200)
    return world, struck


def hasten_moves(patch):
    """Have blocks move for any gain, within the few steps of a schedule."""
    for name, value in {"SETTLE_SECONDS": 0, "SETTLE_LOOKS": 1, "FIRST_REST_SECONDS": 1, "LEAST_GAIN": 1.01}.items():
        patch.setattr(repartition, f"_{name}", value)


def step_seconds(world):
    return [step.seconds for _, step in world.logged(out.Stepped)]


def run_to_step(world, step):
    world.clock.run(math.inf, lambda: world.outcome or len(world.logged(out.Stepped)) >= step)
