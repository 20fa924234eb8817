"""Load for the API from one thread, and the front end's metrics."""

import asyncio
import json
import time
import urllib.request

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

PLAIN = {"speculate": 0, "ignore_eos": True, "temperature": 0}


def session(listening):
    return aiohttp.ClientSession(
        listening["http"],
        headers={"Authorization": f"Bearer {listening['http_token']}"},
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(total=600),
    )


async def complete(http, body):
    """Read a reply as cheaply as possible, and check that it has all its tokens."""
    async with http.post("/v1/completions", json=body | {"stream_options": {"include_usage": True}}) as response:
        data = await response.read()
    assert response.status == 200, data
    last = data.rsplit(b"data: ", 2)[1] if body.get("stream") else data
    assert json.loads(last)["usage"]["completion_tokens"] == body["max_tokens"]


async def chunks(http, body):
    """Yield each choice of a stream with the time at which it came."""
    async with http.post("/v1/completions", json=body | {"stream": True}) as response:
        if response.status != 200:
            raise aiohttp.ClientError(await response.text())
        async for line in response.content:
            if line == b"data: [DONE]\n":
                return
            if line.startswith(b"data: "):
                chunk = json.loads(line[6:])
                if "error" in chunk:
                    raise aiohttp.ClientError(chunk["error"])
                yield time.monotonic(), chunk["choices"][0]
    raise aiohttp.ClientError("the stream ended early")


def complete_all(listening, bodies):
    """Send the requests at once, and return the seconds until the last has ended."""

    async def run():
        async with session(listening) as http:
            start = time.perf_counter()
            await asyncio.gather(*(complete(http, body) for body in bodies))
            return time.perf_counter() - start

    return asyncio.run(run())


def metric(listening, name):
    """Return the sum of a metric's samples."""
    text = urllib.request.urlopen(listening["http"] + "/metrics").read().decode()
    samples = [each for family in text_string_to_metric_families(text) for each in family.samples if each.name == name]
    assert samples, f"there is no {name}"
    return sum(sample.value for sample in samples)
