"""Drives a `ModelRunner` with whole rounds, and checks each against the family's own blocks on the CPU."""

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from swarm.model.meta_model import block_part
from swarm.model.ops.gpu_kernels import relative_error
from swarm.model.serving.adapter import LORA_A, LORA_B, Adapter, TensorSpec
from swarm.model.serving.batch_inputs import BatchInputs
from swarm.model.serving.model_runner import ModelRunner
from swarm.model.serving.page_pool import PageTable
from swarm.model.serving.paged_attention import RaggedBatch
from swarm.model.serving.span import ForwardArgs, SpanModel
from tests.support.tiny_models import tiny_config

CPU = torch.device("cpu")
SIZES = {"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 8192}


def span_on(device, family="llama", precision="fp32", quantize=None, blocks=1, axes=None, **changes):
    torch.manual_seed(0)
    config = tiny_config(family, num_hidden_layers=blocks, **SIZES | changes)
    span = SpanModel(config, device, precision, quantize, axes=axes)
    state = AutoModelForCausalLM.from_config(config).state_dict()
    for name, value in state.items():
        if "norm" in name or "bias" in name:
            value += 0.3 * torch.randn_like(value)
    if axes:
        state = {name: span.shard.plan.weight_for(name, value, axes.world.rank) for name, value in state.items()}
    for index in range(blocks):
        span.hold(index, ((name, state[name]) for name in span.meta_model.parts[block_part(index)].shapes))
    return span


def random_lora(span, names, rank, seed):
    """Return an adapter on the CPU with a LoRA on each of these layers of the last block. A name may repeat."""
    block = len(span.meta_model.blocks) - 1
    entries = []
    for name in names:
        outputs, inputs = span.meta_model.blocks[block].get_submodule(name).weight.shape
        entries.append(TensorSpec(LORA_A, block, name, (rank, inputs), 1.5 / rank))
        entries.append(TensorSpec(LORA_B, block, name, (outputs, rank)))
    size = sum(np.prod(entry.shape) for entry in entries)
    return Adapter(entries, 0.3 * torch.randn(size, generator=torch.Generator().manual_seed(seed)))


class Rounds:
    """Sequences of random hidden states, which grow round by round."""

    def __init__(self, sequences, device, family="llama", precision="fp32", quantize=None, **changes):
        self.reference = span_on(CPU, family, "fp32", quantize, **changes)
        self.reference.meta_model.config._attn_implementation = "eager"  # Some versions of SDPA drop a soft cap.
        self.span = span_on(device, family, precision, quantize, **changes)
        self.runner = ModelRunner(self.span, 16 << 20)
        self.blocks = range(len(self.span.meta_model.blocks))
        self.tables = [PageTable(self.runner.pool, len(self.blocks), b"") for _ in range(sequences)]
        self.adapters = [None] * sequences
        self._on_device = {None: None}
        self._seen = [torch.empty(0, SIZES["hidden_size"], dtype=self.span.dtype)] * sequences
        self._tolerance = 1e-4 if precision == "fp32" else 0.05

    def restart(self, adapters):
        """Empty every sequence, and give each one of these adapters."""
        self.adapters = adapters
        self._seen = [seen[:0] for seen in self._seen]
        for table in self.tables:
            table.cut(0)

    def inputs(self, counts):
        """Add this many tokens to each of the first sequences, and return them."""
        new = [torch.randn(count, SIZES["hidden_size"]).to(self.span.dtype) for count in counts]
        tables = self.tables[: len(counts)]
        positions = [np.arange(count) + table.length for table, count in zip(tables, counts, strict=True)]
        for number, hidden in enumerate(new):
            self._seen[number] = torch.cat([self._seen[number], hidden])
            tables[number].extend([b""] * len(hidden))
        for adapter in set(self.adapters) - self._on_device.keys():
            self._on_device[adapter] = Adapter(adapter.entries, adapter.flat.to(self.span.device))
        adapters = [self._on_device[adapter] for adapter in self.adapters[: len(counts)]]
        return BatchInputs(torch.cat(new), np.concatenate(positions), np.array(counts), tables, adapters)

    @torch.inference_mode()
    def prefill_in_pytorch(self, tokens):
        """Add tokens to the first sequence, without the attention kernel, which the interpreter runs slowly."""
        self.runner._compute(RaggedBatch(self.runner.pool, self.blocks, self.inputs([tokens])))

    @torch.inference_mode()
    def run(self, counts):
        """Run a round, and assert that every token's output is right."""
        actual = self.runner.run(self.blocks, self.inputs(counts)).cpu()
        expected = []
        for seen, adapter, count in zip(self._seen, self.adapters, counts, strict=False):
            call = ForwardArgs(0, len(self.blocks), seen[None].float(), torch.arange(len(seen))[None], adapter=adapter)
            expected.append(self.reference.run(call)[0, -count:])
        assert relative_error(actual, torch.cat(expected)) < self._tolerance
