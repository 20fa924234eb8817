"""What lies outside the blocks, against the whole model in `transformers`."""

import pytest
import torch
from pydantic import ValidationError
from transformers import AutoModelForCausalLM

from swarm.model.serving.embed_head import EmbeddingAndHead
from swarm.settings import ServeSettings
from swarm.storage.model_files import ModelFiles
from swarm.wire import serving_pb2 as sv
from swarm.wire.capabilities import MissingCapability, settings_for
from tests.support.serving_swarm import assert_close
from tests.support.tiny_models import save_tiny_model

IDS = torch.arange(3, 40)[None]


def local_pass(folder):
    """Return the local model's config, its first block's input, its last block's output, and its own output."""
    local = AutoModelForCausalLM.from_pretrained(folder).eval()
    blocks = next(module for module in local.modules() if isinstance(module, torch.nn.ModuleList))
    outputs = []
    blocks[-1].register_forward_hook(lambda _block, _args, output: outputs.append(output))
    result = local(IDS, output_hidden_states=True)
    return local.config, result.hidden_states[0], outputs[0][0], result


def load(folder, config, **served):
    model = sv.ServedModel(**served)
    return EmbeddingAndHead.for_served(model, config, ModelFiles(str(folder)), torch.device("cpu"), torch.float32)


@torch.inference_mode()
@pytest.mark.parametrize(
    ("family", "is_plain"),
    [("llama", True), ("gemma3_text", True), ("gpt2", True), ("gemma2", False), ("granite", False)],
)
def test_only_a_plain_norm_and_matrix_bypass_the_familys_code(tmp_path, family, is_plain):
    config, first, last, result = local_pass(save_tiny_model(tmp_path, family))
    ends = load(tmp_path, config)
    passes = []
    ends._decoder.register_forward_hook(lambda *_: passes.append(None))
    assert_close(ends.logits(last), result.logits[0], 1e-5)
    assert_close(ends.normalize(last), result.hidden_states[-1][0], 1e-5)
    assert len(passes) == (0 if is_plain else 2)
    assert_close(ends.embed(IDS, torch.arange(IDS.shape[1])[None]), first, 1e-6)


@torch.inference_mode()
@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize("integer_products", [False, True])
def test_a_quantized_head_is_close_to_the_stored_one(tmp_path, family, integer_products):
    config, _, last, result = local_pass(save_tiny_model(tmp_path, family))
    ends = load(tmp_path, config, quantize_head="int8", integer_products=integer_products)
    error = (ends.logits(last) - result.logits[0]).norm() / result.logits.norm()
    assert 1e-3 < error < 0.02


def test_the_lossy_options_need_quantized_weights_and_peers_that_know_them():
    with pytest.raises(ValidationError, match="--integer-products needs --quantize"):
        ServeSettings(model="m", integer_products=True)
    with pytest.raises(MissingCapability, match="quantized-head and integer-products"):
        settings_for([], ServeSettings(model="m", quantize_head="int8", integer_products=True))
    assert "integer_products" not in settings_for([], ServeSettings(model="m"))
