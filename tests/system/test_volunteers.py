"""`swarm join`: volunteers train and serve, come and go, and fetch only what they hold."""

import json
import mmap
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch

from swarm import SwarmError
from swarm.cli.status import read_status
from swarm.model.meta_model import MetaModel, block_part, parse_config
from swarm.storage.model_files import ModelFiles
from swarm.wire import swarm_pb2 as pb
from swarm.wire.auth.pki import parse_invite
from swarm.wire.coordinator_channel import CoordinatorChannel, Refused, enroll
from swarm.worker.resource_limits import ResourceLimits
from tests.support.cli import Command, forked
from tests.support.reference_trainer import assert_exact, make_settings
from tests.support.serving_swarm import Serving, load_local, prompts
from tests.support.tiny_models import save_tiny_model
from tests.support.training_swarm import DEADLINE, Fault, Swarm, eventually

pytestmark = pytest.mark.slow
GPT2 = "openai-community/gpt2"
GENTLE = {"name": "sgd", "lr": 0.01, "clip_norm": None, "schedule": "constant"}


def test_volunteers_alone_train_checkpoint_roll_back_and_outlive_the_coordinator(tmp_path):
    settings = make_settings(tmp_path, "gpt2", workers=0, checkpoint={"every": 3}, timeouts={"grace": 1})
    with Swarm(settings, 0, hold_at=5, state=tmp_path / "state") as first:
        doomed = first.volunteer()
        first.events.wait("step", step=4)
        first.events.wait("checkpoint", step=3)
        doomed.kill()
        survivors = [first.volunteer() for _ in range(2)]
        first.events.wait("restore", step=3)
        first.release(until=8)
        first.events.wait("step", step=7)
        first.coordinator.stop()
        first.finish()
        with Swarm(settings, 0, state=tmp_path / "state") as second:
            second.finish()
        assert {event["pid"] for event in second.events.of("worker")} <= {process.pid for process in survivors}
        assert eventually(lambda: not any(process.is_alive() for process in survivors))
    assert_exact(settings, first.events, second.events)
    secrets = [first.events.wait("listening")[name].encode() for name in ("join", "connect")]
    assert not any(s in file.read_bytes() for file in Path(settings["output"]).rglob("*.*") for s in secrets)


def test_a_volunteer_gets_nothing_of_the_store(tmp_path, s3_url):
    settings = make_settings(tmp_path, output=s3_url, steps=4)
    runs = []
    for steps in (2, 4):  # the second run reads the first one's checkpoint
        with Swarm(settings | {"steps": steps, "optimizer": GENTLE}, 0) as run:
            invite = parse_invite(run.events.wait("listening")["join"])
            line = CoordinatorChannel(invite.address, enroll(invite))
            spec = line.describe().SerializeToString()
            assert not any(
                text.encode() in spec for text in (s3_url, str(tmp_path), os.environ["AWS_SECRET_ACCESS_KEY"])
            )
            with pytest.raises(Refused, match="no shard of the checkpoint"):
                line.read_shard(pb.FileRequest(file="head.safetensors", length=8))
            assert (
                "no shard" in line.write_shard(iter([pb.Upload(save=1, part="head", data=b"x")])).exception().details()
            )
            run.volunteer(environment={name: "" for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))})
            runs.append(run.finish())
    assert_exact(settings | {"optimizer": GENTLE}, *runs)


def test_quick_cycles_leave_no_ghost_and_a_crowd_stops_no_step(tmp_path):
    settings = make_settings(tmp_path, steps=10**6, optimizer=GENTLE | {"lr": 0.001})
    with Swarm(settings, 2) as run:
        events = run.events
        invite = run.events.wait("listening")["join"]
        events.wait("step")
        for cycle in range(20):
            events.joined(process := run.volunteer(), "active" if cycle % 2 else "joined")
            process.kill()
        eventually(lambda: len(read_status(invite)["workers"]) == 2 and run.coordinator.plane.connected == 2)
        assert len(events.active()) == 2 and eventually(lambda: len(run.coordinator.access_manager.auth._inside) <= 2)
        # One of the crowd never gets its weights, so these steps surely fall while a join is under way.
        stuck = run.volunteer(own_faults=[stall := Fault("put_state", "hang")])
        crowd = [run.volunteer() for _ in range(8)]
        assert run.struck(stall) == stuck.pid
        events.wait("step", len(events.of("step")) + 2)
        assert not events.of("worker", pid=stuck.pid, state="active")
        stuck.kill()
        for process in crowd:
            events.joined(process)
        events.wait("step", len(events.of("step")) + 2)
        run.coordinator.stop()
        run.finish()
    assert not events.of("restore") and not events.removed() and not events.said("waiting for")
    assert_exact(settings | {"steps": events.wait("stopped")["step"]}, events, tolerance=1e-3)


def test_a_volunteer_that_leaves_fails_no_request_and_others_wait_for_the_coordinator(tmp_path):
    name = save_tiny_model(tmp_path / "model")
    expected = load_local(name).generate(**prompts(), max_new_tokens=20)
    with Serving(name, tmp_path, [], wait=False) as serving:
        leaver, id = serving.volunteer()
        model = serving.model(timeout=1)

        def ask():
            while leaver.is_alive():
                assert torch.equal(model.generate(**prompts(), max_new_tokens=20), expected)

        with ThreadPoolExecutor() as pool:
            asking = [pool.submit(ask) for _ in range(3)]
            stayer, _ = serving.volunteer()
            leaver.terminate()
            assert [future.result(DEADLINE) for future in asking] == [None] * 3
        serving.events.wait("worker", worker=id, state="left")
        serving.crash_coordinator()
        serving.start_coordinator(serving.fleet)
        serving.events.joined(stayer)
        assert torch.equal(model.generate(**prompts(), max_new_tokens=20), expected)


@pytest.mark.parametrize("source", ["hub", "swarm"])
def test_a_quarter_is_fetched_once_within_the_memory_cap(tmp_path, source):
    meta_model = MetaModel(parse_config(ModelFiles(GPT2).read_json("config.json")))
    cap = 900 << 20
    quarter = 3 * 4 * meta_model.parts[block_part(0)].size
    with socket.socket() as nothing, Serving(GPT2, tmp_path, [], wait=False) as serving:
        nothing.bind(("127.0.0.1", 0))
        environment = {"HF_HOME": str(tmp_path / "empty"), "HF_HUB_CACHE": str(tmp_path / "empty")}
        environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{nothing.getsockname()[1]}"} if source == "swarm" else {}
        fetched = []
        for _ in range(2 if source == "hub" else 1):
            options = "--max-blocks", 3, "--cache", tmp_path / "cache", "--memory", cap
            with Command("join", serving.join, *options, environment=environment) as volunteer:
                active = volunteer.events.wait("worker", state="active")
                assert active["blocks"] == [[0, 3]]
                fetched += [sum(event["fetched_bytes"] for event in volunteer.events.of("contribution")[-1:])]
                status = Path(f"/proc/{active['pid']}/status").read_text()
                assert int(status.partition("VmHWM:")[2].split()[0]) << 10 <= cap
                assert "/ray/" not in Path(f"/proc/{active['pid']}/maps").read_text()
                assert bool(volunteer.events.said("comes from the swarm")) == (source == "swarm")
            serving.events.wait("worker", pid=active["pid"], state="lost")
        assert quarter <= fetched[0] <= 1.1 * quarter and fetched[1:] in ([], [0])


def test_a_worker_that_finds_itself_above_its_cap_leaves():
    loan = ResourceLimits("cpu", psutil.Process().memory_info().rss + (250 << 20))
    loan.enforce()
    assert loan.device.memory < 110 << 20
    with mmap.mmap(-1, 400 << 20) as ballast, pytest.raises(SwarmError, match="more than --memory allows"):
        ballast[:: mmap.PAGESIZE] = b"x" * (len(ballast) // mmap.PAGESIZE)
        loan.enforce()


def test_a_client_imports_no_ray_and_needs_no_copy_of_a_private_model(tmp_path):
    name = save_tiny_model(tmp_path / "model")
    code = "import swarm, sys, torch; model = swarm.DistributedModelForCausalLM.from_pretrained(); "
    code += "print([model.generate(torch.tensor([[5]]), max_new_tokens=5).tolist(), int('ray' in sys.modules)])"
    with Serving(name, tmp_path) as serving:
        result = subprocess.run(
            [sys.executable, "-c", code], env=os.environ | {"SWARM_INVITE": serving.invite}, capture_output=True
        )
    assert json.loads(result.stdout) == [load_local(name).generate(torch.tensor([[5]]), max_new_tokens=5).tolist(), 0]


def test_a_device_that_lacks_the_precision_is_told_so(tmp_path):
    with Swarm(make_settings(tmp_path, precision="bf16"), 0) as run:
        (process := run.volunteer(lacks=("bf16",), errors=tmp_path / "errors")).join(DEADLINE)
    assert not process.is_alive() and "the swarm computes in bf16, which this cpu" in (tmp_path / "errors").read_text()


def test_bad_input_to_join(tmp_path):
    with Serving(save_tiny_model(tmp_path / "model"), tmp_path, [], wait=False) as serving:
        for arguments, message in [
            ([serving.invite], "not for workers"),
            ([serving.join, "--memory", "lots"], "a size such as"),
            ([serving.join, "--memory", "100MB"], "leaves nothing for the model"),
        ]:
            result = forked("join", *arguments)
            assert result.returncode == 2 and message in result.stderr and "Traceback" not in result.stderr
    result = forked("join", serving.join)
    assert result.returncode == 1 and "cannot reach the swarm" in result.stderr
