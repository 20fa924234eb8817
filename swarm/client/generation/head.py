"""The LM head and sampling for the rounds whose last hop did not sample: in this process, or on a fleet's worker."""

import secrets
import time

from torch import Tensor

from swarm.client.client import Client
from swarm.client.connection import Inbox, WorkerConnection, poll
from swarm.client.generation.requests import Ends
from swarm.client.retry import RetryState
from swarm.model.ops.sampling import sample
from swarm.model.ops.sampling_batch import Samples, SamplingBatch
from swarm.wire import serving_pb2 as sv
from swarm.wire.rounds import decode_samples, encode_sampling

_REMOTE_TIMEOUT = 1.0  # It is short because every request waits meanwhile.
_REMOTE_RETRY_SECONDS = 1.0


class Head:
    """One thread uses it, and not the engine's."""

    def __init__(self, client: Client, embed_head: Ends, place: str) -> None:
        """`place` is here, workers, or auto: a trusted worker's GPU if there is one and this process has none."""
        self._client = client
        self._embed_head = embed_head
        self._place = "here" if place == "auto" and embed_head.device.type != "cpu" else place
        self._remote_retry_at = 0.0
        self._local_seconds = 0.0  # How long the latest batch took here.

    def sample(self, embed_head: Ends, hidden: Tensor, batch: SamplingBatch, may_ask: bool) -> tuple[Samples, bool]:
        """Sample a token for each row of `hidden`. Returns whether a worker did it, too."""
        # Workers have only the base model's head.
        if may_ask and embed_head is self._embed_head and (samples := self._sample_on_worker(hidden, batch)):
            return samples, True
        start = time.monotonic()
        samples = sample(embed_head.logits(hidden), batch)
        self._local_seconds = time.monotonic() - start
        return samples, False

    def _sample_on_worker(self, hidden: Tensor, batch: SamplingBatch) -> Samples | None:
        """Return None if no worker does it now. Sampling here gives the same tokens, so nothing is retried."""
        if self._place == "here" or time.monotonic() < self._remote_retry_at:
            return None
        connection = self._client.trusted_connection(RetryState(), on_gpu=self._place == "auto")
        if connection and self._is_worth_using(connection) and (samples := _ask_worker(connection, hidden, batch)):
            return samples
        self._remote_retry_at = time.monotonic() + _REMOTE_RETRY_SECONDS
        return None

    def _is_worth_using(self, connection: WorkerConnection) -> bool:
        if connection.round_trip is None:
            return False
        return self._place == "workers" or connection.round_trip < self._local_seconds


def _ask_worker(connection: WorkerConnection, hidden: Tensor, batch: SamplingBatch) -> Samples | None:
    id = secrets.token_bytes(16)
    inbox = Inbox()
    deadline = time.monotonic() + _REMOTE_TIMEOUT
    connection.expect(id, inbox)
    connection.send(sv.Sample(id=id, sampling=encode_sampling(batch)), hidden)
    while (answer := poll(inbox)) is None and time.monotonic() < deadline:
        connection.check()
    connection.close_id(id, None, tell_worker=False)
    if answer and isinstance(answer.message, sv.Output):
        return decode_samples(answer.message.samples)
    return None
