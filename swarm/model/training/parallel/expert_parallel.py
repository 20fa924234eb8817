"""Expert parallelism in training: a token goes to the ranks of its experts, and their outputs come back."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from swarm.model.parallel.collectives import all_to_all
from swarm.model.parallel.mesh import Axis
from swarm.model.parallel.plan import Split


def parallelize_experts(experts: Any, split: Split, axis: Axis, device: torch.device) -> None:
    """Have a module that holds only this rank's experts compute for all of them. No token is ever dropped."""
    own = split.range(axis.rank)
    experts.num_experts = own.stop - own.start
    compute = experts.forward
    ends = torch.tensor(split.bounds[1:], device=device)
    one_each = [1] * axis.size

    def forward(hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        chosen, order = top_k_index.flatten().sort(stable=True)
        counts = torch.searchsorted(chosen, ends).diff(prepend=ends.new_zeros(1))
        sent, received = torch.stack([counts, axis.all_to_all(counts, one_each, one_each)]).tolist()
        tokens = order // top_k_index.shape[1]
        inputs = all_to_all(hidden_states.index_select(0, tokens), axis, sent, received)
        indexes = axis.all_to_all(chosen, sent, received) - own.start
        # One more token keeps a rank that nobody chose in the graph, as the others wait for its backward pass.
        inputs = functional.pad(inputs, (0, 0, 0, 1))
        indexes = functional.pad(indexes, (0, 1))[:, None]
        outputs = compute(inputs, indexes, top_k_weights.new_ones(indexes.shape))[:-1]
        returned = all_to_all(outputs, axis, received, sent).index_select(0, order.argsort())
        weighted = returned.unflatten(0, top_k_index.shape) * top_k_weights[..., None]
        return weighted.sum(1).to(hidden_states.dtype)

    experts.forward = forward
