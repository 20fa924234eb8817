"""Exports a checkpoint as a Hugging Face or PEFT folder, with one output file in memory at a time."""

import json
import math
from collections.abc import Callable
from typing import Literal

from swarm.errors import DamagedCheckpoint, InputError
from swarm.model.common import DTYPES
from swarm.model.meta_model import STORED_VOCABULARY_KEY, take_quantization
from swarm.model.weight_names import NamedTensors
from swarm.storage.base_model import BaseModel
from swarm.storage.checkpoints import SLOT_SEPARATOR, CheckpointId, Manifest, read_shard
from swarm.storage.folder import Folder
from swarm.storage.lora_export import ADAPTER_CONFIG, ADAPTER_WEIGHTS, LoraExporter
from swarm.storage.model_card import MODEL_CARD, model_card
from swarm.storage.model_files import WEIGHTS, WEIGHTS_INDEX
from swarm.storage.output import Output
from swarm.storage.safetensors_io import write_tensors

FILE_BYTES = 2 << 30
_MARKER = "swarm-export.json"  # It lists what an export wrote, which is all that the next one may replace.
Weights = Callable[[CheckpointId, Manifest], NamedTensors]
FilePlan = list[dict[str, int]]  # For each output file, the bytes of each of its tensors.


def export(
    source: str,
    destination: str,
    step: int | Literal["best"] | None,
    precision: str,
    warn: Callable[[str], None],
    merge: bool = False,
    base: str | None = None,
) -> int:
    """Export a step's checkpoint, the best or the newest, and return its step.

    `merge` is for a LoRA run. `base` is where the run's base model is now, if it has moved.
    """
    output = Output(source)
    target = Folder(destination)
    dtype = DTYPES[precision]
    record = output.record()
    if record is None:
        raise InputError(f"{source} holds no run")
    if step == "best":
        step = output.checkpoints.best_step()
    is_lora = bool(record.identity.get("lora"))
    present = target.sizes()
    if (present and _MARKER not in present) or target.fs.isfile(target.path):
        raise InputError(f"{destination} exists and is not an earlier export; choose an empty folder")
    assets = _read_assets(output.assets)
    config = assets.pop("config.json")
    base_model = BaseModel(record, config, base)
    if not is_lora and (merge or (base and not base_model.is_multimodal)):
        raise InputError(f"--merge and --base are for runs with lora, and {source} trained the whole model")
    is_adapter = is_lora and not merge
    has_towers = base_model.is_multimodal and not is_adapter

    def weights_of(name: CheckpointId, manifest: Manifest) -> NamedTensors:
        tensors = _trained(output.checkpoints.folder(name), manifest)
        if merge:
            tensors = LoraExporter(base_model, manifest.settings).merged_weights(dict(tensors))
        if is_adapter:
            tensors = LoraExporter(base_model, manifest.settings).peft_weights(tensors)
        rounded = ((key, tensor.to(dtype) if tensor.is_floating_point() else tensor) for key, tensor in tensors)
        return base_model.with_towers(rounded, dtype) if has_towers else rounded

    file_bytes = math.inf if is_adapter else FILE_BYTES
    name, manifest, plan = _verified(output, step, weights_of, file_bytes, warn)
    if is_adapter:
        files = [ADAPTER_WEIGHTS]
        assets[ADAPTER_CONFIG] = LoraExporter(base_model, manifest.settings).peft_config()
    else:
        files = _weight_file_names(len(plan))
        assets["config.json"] = _exported_config(config, str(dtype).removeprefix("torch."))
    assets[MODEL_CARD] = model_card(record, base_model, manifest.settings, name.step, is_adapter)
    if has_towers:
        assets = base_model.processor_files() | assets
    for asset in assets:
        if asset.endswith("config.json"):
            assets[asset] = without_remote_code(assets[asset])
    if _MARKER in present:
        earlier = json.loads(target.read(_MARKER))["files"]
        for file in _files_in(target) & set(earlier):
            target.remove(file)
    target.write(_MARKER, json.dumps({"step": name.step, "files": [*files, WEIGHTS_INDEX, *assets]}).encode())
    _write_weights(target, files, plan, weights_of(name, manifest))
    for asset, content in assets.items():
        subfolder, _, file = asset.rpartition("/")
        (target / subfolder if subfolder else target).write(file, content)
    return name.step


def _exported_config(stored: bytes, dtype: str) -> bytes:
    """Return the run's config for weights of this type, which are never quantized."""
    config = json.loads(stored)
    take_quantization(config)
    config["dtype"] = dtype
    text_config = config.get("text_config") or {}
    (text_config or config).pop(STORED_VOCABULARY_KEY, None)
    for key in text_config.keys() & {"dtype", "torch_dtype"}:
        text_config[key] = dtype
    return json.dumps(config, indent=2).encode()


def without_remote_code(config: bytes) -> bytes:
    """An `auto_map` names classes in the base's own .py files, which the run never used and the export lacks."""
    if b'"auto_map"' not in config:
        return config
    kept = json.loads(config, object_hook=lambda fields: {key: fields[key] for key in fields if key != "auto_map"})
    return json.dumps(kept, indent=2, ensure_ascii=False).encode()


def _files_in(folder: Folder) -> set[str]:
    """Return the relative paths of the files in a folder and in its subfolders."""
    return {path.removeprefix(folder.path).lstrip("/") for path in folder.fs.find(folder.path)}


def _read_assets(assets: Folder) -> dict[str, bytes]:
    """A file whose name starts with a dot is the remains of an unfinished write."""
    return {path: assets.read(path) for path in sorted(_files_in(assets)) if "/." not in f"/{path}"}


def _weight_file_names(count: int) -> list[str]:
    if count == 1:
        return [WEIGHTS]
    return [f"model-{number:05d}-of-{count:05d}.safetensors" for number in range(1, count + 1)]


def _write_weights(target: Folder, files: list[str], plan: FilePlan, weights: NamedTensors) -> None:
    for file, sizes in zip(files, plan, strict=True):
        with target.stream(file) as stream:
            write_tensors(stream, dict(next(weights) for _ in sizes))
    next(weights, None)  # Reading to the end checks the last shard's hash.
    if len(files) > 1:
        weight_map = {tensor: file for file, sizes in zip(files, plan, strict=True) for tensor in sizes}
        total_size = sum(sum(sizes.values()) for sizes in plan)
        index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
        target.write(WEIGHTS_INDEX, json.dumps(index, indent=2).encode())


def _trained(folder: Folder, manifest: Manifest) -> NamedTensors:
    """Yield a checkpoint's weights, without its optimizer state."""
    for shard in manifest.shards:
        for name, tensor in read_shard(folder, shard):
            if SLOT_SEPARATOR not in name:
                yield name, tensor


def _verified(
    output: Output, step: int | None, weights_of: Weights, file_bytes: float, warn: Callable[[str], None]
) -> tuple[CheckpointId, Manifest, FilePlan]:
    """Return the newest checkpoint whose hashes hold, with the sizes of its tensors grouped into files."""
    other_steps = set()
    for name, manifest in output.checkpoints.newest_first(warn):
        if step not in (None, name.step):
            other_steps.add(name.step)
            continue
        plan: FilePlan = [{}]
        try:
            for tensor_name, tensor in weights_of(name, manifest):
                if plan[-1] and sum(plan[-1].values()) + tensor.nbytes > file_bytes:
                    plan.append({})
                plan[-1][tensor_name] = tensor.nbytes
        except DamagedCheckpoint as error:
            warn(str(error))
            continue
        return name, manifest, plan
    if other_steps:
        raise InputError(f"no checkpoint of step {step}; there are {', '.join(map(str, sorted(other_steps)))}")
    raise InputError(f"{output.folder.url} holds no good checkpoint")
