"""256 clients of `swarm api` on a small model, while workers and the coordinator are killed and clients hang up.

python -m benchmarks.serve_soak [SECONDS]
"""

import asyncio
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, aclosing, suppress
from queue import Empty

import aiohttp
import psutil
import torch
from transformers import AutoModelForCausalLM

from benchmarks.api_load import chunks, metric, session
from benchmarks.common import Command, report
from tests.support.byte_tokenizer import VOCABULARY, byte_tokenizer
from tests.support.ray_cluster import ray_nodes
from tests.support.tiny_models import save_tiny_model

CLIENTS = 256
WORKERS = 4
NEW = 32
PAUSE_SECONDS = 15
CLEAR_LEAD = 1e-3  # A prompt is used only if rounding cannot tip the choice of any of its tokens.


def references(folder, tokenizer):
    """Prompts with a few shared openings, and the local model's tokens for each."""
    rng = random.Random(0)
    local = AutoModelForCausalLM.from_pretrained(folder)
    found = []
    openings = [[rng.randrange(256) for _ in range(48)] for _ in range(4)]
    ending = tokenizer.encode("a")  # A reply to a prompt that ends within a character would have part of its text.
    for length in range(1, 100, 5):
        rows = torch.tensor([rng.choice(openings) + rng.choices(range(256), k=length) + ending for _ in range(24)])
        options = {"max_new_tokens": NEW, "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
        result = local.generate(rows, attention_mask=torch.ones_like(rows), **options)
        leads = -torch.stack(result.logits, 1).topk(2).values.diff()[..., 0]
        for ids, new, lead in zip(rows.tolist(), result.sequences[:, -NEW:].tolist(), leads, strict=True):
            if lead.min() > CLEAR_LEAD:
                found.append((ids, tokenizer.decode(new, skip_special_tokens=True)))
    return found


async def client(http, cases, seed, until, counts):
    rng = random.Random(seed)
    while time.monotonic() < until:
        ids, expected = rng.choice(cases)
        hangs_up = rng.random() < 0.2
        body = {"model": "model", "prompt": ids, "max_tokens": NEW, "temperature": 0, "ignore_eos": True}
        pieces = []
        try:
            async with aclosing(chunks(http, body)) as stream:
                async for _, choice in stream:
                    pieces.append(choice["text"])
                    if hangs_up:
                        break
            counts["hung up" if hangs_up else "right" if "".join(pieces) == expected else "wrong"] += 1
        except aiohttp.ClientError as error:
            print(error, file=sys.stderr)
            counts["failed"] += 1
        await asyncio.sleep(rng.uniform(0, 1))


async def load(listening, cases, until):
    counts = Counter()
    async with session(listening) as http:
        await asyncio.gather(*(client(http, cases, seed, until, counts) for seed in range(CLIENTS)))
    return counts


def catch_up(command, condition=lambda: True):
    while True:
        with suppress(Empty):
            while command.next_event(timeout=0.1):
                pass
        if condition():
            return


def main(duration):
    with tempfile.TemporaryDirectory() as scratch, ray_nodes() as nodes, ExitStack() as stack:
        folder = f"{scratch}/model"
        tokenizer = byte_tokenizer()
        sizes = {"hidden_size": 64, "intermediate_size": 128, "max_position_embeddings": 512, "vocab_size": VOCABULARY}
        save_tiny_model(folder, **sizes, eos_token_id=tokenizer.eos_token_id)
        tokenizer.save_pretrained(folder)
        cases = references(folder, tokenizer)
        nodes.order("add", WORKERS + 1)
        options = "--workers", WORKERS, "--max-blocks", 2, "--threads", 1, "--memory", "24MB", "--state", f"{scratch}/s"

        def start():
            command = stack.enter_context(
                Command("serve", folder, *options, environment=os.environ | nodes.environment)
            )
            command.listening = command.until("listening")
            catch_up(command, lambda: len(command.active()) == WORKERS)
            return command

        serve = start()
        arguments = "api", serve.listening["connect"], "--max-requests", 2 * CLIENTS, "--state", f"{scratch}/api"
        api = stack.enter_context(Command(*arguments))
        listening = api.until("listening")
        spared = serve.active()[0]["pid"]
        watched = {"the front end": api.process.pid, "a worker that is never killed": spared}
        until = time.monotonic() + duration
        clients = stack.enter_context(ThreadPoolExecutor(1)).submit(asyncio.run, load(listening, cases, until))
        kills = Counter()
        memory = []
        while time.monotonic() + PAUSE_SECONDS < until:
            time.sleep(PAUSE_SECONDS)
            memory.append([psutil.Process(pid).memory_info().rss >> 20 for pid in watched.values()])
            if kills.total() % 3 == 2:
                serve.process.kill()
                serve.process.wait()
                serve = start()
                kills["the coordinator"] += 1
            else:
                victim = random.choice([worker for worker in serve.active() if worker["pid"] != spared])
                os.kill(victim["pid"], signal.SIGKILL)
                catch_up(serve, lambda: serve.workers[victim["worker"]]["state"] == "lost")  # noqa: B023
                catch_up(serve, lambda: len(serve.active()) == WORKERS)  # noqa: B023
                kills["workers"] += 1
        counts = clients.result()
        time.sleep(3)
        report("requests that failed or differed", str(counts["failed"] + counts["wrong"]), f"{dict(counts)}")
        report("kills", str(kills.total()), f"{dict(kills)}")
        for name in ("swarm_num_failovers_total", "swarm_num_preemptions_total"):
            report(name, f"{metric(listening, name):.0f}")
        report("workers left for their silence, all wrongly", f"{metric(listening, 'swarm_worker_timeouts_total'):.0f}")
        report("bytes of pages still held", f"{metric(serve.listening, 'swarm_worker_cache_used_bytes'):.0f}")
    for name, values in zip(watched, zip(*memory, strict=True), strict=True):
        report(f"MiB of {name}, before each kill", "", " ".join(map(str, values)))


if __name__ == "__main__":
    torch.set_num_threads(1)
    random.seed(0)
    main(float(sys.argv[1]) if sys.argv[1:] else 300)
