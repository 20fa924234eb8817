"""/v1/embeddings against sentence-transformers, for a decoder that was saved with no LM head."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors import safe_open
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from transformers import AutoModel

from swarm.settings import ApiSettings
from swarm.web.api.deployment import Deployment
from tests.serving.test_openai import TOKENIZER, save_model
from tests.support.byte_tokenizer import byte_tokenizer
from tests.support.front_ends import Api, front_end_for
from tests.support.serving_swarm import Serving

pytestmark = pytest.mark.slow
TEXTS = ["a", "Grüß Gott", "a longer text, which takes several pages of the cache " * 3]
HIDDEN = 32


def save_embedder(decoder, folder, *after, **options):
    SentenceTransformer(modules=[modules.Transformer(str(decoder)), *after], device="cpu", **options).save(
        str(folder), create_model_card=False
    )
    return folder


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("embeddings")
    whole = save_model(folder / "whole", "qwen3", tie_word_embeddings=False)
    AutoModel.from_pretrained(whole, dtype=torch.float32).save_pretrained(folder / "decoder")
    tokenizer = byte_tokenizer(template=None)
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.save_pretrained(folder / "decoder")
    return folder / "decoder"


@pytest.fixture(scope="module")
def name(decoder):
    after = modules.Pooling(HIDDEN, "lasttoken"), modules.Normalize()
    folder = save_embedder(decoder, decoder.with_name("model"), *after, prompts={"query": "Find: "})
    with safe_open(folder / "model.safetensors", "pt") as stored:
        assert not [key for key in list(stored.keys()) if key.startswith(("model.", "lm_head"))]
    return folder


@pytest.fixture(scope="module")
def serving(name, tmp_path_factory):
    with Serving(name, tmp_path_factory.mktemp("state"), api={"max_requests": 16}) as serving:
        yield serving


@pytest.fixture
def api(serving):
    return Api.of(serving.events.wait("listening"))


def embed(api, texts=TEXTS, **options):
    return np.array(
        [item.embedding for item in api.client.embeddings.create(model="model", input=texts, **options).data]
    )


def reference(folder, texts=TEXTS, **options):
    return SentenceTransformer(str(folder), device="cpu").encode(texts, batch_size=1, **options)


def assert_same(actual, wanted):
    np.testing.assert_allclose(actual, wanted, atol=1e-4 * np.abs(wanted).max())


def test_embeddings_are_those_of_sentence_transformers(api, name):
    wanted = reference(name)
    assert_same(embed(api), wanted)
    assert_same(embed(api, encoding_format="float"), wanted)
    assert_same(embed(api, [TOKENIZER.encode(text) for text in TEXTS]), wanted)
    assert_same(embed(api, extra_body={"prompt_name": "query"}), reference(name, prompt_name="query"))
    assert_same(embed(api, dimensions=8), reference(name, truncate_dim=8, normalize_embeddings=True))
    usage = api.client.embeddings.create(model="model", input="four").usage
    assert usage.prompt_tokens == usage.total_tokens == 4


def test_more_inputs_than_may_run_at_once_come_back_in_order(api, name):
    texts = [f"text {number}" for number in range(40)]
    assert_same(embed(api, texts), reference(name, texts))


@pytest.mark.parametrize("mode", ["mean", "weightedmean", "max", "cls", "mean_sqrt_len_tokens"])
def test_the_models_own_files_choose_the_pooling(serving, decoder, tmp_path, mode):
    prompts = {"prompts": {"passage": "Text: "}, "default_prompt_name": "passage"}
    folder = save_embedder(decoder, tmp_path / "model", modules.Pooling(HIDDEN, mode), **prompts)
    with front_end_for(serving, folder) as api:
        for _ in range(2):  # The second time, workers have the texts' pages.
            assert_same(embed(api), reference(folder))


@pytest.mark.parametrize("files", ["older", "none", "chat template"])
def test_other_kinds_of_folder_pool_as_in_sentence_transformers(serving, decoder, name, tmp_path, files):
    folder = shutil.copytree(name if files == "older" else decoder, tmp_path / "model")
    if files == "older":
        flags = {"word_embedding_dimension": HIDDEN, "pooling_mode_weightedmean_tokens": True}
        (folder / "1_Pooling" / "config.json").write_text(json.dumps(flags | {"pooling_mode_mean_tokens": False}))
    if files == "chat template":
        (folder / "chat_template.jinja").write_text(TOKENIZER.chat_template)
    with front_end_for(serving, folder) as api:
        assert_same(embed(api), reference(folder))


def test_a_front_end_with_only_an_invite_gets_the_pooling_files(serving, name):
    apart = Deployment.from_invite(serving.invite, ApiSettings(), torch.device("cpu"), print)
    pooling = apart.models["model"].prompter.pooling
    assert pooling == serving.deployment.models["model"].prompter.pooling and pooling.normalizes


def test_what_would_give_other_vectors_is_refused(api, serving, decoder, tmp_path):
    def refusal(api, path="/v1/embeddings", **fields):
        answer = api.call(path, {"model": "model"} | fields)
        assert answer.status == 400
        return answer.json["error"]["message"]

    assert "no LM head" in refusal(api, "/v1/completions", prompt="a")
    assert "empty" in refusal(api, input=["a", ""])
    assert "2048" in refusal(api, input=["a"] * 2049)
    assert "maximum context length is 512" in refusal(api, input="a" * 513)
    assert f"have {HIDDEN}" in refusal(api, input="a", dimensions=HIDDEN + 1)
    assert "query" in refusal(api, input="a", prompt_name="other")
    folder = save_embedder(decoder, tmp_path / "model", modules.Pooling(HIDDEN), modules.Dense(HIDDEN, 8))
    with front_end_for(serving, folder) as with_dense:
        assert "Dense" in refusal(with_dense, input="a")
