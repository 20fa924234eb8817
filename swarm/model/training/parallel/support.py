"""Whether a run can train on a device group. What would give another result than one device does is refused."""

import functools
import math

import torch

from swarm.errors import InputError
from swarm.model.common import rope_threshold
from swarm.model.losses.registry import disables_dropout, make_loss
from swarm.model.meta_model import MetaModel
from swarm.model.parallel.plan import ParallelPlan
from swarm.model.parity_check import check_stages_with, try_stages_with
from swarm.model.recurrent import is_recurrent
from swarm.model.training.parallel.on_threads import run_on_ranks
from swarm.model.training.stage import StageOptions
from swarm.settings import Lora, Parallel, TrainSettings
from swarm.settings.parallel import DEGREES


def check_parallel_training(settings: TrainSettings, meta_model: MetaModel, parallel: Parallel) -> None:
    """Raise `InputError` unless a worker with these degrees computes what a single device would."""
    check_parallel_settings(settings, meta_model, parallel)
    small = Parallel(**{name: min(2, getattr(parallel, name)) for name in DEGREES}, zero=parallel.zero)
    run = functools.partial(run_on_ranks, small)
    what = f"trained with parallel: {parallel}"
    traits = check_stages_with(run, meta_model.config, bool(settings.packing), small.sequence_shards, what)
    may_be_narrow = settings.precision == "auto" and settings.device != "cpu" and torch.cuda.is_available()
    precision = "bf16" if may_be_narrow or settings.precision in ("bf16", "fp16") else "fp32"
    lora = settings.lora and Lora(r=settings.lora.r)
    options = StageOptions(precision, recompute=settings.recompute is not False, lora=lora)
    try_stages_with(run, meta_model.config, options, small.sequence_shards, what)
    has_dropout = traits.has_dropout or bool(settings.lora and settings.lora.dropout)
    if has_dropout and not disables_dropout(settings.objective, make_loss(settings.objective)):
        raise InputError(
            "parallel: dropout would draw other masks on each layout; set it to 0, under config and in lora.dropout"
        )


def check_parallel_settings(settings: TrainSettings, meta_model: MetaModel, parallel: Parallel) -> None:
    """Make the checks that take no computing."""
    if problem := _unsupported_option(settings, meta_model, parallel):
        raise InputError(f"parallel: {problem}")
    ParallelPlan(meta_model, parallel)
    config = meta_model.config
    if parallel.context > 1 and (heads := _fewest_heads(meta_model, parallel)) < parallel.context:
        raise InputError(f"parallel: context={parallel.context} is more than the {heads} attention heads of a rank")
    shards = parallel.sequence_shards
    padded = math.ceil((settings.data.seq_len or 0) / shards) * shards
    for limit in filter(None, (getattr(config, "max_position_embeddings", None), rope_threshold(config))):
        if limit % shards and padded > limit:
            raise InputError(
                f"parallel: rows are padded to a multiple of {shards}, which would take some past position {limit}; "
                f"set data.seq_len to at most {limit // shards * shards}"
            )


def _fewest_heads(meta_model: MetaModel, parallel: Parallel) -> int:
    config = meta_model.config
    counts = []
    for each in config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config]:
        key_heads = getattr(each, "num_key_value_heads", None) or each.num_attention_heads
        counts.append(max(1, key_heads // parallel.tensor) * each.num_attention_heads // key_heads)
    return int(min(counts))


def _unsupported_option(settings: TrainSettings, meta_model: MetaModel, parallel: Parallel) -> str:
    optimizer = settings.optimizer
    lora = settings.lora
    if optimizer.in_backward:
        return "optimizer.in_backward keeps no gradient for the ranks to sum; use more stages"
    if not optimizer.is_elementwise:
        return f"{optimizer.name} updates whole matrices, which no rank has; use adamw, lion or sgd"
    if optimizer.name == "adamw8bit":
        return "adamw8bit would round other blocks of values on each layout; use adamw, whose state the ranks share out"
    if optimizer.shard:
        return "the ranks share out the optimizer's state already, so leave optimizer.shard out"
    if settings.generates_text:
        return "grpo and eval.prompts generate text on the workers that train, which a device group cannot do"
    if settings.precision == "fp8":
        return "fp8 would scale other slices on each layout; use bf16"
    if parallel.sequence_shards > 1 and is_recurrent(meta_model.config):
        return "blocks with recurrent state need whole sequences, which tensor and context divide; use fsdp or expert"
    if meta_model.weight_format or (lora and lora.quantize):
        return "quantized weights cannot be divided among ranks; use an unquantized model, without lora.quantize"
    if lora and lora.trainable_tokens and parallel.tensor > 1:
        return "lora.trainable_tokens needs the whole vocabulary on each rank, so it does not go with tensor"
    return ""
