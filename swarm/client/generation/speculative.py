"""Speculative decoding: draft tokens, which the swarm verifies in one round trip. A rejected one costs only time."""

from typing import Any

import torch
from transformers import DynamicCache

from swarm.client.generation.completion import Completion, SamplingRows
from swarm.errors import InputError
from swarm.model.layers.batched_linear import use_fast_linear
from swarm.model.layers.frozen_linear import PackedLinear, QuantizedExperts
from swarm.model.layers.grad_accum_linear import is_linear
from swarm.model.meta_model import MetaModel, parse_config
from swarm.model.ops.sampling import sample
from swarm.model.quantized.packed_weight import PackedStack, PackedWeight
from swarm.model.recurrent import is_recurrent
from swarm.model.serving.kv_cache import CACHE
from swarm.model.weights import Pretrained, rebuild_buffers, set_experts, set_tensor
from swarm.storage import model_config
from swarm.storage.checkpoint_as_model import open_model

_NGRAM_SIZES = 4, 3, 2
_FIRST_DRAFT_LENGTH = 4
_BUSY_REQUESTS = 4  # With more active requests, workers have less time to spare, and drafts get shorter.
_MANY_TOKENS = 2048
_UNLIMITED_POSITIONS = 1 << 30


class NgramProposer:
    """Proposes what followed the last time that the text ended like this."""

    def __init__(self) -> None:
        self._continuations: dict[tuple[int, ...], int] = {}  # The index of the token after each n-gram.
        self.indexed = 0

    def propose(self, ids: list[int], count: int) -> list[int]:
        self._index(ids)
        for size in _NGRAM_SIZES:
            if start := self._continuations.get(tuple(ids[-size:])):
                period = len(ids) - start  # A continuation that reaches the end of the text repeats.
                return [ids[start + offset % period] for offset in range(count)]
        return []

    def _index(self, ids: list[int]) -> None:
        for end in range(self.indexed + 1, len(ids)):
            for size in _NGRAM_SIZES:
                if size <= end:
                    self._continuations[tuple(ids[end - size : end])] = end
        self.indexed = len(ids) - 1


class DraftModelProposer:
    """Proposes what a small model samples. It holds that model's KV cache for one request."""

    def __init__(self, model: Any, vocabulary: int) -> None:
        self._model = model
        self._vocabulary = vocabulary  # The served model's, which may be the larger.
        self._cache = DynamicCache()
        self._cached_ids: list[int] = []

    def propose(self, completion: Completion, count: int) -> list[int]:
        ids = completion.ids
        config = self._model.config
        max_positions = getattr(config, "max_position_embeddings", _UNLIMITED_POSITIONS)
        if len(ids) + count > max_positions or max(ids) >= config.vocab_size:
            return []
        self._rewind_to(ids[:-1])
        new_ids = ids[len(self._cached_ids) :]
        draft: list[int] = []
        while len(draft) < count and new_ids[0] < config.vocab_size:
            sampling = SamplingRows()
            completion.add_row(sampling, draft)
            new_ids = sample(self._next_logits(new_ids), sampling.batch()).tokens.tolist()
            if new_ids[0] < 0:
                break
            draft += new_ids
        return draft

    def _rewind_to(self, ids: list[int]) -> None:
        """Keep only the part of the KV cache that agrees with these ids."""
        common = 0
        for cached, wanted in zip(self._cached_ids, ids, strict=False):
            if cached != wanted:
                break
            common += 1
        if common < len(self._cached_ids):
            self._cache.crop(common - len(self._cached_ids))
            del self._cached_ids[common:]

    def _next_logits(self, new_ids: list[int]) -> torch.Tensor:
        inputs = torch.tensor([new_ids], device=self._model.device)
        logits = self._model(inputs, use_cache=True, logits_to_keep=1, **{CACHE: self._cache}).logits[:, -1]
        self._cached_ids += new_ids
        return torch.nn.functional.pad(logits, (0, self._vocabulary - logits.shape[1]), value=-torch.inf)


class Speculator:
    """Drafts for one request: from n-grams if it can, and otherwise from the draft model.

    A draft is twice as long after one that was accepted whole, and half as long after one that was not.
    """

    def __init__(self, max_length: int, model_proposer: DraftModelProposer | None) -> None:
        self._max_length = max_length
        self._length = min(max_length, _FIRST_DRAFT_LENGTH)
        self._ngram_proposer = NgramProposer()
        self._model_proposer = model_proposer

    def _wanted(self, active_requests: int) -> int:
        return min(self._length, self._max_length * _BUSY_REQUESTS // active_requests)

    def is_slow(self, ids: list[int], active_requests: int) -> bool:
        """Return whether `propose` may run a model, or index a long prompt."""
        is_much_work = self._model_proposer is not None or len(ids) - self._ngram_proposer.indexed > _MANY_TOKENS
        return is_much_work and self._wanted(active_requests) > 0

    def propose(self, completion: Completion, room: int, active_requests: int) -> list[int]:
        """Return up to `room` draft tokens to follow a completion."""
        count = min(self._wanted(active_requests), room)
        if count <= 0:
            return []
        draft = self._ngram_proposer.propose(completion.ids, count)
        if not draft and self._model_proposer:
            return self._model_proposer.propose(completion, count)
        return draft

    def record(self, proposed: int, accepted: int) -> None:
        if accepted == proposed:
            self._length = min(self._max_length, 2 * self._length)
        else:
            self._length = max(accepted + 1, self._length // 2)


def _require_rewinds(draft: str, config: Any) -> None:
    if is_recurrent(config):
        raise InputError(
            f"--draft {draft}: model family {config.model_type} has recurrent state, which cannot take back a "
            f"rejected token"
        )


def load_draft_model(name: str, tokenizer: Any, device: torch.device, served_config: Any = None) -> Any:
    """Load the model of `--draft`, whose tokens must all be the served tokenizer's."""
    if served_config:
        _require_rewinds(name, served_config)
    files = open_model(name, "main")
    own = files.tokenizer()
    if own is None or tokenizer is None or not own.get_vocab().items() <= tokenizer.get_vocab().items():
        raise InputError(f"--draft {name}: its tokenizer is not the served model's")
    meta_model = MetaModel(parse_config(model_config.served_config(files)))
    _require_rewinds(name, meta_model.config)
    model = meta_model.model.eval()
    weights = Pretrained(meta_model, files)
    rebuild_buffers(model, device)
    packed = {}
    for part in meta_model.parts.values():
        for key, tensor in weights.narrow_tensors(part):
            if isinstance(tensor, PackedWeight):
                packed[meta_model.module_of(key)] = tensor
            elif isinstance(tensor, PackedStack):
                set_experts(model, key, QuantizedExperts(tensor, device, torch.float32, None))
            else:
                _set_with_aliases(meta_model, key, tensor.to(device))
    for layer in filter(is_linear, model.modules()):
        if layer in packed:
            layer.forward = PackedLinear([packed[layer]], layer.bias, device, torch.float32)
        else:
            use_fast_linear(layer)
    return model


def _set_with_aliases(meta_model: MetaModel, key: str, tensor: torch.Tensor) -> None:
    """Set a buffer, or a parameter under each of the names that are tied to it."""
    if key not in meta_model.aliases:
        set_tensor(meta_model.model, key, tensor)
        return
    parameter = torch.nn.Parameter(tensor.float(), requires_grad=False)
    for alias, source in meta_model.aliases.items():
        if source == key:
            set_tensor(meta_model.model, alias, parameter)
