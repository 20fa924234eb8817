"""Variants of local steps in one process, on a Llama of 117,000 parameters. The defaults were chosen with it.

python -m benchmarks.local_steps_model TEXT_FILE ["replicas=4 every=30 momentum=0.9" ...]

Each argument sets fields of `Variant`, and takes about 15 seconds. The replicas are one batch of matrices.
"""

import json
import math
import sys
from pathlib import Path
from typing import NamedTuple

import torch
from torch.nn import functional

from benchmarks.common import report

SEQ_LEN = 64
WIDTH = 64
INNER = 176
BLOCKS = 2
HEADS = 2
VOCABULARY = 128
WARMUP = 30
CHUNK = 1024
_BLOCK = [(3 * WIDTH, WIDTH), (WIDTH, WIDTH), (2 * INNER, WIDTH), (WIDTH, INNER), (1, WIDTH), (1, WIDTH)]
SHAPES = [(VOCABULARY, WIDTH), *_BLOCK * BLOCKS, (1, WIDTH), (VOCABULARY, WIDTH)]
SIZES = [math.prod(shape) for shape in SHAPES]
PADDING = -sum(SIZES) % CHUNK
_ANGLES = torch.arange(SEQ_LEN)[:, None] * 1e4 ** (-torch.arange(0, WIDTH // HEADS, 2) / (WIDTH // HEADS))
ROTATIONS = torch.polar(torch.ones_like(_ANGLES), _ANGLES)[:, None, None]


class Variant(NamedTuple):
    replicas: int = 1  # One is exact training.
    lr: float = 3e-3
    steps: int = 900
    batch: int = 16
    every: int = 30
    outer_lr: float = 1.0
    momentum: float = 0.0
    density: float = 0.0  # With 0, updates are whole and exact.
    fragments: int = 0  # With 0, the whole model is merged at once, with no delay.
    resets: bool = False  # As in SparseLoCo, weights return to the anchor and a buffer keeps what was not sent.


VARIANTS = [
    "",
    "lr=0.005",
    "replicas=4 outer_lr=0.7 momentum=0.9",
    "replicas=4 momentum=0.5",
    "replicas=4",
    "replicas=4 every=8",
    "replicas=4 density=0.125 fragments=6 resets=true",
    "replicas=4 density=0.125 fragments=6",
    "replicas=4 density=0.03125 every=10 fragments=2",
    "replicas=4 density=0.03125 every=10 fragments=5",
    "replicas=4 density=0.03125 every=10 fragments=10 outer_lr=1.5",
]


def _norm(hidden, weight):
    return hidden * torch.rsqrt((hidden * hidden).mean(-1, keepdim=True) + 1e-6) * weight


def _attention(projected):
    query_key, value = projected.view(-1, SEQ_LEN, 3, HEADS, WIDTH // HEADS).split([2, 1], 2)
    rotated = torch.view_as_real(torch.view_as_complex(query_key.unflatten(-1, (-1, 2))) * ROTATIONS).flatten(-2)
    heads = [each.transpose(1, 2) for each in (*rotated.unbind(2), value.squeeze(2))]
    attended = functional.scaled_dot_product_attention(*heads, is_causal=True)
    return attended.transpose(1, 2).reshape(len(projected), -1, WIDTH)


def _loss(weights, ids):
    """Both have a row for each replica."""
    count = len(weights)
    pieces = weights.split([*SIZES, PADDING], 1)
    embedding, *blocks, norm, head = (each.view(count, *shape) for each, shape in zip(pieces, SHAPES, strict=False))
    own_ids = ids.reshape(count, -1) + VOCABULARY * torch.arange(count)[:, None]
    hidden = functional.embedding(own_ids, embedding.reshape(-1, WIDTH))
    for start in range(0, len(blocks), len(_BLOCK)):
        projection, output, gate_up, down, first_norm, second_norm = blocks[start : start + len(_BLOCK)]
        hidden = hidden + _attention(_norm(hidden, first_norm) @ projection.mT) @ output.mT
        normed = _norm(hidden, second_norm)
        gate, up = gate_up.chunk(2, 1)
        hidden = hidden + (functional.silu(normed @ gate.mT) * (normed @ up.mT)) @ down.mT
    labels = functional.pad(ids[..., 1:], (0, 1), value=-100)
    return functional.cross_entropy((_norm(hidden, norm) @ head.mT).view(-1, VOCABULARY), labels.reshape(-1))


def _top_k(drift, density):
    """Keep the largest of each chunk, with a sign and one of two magnitudes."""
    chunks = drift.reshape(-1, CHUNK)
    sizes, places = chunks.abs().topk(int(CHUNK * density))
    magnitudes = sizes.view(len(sizes), 2, -1).mean(2)
    for _ in range(3):
        choices = (sizes[..., None] - magnitudes[:, None]).abs().argmin(2)
        magnitudes = magnitudes.scatter_reduce(1, choices, sizes, "mean", include_self=False)
    values = magnitudes.gather(1, choices) * chunks.gather(1, places).sign()
    return torch.zeros_like(chunks).scatter_(1, places, values).view(drift.shape)


class _Outer:
    def __init__(self, variant, weights):
        self._variant = variant
        self._weights = weights
        self._anchor = weights[0].clone()
        self._momentum = torch.zeros_like(self._anchor)
        self._errors = torch.zeros_like(weights)
        self._in_flight = None

    def after(self, step):
        every = self._variant.every
        fragments = self._variant.fragments
        turn = step * fragments // every
        if not fragments and step % every == 0:
            self._merge(*self._send(slice(None)))
        elif turn > (step - 1) * fragments // every:
            if self._in_flight:
                self._merge(*self._in_flight)
            chunks = len(self._anchor) // CHUNK
            ends = (chunks * (turn % fragments + end) // fragments * CHUNK for end in (0, 1))
            self._in_flight = self._send(slice(*ends))

    def _drift(self, where):
        return self._errors[:, where] + self._anchor[where] - self._weights[:, where]

    def _send(self, where):
        density = self._variant.density
        return where, _top_k(self._drift(where), density) if density else self._drift(where)

    def _merge(self, where, sent):
        variant = self._variant
        unsent = self._drift(where) - sent
        self._momentum[where] = variant.momentum * self._momentum[where] + sent.mean(0)
        self._anchor[where] -= variant.outer_lr * (sent.mean(0) + variant.momentum * self._momentum[where])
        if variant.resets:
            self._errors[:, where] = unsent
        self._weights[:, where] = self._anchor[where] - (0 if variant.resets else unsent)


def train(variant, rows):
    """Return the first replica's loss on a third of the rows' last tenth, which is held out."""
    count = len(rows) * 9 // 10
    torch.manual_seed(0)
    first = [torch.ones(WIDTH) if shape[0] == 1 else 0.02 * torch.randn(shape).view(-1) for shape in SHAPES]
    weights = functional.pad(torch.cat(first), (0, PADDING)).repeat(variant.replicas, 1).requires_grad_()
    optimizer = torch.optim.AdamW([weights], weight_decay=0, fused=True)
    outer = _Outer(variant, weights.detach())
    order = torch.cat([torch.randperm(count) for _ in range(variant.steps * variant.batch // count + 1)])
    for done, batch in zip(range(variant.steps), order.split(variant.batch), strict=False):
        cosine = (1 + math.cos(math.pi * (done - WARMUP) / (variant.steps - WARMUP))) / 2
        optimizer.param_groups[0]["lr"] = variant.lr * (done / WARMUP if done < WARMUP else cosine)
        weights.grad = None
        (variant.replicas * _loss(weights, rows[batch].view(variant.replicas, -1, SEQ_LEN))).backward()
        weights.grad *= (1 / (weights.grad.norm(dim=1, keepdim=True) + 1e-6)).clamp(max=1)
        optimizer.step()
        if variant.replicas > 1:
            outer.after(done + 1)
    with torch.no_grad():
        return _loss(weights[:1], rows[count::3][None]).item()


if __name__ == "__main__":
    torch.set_num_threads(1)
    text = torch.tensor(list(Path(sys.argv[1]).read_bytes()))
    rows = text[: len(text) // SEQ_LEN * SEQ_LEN].view(-1, SEQ_LEN)
    for words in sys.argv[2:] or VARIANTS:
        fields = {key: json.loads(value) for key, value in (word.split("=") for word in words.split())}
        report(words or "exact training", f"{train(Variant(**fields), rows):.4f}")
