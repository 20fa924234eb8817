"""Training over a slow link, and the bytes that 8-bit transfers and local steps save. It needs root.

python -m benchmarks.slow_links [slow | 2x1 | 2x2] [bytes TEXT_FILE]

`slow` measures two layouts. In 2x1 each of two stages has one worker, so only activations cross the link. In 2x2 each
stage has a replica on either side, so its gradients are all-reduced over the link too.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path

import psutil

from benchmarks import network
from benchmarks.baselines import Peer
from benchmarks.common import SEQ_LEN, SMALL_LLAMA, Training, report, run_file, spread
from benchmarks.paced_run import PacedSwarm
from swarm.fleet.cluster import ray_cluster

SLOW = 200e6, 0.1  # bits a second, and the round trip's seconds
STAGES = 2
BATCH = 64
TURNS = 3  # Each ratio is the median of this many.
STEPS = 2  # in a turn
BYTE_LLAMA = SMALL_LLAMA | {"hidden_size": 192, "intermediate_size": 512, "num_hidden_layers": 4, "vocab_size": 256}
SYNC_EVERY = 30
TRAINING_STEPS = 300


def _sides(swarm, volunteers):
    """Return, for each stage, the side of the link that each of its replicas is on."""
    far = {child.pid for volunteer in volunteers for child in psutil.Process(volunteer.pid).children()}
    sides = []
    for blocks in swarm.stages:
        replicas = [worker for worker in swarm.workers.values() if list(blocks) in worker["blocks"]]
        sides.append(sorted("far" if worker["pid"] in far else "near" for worker in replicas))
    return sides


@contextmanager
def _swarm_across(link, cluster, replicas):
    """Run as many actors beside the coordinator as volunteers across the link, each with one stage."""
    each_side = STAGES * replicas // 2
    with tempfile.TemporaryDirectory() as folder:
        changes = {"workers": each_side, "stages": STAGES, "batch_size": BATCH, "microbatch_size": 2}
        settings = run_file(folder, checks={"rate": 0}, **changes)
        swarm = PacedSwarm(cluster, settings, f"{network.NEAR}:0")
        command = ["nsenter", f"--net={link.far}", sys.executable, "-m", "swarm", "join", "--threads=1", "--json"]
        volunteers = []
        try:
            for number in range(each_side):
                environment = os.environ | {"SWARM_INVITE": swarm.invite, "SWARM_CACHE": f"{folder}/cache-{number}"}
                volunteers.append(subprocess.Popen(command, stdout=subprocess.DEVNULL, env=environment))
            while [len(worker["blocks"]) for worker in swarm.workers.values()] != [1] * (2 * each_side):
                if any(volunteer.poll() is not None for volunteer in volunteers):
                    raise RuntimeError("a volunteer ended before it had a stage")
                swarm.steps(1)
            yield swarm, settings
            sides = _sides(swarm, volunteers)
            if replicas > 1 and sides != [["far", "near"]] * STAGES:
                raise RuntimeError(f"a stage's replicas should be on opposite sides of the link, but are {sides}")
        finally:
            swarm.close()
            for volunteer in volunteers:
                volunteer.kill()
                volunteer.wait()


def _unshaped_seconds(swarm, link):
    link.shape()
    seconds = swarm.seconds_per_step(STEPS)
    link.shape(*SLOW)
    return seconds


def _report_kept(layout, shaped, unshaped, note):
    kept = [fast / slow for fast, slow in zip(unshaped, shaped, strict=True)]
    rate = BATCH * SEQ_LEN / statistics.median(shaped)
    detail = f"{spread(kept)}; {rate:,.0f} tokens/s; {note}"
    report(f"{layout} workers, 200 Mb/s and 100 ms, against unshaped", f"{statistics.median(kept):.0%}", detail)


def pipeline(link, cluster):
    """Measure two stages without replicas against the unshaped link, and against PyTorch's 1F1B."""
    shaped = []
    unshaped = []
    leads = []
    with _swarm_across(link, cluster, replicas=1) as (swarm, settings):
        second_stage_start = swarm.stages[1][0]
        with closing(Peer(settings, second_stage_start, link)) as peer:
            peer.seconds_per_step(1)
            for _ in range(TURNS):
                shaped.append(swarm.seconds_per_step(STEPS))
                leads.append(peer.seconds_per_step(STEPS) / shaped[-1])
                unshaped.append(_unshaped_seconds(swarm, link))
    _report_kept("2x1", shaped, unshaped, "no gradient crosses the link; target 90%")
    report("  against 1F1B over the same link", f"{statistics.median(leads):.2f}x", f"target 1.4x; {spread(leads)}")


def replicated(link, cluster):
    """Measure two stages of two replicas against the unshaped link. Workers that share cores hide some of its cost."""
    shaped = []
    unshaped = []
    with _swarm_across(link, cluster, replicas=2) as (swarm, _):
        for _ in range(TURNS):
            shaped.append(swarm.seconds_per_step(STEPS))
            unshaped.append(_unshaped_seconds(swarm, link))
    _report_kept("2x2", shaped, unshaped, f"gradients cross the link; 4 workers on {os.cpu_count()} cores")


def slow(*measurements):
    link = network.Link()
    link.shape(*SLOW)
    os.environ["GLOO_SOCKET_IFNAME"] = network.DEVICE
    sys.setswitchinterval(0.0005)
    with ray_cluster() as cluster:
        for measure in measurements:
            measure(link, cluster)


def _train(text, **changes):
    """Train on a text's bytes, less its last tenth. Returns the bytes sent in a step, and the loss on that tenth."""
    starts = range(0, len(text), SEQ_LEN)
    rows = [json.dumps({"input_ids": list(text[start : start + SEQ_LEN])}) + "\n" for start in starts]
    training_rows = len(rows) * 9 // 10
    with tempfile.TemporaryDirectory() as folder:
        train_path = Path(folder, "train.jsonl")
        train_path.write_text("".join(rows[:training_rows]))
        held_out_path = Path(folder, "held-out.jsonl")
        held_out_path.write_text("".join(rows[training_rows:]))
        settings = run_file(
            folder,
            BYTE_LLAMA,
            data={"path": str(train_path), "seq_len": SEQ_LEN},
            eval={"path": str(held_out_path), "every": TRAINING_STEPS},
            steps=TRAINING_STEPS,
            batch_size=16,
            optimizer={"lr": 2e-3, "warmup_steps": 30},
            **changes,
        )
        with Training(folder, settings) as training:
            # Counting starts and ends halfway between two synchronisations, so that it covers a whole number of them.
            training.steps(SYNC_EVERY // 2)
            counted_steps = TRAINING_STEPS - SYNC_EVERY
            before = network.loopback_bytes()
            training.steps(counted_steps)
            sent = network.loopback_bytes() - before
            return sent / counted_steps, training.until("eval")["loss"]


def _compare_traffic(name, text, layout, option, target):
    plain_bytes, plain_loss = _train(text, **layout)
    own_bytes, loss = _train(text, **layout, **option)
    detail = f"held-out loss {loss:.4f} against {plain_loss:.4f} ({loss / plain_loss - 1:+.2%}); target {target}"
    report(f"{name}: fewer bytes", f"{plain_bytes / own_bytes:.2f}x", detail)


def traffic(path):
    """Every byte between the processes counts: TLS, TCP, commands and Ray's own."""
    network.isolate()
    text = Path(path).read_bytes()
    int8 = {"compression": {"activations": "int8", "gradients": "int8"}}
    _compare_traffic("8-bit transfers, 2x2 workers", text, {"workers": 4, "stages": 2}, int8, "3.5x; within 1%")
    diloco = {"local_steps": {"every": SYNC_EVERY}}
    _compare_traffic(f"local steps every {SYNC_EVERY}, 2 replicas", text, {"workers": 2, "stages": 1}, diloco, "25x")


MEASUREMENTS = {"slow": [pipeline, replicated], "2x1": [pipeline], "2x2": [replicated]}

if __name__ == "__main__":
    arguments = iter(sys.argv[1:] or ["slow"])
    for argument in arguments:
        if argument == "bytes":
            traffic(next(arguments))
        else:
            slow(*MEASUREMENTS[argument])
