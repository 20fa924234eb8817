"""Sparse local steps in one process, written from their description in docs/memory-and-communication.md."""

import copy
import math

import torch
from torch.nn import functional

from tests.support.reference_trainer import Trainee, batch_at, load, pad

ALIGNMENT = 256
CHUNK = 4096


def flatten(model):
    return torch.cat([functional.pad(p.detach().flatten(), (0, -p.numel() % ALIGNMENT)) for p in model.parameters()])


def unflatten(flat, model):
    start = 0
    for parameter in model.parameters():
        parameter.data.copy_(flat[start : start + parameter.numel()].view_as(parameter))
        start += math.ceil(parameter.numel() / ALIGNMENT) * ALIGNMENT


def signs_of_the_largest(values, density):
    """Top-k with one bit a value."""
    width = math.ceil(len(values) / math.ceil(len(values) / CHUNK))
    chunks = []
    for chunk in values.split(width):
        largest = chunk.abs().argsort(descending=True)[: round(density * width)]
        chunks.append(torch.zeros_like(chunk))
        chunks[-1][largest] = chunk[largest].sign() * chunk[largest].abs().mean().bfloat16().float()
    return torch.cat(chunks)


class SparseReplicas:
    """The replicas of one stage. They take turns at a step's microbatches, in the order of `replicas`."""

    def __init__(self, settings, count):
        self._settings = settings
        self._local = settings["local_steps"]
        self.replicas = [Trainee(settings, load(settings["model"])) for _ in range(count)]
        self._anchor = flatten(self.replicas[0].model)
        self._momentum = torch.zeros_like(self._anchor)
        self._targets = dict.fromkeys(self.replicas, 0)
        self._sent = None
        self.losses = []
        self.norms = []

    def lose(self, number):
        del self._targets[self.replicas.pop(number)]
        self._sent = None

    def join(self):
        joiner = Trainee(self._settings, load(self._settings["model"]))
        unflatten(self._anchor, joiner.model)
        self.replicas.append(joiner)
        self._targets[joiner] = 0
        self._sent = None

    def resume(self):
        """Every replica starts from the state of the first, which wrote the checkpoint."""
        self.replicas = [copy.deepcopy(self.replicas[0]) for _ in self.replicas]
        self._targets = dict.fromkeys(self.replicas, 0)
        self._sent = None

    def train_to(self, last):
        every, fragments = self._local["every"], self._local["fragments"]
        blocks = len(self._anchor) // ALIGNMENT
        for done in range(len(self.losses), last):
            turn = done * fragments // every
            fragment = slice(*(blocks * (turn % fragments + end) // fragments * ALIGNMENT for end in (0, 1)))
            if self._sent is None:
                drifts = [(self._anchor - flatten(replica.model))[fragment] for replica in self.replicas]
                self._sent = [signs_of_the_largest(drift, self._settings["compression"]["density"]) for drift in drifts]
            self._inner_step(batch_at(self._settings, done + 1))
            if (done + 1) * fragments // every > turn:
                self._merge(fragment)

    def _inner_step(self, batch):
        results = []
        for number, replica in enumerate(self.replicas):
            size = self._settings["microbatch_size"]
            rows = [row for n, row in enumerate(batch) if n // size % len(self.replicas) == number]
            count = int((pad(rows)["labels"][:, 1:] != -100).sum())
            results.append((count, *replica.step(rows)))
            self._targets[replica] += count
        self.losses.append(sum(count * loss for count, loss, _ in results) / sum(count for count, *_ in results))
        self.norms.append(sum(norm for *_, norm in results) / len(results))

    def _merge(self, fragment):
        pairs = list(zip(self.replicas, self._sent, strict=True))
        mean = sum(self._targets[replica] * sent for replica, sent in pairs) / sum(self._targets.values())
        self._momentum[fragment] = self._local["momentum"] * self._momentum[fragment] + mean
        outer_step = self._local["lr"] * (mean + self._local["momentum"] * self._momentum[fragment])
        self._anchor[fragment] -= outer_step
        for replica, sent in pairs:
            weights = flatten(replica.model)
            weights[fragment] += sent - outer_step
            unflatten(weights, replica.model)
        self._targets = dict.fromkeys(self.replicas, 0)
        self._sent = None
