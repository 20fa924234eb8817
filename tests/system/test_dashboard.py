"""The figures, metrics, health checks and trackers. test_dashboard_page.py has the page itself."""

import json
import ssl

import fsspec
import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from swarm.errors import SwarmError
from swarm.model.meta_model import MetaModel
from swarm.runs.assembly import dashboard
from swarm.storage.output import EventLogReader, Output
from swarm.web.app import WebApp
from swarm.web.run_summary import RunSummary
from swarm.wire.auth.pki import COORDINATOR
from swarm.wire.channels import dial
from tests.support.byte_tokenizer import VOCABULARY, byte_tokenizer
from tests.support.dashboards import get, samples
from tests.support.reference_trainer import make_settings
from tests.support.serving_swarm import Serving, prompts
from tests.support.tiny_models import save_tiny_model, tiny_config
from tests.support.training_swarm import Swarm, eventually, train


def step(number, time):
    return {"event": "step", "step": number, "time": time, "seconds": 1.0, "loss": 1 / number, "grad_norm": 1.0} | {
        "tokens": 50,
        "input_tokens": 100,
    }


def test_time_lost_is_what_failures_add_and_not_what_a_pause_does():
    summary = RunSummary()
    lost = {"event": "worker", "worker": "w", "state": "lost", "host": "h", "reason": ""}
    active = lost | {"state": "active", "blocks": [[0, 1]]}
    events = [active | {"time": 0}, active | {"time": 0, "worker": "v"}, step(1, 1), step(2, 2), step(3, 3)]
    events += [lost | {"time": 3.5, "worker": "v"}, step(4, 7)]  # 3 s
    events += [lost | {"time": 7.5}, {"event": "restore", "step": 2, "time": 9}, step(3, 10), step(4, 11), step(5, 12)]
    events += [{"event": "stopped", "time": 13}, {"event": "listening", "time": 900}, step(6, 1000), step(7, 1001)]
    for event in events:
        summary.add(event)
    assert summary.figures()["lost_seconds"] == 3 + 4
    assert [x for x, _ in summary.page()["curves"]["loss"]] == [1, 2, 3, 4, 5, 6, 7]


def test_a_long_run_has_a_short_story_and_the_right_utilisation():
    summary = RunSummary()
    summary.add(
        {"event": "vitals", "time": 0, "kind": "training", "flops_per_token": 6, "workers": [{"peak_flops": 2400}]}
    )
    for number in range(1, 20_001):
        summary.add(step(number, number))
    page = summary.page()
    assert len(json.dumps(page)) < 100_000 and page["curves"]["loss"][-1] == (
        20_000,
        pytest.approx(1 / 20_000, rel=0.01),
    )
    assert (page["tokens_per_second"], page["mfu"]) == (50, 0.25)
    assert summary.figures(now=20_011)["tokens_per_second"] == 25  # ten seconds overdue


@pytest.mark.parametrize("family", ["llama", "mixtral", "gpt2"])
def test_a_tokens_operations_are_those_that_torch_counts(family):
    import torch
    from torch.utils.flop_counter import FlopCounterMode
    from transformers import AutoModelForCausalLM

    config = tiny_config(family)
    ids = torch.randint(3, 100, (2, 4))
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager", experts_implementation="eager")
    with FlopCounterMode(display=False) as counter:
        model(ids, labels=ids).loss.backward()
    assert MetaModel(config).training_flops(4) == pytest.approx(counter.get_total_flops() / ids.numel(), rel=0.05)


@pytest.mark.slow
def test_a_served_model_reports_its_sessions_latency_and_health(tmp_path):
    model = save_tiny_model(tmp_path / "model")
    with Serving(model, tmp_path, site=WebApp((None, 0), print)) as serving:
        listening = serving.events.wait("listening")
        client = serving.model()
        with client.inference_session():
            client.generate(**prompts(), max_new_tokens=3)
            assert eventually(lambda: samples(listening["http"]).get(("swarm_sessions",)) == 1)
            assert samples(listening["http"])["swarm_token_latency_seconds",] > 0

        trusted = ssl.create_default_context(cafile=tmp_path / "state/authority.crt")
        trusted.verify_flags |= ssl.VERIFY_X509_STRICT
        proxied = {"X-Forwarded-For": "198.51.100.7"}
        key = f"Bearer {listening['http_token']}"
        for path in ("/api/state", "/metrics"):
            assert get(listening["https"] + path, trusted, **proxied, Authorization="Bearer wrong")[0] == 401
            assert get(listening["https"] + path, trusted, **proxied, Authorization=key)[0] == 200
        serving.coordinator.access_manager.revoke(listening["connect"])
        assert get(listening["https"] + "/metrics", trusted, **proxied, Authorization=key)[0] == 401

        root = serving.coordinator.access_manager.state.authority.root
        with dial(listening["address"], root, COORDINATOR) as channel:

            def is_serving(service):
                answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=service))
                return answer.status == answer.SERVING

            assert is_serving("") and is_serving("swarm.v1.Coordinator")
            with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
                is_serving("other")
            serving.signal(serving.events.active()[0]["worker"])
            assert eventually(lambda: not is_serving("swarm.v1.Coordinator")) and is_serving("")


@pytest.mark.slow
def test_trackers_get_every_step_across_a_resume(tmp_path, monkeypatch):
    pytest.importorskip("wandb")
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    for name in ("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    settings = make_settings(tmp_path, stages=1, model_changes={"vocab_size": VOCABULARY})
    byte_tokenizer().save_pretrained(settings["model"])
    settings["eval"] = {"prompts": "![a](b)\n# c", "max_completion_length": 4}
    losses = []
    for steps, wandb in ((3, False), (5, {"project": "tested"})):
        with Swarm(
            settings | {"steps": steps, "logging": {"tensorboard": "memory://board", "wandb": wandb}}, site=dashboard
        ) as run:
            losses += [event["loss"] for event in run.finish().steps()]
    fsspec.filesystem("memory").get("board", str(tmp_path / "board"), recursive=True)
    board = reader.EventAccumulator(str(tmp_path / "board")).Reload()
    samples = board.Tensors("samples/0/text_summary")
    assert [sample.step for sample in samples] == [3, 5]
    assert samples[1].tensor_proto.string_val[0].startswith(b"    ![a](b)\n    # c\n    ---")
    (table,) = tmp_path.glob("wandb/offline-run-*/files/media/table/samples*")
    assert json.loads(table.read_text())["data"][0][:2] == [5, "![a](b)\n# c"]
    scalars = board.Scalars("train/loss")
    assert [(scalar.step, scalar.value) for scalar in scalars] == [
        (number, pytest.approx(loss)) for number, loss in enumerate(losses, 1)
    ]
    (record,) = (path.read_bytes() for path in tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert (
        b"tested" in record
        and b"train/loss" in record
        and all(str(loss)[:12].encode() in record for loss in losses[3:])
    )


@pytest.mark.slow
def test_a_run_that_gets_no_worker_ends_and_says_so(tmp_path):
    with pytest.raises(SwarmError, match=r"gave up after waiting \d+ s for a first worker"):
        train(make_settings(tmp_path, timeouts={"wait": 0.5}), workers=0)
    (last,) = EventLogReader(Output(str(tmp_path / "out"))).news()
    assert last["event"] == "failed" and "a first worker" in last["text"]
