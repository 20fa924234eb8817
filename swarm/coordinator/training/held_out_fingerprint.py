"""A digest of what a held-out loss is measured on, and how. Two losses are comparable only if it is the same."""

import hashlib
import json

import numpy as np

from swarm.data.batches import Batch
from swarm.model.losses.base import Loss
from swarm.model.losses.user_loss import source_digest
from swarm.settings import Objective


def held_out_fingerprint(objective: Objective, loss: Loss, held_out: Batch | None, inference_digest: str) -> str:
    keys = objective.model_dump_json(exclude_defaults=True, exclude={"reward_timeout"})
    source = source_digest(type(loss)) if objective.loss else ""
    fingerprint = hashlib.sha256(f"{objective.name} {keys}{source}{inference_digest}".encode())
    for sequence in held_out.sequences if held_out else ():
        fingerprint.update(np.asarray([sequence.ids, sequence.labels], "<i4").tobytes())
        for named in (sequence.per_sequence, sequence.per_target):
            for name in sorted(named):
                values = np.asarray(named[name], "<f8")
                fingerprint.update(f"{name} {values.shape}".encode() + values.tobytes())
        if sequence.prompt_row:
            fingerprint.update(json.dumps(sorted(sequence.prompt_row.columns.items()), default=str).encode())
    return fingerprint.hexdigest()[:16]
