"""A served model on real worker processes without Ray, and its local twin to compare with."""

import contextlib
import copy
import os
import signal
import threading
from pathlib import Path

import peft
import torch
from transformers import AutoModelForCausalLM

from swarm import DistributedModelForCausalLM
from swarm.cli.status import read_status
from swarm.client import probe
from swarm.coordinator.serving.adapter_store import AdapterStore
from swarm.coordinator.serving.coordinator import ServingCoordinator
from swarm.coordinator.serving.preflight import resolve_served_model
from swarm.coordinator.state_dir import StateDir
from swarm.model.weights import derive_seed
from swarm.settings import ApiSettings, ServeSettings
from swarm.web.api.deployment import Deployment
from swarm.web.api.front_end import FrontEnd
from swarm.web.app import WebApp
from tests.support.tiny_models import VOCABULARY
from tests.support.training_swarm import DEADLINE, Events, ProcessFleet, eventually


class Serving:
    """`workers` has each one's most blocks, or its options."""

    def __init__(self, model, folder, workers=(2, 2), faults=(), wait=True, site=None, api=None, **settings):
        self.name = str(model)
        self.folder = Path(folder)
        self._faults = faults
        self._served = resolve_served_model(ServeSettings(model=self.name, **settings), print).on_devices("fp32")
        self.api = None
        if api is not None:
            self._adapters = api.get("adapter", {})
            self.deployment = Deployment.beside_coordinator(self._served, ApiSettings(**api))
            self.api = FrontEnd([self.deployment], ApiSettings(**api))
        self._site = WebApp((None, None), print, api=self.api) if self.api else site
        options = [worker if isinstance(worker, dict) else {"max_blocks": worker} for worker in workers]
        self.fleet = ProcessFleet(options, faults, self.folder, replace=False)
        self._models = []
        self.start_coordinator(self.fleet)
        if wait:
            self.events.wait("ready")

    def start_coordinator(self, fleet):
        self.events = Events()
        self.error = None
        state = StateDir(self.folder / "state", "")
        adapters = None
        if self.api:
            adapters = AdapterStore(state, self.deployment.name, self.deployment.load_adapter, self._adapters)
        self.coordinator = ServingCoordinator(
            self._served, fleet, self.events.add, probe, state, event_sink=self._site, adapters=adapters
        )
        self._thread = threading.Thread(target=self._serve, args=(self.events,), daemon=True)
        self._thread.start()
        listening = self.events.wait("listening")
        self.invite = listening["connect"]
        self.join = listening["join"]

    def _serve(self, events):
        try:
            self.coordinator.serve()
        except Exception as error:
            self.error = error
        events.close()

    def crash_coordinator(self):
        """It says no goodbye, and leaves its workers running."""
        coordinator = self.coordinator
        coordinator.plane.close = lambda *_, **__: (
            coordinator.access_manager.server.stop(0).wait(),
            coordinator.access_manager.state.close(),
        )
        coordinator.stop()
        self._thread.join(DEADLINE)

    def model(self, kind=DistributedModelForCausalLM, **options):
        self._models.append(kind.from_pretrained(self.name, swarm=self.invite, **options))
        return self._models[-1]

    def add(self, **options):
        """A further worker, once it serves and every client knows."""
        id = self.fleet.add(**options)
        self.events.wait("worker", worker=id, state="active")
        eventually(lambda: all(id in model.swarm.workers for model in self._models))
        return id

    def volunteer(self, **options):
        """Its process and id, once it serves and every client knows."""
        id = self.events.joined(process := self.fleet.volunteer(self.events, **options))
        eventually(lambda: all(id in model.swarm.workers for model in self._models))
        return process, id

    def signal(self, worker, number=signal.SIGKILL):
        os.kill(self.fleet.processes[worker].pid, number)

    @property
    def engine(self):
        """The API's generation engine, once it has loaded."""
        return self.deployment.engine.result()

    def status(self):
        return {worker["worker"]: worker for worker in read_status(self.invite)["workers"]}

    def sessions(self):
        return sum(worker["sessions"] for worker in self.status().values())

    def cache_used(self):
        return sum(member.load.cache_used for member in list(self.coordinator.plane.view.members.values()))

    def fired(self, fault):
        return fault.marker(self.folder).exists()

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        for model in self._models:
            model.swarm.close()
        self.fleet.close()
        with contextlib.suppress(Exception):
            self.coordinator.stop()
            self._thread.join(10)
        assert kind or all(map(self.fired, self._faults)), "a fault never fired"


def load_local(name, kind=AutoModelForCausalLM, **options):
    return kind.from_pretrained(name, **{"dtype": torch.float32} | options)


def prompts(rows=2, length=9, padding=3, seed=0):
    """Left-padded."""
    ids = torch.randint(3, VOCABULARY, (rows, length), generator=torch.Generator().manual_seed(seed))
    mask = (torch.arange(length) >= (torch.arange(rows) % 2 * padding)[:, None]).long()
    return {"input_ids": ids * mask, "attention_mask": mask}


def assert_close(actual, expected, tolerance=1e-4):
    """Relative to the whole tensor."""
    assert actual.shape == expected.shape and expected.norm() > 0
    assert (actual - expected).norm() <= tolerance * expected.norm()


def batch(rows=6):
    inputs = prompts(rows, 32)
    targets = inputs["attention_mask"].cumsum(1) > 1  # none is predicted from padding
    return inputs | {"labels": inputs["input_ids"].masked_fill(~targets, -100)}


def lora(**options):
    return peft.LoraConfig(**{"r": 4, "lora_alpha": 8, "task_type": "CAUSAL_LM"} | options)


def adapted(model, config, seed=0):
    """With values that depend on their names, and are far from doing nothing."""
    torch.manual_seed(seed)
    model = peft.get_peft_model(model, copy.deepcopy(config)).eval()
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            noise = torch.randn(parameter.shape, generator=torch.Generator().manual_seed(derive_seed(seed, name)))
            parameter.data = 0.1 * noise + (parameter.data if "modules_to_save" in name else 0)
    return model


def assert_same_gradients(model, local, inputs, loss=lambda outputs: outputs.loss, between=lambda: None):
    losses = [loss(each(**inputs)) for each in (model, local)]
    assert_close(*losses)
    between()
    for each, value in zip((model, local), losses, strict=True):
        each.zero_grad()
        value.backward()
    actual, expected = (
        {n: p.grad for n, p in each.named_parameters() if p.grad is not None and p.grad.any()}
        for each in (model, local)
    )
    assert expected and actual.keys() == expected.keys()
    for name, gradient in expected.items():
        assert_close(actual[name], gradient)
