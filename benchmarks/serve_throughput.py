"""Serving speed on real Ray actors against `transformers` and llama.cpp, with the same two cores for each.

python -m benchmarks.serve_throughput [--rounds N] [--spans N] [--llama-dir FOLDER] [--text FILE] [NAME ...]

The names are 16-bit and int8, which run by default, and int4, transformers, prefix, speculation and perplexity, which
reads --text.

The swarm is one worker with two threads, and then two such workers with half of the blocks each. A baseline is one
process with two threads. They take turns, on new prompts every time, and a ratio is the median over the rounds. The
model is stored in bf16, and the swarm keeps the weights so and computes in fp32, so `transformers` runs in both.
llama.cpp gets the matching GGUF type and its fastest settings, and is built into --llama-dir on first use. Its
quantized types round activations to 8 bits and have a quantized head, so against those the swarm does the same.
"""

import argparse
import functools
import itertools
import math
import os
import statistics
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import openai
import psutil
import torch
import transformers

from benchmarks.common import report
from benchmarks.serve_faults import BLOCKS, MODEL, NEW, PROMPT, connect, load_local, seconds, serving, spread
from benchmarks.serve_llama_cpp import DEFAULT_FOLDER, LlamaCppBuild, fastest_llama_cpp
from swarm.client import connection
from tests.support.tcp_proxy import Proxy

CORES = 2
STREAMS = 8
CHECKED_TOKENS = 8
MAX_BUSY_PERCENT = 25
AS_IN_LLAMA_CPP = "--quantize-head=int8", "--integer-products"
LOSSY_OPTIONS = {  # Each has its target for perplexity.
    ("--quantize=int8",): "target under 2%",
    ("--quantize=int8", "--integer-products"): "",
    ("--quantize=int8", *AS_IN_LLAMA_CPP): "",
    ("--quantize-head=int8",): "",
    ("--quantize=int4",): "",
    ("--activations=int8",): "",
}
_seeds = itertools.count()


def fresh(rows=1, length=PROMPT):
    """Return random prompts, of which no two share a prefix."""
    return torch.randint(100, 40000, (rows, length), generator=torch.Generator().manual_seed(next(_seeds)))


def generate(model, ids, new=NEW, **options):
    return model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=new, min_new_tokens=new, **options)


def openai_client(command):
    return openai.OpenAI(base_url=command.listening["http"] + "/v1", api_key=command.listening["http_token"])


def api_client(command):
    """Return a function that completes one row of ids through the OpenAI API, with speculative decoding off."""
    client = openai_client(command)

    def complete(ids, new=NEW):
        extra = {"ignore_eos": True, "speculate": 0}
        return client.completions.create(
            model=MODEL, prompt=ids.tolist(), max_tokens=new, temperature=0, extra_body=extra
        )

    return complete


@functools.cache
def load_tokenizer():
    return transformers.AutoTokenizer.from_pretrained(MODEL)


# Each of the next four returns a function from [rows, tokens] of ids and a number of new tokens to each row's new text.


def through_api(command, pool):
    complete = api_client(command)
    return lambda ids, new: list(pool.map(lambda row: complete(row, new).choices[0].text, ids))


def through_sdk(command, pool):
    model = connect(command)

    def complete(row, new):
        return load_tokenizer().decode(generate(model, row[None], new)[0, len(row) :])

    return lambda ids, new: list(pool.map(lambda row: complete(row, new), ids))


def through_transformers(dtype):
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)

    def complete(ids, new):
        torch.set_num_threads(CORES)
        generated = generate(model, ids, new)
        torch.set_num_threads(1)
        return load_tokenizer().batch_decode(generated[:, ids.shape[1] :])

    return complete


def through_llama_cpp(llama):
    return lambda ids, new: load_tokenizer().batch_decode(llama.generate(ids.tolist(), new))


def check_counting(contenders, rows):
    """Have each contender go on counting from a different number in each row, which shows that it runs the model."""
    tokenizer = load_tokenizer()
    starts = range(10, 10 + 10 * rows, 10)
    texts = [", ".join(map(str, range(start, start + 7))) for start in starts]
    ids = torch.tensor(tokenizer(texts)["input_ids"])
    expected = [f", {start + 7}, {start + 8}" for start in starts]
    for name, complete in contenders.items():
        found = complete(ids, CHECKED_TOKENS)
        assert found == expected, f"{name} counts {found}"


def compare(title, ours, baselines, rows, rounds):
    """Time whole calls, prompt included. The check before the rounds also warms every contender up."""
    contenders = ours | baselines
    check_counting(contenders, rows)
    times = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, complete in contenders.items():
            times[name].append(seconds(functools.partial(complete, fresh(rows), NEW)))
    for name, own_times in times.items():
        speeds = [rows * NEW / each for each in own_times]
        report(f"{title}: {name}", f"{statistics.median(speeds):.0f}", f"tokens/s; {spread(speeds, '.0f')}")
    for name, baseline in itertools.product(ours, baselines):
        ratios = [theirs / own for own, theirs in zip(times[name], times[baseline], strict=True)]
        report(f"{title}: {name} against {baseline}", f"{statistics.median(ratios):.2f}x", spread(ratios))


def against_llama_cpp(weights, stream_counts, options):
    """Compare one weight format. The swarm gets separate requests, and llama.cpp gets them as one batch."""
    build = LlamaCppBuild(options.llama_dir)
    serve_options = [] if weights == "16-bit" else [f"--quantize={weights}", *AS_IN_LLAMA_CPP]
    with ExitStack() as stack:
        pool = stack.enter_context(ThreadPoolExecutor(STREAMS))
        baselines = {}
        for streams in stream_counts:
            llama = fastest_llama_cpp(build, MODEL, weights, CORES, fresh(streams).tolist(), NEW)
            baselines[streams] = {"llama.cpp": through_llama_cpp(stack.enter_context(closing(llama)))}
            report(f"{weights}, {streams} at once: llama.cpp's fastest settings", "", llama.settings)
        for spans in options.spans:
            with serving(spans, *serve_options, blocks=math.ceil(BLOCKS / spans), threads=CORES) as command:
                ours = {"API": through_api(command, pool)}
                for streams in stream_counts:
                    title = f"{weights}, {spans} span{'s' if spans > 1 else ''}, {streams} at once"
                    compare(title, ours, baselines[streams], streams, options.rounds)


def against_transformers(options):
    baselines = {
        "transformers fp32": through_transformers(torch.float32),
        "transformers bf16": through_transformers(torch.bfloat16),
    }
    with serving(1, blocks=BLOCKS, threads=CORES) as command, ThreadPoolExecutor(STREAMS) as pool:
        ours = {"API": through_api(command, pool), "SDK": through_sdk(command, pool)}
        for streams in (1, STREAMS):
            compare(f"16-bit, {streams} at once", ours, baselines, streams, options.rounds)


def prefix(options):
    with serving(2) as command:
        complete = api_client(command)
        pairs = []
        for _ in range(options.rounds + 1):
            shared = fresh(1, 512)[0]
            pairs.append([seconds(lambda s=shared: complete(torch.cat([s, fresh(1, 16)[0]]), 1)) for _ in range(2)])
    ratios = [b / a for a, b in pairs[1:]]
    cached = statistics.median(b for _, b in pairs)
    detail = f"target under 0.2x; {spread(ratios)}; {1000 * cached:.0f} ms"
    report("first token after a cached 512-token prefix, against uncached", f"{statistics.median(ratios):.2f}x", detail)


@contextmanager
def far_away(round_trip):
    """Have this process reach workers through proxies that delay each way."""
    dial = connection.dial
    with ExitStack() as stack:

        def delayed(address, *rest):
            proxy = Proxy(int(address.rpartition(":")[2]), delay=round_trip / 2)
            stack.callback(proxy.close)
            return dial(f"127.0.0.1:{proxy.port}", *rest)

        connection.dial = delayed
        stack.callback(setattr, connection, "dial", dial)
        yield


def speculation(options):
    passage = " ".join(Path(__file__).parent.parent.joinpath("README.md").read_text().split("\n\n")[1].split())
    request = [{"role": "user", "content": f"Repeat this text exactly:\n\n{passage.replace('*', '')}"}]
    with serving(2) as command, far_away(0.1):
        model = connect(command)
        ratios = []
        chat = load_tokenizer().apply_chat_template(request, add_generation_prompt=True, return_tensors="pt")
        ids = chat["input_ids"]
        generate(model, ids, 1)
        for _ in range(3):
            start = time.perf_counter()
            plain = generate(model, ids)
            middle = time.perf_counter()
            drafted = generate(model, ids, prompt_lookup_num_tokens=8)
            assert torch.equal(plain, drafted)
            ratios.append((middle - start) / (time.perf_counter() - middle))
    report(
        "100 ms round trips, quoting the prompt, lookup on against off",
        f"{statistics.median(ratios):.2f}x",
        f"target 2x; {spread(ratios)}",
    )


def perplexity(options, windows=24, length=512):
    """Measure on windows spread evenly over the text, through the API's log-probabilities."""
    local = load_local()
    ids = load_tokenizer()(options.text.read_text(), return_tensors="pt")["input_ids"][0]
    rows = [ids[start : start + length] for start in range(0, len(ids) - length, len(ids) // windows)][:windows]
    with torch.no_grad():
        plain = math.exp(statistics.mean(local(row[None], labels=row[None]).loss.item() for row in rows))

    def loss(client, row):
        answer = client.completions.create(model=MODEL, prompt=row.tolist(), max_tokens=0, echo=True, logprobs=0)
        return -statistics.mean(answer.choices[0].logprobs.token_logprobs[1:])

    for serve_options, target in LOSSY_OPTIONS.items():
        with serving(2, *serve_options) as command:
            client = openai_client(command)
            found = math.exp(statistics.mean(loss(client, row) for row in rows))
        title = f"perplexity with {' '.join(serve_options)}"
        report(title, f"{found / plain - 1:+.2%}", f"{found:.2f} against {plain:.2f}; {target}")


BENCHMARKS = {
    "16-bit": functools.partial(against_llama_cpp, "16-bit", [1, STREAMS]),
    "int8": functools.partial(against_llama_cpp, "int8", [1, STREAMS]),
    "int4": functools.partial(against_llama_cpp, "int4", [1]),
    "transformers": against_transformers,
    "prefix": prefix,
    "speculation": speculation,
    "perplexity": perplexity,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=["16-bit", "int8"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--spans", type=lambda text: [int(text)], default=[1, 2])
    parser.add_argument("--llama-dir", type=Path, default=DEFAULT_FOLDER)
    parser.add_argument("--text", type=Path)
    options = parser.parse_args()
    if unknown := set(options.names) - BENCHMARKS.keys():
        parser.error(f"there is no benchmark {min(unknown)}; there are {', '.join(BENCHMARKS)}")
    if "perplexity" in options.names and not options.text:
        parser.error("perplexity needs --text")
    cores = sorted(os.sched_getaffinity(0))[:CORES]
    os.sched_setaffinity(0, cores)  # The threads and processes that start from here on inherit this.
    load = psutil.cpu_percent(interval=1, percpu=True)
    if max(load[core] for core in cores) > MAX_BUSY_PERCENT:
        # A baseline's threads wait for each other, so other work slows it far more than it slows the swarm.
        print("other work is using these cores, so the ratios will flatter the swarm", flush=True)
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore", DeprecationWarning)
    for name in options.names:
        BENCHMARKS[name](options)


if __name__ == "__main__":
    main()
