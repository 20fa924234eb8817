"""Hybrid and multimodal families."""

import itertools
import json
from pathlib import Path
from types import SimpleNamespace

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoTokenizer

from swarm import DistributedModelForCausalLM, DistributedModelForSequenceClassification
from swarm.client.generation.lora_loader import read_adapter
from swarm.client.generation.speculative import load_draft_model
from swarm.coordinator.training.model_preflight import resolve_model
from swarm.errors import BadCall, InputError
from swarm.model.meta_model import MetaModel, block_part, parse_config
from swarm.model.parity_check import check_serving_parity, check_training_parity
from swarm.model.serving.embed_head import EmbeddingAndHead
from swarm.model.serving.span import ForwardArgs, SpanModel
from swarm.model.shrink import shrink
from swarm.model.training.lora import target_layers
from swarm.model.weights import Pretrained
from swarm.settings import parse_settings
from swarm.storage.model_config import served_config
from swarm.storage.model_files import ModelFiles
from tests.models.parity import (
    assert_generates_alike,
    assert_serves_through_a_kill,
    assert_trains_through_a_kill,
    exported,
    load_whole,
    run_settings,
)
from tests.support.byte_tokenizer import VOCABULARY, byte_tokenizer
from tests.support.serving_swarm import (
    Serving,
    adapted,
    assert_close,
    assert_same_gradients,
    batch,
    load_local,
    lora,
    prompts,
)
from tests.support.tiny_models import HYBRIDS, MULTIMODAL, save_tiny_model, tiny_config
from tests.support.training_swarm import Fault, train

CPU = torch.device("cpu")


def published(family, **changes):
    return parse_config(AutoConfig.for_model(family, **changes).to_json_string(use_diff=False))


def resolved(folder, name, **changes):
    return resolve_model(ModelFiles(name), parse_settings(run_settings(folder, name, **changes)))


def assert_towers_are_untouched(export, base):
    trained = load_file(export / "model.safetensors")
    original = load_file(Path(base, "model.safetensors"))
    towers = [name for name in original if "language_model" not in name and "lm_head" not in name]
    assert towers and all(torch.equal(trained[name], original[name]) for name in towers)
    assert (export / "preprocessor_config.json").read_bytes() == Path(base, "preprocessor_config.json").read_bytes()
    assert json.loads((export / "config.json").read_text()) == json.loads(Path(base, "config.json").read_text())


@pytest.mark.slow
@pytest.mark.parametrize("family", [*HYBRIDS, *MULTIMODAL])
def test_a_family_trains_through_a_kill(tmp_path, family):
    name = save_tiny_model(tmp_path / "model", family)
    Path(name, "preprocessor_config.json").write_text('{ "size": 16 }')
    export = assert_trains_through_a_kill(run_settings(tmp_path, name), name)
    if family in MULTIMODAL:
        assert_towers_are_untouched(export, name)


@pytest.mark.slow
@pytest.mark.parametrize("family", [*HYBRIDS, *MULTIMODAL])
def test_a_family_is_served_through_a_kill(tmp_path, family):
    name = save_tiny_model(tmp_path / "model", family)
    assert_serves_through_a_kill(tmp_path, name, name)


@pytest.mark.slow
def test_an_export_of_a_multimodal_lora_needs_the_base_that_it_adapted(tmp_path):
    name = save_tiny_model(tmp_path / "model", "gemma4_small")
    Path(name, "preprocessor_config.json").write_text("{}")
    settings = run_settings(tmp_path, name, lora={"r": 2})
    assert_trains_through_a_kill(settings, name)
    moved = Path(name).rename(tmp_path / "moved")
    with pytest.raises(InputError, match="--base can name"):
        exported(settings, "lost", merge=True)
    assert_towers_are_untouched(exported(settings, "found", merge=True, base=str(moved)), moved)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma4_small", "llama4", "qwen3_5"])
def test_an_adapter_of_the_whole_model_works_through_the_sdk(tmp_path, family):
    name = save_tiny_model(tmp_path / "model", family)
    local = adapted(load_whole(name), lora(target_modules=r".*language_model.*\.(up|down)_proj"))
    local.save_pretrained(tmp_path / "adapter")
    files = ModelFiles(name)
    adapter, _ = read_adapter(tmp_path / "adapter", parse_config(served_config(files)), files)
    assert len(adapter.entries) == 16
    with Serving(name, tmp_path, workers=(4,)) as serving:
        model = peft.PeftModel.from_pretrained(serving.model(), tmp_path / "adapter", is_trainable=True)
        assert_same_gradients(model, local, batch(2))
        saved = DistributedModelForCausalLM.from_pretrained(tmp_path / "adapter", swarm=serving.invite)
        assert_close(saved(**prompts(1)).logits, local(**prompts(1)).logits)
        saved.save_pretrained(tmp_path / "again")
        saved.swarm.close()
        again, first = (load_file(tmp_path / each / "adapter_model.safetensors") for each in ("again", "adapter"))
        assert again.keys() == first.keys()
        if family == "qwen3_5":
            text_only = adapted(load_local(name), lora(target_modules=["up_proj"]))
            text_only.save_pretrained(tmp_path / "text-only")
            model = serving.model()
            model.load_adapter(tmp_path / "text-only")
            assert_close(model(**prompts(1)).logits, text_only(**prompts(1)).logits)
        classifier = serving.model(DistributedModelForSequenceClassification, num_labels=3)
        assert classifier(**prompts()).logits.shape == (2, 3)


@pytest.mark.slow
def test_the_sdk_stops_at_the_whole_models_end_tokens(tmp_path):
    name = save_tiny_model(tmp_path / "model", "gemma3")
    inputs = prompts(1)
    first_token = load_whole(name).generate(**inputs, max_new_tokens=1)[0, -1].item()
    Path(name, "generation_config.json").unlink()
    config = Path(name, "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"eos_token_id": [2, first_token]}))
    expected = load_whole(name).generate(**inputs, max_new_tokens=4)
    assert expected.shape[1] == inputs["input_ids"].shape[1] + 1
    with Serving(name, tmp_path, workers=(4,)) as serving:
        assert torch.equal(serving.model().generate(**inputs, max_new_tokens=4), expected)


@pytest.mark.slow
def test_prefix_tuning_is_refused_where_blocks_share_keys_and_values(tmp_path):
    name = save_tiny_model(tmp_path / "model", "gemma4_small")
    config = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with Serving(name, tmp_path, workers=(4,)) as serving, pytest.raises(BadCall, match=r"prefix tuning .* share"):
        peft.get_peft_model(serving.model(), config)(**prompts(1))


@pytest.mark.slow
def test_an_export_names_no_code_that_it_lacks(tmp_path):
    byte_tokenizer().save_pretrained(tmp_path / "model")
    name = save_tiny_model(tmp_path / "model", "gemma3")
    Path(name, "preprocessor_config.json").write_text("{}")
    classes = {"AutoConfig": "own.Config", "AutoTokenizer": ["own.Tokenizer", None]}
    for file in ("config.json", "tokenizer_config.json", "preprocessor_config.json"):
        path = Path(name, file)
        path.write_text(json.dumps(json.loads(path.read_text()) | {"auto_map": classes}))
    settings = run_settings(tmp_path, name, steps=1, stages=1)
    train(settings, workers=1)
    folder = exported(settings, "export")
    assert AutoConfig.from_pretrained(folder, trust_remote_code=True).model_type == "gemma3"
    assert AutoTokenizer.from_pretrained(folder, trust_remote_code=True).eos_token == "<eos>"
    assert json.loads((folder / "preprocessor_config.json").read_text()) == {}


@pytest.mark.slow
def test_recurrent_state_is_rewound_by_replay_and_never_speculated_on(tmp_path):
    byte_tokenizer().save_pretrained(tmp_path / "model")
    name = save_tiny_model(tmp_path / "model", "granitemoehybrid", vocab_size=VOCABULARY)
    stored = load_file(Path(name, "model.safetensors"))
    for key in stored:
        if key.endswith("conv1d.bias"):  # With a bias, padding would change the state unless it is masked.
            stored[key] = torch.ones_like(stored[key])
    save_file(stored, Path(name, "model.safetensors"), {"format": "pt"})
    local = load_whole(name)
    inputs = prompts()
    ids = inputs["input_ids"][:1]
    lost_push = Fault("send:SessionStep", "drop", nth=2)
    with Serving(name, tmp_path, faults=[lost_push], api={}) as serving, torch.no_grad():
        model = serving.model()
        session = model.inference_session()
        model(ids, past_key_values=session)
        session.rewind(4)
        changed = torch.cat([ids[:, :4], ids[:, 6:]], 1)
        assert_close(model(changed[:, 4:], past_key_values=session).logits, local(changed).logits[:, 4:])

        # A worker that is ahead of what the client knows has the session replayed too.
        remote = session.layers[0].session
        remote._is_recurrent = False
        session.rewind(4)
        assert_close(model(ids[:, 4:], past_key_values=session).logits, local(ids).logits[:, 4:])

        with model.inference_session() as by_token:
            by_token.layers[0].session._max_chunk_tokens = 1
            assert_generates_alike(model, local, inputs)
        with pytest.raises(BadCall, match="prefix tuning"):
            config = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
            peft.get_peft_model(serving.model(), config)(ids)

        assert_completes_without_drafts(serving, local)


def assert_completes_without_drafts(serving, local):
    import openai

    listening = serving.events.wait("listening")
    client = openai.OpenAI(base_url=listening["http"] + "/v1", api_key=listening["http_token"], max_retries=0)
    ids = torch.tensor([[5, 6] * 8])
    expected = local.generate(ids, max_new_tokens=40, min_new_tokens=40)[0, 16:]
    options = {"temperature": 0, "max_tokens": 40, "extra_body": {"speculate": 8, "ignore_eos": True}}
    answer = client.completions.create(model="model", prompt=ids[0].tolist(), **options)
    assert answer.choices[0].text == byte_tokenizer().decode(expected, skip_special_tokens=True)
    assert not serving.engine.stats.accepted_draft_tokens + serving.engine.stats.rejected_draft_tokens


@pytest.mark.parametrize("family", [*HYBRIDS, *MULTIMODAL])
def test_the_apis_embedding_and_head_give_the_local_logits(tmp_path, family):
    files = ModelFiles(save_tiny_model(tmp_path, family))
    config = parse_config(served_config(files))
    span = SpanModel(config, CPU, "fp32")
    weights = Pretrained(span.meta_model, files)
    for index in range(4):
        span.hold(index, weights.tensors(span.meta_model.parts[block_part(index)]))
    ends = EmbeddingAndHead(config, files, CPU, torch.float32, returns_tuples=False)
    ids = prompts(1)["input_ids"]
    positions = torch.arange(ids.shape[1])[None]
    hidden = span.run(ForwardArgs(0, 4, ends.embed(ids, positions), positions))
    assert_close(ends.logits(hidden[0]), load_whole(tmp_path)(ids).logits[0])


def test_an_adapter_is_served_whichever_class_it_was_trained_on(tmp_path):
    files = ModelFiles(save_tiny_model(tmp_path / "model", "qwen3_5"))
    for kind, model in (("whole", load_whole(files.name)), ("text", load_local(files.name))):
        targets = ["up_proj", "qkv"]  # The second is the tower's.
        adapted(model, lora(target_modules=targets)).save_pretrained(tmp_path / kind)
        adapter, _ = read_adapter(tmp_path / kind, parse_config(served_config(files)), files)
        stored = load_file(tmp_path / kind / "adapter_model.safetensors")
        expected = [stored[key] for key in sorted(stored) if "up_proj" in key]
        assert len(expected) == 8 and all(itertools.starmap(torch.equal, zip(adapter.values, expected, strict=True)))


def test_recurrent_state_refuses_packing_and_draft_models(tmp_path):
    config = tiny_config("lfm2")
    with pytest.raises(InputError, match="packing: model family lfm2 has blocks with recurrent state"):
        check_training_parity(config, is_packed=True)
    byte_tokenizer().save_pretrained(tmp_path)
    draft = save_tiny_model(tmp_path, "lfm2")
    with pytest.raises(InputError, match="lfm2 has recurrent state"):
        load_draft_model(draft, byte_tokenizer(), CPU)
    with pytest.raises(InputError, match="qwen3_next has recurrent state"):
        load_draft_model(draft, byte_tokenizer(), CPU, tiny_config("qwen3_next"))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("nemotron_h", {"hybrid_override_pattern": "M-M-M-M*-ME"}),
        ("granitemoehybrid", {"layer_types": (["mamba"] * 7 + ["attention"]) * 4}),
        ("gemma4", {"text_config": {"num_hidden_layers": 42, "num_kv_shared_layers": 18}}),
        ("llama4", {}),
        ("qwen3_5_moe", {}),
    ],
)
def test_the_parity_check_meets_every_kind_of_block_of_a_full_size_config(family, changes):
    config = published(family, **changes)
    assert set(shrink(config).layer_types) == set(config.layer_types)
    assert not check_training_parity(config).has_dropout
    assert not check_serving_parity(config).is_paged


def test_only_a_new_run_leaves_out_the_layer_that_peft_refuses(tmp_path):
    name = save_tiny_model(tmp_path / "model", "nemotron_h")
    begun_with_all = SimpleNamespace(identity={"lora": {"target_modules": "all-linear"}})
    for earlier in (None, begun_with_all):
        settings = parse_settings(run_settings(tmp_path, name, lora={"r": 2}))
        _, meta_model = resolve_model(ModelFiles(name), settings, earlier)
        layers = target_layers(meta_model, settings.lora)
        assert "model.layers.0.mixer.in_proj" in layers
        assert ("model.layers.0.mixer.out_proj" in layers) == (earlier is begun_with_all)


def test_changes_to_a_multimodal_config_reach_its_text_decoder(tmp_path):
    name = save_tiny_model(tmp_path / "model", "gemma3")
    changes = {"attention_dropout": 0.1, "text_config": {"sliding_window": 3}}
    config, meta_model = resolved(tmp_path, name, config=changes)
    assert (meta_model.config.attention_dropout, meta_model.config.sliding_window) == (0.1, 3)
    assert config["text_config"]["attention_dropout"] == 0.1 and "attention_dropout" not in config
    with pytest.raises(InputError, match=r"config\.mm_tokens_per_image is not a setting of gemma3_text"):
        resolved(tmp_path, name, config={"mm_tokens_per_image": 1})
    config, meta_model = resolved(tmp_path, name, init="random")
    assert config["architectures"] == ["Gemma3ForCausalLM"] and meta_model.layout is None


def test_a_stored_head_counts_for_more_than_a_multimodal_config_that_ties_it(tmp_path):
    files = ModelFiles(save_tiny_model(tmp_path, "mistral3"))
    assert "tied" in MetaModel(parse_config(served_config(files))).parts
    stored = load_file(tmp_path / "model.safetensors")
    save_file(stored | {"language_model.lm_head.weight": torch.randn(128, 32)}, tmp_path / "model.safetensors")
    assert "tied" not in MetaModel(parse_config(served_config(ModelFiles(str(tmp_path))))).parts


def test_a_text_config_cannot_name_a_kernel_and_other_multimodal_families_are_refused():
    values = tiny_config("gemma3").to_dict()
    values["text_config"]["_attn_implementation"] = "somebody/kernel"
    assert parse_config(values)._attn_implementation is None
    with pytest.raises(InputError, match="llava is not a text-only decoder, nor one of the multimodal families gemma3"):
        published("llava")
