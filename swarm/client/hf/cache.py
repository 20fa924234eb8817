"""A remote session in the shape of a `transformers` cache, so that `generate` drives it as it would a local one."""

import threading
import weakref
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, DynamicLayer

from swarm.client.client import Client
from swarm.client.session.session_chain import SessionChain
from swarm.errors import BadCall
from swarm.model.recurrent import NO_PREFIX_TUNING
from swarm.model.serving.adapter import KEYS, VALUES, TensorSpec
from swarm.model.side_inputs import NO_SHARED_PREFIX, shares_keys_and_values

# The layers of a DynamicCache. They go by name, as not every release of transformers has them all.
_GROWING_LAYERS = {
    *("DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer", "LinearAttentionLayer"),
    *("LinearAttentionAndFullAttentionLayer", "LinearAttentionAndSlidingWindowAttentionLayer"),
}


class _EnteredSessions(threading.local):
    """The sessions whose `with` blocks a thread is in, the innermost last."""

    stack: tuple["InferenceSession", ...] = ()


_entered = _EnteredSessions()


class RemoteLayer(DynamicLayer):
    """Stands for all of a cache's layers, whose keys and values are on the workers."""

    def __init__(self, session: SessionChain, survives_restarts: bool = False) -> None:
        super().__init__()
        self._session = session
        self._survives_restarts = survives_restarts
        self._restarts = session.restarts

    @property
    def session(self) -> SessionChain:
        if not self._survives_restarts and self._restarts != self._session.restarts:
            raise BadCall("this cache belongs to an earlier call of a session that has moved on since")
        return self._session

    def __deepcopy__(self, _memo: Any) -> "RemoteLayer":
        return RemoteLayer(self.session.copy(), self._survives_restarts)

    def update(self, *_args: Any, **_kwargs: Any) -> Any:
        raise BadCall("this cache's keys and values are on the workers, so only a swarm's model can use it")

    def get_seq_length(self) -> int:
        return self.session.prefix.prefix_length + self.session.length

    def crop(self, tokens: int) -> None:
        """Keep the first tokens if the number is positive, and drop the last if it is negative."""
        session = self.session
        if tokens > 0:
            length = min(session.length, tokens - session.prefix.prefix_length)
        else:
            length = session.length + int(tokens)
        session.length = max(0, length)

    def reset(self) -> None:
        self.session.length = 0

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.session.rows:
            self.session.reorder(torch.arange(self.session.rows)[torch.as_tensor(indices).cpu()])

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.session.reorder(torch.arange(self.session.rows).repeat_interleave(repeats))


def session_in(cache: Any) -> SessionChain | None:
    """Return the session behind a cache, or None if the cache is local."""
    if not isinstance(cache, Cache):
        raise BadCall(f"a cache is a transformers.DynamicCache or a session, not a {type(cache).__name__}")
    if cache.layers and isinstance(cache.layers[0], RemoteLayer):
        return cache.layers[0].session
    return None


def prefix_in(cache: Any, config: Any) -> tuple[list[TensorSpec], list[Tensor]]:
    """Return the keys and values that a local cache holds, as prefix tuning makes them."""
    if any(type(layer).__name__ not in _GROWING_LAYERS for layer in cache.layers):
        raise BadCall(f"a {type(cache).__name__} cannot live on the workers: leave cache_implementation unset")
    length = cache.get_seq_length()
    if not length:
        return [], []
    if any(cache.is_linear):
        raise BadCall(NO_PREFIX_TUNING)
    if shares_keys_and_values(config):
        raise BadCall(NO_SHARED_PREFIX)
    is_even = all(layer.is_initialized and layer.keys.shape[2] == length for layer in cache.layers)
    if len(cache.layers) != config.num_hidden_layers or not is_even:
        raise BadCall("a prefix must have the same length in every block, and so be shorter than a sliding window")
    entries = []
    tensors = []
    for block, layer in enumerate(cache.layers):
        for kind, tensor in ((KEYS, layer.keys), (VALUES, layer.values)):
            entries.append(TensorSpec(kind, block, "", tuple(tensor.shape)))
            tensors.append(tensor)
    return entries, tensors


def move_to_workers(cache: Any, session: SessionChain) -> None:
    """Make a local cache remote. It changes in place, since callers expect the cache that they passed to grow."""
    cache.layers = [RemoteLayer(session)]
    cache.layer_class_to_replicate = None


def entered_session(decoder: nn.Module) -> SessionChain | None:
    """Return the session of this thread's innermost `with model.inference_session()` for this decoder, if any."""
    for session in reversed(_entered.stack):
        if session._decoder() is decoder:
            return session_in(session)
    return None


class InferenceSession(Cache):
    """Keeps the workers' KV caches between calls.

    Inside its `with` block, each call is given the whole sequence as usual, and only what is new gets computed. It is
    also a `transformers` cache: passed as one, it is appended to.
    """

    def __init__(self, client: Client, decoder: nn.Module | None = None) -> None:
        super().__init__(layers=[RemoteLayer(SessionChain(client), survives_restarts=True)])
        self.client = client
        self._decoder = weakref.ref(decoder) if decoder else lambda: None  # A deep copy of a session shares the model.

    @property
    def _remote(self) -> SessionChain:
        return self.layers[0].session

    @property
    def length(self) -> int:
        """The number of tokens in the KV cache."""
        return self._remote.length

    @property
    def route(self) -> list[tuple[str, range]]:
        """The workers in use, and their blocks."""
        return self._remote.route

    def rewind(self, length: int) -> None:
        """Go back to the first `length` tokens. A negative number drops that many from the end."""
        if abs(length) > self.length:
            raise BadCall(f"cannot rewind to {length}: the session has {self.length} tokens")
        if length < 0:
            self._remote.length += length
        else:
            self._remote.length = length

    def close(self) -> None:
        """Free the workers' memory. Using the session again rebuilds it."""
        self._remote.close()

    def __enter__(self) -> Self:
        _entered.stack += (self,)
        return self

    def __exit__(self, *_: object) -> None:
        _entered.stack = tuple(session for session in _entered.stack if session is not self)
        self.close()
