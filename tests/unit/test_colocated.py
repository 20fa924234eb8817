"""A training worker's weights as they are served, in each of their forms, against the stage that trains them."""

from unittest import mock

import pytest
import torch

from swarm.model.serving.span import ForwardArgs
from swarm.model.training.stage import StageInputs
from swarm.settings import parse_settings
from swarm.wire import rounds
from swarm.wire import serving_pb2 as sv
from swarm.wire import swarm_pb2 as pb
from swarm.worker.colocated import weights
from swarm.worker.colocated.server import ColocatedServer, Held
from swarm.worker.device import find_device
from swarm.worker.file_access import DirectFileAccess
from swarm.worker.training.context import TrainingContext
from swarm.worker.training.engine import TrainingEngine
from tests.support.reference_trainer import make_settings
from tests.support.tiny_models import tiny_config

IDS = torch.tensor([[5, 9, 3, 77, 41, 9, 20]])
LORA = {"r": 4, "alpha": 16}


class Worker:
    """One process with both stages of a model whose trained tensors have moved far from their start."""

    def __init__(self, folder, family, precision="fp32", memory=64 << 20, **changes):
        settings = parse_settings(make_settings(folder, family, **changes))
        config = tiny_config(family).to_json_string()
        spec = pb.RunSpec(settings=settings.model_dump_json(), config=config, colocated=sv.ServedModel())
        services = mock.Mock(file_access=DirectFileAccess(), group=None)
        device = find_device(memory, kind="cpu")
        self.engine = TrainingEngine(TrainingContext(spec), device, pb.Profile(), services)
        partition = pb.Partition(bounds=[0, 4], precision=precision)
        self.engine.parameters.load(pb.Load(partition=partition, stages=[0]))
        self.engine.retain(partition, [0], [0])
        self.held = Held(0, [(0, 4)])
        self.update()
        self.server = ColocatedServer(spec, "w", device.torch, services, lambda: self.held, self.engine.current_weights)

    def update(self):
        group = self.engine.parameters.groups[0]
        noise = torch.randn(group.size, generator=torch.Generator().manual_seed(self.held.version))
        group.rows[0].write(group.whole, group.rows[0].read(group.whole) + 0.05 * noise)
        self.held = self.held._replace(version=self.held.version + 1)

    def trained_log_probs(self):
        return self.engine._stages[0].current_model().score(StageInputs(IDS, IDS, None, None))

    @torch.no_grad()
    def served_log_probs(self):
        replica = self.server._replica_for(self.held.version)
        entry = rounds.Entry(1, 0, 7, 0, 7, 0, 7, 0)
        hidden = replica.embed(sv.Round(entries=rounds.encode_entries([entry]), tokens=IDS.int().numpy().tobytes()))
        output = replica.context.span.run(ForwardArgs(0, 4, hidden[None], torch.arange(7)[None]))
        return replica._ends.logits(output[0, :-1]).log_softmax(1)[torch.arange(6), IDS[0, 1:]]

    def open_session(self, version):
        stream = mock.Mock(credential="coordinator")
        request = sv.OpenSession(id=bytes(16), span={"end": 4}, rows=1, tokens=4, is_for_rounds=True, weights=version)
        self.server.handle_request(stream, request, None)
        return stream.refuse.call_args and stream.refuse.call_args.args[0]


@pytest.mark.parametrize(
    ("family", "precision", "lora", "has_room"),
    [
        ("qwen2", "fp32", None, False),
        ("gemma2", "fp32", None, True),
        ("lfm2", "fp32", None, True),
        ("gpt2", "fp32", LORA, False),
        ("qwen2", "fp32", LORA | {"target_modules": ["k_proj"], "trainable_tokens": [9, 77]}, True),
        ("llama", "fp32", LORA | {"modules_to_save": ["o_proj", "lm_head", "norm"]}, True),
        ("mixtral", "fp32", LORA | {"quantize": "int4"}, True),
        ("qwen2", "bf16", LORA | {"target_modules": ["q_proj", "down_proj"]}, True),
        ("llama", "bf16", None, False),
    ],
)
def test_what_is_served_is_what_is_trained_after_each_update(tmp_path, monkeypatch, family, precision, lora, has_room):
    if not has_room:
        monkeypatch.setattr(weights, "_COPIES_SHARE", 0)
    worker = Worker(tmp_path, family, precision, lora=lora)
    tolerance = 1e-4 if precision == "fp32" else 0.05
    earlier = worker.served_log_probs()
    assert earlier == pytest.approx(worker.trained_log_probs(), abs=tolerance)
    worker.update()
    assert worker.served_log_probs() == pytest.approx(worker.trained_log_probs(), abs=tolerance)
    assert worker.served_log_probs() != pytest.approx(earlier, abs=tolerance)


def test_only_the_named_weights_are_served_and_their_caches_end_with_them(tmp_path):
    worker = Worker(tmp_path, "llama")
    assert worker.open_session(2).cause == sv.Refusal.NOT_HELD
    assert worker.open_session(1) is None
    worker.update()
    assert worker.open_session(1).cause == sv.Refusal.NOT_HELD
    assert worker.open_session(2) is None  # The id would be taken if the first session had stayed.


def test_a_worker_with_no_room_beside_its_training_state_says_so(tmp_path):
    refusal = Worker(tmp_path, "llama", memory=1 << 19).open_session(1)
    assert refusal.cause == sv.Refusal.TOO_LARGE and "for generating beside its training state" in refusal.text
