"""Choosing what goes into a route's next round: its share of the decoding sequences, and some bulk work.

*Bulk work* is prompts, replays, and the completions of a request beyond its first. Each request may add only as much
to a round as has been seen to fit in a short time, so that the streams beside it keep their pace.

Beside an owner with few requests, *busy* owners get only short rounds, as a new prompt has to wait for those in flight.
"""

import math
from collections import Counter

import numpy as np
import torch
from torch import Tensor

from swarm.client.client import Client
from swarm.client.generation.completion import SamplingRows
from swarm.client.generation.owners import Owners
from swarm.client.generation.route import Route, SentRound
from swarm.client.generation.sequence import Generation, Sequence
from swarm.model.common import rope_threshold
from swarm.model.serving.page_pool import PAGE
from swarm.wire.rounds import MAX_SAMPLES, Entry

# Bulk work may add this long to a token's way along the route, beside other requests and with none.
_SHARED_SECONDS = 0.08
_SOLE_SECONDS = 0.2
MAX_TOKENS = 2048
_MIN_ROWS = 4
_MAX_ROUNDS_WITHOUT_BUSY = 3  # Other owners' prompts have at most this many rounds in a row to themselves.
_MAX_SAMPLING_BYTES = 4 << 20
_ATTENTION_WIDTHS = 6  # After this many times the hidden size in tokens, attention costs as much as the matrices.


def bulk_seconds(route: Route, is_shared: bool) -> float:
    """Return how long bulk work may take at each hop. It gets at least as long as decoding, or prompts would starve."""
    return max((_SHARED_SECONDS if is_shared else _SOLE_SECONDS) / len(route.hops), route.decode_seconds)


def adapt_to_time(route: Route, sent: SentRound, seconds: float, is_shared: bool) -> None:
    """Let the requests with bulk work in a round have more or less of the next, by how long this one took."""
    share = sum(sent.prefill_shares.values()) + sum(sent.row_shares.values())
    if not share:
        route.decode_seconds += 0.2 * (min(seconds, 2 * route.decode_seconds + 0.001) - route.decode_seconds)
        return
    allowed = bulk_seconds(route, is_shared)
    taken = max(seconds - route.decode_seconds, 1e-4)
    factor = min(2.0, min(share, 1.0) * allowed / taken)
    if factor < 1 and taken < allowed:
        return  # A round's fixed costs make a small share look slow.
    for generation in sent.prefill_shares:
        generation.prefill_tokens = min(max(PAGE, factor * generation.prefill_tokens), 16 * MAX_TOKENS)
    for generation in sent.row_shares:
        generation.rows = min(max(_MIN_ROWS, factor * generation.rows), MAX_SAMPLES)


class RoundBuilder:
    """Takes the sequences of one round out of a route's queues."""

    def __init__(self, client: Client, route: Route, owners: Owners) -> None:
        self._client = client
        self._route = route
        self._owners = owners.requests
        self._is_shared = owners.requests.total() > 1
        self._busy = owners.busy()
        self._busy_tokens = max(PAGE, route.cheap_tokens)  # Busy owners may still add this many to the round.
        self._threshold = rope_threshold(client.config)
        self._sampling = SamplingRows()
        self._ids: list[int] = []
        self._positions: list[int] = []
        self._wanted = 0

    def build(self) -> tuple[SentRound, Tensor]:
        """Return the round, and the first block's input for it. The route must have a sequence that is ready."""
        route = self._route
        route.turn += 1
        is_odd_turn = route.turn % 2 == 1
        prefilling = self._prefill_order(is_odd_turn)
        decoding = list(route.decoding)
        if self._busy:
            decoding, prefilling = self._give_way(decoding, prefilling)
        # Sequences that need another head or other frequencies wait, and the two queues take turns to decide.
        leader = prefilling[0] if prefilling and (is_odd_turn or not decoding) else decoding[0]
        generation = leader.generation
        max_position = leader.max_position(leader.sent, self._threshold)
        sent = self._sent = SentRound(generation.ends.embed_head, max_position, generation.pooler is not None)
        self._add_decoding(decoding)
        self._add_prefill(prefilling)
        if self._sampling.rows:
            sent.sampling = self._sampling.batch()
        ids = torch.from_numpy(np.array([self._ids]))
        hidden = sent.embed_head.embed(ids, torch.from_numpy(np.array([self._positions])))
        return sent, hidden[0].to("cpu", self._client.dtype) if hidden.is_floating_point() else hidden[0]

    def _prefill_order(self, is_odd_turn: bool) -> list[Sequence]:
        """The least busy owner comes first. Among its prompts, the shortest and the oldest take turns."""

        def rank(sequence: Sequence) -> tuple[int, int]:
            remaining = sequence.goal - max(sequence.sent, sequence.reusable)
            return self._owners[sequence.generation.request.owner], remaining if is_odd_turn else sequence.number

        return sorted(self._route.prefilling, key=rank)

    def _give_way(self, decoding: list[Sequence], prefilling: list[Sequence]) -> tuple[list[Sequence], list[Sequence]]:
        """Return the sequences that may go in this round, with those of busy owners few and last."""
        route = self._route
        busy_decoding, decoding = self._split_busy(decoding)
        busy_prefilling, prefilling = self._split_busy(prefilling)
        if prefilling and route.rounds_without_busy < _MAX_ROUNDS_WITHOUT_BUSY:
            route.rounds_without_busy += 1
            return decoding, prefilling
        route.rounds_without_busy = 0
        route.busy_turn += 1
        if busy_prefilling and (route.busy_turn % 2 or not busy_decoding):
            return decoding, prefilling + busy_prefilling
        return decoding + busy_decoding[: self._busy_tokens], prefilling

    def _split_busy(self, sequences: list[Sequence]) -> tuple[list[Sequence], list[Sequence]]:
        busy = [sequence for sequence in sequences if sequence.generation.request.owner in self._busy]
        return busy, [sequence for sequence in sequences if sequence.generation.request.owner not in self._busy]

    def _fits(self, sequence: Sequence) -> bool:
        generation = sequence.generation
        sent = self._sent
        if generation.ends.embed_head is not sent.embed_head or (generation.pooler is not None) != sent.is_pooled:
            return False
        return not self._threshold or sequence.max_position(sequence.sent, self._threshold) == sent.max_position

    def _add_decoding(self, decoding: list[Sequence]) -> None:
        """Take one hop's share of the route's sequences. If all moved together, every hop but one would stand idle."""
        route = self._route
        sent = self._sent
        most = math.ceil(len(route.sequences) / route.depth)
        rows: Counter[Generation] = Counter()
        for sequence in decoding:
            count = 1 + len(sequence.draft)
            is_full = self._wanted + count > MAX_SAMPLES - PAGE * bool(route.prefilling)
            if is_full or len(sent.entries) >= most or self._sampling.extra_bytes > _MAX_SAMPLING_BYTES:
                break
            if not self._fits(sequence):
                continue
            generation = sequence.generation
            if self._is_shared and len(generation.sequences) > _MIN_ROWS:
                if rows[generation] >= generation.rows:
                    continue
                rows[generation] += 1
            del route.decoding[sequence]
            self._add(sequence, [sequence.ids[-1], *sequence.draft], count, count)
            self._add_rows(sequence, count)
        sent.row_shares = {generation: count / generation.rows for generation, count in rows.items()}

    def _add_prefill(self, prefilling: list[Sequence]) -> None:
        sent = self._sent
        left = 1.0  # The share of the time for bulk work that is still free.
        for sequence in prefilling:
            if not self._fits(sequence):
                continue
            allowance = self._allowance(sequence)
            limit = max(PAGE, int(left * allowance))
            is_busy = sequence.generation.request.owner in self._busy
            if is_busy:
                if self._busy_tokens <= 0:
                    return
                limit = min(limit, max(PAGE, self._busy_tokens))
            start = sequence.sent
            end = self._chunk_end(sequence, limit)
            if left <= 0 or end <= start or self._sampling.extra_bytes > _MAX_SAMPLING_BYTES:
                return
            first_wanted = max(start, sequence.next_output)
            self._add(sequence, sequence.ids[start:end], limit, max(0, end - first_wanted))
            if not sent.is_pooled:
                self._add_prompt_rows(sequence, range(first_wanted, end))
            del self._route.prefilling[sequence]
            self._route.offer(sequence)
            # Cached tokens cost the blocks nothing, but any that is scored goes through the head.
            computed = max(1, end - min(first_wanted, max(start, sequence.reusable)))
            if is_busy:
                self._busy_tokens -= computed
            share = computed / allowance
            sent.prefill_shares[sequence.generation] = sent.prefill_shares.get(sequence.generation, 0.0) + share
            left -= share

    def _allowance(self, sequence: Sequence) -> float:
        """Return how many of a sequence's next tokens fit in the time for bulk work."""
        generation = sequence.generation
        if not generation.prefill_tokens:
            fitting = bulk_seconds(self._route, self._is_shared) / max(self._route.token_seconds, 1e-9)
            generation.prefill_tokens = PAGE if generation.request.scores_prompt else min(fitting, MAX_TOKENS)
        past = max(sequence.sent, sequence.reusable)
        cost = 1 + past // (_ATTENTION_WIDTHS * self._client.config.hidden_size)
        return max(PAGE, generation.prefill_tokens / cost)

    def _chunk_end(self, sequence: Sequence, limit: int) -> int:
        start = sequence.sent
        first_wanted = max(start, sequence.next_output)
        end = min(
            sequence.goal,
            min(first_wanted, max(start, sequence.reusable)) + limit,
            start + MAX_TOKENS - len(self._ids),
            first_wanted + MAX_SAMPLES - self._wanted,
        )
        if self._threshold and not self._sent.max_position:
            end = min(end, self._threshold)
        # A split page gets computed again, perhaps to other last bits, which the next hop's prefix cache would miss.
        if end < sequence.goal and end - end % PAGE > start:
            return end - end % PAGE
        return end

    def _add(self, sequence: Sequence, tokens: list[int], limit: int, wanted: int) -> None:
        sent = self._sent
        start = sequence.sent
        count = len(tokens)
        keep = max(start, len(sequence.ids) - 1)  # A rejected draft token may lie where the newest token belongs.
        sent.sequences.append(sequence)
        sent.epochs.append(sequence.epoch)
        sent.entries.append(Entry(sequence.number, start, count, keep, limit, wanted, count, count))
        self._ids += tokens
        self._positions += range(start, start + count)
        self._wanted += wanted
        sequence.sent += count
        sequence.awaits_output = wanted > 0

    def _add_rows(self, sequence: Sequence, count: int) -> None:
        masks = sequence.masks
        for drafted in range(count):
            mask = None if masks is None else masks[drafted]
            sequence.completion.add_row(self._sampling, sequence.draft[:drafted], mask)

    def _add_prompt_rows(self, sequence: Sequence, positions: range) -> None:
        for position in positions:
            if position + 1 < len(sequence.ids):
                self._sampling.add_given(sequence.ids[position + 1], sequence.generation.request.prompt_alternatives)
            else:
                self._add_rows(sequence, 1)
