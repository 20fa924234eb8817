"""A checkpoint as a Hugging Face folder, in the memory of one output file."""

import json
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from swarm.errors import DamagedCheckpoint, InputError
from swarm.model.stage import DTYPES
from swarm.storage.checkpoints import SLOT_SEPARATOR, Manifest, Name, read_shard
from swarm.storage.folder import Folder
from swarm.storage.models import WEIGHTS, WEIGHTS_INDEX
from swarm.storage.output import Output
from swarm.storage.tensorfile import write_tensors

FILE_BYTES = 2 << 30
_MARKER = "swarm-export.json"  # lists what an export wrote, which is all that the next may replace


def export(source: str, destination: str, step: int | None, precision: str, warn: Callable[[str], None]) -> int:
    """Returns the step exported."""
    output, target = Output(source), Folder(destination)
    if output.record() is None:
        raise InputError(f"{source} holds no run")
    present = target.sizes()
    if (present and _MARKER not in present) or target.fs.isfile(target.path):
        raise InputError(f"{destination} exists and is not an earlier export; choose an empty folder")
    name, manifest, plan = _verified(output, step, DTYPES[precision], warn)

    files = [f"model-{n:05d}-of-{len(plan):05d}.safetensors" for n in range(1, len(plan) + 1)]
    files = [WEIGHTS] if len(plan) == 1 else files
    assets = {asset: output.assets.read(asset) for asset in output.assets.sizes() if not asset.startswith(".")}
    config = json.loads(assets["config.json"]) | {"dtype": str(DTYPES[precision]).removeprefix("torch.")}
    assets["config.json"] = json.dumps(config, indent=2).encode()
    earlier = json.loads(target.read(_MARKER))["files"] if _MARKER in present else []
    for file in present.keys() & earlier:
        target.remove(file)
    target.write(_MARKER, json.dumps({"step": name.step, "files": [*files, WEIGHTS_INDEX, *assets]}).encode())

    weights = _weights(output.checkpoints.folder(name), manifest, DTYPES[precision])
    for file, sizes in zip(files, plan, strict=True):
        with target.stream(file) as stream:
            write_tensors(stream, dict(next(weights) for _ in sizes))
    next(weights, None)  # on to the last hash
    if len(files) > 1:
        weight_map = {tensor: file for file, sizes in zip(files, plan, strict=True) for tensor in sizes}
        index = {"metadata": {"total_size": sum(sum(sizes.values()) for sizes in plan)}, "weight_map": weight_map}
        target.write(WEIGHTS_INDEX, json.dumps(index, indent=2).encode())
    for asset, content in assets.items():
        target.write(asset, content)
    return name.step


def _weights(folder: Folder, manifest: Manifest, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    for shard in manifest.shards:
        for name, tensor in read_shard(folder, shard):
            if SLOT_SEPARATOR not in name:
                yield name, tensor.to(dtype) if tensor.is_floating_point() else tensor


def _verified(
    output: Output, step: int | None, dtype: torch.dtype, warn: Callable[[str], None]
) -> tuple[Name, Manifest, list[dict[str, int]]]:
    """The newest checkpoint whose hashes hold, with the sizes of its tensors grouped into files."""
    others = set()
    for name, manifest in output.checkpoints.newest_first(warn):
        if step not in (None, name.step):
            others.add(name.step)
            continue
        plan: list[dict[str, int]] = [{}]
        try:
            for tensor_name, tensor in _weights(output.checkpoints.folder(name), manifest, dtype):
                if plan[-1] and sum(plan[-1].values()) + tensor.nbytes > FILE_BYTES:
                    plan.append({})
                plan[-1][tensor_name] = tensor.nbytes
        except DamagedCheckpoint as error:
            warn(str(error))
            continue
        return name, manifest, plan
    if others:
        raise InputError(f"no checkpoint of step {step}; there are {', '.join(map(str, sorted(others)))}")
    raise InputError(f"{output.folder.url} holds no good checkpoint")
