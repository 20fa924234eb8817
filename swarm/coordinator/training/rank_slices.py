"""How much of each part of a model one rank of a device group computes with, for the planner."""

import functools
import math
from collections.abc import Mapping

from swarm.errors import InputError
from swarm.model.meta_model import EMBEDDING, HEAD, TIED, MetaModel, Part, block_part
from swarm.model.parallel.plan import ParallelPlan, Split
from swarm.scheduling.training.planning.cost_model import PartSlice, RankSlices
from swarm.settings.parallel import Parallel


def _largest_share(split: Split) -> float:
    return max(each.stop - each.start for each in map(split.range, range(len(split.bounds) - 1))) / split.bounds[-1]


class ModelSlicer:
    """Works out each set of degrees once."""

    def __init__(self, meta_model: MetaModel, trained: Mapping[str, Part]) -> None:
        self._meta_model = meta_model
        self._trained = trained
        self._plans: dict[tuple[int, int], ParallelPlan | None] = {}
        self._slices: dict[tuple[int, int, int], RankSlices] = {}

    @functools.cached_property
    def attention_widths(self) -> tuple[int, int]:
        """The values of one token's queries, and of its keys."""
        config = self._meta_model.config
        if getattr(config, "is_heterogeneous", False):
            config = config.per_layer_config[0]
        heads = getattr(config, "num_attention_heads", None) or 1
        head_width = getattr(config, "head_dim", None) or config.hidden_size // heads
        return heads * head_width, (getattr(config, "num_key_value_heads", None) or heads) * head_width

    def _plan(self, parallel: Parallel) -> ParallelPlan | None:
        key = parallel.tensor, parallel.expert
        if key not in self._plans:
            try:
                self._plans[key] = ParallelPlan(self._meta_model, parallel)
            except InputError:  # A worker with such degrees refuses the model by itself.
                self._plans[key] = None
        return self._plans[key]

    def slices(self, parallel: Parallel) -> RankSlices:
        key = parallel.tensor, parallel.expert, parallel.devices
        if key not in self._slices:
            self._slices[key] = self._find_slices(parallel)
        return self._slices[key]

    def _find_slices(self, parallel: Parallel) -> RankSlices:
        plan = self._plan(parallel)
        splits = plan.splits if plan else {}
        shares = {name: _largest_share(split) for name, split in splits.items()}
        degrees = {name: getattr(parallel, split.degree) for name, split in splits.items()}

        def shared(part: Part | None) -> int:
            shapes = part.shapes.items() if part else ()
            sizes = [s.numel() * shares.get(name, 1) for name, s in shapes if degrees.get(name, 1) < parallel.devices]
            return math.ceil(sum(sizes))

        def part_slice(name: str) -> PartSlice:
            return PartSlice(shared(self._meta_model.parts.get(name)), shared(self._trained.get(name)))

        names = [block_part(index) for index in range(len(self._meta_model.blocks))]
        sizes = {name: shape.numel() for part in names for name, shape in self._meta_model.parts[part].shapes.items()}
        own = {name: size * shares.get(name, 1) for name, size in sizes.items()}
        total = sum(sizes.values())
        blocks = tuple(map(part_slice, names))
        elsewhere = sum(size * (1 - degrees.get(name, 1) / parallel.devices) for name, size in own.items())
        return RankSlices(
            blocks=blocks,
            ends=(part_slice(EMBEDDING), part_slice(HEAD), part_slice(TIED)),
            regions=round(len(plan.regions) / len(names)) if plan else 0,
            weight_share=sum(own.values()) / total,
            sent_share=elsewhere / max(1, sum(part.shared for part in blocks)),
            imbalance=sum(size * degrees.get(name, 1) for name, size in own.items()) / total,
        )
