"""What goes wrong only on a GPU: dead and shared cards, a full host, and 16-bit types."""

import json
import queue
import sys
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from swarm.errors import BadCall, InputError, SwarmError
from swarm.fleet.resources import ClusterResources, gpu_share
from swarm.precision import stored_precision
from swarm.scheduling.training.worker.interfaces import Bucket
from swarm.settings import ServeSettings, parse_section
from swarm.wire import serving_pb2 as sv
from swarm.wire import swarm_pb2 as pb
from swarm.worker import host_memory
from swarm.worker.device import find_device, is_out_of_memory
from swarm.worker.serving.role import ServingRole
from swarm.worker.training.state import buffers
from tests.support import stand_in_cuda
from tests.support.cli import Command, Training
from tests.support.engines import engine_of
from tests.support.no_skips import skip_for_hardware
from tests.support.reference_trainer import make_settings, train_alone
from tests.support.serving_swarm import Serving, load_local, prompts
from tests.support.stand_in_cuda.device import properties
from tests.support.tiny_models import save_tiny_model, tiny_config
from tests.support.training_swarm import PROCESSES, eventually
from tests.unit.test_serving_engine import WIDE, Client, Engine, held_span


def use_the_gpu():
    assert torch.ones(2, device="cuda").sum() == 2


@pytest.mark.gpu
def test_a_reference_model_on_the_gpu_asks_for_no_kernels(tmp_path):
    model = load_local(save_tiny_model(tmp_path)).cuda()
    assert not getattr(model, "use_kernels", False)


@pytest.mark.gpu
def test_a_forked_worker_can_use_the_gpu():
    process = PROCESSES.Process(target=use_the_gpu)
    process.start()
    process.join()
    assert process.exitcode == 0


@pytest.mark.gpu
@pytest.mark.stand_in
def test_a_serving_worker_outlives_a_bug_but_not_its_gpu(monkeypatch):
    engine = Engine(held_span(device=torch.device("cuda"), **WIDE))
    client = Client()
    with monkeypatch.context() as patch:
        patch.setattr(engine.context.runner, "run", lambda *_: 1 / 0)
        engine.send(engine.open(client), torch.ones(1, 2, 64))
        engine.run()
    assert [refusal.cause for refusal in client.refusals] == [sv.Refusal.FAILED]

    engine.send(engine.open(client), torch.ones(1, 2, 64))
    monkeypatch.setattr(properties, "sticky_error", "an illegal memory access was encountered")
    with pytest.raises(SwarmError, match=r"its GPU no longer works: .*illegal memory access"):
        engine.run()


def test_a_serving_worker_turns_cudnn_attention_off():
    torch.backends.cuda.enable_cudnn_sdp(True)
    settings = ServeSettings(model="m").model_dump_json()
    spec = pb.RunSpec(settings=settings, config=tiny_config().to_json_string(), served={"precision": "fp32"})
    services = SimpleNamespace(note_progress=0, group=None)
    ServingRole(spec, pb.Machine(is_volunteer=True), find_device(1 << 26, kind="cpu"), services)
    assert not torch.backends.cuda.cudnn_sdp_enabled()


def test_every_way_of_running_out_of_memory_is_recognised():
    texts = "MPS backend out of memory (MPS allocated: 9 GB)", "CUDA error: out of memory", "CUBLAS_STATUS_ALLOC_FAILED"
    assert all(is_out_of_memory(RuntimeError(text)) for text in texts)
    assert not is_out_of_memory(RuntimeError("CUDA error: an illegal memory access was encountered"))


def share_of(gpus, workers, setting="auto", is_private=True):
    settings = parse_section(ServeSettings, {"model": "m", "gpus_per_worker": setting})
    return gpu_share(ClusterResources(gpus, True, (), "", False, False), settings, workers, is_private)


def test_workers_share_cards_where_no_more_can_come():
    assert [share_of(1, workers) for workers in (0, 1, 2, 3, 6)] == [1, 1, 0.5, 0.3333, 0.1666]
    assert share_of(2, 3) == 0.5 and share_of(1, 4, is_private=False) == 1
    assert share_of(1, 1, "0.29") == 0.29 and share_of(0, 9, 0.5, is_private=False) == 0.5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((1, 3, 0.4), "3 workers do not fit on 1 GPU"),
        ((0, 1), "has no GPU"),
        ((8, 1, 2), "gpus_per_worker: a worker uses from 0.01 to 1 GPU"),
        ((8, 1, 0), "from 0.01 to 1"),
        ((8, 1, "half"), "gpus_per_worker"),
    ],
)
def test_shares_that_cannot_be_had(arguments, message):
    with pytest.raises(InputError, match=message):
        share_of(*arguments)


@pytest.mark.gpu
@pytest.mark.stand_in
def test_a_share_of_a_card_is_planned_with_and_enforced(monkeypatch):
    monkeypatch.setattr(properties, "total_memory", 16 << 30)
    monkeypatch.setattr(properties, "memory_fraction", 1.0)
    whole = find_device(kind="cuda")
    assert properties.memory_fraction == 1
    quarter = find_device(kind="cuda", gpu_share=0.25)
    assert 0.2 * (16 << 30) < properties.memory_fraction * (16 << 30) < 4 << 30
    assert 3 << 30 < quarter.memory < properties.memory_fraction * (16 << 30)
    assert quarter.host_memory == pytest.approx(whole.host_memory / 4)


@pytest.mark.slow
def test_two_ray_actors_train_on_one_card(tmp_path):
    if not stand_in_cuda.is_possible():
        skip_for_hardware("a machine with no GPU, and the CPU build of PyTorch for Linux")
    settings = make_settings(tmp_path, workers=2, steps=2, precision="fp32")
    environment = stand_in_cuda.environment() | {"RAY_OVERRIDE_RESOURCES": '{"GPU": 1}'}
    with Training(settings, environment=environment) as training:
        training.events.wait("done")
        assert training.finish() == 0
    events = training.events.all
    devices = {event["worker"]: event["device"] for event in events if event["event"] == "worker"}
    assert list(devices.values()) == [properties.name] * 2
    losses = [event["loss"] for event in events if event["event"] == "step"]
    assert losses == pytest.approx(train_alone(settings).losses, rel=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("is_host_full", [False, True])
def test_snapshots_wait_on_disk_when_the_host_is_full(tmp_path, monkeypatch, is_host_full):
    engine = engine_of(make_settings(tmp_path), kind="cuda")
    parameters = engine.parameters
    group = parameters.groups[0]
    expected = torch.stack([row.read(group.whole).cpu() for row in group.rows])
    monkeypatch.setattr(host_memory, "available_bytes", lambda: 0 if is_host_full else host_memory.total_bytes())
    from_disk = []
    read = buffers.SnapshotFile._read
    monkeypatch.setattr(buffers.SnapshotFile, "_read", lambda *arguments: from_disk.append(1) or read(*arguments))

    donated = parameters.copy_state(Bucket(0, 0, 1))
    group.rows[0].write(group.whole, torch.zeros(group.size, device="cuda"))
    assert not from_disk and torch.equal(donated.read(), expected)
    assert len(from_disk) == (3 if is_host_full else 0)

    reports = queue.SimpleQueue()
    parameters._services.report = reports.put
    parameters.save(pb.Save(save=1, step=1, parts=list(group.parts)[:1]))
    saved = reports.get(timeout=60)
    assert not saved.error and len(saved.shards) == 1
    assert len(from_disk) == (6 if is_host_full else 0)


def test_a_containers_limit_counts_but_its_page_cache_does_not(tmp_path, monkeypatch):
    monkeypatch.setattr(host_memory, "_CGROUP", tmp_path)
    (tmp_path / "memory.max").write_text("9000\n")
    (tmp_path / "memory.stat").write_text("anon 3000\nfile 5000\nshmem 1000\n")
    assert host_memory.has_room_for_snapshot(1900) and not host_memory.has_room_for_snapshot(2100)


@pytest.mark.slow
def test_a_model_that_overflows_in_fp16_is_refused_at_the_start(tmp_path):
    name = save_tiny_model(tmp_path / "model")
    weights = load_file(tmp_path / "model/model.safetensors")
    # Only real tokens overflow: the random hidden states of the other probe are far smaller than these embeddings.
    weights["model.embed_tokens.weight"] = 65_000 * weights["model.embed_tokens.weight"].sign()
    weights["model.layers.0.mlp.down_proj.weight"] *= 5000
    save_file(weights, tmp_path / "model/model.safetensors", {"format": "pt"})
    with Serving(name, tmp_path, [4], wait=False, precision="fp16") as serving:
        error = eventually(lambda: serving.error or serving.events.of("ready"))
        assert isinstance(error, InputError) and "overflows in fp16" in str(error)


@pytest.mark.slow
def test_data_parallel_is_refused_with_a_remedy(tmp_path, monkeypatch):
    replicate = sys.modules["torch.nn.parallel.replicate"]
    monkeypatch.setattr(replicate, "_broadcast_coalesced_reshape", lambda tensors, *_, **__: [tensors] * 2)
    with Serving(save_tiny_model(tmp_path / "model"), tmp_path, [4], precision="fp16") as serving:
        model = serving.model()
        assert model(**prompts()).logits.isfinite().all()
        with pytest.raises(BadCall, match="CUDA_VISIBLE_DEVICES=0"):
            replicate.replicate(model, [0, 1])


@pytest.mark.slow
def test_a_swarm_of_volunteers_serves_in_the_stored_type(tmp_path):
    assert [stored_precision(config) for config in ({}, {"torch_dtype": "float16"})] == ["fp32", "fp16"]
    name = save_tiny_model(tmp_path / "model")
    config = tmp_path / "model/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"dtype": "bfloat16"}))
    with Command("serve", name, "--workers", 0, "--state", tmp_path / "state") as server:
        server.events.wait("listening")
        assert server.events.said("serving in bf16")
