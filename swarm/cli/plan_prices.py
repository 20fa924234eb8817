"""What a plan costs, and the cheapest mix of nodes that meets a deadline."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from swarm.coordinator.training.degree_choice import Node, Placed
from swarm.errors import InputError
from swarm.scheduling.training.planning.search import Estimate

_HOUR = 3600
_MOST_MIXES = 5000  # So many are listed, and so many of them are planned.
_MOST_PLANNED = 24


class Goal(NamedTuple):
    """How much is to be trained, and by when."""

    tokens: float | None = None
    deadline: float | None = None  # seconds


class Mix(NamedTuple):
    """Some nodes of each kind, and what they achieve."""

    counts: tuple[int, ...]
    tokens_per_second: float
    price: float  # for an hour

    @property
    def cost_per_billion_tokens(self) -> float:
        return self.price / _HOUR / self.tokens_per_second * 1e9


def used_mix(kinds: Sequence[Sequence[Node]], placed: Sequence[Placed], found: Estimate, step_tokens: int) -> Mix:
    """Only the nodes on which some worker holds a stage are paid for."""
    used = {each.node.machine.node for each, held in zip(placed, found.held, strict=True) if held}
    counts = tuple(sum(node.machine.node in used for node in nodes) for nodes in kinds)
    price = sum(count * nodes[0].price for count, nodes in zip(counts, kinds, strict=True))
    return Mix(counts, step_tokens / found.total, price)


def _counts_to_try(most: int, kinds: int) -> list[int]:
    """Return every count, or as many as the limit allows with equal ratios between them."""
    room = max(2, int(_MOST_MIXES ** (1 / kinds)) - 1)
    if most <= room:
        return list(range(most + 1))
    return [0, *sorted({round(most ** (step / (room - 1))) for step in range(room)})]


def _ideal_rate(node: Node) -> float:
    """Return the tokens a second of a node whose devices never wait, in microbatches of any size."""
    profile = node.machine.profile
    if not profile.tokens:
        return math.inf
    seconds = (1 - profile.fixed_share) * sum(profile.block_seconds) + profile.head_seconds
    return float(node.devices * profile.tokens / seconds)


def cheapest_mix(
    kinds: Sequence[Sequence[Node]], everything: Mix, tokens_per_second: float, plan: Callable[[list[Node]], Mix]
) -> Mix | None:
    """Return the cheapest mix that is at least this fast, or None if none that was planned is.

    `everything` is the plan for all nodes. The others are planned in the order of what they would cost if no device
    ever waited, and of equal ones the smallest first, until none that is left could be cheaper.
    """
    bounds = []
    choices = [_counts_to_try(len(nodes), len(kinds)) for nodes in kinds]
    for counts in itertools.islice(itertools.product(*choices), 1, _MOST_MIXES):
        present = [(count, nodes[0]) for count, nodes in zip(counts, kinds, strict=True) if count]
        rate = sum(count * _ideal_rate(node) for count, node in present)
        if rate >= tokens_per_second and counts != tuple(map(len, kinds)):
            bounds.append(Mix(counts, rate, sum(count * node.price for count, node in present)))
    bounds.sort(key=lambda bound: (float(f"{bound.cost_per_billion_tokens:.6g}"), bound.price))

    best = everything if everything.tokens_per_second >= tokens_per_second else None
    for bound in bounds[:_MOST_PLANNED]:
        if best and bound.cost_per_billion_tokens >= best.cost_per_billion_tokens:
            break
        try:
            mix = plan([node for count, nodes in zip(bound.counts, kinds, strict=True) for node in nodes[:count]])
        except InputError:  # The model does not fit.
            continue
        is_cheaper = best is None or mix.cost_per_billion_tokens < best.cost_per_billion_tokens
        if mix.tokens_per_second >= tokens_per_second and is_cheaper:
            best = mix
    return best
