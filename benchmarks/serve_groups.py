"""A worker with tensor=2 against one process with one thread and with two, through the API of `swarm serve`.

python -m benchmarks.serve_groups [latency] [overhead]

`latency` also gives each process's memory. `overhead` takes the compute away, with one block of hidden size 64.
"""

import asyncio
import statistics
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

from benchmarks.api_load import PLAIN, chunks, complete_all, session
from benchmarks.common import MIB, Command, report, spread
from benchmarks.serve_engine import cpu_seconds, ids, save_tiny
from benchmarks.serve_faults import MODEL
from tests.support.byte_tokenizer import VOCABULARY, byte_tokenizer

ROUNDS = 9
PROMPT = 64
NEW = 64
GROUP = "tensor=2"
LAYOUTS = {
    GROUP: ("--threads", 1, "--parallel", GROUP),
    "one thread": ("--threads", 1),
    "two threads": ("--threads", 2),
}


@contextmanager
def served(model, names):
    """Yield a command for each of these layouts."""
    with ExitStack() as stack:
        commands = {}
        for name in names:
            state = stack.enter_context(tempfile.TemporaryDirectory())
            command = stack.enter_context(Command("serve", model, "--workers", 1, *LAYOUTS[name], "--state", state))
            command.listening = command.until("listening")
            command.until("ready")
            commands[name] = command
        yield commands


def ranks_of(command):
    (worker,) = command.active()
    leader = psutil.Process(worker["pid"])
    return [leader, *leader.children()]


def own_memory(process):
    """Return the MiB that belong to no file."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("RssAnon:")[2].split()[0]) * 1024 / MIB


async def stream(listening, body):
    """Return a stream's text, and its mean milliseconds between tokens."""
    async with session(listening) as http:
        received = [(now, choice["text"]) async for now, choice in chunks(http, body)]
    return "".join(text for _, text in received), 1000 * (received[-1][0] - received[0][0]) / (body["max_tokens"] - 1)


def compare(title, times):
    """Report the group's times against each other layout's. The first turn warms up."""
    ours, *others = times
    report(f"{title}, {ours}", f"{statistics.median(times[ours][1:]):.3f} ms")
    for name in others:
        ratios = [own / theirs for own, theirs in zip(times[ours][1:], times[name][1:], strict=True)]
        detail = f"{spread(ratios)}; against {statistics.median(times[name][1:]):.3f} ms"
        report(f"  against {name}", f"{statistics.median(ratios):.2f}x", detail)


def latency():
    with served(MODEL, LAYOUTS) as commands:
        for name, command in commands.items():  # The worker loads the LM head only with the first request.
            report(
                f"Memory of each process when ready, {name}",
                ", ".join(f"{own_memory(p):.0f}" for p in ranks_of(command)),
                "MiB",
            )
        times = {name: [] for name in commands}
        for _ in range(ROUNDS + 1):
            body = PLAIN | {"model": MODEL, "prompt": ids(PROMPT, 40000), "max_tokens": NEW}
            texts = set()
            for name, command in commands.items():
                text, milliseconds = asyncio.run(stream(command.listening, body))
                texts.add(text)
                times[name].append(milliseconds)
            assert len(texts) == 1, texts
        compare("Time between one stream's tokens", times)


def overhead(new=256):
    with tempfile.TemporaryDirectory() as scratch:
        save_tiny(Path(scratch, "tiny"), 1, byte_tokenizer(), VOCABULARY)
        with served(Path(scratch, "tiny"), [GROUP, "one thread"]) as commands:
            for name, command in commands.items():
                sizes = ", ".join(f"{own_memory(process):.0f}" for process in ranks_of(command))
                report(f"Memory of each process with next to no weights, {name}", sizes, "MiB")
            for streams in (1, 64):
                times = {name: [] for name in commands}
                for _ in range(ROUNDS + 1):
                    bodies = [PLAIN | {"model": "tiny", "prompt": ids(16), "max_tokens": new} for _ in range(streams)]
                    for name, command in commands.items():
                        leader = ranks_of(command)[:1]
                        before = cpu_seconds(leader)
                        complete_all(command.listening, bodies)
                        times[name].append(1000 * (cpu_seconds(leader) - before) / new)
                compare(f"The leader's CPU time for a token of each of {streams} streams", times)


if __name__ == "__main__":
    for benchmark in (latency, overhead):
        if benchmark.__name__ in sys.argv[1:] or not sys.argv[1:]:
            benchmark()
