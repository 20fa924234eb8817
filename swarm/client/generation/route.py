"""A chain of workers that many sequences share, and the rounds that are on their way along it."""

import itertools
import secrets
import time
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from swarm.client.client import Client
from swarm.client.connection import Answer, Inbox, WorkerConnection
from swarm.client.generation.requests import Ends
from swarm.client.generation.sequence import Generation, Sequence
from swarm.client.retry import NOT_FINITE
from swarm.errors import BadCall
from swarm.model.ops.sampling_batch import SamplingBatch
from swarm.wire import rounds
from swarm.wire import serving_pb2 as sv
from swarm.wire.int8_codec import encode_int8

_FIXED_FIELDS = ["sequence", "start", "asked", "keep", "wanted"]


@dataclass(eq=False)
class Hop:
    """A range of blocks on one worker. A sequence's KV cache there outlasts a change of the rest of its route."""

    connection: WorkerConnection
    blocks: range
    is_volunteer: bool
    prefix: bytes = field(default_factory=lambda: secrets.token_bytes(8))

    @property
    def worker(self) -> str:
        return self.connection.peer.id

    def session_id(self, sequence: Sequence) -> bytes:
        return self.prefix + sequence.number.to_bytes(8)


class HopOutput(NamedTuple):
    entries: np.ndarray
    hidden: Tensor | None


@dataclass(eq=False)
class SentRound:
    """A round as it left the front end, and what has come back of it."""

    embed_head: Ends
    max_position: int
    is_pooled: bool
    sequences: list[Sequence] = field(default_factory=list)
    epochs: list[int] = field(default_factory=list)
    entries: list[rounds.Entry] = field(default_factory=list)
    sampling: SamplingBatch | None = None
    # The part of the round's time for bulk work that each request's prompts, and its further completions, were given.
    prefill_shares: dict[Generation, float] = field(default_factory=dict)
    row_shares: dict[Generation, float] = field(default_factory=dict)
    sent_at: float = 0.0
    outputs: dict[int, HopOutput] = field(default_factory=dict)  # By the hop's index.
    result: sv.Round | None = None
    found: dict[int, sv.FindRound] = field(default_factory=dict)  # The hops' latest answers, while it is overdue.
    is_searched: bool = False
    misses: int = 0  # How many times in a row no hop had it.


class BadOutput(Exception):
    """A hop's answer to a round is not one that an honest worker gives."""


class Route:
    """Opens itself on its workers, sends rounds, and gathers what comes back."""

    def __init__(self, client: Client, hops: tuple[Hop, ...], inbox: Inbox, may_sample: bool) -> None:
        self._is_int8 = client.spec.served.int8_activations
        self._weights = client.weights
        self.hops = hops
        self.ids = [secrets.token_bytes(16) for _ in hops]
        self.opening = set(range(len(hops)))
        self.has_volunteers = any(hop.is_volunteer for hop in hops)
        # A volunteer must not see or change how tokens are sampled, and its results are checked first.
        self.samples = may_sample and not self.has_volunteers
        # Its outputs go through the front end, so that what is checked is what the next hop gets.
        pairs = itertools.pairwise(hops)
        self._pushes = [not a.is_volunteer and client.can_push(a.worker, b.worker) for a, b in pairs] + [False]
        self._copies = [any(hop.is_volunteer for hop in hops[index : index + 2]) for index in range(len(hops))]
        self._answering = {index for index in range(len(hops)) if self._copies[index] or not self._pushes[index]}

        self.sequences: set[Sequence] = set()
        # These two have the sequences that are ready for a round. The one that has waited longest comes first.
        self.decoding: dict[Sequence, None] = {}
        self.prefilling: dict[Sequence, None] = {}
        # This many rounds keep the hops busy. Each costs a worker that offloads all its weights, so only those count.
        self._offloading_hops = sum(client.is_offloading(hop.worker) for hop in hops)
        self.depth = self._offloading_hops or len(hops)
        self.rounds_at_head = 0  # These have come back, and are being sampled here.
        self.in_flight: dict[int, SentRound] = {}
        self.turn = 0
        self.busy_turn = 0  # These two count the rounds in which busy owners had a part, and the latest with none.
        self.rounds_without_busy = 0
        self.held_until = 0.0  # The next round waits this long for sequences that are almost ready.
        self.opened_at = self.used_at = time.monotonic()
        self.began_draining = any(client.is_draining(hop.worker) for hop in hops)  # No other worker would have it.
        self.decode_seconds = max(client.load_of(hop.worker).block_seconds * len(hop.blocks) for hop in hops)
        self.token_seconds = max(client.load_of(hop.worker).token_seconds * len(hop.blocks) for hop in hops)
        # This many more tokens double the time of a round that has only one.
        self.cheap_tokens = int(self.decode_seconds / max(self.token_seconds, 1e-9))
        for index in range(len(hops)):
            self._open(index, inbox)

    @property
    def has_room(self) -> bool:
        """Whether another round may go. Before an offloading hop, it waits for the sequences that are at the head."""
        return len(self.in_flight) + (self.rounds_at_head if self._offloading_hops else 0) < self.depth

    def _open(self, index: int, inbox: Inbox) -> None:
        hop = self.hops[index]
        is_last = index == len(self.hops) - 1
        request = sv.OpenRoute(
            id=self.ids[index],
            span=sv.Span(first=hop.blocks.start, end=hop.blocks.stop),
            sessions=hop.prefix,
            copies=self._copies[index],
            is_last=is_last,
            samples=is_last and self.samples,
            weights=self._weights,
        )
        if self._pushes[index]:
            request.next.CopyFrom(sv.Hop(peer=self.hops[index + 1].connection.peer, id=self.ids[index + 1]))
        hop.connection.expect(request.id, inbox)
        hop.connection.send(request)

    def close(self) -> None:
        """The workers then drop its rounds, also one that a thawed neighbour pushes."""
        for hop, id in zip(self.hops, self.ids, strict=True):
            hop.connection.close_id(id, None)
        self.in_flight.clear()

    def offer(self, sequence: Sequence) -> None:
        """Queue a sequence for a round, if it has tokens to send and waits for nothing."""
        if sequence.awaits_output or sequence.is_preparing or sequence.opening or sequence.generation.is_paused:
            return
        remaining = sequence.goal - sequence.sent
        if remaining == 1 and sequence.first_token_at:
            self.prefilling.pop(sequence, None)
            self.decoding[sequence] = None
        elif remaining > 0:
            self.decoding.pop(sequence, None)
            self.prefilling[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        self.sequences.remove(sequence)
        self.decoding.pop(sequence, None)
        self.prefilling.pop(sequence, None)
        self.used_at = time.monotonic()

    def send(self, number: int, sent: SentRound, hidden: Tensor, is_sampled_there: bool) -> None:
        message = sv.Round(
            id=self.ids[0], number=number, entries=rounds.encode_entries(sent.entries), max_position=sent.max_position
        )
        if is_sampled_there and sent.sampling:
            message.sampling.CopyFrom(rounds.encode_sampling(sent.sampling))
        sent.sent_at = time.monotonic()
        self.in_flight[number] = sent
        if not hidden.is_floating_point():  # The first hop has the embedding.
            message.tokens = hidden.numpy().astype("<i4").tobytes()
            self.hops[0].connection.send_step(message, None)
            return
        self._like = hidden.shape[1], hidden.dtype
        self.hops[0].connection.send_step(message, encode_int8(hidden) if self._is_int8 else hidden)

    def receive(self, index: int, answer: Answer) -> SentRound | None:
        """Take a hop's output for a round. Returns the round once all of them are here, and may raise BadOutput."""
        message = answer.message
        sent = self.in_flight.get(message.number)
        if sent is None or index in sent.outputs or index not in self._answering:
            return None
        if self.has_volunteers:
            self._check(index, sent, answer)
        hidden = answer.tensors[0] if answer.tensors else None
        sent.outputs[index] = HopOutput(np.frombuffer(message.entries, rounds.ENTRY), hidden)
        if index == len(self.hops) - 1:
            sent.result = message
        elif not self._pushes[index]:
            message.id = self.ids[index + 1]
            self.hops[index + 1].connection.send_step(message, hidden)
        if len(sent.outputs) < len(self._answering):
            return None
        del self.in_flight[message.number]
        return sent

    def owing_hop(self, sent: SentRound) -> int:
        """Return the index of the hop that a round seems to wait for."""
        is_busy = [index not in sent.found or sent.found[index].is_queued for index in range(len(self.hops))]
        if any(is_busy) and not self.has_volunteers:
            return is_busy.index(True)
        return min(self._answering - sent.outputs.keys())

    def blamed_hop(self, sent: SentRound, index: int) -> Hop:
        """Return the hop that left an entry out. A volunteer's word is not taken for it."""
        for number, (entries, _) in sorted(sent.outputs.items()):
            if not entries["length"][index]:
                named = [hop for hop in self.hops if hop.blocks.start == entries["block"][index]]
                return self.hops[number] if self.hops[number].is_volunteer or not named else named[0]
        return self.hops[-1]

    def wanted_hidden(self, sent: SentRound) -> Tensor:
        """Return the last block's outputs that a round wanted."""
        entries, hidden = sent.outputs[len(self.hops) - 1]
        assert hidden is not None
        return hidden[torch.from_numpy(rounds.wanted_rows(entries))] if self._copies[-1] else hidden

    def _check(self, index: int, sent: SentRound, answer: Answer) -> None:
        try:
            entries = rounds.decode_entries(answer.message.entries)
        except BadCall as problem:
            raise BadOutput(str(problem)) from None
        if entries[_FIXED_FIELDS].tolist() != np.array(sent.entries, rounds.ENTRY)[_FIXED_FIELDS].tolist():
            raise BadOutput("its answer is for other tokens")
        rows = int(entries["length"].sum())
        if rows and index == len(self.hops) - 1 and not self._copies[index]:
            rows = int(entries["wanted"].sum())
        width, dtype = self._like
        if [(tensor.shape, tensor.dtype) for tensor in answer.tensors] != [((rows, width), dtype)]:
            raise BadOutput("its answer has the wrong shape")
        if not answer.tensors[0].isfinite().all():
            raise BadOutput(NOT_FINITE)
