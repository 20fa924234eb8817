"""A compression from start to end. It has three phases, each of which takes the blocks one at a time.

1. Survey: score the original on the held-out data and, if blocks are to be dropped, rank them.
2. Compress: calibrate each block on the outputs of the compressed ones before it, and write it.
3. Verify: score the files that were written.

One block of one phase is a task. A task reads and writes only the folder, so a resume goes on with the next.
"""

import datetime
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from swarm.compress import depth
from swarm.compress.block import BlockCompressor
from swarm.compress.block_runner import Batch, BlockRunner, read_ends, widened
from swarm.compress.calibration import read_tokens
from swarm.compress.destination import Destination
from swarm.compress.matrices import input_widths
from swarm.compress.model_shape import ModelShape
from swarm.compress.options import CompressOptions
from swarm.compress.packing import Quantization, plan_quantization, quantization_config
from swarm.compress.source import Source
from swarm.compress.width import narrowed
from swarm.coordinator.events import Reporter
from swarm.errors import InputError, SwarmError
from swarm.model.meta_model import MetaModel, block_part
from swarm.model.rescaled import RESCALED_KEY, last_name
from swarm.model.side_inputs import stream_width
from swarm.model.weight_names import WeightNameMapper
from swarm.model.weights import Pretrained

_BATCH_TOKENS = {"cpu": 1024, "cuda": 8192}
_HARMED = 2  # Above this many times the original's perplexity, there is a warning.
_RUINED = 10  # Above this many, quantizing alone has failed. Pruning may go further, to be healed by training.
_FEW_TOKENS = 1000
_VERSION = 1  # A change to what a task computes needs a new one, so that no folder mixes the two.


class Compression:
    """Making one checks the model, the options and the data, and writes nothing."""

    def __init__(
        self, model: str, destination: str, options: CompressOptions, device: torch.device, reporter: Reporter
    ) -> None:
        self._options = options
        self._device = device
        self._reporter = reporter
        self._folder = Destination(destination)
        self._source = source = Source(model, options.revision, reporter.notice)
        if options.quantize and self._folder.path.name == last_name(source.files.name):
            raise InputError(
                f"give the quantized model a name of its own, such as {self._folder.path.name}-{options.quantize}: "
                f"the original's LoRAs would give wrong results on it, and are told apart by that name"
            )
        if options.drop_blocks:
            depth.check_droppable(source.shape, options.drop_blocks)
        narrow = narrowed(source.shape, options.width)
        quantization = plan_quantization(narrow.meta_model, options, source.dtype, reporter.notice)
        if options.sparsity == "2:4":
            for name, width in input_widths(narrow.meta_model).items():
                if width % 4:
                    raise InputError(f"--sparsity 2:4 does not divide the {width} inputs of {name}")
        date = datetime.date.fromisoformat(self._folder.record.date)
        self._tokens = read_tokens(source.files, source.shape.meta_model, options, date, reporter.notice)
        self._weight_bytes = self._estimate_weight_bytes(narrow, quantization)
        self._blocks = len(source.shape.meta_model.blocks)

    def run(self) -> None:
        identity = {"release": _VERSION, "model": self._source.digest(), **self._options.identity()}
        identity["data"] = self._tokens.digest()
        with self._folder.locked(identity), torch.no_grad():
            record = self._folder.record
            if record.report is None:
                self._run_tasks()
            report = record.report or self._report()
            self._folder.finish(self._source.assets, self._written_config(), report)
        for fallback, count in record.fallbacks.items():
            self._reporter.notice(f"warning: {count:,} matrices {fallback}")
        if report["perplexity_after"] > _HARMED * report["perplexity_before"]:
            self._reporter.notice(
                "warning: the perplexity has more than doubled; compress less, or heal it by training"
            )
        if report["held_out_tokens"] < _FEW_TOKENS:
            self._reporter.notice("warning: on so few held-out tokens, the perplexities say little")
        self._reporter.emit("done", output=str(self._folder.path), **report)

    def _run_tasks(self) -> None:
        kept = self._blocks - self._options.drop_blocks
        phases: list[tuple[str, Callable[[int], None], int]] = [
            ("survey", self._survey, self._blocks),
            ("compress", self._compress, kept),
            ("verify", self._verify, kept),
        ]
        tasks = [(phase, work, block, blocks) for phase, work, blocks in phases for block in range(blocks)]
        done = self._folder.record.tasks_done
        self._folder.require_space(self._most_bytes({phase for phase, *_ in tasks[done:]}))
        samples, length = self._tokens.calibration.shape
        sizes = {"samples": samples, "eval_samples": len(self._tokens.held_out), "seq_len": length}
        self._reporter.emit("start", device=str(self._device), **sizes, tasks=len(tasks), tasks_done=done)
        for phase, work, block, blocks in tasks[done:]:
            start = time.monotonic()
            work(block)
            self._folder.finish_task()
            self._reporter.emit(
                "progress", phase=phase, done=block + 1, blocks=blocks, seconds=time.monotonic() - start
            )

    # What follows from the survey.

    @cached_property
    def _kept(self) -> list[int]:
        if not self._options.drop_blocks:
            return list(range(self._blocks))
        return depth.choose_blocks(self._folder.record.influences, self._options.drop_blocks)

    @cached_property
    def _shallow(self) -> ModelShape:
        return depth.with_blocks(self._source.shape, self._kept)

    @cached_property
    def _small(self) -> ModelShape:
        return narrowed(self._shallow, self._options.width)

    @cached_property
    def _quantization(self) -> Quantization | None:
        return plan_quantization(self._small.meta_model, self._options, self._source.dtype, lambda _: None)

    def _written_config(self) -> dict[str, Any]:
        if self._quantization is None:
            return self._small.config
        described = quantization_config(self._small.meta_model, self._quantization)
        rescaled = self._small.changed({RESCALED_KEY: True})
        return rescaled.config | {"quantization_config": described}

    @cached_property
    def _written(self) -> tuple[MetaModel, Pretrained]:
        meta_model = ModelShape(self._written_config()).meta_model
        return meta_model, Pretrained(meta_model, self._folder.weights())

    # The tasks.

    def _survey(self, block: int) -> None:
        meta_model = self._source.shape.meta_model
        with closing(self._runner(meta_model, self._source.weights, block)) as runner:
            self._score(runner, block, self._blocks, "survey")
            if self._options.drop_blocks:
                self._rank(runner, block)

    def _rank(self, runner: BlockRunner, block: int) -> None:
        sums = []

        def outputs() -> Iterator[Tensor]:
            for ids, hidden in self._batches("calibration", block):
                output = runner.forward((ids, hidden))
                sums.append(0.0 if hidden is None else depth.influence(hidden, output))
                yield output

        if block < self._blocks - 1:
            self._folder.write_hidden("calibration", outputs())
        self._folder.record.influences.append(sum(sums) / self._tokens.calibration.numel())

    def _compress(self, block: int) -> None:
        source = self._source
        original = source.shape.meta_model
        old = self._kept[block]
        tensors = depth.renumbered(original, dict(source.weights.tensors(original.parts[block_part(old)])), old, block)
        small = self._small.meta_model
        if self._options.changes_matrices:
            ends = read_ends(source.weights, original, old, for_scoring=False)
            compressor = BlockCompressor(self._shallow.meta_model, small, block, tensors, ends, self._device)
            try:
                compressor.compress(lambda: self._batches("calibration", block), self._options, self._quantization)
            except torch.linalg.LinAlgError:
                raise SwarmError(
                    f"a Hessian of block {old} cannot be inverted even when damped, so the folder is left without a "
                    f"config.json: try more or other data, in an empty folder"
                ) from None
            if block < len(self._kept) - 1:
                self._folder.write_hidden("calibration", compressor.outputs(self._batches("calibration", block)))
            record = self._folder.record
            record.fallbacks = dict(Counter(record.fallbacks) + compressor.fallbacks)
            stored = compressor.stored_tensors()
        else:
            stored = WeightNameMapper(small).to_stored(tensors)
        self._folder.write_weights(f"model-{block_part(block)}.safetensors", source.named_as_stored(stored))
        if block == 0:
            for name, others in source.other_tensors():
                self._folder.write_weights(f"model-{name}.safetensors", others)

    def _verify(self, block: int) -> None:
        with closing(self._runner(*self._written, block)) as runner:
            self._score(runner, block, len(self._kept), "verify")

    def _runner(self, meta_model: MetaModel, weights: Pretrained, block: int) -> BlockRunner:
        tensors = {name: widened(tensor) for name, tensor in weights.tensors(meta_model.parts[block_part(block)])}
        ends = read_ends(weights, meta_model, block, for_scoring=block == len(meta_model.blocks) - 1)
        return BlockRunner(meta_model, block, tensors | ends, self._device)

    def _score(self, runner: BlockRunner, block: int, blocks: int, phase: str) -> None:
        batches = self._batches("held_out", block)
        if block < blocks - 1:
            self._folder.write_hidden("held_out", map(runner.forward, batches))
            return
        loss = -float(torch.cat([runner.log_probs(batch) for batch in batches]).mean())
        if not math.isfinite(loss):
            if phase == "survey":
                raise InputError("the model's loss on the held-out data is not finite, even before it is compressed")
            raise SwarmError("the compressed model's loss is not finite, so its folder is left without a config.json")
        losses = self._folder.record.losses
        if phase == "verify" and not self._options.prunes and loss > losses["survey"] + math.log(_RUINED):
            raise SwarmError(
                f"quantizing raised the perplexity over {_RUINED} times, so the folder is left without a config.json: "
                f"try int8, smaller groups or other data"
            )
        losses[phase] = loss

    def _batches(self, stream: str, block: int) -> Iterator[Batch]:
        tokens: Tensor = getattr(self._tokens, stream)
        batches = tokens.split(max(1, _BATCH_TOKENS[self._device.type] // tokens.shape[1]))
        if block == 0:
            return ((ids, None) for ids in batches)
        width = stream_width(self._source.shape.meta_model.config)
        return zip(batches, self._folder.read_hidden(stream, ([*ids.shape, width] for ids in batches)), strict=True)

    def _most_bytes(self, phases_left: set[str]) -> int:
        """Return about the most that the folder holds from here on: the weights, and two tasks' hidden states."""
        token_bytes = 2 * 4 * stream_width(self._source.shape.meta_model.config)
        calibration, held_out = (token_bytes * ids.numel() for ids in self._tokens)
        if "compress" not in phases_left:
            return sum(self._folder.record.files.values()) + held_out
        most = self._weight_bytes + max(held_out, calibration if self._options.changes_matrices else 0)
        if "survey" in phases_left and self._options.drop_blocks:
            return max(most, calibration + held_out)
        return most

    def _estimate_weight_bytes(self, narrow: ModelShape, quantization: Quantization | None) -> int:
        meta_model = narrow.meta_model
        weights = float(narrow.parameters * self._source.dtype.itemsize)
        if quantization:
            quantized = sum(meta_model.model.get_parameter(name).numel() for name in quantization.names)
            weights -= quantized * (self._source.dtype.itemsize - quantization.scheme.bytes_per_weight)
        smallest = min(meta_model.parts[block_part(block)].size for block in range(len(meta_model.blocks)))
        weights *= 1 - self._options.drop_blocks * smallest / narrow.parameters
        if meta_model.layout:  # The rest of its files are the towers.
            decoder = self._source.shape.parameters * self._source.dtype.itemsize
            weights += max(0, self._source.files.stored_bytes() - decoder)
        return int(weights)

    def _report(self) -> dict[str, Any]:
        weights = self._folder.weights()
        losses = self._folder.record.losses
        report = {
            "bytes_before": self._source.files.stored_bytes(),
            "bytes_after": weights.nbytes(),
            "parameters_before": self._source.shape.parameters,
            "parameters_after": self._small.parameters,
            "perplexity_before": math.exp(min(losses["survey"], 700)),
            "perplexity_after": math.exp(min(losses["verify"], 700)),
            "held_out_tokens": self._tokens.held_out[:, 1:].numel(),
            "dropped_blocks": sorted(set(range(self._blocks)) - set(self._kept)),
            "config_changes": self._small.changes_from(self._source.shape),
            "bits_per_weight": None,
        }
        if self._quantization:
            model = self._small.meta_model.model
            quantized = sum(model.get_parameter(name).numel() for name in self._quantization.names)
            report["bits_per_weight"] = 8 * weights.nbytes(("_packed", "_scale", "_zero_point")) / quantized
        return report
