"""A client's own tensors for the remote blocks: LoRA factors, replaced parameters and prefix tuning's KV entries."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from swarm.errors import BadCall
from swarm.model.ops.random_bits import random_bits
from swarm.model.weights import derive_seed

KINDS = "lora_a", "lora_b", "left", "right", "parameter", "keys", "values"
# LEFT @ RIGHT is a LoRA that is added to a parameter itself, as for stacked experts.
LORA_A, LORA_B, LEFT, RIGHT, PARAMETER, KEYS, VALUES = KINDS


class TensorSpec(NamedTuple):
    """Describes one tensor of an adapter. The two tensors of a pair follow each other."""

    kind: str
    block: int
    name: str  # The name within the block: of a linear layer for LoRA, and otherwise of a parameter.
    shape: tuple[int, ...]
    scaling: float = 1.0
    dropout: float = 0.0


class Dropout(NamedTuple):
    """What determines the dropout masks of one microbatch.

    Seeds are derived from its repr, so workers agree on the masks only while the class and its fields keep their names.
    """

    seed: int
    row: int  # Where the microbatch starts in its batch.


class LoraWeights(NamedTuple):
    """The two factors of one LoRA on one linear layer."""

    a: Tensor
    b: Tensor
    entry: TensorSpec
    number: int  # Its place among the LoRAs on the same layer.
    inputs_of: tuple[int, int] | None = None  # If A is a rank's slice, its first input and the whole layer's number.

    def add_to(self, y: Tensor, x: Tensor, dropout: Dropout | None) -> Tensor:
        """Return the layer's output `y` plus the LoRA's term for the input `x`, computed in fp32 as in PEFT."""
        x = x.float()
        entry = self.entry
        if dropout and entry.dropout:
            seed = derive_seed(dropout.seed, entry.block, entry.name, self.number)
            first, inputs = self.inputs_of or (0, x.shape[-1])
            mask = keep_mask(x[..., :1].expand(*x.shape[:-1], inputs), entry.dropout, seed, dropout.row)
            x = x * mask.narrow(-1, first, x.shape[-1]) / max(1 - entry.dropout, 1e-9)
        term = functional.linear(functional.linear(x, self.a), self.b) * entry.scaling
        return (y + term).to(y.dtype)


def keep_mask(x: Tensor, rate: float, seed: int, first_row: int) -> Tensor:
    """Return a dropout mask that depends on each element's index in the whole batch, however the batch is split."""
    row_size = x[0].numel()
    indices = torch.arange(first_row * row_size, (first_row + len(x)) * row_size, device=x.device)
    return (random_bits(indices, seed) >= rate * (1 << 31)).view(x.shape)


class Adapter:
    """An adapter's tensors as views of one flat fp32 tensor, so that one gradient covers them all."""

    def __init__(
        self,
        entries: Sequence[TensorSpec],
        flat: Tensor,
        inputs_of: Mapping[tuple[int, str], tuple[int, int]] | None = None,
    ) -> None:
        """`inputs_of` is for a rank's slice of an adapter, as in `LoraWeights`."""
        inputs_of = inputs_of or {}
        self.entries = entries
        self.flat = flat
        self.loras: dict[tuple[int, str], list[LoraWeights]] = {}
        self.parameters: dict[int, dict[str, Tensor]] = {}
        self.deltas: dict[tuple[int, str], list[tuple[Tensor, Tensor, float]]] = {}
        self.prefix: dict[int, tuple[Tensor, Tensor]] = {}
        parts = flat.split([math.prod(entry.shape) for entry in entries])
        remaining = ((entry, part.view(entry.shape)) for entry, part in zip(entries, parts, strict=True))
        for entry, tensor in remaining:
            if entry.kind == PARAMETER:
                self.parameters.setdefault(entry.block, {})[entry.name] = tensor
                continue
            second_entry, second = next(remaining, (entry, tensor))
            kinds = (entry.kind, second_entry.kind)
            if kinds == (LORA_A, LORA_B):
                loras = self.loras.setdefault((entry.block, entry.name), [])
                loras.append(LoraWeights(tensor, second, entry, len(loras), inputs_of.get((entry.block, entry.name))))
            elif kinds == (LEFT, RIGHT):
                self.deltas.setdefault((entry.block, entry.name), []).append((tensor, second, entry.scaling))
            elif kinds == (KEYS, VALUES) and tensor.ndim == second.ndim == 4:
                self.prefix[entry.block] = (tensor, second)
            else:
                raise BadCall(f"the adapter has a stray tensor of kind {entry.kind!r}")

    @property
    def prefix_length(self) -> int:
        """The number of virtual tokens that prefix tuning puts before the input."""
        return next((keys.shape[2] for keys, _ in self.prefix.values()), 0)

    @property
    def is_only_lora(self) -> bool:
        """Whether it has nothing but LoRAs on linear layers, so that it can share a batch with other adapters."""
        return not (self.parameters or self.deltas or self.prefix)

    @property
    def merged_bytes(self) -> int:
        """An upper bound on the memory that `replacements` takes for one block."""
        sizes: Counter[int] = Counter()
        for (block, _), terms in self.deltas.items():
            left, right, _ = terms[0]
            sizes[block] += 8 * math.prod(left.shape[:-1]) * right.shape[-1]
        return max(sizes.values(), default=0)

    def replacements(self, index: int, base_parameter: Callable[[str], Tensor]) -> dict[str, Tensor]:
        """Return the tensors that stand in for a block's parameters."""
        replaced = dict(self.parameters.get(index, {}))
        for (block, name), terms in self.deltas.items():
            if block != index:
                continue
            if name not in replaced:
                replaced[name] = base_parameter(name)
            for left, right, scaling in terms:
                replaced[name] = replaced[name] + left @ right * scaling
        return replaced

    def trainable(self) -> "Adapter":
        """Return the same values with a gradient of their own."""
        with torch.enable_grad():
            return Adapter(self.entries, self.flat.detach().requires_grad_())
