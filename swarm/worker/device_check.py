"""A tiny Llama on a device, against the same one in fp32 on the CPU, and a trial of the GPU kernels."""

from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from swarm.model.common import DTYPES
from swarm.model.meta_model import block_part
from swarm.model.ops import gpu_kernels, gpu_sampling
from swarm.model.serving.batch_inputs import BatchInputs
from swarm.model.serving.model_runner import ModelRunner
from swarm.model.serving.page_pool import PageTable
from swarm.model.serving.span import SpanModel
from swarm.model.training.stage import PipelineStage, StageInputs, StageOptions, trainable

_BLOCKS = range(2)
_VOCABULARY = 256
_TOKENS = 24
_DECODED_TOKENS = 6  # This is enough for a CUDA graph to be captured and replayed.
_KV_CACHE_BYTES = 4 << 20


def _reference(family: str = "llama") -> tuple[Any, Tensor]:
    """Return the model, and one row of tokens."""
    config = AutoConfig.for_model(
        family,
        vocab_size=_VOCABULARY,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=len(_BLOCKS),
        num_attention_heads=2,
        num_key_value_heads=1,
    )
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config), torch.randint(_VOCABULARY, (1, _TOKENS))


def _relative_error(actual: Tensor, expected: Tensor) -> float:
    return ((actual.float().cpu() - expected).norm() / expected.norm()).item()


def training_error(device: torch.device, precision: str) -> float:
    """Compare the gradients of a forward and a backward pass."""
    model, ids = _reference()
    model(ids, labels=ids).loss.backward()
    parameters = {}
    for name, weight in model.named_parameters():
        value = weight.detach().to(device, copy=True)
        parameters[name] = trainable(value, torch.zeros_like(value))
    stage = PipelineStage(model.config, 0, len(_BLOCKS), parameters, device, StageOptions(precision))
    stage.loss(StageInputs(ids.to(device), ids.to(device), None, None), 1 / (_TOKENS - 1), add=True)
    actual = [parameter.grad.flatten() for parameter in parameters.values() if parameter.grad is not None]
    expected = [weight.grad.flatten() for weight in model.parameters()]
    return _relative_error(torch.cat(actual), torch.cat(expected))


def _runner(model: Any, device: torch.device, precision: str, quantize: str | None = None) -> ModelRunner:
    span = SpanModel(model.config, device, precision, quantize)
    weights = model.state_dict()
    for index in _BLOCKS:
        span.hold(index, ((name, weights[name]) for name in span.meta_model.parts[block_part(index)].shapes))
    return ModelRunner(span, _KV_CACHE_BYTES)


@torch.inference_mode()
def decoding_error(device: torch.device, precision: str) -> float:
    """Compare the logits of a prompt and of a few tokens that are decoded through the paged KV cache."""
    model, ids = _reference()
    runner = _runner(model, device, precision)
    page_table = PageTable(runner.pool, len(_BLOCKS), b"")
    hidden = model.get_input_embeddings()(ids[0]).to(DTYPES[precision])
    outputs = []
    start = 0
    for end in range(_TOKENS - _DECODED_TOKENS, _TOKENS + 1):
        page_table.extend([b""] * (end - start))
        inputs = BatchInputs.of_one(page_table, hidden[start:end])
        outputs.append(runner.run(_BLOCKS, inputs).to("cpu", torch.float32, copy=True))
        start = end
    logits = model.lm_head(model.model.norm(torch.cat(outputs)))
    return _relative_error(logits, model(ids).logits[0])


@torch.inference_mode()
def kernel_failures(device: torch.device, precision: str) -> dict[str, str]:
    """Use every GPU kernel once. Return each operation's name, with why its kernel may not run or an empty text."""
    for family, quantize in (("llama", "int8"), ("mixtral", "int4")):
        model, ids = _reference(family)
        runner = _runner(model, device, precision, quantize)
        page_table = PageTable(runner.pool, len(_BLOCKS), b"")
        page_table.extend([b""])
        hidden = model.get_input_embeddings()(ids[0, :1]).to(DTYPES[precision])
        runner.run(_BLOCKS, BatchInputs.of_one(page_table, hidden))
    gpu_sampling.has_kernel(device, _VOCABULARY)
    failures: dict[str, str] = {}
    for (name, (checked_device, *_)), failure in gpu_kernels.failures.items():
        if checked_device == device:
            failures[name] = failures.get(name) or failure
    return failures
