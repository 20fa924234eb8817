"""The degrees that a node's workers could have, and a quick screening of them before the search for a layout."""

import bisect
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from swarm.scheduling.training.planning.cost_model import ModelCosts
from swarm.scheduling.training.planning.group_costs import rank_costs
from swarm.scheduling.training.planning.replicas import WorkerSpec
from swarm.scheduling.training.planning.search import LayoutOptions, SearchSpace
from swarm.settings.parallel import DEGREES, MAX_DEVICES, Parallel

_OPTIONS_OF_EACH_SORT = 2


def _divisors(number: int) -> list[int]:
    return [each for each in range(1, min(number, MAX_DEVICES) + 1) if number % each == 0]


def degrees_for(devices: int) -> Iterator[Parallel]:
    """Yield the degrees of every group that divides a node with so many devices evenly."""
    for size in _divisors(devices):
        for tensor, context, expert in itertools.product(_divisors(size), repeat=3):
            fsdp, rest = divmod(size, tensor * context * expert)
            if rest:
                continue
            degrees = {"tensor": tensor, "context": context, "expert": expert, "fsdp": fsdp}
            if size == tensor:  # Its ranks share next to no weights.
                yield Parallel.model_validate(degrees)
            else:
                yield Parallel.model_validate(degrees | {"zero": 2})
                yield Parallel.model_validate(degrees | {"zero": 3})


def narrowed(parallel: Parallel, devices: int) -> Parallel:
    """Return the most of these degrees that divide a node with so many devices. `fsdp` gives way first."""
    if devices % parallel.devices == 0:
        return parallel
    degrees = {}
    for name in DEGREES:
        degrees[name] = math.gcd(getattr(parallel, name), devices)
        devices //= degrees[name]
    has_shared_weights = math.prod(degrees.values()) > degrees["tensor"]
    return Parallel.model_validate({**degrees, "zero": parallel.zero if has_shared_weights else None})


class Screening(NamedTuple):
    """A rough step time for some workers, and the options that are worth a search."""

    seconds: float
    options: list[LayoutOptions]


def _blocks_that_fit(model: ModelCosts, worker: WorkerSpec) -> int:
    """Return an upper bound, which leaves out the embedding and the head unless the worker is to have every block."""
    rank = rank_costs(model, worker.parallel)
    blocks = len(model.blocks)

    def is_too_many(count: int) -> bool:
        span = [(1, 1 + count) if count < blocks else (0, blocks)]
        on_host = rank.parameter_bytes.host * rank.size(span)
        return rank.memory(span) > worker.memory or on_host > worker.host_memory

    return bisect.bisect_left(range(1, blocks + 1), True, key=is_too_many)


def _rough_seconds(space: SearchSpace, options: LayoutOptions, workers: Counter[WorkerSpec]) -> float:
    """Spread the work perfectly, and add the bubble of one pipeline through all workers."""
    model = space.costs(options, workers.total())
    room = {worker: _blocks_that_fit(model, worker) for worker in workers}
    if sum(count * room[worker] for worker, count in workers.items()) < len(model.blocks):
        return math.inf
    rates = {worker: 1 / worker.as_group(model).pace for worker in workers if room[worker]}
    microbatch = model.seconds(0, len(model.blocks))
    spread = microbatch * space.microbatches(options) / sum(workers[worker] * rate for worker, rate in rates.items())
    latency = microbatch / max(rates.values())
    return max(spread, latency) + latency * (1 - 1 / workers.total())


def screen(space: SearchSpace, workers: Sequence[WorkerSpec]) -> Screening | None:
    """Return None if the workers cannot hold the model. Their paces are those of one device."""
    alike = Counter(worker._replace(node="") for worker in workers)
    seconds = {options: _rough_seconds(space, options, alike) for options in space.options}
    fitting = sorted((options for options in seconds if seconds[options] < math.inf), key=seconds.__getitem__)
    if not fitting:
        return None
    # The rough time knows nothing of offloading or of activations without room, so every sort is kept.
    kept = [min(fitting, key=lambda options: (not options.recompute, not options.offload, options.microbatch_size))]
    sorts = Counter[tuple[str, bool]]()
    for options in fitting:
        sort = options.offload, options.recompute
        sorts[sort] += 1
        if sorts[sort] <= (1 if options.offload else _OPTIONS_OF_EACH_SORT):
            kept.append(options)
    return Screening(seconds[fitting[0]], [options for options in fitting if options in kept])
