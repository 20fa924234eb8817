"""Muon, growing batches, the best checkpoint and early stopping, in real workers against a plain loop."""

import itertools
import json
import os
import random
import signal
from pathlib import Path

import pytest
import torch

from swarm.coordinator.training.preflight import resolve_run
from swarm.errors import InputError
from swarm.settings import parse_settings
from swarm.storage.export import export
from swarm.storage.output import Output
from tests.support.cli import forked
from tests.support.fault_scenario import ordeal
from tests.support.reference_trainer import (
    Outcome,
    Trainee,
    assert_exact,
    batch_at,
    distance,
    load,
    make_settings,
    pad,
    read_rows,
    train_alone,
    weight_error,
    write_rows,
)
from tests.support.training_swarm import Swarm, train

pytestmark = pytest.mark.slow
MUON = {"name": "muon", "lr": 2e-3, "weight_decay": 0.5, "no_decay": ["norm"], "clip_norm": 1.0, "schedule": "cosine"}


def test_muon_through_kills_a_join_and_a_resume(tmp_path):
    """Its bf16 iteration turns a last bit of a gradient into a hundredth of the update, in torch's own as well."""
    settings = make_settings(tmp_path, model_changes={"tie_word_embeddings": True}, optimizer=MUON, backup="auto")
    runs = ordeal(settings, {"offload": {"optimizer": "disk"}})
    assert_exact(settings, *runs, tolerance=1e-3, weight_tolerance=0.01)
    assert weight_error(settings, train_alone(settings, lose_rows_at=5), train_alone(settings)) > 0.03


def test_a_growing_length_and_batch_through_a_kill_and_a_resume(tmp_path):
    growth = {"seq_len": {"start": 3, "steps": 6}, "batch_size": {"start": 2, "steps": 8}}
    settings = make_settings(tmp_path, growth=growth, batch_size=10, steps=None, epochs=1.5)
    rng = random.Random(0)
    rows = read_rows(settings["data"]["path"])
    for row in rows[::3] + rows[1::3]:  # The others keep their prompts.
        row["input_ids"] = row["labels"] = [rng.randrange(128) for _ in range(rng.choice([16, 16, 7]))]
    Path(settings["data"]["path"]).write_text("".join(json.dumps(row) + "\n" for row in rows))
    with Swarm(settings, 3, hold_at=3) as swarm:
        swarm.events.wait("step", step=2)
        held = [worker["blocks"] for worker in swarm.events.active()]
        os.kill(next(w["pid"] for w in swarm.events.active() if held.count(w["blocks"]) == 2), signal.SIGKILL)
        swarm.release(until=4)
        swarm.events.wait("step", step=3)
        swarm.coordinator.stop()
        first = swarm.finish()
    assert first.of("worker", state="lost") and first.said("rows with a prompt, stay whole")
    second = train(settings | {"packing": True}, 2)

    sizes = [2, 3, 4, 5, 6, 7, 8, 9, 10, 10]  # These are the first to reach 60 rows.
    lengths = [3, 3, 6, 6, 12, 12, 16, 16, 16, 16]
    settings["steps"] = len(sizes)
    trainee = Trainee(settings, load(settings["model"]))
    stream = itertools.cycle(read_rows(settings["data"]["path"]))
    results = []
    for size, length in zip(sizes, lengths, strict=True):
        batch = []
        for row in itertools.islice(stream, size):
            is_text = -100 not in row["labels"][1:]
            starts = range(0, len(row["labels"]), length)
            batch += [{key: row[key][at : at + length] for key in row} for at in starts] if is_text else [row]
        results.append(trainee.step(batch))
    expected = Outcome(*map(list, zip(*results, strict=True)), trainee.model.state_dict())
    assert_exact(settings, first, second, expected=expected)
    with pytest.raises(InputError, match=r"holds another run, whose growth\.seq_len was different"):
        resolve_run(parse_settings(settings | {"epochs": None, "growth": growth | {"seq_len": None}}), print)


def test_early_stopping_and_the_best_checkpoint_through_a_rollback_and_a_resume(tmp_path):
    held_out = write_rows(tmp_path / "held-out.jsonl", count=9, seed=1)
    optimizer = {"lr": 0.01, "clip_norm": 1.0, "schedule": "constant"}
    options = {"eval": {"path": held_out, "every": 2}, "early_stopping": {"patience": 3}, "checkpoint": {"keep": 1}}
    settings = make_settings(tmp_path, optimizer=optimizer, steps=100, **options)
    write_rows(settings["data"]["path"], count=5)  # It soon learns them by heart.
    trainee = Trainee(settings, load(settings["model"]))
    losses = {}
    for last in itertools.count(1):
        trainee.step(batch_at(settings, last))
        if last % 2:
            continue
        with torch.no_grad():
            losses[last] = trainee.model(**pad(read_rows(held_out))).loss.item()
        best = min(losses, key=losses.get)
        if best == last:
            best_weights = {name: value.clone() for name, value in trainee.model.state_dict().items()}
        if last - best == 6:
            break

    with Swarm(settings | {"timeouts": {"grace": 0.5}}, 2, replace=True, hold_at=best + 4) as swarm:
        first = swarm.events
        first.wait("step", step=best + 3)
        os.kill(first.active()[0]["pid"], signal.SIGKILL)
        first.wait("restore", step=best)
        first.wait("step", count=2, step=best + 3)
        swarm.coordinator.stop()
        swarm.finish()
    second = train(settings)
    assert second.of("restore", step=best + 3) and second.all[-1]["event"] == "done" and second.all[-1]["step"] == last
    assert second.said(f"has not improved in 3 evaluation(s) since step {best}") and not second.of("best")
    assert {e["step"]: e["loss"] for e in first.of("eval") + second.of("eval")} == pytest.approx(losses, rel=1e-3)
    assert [name.step for name, _ in Output(settings["output"]).checkpoints.newest_first(print)] == [last, best]
    assert f"exported step {best} " in forked("export", settings["output"], tmp_path / "best", "--best").stdout
    start = load(settings["model"]).state_dict()
    assert distance(load(tmp_path / "best").state_dict(), best_weights) < 0.005 * distance(start, best_weights)

    # On other held-out data the old losses count for nothing, so the run goes on and finds a new best.
    write_rows(held_out, count=9, seed=2)
    third = train(settings | {"steps": last + 1})
    assert third.of("best", step=last) and third.of("done", step=last + 1)
    assert export(settings["output"], str(tmp_path / "best"), "best", "fp32", print) == third.of("best")[-1]["step"]
