"""What one microbatch costs on a device, measured on a block and the head, or estimated from their shapes."""

import copy
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from swarm.model.common import DTYPES, counting_activations, synchronize
from swarm.model.layers.grad_accum_linear import product
from swarm.model.meta_model import MetaModel, block_part, experts_per_token
from swarm.model.side_inputs import stream_width
from swarm.model.training.head import head_chunk_tokens
from swarm.model.training.lora import freeze, trained_parts
from swarm.model.training.stage import PipelineStage, StageInputs, StageOptions, trainable

_SMALL_VOCABULARY = 16384  # Where time or memory is short, the head is timed at this size, as its cost is proportional.
_HEAD_BYTES = 10  # A weight of the head has these for itself, its 16-bit copy and its gradient.
_CPU_TOKENS = 512  # A CPU is timed on about this many tokens.
_RUNS = 3
_WEIGHT_TOKENS = 150  # A GPU computes about this many tokens in the time that it takes to read the weights.


class Measurement(NamedTuple):
    """The costs of one microbatch, forward and backward. The fields are those of `pb.Profile`."""

    block_seconds: list[float]
    head_seconds: float
    block_activation_bytes: list[int]
    tokens: int
    forward_share: float  # The forward pass's share of a block's time.
    fixed_share: float = 0.0  # The share of that time which does not grow with the microbatch.


class _BlockCost(NamedTuple):
    seconds: float
    activation_bytes: int
    forward_share: float


def peak_flops(device: torch.device, precision: str) -> float:
    """Measure the operations a second of a large matrix product."""
    size = 384 if device.type == "cpu" else 4096
    matrix = torch.ones(size, size, device=device, dtype=DTYPES[precision])
    times = []
    for _ in range(_RUNS + 1):
        start = time.perf_counter()
        product(matrix, matrix)
        synchronize(device)
        times.append(time.perf_counter() - start)
    return 2 * size**3 / min(times)


def _like_packed(meta_model: MetaModel) -> str:
    """Return the kind of quantization whose size is closest to that of the checkpoint's own."""
    assert meta_model.weight_format
    return "int4" if meta_model.weight_format.weight_bytes < 1 else "int8"


def random_tensors(
    meta_model: MetaModel, first: int, end: int, device: torch.device, options: StageOptions
) -> dict[str, Any]:
    """Return random tensors for a stage of blocks [first, end)."""
    tensors: dict[str, Any] = {}
    lora = options.lora
    trained = trained_parts(meta_model, lora)
    for part in meta_model.parts_of(first, end):
        shapes = dict(meta_model.parts[part].shapes)
        if part in trained:
            shapes.update(trained[part].shapes)
        for name, shape in shapes.items():
            weight = torch.empty(shape, device=device).uniform_(-0.03, 0.03)
            if lora and name in meta_model.aliases and not (part in trained and name in trained[part].shapes):
                quantize = _like_packed(meta_model) if meta_model.is_packed(name) else lora.quantize
                tensors[name] = freeze(meta_model, name, weight, device, DTYPES[options.precision], quantize)
            else:
                tensors[name] = trainable(weight, torch.zeros_like(weight))
    return tensors


def copied_bytes(meta_model: MetaModel, options: StageOptions) -> list[int]:
    """Return the bytes of weights that each block copies for a microbatch.

    Quantized experts are widened for each microbatch, whose graph keeps them.
    """
    if options.lora is None or not (options.lora.quantize or meta_model.weight_format):
        return [0] * len(meta_model.blocks)
    copied = []
    for index in range(len(meta_model.blocks)):
        shapes = meta_model.parts[block_part(index)].shapes
        stacks = [name for name in shapes if meta_model.is_stack(name)]
        expert_weights = sum(
            shapes[name].numel() for name in stacks if options.lora.quantize or meta_model.is_packed(name)
        )
        copied.append(expert_weights * DTYPES[options.precision].itemsize)
    return copied


def _timed_vocabulary(config: Any, device: torch.device, memory: int) -> int:
    """Return the whole vocabulary on a GPU where the head takes at most a quarter of the free memory."""
    size = _SMALL_VOCABULARY
    if device.type == "cuda":
        free_bytes, _ = torch.cuda.mem_get_info(device)
        size = max(size, min(free_bytes, memory) // (4 * _HEAD_BYTES * config.hidden_size) // 128 * 128)
    return min(config.vocab_size, size)


def measure(
    config: Any,
    rows: int,
    length: int,
    device: torch.device,
    options: StageOptions,
    runs: int = _RUNS,
    memory: int = sys.maxsize,
) -> Measurement:
    """Time a microbatch of `rows` sequences. Blocks of equal size are taken to cost the same."""
    if options.lora:  # The vocabulary that is timed may lack the tokens, whose rows cost next to nothing.
        options = replace(options, lora=options.lora.model_copy(update={"trainable_tokens": []}))
    small = copy.deepcopy(config)
    small.vocab_size = _timed_vocabulary(config, device, memory)
    small.pad_token_id = None
    if hasattr(small, "vocab_size_per_layer_input"):
        small.vocab_size_per_layer_input = small.vocab_size
    meta_model = MetaModel(small)
    count = len(meta_model.blocks)
    timed_rows = min(rows, max(1, _CPU_TOKENS // length)) if device.type == "cpu" else rows
    ids = torch.randint(small.vocab_size, (timed_rows, length))

    def fastest(run: Callable[[], Any]) -> float:
        if options.is_compiled:
            run()  # This one compiles.
            synchronize(device)
        times = []
        for _ in range(runs):
            start = time.perf_counter()
            run()
            synchronize(device)
            times.append(time.perf_counter() - start)
        return min(times) * rows / timed_rows

    def build(index: int) -> tuple[PipelineStage, Callable[[], StageInputs]]:
        tensors = random_tensors(meta_model, index, index + 1, device, options)
        hidden = torch.randn(timed_rows, length, stream_width(small), device=device) if index else None
        stage = PipelineStage(small, index, index + 1, tensors, device, options)
        return stage, lambda: StageInputs(ids, ids, None if hidden is None else hidden.detach(), (0,))

    def measure_block(index: int) -> _BlockCost:
        stage, make_inputs = build(index)

        def run() -> None:
            inputs = make_inputs()
            output = stage.forward(inputs)
            stage.backward(output, torch.ones_like(output), inputs.hidden, add=True)

        with counting_activations() as sizes:
            stage.forward(make_inputs())
        seconds = fastest(run)
        forward = fastest(lambda: stage.forward(make_inputs()))
        stage.release()
        kept = max(0, sum(sizes.values()) - copied_bytes(meta_model, options)[index])
        return _BlockCost(seconds, kept * rows // timed_rows, min(0.5, forward / seconds))

    sizes = [meta_model.parts[block_part(index)].size for index in range(count)]
    # A block from the middle stands for its size where there is one, as the ends carry more.
    samples = {sizes[index]: index for index in (count - 1, *range(count - 1))}
    cost_by_size = {size: measure_block(index) for size, index in samples.items()}
    costs = [cost_by_size[size] for size in sizes]
    last, make_inputs = build(count - 1)
    # Each chunk of tokens reads the head and adds to its gradient, so there must be as many chunks as in the run.
    last.head_chunk_tokens = head_chunk_tokens(config.vocab_size, device)
    head = fastest(lambda: last.loss(make_inputs(), 1.0, add=True)) - costs[-1].seconds
    last.release()
    scaled_head = max(0.0, head) * config.vocab_size / small.vocab_size
    return Measurement(
        block_seconds=[cost.seconds for cost in costs],
        head_seconds=scaled_head,
        block_activation_bytes=[cost.activation_bytes for cost in costs],
        tokens=rows * length,
        forward_share=costs[-1].forward_share,
    )


def estimate_costs(meta_model: MetaModel, length: int, options: StageOptions, flops: float = 1e12) -> Measurement:
    """Estimate the costs of one row, on a device that is only described, or that had no room to measure."""
    config = meta_model.config
    activations = []
    experts = experts_per_token(config)
    for index in range(len(meta_model.blocks)):
        widths = []  # The widths of what goes into and comes out of each product.
        for name, shape in meta_model.parts[block_part(index)].shapes.items():
            if meta_model.is_stack(name):  # A token is also copied to each of its experts, and weighted after.
                widths += [n * experts for n in (*shape[-2:], config.hidden_size)]
            elif meta_model.is_matrix(name):
                widths += shape
        # The widest is kept once more, for the gate. The norms keep 32 bits, whatever the precision.
        size = DTYPES[options.precision].itemsize
        product_bytes = size * (sum(widths) + max(widths))
        norm_bytes = 6 * (4 - size) * config.hidden_size
        activations.append(length * (product_bytes + norm_bytes))
    *blocks, head = (length * each / flops for each in meta_model.part_flops(length, bool(options.lora)))
    fixed_share = _WEIGHT_TOKENS / (_WEIGHT_TOKENS + length)
    blocks = [seconds / (1 - fixed_share) for seconds in blocks]
    forward_share = 1 / 2 if options.lora else 1 / 3
    return Measurement(blocks, head, activations, length, forward_share, fixed_share)
