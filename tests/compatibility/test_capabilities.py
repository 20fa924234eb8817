"""Older peers can join a swarm that does not use a newer feature, and are refused by name where it does."""

import json

import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from swarm.settings import ServeSettings, parse_settings
from swarm.wire import capabilities, coordinator_channel
from swarm.wire import swarm_pb2 as pb
from swarm.wire.auth.pki import parse_invite
from swarm.wire.capabilities import Capability, own_capabilities, settings_for
from swarm.wire.coordinator_channel import Refused, connect
from tests.compatibility.stored import RELEASES
from tests.support.serving_swarm import Serving
from tests.support.tiny_models import save_tiny_model

EVERY_SECTION = {
    "model": "m",
    "data": {"path": "d"},
    "eval": {"path": "e"},
    "steps": 1,
    "output": "o",
    "packing": True,
    "lora": True,
    "local_steps": {"every": 2},
    "workers": 1,
    "logging": {"wandb": True},
}


def dotted_keys(values, prefix=""):
    for key, value in values.items():
        yield prefix + key
        if isinstance(value, dict):
            yield from dotted_keys(value, f"{prefix}{key}.")


@pytest.mark.parametrize("kind", ["train", "serve"])
def test_a_peer_of_the_first_release_gets_exactly_the_keys_that_it_knows(kind):
    """A new key fails this until a `Capability` owns it."""
    settings = parse_settings(dict(EVERY_SECTION)) if kind == "train" else ServeSettings(model="m")
    known = json.loads((min(RELEASES) / "peer-settings.json").read_text())[kind]
    assert sorted(dotted_keys(json.loads(settings_for([], settings)))) == known
    assert settings_for(own_capabilities(), settings) == json.dumps(settings.model_dump(mode="json"))


@pytest.mark.parametrize(("every", "seen"), [("auto", None), (5, 5)])
def test_an_older_peer_gets_no_value_that_it_would_refuse(every, seen):
    settings = parse_settings(EVERY_SECTION | {"checkpoint": {"every": every}})
    assert json.loads(settings_for([], settings))["checkpoint"]["every"] == seen


@pytest.mark.slow
def test_the_handshake_hides_an_unused_feature_and_names_a_needed_one(tmp_path, monkeypatch):
    needed = []
    feature = Capability("new-checks", keys=("checks.tolerance",), is_required=lambda _: bool(needed))
    monkeypatch.setattr(capabilities, "CAPABILITIES", [feature])
    with Serving(save_tiny_model(tmp_path / "model"), tmp_path, workers=[], wait=False) as serving:
        channel = connect(parse_invite(serving.invite))
        spec = channel.describe()
        assert spec.capabilities == ["new-checks"] and "tolerance" in json.loads(spec.settings)["checks"]

        monkeypatch.setattr(coordinator_channel, "own_capabilities", list)
        assert json.loads(channel.describe().settings)["checks"] == {"rate": 0.05}
        needed.append(True)
        with pytest.raises(Refused, match="it uses new-checks, which this release lacks: install swarm"):
            channel.describe()
        channel.close()

        needed.clear()
        channel = connect(parse_invite(serving.join))
        with pytest.raises(Refused, match="it uses rounds, which this release lacks: install swarm"):
            channel.describe()
        channel.close()


def test_a_route_keeps_its_signed_bytes_through_a_worker_that_lacks_the_newer_fields():
    """Release 0.1.0 knows the first four fields of `Tokens`, and checks the signature on what it has parsed."""
    described = descriptor_pb2.FileDescriptorProto(name="older.proto", syntax="proto3")
    tokens = described.message_type.add()
    pb.Tokens.DESCRIPTOR.CopyToProto(tokens)
    del tokens.field[4:]
    older = message_factory.GetMessages([described], descriptor_pool.DescriptorPool())["Tokens"]
    signed = pb.Tokens(rows=2, ids=b"abcdefgh", labels=b"abcdefgh", row_lengths=[1, 1]).SerializeToString()
    assert "row_lengths" not in older.DESCRIPTOR.fields_by_name
    assert older.FromString(signed).SerializeToString(deterministic=True) == signed
