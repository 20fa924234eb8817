"""The LoRAs of a ragged batch, in which each sequence may have another adapter."""

from collections.abc import Mapping, Sequence

import numpy as np
from torch import Tensor

from swarm.model.serving.adapter import Adapter
from swarm.model.serving.batch_inputs import BatchInputs


class BatchLoras:
    """Sorts the tokens by adapter. `arrays` must be brought to the device, and given to `bind`."""

    def __init__(self, inputs: BatchInputs) -> None:
        assert inputs.adapters
        self._adapters = [adapter for adapter in dict.fromkeys(inputs.adapters) if adapter]
        numbers: dict[Adapter | None, int] = {adapter: number for number, adapter in enumerate(self._adapters)}
        numbers[None] = len(self._adapters)
        by_token = np.array([numbers[adapter] for adapter in inputs.adapters]).repeat(inputs.counts)
        self._counts = np.bincount(by_token, minlength=len(numbers)).tolist()
        self.arrays = {"lora_tokens": by_token.argsort(kind="stable")}

    def bind(self, tensors: Mapping[str, Tensor]) -> None:
        self._tokens = tensors["lora_tokens"].split(self._counts)

    def add_to(self, y: Tensor, x: Tensor, block: int, names: Sequence[str], widths: Sequence[int]) -> None:
        """Add each token's own LoRAs to `y`, in which the named layers' outputs for `x` stand side by side."""
        for adapter, tokens in zip(self._adapters, self._tokens, strict=False):
            for name, part in zip(names, y.split(list(widths), -1), strict=True):
                for lora in adapter.loras.get((block, name), ()):
                    part[..., tokens, :] = lora.add_to(part[..., tokens, :], x[..., tokens, :], None)
