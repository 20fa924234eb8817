"""`swarm.train` on worker processes without Ray. tests/system/test_python_on_ray.py has the rest."""

import copy
import datetime
import json
import os
import signal
import threading
from pathlib import Path

import datasets
import numpy as np
import pandas
import pytest
import torch

import swarm
from swarm.runs.arguments import settings_of
from swarm.runs.result import TrainResult
from tests.support.cli import write_run_file
from tests.support.reference_trainer import distance, load, make_settings, read_rows, train_alone
from tests.support.training_swarm import OneFleet, ProcessFleet

MINIMAL = {"model": "m", "data": {"path": "d.txt", "split": "a"}, "steps": 5, "output": "out"}


def train(run, **arguments):
    fleet = ProcessFleet(1, (), None, replace=False)
    try:
        return swarm.train(run, fleets=OneFleet(fleet), **arguments)
    finally:
        fleet.close()


def at_step(step, act):
    return lambda event: act() if (event["event"], event.get("step")) == ("step", step) else None


@pytest.mark.slow
def test_rows_and_every_way_of_stopping_give_the_result_of_one_run_on_the_file(tmp_path, capsys):
    settings = make_settings(tmp_path)
    rows = read_rows(settings["data"]["path"])
    dataset = datasets.Dataset.from_list(rows)
    untouched = copy.deepcopy(settings)
    seen = []

    def note(event):
        seen.append((threading.get_ident(), event))
        return 1  # Only True stops a run.

    arguments = {"data": rows, "eval_data": dataset.select(range(4)), "eval": {"every": 4}}
    first = train(settings, callbacks=[note, at_step(2, lambda: np.float32(1) > 0)], **arguments)
    assert (first.step, first.is_done, len(first.history)) == (2, False, 2)
    assert {thread for thread, _ in seen} == {threading.get_ident()} and seen[-1][1]["event"] == "stopped"
    listening = next(event for _, event in seen if event["event"] == "listening")
    printed = capsys.readouterr().out
    assert "step 2/10" in printed and listening["join"] not in printed and listening["http_token"] not in printed

    arguments |= {"data": dataset.with_format("torch"), "quiet": True}
    with pytest.raises(ZeroDivisionError):
        train(write_run_file(settings), callbacks=[at_step(4, lambda: 1 / 0), note], **arguments)
    assert seen[-1][1]["event"] == "stopped" and seen[-1][1]["step"] == 4
    with pytest.raises(KeyboardInterrupt):
        train(settings, callbacks=[note, at_step(6, lambda: signal.raise_signal(signal.SIGINT))], **arguments)
    assert seen[-1][1]["event"] == "stopped" and seen[-1][1]["step"] == 6 and not capsys.readouterr().out

    result = train(settings, checkpoint={"keep_best": True}, **arguments | {"data": None})
    expected = train_alone(settings)
    assert result.is_done and settings == untouched
    assert [event["loss"] for event in result.history] == pytest.approx(expected.losses, rel=1e-4)
    assert [event["step"] for event in result.evaluations] == [8, 10]
    assert (result.metrics["step"], result.metrics["loss"]) == (10, result.history[-1]["loss"])
    assert result.metrics["best_eval_loss"] == min(event["loss"] for event in result.evaluations)
    start = load(settings["model"]).state_dict()
    weights = load(result.export(tmp_path / "last")).state_dict()
    assert distance(weights, expected.weights) < 0.005 * distance(start, expected.weights)
    marker = Path(result.export(tmp_path / "best", best=True), "swarm-export.json")
    assert json.loads(marker.read_text())["step"] == result.best_step
    with pytest.raises(swarm.InputError, match=r"holds another run, whose data\.path was different"):
        train(settings, data=rows[1:])


@pytest.mark.slow
def test_a_second_interrupt_does_not_wait_for_the_checkpoint(tmp_path, capsys):
    settings = make_settings(tmp_path)
    events = []

    def interrupt(event):
        events.append(event)
        if event["event"] == "step":
            os.kill(next(e["pid"] for e in events if e["event"] == "worker"), signal.SIGSTOP)
        if event["event"] == "step" or "stopping after a checkpoint" in event.get("text", ""):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(settings, timeouts={"silence": 100}, callbacks=interrupt)
    assert "steps 1 to 1 are not saved" in events[-2]["text"] and events[-1]["has_unsaved_steps"]

    train(settings)
    assert (
        "incident 1: The run was stopped at once after step 1. There was no checkpoint; 1 step was lost. Time lost"
        in capsys.readouterr().out
    )


def test_overrides_change_only_the_keys_that_they_name(tmp_path):
    run = MINIMAL | {"optimizer": {"lr": 0.5, "warmup_steps": 3}, "output": tmp_path / "out"}
    overrides = {"epochs": 2, "optimizer": {"warmup_ratio": 0.1}, "data.seq_len": 8, "data": Path("e.txt"), "lora": {}}
    settings = settings_of(run, overrides, tmp_path)
    assert (settings.steps, settings.epochs, settings.output) == (None, 2, str(tmp_path / "out"))
    assert (settings.optimizer.lr, settings.optimizer.warmup_steps, settings.optimizer.warmup_ratio) == (0.5, 0, 0.1)
    assert (settings.data.path, settings.data.seq_len, settings.data.split) == (["e.txt"], 8, "a") and settings.lora


CALL = {"role": "assistant", "tool_calls": [{"name": "f"}]}
CHATS = [{"messages": [{"role": "user", "content": "é\ud7ff\n"}, CALL]}]


@pytest.mark.parametrize(
    ("rows", "written"),
    [
        (CHATS, CHATS),
        (datasets.Dataset.from_list(CHATS), CHATS),
        (datasets.Dataset.from_list([{"a": 1}]).with_transform(lambda _: {"text": ["b"]}), [{"text": "b"}]),
        (datasets.Dataset.from_list([{"a": 1, "b": 2}]).with_format("pandas", ["a"]), [{"a": 1}]),
        (
            pandas.DataFrame([{"text": "a", "b": 1.5}, {"text": "c"}]),
            [{"text": "a", "b": 1.5}, {"text": "c", "b": None}],
        ),
        (({"ids": torch.arange(2), "day": datetime.date(2020, 1, 2)},), [{"ids": [0, 1], "day": "2020-01-02"}]),
    ],
)
def test_rows_are_written_as_a_file_would_have_them(tmp_path, rows, written):
    for run, overrides in ((MINIMAL, {"data": rows}), (MINIMAL | {"data": rows}, {})):
        data = settings_of(run, overrides, tmp_path).data
        assert read_rows(*data.path) == written and data.split is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"stepz": 3}, "unknown key stepz; did you mean steps?"),
        ({"data": []}, "data has no rows"),
        ({"data": [{"text": "a"}, 3]}, "data[1] is a int; a row is a dict"),
        ({"eval_data": [{"text": b"a"}]}, "eval_data[0] holds a value that JSON cannot"),
        ({"data": ["Some text.", "More text."]}, "no such file"),
        ({"data": iter(CHATS)}, "is a stream"),
        ({"data": datasets.Dataset.from_list(CHATS).to_iterable_dataset()}, "is a stream"),
        ({"data": datasets.DatasetDict(train=datasets.Dataset.from_list(CHATS))}, "has the splits train; give one"),
        ({"callbacks": [print, "stop"]}, "'stop' is not callable"),
    ],
)
def test_mistakes_are_named(tmp_path, arguments, message):
    with pytest.raises(swarm.InputError) as error:
        swarm.train(MINIMAL | {"output": tmp_path / "out"}, **arguments)
    assert message in str(error.value)


def test_a_result_counts_a_step_that_was_taken_again_once():
    kinds = "step 1, eval 1, step 2, eval 2, step 3, restore 1, eval 1, step 2, step 3, restore 2, stopped 2"
    events = [{"event": text.split()[0], "step": int(text[-1]), "loss": n} for n, text in enumerate(kinds.split(", "))]
    result = TrainResult.of("out", events)
    assert [event["loss"] for event in result.history] == [0, 7]
    assert result.metrics == {"step": 2, "loss": 7, "eval_step": 1, "eval_loss": 6}
