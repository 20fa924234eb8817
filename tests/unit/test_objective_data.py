"""The rows of each objective, its settings, and the trial of a user's loss."""

import json
import random
import re

import numpy as np
import pytest
import torch

from swarm.cli.data import show_data
from swarm.coordinator.events import Reporter
from swarm.coordinator.training.loss_preflight import try_loss
from swarm.coordinator.training.preflight import RunInputs
from swarm.data.batches import Batch
from swarm.data.example import Example
from swarm.data.preferences import IDENTICAL, MADE_IDENTICAL, mismatched
from swarm.errors import InputError
from swarm.model.losses.registry import make_loss
from swarm.model.training import head
from swarm.scheduling import decisions as out
from swarm.settings import parse_settings
from swarm.terminal.display import display
from swarm.web.prometheus import PrometheusCollector
from swarm.web.run_summary import RunSummary
from swarm.web.trackers import _scalars
from swarm.wire import swarm_pb2 as pb
from swarm.wire.capabilities import MissingCapability, settings_for
from swarm.wire.named_tensors import encode_named
from tests.support.byte_tokenizer import VOCABULARY, byte_tokenizer
from tests.support.chats import WITH_TOOLS, assistant, shown, tool, user
from tests.support.data_files import as_csv, as_jsonl, as_parquet, write
from tests.support.engines import engine_of
from tests.support.reference_trainer import make_settings
from tests.support.tiny_models import save_tiny_model

TOKENIZER = byte_tokenizer(WITH_TOOLS)
ASKED = "<|start|>user\nq<|end|>\n<|start|>assistant\n"
CHAT_PAIR = [ASKED + "⟦yes<|end|>⟧\n", ASKED + "⟦no<|end|>⟧\n"]
TEXT_PAIR = ["q⟦ yes<eos>⟧", "q⟦ no<eos>⟧"]
PAIR = {"prompt": "q", "chosen": " yes", "rejected": " no"}
TAUGHT = {"prompt": "q", "completion": "a", "teacher_ids": [[1, 2], [3]], "teacher_log_probs": [[-1, -2], [-0.5]]}
LOSSES = "tests.support.user_losses"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = save_tiny_model(tmp_path_factory.mktemp("model"), vocab_size=VOCABULARY, max_position_embeddings=512)
    TOKENIZER.save_pretrained(folder)
    return folder


@pytest.fixture
def settings_of(model, tmp_path):
    def make(objective, rows, save=as_jsonl, name="a.jsonl", **data):
        data = {"path": str(write(tmp_path, name, save(rows))), "shuffle": False, **data}
        return {"model": model, "objective": objective, "data": data, "steps": 1, "output": str(tmp_path / "out")}

    return make


@pytest.fixture
def read(settings_of):
    """Returns the first epoch as one batch, and its totals."""

    def read_rows(*arguments, **options):
        mixture = RunInputs(parse_settings(settings_of(*arguments, **options)), print).open_data().corpus
        totals = mixture.sources[0].corpus.sample
        return next(mixture.batches(totals.sequences)), totals

    return read_rows


def texts(batch):
    return [shown(sequence, TOKENIZER) for sequence in batch.sequences]


def said(role, text):
    return {"from": role, "value": text}


WHOLE = {"chosen": [user("q"), assistant("yes")], "rejected": [user("q"), assistant("no")]}
PAIRS = {
    "TRL's text": (PAIR, TEXT_PAIR),
    "TRL's chat": ({"prompt": [user("q")], "chosen": [assistant("yes")], "rejected": [assistant("no")]}, CHAT_PAIR),
    "TRL's implicit chat": (WHOLE, CHAT_PAIR),
    "UltraFeedback": (WHOLE | {"prompt": "q"}, CHAT_PAIR),
    "HH-RLHF": ({"chosen": "q: not so", "rejected": "q: now"}, ["q:⟦ not so<eos>⟧", "q:⟦ now<eos>⟧"]),
    "Alpaca": ({"instruction": "q", "input": "", "chosen": "yes", "rejected": "no"}, CHAT_PAIR),
    "older Alpaca": ({"instruction": "q", "output": ["yes", "no"]}, CHAT_PAIR),
    "Orca": ({"system": "", "question": "q", "chosen": "yes", "rejected": "no"}, CHAT_PAIR),
    "ShareGPT": (
        {"conversations": [said("human", "q")], "chosen": said("gpt", "yes"), "rejected": said("gpt", "no")},
        CHAT_PAIR,
    ),
    "OpenAI": (
        {
            "input": {"messages": [user("q")], "tools": [], "parallel_tool_calls": True},
            "preferred_output": [assistant("yes")],
            "non_preferred_output": [assistant("no")],
        },
        CHAT_PAIR,
    ),
    "ids": ({"prompt_ids": [64], "chosen_ids": [65], "rejected_ids": [66, 67]}, ["a⟦b⟧", "a⟦cd⟧"]),
}


def as_table(rows):
    return as_csv([{key: cell if isinstance(cell, str) else json.dumps(cell) for key, cell in rows[0].items()}])


@pytest.mark.parametrize("name", PAIRS)
def test_pairs_in_each_form_and_file_format(read, name):
    row, expected = PAIRS[name]
    formats = [(as_jsonl, "a.jsonl"), (as_parquet, "a.parquet"), (as_table, "a.csv")]
    for save, file in formats[: 2 if name == "older Alpaca" else 3]:
        batch, totals = read("dpo", [row], save, file)
        assert len(batch.examples) == 1 and texts(batch) == expected, file
        assert not totals.warnings and not totals.ignored_columns, file
    batch, _ = read("kto", [row])
    assert [example.per_sequence["desirable"] for example in batch.examples] == [True, False]
    assert texts(batch) == expected


def test_only_the_answers_of_a_longer_conversation_are_targets_and_tools_are_kept(read):
    earlier = [user("p"), assistant("r"), user("q")]
    request = {"messages": earlier, "tools": [tool("f")]}
    rows = [
        {"chosen": [*earlier, assistant("yes")], "rejected": [*earlier, assistant("no")]},
        {"input": request, "preferred_output": [assistant("yes")], "non_preferred_output": [assistant("no")]},
    ]
    shown_rows = texts(read("dpo", rows)[0])
    assert [re.findall("⟦(.*?)<", text) for text in shown_rows] == [["yes"], ["no"]] * 2
    assert ["Runs f" in text for text in shown_rows] == [False, False, True, True]


def test_columns_and_a_template_name_a_pairs_parts(read):
    row = {"topic": "q", "good": " yes", "bad": " no"}
    columns = {"chosen": "good", "rejected": "bad"}
    assert texts(read("dpo", [row], columns=columns | {"prompt": "topic"})[0]) == TEXT_PAIR
    assert texts(read("dpo", [row], columns=columns, prompt_template="{topic}")[0]) == TEXT_PAIR


def test_labelled_answers_in_each_form(read):
    rows = [
        {"prompt": "q", "completion": " yes", "label": True},
        {"prompt": [user("q")], "completion": [assistant("no")], "label": 0},
        {"instruction": "q", "output": "yes", "kto_tag": "True"},
        {"messages": [user("p"), assistant("r"), user("q"), assistant("no")], "label": False},
    ]
    batch, totals = read("kto", rows)
    assert texts(batch)[:3] == [TEXT_PAIR[0], *reversed(CHAT_PAIR)] and texts(batch)[3].count("⟦") == 1
    assert [example.per_sequence["desirable"] for example in batch.examples] == [True, False, True, False]
    assert totals.desirable == 2


@pytest.mark.parametrize(
    ("prompts", "partners"),
    [("abc", [2, 0, 1]), ("aabbcc", [4, 5, 0, 1, 2, 3]), ("aaab", [3, 3, 3, 2]), ("aaa", [2, 0, 1])],
)
def test_ktos_mismatched_answers_are_those_of_other_prompts(prompts, partners):
    examples = [Example(np.array([ord(prompt), n]), np.array([-100, n])) for n, prompt in enumerate(prompts)]
    expected = [[ord(prompt), partner] for prompt, partner in zip(prompts, partners, strict=True)]
    assert [sequence.ids.tolist() for sequence in mismatched(examples, 8)] == expected


def test_pairs_that_truncation_makes_identical_are_counted(read):
    rows = [
        PAIR,
        PAIR | {"chosen": " a long yes", "rejected": " a long no"},
        PAIR | {"prompt": "a long question"},
        PAIR | {"rejected": " yes"},
    ]
    batch, totals = read("dpo", rows, seq_len=8)
    assert totals.warnings == {MADE_IDENTICAL: 2, IDENTICAL: 1} and batch.warnings == totals.warnings
    assert (totals.truncated, totals.skipped, len(batch.examples)) == (2, 1, 3)


def test_a_teachers_values_are_truncated_and_padded_with_their_targets(read):
    wide = TAUGHT | {"completion": "", "input_ids": [5, 6], "teacher_ids": [[7, 8, 9]], "teacher_log_probs": [[-1] * 3]}
    (microbatch,) = read("distill", [TAUGHT, wide], seq_len=2)[0].split(2)
    assert microbatch.per_target["teacher_ids"].tolist() == [[1, 2, 0], [7, 8, 9]]
    assert microbatch.per_target["teacher_log_probs"].tolist() == [[-1, -2, -np.inf], [-1, -1, -1]]


@pytest.mark.parametrize(
    ("objective", "row", "message"),
    [
        ("sft", PAIR, "fits objective dpo"),
        ("sft", PAIRS["OpenAI"][0], "fits objective dpo"),
        ("distill", PAIR, "fits objective dpo"),
        ("dpo", {"prompt": "q", "completion": "a", "label": True}, "fits objective kto"),
        ("dpo", {"messages": [user("q"), assistant("a")]}, "fits objective sft"),
        ("dpo", {"text": "a"}, "fits objective sft"),
        ("dpo", TAUGHT, "fits objective distill"),
        ("kto", {"prompt": "q", "completion": "a"}, "fit objective sft"),
        ("distill", {"prompt": "q", "completion": "a"}, "fit objective sft"),
        ("dpo", {"prompt": "q", "chosen": "a"}, "needs prompt, chosen and rejected, but it has 'prompt', 'chosen'"),
        ("dpo", {"chosen": "yes", "rejected": "no"}, "has no prompt"),
        ("dpo", WHOLE | {"rejected": [user("p"), assistant("no")]}, "differ before the assistant's answer"),
        ("kto", {"prompt": "q", "completion": "a", "label": 3}, "true or false, not 3"),
        ("kto", {"input_ids": [1, 2], "label": True}, "where the prompt ends"),
        ("distill", TAUGHT | {"completion": "ab"}, "entries for 2 tokens, but the row has 3 targets"),
        ("distill", TAUGHT | {"teacher_ids": [[1, 2], [999]]}, "outside the model's vocabulary"),
        ("distill", TAUGHT | {"teacher_ids": [[1], [2, 3]]}, "one number for each"),
        ("distill", TAUGHT | {"teacher_ids": [1, 2]}, "a list of ids for each target"),
        ("distill", TAUGHT | {"teacher_log_probs": [[0.6, 0.4], [1]]}, "probabilities or logits"),
        ("distill", TAUGHT | {"teacher_log_probs": [[-1, None], [-1]]}, "must hold numbers"),
        ({"loss": f"{LOSSES}:Weighted"}, {"prompt": "q", "completion": "a"}, "needs weight"),
        ({"loss": f"{LOSSES}:Weighted"}, {"prompt": "q", "completion": "a", "weight": "x"}, "must be a number"),
        ({"loss": f"{LOSSES}:Weighted"}, {"text": "a", "weight": 1}, "packed together"),
    ],
)
def test_rows_that_do_not_suit_the_objective_are_refused(read, objective, row, message):
    with pytest.raises(InputError, match=f"a.jsonl, line 1: .*{message}"):
        read(objective, [row])


def test_swarm_data_shows_both_answers(settings_of, tmp_path, capsys):
    (tmp_path / "run.yaml").write_text(json.dumps(settings_of("dpo", [PAIR])))
    show_data(tmp_path / "run.yaml", [], 3, False, as_json=False)
    printed = capsys.readouterr().out
    assert re.search("line 1, chosen: .*\nq⟦ yes<eos>⟧\n\n.*line 1, rejected: ", printed) and "give 1 pairs" in printed


def test_splitting_and_packing_keep_an_examples_sequences_and_values_together():
    for seed in range(50):
        rng = random.Random(seed)

        def sequence(number, rng=rng):
            ids = np.full(rng.randint(2, 9), number)
            return Example(ids, ids, per_target={"t": ids[1:]}, per_sequence={"s": number})

        examples = [sequence(2 * n)._replace(companions=(sequence(2 * n + 1),)) for n in range(rng.randint(1, 12))]
        for microbatches in (Batch(examples).split(rng.randint(1, 4)), Batch(examples).pack(rng.randint(18, 50))):
            numbers = [number for each in microbatches for number in each.per_sequence["s"]]
            assert sorted(numbers) == list(range(2 * len(examples)))
            for each in microbatches:
                own = each.per_sequence["s"]
                assert (own[::2] + 1 == own[1::2]).all()
                assert each.per_target["t"].tolist() == each.labels[:, 1:][each.labels[:, 1:] >= 0].tolist()
                assert each.lengths == [len(row.ids) for row in Batch(each.examples).sequences]


@pytest.mark.parametrize("name", ["dpo", "distill"])
def test_a_loss_is_the_same_whatever_the_heads_chunks(tmp_path, monkeypatch, name):
    ids = np.arange(48, dtype="<i4").reshape(4, 12)
    tensors = {
        "per_sequence": encode_named({"reference_log_probs": np.array([-50.0, -55, -60, -52])}),
        "per_target": encode_named({"teacher_ids": ids[:, 1:].reshape(44, 1), "teacher_log_probs": -np.ones((44, 1))}),
    }
    tokens = pb.Tokens(rows=4, ids=ids.tobytes(), labels=ids.tobytes(), **tensors)
    route = pb.Forward(stage=1, hops=[pb.StageOwner()] * 2, tokens=tokens, loss_weight=0.5)
    hidden = torch.randn(4, 12, 32, generator=torch.Generator().manual_seed(0))
    results = []
    for chunk_tokens in (1000, 3):
        monkeypatch.setitem(head.MAX_LOGITS, "cpu", chunk_tokens * 128)
        engine = engine_of(make_settings(tmp_path, objective=name), stages=(1,))
        result = engine.last_stage(route, hidden.clone(), True, True)
        measured = result.measure()
        numbers = [measured.loss, *(number for each in measured.scalars for number in (*each.totals, each.divisor))]
        results.append((torch.tensor(numbers), result.payload, engine.parameters.groups[1].accumulator))
    for whole, chunked in zip(*results, strict=True):
        assert whole.any() and (whole - chunked).norm() < 1e-5 * whole.norm()


def parse(objective, overrides=(), **changes):
    values = {"model": "m", "data": {"path": "d"}, "steps": 1, "output": "o", "objective": objective}
    return parse_settings(values | changes, overrides)


@pytest.mark.parametrize(
    ("objective", "changes", "message"),
    [
        ("ppo", {}, "must be one of sft, dpo"),
        ({"beta": 0.1}, {}, "beta is a key of dpo and kto.*its name is sft"),
        ({"name": "dpo", "betta": 0.1}, {}, "did you mean objective.beta"),
        ({"name": "dpo", "beta": 0}, {}, "objective.beta: input should be greater than 0"),
        ({"name": "dpo", "loss": "ipo"}, {}, "loss_type: ipo"),
        ({"name": "dpo", "loss": "a:B", "beta": 0.5}, {}, "beta is for the built-in loss"),
        ({"loss": "losses.py"}, {}, "package.module:Name"),
        ({"loss": "__main__:Mine"}, {}, "a module of its own"),
        ({"options": {"a": 1}}, {}, "they need loss"),
        ("kto", {"batch_size": 1}, "at least 2"),
        ("kto", {"local_steps": {"every": 2}}, "cannot go with local_steps"),
        ("sft", {"data": {"path": "d", "columns": {"chosen": "a"}}}, "for objective dpo or kto"),
    ],
)
def test_mistakes_in_the_objective_are_explained(objective, changes, message):
    with pytest.raises(InputError, match=message):
        parse(objective, **changes)


def test_an_override_keeps_the_name_and_only_supervised_runs_take_older_workers():
    settings = parse("dpo", ["objective.beta=0.5"])
    assert (settings.objective.name, settings.objective.beta) == ("dpo", 0.5)
    assert "objective" not in json.loads(settings_for([], parse("sft")))
    for other in (settings, parse({"loss": "a:B"})):
        with pytest.raises(MissingCapability, match="objectives"):
            settings_for([], other)


@pytest.mark.parametrize(
    ("objective", "message"),
    [
        ({"loss": "no_such_package.losses:Mine"}, "no module no_such_package.losses .* PYTHONPATH"),
        ({"loss": f"{LOSSES}:Absent"}, "has no Absent"),
        ({"loss": f"{LOSSES}:function"}, "subclass of swarm.Loss"),
        ({"loss": f"{LOSSES}:Weighted", "options": {"bogus": 1}}, "objective.options: TypeError.*bogus"),
        ({"loss": f"{LOSSES}:Mean"}, "would depend on microbatch_size"),
        ({"loss": f"{LOSSES}:NotASum"}, "sets is_sum_over_targets"),
        ({"loss": f"{LOSSES}:Unreduced"}, "one number, not a tensor of shape"),
        ({"loss": f"{LOSSES}:NotFinite"}, "not finite"),
        ({"loss": f"{LOSSES}:MissingTensor"}, r"KeyError: 'reward' \(.*user_losses.py, line \d+\)"),
        ({"loss": f"{LOSSES}:BadName"}, "letters, digits"),
        ({"loss": f"{LOSSES}:Detached"}, "warning: .* no gradient"),
    ],
)
def test_a_broken_loss_is_found_before_the_run(objective, message):
    def notify(text):
        raise InputError(text)

    section = parse(objective).objective
    examples = [Example(np.arange(length), np.arange(length)) for length in (5, 9, 7)]
    with pytest.raises(InputError, match=message):
        try_loss(section, make_loss(section), examples, notify)


def test_scalars_reach_the_terminal_the_summary_the_metrics_and_the_trackers(capfd):
    events = []
    scalars = {"margin": 0.25, "load": [1.0, 2.0, 6.0], "broken": float("nan")}
    reporter = Reporter(events.append)
    reporter.decision(out.Stepped(1, 0.5, 1.0, 10, 1.0, 1e-3, False, 20, scalars=scalars))
    reporter.decision(out.Evaluated(1, 0.6, scalars={"margin": 0.125}, is_cross_entropy=False))
    assert json.loads(json.dumps(events[0], allow_nan=False))["scalars"] == scalars | {"broken": None}
    summary = RunSummary()
    with display(as_json=False) as show:
        for event in events:
            summary.add(event)
            show(event)
    printed = capfd.readouterr().out
    assert "margin 0.25" in printed and "margin 0.125" in printed and "perplexity" not in printed
    assert summary.page()["scalar_curves"]["eval/margin"] == [(1, 0.125)]
    (family,) = [each for each in PrometheusCollector(summary).collect() if each.name == "swarm_scalar"]
    gauges = {"/".join(sample.labels.values()): sample.value for sample in family.samples}
    trained = {"train/margin": 0.25, "train/load/min": 1, "train/load/mean": 3, "train/load/max": 6}
    assert gauges == trained | {"eval/margin": 0.125}
    assert _scalars(events[0], summary.figures()).items() >= trained.items()
