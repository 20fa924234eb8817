"""Tells whether two copies of a model are the same, wherever they lie and however they are sharded."""

import hashlib

from swarm.model.skeleton import Skeleton, block_part
from swarm.model.weights import Naming
from swarm.storage.models import ModelFiles

_SAMPLE = 64  # values


def fingerprint(skeleton: Skeleton, files: ModelFiles) -> str:
    """Of a few values of each tensor in the first and last block, and of those outside the blocks."""
    inner = {block_part(index) for index in range(1, len(skeleton.blocks) - 1)}
    sources, digest = Naming(skeleton).sources(files.names()), hashlib.sha256()
    for name in sorted(name for part in skeleton.parts.values() if part.name not in inner for name in part.shapes):
        for stored in sorted(sources.get(name, ()))[:1]:
            digest.update(files.sample(stored, _SAMPLE).float().numpy().data)
    return digest.hexdigest()
