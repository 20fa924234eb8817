"""A run's `output` as a model: the weights of one checkpoint, with the run's config and tokenizer."""

import json
from collections.abc import Callable
from functools import cached_property

from swarm.errors import DamagedCheckpoint, InputError
from swarm.storage.checkpoints import SLOT_SEPARATOR, CheckpointId, check_shard
from swarm.storage.folder import Folder
from swarm.storage.model_files import WEIGHTS_INDEX, ModelFiles, is_path
from swarm.storage.output import RECORD, Output


def _is_output(name: str) -> bool:
    if not is_path(name):
        return False
    folder = Folder(name)
    return folder.fs.isfile(f"{folder.path}/{RECORD}")


def open_model(name: str, revision: str) -> ModelFiles:
    """Open a model or a run's output. For an output, the revision is a checkpoint's name, or `main` for the newest."""
    return _TrainedFiles(name, revision) if _is_output(name) else ModelFiles(name, revision)


def verified_revision(name: str, revision: str, warn: Callable[[str], None]) -> str:
    """Return an output's newest checkpoint that `revision` allows and whose hashes hold, or a model's `revision`."""
    if not _is_output(name):
        return revision
    output = Output(name)
    output.record()
    if revision == "best":
        revision = str(output.checkpoints.best_step())
    for checkpoint, manifest in output.checkpoints.newest_first(warn):
        try:
            if revision in ("main", str(checkpoint), str(checkpoint.step)):
                for shard in manifest.shards:
                    check_shard(output.checkpoints.folder(checkpoint), shard)
                return str(checkpoint)
        except DamagedCheckpoint as error:
            warn(str(error))
    if revision == "main":
        raise InputError(f"{name} holds no good checkpoint")
    raise InputError(f"{name} holds no good checkpoint of step {revision}")


class _TrainedFiles(ModelFiles):
    """The weights come from a checkpoint's shards, and every other file from the output's assets."""

    is_plain_folder = False

    def __init__(self, url: str, revision: str) -> None:
        output = Output(url)
        record = output.record()
        if record and record.identity.get("lora"):
            raise InputError(
                f"{url} holds only an adapter: serve what `swarm export --merge` writes, or export it plainly "
                f"and serve {record.model} with --adapter"
            )
        newest = (name for name, _ in output.checkpoints.newest_first(lambda _: None))
        checkpoint = CheckpointId.parse(revision) or next(newest, None)
        if checkpoint is None:
            raise InputError(f"{url} holds no good checkpoint")
        self._shards = output.checkpoints.folder(checkpoint)
        super().__init__(output.assets.url, str(checkpoint))
        self.name = output.folder.url

    def _folder_of(self, file: str) -> Folder:
        return self._shards

    def shared(self, file: str) -> Folder | bytes | None:
        if file == WEIGHTS_INDEX:
            return json.dumps({"weight_map": self._files_by_tensor}).encode()
        return self._shards if file in self._weight_files else super().shared(file)

    @cached_property
    def _files_by_tensor(self) -> dict[str, str]:
        files = [file for file in self._shards.sizes() if file.endswith(".safetensors")]
        if not files:
            raise InputError(f"checkpoint {self._shards.url} is gone; serve an export if the run goes on")
        return {name: file for file in files for name in self._header(file) if SLOT_SEPARATOR not in name}
