"""What an export takes from the model that a run started from."""

import json
from functools import cached_property

import torch

from swarm.errors import InputError
from swarm.model.meta_model import MetaModel, parse_config
from swarm.model.multimodal import LAYOUTS, naming_of
from swarm.model.weight_names import NamedTensors
from swarm.model.weights import Pretrained
from swarm.storage.model_files import ModelFiles
from swarm.storage.output import RunRecord, model_digest

PROCESSOR_FILES = (
    *("processor_config.json", "preprocessor_config.json"),
    *("video_preprocessor_config.json", "audio_tokenizer_config.json"),
)


class BaseModel:
    """A run's base model. Its files are opened only if they are needed."""

    def __init__(self, record: RunRecord, config: bytes, moved_to: str | None) -> None:
        self._record = record
        self._config = json.loads(config)
        self.name = moved_to or record.model
        self.revision = record.revision
        self.is_multimodal = self._config.get("model_type") in LAYOUTS

    @cached_property
    def meta_model(self) -> MetaModel:
        return MetaModel(parse_config(self._config))

    @cached_property
    def _files(self) -> ModelFiles:
        try:
            files = ModelFiles(self.name, self.revision)
        except InputError as error:
            raise InputError(f"{error}; this export needs the run's base model, which --base can name") from None
        if model_digest(self._config, files.weights_fingerprint()) != self._record.identity["model"]:
            raise InputError(f"{self.name} does not have the weights that the run adapted; name them with --base")
        return files

    @cached_property
    def weights(self) -> Pretrained:
        return Pretrained(self.meta_model, self._files)

    def processor_files(self) -> dict[str, bytes]:
        return self._files.read_files(PROCESSOR_FILES)

    def with_towers(self, decoder: NamedTensors, dtype: torch.dtype) -> NamedTensors:
        """Yield a multimodal model's tensors: the decoder's, named as in the base's files, and then all the others.

        Any of those others that the base stores quantized is widened to `dtype`.
        """
        layout = self.meta_model.layout
        assert layout
        naming = naming_of(self._files.names())
        for name, tensor in decoder:
            yield layout.stored.rename(name, naming) or name, tensor
        yield from self.weights.unused(dtype)
