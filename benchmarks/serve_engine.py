"""The API's loop with the compute taken away, and what it does when workers fail or prompts arrive.

python -m benchmarks.serve_engine [cpu] [paced] [stalls] [prefill]
"""

import asyncio
import gc
import itertools
import multiprocessing
import os
import random
import signal
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import psutil
import torch
import transformers

from benchmarks.api_load import PLAIN, chunks, complete, complete_all, metric, session
from benchmarks.common import Command, report, spread
from benchmarks.serve_faults import MODEL, serving
from tests.support.byte_tokenizer import VOCABULARY, byte_tokenizer
from tests.support.serving_swarm import Serving

ROUNDS = 5
PROMPT = 16


def save_tiny(folder, blocks, tokenizer, vocabulary):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "max_position_embeddings": 4096}
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**sizes, num_hidden_layers=blocks, vocab_size=vocabulary, eos_token_id=None)
    )
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model.eval()


def ids(count, vocabulary=256):
    return random.choices(range(3, vocabulary), k=count)


def cpu_seconds(processes):
    """The scheduler's own count, in nanoseconds, is far finer than the clock ticks that psutil reports."""
    tasks = (task for process in processes for task in Path(f"/proc/{process.pid}/task").iterdir())
    return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9


def cpu(requests=64, new=128):
    """Every process of the command counts, Ray's own too. The baseline is `generate` on one batch, with one thread."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "tiny")
        local = save_tiny(folder, 1, transformers.AutoTokenizer.from_pretrained(MODEL), 49152)
        with Command("serve", folder, "--workers", 1, "--threads", 1, "--state", f"{scratch}/state") as command:
            listening = command.until("listening")
            command.until("ready")
            front_end = psutil.Process(command.process.pid)
            for title, temperature in (("greedy", 0), ("sampled", 1)):
                options = {"do_sample": True, "top_k": 0} if temperature else {}
                body = PLAIN | {"model": "tiny", "max_tokens": new, "stream": True, "temperature": temperature}
                rows = []
                for _ in range(ROUNDS + 1):
                    prompts = [ids(PROMPT, 49152) for _ in range(requests)]
                    groups = [front_end, *front_end.children(recursive=True)], [front_end]
                    before = list(map(cpu_seconds, groups))
                    complete_all(listening, [body | {"prompt": prompt} for prompt in prompts])
                    ours = [cpu_seconds(group) - earlier for group, earlier in zip(groups, before, strict=True)]
                    batch = torch.tensor(prompts)
                    start = time.process_time()
                    local.generate(batch, attention_mask=torch.ones_like(batch), max_new_tokens=new, **options)
                    rows.append([1000 * each / (requests * new) for each in (*ours, time.process_time() - start)])
                ratios = [total / theirs for total, _, theirs in rows[1:]]
                total, own, theirs = map(statistics.median, zip(*rows[1:], strict=True))
                detail = f"target 1.5x; {spread(ratios)}; {total:.3f} ms against {theirs:.3f} ms"
                report(f"CPU time a token, {title}, against a local batch", f"{statistics.median(ratios):.2f}x", detail)
                report("  of which the front end's", f"{own:.3f} ms", "target under 0.1 ms")


@contextmanager
def paced_swarm(blocks, sleep):
    """The coordinator and the front end are in this process, tuned as `swarm serve` tunes them."""
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_STATE_HOME"] = scratch
        save_tiny(Path(scratch, "tiny"), blocks, byte_tokenizer(), VOCABULARY)
        workers = [{"max_blocks": 1, "delay": sleep}] * blocks
        with Serving(Path(scratch, "tiny"), scratch, workers, api={}) as swarm:
            sys.setswitchinterval(0.0005)
            gc.freeze()
            yield swarm.events.wait("listening")


def tokens_a_second(listening, requests):
    """Return the rate of tokens once all requests run, and the share of the cores that is in use meanwhile."""
    while metric(listening, "swarm_num_requests_running") < requests:
        time.sleep(0.2)
    time.sleep(0.5)
    psutil.cpu_percent()
    rates = []
    earlier = time.perf_counter(), metric(listening, "swarm_generation_tokens_total")
    for _ in range(ROUNDS):
        time.sleep(2)
        now = time.perf_counter(), metric(listening, "swarm_generation_tokens_total")
        rates.append((now[1] - earlier[1]) / (now[0] - earlier[0]))
        earlier = now
    assert metric(listening, "swarm_num_requests_running") == requests
    return rates, psutil.cpu_percent()


def paced(spans=4, requests=256, seconds=13):
    """A token must sleep once in every span, so the sleeps allow each request one token in the sum of them."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as clients:
        for sleep in (0.005, 0.02):
            with paced_swarm(spans, sleep) as listening:
                body = PLAIN | {"model": "tiny", "max_tokens": round(seconds / (spans * sleep)), "stream": True}
                load = clients.submit(complete_all, listening, [body | {"prompt": ids(4)} for _ in range(requests)])
                rates, busy = tokens_a_second(listening, requests)
                load.result()
            shares = [rate * spans * sleep / requests for rate in rates]
            detail = f"{spread(shares)}; {statistics.median(rates):,.0f} tokens/s; the cores are {busy:.0f}% busy"
            title = f"{spans} spans that sleep {1000 * sleep:g} ms, {requests} streams"
            report(title, f"{statistics.median(shares):.0%}", f"target 90% at 5 ms; {detail}")


async def stream_with_fault(listening, body, at_token, strike):
    times = []
    text = ""
    async with session(listening) as http:
        async for now, choice in chunks(http, body):
            times.append(now)
            text += choice["text"]
            if len(times) == at_token:
                strike()
    return text, [later - earlier for earlier, later in itertools.pairwise(times)]


def busy_workers(command, action):
    """Return the workers that took the most CPU time during an action, one for each span."""
    workers = command.active()
    before = [cpu_seconds([psutil.Process(worker["pid"])]) for worker in workers]
    action()
    used = {
        worker["worker"]: cpu_seconds([psutil.Process(worker["pid"])]) - earlier
        for worker, earlier in zip(workers, before, strict=True)
    }
    spans = sorted({tuple(worker["blocks"][0]) for worker in workers})
    return [
        max((w for w in workers if tuple(w["blocks"][0]) == span), key=lambda w: used[w["worker"]]) for span in spans
    ]


def stalls():
    """The longest gap in a stream of SmolLM2 on two spans with a spare each. It includes the replay of 96 tokens."""
    with serving(4) as command:
        for number, target in ((signal.SIGKILL, 0.2), (signal.SIGSTOP, 1)):
            longest = []
            for trial in range(4):
                body = PLAIN | {"model": MODEL, "prompt": ids(64, 40000), "max_tokens": 64, "logprobs": 0}
                victims = []

                def strike(trial=trial, victims=victims, number=number):
                    victims.append(busy_workers(command, lambda: time.sleep(0.05))[trial % 2])
                    os.kill(victims[0]["pid"], number)

                failovers = metric(command.listening, "swarm_num_failovers_total")
                text, gaps = asyncio.run(stream_with_fault(command.listening, body, 28, strike))
                assert metric(command.listening, "swarm_num_failovers_total") == failovers + 1
                longest.append(max(gaps))
                while command.workers[victims[0]["worker"]]["state"] != "lost":
                    command.next_event()
                if number == signal.SIGSTOP:
                    os.kill(victims[0]["pid"], signal.SIGKILL)
                while len(command.active()) < 4:
                    command.next_event()
                assert text == asyncio.run(stream_with_fault(command.listening, body, 0, None))[0]
            detail = f"target {target} s; {spread(longest)}"
            report(f"a stream's longest gap after {number.name}", f"{statistics.median(longest):.2f} s", detail)


async def beside_long_prompts(listening, prompts=6, length=1024):
    """Return the gaps of four streams while long prompts come one after another, and the prompts' times."""
    gaps = []
    waits = []

    async def stream(http):
        body = PLAIN | {"model": MODEL, "prompt": ids(PROMPT, 40000), "max_tokens": 4000, "logprobs": 0}
        earlier = None
        async for now, _ in chunks(http, body):
            gaps.append(now - (earlier or now))
            earlier = now

    async with session(listening) as http:
        streams = [asyncio.create_task(stream(http)) for _ in range(4)]
        await asyncio.sleep(2)
        gaps.clear()
        for _ in range(prompts):
            start = time.monotonic()
            await complete(http, PLAIN | {"model": MODEL, "prompt": ids(length, 40000), "max_tokens": 1})
            waits.append(time.monotonic() - start)
        for task in streams:
            task.cancel()
    return gaps, waits


def prefill():
    """Two workers of one thread hold the whole of SmolLM2 each, either alike or with one set apart."""
    for title, options in (("without", ()), ("with", ("--prefill-workers", 1))):
        with serving(2, *options, blocks=30) as command:
            gaps, waits = asyncio.run(beside_long_prompts(command.listening))
        percentiles = statistics.quantiles(gaps, n=100)
        detail = f"mean {1000 * statistics.mean(gaps):.0f} ms; 99th percentile {1000 * percentiles[98]:.0f} ms"
        detail += f"; a prompt of 1,024 takes {statistics.median(waits):.2f} s"
        report(f"time between tokens, {title} a prefill worker", f"{1000 * percentiles[49]:.0f} ms", detail)


if __name__ == "__main__":
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    random.seed(0)
    benchmarks = {benchmark.__name__: benchmark for benchmark in (cpu, stalls, prefill, paced)}
    for name in sys.argv[1:] or benchmarks:
        benchmarks[name]()
