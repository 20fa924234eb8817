"""The cosines and sines of rotary position embeddings, for the fused blocks."""

from typing import Any

import torch
from torch import Tensor


class RopeTables:
    """Gives what the family's own module gives, in a fraction of its calls."""

    def __init__(self, rotary: Any) -> None:
        self._rotary = rotary
        # The dynamic kind chooses its frequencies by the highest position.
        self.is_fixed = "dynamic" not in rotary.rope_type
        self._frequencies = torch.cat([rotary.inv_freq, rotary.inv_freq]).float()
        self._scaling: float = rotary.attention_scaling

    def __call__(self, hidden: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Return two tables of [tokens, head size] in the type of `hidden`, for positions of [1, tokens]."""
        if not self.is_fixed:
            cos, sin = self._rotary(hidden, positions)
            return cos[0].contiguous(), sin[0].contiguous()
        angles = positions.view(-1, 1) * self._frequencies
        cos = angles.cos()
        sin = angles.sin_()
        if self._scaling != 1:
            cos *= self._scaling
            sin *= self._scaling
        return cos.to(hidden.dtype), sin.to(hidden.dtype)
