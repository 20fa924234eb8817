"""What a release stored still opens whole, and what it offered is still there."""

import json
import shutil

import openai
import pytest
import torch
from transformers import AutoTokenizer

from swarm import DistributedModelForCausalLM, DistributedModelForSequenceClassification, InputError
from tests.compatibility import surface
from tests.compatibility.stored import (
    INPUT_IDS,
    RELEASES,
    RESUMED_STEPS,
    RUNS,
    STORED_STEPS,
    run_settings,
    tensor_hashes,
)
from tests.support import cli
from tests.support.byte_tokenizer import CHATML
from tests.support.training_swarm import train


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request, tmp_path):
    """A copy in another place, as a user's restored backup would be."""
    return shutil.copytree(request.param, tmp_path / "release")


def expected(release):
    return json.loads((release / "expected.json").read_text())


def missing_from(current, pinned_file):
    pinned = set(pinned_file.read_text().splitlines())
    assert pinned
    return sorted(pinned - current)


def test_a_release_is_pinned():
    assert RELEASES


def test_exports_commands_keys_and_messages_remain(release):
    assert missing_from(surface.declared(), release / "surface-declared.txt") == []


@pytest.mark.slow
def test_events_routes_and_metrics_remain(release, tmp_path):
    pytest.importorskip("ray")
    observed = surface.observed_in_training(release, tmp_path) | surface.observed_in_serving(release, tmp_path)
    assert missing_from(observed, release / "surface-observed.txt") == []


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_a_stored_run_resumes_as_the_release_would(release, name):
    """The later steps depend on the weights, the optimizer state, the count of updates and the place in the data."""
    events = train(run_settings(release, name, release / "runs" / name) | {"steps": RESUMED_STEPS})
    assert events.of("restore")[0]["step"] == STORED_STEPS
    for key in ("loss", "grad_norm"):
        released = [step[key] for step in expected(release)["runs"][name]["resumed"]]
        assert [step[key] for step in events.steps()] == pytest.approx(released, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_a_stored_run_exports_the_same_bytes(release, name, tmp_path):
    base = ["--base", release / "model"] if name == "lora" else []
    result = cli.forked("export", release / "runs" / name, tmp_path / "export", *base)
    assert result.returncode == 0, result.stderr
    assert tensor_hashes(tmp_path / "export") == expected(release)["runs"][name]["exported"]
    assert AutoTokenizer.from_pretrained(tmp_path / "export").chat_template == CHATML


@pytest.mark.slow
def test_a_state_folder_keeps_its_invites_and_saved_sdk_folders_open(release):
    stored = expected(release)
    invites = stored["invites"]
    with (
        cli.Command("serve", release / "model", "--workers", 0, "--state", release / "state") as server,
        cli.Command("join", server.events.wait("listening") and invites["join"], "--threads", 1),
    ):
        server.events.wait("ready")
        api = openai.OpenAI(base_url=server.events.wait("listening")["http"] + "/v1", api_key=stored["http_token"])
        assert [model.id for model in api.models.list()] == ["model"]
        with pytest.raises(InputError, match="revoked"):
            DistributedModelForCausalLM.from_pretrained(swarm=invites["revoked"])
        assert cli.forked("invite", "--state", release / "state").returncode == 0

        for name, kind, invite in [
            ("lora", DistributedModelForCausalLM, invites["connect"]),
            ("prefix", DistributedModelForCausalLM, invites["issued"]),
            ("classifier", DistributedModelForSequenceClassification, invites["connect"]),
        ]:
            model = kind.from_pretrained(release / "sdk" / name, swarm=invite)
            logits = model(input_ids=torch.tensor(INPUT_IDS)).logits.flatten()[-8:]
            assert logits.tolist() == pytest.approx(stored["logits"][name], abs=1e-4)
            model.swarm.close()
        assert model.config.id2label == {0: "no", 1: "maybe", 2: "yes"}
