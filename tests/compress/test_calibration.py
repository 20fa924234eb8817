"""Which tokens `swarm compress` calibrates on, and which it scores."""

import json

import pytest
import torch

from swarm.compress.calibration import read_tokens
from swarm.compress.options import CompressOptions
from swarm.compress.source import Source
from swarm.data.corpus import Corpus
from swarm.errors import InputError
from tests.support.byte_tokenizer import VOCABULARY, byte_tokenizer
from tests.support.compression import SEQ_LEN, random_rows, save_model, write_rows, write_text_rows


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    name = save_model(tmp_path_factory.mktemp("model"), vocab_size=VOCABULARY, max_position_embeddings=256)
    byte_tokenizer().save_pretrained(name)
    return Source(name, "main", print)


def read(source, data, notices=None, **options):
    chosen = CompressOptions([str(data)], **{"seq_len": SEQ_LEN, "quantize": "int8"} | options)
    return read_tokens(
        source.files, source.shape.meta_model, chosen, None, print if notices is None else notices.append
    )


def passages(sequences):
    return {tuple(passage) for passage in sequences.unfold(1, 32, 1).flatten(0, 1).tolist()}


def test_calibration_and_held_out_tokens_never_share_a_row(tmp_path, model):
    notices = []
    rows = random_rows(10, 0)
    tokens = read(model, write_rows(tmp_path / "twice.jsonl", torch.cat([rows, rows])), notices)
    assert sorted(torch.cat(tokens).tolist()) == sorted(rows.tolist())
    assert "of the 16 samples to score" in notices[-2]
    assert f"fills only {len(tokens.calibration)} of the 128 samples" in notices[-1]
    tokens = read(model, str(tmp_path / "twice.jsonl"), eval_data=[write_rows(tmp_path / "some.jsonl", rows[:3])])
    assert sorted(tokens.calibration.tolist()) == sorted(rows[3:].tolist())
    with pytest.raises(InputError, match="too little calibration data"):
        read(model, write_rows(tmp_path / "one.jsonl", rows[:1]))
    other_column = write_text_rows(tmp_path / "other.jsonl", 50, "remark")
    with pytest.raises(InputError, match="--data-option columns"):
        read(model, other_column)
    tokens = read(model, other_column, data_option=["columns.text=remark"], samples=4, eval_samples=2)
    assert [len(ids) for ids in tokens] == [4, 2] and " says " in byte_tokenizer().decode(tokens.held_out[0])
    with pytest.raises(InputError, match="longer than the model's context"):
        read(model, other_column, seq_len=257)


def test_held_out_text_at_another_offset_is_not_calibrated_on(tmp_path, model):
    text = " ".join(str(number**3) for number in range(1000))
    (tmp_path / "all.txt").write_text(text)
    (tmp_path / "part.txt").write_text(text[1000:1640])
    notices = []
    tokens = read(model, tmp_path / "all.txt", notices, eval_data=[str(tmp_path / "part.txt")], seq_len=128)
    assert not passages(tokens.calibration) & passages(tokens.held_out)
    assert len(tokens.calibration) == len(text) // 128 - 5
    assert any(notice.startswith("5 sequence(s) of --data share a passage") for notice in notices)


@pytest.mark.parametrize(("form", "eval_samples"), [("chats", 1), ("chats", 4), ("ids", 4)])
def test_a_system_prompt_that_every_row_has_leaves_none_out(tmp_path, model, form, eval_samples):
    system = "You are a careful assistant, and you answer in very few words. " * 2
    rows = []
    for number in range(40):
        turns = {"system": system, "user": f"Cube {number}.", "assistant": f"{number**3}" * 20}
        rows.append({"messages": [{"role": role, "content": text} for role, text in turns.items()]})
        if form == "ids":
            rows[-1] = {"input_ids": byte_tokenizer()(f"{system}Cube {number}. {number**3}")["input_ids"]}
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    notices = []
    tokens = read(model, tmp_path / "rows.jsonl", notices, seq_len=256, samples=12, eval_samples=eval_samples)
    assert len(tokens.calibration) == 12 and not any("left out" in notice for notice in notices)


def test_an_overestimated_corpus_is_read_only_once(tmp_path, model, monkeypatch):
    """A second epoch would pack the same rows at other offsets."""
    path = write_text_rows(tmp_path / "rows.jsonl", 50)
    exact = read(model, path, eval_samples=1)
    monkeypatch.setattr(Corpus, "scale", lambda *_: 3)
    assert torch.equal(read(model, path, eval_samples=1).calibration, exact.calibration)


def test_eval_data_takes_a_subset_and_a_split(tmp_path, model):
    files = [f"{subset}/{split}" for subset in ("en", "fr") for split in ("train", "validation", "test")]
    rows = {file: random_rows(1, seed) for seed, file in enumerate(files)}
    for file in files:
        (tmp_path / "set" / file).parent.mkdir(parents=True, exist_ok=True)
        write_rows(tmp_path / "set" / f"{file}.jsonl", rows[file])
    configs = [{"config_name": subset, "data_dir": subset} for subset in ("en", "fr")]
    (tmp_path / "set" / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    folder = str(tmp_path / "set")
    for eval_data, options, scored in (
        (folder, [], "fr/validation"),
        (folder, ["eval.split=test", "eval.subset=en"], "en/test"),
        (f"{folder}/en/train.jsonl", [], "en/train"),
    ):
        tokens = read(model, folder, eval_data=[eval_data], data_option=["subset=fr", "split=train", *options])
        assert torch.equal(tokens.calibration, rows["fr/train"]) and torch.equal(tokens.held_out, rows[scored])
    with pytest.raises(InputError, match=r"--data-option eval\.subset must name"):
        read(model, f"{folder}/en/train.jsonl", eval_data=[folder])
    with pytest.raises(InputError, match=r"^--data-option eval\.split needs --eval-data"):
        read(model, folder, data_option=["eval.split=test"])
