"""From a batch to the work that the scheduler takes: a step, an evaluation or a scoring pass."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from swarm.coordinator.training.preflight import ResolvedRun
from swarm.data.batches import Batch, Microbatch
from swarm.data.cutting import cut
from swarm.data.example import Example
from swarm.errors import InputError
from swarm.scheduling.decisions import StepSpec
from swarm.scheduling.training.planning.layout import Layout
from swarm.wire import swarm_pb2 as pb
from swarm.wire.channels import MAX_MESSAGE_BYTES
from swarm.wire.named_tensors import encode_named

_MAX_MICROBATCH_BYTES = MAX_MESSAGE_BYTES * 3 // 4  # A route's hops and a frame of activations share its message.


def microbatch_size(run: ResolvedRun, layout: Layout) -> int:
    """Return the examples in one of a layout's microbatches."""
    return layout.partition.microbatch_size or run.settings.microbatch_sizes[0]


def _split(
    run: ResolvedRun, batch: Batch, size: int, longest: int, sequences_each: int, seq_len: int | None = None
) -> list[Microbatch]:
    packing = run.settings.packing
    if not packing:
        return batch.split(size, longest if run.scales_by_length else None)
    room = size * sequences_each * (seq_len or run.settings.data.seq_len or 0)  # Workers have room for these tokens.
    if packing.tokens:
        return batch.pack(min(packing.tokens, room), 1)
    return batch.pack(room, math.ceil(len(batch.examples) / size))  # This makes as many as padding would have.


def _split_shortened(run: ResolvedRun, batch: Batch, size: int, longest: int, length: int) -> list[Microbatch]:
    """Cut text to `length`. A microbatch takes more of the pieces, so that it has about as many tokens as ever."""
    pieces, whole = cut(batch.examples, length)
    microbatches = _split(run, Batch(whole), size, longest, 1) if whole else []
    if pieces:
        rows = size * ((run.settings.data.seq_len or 0) // length)
        microbatches += _split(run, Batch(pieces), rows, min(longest, length), 1, length)
    return microbatches


def _message(microbatch: Microbatch, per_step: Sequence[pb.NamedTensor] = ()) -> pb.Tokens:
    tokens = pb.Tokens(
        rows=len(microbatch.ids),
        ids=microbatch.ids.tobytes(),
        labels=microbatch.labels.tobytes(),
        per_target=encode_named(microbatch.per_target),
        per_sequence=encode_named(microbatch.per_sequence),
        per_step=per_step,
    )
    (tokens.lengths if microbatch.is_packed else tokens.row_lengths).extend(microbatch.lengths)
    if tokens.per_target and tokens.ByteSize() > _MAX_MICROBATCH_BYTES:
        names = " and ".join(microbatch.per_target)
        raise InputError(f"with its {names}, a microbatch is above {_MAX_MICROBATCH_BYTES:,} bytes: make it smaller")
    return tokens


def _divisor(microbatch: Microbatch, mean_over: str) -> int:
    if mean_over == "targets":
        return microbatch.targets
    return len(microbatch.lengths if mean_over == "sequences" else microbatch.examples)


def prepare_batch(run: ResolvedRun, batch: Batch, step: int | None, size: int) -> StepSpec:
    """Split a batch into microbatches of `size` examples. Held-out data has no step.

    A microbatch has examples of one source, so that each source's loss is known.
    """
    longest = max(len(sequence.ids) for sequence in batch.sequences)
    sequences_each = run.settings.objective.sequences_per_example
    parts = batch.by_source().items()
    ramp = run.settings.growth.seq_len
    if ramp and step is not None and step <= ramp.steps:
        length = ramp.at(step, run.settings.data.seq_len or 0)
        by_source = {source: _split_shortened(run, part, size, longest, length) for source, part in parts}
    else:
        by_source = {source: _split(run, part, size, longest, sequences_each) for source, part in parts}
    # The sources are spread evenly, so that every pipeline gets its share of each.
    places = sorted(
        ((index + 0.5) / len(own), source, index) for source, own in by_source.items() for index in range(len(own))
    )
    microbatches = [by_source[source][index] for _, source, index in places]
    has_sources = run.settings.data.mix and (step is not None or (run.settings.eval and run.settings.eval.fraction))
    names = [source.name for source in run.corpus.sources]
    per_step = encode_named({name: np.asarray(value) for name, value in batch.per_step.items()})
    work = _forward_pass(microbatches, per_step)
    return replace(
        work,
        lr=0.0 if step is None else run.settings.optimizer.lr_at(step, run.steps),
        cursor=batch.cursor,
        is_eval=step is None,
        each_source=tuple(names[source] for _, source, _ in places) if has_sources else (),
        divisors=tuple(_divisor(microbatch, run.loss.mean_over) for microbatch in microbatches),
        is_cross_entropy=run.settings.objective.is_cross_entropy,
        scalars=batch.scalars,
    )


def _forward_pass(microbatches: Sequence[Microbatch], per_step: Sequence[pb.NamedTensor] = ()) -> StepSpec:
    each_targets = tuple(microbatch.targets for microbatch in microbatches)
    return StepSpec(
        microbatches=len(microbatches),
        targets=sum(each_targets),
        input_tokens=sum(sum(microbatch.lengths) for microbatch in microbatches),
        each_targets=each_targets,
        tokens=[_message(microbatch, per_step) for microbatch in microbatches],
    )


class ScoringPass:
    """A forward-only pass that returns the log-probability of each target of some sequences."""

    def __init__(
        self, run: ResolvedRun, sequences: Sequence[Example], size: int, without_adapter: bool = False
    ) -> None:
        """`size` is the layout's `microbatch_size`. With `without_adapter`, the base under a LoRA scores them."""
        self._count = len(sequences)
        numbered = [Example(each.ids, each.labels, source=number) for number, each in enumerate(sequences)]
        numbered.sort(key=lambda each: -len(each.ids))  # Rows of like length need little padding.
        rows = size * run.settings.objective.sequences_per_example
        self._microbatches = _split(run, Batch(numbered), rows, len(numbered[0].ids), sequences_each=1)
        self.work = replace(_forward_pass(self._microbatches), is_scoring=True, without_adapter=without_adapter)

    def log_probs(self, scores: Sequence[Sequence[float]]) -> list[np.ndarray]:
        """Turn the scores of each microbatch into those of each sequence, in the order in which they were given."""
        found = {}
        for microbatch, own in zip(self._microbatches, scores, strict=True):
            ends = np.cumsum([sequence.targets for sequence in microbatch.examples])
            parts = np.split(np.array(own, np.float32), ends[:-1])
            found.update({sequence.source: part for sequence, part in zip(microbatch.examples, parts, strict=True)})
        return [found[number] for number in range(self._count)]
