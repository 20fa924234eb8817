"""What a worker's blocks cost in time and memory, measured on the real weights."""

import dataclasses
import statistics
import time
from typing import NamedTuple

import torch

from swarm.model.common import counting_activations, synchronize
from swarm.model.recurrent import block_kinds, is_recurrent
from swarm.model.serving.batch_inputs import BatchInputs
from swarm.model.serving.model_runner import ModelRunner
from swarm.model.serving.page_pool import PageTable, pages_for
from swarm.model.serving.span import ForwardArgs, SpanModel
from swarm.model.side_inputs import stream_width
from swarm.worker.serving.group.group_runner import GroupRunner
from swarm.worker.serving.group.group_span import GroupSpan

_TIMING_SECONDS = 0.25
_MIN_RUNS = 4
_PROMPT_TOKENS = 32
_OFFLOADED_BLOCKS = 8  # Offloaded blocks are slow, so only this many are timed.
_SLOWDOWN_HALF_LIFE = 30.0  # An observed slowdown fades, so that a worker that was slow once is tried again.
_MAX_COMPARABLE_TOKENS = 512  # With more cached tokens, the cost of attention would pass for slowness.
_MIN_TOKEN_SHARE = 0.003  # Noise may hide a further token's cost, which is at least this share of the first's.
_MASK_BYTES = 4  # For each pair of tokens.
Span = SpanModel | GroupSpan
Runner = ModelRunner | GroupRunner


class ActivationBytes(NamedTuple):
    """One block's activations. Some kinds of attention keep their scores, which grow with the pairs of tokens."""

    per_token: float
    per_pair: float


class SpanProfile:
    """Estimates of time and memory, for routing, batching and admission. Creating one takes the measurements."""

    def __init__(self, span: Span, runner: Runner | None, blocks: range, max_positions: int, has_dropout: bool) -> None:
        # A device group's memory is measured on its leader, and must suit its widest rank.
        imbalance = span.plan.imbalance if isinstance(span, GroupSpan) else 1.0
        if span.is_offloaded and not is_recurrent(span.meta_model.config):
            blocks = blocks[:_OFFLOADED_BLOCKS]
        with torch.inference_mode():
            cache = span.new_cache(None)
            span.run(_random_call(span, blocks, 1), cache)
            self.cache_bytes = imbalance * cache.nbytes / len(blocks)  # The KV cache of one token in one block.
            self.state_bytes = cache.state_bytes / len(blocks)  # The recurrent state of one row in one block.
            seconds = _TIMING_SECONDS * min(1, len(blocks) / 8)
            prompt_tokens = min(_PROMPT_TOKENS, max_positions)
            self._decode_seconds = _seconds_per_block(span, runner, blocks, 1, seconds)
            prefill_seconds = _seconds_per_block(span, runner, blocks[:2], prompt_tokens, seconds)
            # This is what each further token of a prompt adds in one block.
            added_seconds = (prefill_seconds - self._decode_seconds) / prompt_tokens
            if span.is_offloaded:  # Two blocks stay on the device, so this is what a token costs beside the copies.
                added_seconds = prefill_seconds / prompt_tokens
            self.token_seconds = max(added_seconds, _MIN_TOKEN_SHARE * self._decode_seconds)
        tokens = min(2 * _PROMPT_TOKENS, max_positions)
        calls = [_random_call(span, range(index, index + 1), tokens) for index in _unlike_blocks(span, blocks)]
        self._activations = _most_activations(span, calls, imbalance)
        self._dropout_activations = self._activations
        if has_dropout:
            calls = [dataclasses.replace(call, with_base_dropout=True) for call in calls]
            self._dropout_activations = _most_activations(span, calls, imbalance)
        self._token_bytes = stream_width(span.meta_model.config) * span.dtype.itemsize
        self._slowdown = (1.0, 0.0)  # A factor, and when it was observed. They are one value, as other threads read it.

    @property
    def block_seconds(self) -> float:
        """The time to decode one token in one block."""
        factor, observed_at = self._slowdown
        decay = 0.5 ** ((time.monotonic() - observed_at) / _SLOWDOWN_HALF_LIFE)
        return self._decode_seconds * (1 + (factor - 1) * decay)

    def observe(self, seconds: float, blocks: int, tokens: int, cached: int) -> None:
        """Update `block_seconds` from a batch that has run, if that was one token after a short context."""
        if tokens == 1 and cached < _MAX_COMPARABLE_TOKENS:
            current = self.block_seconds
            average = 0.9 * current + 0.1 * min(seconds / blocks, 10 * current)
            # The first measurement may have been taken while other workers started.
            self._decode_seconds = min(self._decode_seconds, average)
            self._slowdown = (average / self._decode_seconds, time.monotonic())

    def working_bytes(self, rows: int, tokens: int, past: int, with_dropout: bool = False) -> float:
        """Return the memory while one block runs: its activations, its mask, and a copy of its KV cache."""
        per_token, per_pair = self._dropout_activations if with_dropout else self._activations
        per_attended_token = (_MASK_BYTES + per_pair) * tokens + self.cache_bytes
        return rows * (tokens * per_token + (past + tokens) * per_attended_token)

    def hidden_bytes(self, rows: int, tokens: int) -> int:
        """Return the size of the hidden states between two blocks."""
        return rows * tokens * self._token_bytes


def _random_call(span: Span, blocks: range, tokens: int) -> ForwardArgs:
    hidden = torch.randn(1, tokens, stream_width(span.meta_model.config), device=span.device, dtype=span.dtype)
    return ForwardArgs(blocks.start, blocks.stop, hidden, torch.arange(tokens, device=span.device)[None])


@torch.inference_mode()
def warm_up(span: Span, runner: Runner | None, blocks: range) -> None:
    """Have the GPU kernels that new blocks need compiled and checked, before any client waits for those blocks."""
    _run_once(span, runner, blocks, 1)


def _run_once(span: Span, runner: Runner | None, blocks: range, tokens: int) -> None:
    """Run random tokens as a session would: paged if the pool can hold them."""
    call = _random_call(span, blocks, tokens)
    if runner is None or runner.pool.slots_for(len(blocks), pages_for(tokens)) > runner.pool.total - runner.pool.used:
        span.run(call, span.new_cache(None))
        return
    page_table = PageTable(runner.pool, len(blocks), b"")
    page_table.extend([b""] * tokens)
    runner.run(blocks, BatchInputs.of_one(page_table, call.hidden[0]))
    page_table.cut(0)


def _seconds_per_block(span: Span, runner: Runner | None, blocks: range, tokens: int, budget: float) -> float:
    """Time runs for `budget` seconds. It takes a mean, because a busy machine is slow only on average."""
    times: list[float] = []
    while len(times) < _MIN_RUNS or sum(times) - max(times) < budget:
        start = time.perf_counter()
        _run_once(span, runner, blocks, tokens)
        synchronize(span.device)
        times.append(time.perf_counter() - start)
    times.remove(max(times))  # This forgives one pause, such as the garbage collector's.
    return statistics.mean(times) / len(blocks)


def _unlike_blocks(span: Span, blocks: range) -> list[int]:
    """Return the blocks to measure: one of each kind in a hybrid, and otherwise the first."""
    config = span.meta_model.config
    if not is_recurrent(config):
        return [blocks.start]
    kinds = block_kinds(config)
    return list({kinds[index]: index for index in blocks}.values())


def _most_activations(span: Span, calls: list[ForwardArgs], factor: float) -> ActivationBytes:
    measured = [_measure_activations(span, call) for call in calls]
    per_token = max(each.per_token for each in measured)
    return ActivationBytes(factor * per_token, factor * max(each.per_pair for each in measured))


def _measure_activations(span: Span, call: ForwardArgs) -> ActivationBytes:
    """Fit the two terms to the activations at two lengths."""

    def bytes_per_token(length: int) -> float:
        hidden = call.hidden[:, :length].clone().requires_grad_()
        with torch.enable_grad(), counting_activations() as sizes:
            span.run(dataclasses.replace(call, hidden=hidden, positions=call.positions[:, :length]))
        return sum(sizes.values()) / length

    long = call.hidden.shape[1]
    short = max(1, long // 2)
    at_long = bytes_per_token(long)
    at_short = bytes_per_token(short)
    per_pair = max(0.0, at_long - at_short) / max(1, long - short)
    return ActivationBytes(at_long - per_pair * long, per_pair)
