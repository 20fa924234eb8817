"""The remote work of one forward pass, segment by segment.

A segment whose KV cache will be used goes through a `RemoteSession`. Any other is a `RemotePass`, which can also go
backward.
"""

import dataclasses
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import DynamicCache

from swarm.client.adapter_snapshot import AdapterSnapshot
from swarm.client.block_inputs import BlockInputs
from swarm.client.client import Client
from swarm.client.finetune.autograd import RemoteBlocks, RemotePass
from swarm.client.finetune.microbatch import DropoutSeed
from swarm.client.hf.cache import entered_session, move_to_workers, prefix_in, session_in
from swarm.client.hf.edit_checks import CheckedBlock
from swarm.client.hf.peft_adapters import ActiveAdapters
from swarm.client.session.session_chain import SessionChain
from swarm.errors import BadCall
from swarm.model.common import rope_threshold
from swarm.model.serving.adapter import TensorSpec
from swarm.model.side_inputs import stream_width
from swarm.wire.serving_codec import MAX_ROWS


class _SegmentAdapter(NamedTuple):
    tensors: list[Tensor]  # The model's own, which get the gradients.
    snapshot: AdapterSnapshot


class _GenerateState(threading.local):
    """These are not context variables, which gRPC's threads would inherit and so keep a finished session alive."""

    adapters: dict[tuple[CheckedBlock, ...], _SegmentAdapter] | None = None  # It is set during `generate`.
    is_session_taken = False  # A cache of this `generate` has had the chance to use the entered session.


_generate = _GenerateState()
_NO_ADAPTER = _SegmentAdapter([], AdapterSnapshot())


@contextmanager
def pinning_adapters() -> Iterator[None]:
    """Copy an adapter's values once for all the calls inside, unless it is switched or replaced meanwhile."""
    outer = _generate.adapters
    _generate.adapters = {}
    try:
        yield
    finally:
        _generate.adapters = outer
        if outer is None:
            _generate.is_session_taken = False


def _adapter_of(segment: Sequence[CheckedBlock]) -> _SegmentAdapter:
    if not any(checked.has_adapter for checked in segment):
        return _NO_ADAPTER
    pinned = {} if _generate.adapters is None else _generate.adapters
    key = tuple(segment)
    if key not in pinned:
        for outdated in [other for other in pinned if other[0].block is key[0].block]:
            del pinned[outdated]
        active = ActiveAdapters([checked.block for checked in segment], {}, segment[0].index)
        pinned[key] = _SegmentAdapter(active.tensors, AdapterSnapshot(active.entries, active.tensors))
    return pinned[key]


def _input_shape(options: dict[str, Any]) -> tuple[int, int]:
    """Return a call's rows and tokens."""
    ids = options.get("input_ids")
    embeds = options.get("inputs_embeds")
    if ids is not None and embeds is None:
        shape = ids.shape
    elif embeds is not None and ids is None:
        shape = embeds.shape[:-1]
    else:
        raise BadCall("give either input_ids or inputs_embeds")
    if len(shape) != 2 or not all(shape) or shape[0] > MAX_ROWS:
        raise BadCall(f"inputs are [rows, tokens], with 1 to {MAX_ROWS} rows and a token at least, not {list(shape)}")
    return shape[0], shape[1]


class DecoderCall:
    """One forward pass of the decoder: its cache, mask and positions, and the segments that it has run."""

    def __init__(self, client: Client, decoder: Any, options: dict[str, Any], cache: Any) -> None:
        config = decoder.config
        self._client = client
        self._decoder = decoder
        self._segments = 0
        self._blocks_run: set[int] = set()
        self._dropout_seed: int | None = None

        use_cache = options.get("use_cache")
        self.use_cache = config.use_cache if use_cache is None else use_cache
        self._expects_more_calls = cache is not None or bool(use_cache)  # The config's default says nothing of that.
        self.cache = cache
        if cache is None and self.use_cache:
            self.cache = DynamicCache()
        self._chain = None
        self._prefix_entries: list[TensorSpec] = []
        self._prefix_tensors: list[Tensor] = []
        if self.cache is not None:
            self._chain = session_in(self.cache)
            if self._chain is None:
                self._prefix_entries, self._prefix_tensors = prefix_in(self.cache, client.config)
        self._prefix = AdapterSnapshot(self._prefix_entries, self._prefix_tensors)

        rows, tokens = _input_shape(options)
        self._shape = (rows, tokens, stream_width(client.config))
        past = 0 if self.cache is None else self.cache.get_seq_length()
        self._continues_cache = bool(self._chain and past)
        if self._chain and self._chain.length and self._chain.rows != rows:
            raise BadCall(f"the cache has {self._chain.rows} rows, and the inputs {rows}")
        self._mask = self._read_mask(options, rows, past + tokens)
        positions = options.get("position_ids")
        if positions is None:
            positions = torch.arange(past, past + tokens)
        self._positions = positions.to("cpu", torch.long, copy=True).expand(rows, tokens)
        self._max_position = _max_position(client.config, int(self._positions.max()))

    def _read_mask(self, options: dict[str, Any], rows: int, length: int) -> Tensor | None:
        mask = options.get("attention_mask")
        if mask is not None:
            if not isinstance(mask, Tensor) or mask.shape != (rows, length):
                raise BadCall(f"attention_mask must be [{rows}, {length}], over the cached tokens and the new")
            return mask.cpu().bool()
        # Only with neither mask nor cache do positions that start again mark packed sequences. A worker cannot tell
        # that this call has a cache, so it gets a mask.
        if self.cache is not None and options.get("position_ids") is not None:
            return torch.ones(rows, length, dtype=torch.bool)
        return None

    @property
    def has_prefix(self) -> bool:
        return bool((self._chain.prefix if self._chain else self._prefix).entries)

    @property
    def end_of_segment(self) -> int:
        """The block before which the next segment must end."""
        return self._chain.end_of(self._segments) if self._chain else self._client.blocks.stop

    def run(self, segment: Sequence[CheckedBlock], hidden: Tensor, every_block: bool) -> dict[int, Tensor]:
        """Run consecutive blocks, and return the last one's output, or each one's, by the block's index."""
        blocks = range(segment[0].index, segment[-1].index + 1)
        adapter = _adapter_of(segment)
        inputs = self._block_inputs(blocks.start, hidden, adapter.snapshot)
        live_tensors = [*adapter.tensors, *self._prefix_tensors]
        trains_adapter = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in live_tensors)
        needs_gradients = trains_adapter or (torch.is_grad_enabled() and hidden.requires_grad)
        if needs_gradients and self._continues_cache:
            raise BadCall("gradients cannot flow through a remote cache: continue it under torch.no_grad()")
        if self._chain is None and self.cache is not None:
            self._chain = self._start_chain(needs_gradients)
        session = self._chain.session_for(self._segments, blocks, inputs) if self._chain else None
        self._segments += 1
        if session and self._expects_more_calls and not needs_gradients:
            outputs = session.run(inputs, every_block)
            return {index: outputs[index].to(hidden, copy=True) for index in (blocks if every_block else blocks[-1:])}
        if session:
            session.record(inputs)  # The KV cache is built only if the caller goes on from it after all.
        inputs = dataclasses.replace(inputs, adapter=adapter.snapshot + self._prefix)
        dropout = self._dropout_for(segment, adapter.snapshot)
        outputs = {}
        for part in [range(index, index + 1) for index in blocks] if every_block else [blocks]:
            if outputs:
                inputs = dataclasses.replace(inputs, hidden=self._to_wire(hidden))
            remote_pass = RemotePass(self._client, part, inputs, dropout, trains_adapter)
            hidden = RemoteBlocks.apply(remote_pass, needs_gradients, hidden, *live_tensors)
            outputs[part[-1]] = hidden
        return outputs

    def finish(self) -> None:
        """Append the call's tokens to its cache. A call that fails before this appends nothing."""
        if self._chain:
            self._chain.commit(self._segments, self._shape[1])

    def _to_wire(self, hidden: Tensor) -> Tensor:
        return hidden.detach().to("cpu", self._client.dtype, copy=True)

    def _block_inputs(self, block: int, hidden: Tensor, adapter: AdapterSnapshot) -> BlockInputs:
        if not isinstance(hidden, Tensor) or hidden.shape != self._shape:
            raise BadCall(f"the input of block {block} must be one tensor of the call's shape, {list(self._shape)}")
        on_wire = self._to_wire(hidden)
        if not torch.isfinite(on_wire).all():
            what = f"hidden states before block {block}" if self._segments else "embeddings"
            raise BadCall(f"the {what} are not finite")
        return BlockInputs(on_wire, self._positions, self._mask, self._max_position, adapter)

    def _start_chain(self, needs_gradients: bool) -> SessionChain:
        """Make the call's cache remote, with the entered session if that is free, and otherwise with a new one."""
        chain = None
        if not (needs_gradients or _generate.is_session_taken):
            chain = entered_session(self._decoder)
        _generate.is_session_taken = _generate.adapters is not None  # One `generate` may use several caches.
        if chain:
            self._expects_more_calls = True
        else:
            chain = SessionChain(self._client)
        chain.restart(self._prefix)
        move_to_workers(self.cache, chain)
        return chain

    def _dropout_for(self, segment: Sequence[CheckedBlock], adapter: AdapterSnapshot) -> DropoutSeed | None:
        """Masks depend on the seed and the block, so only a block that runs a second time needs a new seed."""
        in_base_model = segment[0].has_dropout and self._client.spec.served.has_dropout
        if not (in_base_model or any(entry.dropout for entry in adapter.entries)):
            return None
        indices = {checked.index for checked in segment}
        if self._dropout_seed is None or indices & self._blocks_run:
            self._dropout_seed = int(torch.randint(1 << 62, ()))
            self._blocks_run = set()
        self._blocks_run |= indices
        return DropoutSeed(self._dropout_seed, in_base_model)


def _max_position(config: Any, last_position: int) -> int:
    """Check a call's last position against the context, and return its `BlockInputs.max_position`."""
    context = getattr(config, "max_position_embeddings", None)
    if context and last_position >= context:
        raise BadCall(f"{last_position + 1} tokens are beyond the model's context of {context}")
    threshold = rope_threshold(config)
    return threshold if threshold and last_position >= threshold else 0
