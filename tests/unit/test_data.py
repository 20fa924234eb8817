import gzip
import itertools
import json
import math
import random

import fsspec
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from swarm.data import formats
from swarm.data.files import find_files
from swarm.data.formats import FileRange, read_entries
from swarm.data.held_out import held_out
from swarm.data.rows import RowReader
from swarm.data.tokenization import Encoder
from swarm.errors import InputError
from tests.support.byte_tokenizer import CHATML, VOCABULARY, byte_tokenizer
from tests.support.data_files import (
    BOM,
    ROWS,
    SAVINGS,
    TOKENIZER,
    as_csv,
    as_jsonl,
    as_parquet,
    corpus,
    numbered_files,
    take,
    write,
)

CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Say yes"},
    {"role": "assistant", "content": "yes"},
    {"role": "user", "content": "Again"},
    {"role": "assistant", "content": " yes, again "},
]


@pytest.mark.parametrize("name", SAVINGS)
def test_every_way_of_saving_gives_the_same_batches(tmp_path, name):
    clean = corpus(write(tmp_path, "clean.jsonl", as_jsonl(ROWS)))
    saved = corpus(write(tmp_path, name, SAVINGS[name](ROWS)))
    assert take(saved) == take(clean)
    assert saved.fingerprint == clean.fingerprint


@pytest.mark.parametrize("name", SAVINGS)
def test_every_reader_resumes_after_any_row(tmp_path, name):
    file_range = FileRange(*find_files([str(write(tmp_path, name, SAVINGS[name](ROWS[:16])))], "data.path"))
    entries = list(read_entries(file_range))
    assert len(entries) == 16
    for index, entry in enumerate(entries):
        assert list(read_entries(file_range, entry.after)) == entries[index + 1 :]


def test_text_is_packed_into_full_sequences(tmp_path):
    sequences = [
        ids for batch in take(corpus(write(tmp_path, "a.jsonl", as_jsonl(ROWS)), seed=None)) for ids, _ in batch
    ]
    assert {len(ids) for ids in sequences} == {16}
    assert "".join(row["text"] + "<eos>" for row in ROWS).startswith(TOKENIZER.decode([*itertools.chain(*sequences)]))


def test_plain_text_is_one_document_however_it_is_saved(tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "PASSAGE", 50)
    text = "First line\n\nSecond ☃ paragraph.\n" * 20 + "End"
    clean = write(tmp_path, "a.txt", text.encode())
    windows = write(tmp_path, "b.txt", BOM + (text + "\n\n").replace("\n", "\r\n").encode())
    old_mac = write(tmp_path, "c.txt", text.replace("\n", "\r").encode())
    assert take(corpus(windows)) == take(corpus(old_mac)) == take(corpus(clean))
    (((ids, _),),) = take(corpus(clean, None, len(text.encode()) + 1), steps=1, size=1)
    assert TOKENIZER.decode(ids) == text + "<eos>"


@given(st.text("ab ☃é\n", min_size=1, max_size=900), st.integers(1, 9))
@settings(max_examples=60, derandomize=True, deadline=None, database=None)
def test_ranges_of_text_lose_and_repeat_nothing(text, count):
    text = f"<{text}>"
    fsspec.filesystem("memory").pipe_file("/ranges/a.txt", text.encode())
    (file,) = find_files(["memory://ranges/a.txt"], "data.path")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(formats, "PASSAGE", 16)
        passages = [entry.value.text for n in range(count) for entry in read_entries(FileRange(file, n, count))]
    assert "".join(passages).split() == text.split()


def targets(source, tokenizer=TOKENIZER):
    """The text of the first sequence, and of each run of targets in it."""
    (((ids, labels),),) = take(source, 1, 1)
    runs = itertools.groupby(labels, lambda label: label != -100)
    return tokenizer.decode(ids), [tokenizer.decode(list(run)) for is_target, run in runs if is_target]


TEMPLATES = {
    "no markers": (CHATML, ["yes<|end|>", "yes, again<|end|>"]),
    "markers": (
        "{% for m in messages %}{{ m.role }}:{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|end|>"
        "{% endgeneration %}{% else %}{{ m.content }}{% endif %}\n{% endfor %}",
        ["yes<|end|>", " yes, again <|end|>"],
    ),
    "the last turn differs": (
        "{% for m in messages %}<|start|>{% if loop.last %}<think></think>{% endif %}"
        "{{ m.content }}<|end|>{% endfor %}",
        ["yes<|end|>", "<think></think> yes, again <|end|>"],
    ),
    "a space before the end": (
        "{% for m in messages %}{{ '[%s]' % m.content if m.role != 'assistant' else m.content + ' <eos>' }}"
        "{% endfor %}",
        ["yes <eos>", " yes, again  <eos>"],
    ),
    "written for another tokenizer": (CHATML.replace("<|end|>", "[done]"), ["yes[done]", "yes, again[done]"]),
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_only_the_assistant_and_its_end_of_turn_are_targets(tmp_path, name):
    template, expected = TEMPLATES[name]
    tokenizer = byte_tokenizer(template)
    source = corpus(write(tmp_path, "a.jsonl", as_jsonl([{"messages": CHAT}])), seq_len=200, tokenizer=tokenizer)
    assert targets(source) == (tokenizer.apply_chat_template(CHAT, tokenize=False), expected)


@pytest.mark.slow
def test_a_real_template(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    path = write(tmp_path, "a.jsonl", as_jsonl([{"messages": CHAT[1:]}]))
    source = corpus(path, seq_len=200, tokenizer=tokenizer, vocabulary=len(tokenizer))
    assert targets(source, tokenizer)[1] == ["yes<|im_end|>", " yes, again <|im_end|>"]
    assert take(source, 1, 1)[0][0][0] == tokenizer.apply_chat_template(CHAT[1:])["input_ids"]


def test_from_and_value_turns_and_chats_in_tables(tmp_path):
    names = {"system": "system", "user": "human", "assistant": "gpt"}
    turns = [{"from": names[turn["role"]], "value": turn["content"]} for turn in CHAT]
    expected = take(corpus(write(tmp_path, "a.jsonl", as_jsonl([{"messages": CHAT}])), seq_len=200))
    assert take(corpus(write(tmp_path, "b.parquet", as_parquet([{"conversations": turns}])), seq_len=200)) == expected
    assert take(corpus(write(tmp_path, "c.csv", as_csv([{"Messages": json.dumps(CHAT)}])), seq_len=200)) == expected


def test_a_template_gets_the_runs_date(tmp_path):
    tokenizer = byte_tokenizer("{{ strftime_now('%Y-%m-%d') }}" + CHATML)
    path = write(tmp_path, "a.jsonl", as_jsonl([{"messages": CHAT}]))
    assert targets(corpus(path, seq_len=200, tokenizer=tokenizer))[0].startswith("2020-02-03")


def test_mapped_prompts_and_completions(tmp_path):
    path = write(tmp_path, "a.jsonl", as_jsonl([{"Question": "6*7=", "answer": 42, "text": "not this"}]))
    columns = {"prompt": "question", "completion": "Answer"}
    assert targets(corpus(path, columns=columns)) == ("6*7=42<eos>", ["42<eos>"])
    assert targets(corpus(path, seq_len=99, columns=columns, as_chat=True))[1] == ["42<|end|>"]


def test_ids_keep_their_order_and_wrap_around(tmp_path):
    rows = [{"input_ids": [n, n + 1], "labels": [-100, n + 1 if n else -100]} for n in range(5)]
    source = corpus(write(tmp_path, "a.jsonl", as_jsonl(rows)), seed=None, tokenizer=None)
    assert [[ids[0] for ids, _ in batch] for batch in take(source, 3, 3)] == [[0, 1, 2], [3, 4, 0], [1, 2, 3]]
    assert math.ceil(2 * source.sequences / 3) == 4


def test_saved_padding_is_dropped(tmp_path):
    rows = [{"input_ids": [0, 5, 6, 0], "attention_mask": [0, 1, 1, 0]}]
    assert take(corpus(write(tmp_path, "a.parquet", as_parquet(rows))), 1, 1) == [[([5, 6], [5, 6])]]


def test_other_parquet_columns_are_not_read(tmp_path):
    table = pyarrow.table({"at": pyarrow.array([1], pyarrow.timestamp("ns")), "input_ids": [[1, 2]]})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    assert take(corpus(tmp_path / "a.parquet"), 1, 1) == [[([1, 2], [1, 2])]]


def test_a_folder_is_searched_through_links_and_says_what_it_passes_over(tmp_path):
    for name in ("here/license_texts.jsonl", "here/LICENSE.txt", "here/b.jsonl.zip", "there/c.csv"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "here/link").symlink_to(tmp_path / "there")
    notices = []
    files = find_files([str(tmp_path / "here")], "data.path", notices.append)
    assert [file.path.rpartition("/")[2] for file in files] == ["license_texts.jsonl", "c.csv"]
    assert len(notices) == 1 and "b.jsonl.zip" in notices[0]


def test_truncated_and_skipped_rows_are_counted_once(tmp_path):
    rows = [
        {"prompt": "a", "completion": "b"},
        {"prompt": "a", "completion": "b" * 20},
        {"prompt": "a" * 20, "completion": "b"},
    ]
    *_, last = itertools.islice(corpus(write(tmp_path, "a.jsonl", as_jsonl(rows))).batches(2), 4)
    assert (last.truncated, last.skipped) == (2, 1)


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("seed", [None, 7])
def test_each_epoch_has_every_row_once_and_a_cursor_resumes_anywhere(tmp_path, request, is_large, seed):
    if is_large:
        request.getfixturevalue("large")
    numbered_files(tmp_path)
    source = corpus(tmp_path, seed)
    taken = take(source, 100, 20)
    rows = [tuple(ids) for batch in taken for ids, _ in batch]
    everything = list(itertools.product(range(5), range(200)))
    assert sorted(rows[:1000]) == sorted(rows[1000:]) == everything
    if seed is None:
        assert rows[:1000] == everything
    else:
        assert rows[:1000] != rows[1000:] and len({file for file, _ in rows[:40]}) >= 3
        assert take(corpus(tmp_path, seed + 1), 1, 20) != taken[:1]
    cursors = [batch.cursor for batch in itertools.islice(source.batches(20), 97)]
    for step in [49, *random.Random(0).sample(range(97), 8)]:
        assert take(corpus(tmp_path, seed), 3, 20, cursors[step]) == taken[step + 1 : step + 4]
    assert math.ceil(source.sequences / 20) == 50


def test_a_large_corpus_skips_later_bad_rows_up_to_the_limit(tmp_path, large):
    good = as_jsonl([{"input_ids": [1, 2]}] * 100)
    path = write(tmp_path, "a.jsonl", good + b"{oops\n" * 3 + good)
    seen = list(itertools.islice(corpus(path, None).batches(10), 40))
    assert seen[-1].skipped == 3
    assert next(problem for batch in seen for problem in batch.problems).startswith(f"{path}, line 101: invalid JSON")
    with pytest.raises(InputError, match=r"more than 2 bad rows.*line 103"):
        take(corpus(path, None, max_bad=2), 40, 10)


def test_held_out_text_keeps_its_tail_and_stops_at_the_limit(tmp_path):
    (file,) = find_files([str(write(tmp_path, "a.txt", b"x" * 40))], "eval.path")
    rows = [row for row, _ in RowReader({}, VOCABULARY).read(FileRange(file))]
    arguments = rows, Encoder(TOKENIZER, 16, VOCABULARY, None)
    batch, is_whole = held_out(*arguments, 5, "eval.path")
    assert ([len(example.ids) for example in batch.examples], is_whole) == ([16, 16, 9], True)
    assert held_out(*arguments, 2, "eval.path")[1] is False


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"text": \n', r"a\.jsonl, line 3: invalid JSON"),
        ("a.jsonl", b'{"question": "a"}', r"line 1: it needs .* but has 'question'; data\.columns"),
        ("a.jsonl", b'{"text": null}', r"'text' \(null\)"),
        ("a.jsonl", b'{"text": "\\ud83d"}', "half of a surrogate pair"),
        ("a.jsonl", b"[1, 2]", "must be an object"),
        ("a.jsonl", b'{"input_ids": [1, 259]}', "259, outside the model's vocabulary of 259"),
        ("a.jsonl", b'{"input_ids": [1, 2], "labels": [-1, 2]}', "labels has -1"),
        ("a.jsonl", b'{"input_ids": [1, 2], "labels": [2]}', "1 labels for 2"),
        ("a.jsonl", b'{"input_ids": [1, 2.5]}', "whole numbers"),
        ("a.jsonl", b'{"input_ids": [1, 2], "labels": [1, -100]}', "no target tokens"),
        ("a.jsonl", b'{"messages": [{"role": "user", "content": "hi"}]}', "no target tokens"),
        ("a.jsonl", b'{"messages": ["hi"]}', "a turn needs role and content"),
        ("a.jsonl", b"", "hold no rows"),
        ("a.json", b'[{"text": "a"}, {"text": }]', "row 2: invalid JSON"),
        ("a.json", b'[{"text": "a"},', "cut short"),
        ("a.csv", b"id,text\n1,a\n2,b,c\n", "line 3: 3 cells under 2"),
        ("a.csv", b'text\n"never closed\nmore\n', "line 2: unbalanced quotes"),
        ("a.tsv", b'text\tn\n"It began\t1\nand ended"\t2\n', "line 2: a quote that opens here"),
        ("a.parquet", as_parquet([{"question": "a"}]), "row 1: it needs .* but has 'question'"),
        ("a.json", b'{"text": "a"}\n{"text"\n', "line 2: invalid JSON"),
        ("a.csv", b"text,Text\na,b\n", "given twice"),
        ("a.csv", "text\nhi\n".encode("utf-16"), "not UTF-8"),
        ("a.txt", "ok\ncafé au lait".encode("latin-1"), "line 2: not UTF-8"),
        ("a.txt", b"short", "do not fill one sequence of 16"),
        ("a.parquet", b"not parquet", r"cannot read .*a\.parquet"),
        ("a.jsonl.gz", gzip.compress(as_jsonl(ROWS))[:-30], r"cannot read .*a\.jsonl\.gz"),
        ("a.xlsx", b"", "cannot tell the format"),
    ],
)
def test_bad_data_is_refused_with_its_place(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        corpus(write(tmp_path, name, content))


def test_what_the_model_lacks_is_named(tmp_path):
    path = write(tmp_path, "a.jsonl", as_jsonl([{"messages": CHAT}]))
    with pytest.raises(InputError, match=r"data\.chat_template"):
        corpus(path, tokenizer=byte_tokenizer(None))
    with pytest.raises(InputError, match="no tokenizer"):
        corpus(path, tokenizer=None)
    with pytest.raises(InputError, match="line 1: the tokenizer gives id"):
        corpus(path, vocabulary=100)
    with pytest.raises(InputError, match=r"data\.path: .*no such file"):
        corpus(tmp_path / "*.csv")
