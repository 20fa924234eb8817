"""One worker with several ranks: its speed against PyTorch's own sharding, a rank's memory, and the longest sequence.

python -m benchmarks.device_groups [fsdp] [tensor] [state] [context]
"""

import os
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import psutil

from benchmarks.baselines import Peer
from benchmarks.common import MIB, SMALL_LLAMA, SMOL, interpreter, peak_of, report, run_file
from benchmarks.paced_run import PacedSwarm
from benchmarks.train_throughput import WIDE_LLAMA, compare
from swarm.fleet.cluster import ray_cluster

# In the second, the collectives and the update dominate, as they do on a GPU.
WORKLOADS = {
    "small Llama, 16 x 128 tokens": {"batch_size": 16, "microbatch_size": 8},
    "50M, 2 x 8 tokens": {"model": WIDE_LLAMA, "seq_len": 8, "batch_size": 2, "microbatch_size": 2},
}
LARGER = "HuggingFaceTB/SmolLM2-360M-Instruct"
BASE_LENGTH = 4096


def speed(cluster, parallel, peer_name):
    for title, changes in WORKLOADS.items():
        with tempfile.TemporaryDirectory() as folder:
            settings = run_file(folder, workers=1, stages=1, parallel=parallel, recompute=False, **changes)
            with (
                closing(PacedSwarm(cluster, settings)) as swarm,
                closing(Peer(settings, None, schedule=peer_name)) as peer,
            ):
                compare(f"{parallel}, {title}", swarm, {peer_name: (peer, "target 0.95x; ")}, 5, 2)


def memory_of_ranks(cluster, base, **changes):
    """Return the most that any rank holds beyond the interpreter: between steps, and at the peak of a step."""
    with tempfile.TemporaryDirectory() as folder:
        # With a cap, even a distant one, freed memory goes back to the system.
        settings = run_file(folder, rows=8, workers=1, stages=1, recompute=False, memory="20GiB", **changes)
        with closing(PacedSwarm(cluster, settings)) as swarm:
            swarm.steps(1)
            (worker,) = swarm.workers.values()
            leader = psutil.Process(worker["pid"])
            ranks = [leader, *leader.children()]
            for rank in ranks:  # The peak then leaves out the measuring and loading at the start.
                Path(f"/proc/{rank.pid}/clear_refs").write_text("5")
            swarm.steps(1)
            resting = max(rank.memory_info().rss for rank in ranks)
            return resting - base, max(peak_of(rank.pid) for rank in ranks) - base


def state(cluster, base):
    """With so few tokens, a rank's memory is its weights, gradients and optimizer state."""
    for model in (SMOL, LARGER):
        few_tokens = {"model": model, "seq_len": 8, "batch_size": 4, "microbatch_size": 4}
        alone = memory_of_ranks(cluster, base, **few_tokens)
        sharded = memory_of_ranks(cluster, base, parallel={"fsdp": 4, "zero": 3}, **few_tokens)
        for when, own, whole in zip(("between steps", "at the peak"), sharded, alone, strict=True):
            detail = f"target 35%; {own / MIB:.0f} MiB against {whole / MIB:.0f}"
            report(f"fsdp=4, {model.rpartition('/')[2]}: a rank's memory {when}", f"{own / whole:.1%}", detail)


def context(cluster, base):
    """The cap is one device's peak at the base length. Each length that is reported has trained under it."""

    def peak_at(length, **changes):
        model = SMALL_LLAMA | {"max_position_embeddings": 4 * BASE_LENGTH}
        return memory_of_ranks(cluster, base, model=model, seq_len=length, batch_size=1, microbatch_size=1, **changes)[
            1
        ]

    cap = peak_at(BASE_LENGTH)
    length = 2 * BASE_LENGTH
    while (peak := peak_at(length, parallel={"context": 2})) > cap:
        length = int(length * cap / peak) // 128 * 128
    detail = f"target 1.7x; {length} tokens in {peak / MIB:.0f} MiB against {BASE_LENGTH} in {cap / MIB:.0f}"
    report("context=2: the longest sequence under one cap", f"{length / BASE_LENGTH:.2f}x", detail)


def main(names):
    os.environ.setdefault("SWARM_ONEDNN", "0")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    sys.setswitchinterval(0.0005)
    base = interpreter()
    with ray_cluster() as cluster:
        benchmarks = {
            "fsdp": lambda: speed(cluster, {"fsdp": 2}, "FSDP2"),
            "tensor": lambda: speed(cluster, {"tensor": 2}, "PyTorch's tensor parallelism"),
            "state": lambda: state(cluster, base),
            "context": lambda: context(cluster, base),
        }
        for name in names:
            benchmarks[name]()


if __name__ == "__main__":
    main(sys.argv[1:] or ["fsdp", "tensor", "state", "context"])
