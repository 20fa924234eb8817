"""Runs many requests on an engine of their own, and waits for them all."""

import queue
import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import CancelledError
from contextlib import closing

from swarm.client.client import Client
from swarm.client.generation.engine import GenerationEngine
from swarm.client.generation.requests import Finished, GenerationRequest, ModelEnds, Output
from swarm.client.retry import RetryState

_MAX_SEQUENCES = 1024  # Further requests start as earlier ones end.
_POLL_SECONDS = 0.1


class QuietClient(Client):
    """The run itself says what it waits for."""

    def check_deadline(self, blocks: range, retry: RetryState, device: str = "") -> None:
        retry.has_warned = True
        super().check_deadline(blocks, retry, device)


def run_all(
    client: Client, ends: ModelEnds, requests: Sequence[GenerationRequest], cancelled: threading.Event
) -> list[list[Output]]:
    """Return each request's outputs. Raises the error of the first that fails, or `CancelledError`."""
    delivered: queue.SimpleQueue[list[tuple[int, Output]]] = queue.SimpleQueue()
    outputs: list[list[Output]] = [[] for _ in requests]
    waiting = deque(enumerate(requests))
    running = 0
    with closing(GenerationEngine(client, ends, delivered.put, "workers")) as engine:
        while waiting or running:
            while waiting and running < _MAX_SEQUENCES:
                index, request = waiting.popleft()
                engine.submit(request, index)
                running += request.count
            if cancelled.is_set():
                raise CancelledError
            try:
                news = delivered.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                continue
            for index, output in news:
                if isinstance(output, Exception):
                    raise output
                if isinstance(output, Finished):
                    running -= requests[index].count
                else:
                    outputs[index].append(output)
    return outputs
