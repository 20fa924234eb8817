"""Which of a microbatch's tokens each rank of a device group has."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from swarm.model.common import upload
from swarm.model.parallel.mesh import Mesh
from swarm.settings import Parallel

PADDING = -1


def _deal(lengths: Sequence[int], count: int) -> list[list[int]]:
    """Divide sequences into sets with about as many tokens each."""
    sets: list[list[int]] = [[] for _ in range(count)]
    totals = [0] * count
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        lightest = totals.index(min(totals))
        sets[lightest].append(index)
        totals[lightest] += lengths[index]
    return sets


def own_token_count(parallel: Parallel, shape: torch.Size, lengths: Sequence[int]) -> int:
    """Return how many tokens `TokenLayout` gives each rank."""
    rows, length = shape
    if lengths:
        length = max(sum(lengths[index] for index in each) for each in _deal(lengths, parallel.row_shards))
    return math.ceil(rows / parallel.row_shards) * math.ceil(length / parallel.sequence_shards)


class TokenLayout:
    """Rows, or a packed row's sequences, go to the row shards, and their positions to the sequence shards.

    Every rank gets the same shape, by padding on the right and with rows of padding alone. A rank's number is its row
    shard times the number of sequence shards, plus its sequence shard.
    """

    def __init__(self, mesh: Mesh, shape: torch.Size, lengths: Sequence[int]) -> None:
        """`lengths` are those of a packed row's sequences."""
        self._mesh = mesh
        self._shape = shape
        self._sequence_shards = mesh.parallel.sequence_shards
        row_shard, self._sequence_shard = divmod(mesh.rank, self._sequence_shards)
        self.lengths: list[int] = []  # With packing, these are the sequences of this rank's row, padding included.
        # For each row shard, row and position, the token's flat index in the microbatch.
        self._tokens = self._lay_out_packed(lengths, row_shard) if lengths else self._lay_out_rows()
        self.row_tokens = self._tokens[row_shard]
        self.own_tokens = self.own_positions(self.row_tokens)

    def _padded(self, length: int) -> int:
        return math.ceil(length / self._sequence_shards) * self._sequence_shards

    def _lay_out_rows(self) -> Tensor:
        rows, length = self._shape
        shards = self._mesh.parallel.row_shards
        padding = 0, self._padded(length) - length, 0, -rows % shards
        tokens = functional.pad(torch.arange(rows * length).view(rows, length), padding, value=PADDING)
        return tokens.unflatten(0, (shards, -1))

    def _lay_out_packed(self, lengths: Sequence[int], row_shard: int) -> Tensor:
        starts = [0, *itertools.accumulate(lengths)]
        sets = _deal(lengths, self._mesh.parallel.row_shards)
        width = self._padded(max(sum(lengths[index] for index in each) for each in sets))
        tokens = torch.full((len(sets), 1, width), PADDING)
        for row, sequences in zip(tokens[:, 0], sets, strict=True):
            if sequences:
                indexes = torch.cat([torch.arange(starts[index], starts[index + 1]) for index in sequences])
                row[: len(indexes)] = indexes
        self.lengths = [lengths[index] for index in sets[row_shard]]
        while spare := width - sum(self.lengths):  # Padding must not reach positions that the model lacks.
            self.lengths.append(min(spare, max(lengths)))
        return tokens

    def own_positions(self, rows: Tensor) -> Tensor:
        """Return this rank's positions of its whole rows."""
        return rows.chunk(self._sequence_shards, 1)[self._sequence_shard]

    @staticmethod
    def pick(values: Tensor, tokens: Tensor, padding: float) -> Tensor:
        """Return the values of some tokens, from a host tensor with one for each token of the microbatch."""
        return values.flatten()[tokens].masked_fill(tokens == PADDING, padding)

    def _by_rank(self) -> Tensor:
        return self._tokens.unflatten(2, (self._sequence_shards, -1)).transpose(1, 2).flatten(0, 1)

    def scatter(self, whole: Tensor | None, width: int, dtype: torch.dtype) -> Tensor:
        """Return this rank's share of the hidden states, or gradients, that the first rank has. Padding gets zeros."""
        device = self._mesh.device
        like = torch.empty((), dtype=dtype, device=device).expand(*self.own_tokens.shape, width)
        if whole is None:
            return self._mesh.world.scatter(None, like)
        with_padding = functional.pad(whole.detach().flatten(0, 1), (0, 0, 0, 1))
        return self._mesh.world.scatter(with_padding[upload(self._by_rank(), device)], like)

    def gather(self, own: Tensor) -> Tensor | None:
        """Return the microbatch's hidden states, or their gradients, on the first rank."""
        stacked = self._mesh.world.gather(own.detach())
        if self._mesh.rank:
            return None
        tokens = self._by_rank().flatten()
        places = tokens.argsort()[len(tokens) - self._shape.numel() :]
        return stacked.flatten(0, 2).index_select(0, upload(places, own.device)).unflatten(0, self._shape)
