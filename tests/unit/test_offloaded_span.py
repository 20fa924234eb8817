"""Spans whose weights wait on disk or in a GPU's host, against spans that hold all of theirs."""

import os
import resource
import shutil
from dataclasses import replace

import pytest
import torch

from swarm.errors import BadCall, InputError, SwarmError
from swarm.model.meta_model import block_part, parse_config
from swarm.model.serving.adapter import LEFT, RIGHT, Adapter, TensorSpec
from swarm.model.serving.batch_inputs import BatchInputs
from swarm.model.serving.model_runner import ModelRunner
from swarm.model.serving.offload.plan import plan_offload
from swarm.model.serving.offload.span import OffloadedSpan
from swarm.model.serving.page_pool import PageTable
from swarm.model.serving.span import ForwardArgs, SpanModel
from swarm.model.side_inputs import stream_width
from swarm.model.weights import Pretrained
from swarm.precision import stored_precision
from swarm.storage.model_config import served_config
from swarm.storage.model_files import ModelFiles
from tests.models.test_quantized import GPT_OSS, held_bytes
from tests.support.quantized_models import save_quantized_model
from tests.support.serving_swarm import assert_close
from tests.support.stand_in_cuda.device import counting, syncs
from tests.support.tiny_models import class_for, tiny_config

CPU = torch.device("cpu")
CUDA = torch.device("cuda", 0)
BLOCKS = 7
WIDE = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": BLOCKS}
FOUR = {"hidden_size": 64, "intermediate_size": 96}


def save(folder, family, dtype=torch.float32, **changes):
    torch.manual_seed(0)
    config = tiny_config(family, **changes)
    model = class_for(config).from_config(config).to(dtype)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(0, 0.1)
    model.save_pretrained(folder)
    return str(folder)


class Spans:
    """A plain span and an offloaded one, in which `staying` blocks and `experts` experts have room on the device."""

    def __init__(self, name, folder, device=CPU, precision="fp32", quantize=None, staying=0, experts=0):
        files = ModelFiles(name)
        config = served_config(files)
        self.plain = SpanModel(parse_config(config), device, precision, quantize)
        self.blocks = range(len(self.plain.meta_model.blocks))
        plan = plan_offload(self.plain, len(self.blocks), 1 << 30, 0.7, 1 << 30, folder, stored_precision(config))
        self.plan = replace(plan, block_memory=(3 + staying) * (plan.block_size + 4096), expert_memory=experts)
        self.offloaded = OffloadedSpan(parse_config(config), device, precision, quantize, False, self.plan)
        self._weights = Pretrained(self.plain.meta_model, files)
        for index in self.blocks:
            self.hold(self.plain, index)
            self.hold(self.offloaded, index)

    def hold(self, span, index):
        span.hold(index, self._weights.narrow_tensors(span.meta_model.parts[block_part(index)]))

    def _hidden(self, tokens, seed):
        width = stream_width(self.plain.meta_model.config)
        return torch.randn(tokens, width, generator=torch.Generator().manual_seed(seed)).to(self.plain.dtype)

    @torch.inference_mode()
    def decode(self, span, blocks=None, is_paged=True):
        """Return the outputs of a prompt and of three tokens after it."""
        blocks = blocks or self.blocks
        runner = ModelRunner(span, 1 << 20) if is_paged else None
        table = runner and PageTable(runner.pool, len(blocks), b"")
        cache = span.new_cache(None)
        outputs = []
        for seed, tokens in enumerate((9, 1, 1, 1)):
            hidden = self._hidden(tokens, seed)
            if runner:
                runner.graphs = None
                table.extend([b""] * tokens)
                outputs.append(runner.run(blocks, BatchInputs.of_one(table, hidden)))
            else:
                positions = torch.arange(tokens)[None] + cache.length
                call = ForwardArgs(blocks.start, blocks.stop, hidden[None], positions)
                outputs.append(span.run(call.to(span.device), cache)[0])
        return torch.cat(outputs).cpu()

    def gradient(self, span):
        """Another pass comes between the forward and the backward pass, and leaves other blocks in the slots."""
        hidden = self._hidden(6, 0)[None].to(span.device).requires_grad_()
        output = span.run(ForwardArgs(0, len(self.blocks), hidden, torch.arange(6, device=span.device)[None]))
        self.decode(span, is_paged=False)
        output.backward(self._hidden(6, 1)[None].to(span.device))
        return hidden.grad.cpu()

    def assert_alike(self, is_paged=True, tolerance=0.0):
        for compute in (lambda span: self.decode(span, is_paged=is_paged), self.gradient):
            assert_close(compute(self.offloaded).float(), compute(self.plain).float(), tolerance)


@pytest.mark.parametrize(
    ("family", "dtype", "quantize", "is_paged"),
    [
        ("llama", torch.bfloat16, None, True),
        ("qwen2", torch.float32, "int4", True),
        ("gpt2", torch.float32, "int8", True),
        ("lfm2", torch.float32, None, False),
    ],
)
def test_streamed_blocks_give_the_same_bits_and_free_their_memory(tmp_path, family, dtype, quantize, is_paged):
    sizes = FOUR if family == "lfm2" else WIDE
    spans = Spans(save(tmp_path / "model", family, dtype, **sizes), tmp_path, quantize=quantize)
    assert len(spans.offloaded.streamed) >= len(spans.blocks) - 1
    spans.assert_alike(is_paged)
    if family != "lfm2":
        assert held_bytes(spans.offloaded) < 0.65 * held_bytes(spans.plain)
    assert sorted(os.listdir(tmp_path)) == ["model"]


def test_blocks_that_stay_are_spread_out_and_each_other_is_read_once_a_pass(tmp_path):
    spans = Spans(save(tmp_path / "model", "llama", **WIDE), tmp_path, staying=2)
    span = spans.offloaded
    assert span.streamed == [0, 1, 2, 4, 5]
    spans.decode(span)
    image_size = span._streamed[0].image.size
    assert 3 * 4 * image_size < span.loader.loaded_bytes <= (5 * 4 + 2) * image_size
    before = span.loader.loaded_bytes
    spans.decode(span, range(2, 5))  # Two streamed blocks have a slot each.
    assert span.loader.loaded_bytes - before <= 2 * image_size

    for index in (0, 3, 4):
        span.drop(index)
    assert torch.equal(spans.decode(span, range(5, 7)), spans.decode(spans.plain, range(5, 7)))
    for index in (4, 3, 0):
        spans.hold(span, index)
    spans.assert_alike()


@pytest.mark.parametrize(
    ("family", "changes", "quantize", "is_paged"),
    [
        ("mixtral", {}, None, True),
        ("gpt_oss", GPT_OSS, None, False),
        ("gpt_oss", GPT_OSS, "int8", False),
        ("nemotron_h", {}, None, False),
        ("llama4", {}, "int8", False),
    ],
)
def test_experts_give_the_same_wherever_they_are(tmp_path, family, changes, quantize, is_paged):
    spans = Spans(save(tmp_path / "model", family, **changes), tmp_path, quantize=quantize, experts=64 << 10)
    spans.assert_alike(is_paged, 1e-5)


@pytest.mark.parametrize(("format", "family", "changes"), [("gptq", "qwen2", {}), ("mxfp4", "gpt_oss", GPT_OSS)])
def test_quantized_checkpoints_stream_as_they_are_stored(tmp_path, format, family, changes):
    spans = Spans(save_quantized_model(tmp_path, format, family, **changes)[0], tmp_path)
    spans.assert_alike(family == "qwen2", 1e-5)


def experts_of(span, block=0):
    ((module, offloaded),) = span._experts[block].items()
    return module, offloaded.experts


def run_experts(span, chosen):
    module, _ = experts_of(span)
    ids = torch.tensor(chosen, device=span.device)
    hidden = torch.ones(len(ids), 32, device=span.device, dtype=span.dtype)
    return module(hidden, ids, torch.ones_like(ids, dtype=span.dtype))


@torch.inference_mode()
def test_the_experts_in_most_use_stay_and_only_those_that_are_chosen_are_read(tmp_path):
    size = 20 << 10
    span = Spans(save(tmp_path / "model", "mixtral"), tmp_path, experts=2 * size).offloaded
    _, experts = experts_of(span)
    assert experts[0].image.size == size
    for favourites, turns in (([3, 7], 10), ([5, 9], 30)):
        for turn in range(turns):
            run_experts(span, [favourites] * 6 + [[turn % 3, 10]])
        assert set(span.expert_cache.staying) == {experts[number] for number in favourites}
    before = span.loader.loaded_bytes
    run_experts(span, [[5, 9], [9, 11]])
    assert span.loader.loaded_bytes - before == size

    name = "mlp.experts.down_proj"
    entries = [TensorSpec(LEFT, 0, name, (12, 32, 1), 1.0), TensorSpec(RIGHT, 0, name, (12, 1, 48))]
    with pytest.raises(BadCall, match="offloads its experts"):
        span.check_adapter(Adapter(entries, torch.zeros(12 * 80)), 0, 4)


def test_a_full_disk_and_too_little_memory_are_named(tmp_path, monkeypatch):
    name = save(tmp_path / "model", "llama", **WIDE)
    plain = Spans(name, tmp_path).plain
    with pytest.raises(InputError, match="even with --offload it needs"):
        plan_offload(plain, BLOCKS, 200_000, 0.7, 0, tmp_path)
    with pytest.raises(InputError, match="--offload host needs a CUDA GPU"):
        plan_offload(plain, BLOCKS, 1 << 20, 0.7, 0, None)
    with pytest.raises(SwarmError, match=r"cannot offload to .*config\.json"):
        Spans(name, tmp_path / "model" / "config.json")

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (8192, limits[1]))  # The disk fills up in the middle of a block.
    try:
        with pytest.raises(SwarmError, match=r"cannot offload to .*File too large"):
            Spans(name, tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    room_for_two = shutil.disk_usage(tmp_path)._replace(free=(1 << 30) + 300_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: room_for_two)
    with pytest.raises(SwarmError, match=r"its disk is too full.*lower --max-blocks"):
        Spans(name, tmp_path)


def test_a_failed_read_spoils_one_pass_only(tmp_path):
    spans = Spans(save(tmp_path / "model", "llama", **WIDE), tmp_path)
    file = spans.offloaded._streamed[3].image.file
    file.read = lambda *_: (_ for _ in ()).throw(SwarmError("the disk is gone"))
    with pytest.raises(SwarmError, match="the disk is gone"):
        spans.decode(spans.offloaded)
    del file.read
    spans.assert_alike()


@pytest.mark.gpu
@pytest.mark.parametrize(("place", "quantize"), [("host", None), ("disk", "int4")])
def test_blocks_stream_to_a_gpu(tmp_path, monkeypatch, place, quantize):
    monkeypatch.setattr("swarm.model.serving.offload.slots._STAGED_BYTES", 8192)
    name = save(tmp_path / "model", "llama", **FOUR)
    spans = Spans(name, tmp_path if place == "disk" else None, CUDA, "fp16", quantize)
    assert len(spans.offloaded.streamed) == 4 and ModelRunner(spans.offloaded, 1 << 20).graphs is None
    spans.assert_alike()


@pytest.mark.gpu
@pytest.mark.stand_in
@torch.inference_mode()
def test_the_host_never_waits_for_a_block_that_comes_from_its_memory(tmp_path):
    spans = Spans(save(tmp_path / "model", "llama", **FOUR), None, CUDA, "fp16")
    runner = ModelRunner(spans.offloaded, 1 << 20)
    table = PageTable(runner.pool, 4, b"")
    for _ in range(2):
        table.extend([b""])
        with counting() as counted:
            runner.run(spans.blocks, BatchInputs.of_one(table, torch.ones(1, 64).half()))
    assert not syncs(counted) and counted["upload_bytes"] >= 2 * spans.plan.block_size


@pytest.mark.gpu
@pytest.mark.parametrize(("quantize", "host_rows"), [(None, None), (None, 2), ("int8", 2)])
def test_a_gpus_other_experts_run_on_the_host_or_pass_through(tmp_path, quantize, host_rows):
    name = save(tmp_path / "model", "mixtral", num_hidden_layers=2)
    spans = Spans(name, None, CUDA, "fp32", quantize, staying=2, experts=48 << 10)
    span = spans.offloaded
    span.expert_cache.host_rows = host_rows
    spans.assert_alike(tolerance=1e-4)
    if host_rows:
        _, experts = experts_of(span)
        for expert in span.expert_cache.staying:
            expert.tokens = 1e6
        few, many = [number for number, each in enumerate(experts) if each not in span.expert_cache.staying][:2]
        for slot in span.expert_cache._passing:
            slot.image = None
        before = span.loader.loaded_bytes
        with torch.inference_mode():
            run_experts(span, [[few], [many], [many], [many]])
        assert span.loader.loaded_bytes - before == experts[many].image.size
