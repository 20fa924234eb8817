"""A training worker's weights in the forms that serving takes.

Where there is room, matrices are copied into the fused layout of the serving kernels. Otherwise, and for quantized
ones, the trained tensors are multiplied where they lie.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from swarm.model.common import DTYPES
from swarm.model.layers.frozen_linear import FrozenLinear
from swarm.model.layers.grad_accum_linear import is_transposed
from swarm.model.meta_model import EMBEDDING, HEAD, MetaModel, block_part
from swarm.worker.training.current_weights import CurrentWeights, Factors

_COPIES_SHARE = 0.7  # Copies may take this share of the free memory. The rest is for KV caches and rounds.


class BorrowedLinear(FrozenLinear):
    """A layer over a matrix that is not its own, with the layer's bias and LoRA."""

    def __init__(self, base: FrozenLinear, bias: Tensor | None, factors: Factors | None) -> None:
        self._base = base
        self.values = base.values
        self.dtype = base.dtype
        self.outputs = base.outputs
        self.inputs = base.inputs
        self.bias = None if bias is None else bias.to(base.dtype)
        self._factors = factors and (factors.a.to(base.dtype), (factors.b * factors.scale).to(base.dtype))

    def dense(self) -> Tensor:
        if self._factors is None:
            return self._base.dense()
        a, b = self._factors
        return torch.addmm(self._base.dense(), b, a)

    def times(self, x: Tensor, add: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        y = self._base.times(x, add, out)
        if self.bias is not None:
            y.add_(self.bias)
        if self._factors is not None:
            a, b = self._factors
            y.addmm_(x @ a.T, b.T)
        return y


class ServingWeights:
    """Converts the weights of some blocks, and of the ends that go with them."""

    def __init__(self, weights: CurrentWeights, meta_model: MetaModel, blocks: Sequence[int]) -> None:
        self._weights = weights
        self._meta_model = meta_model
        self._dtype = DTYPES[weights.precision]
        self.has_embedding = 0 in blocks
        self.has_head = len(meta_model.blocks) - 1 in blocks
        names = [name for index in blocks for name in meta_model.parts[block_part(index)].shapes]
        matrices = [name for name in names if meta_model.is_matrix(name)]
        others = [weights[name] for name in set(names).difference(matrices)]
        rounded = [each for each in others if isinstance(each, Tensor) and each.dtype != self._dtype]
        table_size = meta_model.model.get_output_embeddings().weight.numel()
        needed = sum(each.numel() for each in rounded) + (self.has_embedding + self.has_head) * table_size
        optional = sum(weights[name].numel() for name in matrices if self._can_copy(name))
        self._copies = (needed + optional) * self._dtype.itemsize <= _COPIES_SHARE * weights.free_bytes
        self.nbytes = (needed + optional if self._copies else needed) * self._dtype.itemsize

    def _can_copy(self, name: str) -> bool:
        """A LoRA is merged only in fp32, as 16 bits would round most of a small one away."""
        has_factors = self._weights.factors(name.removesuffix(".weight")) is not None
        return isinstance(self._weights[name], Tensor) and (self._dtype == torch.float32 or not has_factors)

    def block(self, index: int) -> Iterator[tuple[str, Any]]:
        """Yield one block's tensors, as `SpanModel.hold` takes them."""
        part = self._meta_model.parts[block_part(index)]
        tensors = {name: self._weights[name] for name in (*part.shapes, *part.constants)}
        for name in filter(self._meta_model.is_matrix, part.shapes):
            layer = name.removesuffix(".weight")
            weight = tensors[name]
            factors = self._weights.factors(layer)
            is_flipped = is_transposed(self._meta_model.module_of(name))
            if not (self._copies and self._can_copy(name)):
                if isinstance(weight, Tensor):
                    matrix = weight.T if is_flipped else weight
                    weight = FrozenLinear(matrix, None, None, matrix.shape[1], self._dtype)
                tensors[name] = BorrowedLinear(weight, tensors.pop(f"{layer}.bias", None), factors)
            elif factors:
                left, right = (factors.a.T, factors.b.T) if is_flipped else (factors.b, factors.a)
                tensors[name] = torch.addmm(weight, left, right, alpha=factors.scale)
        yield from tensors.items()

    def ends(self) -> dict[str, Tensor]:
        """Return the tensors before the first block and after the last, if it has those blocks."""
        wanted = {EMBEDDING: self.has_embedding, HEAD: self.has_head}
        names = self._meta_model.model.state_dict().keys()
        return {
            name: self._weights[name]
            for name in names
            if wanted.get(self._meta_model.place_of(name)) and name in self._weights
        }
