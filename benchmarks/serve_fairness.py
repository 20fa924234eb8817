"""One key's time to the first token, alone and beside a key that floods the server.

python -m benchmarks.serve_fairness [--model NAME] [--rounds N] [--flood N] [--prompt TOKENS] [SERVE OPTION ...]

Quiet and flooded rounds take turns. In a flooded one, another key with no limits keeps --flood streamed requests open,
and sends a refused one again when Retry-After says. All prompts are random and equally long, so none finds a cached
prefix. The timed key sends one request at a time, after a random pause. One worker with one thread holds the model. At
the end, the flooding key is revoked in the middle of a flood.
"""

import argparse
import asyncio
import random
import statistics
import tempfile
import time
from collections import Counter
from pathlib import Path

import aiohttp

from benchmarks.common import Command, report, spread
from swarm.cli.operator import connect_as_operator
from swarm.wire.api_pb2 import KeyLimits

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SAMPLES = 16
FLOOD_TOKENS = 64


class Load:
    def __init__(self, session, options):
        self._session = session
        self._options = options
        self.flood_counts = Counter()

    def _post(self, key, tokens):
        prompt = [random.randrange(10, 250) for _ in range(self._options.prompt)]
        body = {"model": self._options.model, "prompt": prompt, "max_tokens": tokens, "stream": True}
        body |= {"temperature": 0, "ignore_eos": True, "speculate": 0, "logprobs": 0}  # Each token makes an event.
        return self._session.post("/v1/completions", json=body, headers={"Authorization": f"Bearer {key}"})

    async def first_token_seconds(self, key):
        times = []
        for _ in range(SAMPLES):
            await asyncio.sleep(random.uniform(0.05, 0.3))
            began = time.perf_counter()
            async with self._post(key, 1) as response:
                first = await response.content.readline()
                times.append(time.perf_counter() - began)
                assert response.status == 200 and b'"choices"' in first, first
                await response.read()
        return times

    async def flood(self, key):
        """Send requests until the key is revoked."""
        while True:
            async with self._post(key, FLOOD_TOKENS) as response:
                if response.status == 401:
                    return
                assert response.status in (200, 429), await response.text()
                self.flood_counts[response.status] += 1
                async for line in response.content:
                    self.flood_counts["tokens"] += b'"choices"' in line
            if response.status == 429:
                await asyncio.sleep(int(response.headers["Retry-After"]) * random.uniform(1, 1.25))

    async def until_idle(self):
        while True:
            async with self._session.get("/metrics") as response:
                if "\nswarm_api_prompts 0.0" in await response.text():
                    return await asyncio.sleep(1)  # The workers finish their last round.
            await asyncio.sleep(0.1)


async def revocation_seconds(load, key, operator, streams):
    """Return the time from the call to the coordinator until every client has been refused."""
    async with asyncio.TaskGroup() as group:
        for _ in range(streams):
            group.create_task(load.flood(key))
        await asyncio.sleep(5)
        began = time.perf_counter()
        await asyncio.to_thread(operator.revoke_key, "flooding")
    return time.perf_counter() - began


async def measure(url, operator, options):
    timed_key, flooding_key = (operator.create_key(name, KeyLimits()).secret for name in ("timed", "flooding"))
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(url, connector=connector, timeout=aiohttp.ClientTimeout()) as session:
        load = Load(session, options)
        await load.first_token_seconds(timed_key)
        alone = []
        flooded = []
        flooded_seconds = 0.0
        for _ in range(options.rounds):
            alone.append(await load.first_token_seconds(timed_key))
            began = time.perf_counter()
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(load.flood(flooding_key)) for _ in range(options.flood)]
                await asyncio.sleep(options.ramp)
                flooded.append(await load.first_token_seconds(timed_key))
                for task in tasks:
                    task.cancel()
            flooded_seconds += time.perf_counter() - began
            await load.until_idle()
        counts = load.flood_counts.copy()
        revocation = await revocation_seconds(load, flooding_key, operator, options.flood)
    assert counts["tokens"], "the flood got no token"
    for name, rounds in (("alone", alone), ("beside the flood", flooded)):
        times = [1000 * seconds for each in rounds for seconds in each]
        report(f"first token {name}", f"{statistics.median(times):.0f} ms", f"at most {max(times):.0f} ms")
    detail = f"tokens/s; {counts[200]} requests begun, {counts[429]} refused"
    report("the flood", f"{counts['tokens'] / flooded_seconds:.0f}", detail)
    ratios = [statistics.median(b) / statistics.median(a) for a, b in zip(alone, flooded, strict=True)]
    detail = f"target at most 2x; {spread(ratios)}"
    report("first token beside the flood, against alone", f"{statistics.median(ratios):.2f}x", detail)
    report(f"revoking a key with {options.flood} clients", f"{revocation:.2f} s", "target at most 2 s")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--ramp", type=float, default=20, help="The seconds of flood before the timing starts.")
    parser.add_argument("--flood", type=int, default=300)
    parser.add_argument("--prompt", type=int, default=64)
    options, serve_options = parser.parse_known_args()
    with (
        tempfile.TemporaryDirectory() as state,
        Command("serve", options.model, "--workers", 1, "--threads", 1, "--state", state, *serve_options) as command,
    ):
        url = command.until("listening")["http"]
        command.until("ready")
        with connect_as_operator(Path(state), None) as operator:
            asyncio.run(measure(url, operator, options))


if __name__ == "__main__":
    main()
