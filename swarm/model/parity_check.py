"""Checks that a family can be partitioned: a small random copy must give the same results in stages as whole."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from swarm.errors import InputError
from swarm.logs import log_exception
from swarm.model.labels import IGNORED
from swarm.model.meta_model import MetaModel, block_part, build
from swarm.model.quantized.formats import SETTINGS_KEY
from swarm.model.recurrent import is_recurrent
from swarm.model.serving.batch_inputs import BatchInputs
from swarm.model.serving.model_runner import ModelRunner
from swarm.model.serving.page_pool import PageTable
from swarm.model.serving.span import ForwardArgs, SpanModel
from swarm.model.shrink import shrink
from swarm.model.side_inputs import carry_side_inputs, has_side_inputs, stream_width
from swarm.model.training.lora import B
from swarm.model.training.profiler import random_tensors
from swarm.model.training.stage import PipelineStage, StageInputs, StageOptions, trainable
from swarm.settings import Lora

_MAX_PARAMETERS = 100_000_000
_LENGTH = 12
_TOLERANCE = 1e-3  # A share of a tensor's gradient norm. A wrong partition is off by far more.
# It runs a microbatch forward and backward through a model with these tensors, and returns the loss.
RunStages = Callable[[Any, dict[str, Any], StageInputs, StageOptions], float]


@dataclass(frozen=True)
class FamilyTraits:
    """What a parity check finds out about a model family."""

    has_dropout: bool
    returns_tuples: bool = False  # Its blocks return tuples, and not bare tensors.
    is_paged: bool = False  # It works with paged attention.


def check_training_parity(config: Any, is_packed: bool = False, lora: Lora | None = None) -> FamilyTraits:
    """Raise `InputError` unless pipeline stages with these options train the family as `transformers` does."""
    if is_packed and is_recurrent(config):
        raise InputError(
            f"packing: model family {config.model_type} has blocks with recurrent state, which would carry each "
            f"sequence into the next; turn packing off"
        )
    traits = _check(_compare_stages, config, "cut into stages")
    if is_packed:
        _check(functools.partial(_compare_stages, is_packed=True), config, "packed")
    if lora:
        what = "adapted once quantized" if lora.quantize or hasattr(config, SETTINGS_KEY) else "adapted"
        _check(functools.partial(_try_lora, lora), config, what)
    return traits


def check_stages_with(run: RunStages, config: Any, is_packed: bool, key_heads: int, what: str) -> FamilyTraits:
    """Raise `InputError` unless another way to run the stages trains the family as `transformers` does."""
    return _check(functools.partial(_compare_stages, is_packed=is_packed, run=run), config, what, key_heads)


def try_stages_with(run: RunStages, config: Any, options: StageOptions, key_heads: int, what: str) -> None:
    """Raise `InputError` unless another way to run the stages works with these options."""

    def try_once(small: Any) -> FamilyTraits:
        meta_model = MetaModel(small)
        tensors = random_model(small).state_dict()
        tensors |= random_tensors(meta_model, 0, len(meta_model.blocks), torch.device("cpu"), options)
        ids = torch.randint(small.vocab_size, (2, _LENGTH))
        if not np.isfinite(run(small, tensors, StageInputs(ids, ids, None, None, loss_weight=1.0), options)):
            raise InputError("the loss of a small copy is not finite")
        return FamilyTraits(False)

    _check(try_once, config, what, key_heads)


def check_serving_parity(config: Any, quantize: str | None = None) -> FamilyTraits:
    """Raise `InputError` unless spans with a KV cache compute the family as `transformers` does."""
    if quantize or hasattr(config, SETTINGS_KEY):
        _check(functools.partial(_try_quantized, quantize or "int8"), config, "quantized")
    return _check(_compare_spans, config, "served")


def _check(compare: Callable[[Any], FamilyTraits], config: Any, what: str, key_heads: int = 0) -> FamilyTraits:
    try:
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            torch.default_generator.manual_seed(0)
            small = shrink(config, key_heads)
            small.base_model_tp_plan = config.base_model_tp_plan  # A config.json may have a plan of its own.
            return compare(small)
    except Exception as error:
        cause = log_exception(error, "checking the model's family")
        raise InputError(f"model family {config.model_type} cannot be {what}: {cause}") from error


def random_model(config: Any) -> Any:
    if sum(part.size for part in MetaModel(config).parts.values()) > _MAX_PARAMETERS:
        raise InputError("its config has sizes that the check cannot shrink")
    whole = build(config, attn_implementation="eager").eval()
    with torch.no_grad():
        for parameter in whole.parameters():  # They must be large, or errors hide behind the residual stream.
            parameter.add_(torch.randn_like(parameter) * min(0.1, parameter.shape[-1] ** -0.5))
    return whole


@torch.no_grad()
def _has_dropout(whole: Any, ids: Tensor) -> bool:
    whole.train()
    first = whole(input_ids=ids, use_cache=False).logits
    second = whole(input_ids=ids, use_cache=False).logits
    return not torch.equal(first, second)


def _compare_stages(config: Any, is_packed: bool = False, run: RunStages | None = None) -> FamilyTraits:
    whole = random_model(config)
    ids = torch.randint(config.vocab_size, (2, _LENGTH))
    real = torch.arange(_LENGTH) < torch.tensor([[_LENGTH], [_LENGTH - 4]])
    labels = ids.masked_fill(~real, IGNORED)
    logits = whole(input_ids=ids, attention_mask=real.long(), use_cache=False).logits
    expected = torch.nn.functional.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:], reduction="sum")
    expected.backward()

    gradients = {name: torch.zeros_like(value) for name, value in whole.named_parameters()}
    parameters = {name: trainable(value.detach(), gradients[name]) for name, value in whole.named_parameters()}
    inputs = StageInputs(ids, labels, None, None)
    if is_packed:
        labels[:, 0] = IGNORED
        inputs = StageInputs(ids[real][None], labels[real][None], None, None, real.sum(1).tolist())
    run = run or _run_partitioned
    loss = run(config, whole.state_dict() | parameters, inputs, StageOptions(is_packed=is_packed))
    if not abs(loss - expected.item()) <= 1e-4 * expected.item():
        raise InputError(f"the loss of a small copy is {expected.item():.4f} whole and {loss:.4f} cut")
    wanted = {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in whole.named_parameters()}
    floor = 1e-3 * max(gradient.norm() for gradient in wanted.values())
    for name, gradient in wanted.items():
        if not (gradients[name] - gradient).norm() <= _TOLERANCE * (gradient.norm() + floor):
            raise InputError(f"the gradient of {name} changes when a small copy is cut")
    return FamilyTraits(_has_dropout(whole, ids))


def _try_lora(lora: Lora, config: Any) -> FamilyTraits:
    """Some families reach past a layer to its weight, where they would miss the factors."""
    options = StageOptions(lora=Lora(r=lora.r, alpha=lora.alpha, dropout=lora.dropout, quantize=lora.quantize))
    meta_model = MetaModel(config)
    ids = torch.randint(config.vocab_size, (2, _LENGTH))
    tensors = random_model(config).state_dict()
    tensors |= random_tensors(meta_model, 0, len(meta_model.blocks), torch.device("cpu"), options)
    _run_partitioned(config, tensors, StageInputs(ids, ids, None, None), options)
    for name, factor in tensors.items():
        if name.endswith(B) and "expert" not in name and not factor.grad.any():
            raise InputError(f"{name.removesuffix(B)} of a small copy gets no gradient")
    return FamilyTraits(False)


def _run_partitioned(config: Any, tensors: dict[str, Any], inputs: StageInputs, options: StageOptions) -> float:
    """Run forward and backward with every block a stage of its own, and return the loss."""
    spans = itertools.pairwise(range(config.num_hidden_layers + 1))
    *stages, last = (PipelineStage(config, *span, tensors, torch.device("cpu"), options) for span in spans)
    hidden: Tensor | None = None
    saved = []
    for stage in stages:
        output = stage.forward(replace(inputs, hidden=hidden))
        saved.append((stage, output, hidden))
        hidden = output.detach()
    loss, gradient = last.loss(replace(inputs, hidden=hidden), 1.0, add=True)
    for stage, output, hidden in reversed(saved):
        gradient = stage.backward(output, gradient, hidden, add=True)
    return loss.item()


def _load_block(span: SpanModel, index: int, state: dict[str, Tensor]) -> None:
    part = span.meta_model.parts[block_part(index)]
    span.hold(index, ((name, state[name]) for name in (*part.shapes, *part.constants)))


def _hidden_states(whole: Any, blocks_name: str, ids: Tensor, positions: Tensor, mask: Tensor) -> list[Tensor]:
    """Run the whole model, and return the input of its first block and the output of each."""
    states: list[Tensor] = []

    def record(_block: Any, args: tuple, kwargs: dict[str, Any], output: Any) -> None:
        if not states:
            states.append(args[0] if args else kwargs["hidden_states"])
        states.append(output if isinstance(output, Tensor) else output[0])

    for block in whole.get_submodule(blocks_name):
        block.register_forward_hook(record, with_kwargs=True)
    whole(input_ids=ids, attention_mask=mask.long(), position_ids=positions, use_cache=False)
    return states


def _is_close(actual: Tensor, expected: Tensor, mask: Tensor) -> bool:
    return bool((actual - expected)[mask].norm() <= 1e-4 * expected[mask].norm())


@torch.no_grad()
def _compare_spans(config: Any) -> FamilyTraits:
    """Run each block alone, with left padding: in one pass, and through a cache, truncated on the way if it can be."""
    whole = random_model(config)
    span = SpanModel(config, torch.device("cpu"), "fp32")
    weights = whole.state_dict()
    ids = torch.randint(config.vocab_size, (2, _LENGTH))
    mask = torch.arange(_LENGTH) >= torch.tensor([[0], [3]])
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    if has_side_inputs(config):
        _carry_side_inputs_unchanged(whole, ids)
    states = _hidden_states(whole, span.meta_model.blocks_name, ids, positions, mask)
    for index, (hidden, expected) in enumerate(itertools.pairwise(states)):
        _load_block(span, index, weights)
        cache = span.new_cache(None)
        second_start = 7 if cache.can_rewind else 9
        chunks = (0, _LENGTH, None), (0, 9, cache), (second_start, 11, cache), (11, _LENGTH, cache)
        for start, end, used_cache in chunks:
            cache.cut(start)
            tokens = slice(start, end)
            args = ForwardArgs(index, index + 1, hidden[:, tokens], positions[:, tokens], mask[:, :end], _LENGTH - 1)
            if not _is_close(span.run(args, used_cache), expected[:, tokens], mask[:, tokens]):
                raise InputError(f"block {index} of a small copy gives other results alone, or from its cache")
    try:
        is_paged = not is_recurrent(config) and _agrees_in_pages(span, states, positions, mask)
    except Exception:  # Its attention cannot be replaced, so each session gets a cache and a batch of its own.
        is_paged = False
    return FamilyTraits(_has_dropout(whole, ids), span.returns_tuples, is_paged)


def _carry_side_inputs_unchanged(whole: Any, ids: Tensor) -> None:
    """Make the whole model pass the hidden states that spans do, and check that its logits stay the same."""
    expected = whole(input_ids=ids, use_cache=False).logits
    carry_side_inputs(whole.base_model)
    if not torch.allclose(whole(input_ids=ids, use_cache=False).logits, expected, rtol=1e-4, atol=1e-4):
        raise InputError("a small copy gives other logits when its blocks pass on their side inputs")


def _agrees_in_pages(span: SpanModel, states: list[Tensor], positions: Tensor, mask: Tensor) -> bool:
    """Whether paged attention gives the same results, with both rows in one batch at different positions."""
    runner = ModelRunner(span, 4 << 20)
    for index, (hidden, expected) in enumerate(itertools.pairwise(states)):
        tables = [PageTable(runner.pool, 1, b"") for _ in mask]
        results: list[list[Tensor]] = [[] for _ in mask]
        for counts in ((8, 5), (1, 6), (_LENGTH - 9, _LENGTH - 11)):
            is_new = torch.zeros_like(mask)
            for row, (table, count) in enumerate(zip(tables, counts, strict=True)):
                is_new[row, table.length : table.length + count] = True
                table.extend([b""] * count)
            masks = list(mask.numpy())
            inputs = BatchInputs(hidden[is_new], positions[is_new].numpy(), np.array(counts), tables, masks=masks)
            outputs = runner.run(range(index, index + 1), inputs).split(counts)
            for result, output in zip(results, outputs, strict=True):
                result.append(output)
        actual = torch.stack([torch.cat(result) for result in results])
        if not _is_close(actual, expected, mask):
            return False
        for table in tables:
            table.cut(0)
    return True


@torch.no_grad()
def _try_quantized(kind: str, config: Any) -> FamilyTraits:
    """Some families reach into a layer's weight, which a quantized one does not have."""
    whole = random_model(config)
    span = SpanModel(config, torch.device("cpu"), "fp32", kind)
    state = whole.state_dict()
    blocks = len(span.meta_model.blocks)
    for index in range(blocks):
        _load_block(span, index, state)
    args = ForwardArgs(0, blocks, torch.randn(1, 2, stream_width(config)), torch.arange(2)[None])
    if not span.run(args).isfinite().all():
        raise InputError("a small copy gives values that are not finite")
    return FamilyTraits(False)
