"""Completions from the model that a run is training, computed by the workers that train it."""

import statistics
import threading
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from swarm.client.generation.requests import GenerationRequest, ModelEnds, SamplingParams, TokenOutput
from swarm.client.offline.batch import QuietClient, run_all
from swarm.data.completions import Completion
from swarm.errors import SwarmError
from swarm.settings import Sampling, TrainSettings, WorkerSettings
from swarm.wire import serving_pb2 as sv
from swarm.wire import swarm_pb2 as pb

_CHEAP_TOKENS = 8  # Reading a block's weights is taken to last as long as multiplying them by this many tokens.
_UNMEASURED_TOKEN_SECONDS = 1e-5


class _TrainingClient(QuietClient):
    """A coordinator's own client of the workers of its run."""

    def _describe(self) -> tuple[pb.RunSpec, WorkerSettings]:
        spec = self.channel.describe()
        spec.served.CopyFrom(spec.colocated)
        return spec, TrainSettings.model_validate_json(spec.settings)

    def is_volunteer(self, worker: str) -> bool:
        """A run whose training depends on completions takes volunteers only if it trusts them."""
        return False

    def load_of(self, worker: str) -> sv.Occupancy:
        """A training worker reports no serving load, so its speed is estimated from its training profile."""
        member = self._watcher.members.get(worker)
        profile = member.machine.profile if member else pb.Profile()
        seconds = _UNMEASURED_TOKEN_SECONDS
        if profile.tokens and profile.forward_share:
            seconds = statistics.fmean(profile.block_seconds) * profile.forward_share / profile.tokens
        return sv.Occupancy(block_seconds=_CHEAP_TOKENS * seconds, token_seconds=seconds)


class _EndsOnWorkers:
    """The embedding and the head change with every step, so they stay on the first and the last stage."""

    device = torch.device("cpu")

    def __init__(self, vocabulary: int) -> None:
        self.vocabulary = vocabulary

    def embed(self, ids: Tensor, positions: Tensor) -> Tensor:
        return ids

    def logits(self, hidden: Tensor) -> Tensor:
        raise SwarmError("the last stage did not sample")

    normalize = logits


class Policy:
    """It takes one call at a time."""

    def __init__(self, invite: str, tokenizer: Any, timeout: float) -> None:
        """A call fails once some blocks have had no worker for `timeout` seconds."""
        self._client = _TrainingClient(invite, timeout)
        self._tokenizer = tokenizer
        self._ends = _EndsOnWorkers(self._client.config.vocab_size)

    def complete(
        self,
        version: int,
        prompts: Sequence[tuple[list[int], int]],
        count: int,
        sampling: Sampling,
        stops: Collection[int | str],
        cancelled: threading.Event,
    ) -> list[list[Completion]]:
        """Return `count` completions for each prompt and its seed, from the weights that this commit made."""
        stop_texts = [stop for stop in stops if isinstance(stop, str)]
        end_tokens = frozenset(stop for stop in stops if isinstance(stop, int))
        requests = []
        for ids, seed in prompts:
            params = SamplingParams(seed, sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p)
            requests.append(
                GenerationRequest(ids, sampling.max_completion_length, params, count, stop_texts, end_tokens)
            )
        self._client.weights = version
        ends = ModelEnds(self._tokenizer if stop_texts else None, self._ends)
        return [_completions(outputs, count) for outputs in run_all(self._client, ends, requests, cancelled)]

    def close(self) -> None:
        self._client.close()


def _completions(outputs: Sequence[Any], count: int) -> list[Completion]:
    each: list[list[TokenOutput]] = [[] for _ in range(count)]
    for output in outputs:
        each[output.completion].append(output)
    return [
        Completion([output.sampled.token for output in own if output.sampled], own[-1].finish_reason == "length")
        for own in each
    ]
