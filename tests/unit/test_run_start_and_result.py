"""What a start checks of its objective, what a failed one frees, and what a result reads from the output."""

import functools
import importlib
import socket
import sys
import threading
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from swarm.coordinator.state_dir import StateDir
from swarm.coordinator.training.generation.rewards import RewardFunctions
from swarm.coordinator.training.held_out_fingerprint import held_out_fingerprint
from swarm.coordinator.training.reference import StoredReference
from swarm.data.batches import Batch
from swarm.data.example import Example, PromptRow
from swarm.errors import InputError
from swarm.model.losses.registry import make_loss
from swarm.runs.assembly import TrainingRun
from swarm.runs.listen_options import ListenOptions
from swarm.runs.training import _result
from swarm.settings import Grpo, Objective, parse_settings
from swarm.storage.checkpoints import BestMark, CheckpointId
from swarm.storage.folder import Folder
from tests.support.reference_objectives import objective_settings, preference_rows
from tests.support.reference_trainer import make_settings
from tests.support.training_swarm import OneFleet, ProcessFleet
from tests.unit.test_preflight import check

LOSSES = "tests.support.user_losses"
OWN_LOSS = "import swarm\nclass Own(swarm.Loss):\n    __call__ = lambda self, targets: -{} * targets.log_probs.sum()\n"


@pytest.fixture
def hang_store(monkeypatch):
    released = threading.Event()
    yield lambda: monkeypatch.setattr(Folder, "sizes", lambda _: released.wait() and {})
    released.set()


def test_a_start_that_fails_frees_the_state_folder_and_the_port(tmp_path, monkeypatch):
    settings = parse_settings(make_settings(tmp_path))
    errors = []  # A notebook keeps the traceback, and all that it refers to.

    def fail(kind, message, advertise=None):
        options = ListenOptions(f"127.0.0.1:{port}", advertise, tmp_path / "state")
        with pytest.raises(kind, match=message) as error:
            TrainingRun(settings, OneFleet(ProcessFleet(1, (), tmp_path, False)), print, options, None)
        errors.append(error)

    def interrupt(*_):
        raise KeyboardInterrupt("pressed")

    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        fail(InputError, "the port is taken")
    fail(InputError, "--advertise takes", advertise="two words")
    monkeypatch.setattr("swarm.coordinator.training.coordinator.make_scheduler_config", interrupt)
    fail(KeyboardInterrupt, "pressed")
    socket.create_server(("127.0.0.1", port)).close()
    StateDir(tmp_path / "state", "").close()


def test_a_loss_is_tried_under_grpo_and_a_served_teacher(tmp_path):
    grpo = {"name": "grpo", "rewards": "a:b", "beta": 0.1, "num_generations": 2, "max_completion_length": 4}
    rows = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in preference_rows(8)]
    settings = objective_settings(tmp_path, None, rows, batch_size=4, lora=True)
    for objective, good in ((grpo, "Reinforce"), ({"name": "distill", "teacher": "invite"}, "Taught")):
        check(settings, objective=objective | {"loss": f"{LOSSES}:{good}"})
        with pytest.raises(InputError, match="would depend on microbatch_size"):
            check(settings, objective=objective | {"loss": f"{LOSSES}:Mean"})


def test_a_reference_turns_dropout_off_and_refuses_changing_rotary_factors(tmp_path):
    anchored = {"loss": f"{LOSSES}:Anchored"}
    settings = make_settings(tmp_path / "dropout", lora={"dropout": 0.1})
    assert check(settings).has_dropout and not check(settings, objective=anchored).has_dropout
    factors = {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "original_max_position_embeddings": 12}
    rope = {"rope_parameters": {"rope_type": "longrope", **factors}, "original_max_position_embeddings": 12}
    settings = make_settings(tmp_path / "rope", "phi3", rope)
    for objective in (anchored, "dpo", "kto"):
        with pytest.raises(InputError, match=r"data\.seq_len: .* at most 12"):
            check(settings, objective=objective)


def test_an_edited_loss_must_be_reloaded_and_then_has_another_fingerprint(tmp_path, monkeypatch):
    settings = make_settings(tmp_path, objective={"loss": "edited_loss:Own"})
    (tmp_path / "edited_loss.py").write_text(OWN_LOSS.format(1))
    monkeypatch.syspath_prepend(tmp_path)
    before = check(settings).held_out_fingerprint
    (tmp_path / "edited_loss.py").write_text(OWN_LOSS.format(10))
    with pytest.raises(InputError, match="has changed since this process imported it"):
        check(settings)
    importlib.reload(sys.modules["edited_loss"])
    assert check(settings).held_out_fingerprint != before
    del sys.modules["edited_loss"]


def test_the_fingerprint_covers_all_that_a_held_out_loss_reads():
    def fingerprints():
        plain = Example(np.arange(3), np.arange(3))
        for value in (0, 1):
            examples = [
                plain._replace(per_sequence={"desirable": bool(value)}),
                plain._replace(companions=(plain._replace(per_target={"t": np.array([value, -np.inf])}),)),
                plain._replace(prompt_row=PromptRow("q", {"answer": value})),
            ]
            for example, digest in [*((example, "") for example in examples), (plain, str(value))]:
                yield held_out_fingerprint(Objective(), make_loss(Objective()), Batch([example]), digest)

    assert len(set(fingerprints())) == 8 and list(fingerprints()) == list(fingerprints())


def test_the_digest_of_rewards_follows_their_source(tmp_path):
    def digest(reward):
        with closing(RewardFunctions(Grpo(rewards=[reward]))) as functions:
            return functions.digest

    def scaled(completions, scale):
        return [scale] * len(completions)

    found = [digest(lambda completions: [1])]
    found.append(digest(lambda completions: [2]))
    for scale in (1, 10):
        (tmp_path / "rate.py").write_text(f"SCALE = {scale}\ndef rate(completions):\n    return [SCALE]\n")
        found += [digest(f"{tmp_path}/rate.py:rate"), digest(functools.partial(scaled, scale=scale))]
    assert len(set(found)) == 6 and digest(functools.partial(scaled, scale=10)) == found[-1]


def test_a_result_has_no_stale_best_and_outlives_a_hung_store(tmp_path, monkeypatch, hang_store):
    settings = make_settings(tmp_path, checkpoint={"keep_best": True})
    run = check(settings, eval={"path": settings["data"]["path"]})
    stored = CheckpointId(1, 1, 2), BestMark(loss=1, fingerprint=run.held_out_fingerprint)
    events = [{"event": "step", "step": 3}, {"event": "best", "step": 3}, {"event": "done", "step": 3}]
    with monkeypatch.context() as patch:
        patch.setattr(run.output.checkpoints, "best", lambda: stored)
        assert _result(run, 2, events).best_step == 2
        without = replace(run, settings=run.settings.model_copy(deep=True))
        without.settings.checkpoint.keep_best = False
        for other in (without, replace(run, inference_digest="another teacher")):
            with pytest.raises(InputError, match="no best checkpoint"):
                _result(other, 2, events).export(tmp_path / "best", best=True)
    run.settings.timeouts.hang = 0.05
    hang_store()
    with pytest.warns(UserWarning, match="the store has not answered"):
        result = _result(run, 2, events)
    assert (result.step, result.is_done, result.best_step, len(result.history)) == (3, True, 3, 1)


def test_the_reference_gives_up_on_a_hung_store(tmp_path, hang_store):
    run = SimpleNamespace(
        loss=make_loss(Objective()),
        output=SimpleNamespace(folder=Folder(str(tmp_path))),
        record=SimpleNamespace(id="run"),
        settings=SimpleNamespace(timeouts=SimpleNamespace(hang=0.05)),
    )
    hang_store()
    woken = threading.Event()
    notices = []
    reference = StoredReference(run, woken.set, notices.append)
    assert woken.wait(60) and reference.look_up([]) == [] and "the store has not answered" in notices[0]
    reference.close()
