"""Log-probabilities of given text under a model that another swarm serves."""

import threading
from collections.abc import Callable, Sequence

import numpy as np
import torch

from swarm.client.generation.requests import GenerationRequest, ModelEnds, PromptLogprobs
from swarm.client.offline.batch import QuietClient, run_all
from swarm.data.completions import Scores
from swarm.errors import InputError
from swarm.model.serving.embed_head import EmbeddingAndHead
from swarm.storage.download_cache import DownloadCache
from swarm.storage.model_config import NO_HEAD_KEY
from swarm.wire.remote_files import fetch_model


class Teacher:
    """A client of a served model, with that model's embedding and head. Any thread may call it."""

    def __init__(self, invite: str, timeout: float, notify: Callable[[str], None]) -> None:
        """A call fails once some blocks have had no worker for `timeout` seconds."""
        self._client = client = QuietClient(invite, timeout)
        try:
            served = client.spec.served
            if getattr(client.config, NO_HEAD_KEY, False):
                raise InputError(f"{served.name} has no LM head")
            files = fetch_model(client.channel, client.spec.origin, served.name, DownloadCache(), notify)
            self.name: str = served.name
            self.id: str = client.spec.run
            self.tokenizer = files.tokenizer()
            self.vocabulary: int = client.config.vocab_size
            self.max_positions: int | None = getattr(client.config, "max_position_embeddings", None)
            embed_head = EmbeddingAndHead.for_served(served, client.config, files, torch.device("cpu"), torch.float32)
        except BaseException:
            client.close()
            raise
        self._ends = ModelEnds(None, embed_head)

    def score(self, rows: Sequence[tuple[list[int], int]], top_k: int, cancelled: threading.Event) -> list[Scores]:
        """Score the tokens of each row from the given position on, which is at least 1."""
        requests = [
            GenerationRequest(ids, 0, scores_prompt=True, first_scored=first, prompt_alternatives=top_k)
            for ids, first in rows
        ]
        found = []
        for outputs in run_all(self._client, self._ends, requests, cancelled):
            (tokens,) = (output.tokens for output in outputs if isinstance(output, PromptLogprobs))
            found.append(
                Scores(
                    np.array([token.logprob for token in tokens], np.float32),
                    np.array([token.ids for token in tokens], np.int32),
                    np.array([token.logprobs for token in tokens], np.float32),
                )
            )
        return found

    def close(self) -> None:
        self._client.close()
