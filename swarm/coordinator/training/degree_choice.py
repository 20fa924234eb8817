"""Choosing the workers' degrees for some nodes. `swarm plan` and `parallel: auto` both use it."""

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from swarm.coordinator.training.planning import Planner
from swarm.errors import InputError
from swarm.model.meta_model import MetaModel
from swarm.model.training.parallel.support import check_parallel_settings, check_parallel_training
from swarm.scheduling.training.planning.degrees import Screening, degrees_for, narrowed, screen
from swarm.scheduling.training.planning.links import WorkerLinks
from swarm.scheduling.training.planning.search import Estimate, complexity, in_order, ranked
from swarm.settings import TrainSettings
from swarm.settings.parallel import DEGREES, ONE_DEVICE, Parallel, WorkerKind
from swarm.wire import swarm_pb2 as pb
from swarm.wire.degrees import to_degrees

_SEARCHED_OF_EACH_SIZE = 2  # So many sets of degrees get a search for a layout, for each size of group.
_AS_FAST = 1.02  # The estimates cannot tell degrees apart within this factor.


class Node(NamedTuple):
    """A machine with one or more devices that are alike."""

    devices: int
    machine: pb.Machine  # It describes one device, and its `node` names the node.
    links: WorkerLinks = WorkerLinks()
    shares_network: bool = False  # The network link is the node's, and its workers divide it among themselves.
    price: float = 0.0  # for an hour


class Placed(NamedTuple):
    """A worker on a node."""

    node: Node
    parallel: Parallel


def described_workers(placed: Sequence[Placed]) -> tuple[list[pb.Machine], list[WorkerLinks]]:
    """Return the workers as they would introduce themselves, and their links."""
    on_node = Counter(node.machine.node for node, _ in placed)
    machines = []
    all_links = []
    for node, parallel in placed:
        machine = pb.Machine()
        machine.CopyFrom(node.machine)
        if parallel.devices > 1:
            machine.parallel.CopyFrom(to_degrees(parallel))
        links = node.links
        if node.shares_network and links.network:
            machine.byte_seconds *= on_node[machine.node]
            links = links._replace(network=links.network._replace(byte_seconds=machine.byte_seconds))
        machines.append(machine)
        all_links.append(links)
    return machines, all_links


class Trial(NamedTuple):
    """Some degrees on the nodes, and the best layout for them."""

    parallel: Parallel  # The nodes that it does not divide have fewer.
    placed: list[Placed]
    leaves_nodes_out: bool  # It uses only the nodes with the most devices.
    best: Estimate | None = None  # It is None if the model does not fit.


class DegreeChoice(NamedTuple):
    chosen: Trial
    layouts: list[Estimate]  # These are for the chosen degrees, the best first.
    rivals: list[Trial]
    refusal: str  # If the run can use no device group at all, this says why.

    @property
    def kinds(self) -> list[WorkerKind]:
        """The entries of `parallel` that start the workers which hold a stage."""
        used = [placed for placed, held in zip(self.chosen.placed, self.layouts[0].held, strict=True) if held]
        counts = Counter(placed.parallel for placed in used)
        return [WorkerKind(**parallel.model_dump(), workers=count) for parallel, count in counts.items()]


def _only_degree(parallel: Parallel) -> str | None:
    return next((name for name in DEGREES if getattr(parallel, name) == parallel.devices), None)


def _plainest(trials: Sequence[Trial], best: Estimate) -> Trial:
    """Of the trials that are as good as this estimate, return the one that mixes the fewest kinds of parallelism."""
    equals = []
    for index, (parallel, _, _, found) in enumerate(trials):
        is_alike = found and complexity(found) == complexity(best) and found.redundancy == best.redundancy
        if found and is_alike and found.total <= _AS_FAST * best.total:
            equals.append((sum(getattr(parallel, name) > 1 for name in DEGREES), found.total, index))
    return trials[min(equals)[-1]]


class DegreePlanner:
    """Screens every set of degrees that the run and the nodes allow, and searches for a layout with the best few."""

    def __init__(self, settings: TrainSettings, meta_model: MetaModel, nodes: Sequence[Node]) -> None:
        """The nodes have every kind of device that `choose` will be given."""
        self._settings = settings
        self._meta_model = meta_model
        self._planner = Planner(settings, meta_model, [node.machine for node in nodes])
        self._refusal = functools.cache(self._find_refusal)
        self._parity_refusal = functools.cache(functools.partial(self._find_refusal, has_parity_check=True))
        self._banned: dict[str, str] = {}  # The model failed the parity check with these degrees, for these reasons.

    def _find_refusal(self, parallel: Parallel, has_parity_check: bool = False) -> str:
        check = check_parallel_training if has_parity_check else check_parallel_settings
        try:
            if parallel.devices > 1:
                check(self._settings, self._meta_model, parallel)
        except InputError as error:
            return str(error).removeprefix("parallel: ")
        return ""

    def _is_allowed(self, parallel: Parallel) -> bool:
        """No check depends on the stage of ZeRO, or on how large `fsdp` is."""
        if any(getattr(parallel, name) > 1 for name in self._banned):
            return False
        fsdp = 2 if parallel.fsdp == parallel.devices > 1 else 1
        return not self._refusal(parallel.model_copy(update={"fsdp": fsdp, "zero": None}))

    def _passes_parity_check(self, parallel: Parallel) -> bool:
        """If it fails, ban those of its degrees that fail alone, or else all of them."""
        refusal = self._parity_refusal(parallel)
        if not refusal:
            return True
        used = [name for name in DEGREES if getattr(parallel, name) > 1]
        alone = {name: self._parity_refusal(Parallel.model_validate({name: 2})) for name in used}
        self._banned |= {name: why for name, why in alone.items() if why} or dict.fromkeys(used, refusal)
        return False

    def planner_for(self, placed: Sequence[Placed]) -> Planner:
        return self._planner.on(*described_workers(placed))

    def _trials(self, nodes: Sequence[Node], most_workers: int | None) -> Iterator[Trial]:
        sizes = sorted({node.devices for node in nodes[:most_workers]})
        subsets = [nodes]
        if len(sizes) > 1:
            subsets.append([node for node in nodes if node.devices == sizes[-1]])
        candidates = dict.fromkeys(parallel for size in sizes for parallel in degrees_for(size))
        for subset, parallel in itertools.product(subsets, candidates):
            by_size = {size: narrowed(parallel, size) for size in {node.devices for node in subset}}
            if parallel in by_size.values() and all(map(self._is_allowed, by_size.values())):
                on_nodes = (Placed(node, by_size[node.devices]) for node in subset)
                workers = (each for each in on_nodes for _ in range(each.node.devices // each.parallel.devices))
                yield Trial(parallel, list(itertools.islice(workers, most_workers)), subset is not nodes)

    def _search(self, trial: Trial, screening: Screening | None) -> Trial:
        if screening is None:
            return trial
        planner = self.planner_for(trial.placed)
        found = ranked(replace(planner.space, options=screening.options), planner.workers)
        return trial._replace(best=found[0] if found else None)

    def _searched_trials(self, nodes: Sequence[Node], most_workers: int | None, with_rivals: bool) -> list[Trial]:
        by_size: dict[tuple[int, bool], list[tuple[Trial, Screening | None]]] = defaultdict(list)
        for trial in self._trials(nodes, most_workers):
            screening = screen(self._planner.space, self.planner_for(trial.placed).workers)
            by_size[trial.parallel.devices, trial.leaves_nodes_out].append((trial, screening))
        widest = max(size for size, _ in by_size)
        searched = []
        for (size, leaves_nodes_out), screened in by_size.items():
            screened.sort(key=lambda each: (each[1] is None, each[1] and each[1].seconds))
            fitting = 0
            # The widest groups of one degree alone are searched too, as users will ask why they lost.
            unseen = set(DEGREES) if with_rivals and size == widest and not leaves_nodes_out else set()
            for rank, (trial, screening) in enumerate(screened):
                degree = _only_degree(trial.parallel)
                if not rank or degree in unseen or (screening and fitting < _SEARCHED_OF_EACH_SIZE):
                    searched.append(self._search(trial, screening))
                    if searched[-1].best or trial.parallel.zero != 2:
                        unseen.discard(degree or "")
                    fitting += searched[-1].best is not None
        return searched

    def choose(self, nodes: Sequence[Node], most_workers: int | None = None, with_rivals: bool = True) -> DegreeChoice:
        """Fill the nodes with workers, in order. If no degrees make the model fit, raise an InputError.

        The parity check takes seconds, so only a choice gets it. Without `with_rivals` the choice is only an estimate.
        """
        while True:
            choice = self._choose(nodes, most_workers, with_rivals)
            if not with_rivals or all(self._passes_parity_check(kind.degrees) for kind in choice.kinds):
                return choice

    def _choose(self, nodes: Sequence[Node], most_workers: int | None, with_rivals: bool) -> DegreeChoice:
        trials = self._searched_trials(nodes, most_workers, with_rivals)
        best_first = in_order(trial.best for trial in trials if trial.best)
        if best_first:
            chosen = _plainest(trials, best_first[0])
        else:  # The whole search may still find a way, and otherwise says what would fit.
            chosen = max(trials, key=lambda trial: (trial.parallel.devices, trial.parallel.tensor))
        layouts = self.planner_for(chosen.placed).plan()
        rivals = [trial for trial in trials if trial is not chosen]
        has_groups = any(trial.parallel != ONE_DEVICE for trial in trials)
        refusal = ""
        if not has_groups and any(node.devices > 1 for node in nodes):
            refusal = self._banned.get("fsdp") or self._refusal(Parallel(fsdp=2))
        return DegreeChoice(chosen._replace(best=layouts[0]), layouts, rivals, refusal)
