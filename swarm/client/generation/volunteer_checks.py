"""Spot checks of the volunteers on a route. Only such routes send the front end their hidden states."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Collection

import torch
from torch import Tensor

from swarm.client.block_inputs import BlockInputs
from swarm.client.client import Client
from swarm.client.generation.route import Hop, Route, SentRound
from swarm.client.generation.sequence import Sequence
from swarm.client.session.remote_session import RemoteSession
from swarm.client.session.replay_log import GrowableTensor
from swarm.client.spot_checks import passes_check
from swarm.model.common import rope_threshold


def log_states(route: Route, sent: SentRound, index: int, length: int) -> bool:
    """Keep what went into and out of each volunteer for an entry. Returns False if a hop's copy lacks some of it."""
    sequence = sent.sequences[index]
    start = sent.entries[index].start
    for number, hop in enumerate(route.hops):
        if not any(each.is_volunteer for each in route.hops[number : number + 2]):
            continue
        entries, hidden = sent.outputs[number]
        if hidden is None or entries["length"][index] < length:
            return False
        offset = int(entries["length"][:index].sum())
        states = sequence.states.setdefault(hop.blocks.stop, GrowableTensor())
        states.truncate(start)
        states.write(start, hidden[None, offset : offset + length])
    return True


def due_check(client: Client, sequence: Sequence, length: int) -> Callable[[], bool] | None:
    """Return a check of all that some volunteers have returned for a sequence, if one is due and others can make it."""
    assert sequence.route
    new_share = (length - sequence.cached) / length if sequence.first_token_at else 1.0
    due = [
        hop
        for hop in sequence.route.hops
        if hop.is_volunteer and client.is_check_due(hop.worker, new_share) and client.covers(hop.blocks, [hop.worker])
    ]
    if not due:
        return None
    ids = [*sequence.ids, *sequence.draft][:length]
    states = {block: logged[:length].clone() for block, logged in sequence.states.items()}

    def passes(hop: Hop) -> bool:
        recompute = functools.partial(_recompute, client, sequence, ids, states.get(hop.blocks.start), hop.blocks)
        return passes_check(client, hop.worker, hop.blocks, [states[hop.blocks.stop]], recompute)

    return lambda: all(map(passes, due))


def _recompute(
    client: Client, sequence: Sequence, ids: list[int], hidden: Tensor | None, blocks: range, excluded: Collection[str]
) -> tuple[list[Tensor], set[str]]:
    generation = sequence.generation
    positions = torch.arange(len(ids))[None]
    if hidden is None:
        hidden = generation.ends.embed_head.embed(torch.tensor([ids]), positions).to("cpu", client.dtype)
    threshold = rope_threshold(client.config)
    outputs = []
    with contextlib.closing(RemoteSession(client, blocks, excluded)) as session:
        for max_position, group in itertools.groupby(range(len(ids)), lambda at: sequence.max_position(at, threshold)):
            where = list(group)
            inputs = BlockInputs(hidden[:, where], positions[:, where], None, max_position, generation.request.adapter)
            outputs.append(session.run(inputs)[blocks[-1]].clone())
        return [torch.cat(outputs, 1)], {worker for worker, _ in session.route}
