"""What each rank of a device group holds of a served model: its slices of weights, adapters and key-value heads.

Attention and MLPs are divided among the ranks along `tensor`, as in training. Stacked experts are divided among all
ranks, since every rank has every token.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from swarm.errors import BadCall, InputError
from swarm.model.layers.frozen_linear import GROUP
from swarm.model.meta_model import MetaModel, block_part
from swarm.model.parallel.mesh import lengths_of
from swarm.model.parallel.plan import ROWS, SPLIT_ROWS, ParallelPlan, Split
from swarm.model.quantized.packed_slices import packed_slice
from swarm.model.quantized.packed_weight import Packed, PackedStack, PackedWeight
from swarm.model.serving.adapter import KEYS, LEFT, LORA_A, LORA_B, PARAMETER, RIGHT, VALUES, Adapter, TensorSpec
from swarm.settings.parallel import Parallel

_PACKED_ALIGNMENT = 128  # Most quantized checkpoints have a scale for this many weights, or for a divisor of it.


class SpanPlan:
    """It raises `InputError` if the model cannot be served with these degrees."""

    def __init__(self, meta_model: MetaModel, parallel: Parallel, quantize: str | None = None) -> None:
        if parallel.fsdp > 1 or parallel.context > 1:
            raise InputError(f"parallel: {parallel}: fsdp and context are for training; serve with tensor or expert")
        self._meta_model = meta_model
        self._quantize = quantize
        self.parallel = parallel
        alignment = _PACKED_ALIGNMENT if meta_model.weight_format else GROUP
        try:
            linears = ParallelPlan(meta_model, Parallel(tensor=parallel.tensor), False, alignment)
        except InputError as error:
            raise InputError(str(error).removesuffix("; use fsdp for the rest")) from None
        experts = self._plan_experts()
        self.regions = linears.regions
        self.experts = experts.experts
        self.splits = linears.splits | experts.splits
        self._summed_biases: set[str] = set()  # Only the first rank along `tensor` adds these.
        self._heads: dict[str, Split] = {}  # These divide the heads of the blocks that have these parts.
        for region in self.regions:
            is_attention = "Attention" in type(meta_model.model.get_submodule(region.name)).__name__
            for name, style in region.styles.items():
                if style in (ROWS, SPLIT_ROWS):
                    self._summed_biases.add(f"{name}.bias")
                if style == ROWS and is_attention:
                    self._heads[meta_model.place_of(name)] = self.splits[f"{name}.weight"]
        for name, split in linears.splits.items():
            if quantize == "int4" and split.dimension == 1 and any(start % GROUP for start in split.bounds[:-1]):
                raise InputError(f"parallel: {parallel} cuts {name} within a group of --quantize int4; use int8")

    def _plan_experts(self) -> ParallelPlan:
        """Experts that cannot be divided stay whole, unless `expert` asks for them."""
        meta_model = self._meta_model
        stacks = list(filter(meta_model.is_stack, meta_model.aliases))
        fewest = min((len(meta_model.model.get_parameter(name)) for name in stacks), default=0)
        if not stacks:
            obstacle = f"needs stacked experts, and this {meta_model.config.model_type} has none"
        elif not all(hasattr(meta_model.module_of(name), "_apply_gate") for name in stacks):
            obstacle = f"needs the experts interface of transformers, which {meta_model.config.model_type} does not use"
        elif fewest < self.parallel.devices:
            obstacle = f"has more devices than the model's {fewest} experts"
        else:
            return ParallelPlan(meta_model, Parallel(expert=self.parallel.devices))
        if self.parallel.expert > 1:
            raise InputError(f"parallel: {self.parallel} {obstacle}")
        return ParallelPlan(meta_model, Parallel())

    def index_of(self, split: Split, rank: int) -> int:
        return rank % self.parallel.tensor if split.degree == "tensor" else rank

    def _is_repeated_bias(self, name: str, rank: int) -> bool:
        return name in self._summed_biases and rank % self.parallel.tensor > 0

    # Memory.

    def block_bytes(self, index: int, dtype: torch.dtype) -> float:
        """Return the memory of one block's weights on the rank that has the most."""
        part = self._meta_model.parts[block_part(index)]
        sizes = []
        for rank in range(self.parallel.devices):
            shapes = dict(part.shapes)
            for name in shapes.keys() & self.splits.keys():
                shapes[name] = self.splits[name].shape(shapes[name], self.index_of(self.splits[name], rank))
            sizes.append(self._meta_model.frozen_bytes(replace(part, shapes=shapes), dtype, self._quantize))
        return max(sizes)

    @property
    def imbalance(self) -> float:
        """How many times wider than the first rank's any rank's heads or MLP are at most."""
        widths = [lengths_of(split.bounds) for split in self.splits.values() if split.degree == "tensor"]
        return max((max(each) / each[0] for each in widths), default=1.0)

    @property
    def has_uneven_heads(self) -> bool:
        return any(len(set(lengths_of(split.bounds))) > 1 for split in self._heads.values())

    def own_heads(self, heads: int, rank: int, block: int | None = None) -> range:
        """Return a rank's key-value heads of a block, or of any. It has all where the family gathers them."""
        split = next(iter(self._heads.values()), None) if block is None else self._heads.get(block_part(block))
        if split is None:
            return range(heads)
        width = split.bounds[-1]
        if any(heads * bound % width for bound in split.bounds):
            raise BadCall(f"the model does not have {heads} key-value heads")
        own = split.range(self.index_of(split, rank))
        return range(heads * own.start // width, heads * own.stop // width)

    # Weights.

    def columns_to_keep(self, name: str, rank: int) -> slice | None:
        """Return a rank's inputs of a matrix that it gets whole, as a row's scale depends on all of that row."""
        split = self.splits.get(name)
        if split and split.dimension == 1 and self._quantize and self._meta_model.is_quantizable(name):
            return split.range(self.index_of(split, rank))
        return None

    def weight_for(self, name: str, whole: Tensor | Packed, rank: int) -> Tensor | Packed | None:
        """Return what a rank loads of a tensor, if anything. A slice does not keep the whole alive."""
        if self._is_repeated_bias(name, rank):
            return None
        split = self.splits.get(name)
        if split is None or self.columns_to_keep(name, rank):
            return whole
        index = self.index_of(split, rank)
        if isinstance(whole, PackedStack):
            own = whole.experts[split.range(index)]
            copies = [[packed_slice(piece, 0, slice(0, piece.shape[0])) for piece in pieces] for pieces in own]
            return replace(whole, experts=copies)
        if isinstance(whole, PackedWeight):
            return packed_slice(whole, split.dimension, split.range(index))
        return split.take(whole, index).clone(memory_format=torch.contiguous_format)

    # Adapters.

    def adapter_for(self, whole: Adapter, rank: int) -> Adapter:
        """Return a rank's slice of an adapter that fits the model. Its gradient flows back to the whole one."""
        entries = []
        tensors = []
        inputs_of = {}
        parts = whole.flat.split([math.prod(entry.shape) for entry in whole.entries])
        for entry, part in zip(whole.entries, parts, strict=True):
            name = f"{self._meta_model.blocks_name}.{entry.block}.{entry.name}"
            split = self.splits.get(f"{name}.weight" if entry.kind in (LORA_A, LORA_B) else name)
            tensor = part.view(entry.shape)
            if entry.kind in (KEYS, VALUES):
                heads = self.own_heads(entry.shape[1], rank, entry.block)
                tensor = tensor[:, heads.start : heads.stop]
            elif self._is_repeated_bias(name, rank):
                tensor = tensor * 0
            elif split and _has_split_dimension(entry, split):
                index = self.index_of(split, rank)
                tensor = split.take(tensor, index)
                if entry.kind == LORA_A:
                    inputs_of[entry.block, entry.name] = (split.bounds[index], split.bounds[-1])
            entries.append(entry._replace(shape=tuple(tensor.shape)))
            tensors.append(tensor.reshape(-1))
        return Adapter(entries, torch.cat(tensors), inputs_of)


def _has_split_dimension(entry: TensorSpec, split: Split) -> bool:
    """A LoRA's one factor has the layer's outputs and the other its inputs, but both have the experts of a stack."""
    if entry.kind == PARAMETER or split.degree == "expert":
        return True
    return entry.kind in ((LORA_B, LEFT), (LORA_A, RIGHT))[split.dimension]
