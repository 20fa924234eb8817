"""The model that is compressed, and the parts of it that pass into the output unchanged."""

import hashlib
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor

from swarm.compress.model_shape import ModelShape
from swarm.errors import InputError, without_secrets
from swarm.model.common import DTYPES
from swarm.model.meta_model import EMBEDDING, HEAD, TIED
from swarm.model.multimodal import naming_of, text_name
from swarm.model.parity_check import check_training_parity
from swarm.model.weight_names import WeightNameMapper
from swarm.model.weights import Pretrained
from swarm.precision import stored_precision
from swarm.storage.base_model import PROCESSOR_FILES
from swarm.storage.checkpoint_as_model import open_model, verified_revision
from swarm.storage.export import without_remote_code
from swarm.storage.model_config import NO_HEAD_KEY, served_config
from swarm.storage.output import model_digest

_LICENSES = "LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE"
_TOWER_FILE_BYTES = 512 << 20
_SAMPLED_VALUES = 1024


class Source:
    def __init__(self, name: str, revision: str, warn: Callable[[str], None]) -> None:
        self.files = open_model(name, verified_revision(name, revision, warn))
        config = served_config(self.files)
        self.shape = ModelShape(config)
        meta_model = self.shape.meta_model
        if meta_model.weight_format:
            raise InputError(
                f"model {without_secrets(name)} is quantized already, as {meta_model.weight_format.name}: "
                f"compress its unquantized original"
            )
        if config.get(NO_HEAD_KEY):
            raise InputError(f"model {without_secrets(name)} has no LM head, so its perplexity cannot be measured")
        if meta_model.layout and not self.files.is_plain_folder:
            raise InputError(
                f"the checkpoints of {without_secrets(name)} lack the multimodal model's towers: compress what "
                f"`swarm export` writes"
            )
        self.weights = Pretrained(meta_model, self.files)
        self.weights.check(self.files.known_shapes())
        check_training_parity(meta_model.config)
        self.dtype = DTYPES[stored_precision((config.get("text_config") or {}) | config)]
        if not self.files.is_plain_folder:  # A checkpoint is in fp32, whatever its base's config says.
            self.dtype = DTYPES["fp32"]
        self.assets = self._read_assets()

    def digest(self) -> str:
        """Every tensor is sampled, since a merged LoRA changes only some of them."""
        if self.files.is_on_hub:
            return model_digest(self.shape.config, self.files.revision)
        samples = hashlib.sha256()
        for name in sorted(self.files.names()):
            samples.update(self.files.sample(name, _SAMPLED_VALUES).view(torch.uint8).numpy().data)
        return model_digest(self.shape.config, samples.hexdigest())

    def named_as_stored(self, tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """A multimodal model's decoder gets the prefix that its files have, which goes with the towers'."""
        layout = self.shape.meta_model.layout
        if layout is None:
            return tensors
        naming = naming_of(self.files.names())
        return {layout.stored.rename(name, naming) or name: tensor for name, tensor in tensors.items()}

    def other_tensors(self) -> Iterator[tuple[str, Mapping[str, Tensor]]]:
        """Yield all that lies outside the blocks, in groups with a name each."""
        meta_model = self.shape.meta_model
        mapper = WeightNameMapper(meta_model)
        for part in (EMBEDDING, TIED, HEAD):
            if part in meta_model.parts:
                yield part, self.named_as_stored(mapper.to_stored(dict(self.weights.tensors(meta_model.parts[part]))))
        if meta_model.layout is None:
            return
        towers: dict[str, Tensor] = {}
        count = 0
        for name, tensor in self.weights.unused(self.dtype):
            if text_name(name) is None:
                towers[name] = tensor
            if sum(each.nbytes for each in towers.values()) > _TOWER_FILE_BYTES:
                yield f"towers-{count:04d}", towers
                towers = {}
                count += 1
        if towers:
            yield f"towers-{count:04d}", towers

    def _read_assets(self) -> dict[str, bytes]:
        """Return the files that go beside the weights and config.json, by their relative paths."""
        files = self.files
        assets = files.tokenizer_files() | files.sentence_transformer_files()
        assets |= files.read_files(["generation_config.json", *_LICENSES])
        if self.shape.meta_model.layout:
            assets |= files.read_files(PROCESSOR_FILES)
        return {
            name: without_remote_code(data) if name.endswith("config.json") else data for name, data in assets.items()
        }
