"""Compressed models of every kind of family, as the real `transformers` and compressed-tensors open them."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, CompressedTensorsConfig

from swarm.compress import scaling
from swarm.compress.block_runner import BlockRunner
from swarm.compress.matrices import as_stack, matrix_names
from swarm.errors import InputError
from swarm.model.meta_model import block_part, parse_config
from swarm.model.serving.embed_head import EmbeddingAndHead
from swarm.model.serving.span import ForwardArgs, SpanModel
from swarm.model.weights import Pretrained
from swarm.storage.model_config import served_config
from swarm.storage.model_files import ModelFiles
from tests.support.compression import (
    HELD_OUT,
    compress,
    log_probs,
    open_with_transformers,
    perplexity,
    random_rows,
    save_model,
)
from tests.support.serving_swarm import assert_close

CPU = torch.device("cpu")
EVERYTHING = {"quantize": "int4", "sparsity": "2:4", "width": 0.5, "drop_blocks": 1}
# Between them these have biases, fused matrices, offset norms, recurrent state, towers and each form of experts.
CHANGED_OPTIONS = {
    **{family: {} for family in ("qwen2", "phi3", "gpt_neox", "mixtral", "nemotron_h", "llama4", "qwen3_5_moe")},
    "gemma4": {},
    "gemma4_small": {"drop_blocks": 0},
    "gpt2": {"quantize": None},
}


def texts(events):
    return " ".join(event.get("text", "") for event in events)


@pytest.mark.parametrize("family", CHANGED_OPTIONS)
def test_all_methods_together_give_the_model_that_is_reported_and_served(tmp_path, family):
    changes = {"hidden_size_per_layer_input": 8} if family == "gemma4_small" else {}
    name = save_model(tmp_path / "model", family, **changes)
    options = EVERYTHING | CHANGED_OPTIONS[family]
    events = compress(name, tmp_path / "out", **options)
    report = events[-1]
    original = open_with_transformers(name)
    small = open_with_transformers(tmp_path / "out")
    assert report["perplexity_before"] == pytest.approx(perplexity(original), rel=1e-4)
    assert report["perplexity_after"] == pytest.approx(perplexity(small), rel=1e-4)
    assert report["parameters_after"] < 0.85 * report["parameters_before"]
    assert small.config.get_text_config().num_hidden_layers == 4 - options["drop_blocks"]
    stored = [path.read_bytes() for path in (tmp_path / "out").glob("*.safetensors")]
    assert report["bytes_after"] == sum(len(file) - 8 - int.from_bytes(file[:8], "little") for file in stored)
    assert ("stay as they are" in texts(events)) == (family == "gemma4")
    names = json.loads((tmp_path / "out" / "model.safetensors.index.json").read_text())["weight_map"]
    has_packed_experts = any(".experts.1." in key and key.endswith(".weight_packed") for key in names)
    assert has_packed_experts == (family in ("mixtral", "nemotron_h", "llama4", "qwen3_5_moe"))
    files = ModelFiles(str(tmp_path / "out"))
    span = SpanModel(parse_config(served_config(files)), CPU, "fp32")
    weights = Pretrained(span.meta_model, files)
    blocks = len(span.meta_model.blocks)
    for block in range(blocks):
        matrices = dict(weights.read(matrix_names(span.meta_model, block)))
        assert len(matrices) >= 2
        for key, matrix in matrices.items():
            runs = as_stack(span.meta_model, key, matrix).unflatten(1, (-1, 4))
            assert ((runs == 0).sum(2) >= 2).all(), key
        span.hold(block, weights.narrow_tensors(span.meta_model.parts[block_part(block)]))
    ends = EmbeddingAndHead(span.meta_model.config, files, CPU, torch.float32, returns_tuples=False)
    ids = HELD_OUT[:1]
    positions = torch.arange(ids.shape[1])[None]
    with torch.no_grad():
        hidden = span.run(ForwardArgs(0, blocks, ends.embed(ids, positions), positions))
        assert_close(ends.logits(hidden[0])[:-1].log_softmax(-1), log_probs(small, ids)[0])


@pytest.mark.parametrize(
    ("family", "pairs"), [("qwen2", 4), ("phi3", 4), ("gemma3_text", 4), ("olmo2", 2), ("mixtral", 4)]
)
def test_scales_are_folded_into_whatever_makes_a_matrixs_inputs(tmp_path, monkeypatch, family, pairs):
    found = []
    apply_scales = scaling.apply_scales
    monkeypatch.setattr(scaling, "apply_scales", lambda *args: (found.append(len(args[1])), apply_scales(*args)))
    name = save_model(tmp_path / "model", family, num_hidden_layers=2, layer_types=None)
    compress(name, tmp_path / "out", quantize="int8")
    assert found == [pairs] * 2
    error = log_probs(open_with_transformers(tmp_path / "out")) - log_probs(open_with_transformers(name))
    assert error.abs().median() < 0.01


def silence(model, family):
    """Make the second of two key-value heads, and every other channel, add nothing to the hidden states."""
    for block in model.model.layers:
        block.self_attn.o_proj.weight[:, 16:] = 0
        if family == "mixtral":
            for expert, matrix in enumerate(block.mlp.experts.down_proj):
                matrix[:, expert % 2 :: 2] = 0
        else:
            block.mlp.down_proj.weight[:, ::2] = 0


@pytest.mark.parametrize("family", ["qwen2", "phi3", "mixtral"])
def test_blocks_heads_and_channels_that_do_nothing_are_the_ones_removed(tmp_path, family):
    model = open_with_transformers(save_model(tmp_path / "model", family)).requires_grad_(False)
    silence(model, family)
    for key, weight in model.model.layers[2].named_parameters():
        if "o_proj" in key or "down_proj" in key:
            weight.zero_()
    model.save_pretrained(tmp_path / "model")
    report = compress(tmp_path / "model", tmp_path / "out", width=0.5, drop_blocks=1)[-1]
    assert report["dropped_blocks"] == [2]
    assert report["config_changes"]["num_key_value_heads"] == [2, 1]
    assert report["config_changes"]["intermediate_size"] == [48, 24]
    assert_close(log_probs(open_with_transformers(tmp_path / "out")), log_probs(model))


def test_a_dropped_block_takes_its_settings_along(tmp_path):
    model = open_with_transformers(save_model(tmp_path / "model", "gemma3_text")).requires_grad_(False)
    for norm in (model.model.layers[1].post_attention_layernorm, model.model.layers[1].post_feedforward_layernorm):
        norm.weight.fill_(-1)
    model.save_pretrained(tmp_path / "model")
    compress(tmp_path / "model", tmp_path / "out", drop_blocks=1)
    small = open_with_transformers(tmp_path / "out")
    assert small.config.layer_types == ["sliding_attention", "sliding_attention", "full_attention"]
    assert_close(log_probs(small), log_probs(model))


@pytest.mark.parametrize("family", ["llama", "mixtral", "llama4"])
def test_each_matrix_is_calibrated_on_its_own_inputs(tmp_path, monkeypatch, family):
    seen = []
    observe = BlockRunner.hessians

    def hessians(runner, batches):
        found = observe(runner, batches)
        seen.append({matrix: (hessian.tokens, hessian._sum.clone()) for matrix, hessian in found.items()})
        return found

    monkeypatch.setattr(BlockRunner, "hessians", hessians)
    changes = {"interleave_moe_layer_step": 1} if family == "llama4" else {}
    name = save_model(tmp_path / "model", family, num_hidden_layers=2, **changes)
    compress(name, tmp_path / "out", sparsity="0.5")
    model = open_with_transformers(name)
    inputs = {}
    for key, module in model.named_modules():
        module.register_forward_pre_hook(lambda _, args, key=key: inputs.update({key: args}))
    log_probs(model, random_rows(16, 0))
    experts = 0
    for (key, expert), (tokens, found) in seen[0].items():
        module, _, tensor = key.rpartition(".")
        if tensor == "down_proj":
            assert tokens == seen[0][f"{module}.gate_up_proj", expert][0]
            continue
        rows = inputs[module][0].flatten(0, -2)
        if tensor == "gate_up_proj":
            experts += 1
            rows = rows.chunk(4)[expert] if family == "llama4" else rows[(inputs[module][1] == expert).any(1)]
        assert tokens == rows.any(1).sum()
        assert_close(found, rows.T @ rows)
    assert (experts > 2) == (family != "llama")


def test_experts_that_no_token_reaches_are_rounded_and_reported(tmp_path):
    name = save_model(tmp_path / "model", "mixtral", num_hidden_layers=2)
    events = compress(name, tmp_path / "out", quantize="int8", samples=1, seq_len=2)
    assert "had no calibration input" in texts(events) and "singular Hessians" in texts(events)
    error = log_probs(open_with_transformers(tmp_path / "out")) - log_probs(open_with_transformers(name))
    assert error.abs().median() < 0.02


def test_a_16_bit_model_stays_so_and_transformers_can_widen_it_as_it_loads(tmp_path):
    name = save_model(tmp_path / "model", intermediate_size=64, num_hidden_layers=2, tie_word_embeddings=True)
    AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).save_pretrained(name)
    report = compress(name, tmp_path / "out", quantize="int4")[-1]
    assert report["bits_per_weight"] == 4.625
    assert json.loads((tmp_path / "out" / "config.json").read_text())["dtype"] == "bfloat16"
    assert report["perplexity_after"] == pytest.approx(perplexity(open_with_transformers(tmp_path / "out")), rel=1e-4)
    widening = CompressedTensorsConfig(dequantize=True)
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "out", quantization_config=widening)
    assert model.dtype == torch.bfloat16
    assert model(HELD_OUT, labels=HELD_OUT).loss.exp().item() == pytest.approx(report["perplexity_after"], rel=0.01)


@pytest.mark.parametrize(
    ("family", "changes", "options", "message"),
    [
        ("gpt2", {}, {"quantize": "int4"}, "cannot hold the layers of gpt2"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, {"drop_blocks": 1}, "cannot be renumbered"),
        ("gemma4_small", {}, {"drop_blocks": 1}, "embeddings of their own"),
        ("llama", {}, {"drop_blocks": 3}, "the first and the last are kept"),
        ("llama", {}, {"quantize": "int4", "group_size": 32}, "do not divide the 48 inputs"),
        ("llama", {"intermediate_size": 50}, {"sparsity": "2:4"}, "does not divide the 50 inputs"),
        ("llama", {}, {"width": 0.99}, "no matrix would be narrower"),
    ],
)
def test_what_a_model_cannot_have_is_refused_before_any_work(tmp_path, family, changes, options, message):
    with pytest.raises(InputError, match=message):
        compress(save_model(tmp_path / "model", family, **changes), tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.gpu
def test_a_gpu_does_as_well_as_the_cpu(tmp_path):
    name = save_model(tmp_path / "model", "mixtral", num_hidden_layers=3, num_local_experts=3)
    on_gpu = compress(name, tmp_path / "gpu", device="cuda", **EVERYTHING)[-1]
    on_cpu = compress(name, tmp_path / "cpu", **EVERYTHING)[-1]
    assert on_gpu["perplexity_before"] == pytest.approx(on_cpu["perplexity_before"], rel=1e-3)
    assert on_gpu["perplexity_after"] == pytest.approx(on_cpu["perplexity_after"], rel=0.05)
