"""Sparse local steps and 4-bit activations against exact training. All but `gradients` need root.

python -m benchmarks.home_links (exact | sparse | link | activations | gradients) TEXT_FILE

`exact` gives the held-out loss to compare with. `sparse` gives the loss and the bytes on 2 and 4 replicas, and
`activations` those of a 4-bit stage boundary. `gradients` measures what such boundaries do to a pretrained model.
`link` compares speeds over a slow link, through a kill and a join. The text must be ASCII.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import network
from benchmarks.common import SMOL, report, run_file
from benchmarks.paced_run import PacedSwarm
from swarm.fleet.cluster import ray_cluster
from swarm.wire.int8_codec import decode_int8, encode_int8
from tests.support import training_swarm

TINY_LLAMA = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 176,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "vocab_size": 128,
}
LINK_LLAMA = TINY_LLAMA | {"hidden_size": 192, "intermediate_size": 512, "num_hidden_layers": 4}
SEQ_LEN = 64
BATCH = 16
STEPS = 900
RATES = 3e-3, 2e-3, 5e-3  # Exact training tries each. Every other run has the first.
SPARSE = {"local_steps": {"every": 16, "lr": 1.5}, "compression": {"gradients": "topk"}}
# By replicas. Each synchronises as often as 500 times fewer bytes allow.
OFTEN = {2: {"every": 6, "lr": 1.25}, 4: {"every": 12, "lr": 1.5}}
HOME = 20e6, 0.1  # bits a second, and the round trip's seconds
LINK_BATCHES = 256, 512  # Each step waits a round trip, so the length of a step decides the result.
LINK_STEPS = 15, 45  # before the kill, and after it


def _settings(folder, text, model=TINY_LLAMA, lr=RATES[0], **changes):
    """Train on a text's bytes, and hold out its last tenth."""
    starts = range(0, len(text) - SEQ_LEN + 1, SEQ_LEN)
    rows = [json.dumps({"input_ids": list(text[start : start + SEQ_LEN])}) + "\n" for start in starts]
    training_rows = len(rows) * 9 // 10
    Path(folder, "train.jsonl").write_text("".join(rows[:training_rows]))
    Path(folder, "held-out.jsonl").write_text("".join(rows[training_rows:]))
    settings = {
        "data": {"path": f"{folder}/train.jsonl", "seq_len": SEQ_LEN},
        "eval": {"path": f"{folder}/held-out.jsonl", "every": STEPS // 3, "max_sequences": 512},
        "steps": STEPS,
        "batch_size": BATCH,
        "optimizer": {"lr": lr, "warmup_steps": 30},
        "stages": 1,
        "transport": "stream",  # Shared memory has no counter.
    }
    return run_file(folder, model, **settings | changes)


def _bytes_between(pids):
    """Return what the kernel has counted on the TCP connections that join two of these processes."""
    listing = subprocess.check_output(["ss", "--tcp", "--info", "--numeric", "--processes", "--oneline"], text=True)
    received = {}
    for line in listing.splitlines():
        if (pid := re.search(r"pid=(\d+)", line)) and int(pid[1]) in pids:
            ports = tuple(address.rpartition(":")[2] for address in line.split()[3:5])
            count = re.search(r"bytes_received:(\d+)", line)
            received[ports] = int(count[1]) if count else 0
    return sum(count for ports, count in received.items() if ports[::-1] in received)


class Result(NamedTuple):
    losses: list[float]  # held out, after each third of the run
    between_workers: float  # bytes a step
    all_bytes: float


def _train(text, workers, counted=None, **changes):
    """Run a coordinator and forked workers, without Ray. With `counted`, stop after counting that many steps' bytes."""
    replicas = workers // changes.get("stages", 1)
    last = counted or STEPS - 1
    with tempfile.TemporaryDirectory() as folder:
        settings = _settings(folder, text, microbatch_size=BATCH // replicas, timeouts={"silence": 60}, **changes)
        with training_swarm.Swarm(settings, workers, hold_at=1) as swarm:
            events = swarm.events
            events.wait_for(lambda: len(events.active()) == workers)
            pids = {worker["pid"] for worker in events.active()}
            before = _bytes_between(pids), network.loopback_bytes()
            swarm.release(until=last + 1)
            events.wait_for(lambda: any(each["event"] == "step" and each["step"] == last for each in events.all[-9:]))
            after = _bytes_between(pids), network.loopback_bytes()
            if events.of("worker", state="lost"):
                raise RuntimeError("a worker was lost")
            if not counted:
                swarm.release()
                swarm.finish()
    losses = [event["loss"] for event in events.of("eval")]
    return Result(losses, *((end - start) / last for start, end in zip(before, after, strict=True)))


def _report_loss(name, result):
    curve = ", ".join(f"{loss:.4f}" for loss in result.losses)
    report(f"{name}: held-out loss", f"{result.losses[-1]:.4f}", f"after each third {curve}")


def _report_bytes(result, plain, target=""):
    for what, own, other in zip(("between workers", "in all"), result[1:], plain[1:], strict=True):
        report(f"  fewer bytes {what}", f"{other / own:,.1f}x", f"{own:,.0f} a step against {other:,.0f}{target}")
        target = ""


@contextmanager
def _isolated():
    network.isolate()
    training_swarm.DEADLINE = 3600
    with tempfile.TemporaryDirectory() as os.environ["XDG_STATE_HOME"]:
        yield


@_isolated()
def exact(text):
    """Its loss does not depend on the number of workers."""
    for lr in RATES:
        _report_loss(f"exact training at lr {lr:g}", _train(text, 1, lr=lr))


@_isolated()
def sparse(text):
    for replicas, local_steps in OFTEN.items():
        result = _train(text, replicas, **SPARSE | {"local_steps": local_steps})
        _report_loss(f"sparse local steps on {replicas} replicas", result)
        _report_bytes(result, _train(text, replicas, counted=20), "; target 500x")


@_isolated()
def activations(text):
    rounded = _train(text, 2, stages=2, compression={"activations": "int4"})
    _report_loss("4-bit activations between 2 stages", rounded)
    _report_bytes(rounded, _train(text, 2, counted=20, stages=2))


class _Boundary(torch.autograd.Function):
    @staticmethod
    def forward(context, hidden, is_int4):
        context.is_int4 = is_int4
        return decode_int8(encode_int8(hidden, is_int4))

    @staticmethod
    def backward(context, gradient):
        return decode_int8(encode_int8(gradient, context.is_int4)), None


def gradients(text):
    """Round at the three boundaries of four stages, in plain `transformers`."""
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    ids = torch.tensor(AutoTokenizer.from_pretrained(SMOL)(text[:8000].decode())["input_ids"][:1024]).view(4, -1)

    def measure():
        loss = model(ids, labels=ids).loss
        return loss.item(), torch.cat([each.flatten() for each in torch.autograd.grad(loss, model.parameters())])

    exact_loss, exact = measure()
    for bits in (8, 4):
        hooks = [
            model.model.layers[block].register_forward_hook(
                lambda _block, _inputs, output, bits=bits: _Boundary.apply(output, bits == 4)
            )
            for block in (7, 15, 22)
        ]
        loss, gradient = measure()
        detail = f"loss {loss:.4f} against {exact_loss:.4f}"
        report(f"{bits}-bit activations: gradient's error", f"{(gradient - exact).norm() / exact.norm():.1%}", detail)
        for hook in hooks:
            hook.remove()


class _FarVolunteer:
    """`swarm join` on the far side of a link."""

    def __init__(self, link, swarm, folder):
        command = ["nsenter", f"--net={link.far}", sys.executable, "-m", "swarm", "join", "--threads=1", "--json"]
        environment = os.environ | {"SWARM_INVITE": swarm.invite, "SWARM_CACHE": tempfile.mkdtemp(dir=folder)}
        self._process = subprocess.Popen(command, stdout=subprocess.DEVNULL, env=environment)

    def kill(self):
        for process in (self._process, *psutil.Process(self._process.pid).children(recursive=True)):
            process.kill()
        self._process.wait()


def link(text):
    """A fleet worker is beside the coordinator, and a volunteer across the link. Its checks are on."""
    wire = network.Link()
    sys.setswitchinterval(0.0005)
    with ray_cluster() as cluster:
        for batch in LINK_BATCHES:
            _over_link(text, cluster, wire, batch)


def _over_link(text, cluster, wire, batch):
    wire.shape(*HOME)
    seconds = []
    with tempfile.TemporaryDirectory() as folder:
        changes = {"workers": 1, "batch_size": batch, "microbatch_size": 8, "eval": None, **SPARSE}
        with closing(PacedSwarm(cluster, _settings(folder, text, LINK_LLAMA, **changes), f"{network.NEAR}:0")) as swarm:
            volunteer = _FarVolunteer(wire, swarm, folder)
            try:
                swarm.wait_for_workers(2)
                swarm.steps(2)
                for shape in (HOME, ()):
                    wire.shape(*shape)
                    known = set(swarm.workers)
                    start = time.time()
                    swarm.allow(sum(LINK_STEPS))
                    steady = [swarm.next("step") for _ in range(LINK_STEPS[0])][-1]["time"] - start
                    volunteer.kill()
                    volunteer = _FarVolunteer(wire, swarm, folder)
                    seconds.append((steady, [swarm.next("step") for _ in range(LINK_STEPS[1])][-1]["time"] - start))
                    if [each["state"] for name, each in swarm.workers.items() if name not in known] != ["active"]:
                        raise RuntimeError(f"the new volunteer should be at work by now: {swarm.workers}")
            finally:
                volunteer.kill()
    (steady, whole), (unshaped_steady, unshaped_whole) = seconds
    rate = sum(LINK_STEPS) * batch * SEQ_LEN / whole
    name = f"batches of {batch} at 20 Mb/s and 100 ms, against unshaped"
    report(name, f"{unshaped_whole / whole:.0%}", f"{rate:,.0f} tokens/s for {whole:.0f} s; target 90%")
    report("  before the kill", f"{unshaped_steady / steady:.0%}", f"a step takes {steady / LINK_STEPS[0]:.2f} s")


if __name__ == "__main__":
    measurements = {"exact": exact, "sparse": sparse, "link": link, "activations": activations, "gradients": gradients}
    measurements[sys.argv[1]](Path(sys.argv[2]).read_bytes())
