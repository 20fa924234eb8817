"""The front end's own handling of tokens, against the tokenizers themselves."""

import pickle
import random

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from swarm.model.ops import sampling_batch
from swarm.web.api import prompter
from swarm.web.api.pooling import Pooling
from swarm.web.api.prompter import PlainTokenizer, Prompter
from swarm.web.openai import protocol

WORDS = ["the", "theme", "Grüße", "😀", "日本語", " ", "   ", "\n", "1234", "\N{REPLACEMENT CHARACTER}", "<eos>"]


def random_text(rng, words):
    return "".join(rng.choice(WORDS) + rng.choice(["", " "]) for _ in range(words))


def byte_level():
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=280, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    core.train_from_iterator([random_text(random.Random(0), 500)], trainer)
    return core


def byte_fallback():
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁athem", "▁t", "he", "▁the"]
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he")]
    core = Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, merges, byte_fallback=True))
    core.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    core.decoder = decoders.Sequence(steps)
    return core


@pytest.fixture(scope="module", params=[byte_level, byte_fallback])
def tokenizer(request):
    return PreTrainedTokenizerFast(tokenizer_object=request.param(), eos_token="<eos>")


def prompter_of(tokenizer):
    """A copy, as a helper process has."""
    return pickle.loads(pickle.dumps(Prompter(PlainTokenizer(tokenizer), len(tokenizer), 100, (), {}, Pooling())))


def test_the_bytes_of_a_texts_tokens_are_the_texts(tokenizer):
    model = prompter_of(tokenizer)
    rng = random.Random(1)
    for _ in range(100):
        text = random_text(rng, 10)
        ids = model.encode(text, "prompt", add_special_tokens=True)
        assert ids == tokenizer.encode(text)
        assert b"".join(model.tokens[id].data for id in ids) == text.encode()
    assert any(token.is_partial for token in model.tokens.values())
    assert model.tokens[len(tokenizer) + 5].data == b""  # A model may have more rows than its tokenizer has tokens.


def test_counting_in_pieces_refuses_no_text_that_fits_and_stops_early(tokenizer, monkeypatch):
    monkeypatch.setattr(prompter, "_PIECE_CHARACTERS", 256)
    monkeypatch.setattr(prompter, "_USUAL_CHARACTERS_PER_TOKEN", 0)
    model = prompter_of(tokenizer)
    rng = random.Random(2)
    for _ in range(30):
        text = random_text(rng, rng.randrange(100, 1500))
        ids = tokenizer.encode(text)
        assert model.encode_within(len(ids), text, "prompt", True) == ids
    lengths = []
    encode = model.tokenizer.encode
    monkeypatch.setattr(model.tokenizer, "encode", lambda text, *rest: lengths.append(len(text)) or encode(text, *rest))
    assert model.encode_within(1000, random_text(rng, 50_000), "prompt", True) is None
    assert 0 < sum(lengths) < 5000


def test_requests_may_ask_for_as_many_alternatives_as_the_sampler_gives():
    assert protocol.MAX_ALTERNATIVES == sampling_batch.MAX_ALTERNATIVES
