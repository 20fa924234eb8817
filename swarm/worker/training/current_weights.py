"""A worker's weights between two steps, by their names in the model, for whoever generates text with them."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor

from swarm.model.training.lora import A, B
from swarm.model.training.new_tokens import token_ids, token_rows
from swarm.worker.training.context import TrainingContext
from swarm.worker.training.state.flat_params import FlatParams


class Factors(NamedTuple):
    """A layer's LoRA, which adds `scale * b @ a` to its weight."""

    a: Tensor
    b: Tensor
    scale: float


class CurrentWeights:
    """Its tensors are the ones that are trained, and not copies, so they change with the next update."""

    def __init__(self, context: TrainingContext, groups: Iterable[FlatParams], precision: str, free_bytes: float):
        self.precision = precision
        self.free_bytes = free_bytes  # The device has this much room while no microbatch is on it.
        self._meta_model = context.meta_model
        self._lora = context.settings.lora
        self._token_rows = token_rows(context.meta_model, self._lora) if self._lora else {}
        self._tensors: dict[str, Any] = {}
        for group in groups:
            self._tensors |= group.constants | group.parameters

    def __contains__(self, name: str) -> bool:
        return self._meta_model.aliases.get(name, name) in self._tensors

    def __getitem__(self, name: str) -> Any:
        """Return a tensor, or a quantized matrix or stack. A LoRA's factors are not part of it."""
        value = self._tensors[self._meta_model.aliases.get(name, name)]
        if not isinstance(value, Tensor):
            return value
        layer, _, attribute = name.rpartition(".")
        if self._lora and attribute == "weight" and layer in self._token_rows:
            rows = self._tensors[self._token_rows[layer]].detach()
            return value.detach().index_copy(0, token_ids(self._lora).to(value.device), rows.to(value.dtype))
        return value.detach()

    def factors(self, layer: str) -> Factors | None:
        if self._lora is None or layer + A not in self._tensors:
            return None
        a, b = (self._tensors[layer + suffix].detach() for suffix in (A, B))
        return Factors(a, b, self._lora.alpha / self._lora.r)
