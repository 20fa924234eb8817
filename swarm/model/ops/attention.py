"""Paged attention in plain PyTorch, which gathers each sequence's pages. It defines what the kernels must return."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import functional

from swarm.model.ops import int8_kv


@dataclass
class PagedTokens:
    """Where a batch's tokens have their keys and values. The pages of all its sequences are numbered in one row."""

    pool: Tensor  # [slots, tokens of a page, 2, key heads, head size], or in int8 as int8_kv.py has it
    places: Tensor  # int32, [tokens, 2]: its sequence's first page, and its index in that sequence.
    # Each page's row has a slot for each layer, and last a bit for each of its tokens that is not masked.
    pages: Tensor  # int32
    # Each group has its tokens as [sequences, tokens], and the most pages that any of its sequences has.
    groups: Sequence[tuple[Tensor, int]] = ()
    derived: dict[object, tuple[Tensor, Tensor]] = field(default_factory=dict)  # All layers share these.

    def own_slots(self) -> tuple[Tensor, Tensor]:
        """Return the row of `pages` that each token is in, and its offset in that page."""
        if "own" not in self.derived:
            first_pages, indices = self.places.unbind(1)
            page_size = self.pool.shape[1]
            self.derived["own"] = (self.pages[first_pages + indices // page_size], indices % page_size)
        return self.derived["own"]

    def visible_pages(self, group: int, window: int) -> tuple[Tensor, Tensor]:
        """Return a group's rows of `pages`, and its causal mask for a sliding window, or for none if that is 0."""
        if (group, window) not in self.derived:
            tokens, page_count = self.groups[group]
            page_size = self.pool.shape[1]
            first_pages, indices = self.places[tokens].unbind(2)
            key_indices = torch.arange(page_count * page_size, device=tokens.device)
            # A sequence with fewer pages repeats its last one.
            numbers = key_indices[:page_count].minimum(indices[:, -1:] // page_size)
            pages = self.pages[first_pages[:, :1] + numbers]
            is_visible = (pages[..., -1:] >> key_indices[:page_size] & 1).flatten(1) != 0
            distance = indices[..., None] - key_indices
            sees_earlier = (distance > 0) & is_visible[:, None]
            if window:
                sees_earlier &= distance < window
            # A token always sees itself, so that padding gives no NaN.
            self.derived[group, window] = (pages, (sees_earlier | (distance == 0))[:, None])
        return self.derived[group, window]


def store(paged: PagedTokens, layer: int, keys_and_values: Tensor) -> None:
    """Write a row for each token into its page."""
    pages, offsets = paged.own_slots()
    heads = keys_and_values.unflatten(1, (2, paged.pool.shape[3], -1))
    paged.pool[pages[:, layer], offsets] = int8_kv.quantize(heads) if paged.pool.dtype == torch.int8 else heads


def attend(
    paged: PagedTokens, layer: int, queries: Tensor, scale: float, window: int, softcap: float, output: Tensor
) -> None:
    """Write the rows of `output` for the tokens that are in a group."""
    head_size = int8_kv.head_size_of(paged.pool)
    for number, (tokens, _) in enumerate(paged.groups):
        pages, mask = paged.visible_pages(number, window)
        own_queries = queries[tokens].unflatten(2, (-1, head_size)).transpose(1, 2)
        stored = paged.pool[pages[..., layer]]
        if stored.dtype == torch.int8:
            stored = int8_kv.dequantize(stored, queries.dtype)
        keys, values = stored.flatten(1, 2).permute(2, 0, 3, 1, 4)
        output[tokens] = _attention(own_queries, keys, values, mask, scale, softcap).transpose(1, 2).flatten(2)


def _attention(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float, softcap: float) -> Tensor:
    """Grouped-query attention. Heads that share keys become further queries, which every kernel takes uncopied."""
    sequences, heads, tokens, head_size = queries.shape
    heads_per_key = heads // keys.shape[1]
    queries = queries.reshape(sequences, -1, heads_per_key * tokens, head_size)
    if tokens > 1:
        mask = mask.repeat(1, 1, heads_per_key, 1)
    if softcap:
        scores = softcap * torch.tanh(queries @ keys.mT * (scale / softcap))
        weights = scores.masked_fill(~mask, -torch.inf).float().softmax(-1)
        output = weights.to(values.dtype) @ values
    else:
        output = functional.scaled_dot_product_attention(queries, keys, values, mask, scale=scale)
    return output.reshape(sequences, heads, tokens, head_size)
