"""The SDK against a local `transformers` model."""

import copy
import itertools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoTokenizer, DynamicCache, StoppingCriteria, TextIteratorStreamer, pipeline

from swarm import BadCall, DistributedModelForCausalLM, InputError
from swarm.client.session import remote_session
from swarm.model.serving.kv_cache import CACHE
from swarm.storage.model_files import ModelFiles
from tests.support import byte_tokenizer
from tests.support.serving_swarm import Serving, assert_close, load_local, prompts
from tests.support.tiny_models import FAMILIES, save_tiny_model
from tests.support.training_swarm import eventually

pytestmark = pytest.mark.slow
LONG = {"max_new_tokens": 14, "min_new_tokens": 14}
LONG_ROPE = {"rope_type": "longrope", "original_max_position_embeddings": 16, "rope_theta": 1e4, "factor": 4.0}
LONG_ROPE |= {"short_factor": [1.0, 1.1, 1.2, 1.3], "long_factor": [2.0, 3.0, 4.0, 5.0]}


@pytest.fixture(scope="module")
def serving(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdk")
    name = save_tiny_model(folder / "model", vocab_size=byte_tokenizer.VOCABULARY, max_shard_size="20KB")
    byte_tokenizer.byte_tokenizer().save_pretrained(name)
    with Serving(name, folder, workers=(2, 1, 1)) as serving:
        yield serving


@pytest.fixture(scope="module")
def model(serving):
    return serving.model()


@pytest.fixture(scope="module")
def local(serving):
    return load_local(serving.name)


@pytest.fixture
def sent(monkeypatch):
    """The ranges of tokens that sessions send to their first block."""
    ranges = []
    send = remote_session.RemoteSession._send

    def spy(self, hops, chunk):
        if hops[0].blocks.start == 0:
            ranges.append((chunk.start, chunk.end))
        send(self, hops, chunk)

    monkeypatch.setattr(remote_session.RemoteSession, "_send", spy)
    return ranges


def generate(model, inputs, **options):
    torch.manual_seed(1)
    return model.generate(**inputs, **LONG | options)


@pytest.mark.parametrize("family", [*FAMILIES, "opt", "bloom"])
def test_every_family_gives_the_local_logits_tokens_and_gradients(tmp_path, family):
    name = save_tiny_model(
        tmp_path / "model", family, **{"ffn_dim": 48, "word_embed_proj_dim": 32} if family == "opt" else {}
    )
    local = load_local(name, attn_implementation="eager")
    inputs = prompts()
    real = inputs["attention_mask"].bool()
    with Serving(name, tmp_path, workers=(3, 1)) as serving:
        results = []
        for each in (serving.model(), local):
            embeds = each.get_input_embeddings()(inputs["input_ids"]).detach().requires_grad_()
            logits = each(inputs_embeds=embeds, attention_mask=inputs["attention_mask"]).logits[real]
            logits.square().sum().backward()
            scores = generate(each, inputs, num_beams=2, output_logits=True, return_dict_in_generate=True)
            results.append((logits, embeds.grad[real], torch.stack(scores.logits), scores.sequences.float()))
        for actual, expected in zip(*results, strict=True):
            assert_close(actual, expected)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"do_sample": True, "top_p": 0.9, "num_return_sequences": 3},
        {"num_beams": 4, "num_return_sequences": 2},
        {"num_beams": 3, "do_sample": True},
        {"use_cache": False},
        {"prefill_chunk_size": 4},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
    ],
    ids=lambda options: "-".join(options) or "greedy",
)
def test_generation_equals_the_local_one(serving, model, local, options):
    assert torch.equal(generate(model, prompts(3), **options), generate(local, prompts(3), **options))
    assert eventually(lambda: serving.sessions() == 0)


@pytest.mark.parametrize("source", ["lookup", "draft"])
def test_speculation_rewinds_the_workers_caches(model, local, sent, source):
    draft = load_local(local.name_or_path, num_hidden_layers=3)
    draft.generation_config.assistant_confidence_threshold = 0
    options = {"prompt_lookup_num_tokens": 3} if source == "lookup" else {"assistant_model": draft}
    inputs = {"input_ids": torch.tensor([[5, 6, 7, 8, 9] * 3])}
    assert torch.equal(generate(model, inputs, **options), generate(local, inputs))
    assert any(later[0] < earlier[1] for earlier, later in itertools.pairwise(sent))


def test_forward_with_labels_hidden_states_and_tuples(model, local):
    inputs = prompts(5, 40)
    real = inputs["attention_mask"].bool()
    inputs["labels"] = inputs["input_ids"].masked_fill(~real, -100)
    inputs["labels"][:, :4] = -100
    actual, expected = (each(**inputs, output_hidden_states=True) for each in (model, local))
    assert_close(actual.loss, expected.loss)
    assert len(actual.hidden_states) == 5
    for ours, theirs in zip(actual.hidden_states, expected.hidden_states, strict=True):
        assert_close(ours[real], theirs[real])
    with torch.inference_mode():
        assert_close(model(**inputs, return_dict=False)[0], expected.loss)
    options = {"output_hidden_states": True, "return_dict_in_generate": True}
    actual, expected = (generate(each, prompts(1), **options).hidden_states[-1] for each in (model, local))
    assert_close(torch.stack(actual), torch.stack(expected))


def test_packed_rows_do_not_attend_to_each_other(model, local):
    inputs = {"input_ids": prompts(1, 10)["input_ids"], "position_ids": torch.arange(10)[None] % 5, "use_cache": False}
    assert_close(model(**inputs).logits, local(**inputs).logits)
    assert_close(model(**inputs).logits[:, 5:], local(inputs["input_ids"][:, 5:]).logits)


def test_streamers_stopping_criteria_and_pipelines(serving, model, local):
    tokenizer = AutoTokenizer.from_pretrained(serving.name, padding_side="left", pad_token="<eos>")

    class AtTwelve(StoppingCriteria):
        def __call__(self, ids, *_, **__):
            return torch.full((len(ids),), ids.shape[1] >= 12)

    streamer = TextIteratorStreamer(tokenizer)
    ids = generate(model, prompts(1), streamer=streamer, stopping_criteria=[AtTwelve()])
    assert torch.equal(ids, generate(local, prompts(1))[:, :12]) and "".join(streamer) == tokenizer.decode(ids[0])
    texts = ["a short one", "and one that is longer"]
    actual, expected = (
        pipeline("text-generation", each, tokenizer=tokenizer)(texts, batch_size=2, do_sample=False, max_new_tokens=8)
        for each in (model, local)
    )
    assert actual == expected


def test_a_session_computes_only_what_is_new(serving, model, local, sent):
    with model.inference_session() as session:
        first = generate(model, prompts(1))
        second = {"input_ids": torch.cat([first, torch.tensor([[7, 8, 9]])], 1)}
        sent.clear()
        assert torch.equal(generate(model, second), generate(local, second))
        assert sent[0] == (22, 26) and session.length == 39 and serving.sessions() == len(session.route) == 3
        second["input_ids"][0, 20] += 1  # an edit goes back by itself
        sent.clear()
        assert torch.equal(generate(model, second), generate(local, second)) and sent[0] == (20, 26)
        session.rewind(5)
        tail = torch.tensor([[11, 12]])
        assert_close(model(tail, **{CACHE: session}).logits, local(torch.cat([first[:, :5], tail], 1)).logits[:, 5:])
        assert sent[-1] == (5, 7)
        with pytest.raises(BadCall, match="has 7 tokens"):
            session.rewind(8)
    assert eventually(lambda: serving.sessions() == 0)


def test_caches_behave_as_local_ones(model, local):
    ids = prompts(2, 12, padding=0)["input_ids"]
    expected = local(ids).logits
    returned = model(ids[:, :8])[CACHE]
    passed = DynamicCache()
    model(ids[:, :8], **{CACHE: passed})
    for cache in (copy.deepcopy(passed), returned, passed):
        assert_close(model(ids[:, 8:], **{CACHE: cache}).logits, expected[:, 8:])
    passed.crop(-2)
    passed.batch_select_indices(torch.tensor([1]))
    passed.batch_repeat_interleave(3)
    assert_close(model(ids[[1] * 3, 10:], **{CACHE: passed}).logits, expected[[1] * 3, 10:])
    mask = torch.ones_like(ids)
    mask[0, 2] = 0  # a cached token is masked afterwards
    returned.crop(-1)
    assert_close(model(ids[:, 11:], mask, **{CACHE: returned}).logits, local(ids, mask).logits[:, 11:])


def test_long_rotary_frequencies_do_not_depend_on_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(remote_session, "CHUNK_TOKENS", 6)
    name = save_tiny_model(tmp_path / "model", "phi3", rope_parameters=LONG_ROPE, original_max_position_embeddings=16)
    local = load_local(name)
    with Serving(name, tmp_path) as serving:
        for length in (10, 24):
            options = {"output_logits": True, "return_dict_in_generate": True}
            results = (generate(each, prompts(1, length), **options).logits for each in (serving.model(), local))
            assert_close(*map(torch.stack, results))


def test_hooks_on_blocks_read_and_steer(serving):
    results = []
    for each in (serving.model(), load_local(serving.name)):
        seen = []
        each.model.layers[1].register_forward_hook(lambda _, __, output, seen=seen: seen.append(output))
        generate(each, prompts(1))
        each.model.layers[2].register_forward_hook(lambda _, __, output: output + 0.5)
        results.append((torch.cat(seen, 1), generate(each, prompts(1)).float()))
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected)


def test_guidance_has_a_cache_of_its_own_inside_a_session(model, local):
    with model.inference_session():
        assert torch.equal(*(generate(each, prompts(1), guidance_scale=1.5) for each in (model, local)))


def test_one_instance_serves_many_threads(model, local):
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda seed: model.generate(**prompts(seed=seed), **LONG), range(8)))
    assert all(torch.equal(ids, generate(local, prompts(seed=seed))) for seed, ids in enumerate(results))


def test_the_client_reads_no_block_and_takes_a_dtype(serving, local, monkeypatch):
    names = []
    read = ModelFiles.read
    monkeypatch.setattr(ModelFiles, "read", lambda self, name: names.append(name) or read(self, name))
    model = serving.model(dtype="bfloat16", device="cpu")
    assert (
        sorted(names)
        == sorted(dict(model.named_parameters()))
        == ["lm_head.weight", "model.embed_tokens.weight", "model.norm.weight"]
    )
    logits = model(**prompts(padding=0)).logits
    assert logits.dtype == model.dtype == torch.bfloat16 and isinstance(model, DistributedModelForCausalLM)
    assert_close(logits.float(), local(**prompts(padding=0)).logits, 0.03)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_sixteen_bits(tmp_path, precision):
    name = save_tiny_model(tmp_path / "model")
    with Serving(name, tmp_path, precision=precision) as serving:
        options = {"output_logits": True, "return_dict_in_generate": True}
        actual, expected = (
            generate(each, prompts(), **options).logits[0] for each in (serving.model(), load_local(name))
        )
        assert_close(actual, expected, 0.03)
        assert not torch.allclose(actual, expected, atol=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("bf16", 0.05), ("fp16", 0.01)])
def test_on_a_gpu(tmp_path, precision, tolerance):
    name = save_tiny_model(tmp_path / "model")
    with Serving(name, tmp_path, [{"max_blocks": 2, "kind": "cuda"}] * 2, precision=precision) as serving:
        model = serving.model(device="cuda")
        local = load_local(name)
        inputs = prompts(padding=0)
        embeds = [
            each.get_input_embeddings()(inputs["input_ids"].to(each.device)).detach().requires_grad_()
            for each in (model, local)
        ]
        for each, given in zip((model, local), embeds, strict=True):
            each(inputs_embeds=given, labels=inputs["input_ids"].to(each.device)).loss.backward()
        assert_close(embeds[0].grad.float().cpu(), embeds[1].grad, tolerance)
        tokens = model.generate(
            inputs["input_ids"].cuda(), num_beams=2, output_logits=True, return_dict_in_generate=True, **LONG
        )
        assert_close(tokens.logits[0][::2].cpu(), local(**inputs).logits[:, -1], tolerance)


def test_a_model_without_a_head_gives_no_logits(tmp_path, local):
    local.model.save_pretrained(tmp_path / "model")
    with Serving(tmp_path / "model", tmp_path, [], wait=False) as serving, pytest.raises(BadCall, match="LM head"):
        serving.model()


def test_another_model_is_refused(serving, tmp_path, local):
    other = copy.deepcopy(local)
    other.save_pretrained(tmp_path / "copy")
    assert DistributedModelForCausalLM.from_pretrained(tmp_path / "copy", swarm=serving.invite)(
        **prompts()
    ).logits.any()
    other.model.layers[1].self_attn.q_proj.weight.data += 1e-3
    other.save_pretrained(tmp_path / "tuned")
    with pytest.raises(InputError, match=r"not the model that the swarm serves.*weights differ"):
        DistributedModelForCausalLM.from_pretrained(tmp_path / "tuned", swarm=serving.invite)
    with pytest.raises(InputError, match="its model_type is 'qwen2'"):
        DistributedModelForCausalLM.from_pretrained(save_tiny_model(tmp_path / "qwen", "qwen2"), swarm=serving.invite)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s, m: m(**prompts(), output_attentions=True), "output_attentions cannot be honoured"),
        (lambda s, m: m(**prompts(), is_causal=False), "is_causal cannot be honoured"),
        (lambda s, m: m(prompts()["input_ids"], torch.ones(2, 1, 9, 9)), r"attention_mask must be \[2, 9\]"),
        (lambda s, m: m(**prompts(1, 65)), "65 tokens are beyond the model's context of 64"),
        (lambda s, m: m(torch.zeros(1, 0, dtype=torch.long)), "a token at least"),
        (lambda s, m: m(inputs_embeds=torch.full((1, 2, 32), torch.nan)), "not finite"),
        (lambda s, m: m.generate(**prompts(), cache_implementation="static"), "StaticCache cannot live on the workers"),
        (lambda s, m: m.generate(**prompts(1), assistant_early_exit=2), "assistant_early_exit cannot be honoured"),
        (lambda s, m: m.save_pretrained(s.folder / "nothing"), "nothing to save"),
        (lambda s, m: s.model(load_in_8bit=True), "load_in_8bit cannot be honoured"),
        (lambda s, m: s.model(dtype="int8"), "floating-point"),
        (lambda s, m: s.model(blocked_workers="w-1"), "lists of ids"),
        (lambda s, m: DistributedModelForCausalLM.from_pretrained(s.name), "SWARM_INVITE"),
        (lambda s, m: DistributedModelForCausalLM.from_pretrained(s.name, swarm=s.invite[:60]), "not a whole invite"),
        (lambda s, m: DistributedModelForCausalLM.from_pretrained(s.name, swarm=s.join), "needs the `connect` invite"),
    ],
)
def test_what_cannot_be_honoured_raises(serving, model, call, message):
    with pytest.raises(InputError, match=message):
        call(serving, model)


def test_importing_swarm_loads_neither_torch_nor_ray():
    code = "import swarm, sys; print({'torch', 'ray'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"
