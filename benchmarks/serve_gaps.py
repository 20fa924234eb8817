"""A stream's longest gap between tokens, while one heavy request runs beside it.

python -m benchmarks.serve_gaps [NAME ...]

The model is tiny, with SmolLM2's tokenizer and a context of 32,768, so what is left is the cost of the request itself.
One Ray actor holds its blocks. The stream is read in a process of its own, which the heavy request's client cannot hold
up. Memory is the most that the front end's process grew by.
"""

import http.client
import itertools
import json
import multiprocessing
import random
import sys
import tempfile
import threading
import time
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from benchmarks.common import MIB, Command, report

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONFIG = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "vocab_size": 49152,
    "max_position_embeddings": 32768,
}
COMMON = {"model": "tiny", "speculate": 0, "ignore_eos": True, "max_tokens": 16}
STREAM = COMMON | {"prompt": "Once upon a time", "max_tokens": 2000, "temperature": 0, "stream": True}
COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
TARGET_SECONDS = 0.3
SLOW_READER_SECONDS = 15


def send(listening, path, body):
    connection = http.client.HTTPConnection(urlsplit(listening["http"]).netloc)
    connection.request("POST", path, body, {"Authorization": f"Bearer {listening['http_token']}"})
    return connection


def read_streams(listening, is_streaming, is_over, results):
    """Read one stream after another, and give the times of their chunks, a list for each."""
    streams = []
    while not is_over.is_set():
        streams.append([])
        with closing(send(listening, COMPLETIONS, json.dumps(STREAM))) as connection:
            response = connection.getresponse()
            assert response.status == 200
            for line in response:
                assert not line.startswith(b'data: {"error"'), line
                if line.startswith(b"data: "):
                    streams[-1].append(time.monotonic())
                    is_streaming.set()
                    if is_over.is_set():
                        break
    results.put(streams)


@contextmanager
def memory_growth(pid):
    """Yield a list, which at the end has the most bytes that a process grew by."""
    process = psutil.Process(pid)
    start = process.memory_info().rss
    growth = [0]
    is_over = threading.Event()

    def sample():
        while not is_over.wait(0.02):
            growth[0] = max(growth[0], process.memory_info().rss - start)

    threading.Thread(target=sample, daemon=True).start()
    try:
        yield growth
    finally:
        is_over.set()


def measure(command, title, action):
    spawning = multiprocessing.get_context("spawn")
    is_streaming = spawning.Event()
    is_over = spawning.Event()
    results = spawning.Queue()
    reader = spawning.Process(
        target=read_streams, args=(command.listening, is_streaming, is_over, results), daemon=True
    )
    reader.start()
    assert is_streaming.wait(120)
    with memory_growth(command.process.pid) as growth:
        start = time.monotonic()
        outcome = action()
        end = time.monotonic()
        time.sleep(0.3)  # Freeing what it held may stall the stream too.
    is_over.set()
    times = [each for stream in results.get(timeout=600) for each in stream]
    reader.join()
    # The wait for a new stream's first token counts as a gap.
    gap = max(later - earlier for earlier, later in itertools.pairwise(times) if later > start)
    rate = sum(start < each < end for each in times) / (end - start)
    detail = f"target {TARGET_SECONDS} s; {rate:.0f} tokens/s; {outcome} after {end - start:.1f} s"
    report(title, f"{gap:.2f} s", f"{detail}; {growth[0] / MIB:+.0f} MiB")


def request(command, path, status, fields, common=COMMON):
    """Return an action that sends a request, and reads its reply as fast as it comes."""
    body = json.dumps(common | fields, separators=(",", ":")).encode()

    def action():
        with closing(send(command.listening, path, body)) as connection:
            response = connection.getresponse()
            size = 0
            ending = b""
            while piece := response.read(MIB):
                size += len(piece)
                ending = ending[-1000:] + piece
        assert response.status == status and (status != 200 or b'{"error"' not in ending), ending[-1000:]
        return f"{status} with {size / MIB:.1f} MiB"

    return action


def slow_reader(command):
    body = COMMON | {"prompt": "a", "n": 8, "logprobs": 20, "max_tokens": 30_000, "stream": True}

    def action():
        with closing(send(command.listening, COMPLETIONS, json.dumps(body))) as connection:
            response = connection.getresponse()
            for _ in range(SLOW_READER_SECONDS):
                assert len(response.read(1024)) == 1024
                time.sleep(1)
        return "closed"

    return action


def fine_tuning(command):
    import peft
    import torch

    from swarm import DistributedModelForCausalLM

    torch.set_num_threads(1)
    model = DistributedModelForCausalLM.from_pretrained(swarm=command.listening["connect"])
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))
    batch = torch.tensor([ids(2048) for _ in range(32)])

    def action():
        model(batch, use_cache=False, logits_to_keep=1).logits.sum().backward()
        return "done"

    return action


def ids(count):
    return random.choices(range(100, 40_000), k=count)


def turns(count):
    return [{"role": "user", "content": "a"}] * count


# Each name has a title, and a function from the command to the action.
CASES = {
    "nothing": ("nothing", lambda _: lambda: time.sleep(3) or "done"),
    "echo": (
        "1,000 ids with n=128, echo, logprobs=20 and stream",
        lambda c: request(
            c, COMPLETIONS, 200, {"prompt": ids(1000), "n": 128, "echo": True, "logprobs": 20, "stream": True}
        ),
    ),
    "text": ("an 8 MB text prompt", lambda c: request(c, COMPLETIONS, 400, {"prompt": "some words " * 730_000})),
    "type": ("a 15 MB body of the wrong type", lambda c: request(c, COMPLETIONS, 400, {"prompt": [{}] * 5_000_000})),
    "top_p": ("n=128 with top_p", lambda c: request(c, COMPLETIONS, 200, {"prompt": "a", "n": 128, "top_p": 0.9})),
    "ids": ("a prompt of 30,000 ids", lambda c: request(c, COMPLETIONS, 200, {"prompt": ids(30_000)})),
    "messages": ("500,000 messages", lambda c: request(c, CHAT, 400, {"messages": turns(500_000)})),
    "chat": ("5,000 messages, which fit", lambda c: request(c, CHAT, 200, {"messages": turns(5000)})),
    "scores": (
        "8,000 ids with echo and logprobs=20",
        lambda c: request(c, COMPLETIONS, 200, {"prompt": ids(8000), "echo": True, "logprobs": 20}),
    ),
    "whole": (
        "n=128 with logprobs=20 and 64 tokens, not streamed",
        lambda c: request(c, CHAT, 200, {"messages": turns(1), "n": 128, "top_logprobs": 20, "max_tokens": 64}),
    ),
    "prompts": (
        "128 prompts of 1,000 ids",
        lambda c: request(c, COMPLETIONS, 200, {"prompt": [ids(1000) for _ in range(128)]}),
    ),
    "embeddings": (
        "2,048 texts to embed",
        lambda c: request(c, "/v1/embeddings", 200, {"input": [ids(50) for _ in range(2048)]}, {"model": "tiny"}),
    ),
    "tuning": ("a fine-tuning pass of 32 rows of 2,048 through the SDK", fine_tuning),
    "reader": ("a reader that takes 1 KB a second", slow_reader),
}


def save_model(folder):
    import torch
    import transformers

    torch.manual_seed(0)
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**CONFIG)).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(folder)


def main():
    cases = [CASES[name] for name in sys.argv[1:] or CASES]
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "tiny")
        save_model(model)
        options = "--workers", 1, "--threads", 1, "--state", Path(folder, "state")
        with Command("serve", model, *options) as command:
            command.listening = command.until("listening")
            command.until("ready")
            for title, prepare in cases:
                measure(command, f"beside {title}", prepare(command))


if __name__ == "__main__":
    main()
