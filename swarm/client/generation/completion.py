"""One completion of a prompt: its tokens, how its next token is sampled, and its text."""

import struct
from array import array
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from swarm.client.generation.detokenizer import IncrementalDetokenizer, StopChecker
from swarm.client.generation.requests import GenerationRequest, SampledToken, TokenOutput
from swarm.model.ops.sampling_batch import BIAS, ROW, SEEN, SamplingBatch
from swarm.model.weights import derive_seed

_DETOKENIZER_CONTEXT = 8  # The text of a token may depend on this many tokens at the end of the prompt.
_TOO_EARLY = -1e30  # An end token's bias before `min_tokens`. It is finite, as a grammar may allow nothing else.
_pack_row = struct.Struct("<qffffiiii").pack  # It packs one ROW.


class SamplingRows:
    """Collects a `SamplingBatch`, a row at a time."""

    def __init__(self) -> None:
        self.rows: list[bytes] = []
        self.extra_bytes = 0  # The size of all but the rows.
        self._biases: list[np.ndarray] = []
        self._seen: list[np.ndarray] = []
        self._masks: list[np.ndarray] = []

    def add_given(self, token: int, alternatives: int) -> None:
        """Add a row that only scores a token."""
        self.rows.append(_pack_row(0, 0.0, 1.0, 0.0, 1.0, 0, token, alternatives, -1))

    # These three concern the row that is added next.

    def add_biases(self, biases: dict[int, float]) -> None:
        part = np.empty(len(biases), BIAS)
        part["row"] = len(self.rows)
        part["token"] = np.fromiter(biases, np.int32, len(biases))
        part["value"] = np.fromiter(biases.values(), np.float32, len(biases))
        self._biases.append(part)
        self.extra_bytes += part.nbytes

    def add_seen(self, tokens: array) -> None:
        part = np.empty(len(tokens), SEEN)
        part["row"] = len(self.rows)
        part["token"] = tokens
        self._seen.append(part)
        self.extra_bytes += part.nbytes

    def add_mask(self, mask: np.ndarray) -> int:
        self._masks.append(mask)
        self.extra_bytes += mask.nbytes
        return len(self._masks) - 1

    def batch(self) -> SamplingBatch:
        parts = {name: np.concatenate(own) for name, own in (("biases", self._biases), ("seen", self._seen)) if own}
        if self._masks:
            parts["masks"] = np.stack(self._masks)
        return SamplingBatch(np.frombuffer(bytearray().join(self.rows), ROW), **parts)


class Completion:
    """`append` takes a token, which is all that the next round needs. `describe` makes its text afterwards."""

    def __init__(self, request: GenerationRequest, number: int, tokenizer: Any) -> None:
        params = request.params
        self._request = request
        self.number = number
        self.ids = list(request.prompt)
        self.remaining = request.max_tokens  # How many more tokens it may have.
        self.is_described = False  # Its last token has its text.
        context = request.prompt[-_DETOKENIZER_CONTEXT:] if request.continues_text else []
        self._detokenizer = None
        if tokenizer is not None:
            self._detokenizer = IncrementalDetokenizer(tokenizer, context, not request.keeps_special_tokens)
        self._stops = StopChecker(request.stops)
        self._described = 0

        alternatives = -1 if params.alternatives is None else params.alternatives
        self._options = params.top_p, params.min_p, params.repetition_penalty, params.top_k, -1, alternatives
        self._has_penalties = bool(params.frequency_penalty or params.presence_penalty)
        self._counts: Counter[int] = Counter()
        self._biases = dict(params.bias)  # They include the penalties so far.
        self._seen = set(request.prompt) if params.repetition_penalty != 1 else set()
        self._seen_array = array("i", self._seen)

    def add_row(self, sampling: SamplingRows, draft: Sequence[int] = (), mask: np.ndarray | None = None) -> None:
        """Add the row for the token after these draft tokens, with that position's seed and penalties."""
        request = self._request
        params = request.params
        position = len(self.ids) + len(draft)
        is_too_short = position - len(request.prompt) < request.min_tokens
        if self._biases or is_too_short or (draft and self._has_penalties):
            sampling.add_biases(self._biases_after(draft, is_too_short))
        if self._seen:
            sampling.add_seen(self._seen_array + array("i", set(draft) - self._seen))
        mask_row = -1 if mask is None else sampling.add_mask(mask)
        seed = derive_seed(params.seed, self.number, position) if params.temperature else 0
        sampling.rows.append(_pack_row(seed, params.temperature, *self._options, mask_row))

    def _biases_after(self, draft: Sequence[int], is_too_short: bool) -> dict[int, float]:
        biases = self._biases.copy() if draft or is_too_short else self._biases
        if self._has_penalties:
            for token, count in Counter(draft).items():
                biases[token] = self._bias_of(token, self._counts[token] + count)
        if is_too_short:
            biases.update(dict.fromkeys(self._request.end_tokens, _TOO_EARLY))
        return biases

    def _bias_of(self, token: int, count: int) -> float:
        params = self._request.params
        return params.bias.get(token, 0.0) - params.presence_penalty - count * params.frequency_penalty

    def append(self, token: int) -> None:
        self.ids.append(token)
        self.remaining = 0 if token in self._request.end_tokens else self.remaining - 1
        if self._has_penalties:
            self._counts[token] += 1
            self._biases[token] = self._bias_of(token, self._counts[token])
        if self._seen and token not in self._seen:
            self._seen.add(token)
            self._seen_array.append(token)

    def describe(self, sampled: SampledToken) -> TokenOutput:
        """Return the output for the oldest token that has had none."""
        request = self._request
        self._described += 1
        is_end_token = sampled.token in request.end_tokens
        is_last = is_end_token or self._described == request.max_tokens
        token_text = text = ""
        if self._detokenizer:
            token_text = "" if is_end_token else self._detokenizer.add(sampled.token)
            text = token_text + self._detokenizer.pending_text() if is_last else token_text
        if self._described > request.min_tokens:
            text = self._stops.add(text, is_last)
        finish_reason = None
        if is_end_token or self._stops.hit:
            finish_reason = "stop"
        elif is_last:
            finish_reason = "length"
        self.is_described = finish_reason is not None
        return TokenOutput(self.number, text, sampled, token_text, finish_reason, self._stops.hit)
