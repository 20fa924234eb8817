"""The SDK's models. `from_pretrained` returns the family's own class, with its blocks on the swarm."""

import copy
import functools
import json
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any, cast

import torch
from safetensors.torch import load_file, save_file
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    AutoTokenizer,
    GenerationConfig,
)
from transformers.modeling_layers import GenericForSequenceClassification

from swarm.client.client import DEFAULT_TIMEOUT, Client
from swarm.client.hf.adapter_loading import (
    check_loaded_adapter,
    make_room_for_added_tokens,
    refuse_other_base,
    refuse_unplaced,
    with_renamed_adapter,
)
from swarm.client.hf.adapter_names import key_mapping
from swarm.client.hf.cache import InferenceSession
from swarm.client.hf.decoder_call import pinning_adapters
from swarm.client.hf.forking import note_connection, refuse_in_forked_child
from swarm.client.hf.model_check import matching_files
from swarm.client.hf.module_records import LOCAL_SETTINGS
from swarm.client.hf.peft_adapters import check_config
from swarm.client.hf.remote_decoder import RemoteDecoder
from swarm.client.hf.stub_blocks import load_client_model
from swarm.errors import BadCall
from swarm.model.layers.batched_linear import use_fast_linear
from swarm.model.meta_model import MetaModel, parse_config
from swarm.model.multimodal import layout_of
from swarm.storage.model_config import NO_HEAD_KEY
from swarm.storage.model_files import WEIGHTS, ModelFiles

_GENERATION_SETTINGS = "pad_token_id", "bos_token_id", "eos_token_id", "use_cache"
_HEAD_SETTINGS = "id2label", "label2id", "problem_type", "pad_token_id"
_ADAPTER_CONFIG = "adapter_config.json"
_HEAD_CONFIG = "head_config.json"


def _read_head_config(path: Path) -> dict[str, Any]:
    try:
        settings = json.loads(path.read_bytes())
        return settings | {"id2label": {int(id): label for id, label in settings["id2label"].items()}}
    except (ValueError, LookupError, TypeError, AttributeError):
        raise BadCall(f"{path} is not as save_pretrained wrote it") from None


def _saved_folder(name: str | None) -> Path | None:
    """Return the folder if `save_pretrained` wrote it."""
    if name and (Path(name, _ADAPTER_CONFIG).is_file() or Path(name, _HEAD_CONFIG).is_file()):
        return Path(name)
    return None


def _resolve_dtype(dtype: Any, device: torch.device, served: torch.dtype) -> torch.dtype:
    if dtype in (None, "auto"):
        return torch.float32 if device.type == "cpu" else served
    if isinstance(dtype, str):
        dtype = getattr(torch, dtype, dtype)
    if not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise BadCall(f"dtype is a floating-point type such as torch.bfloat16, not {dtype!r}")
    return dtype


class _DistributedModel:
    """What the SDK adds to a family's class."""

    _remote: RemoteDecoder
    _files: ModelFiles
    _saved: Path | None  # This is the folder that an adapter or a head came from.

    def __init__(self, *_args: Any, **_kwargs: Any) -> None:
        raise BadCall(f"make one with {type(self).__name__}.from_pretrained(model, swarm=invite)")

    @staticmethod
    def _family(config: Any) -> Any:
        """Return the `transformers` class for a config."""
        raise NotImplementedError

    @classmethod
    def from_pretrained(
        cls,
        model: str | os.PathLike[str] | None = None,
        *,
        swarm: str | None = None,
        revision: str | None = None,
        dtype: torch.dtype | str | None = None,
        device: torch.device | str | int = "cpu",
        timeout: float = DEFAULT_TIMEOUT,
        allowed_workers: Collection[str] | None = None,
        blocked_workers: Collection[str] = (),
        **settings: Any,
    ) -> Any:
        """Connect to the swarm that serves `model`, and read its embeddings, final norm and head.

        `model` may also be a folder that `save_pretrained` wrote. `swarm` is the invite for clients, by default from
        SWARM_INVITE. `timeout` is how many seconds a call waits for missing blocks. `dtype` and `device` are those of
        the modules on this machine.
        """
        dtype = settings.pop("torch_dtype", dtype)
        name = None if model is None else os.fspath(model)
        saved = _saved_folder(name)
        if saved and (saved / _HEAD_CONFIG).is_file():
            settings = _read_head_config(saved / _HEAD_CONFIG) | settings
        if unknown := sorted(settings.keys() - set(LOCAL_SETTINGS)):
            raise BadCall(
                f"{unknown[0]} cannot be honoured; of the config, only {', '.join(LOCAL_SETTINGS)} can be set"
            )
        refuse_in_forked_child()
        client = Client(swarm, timeout, allowed_workers, blocked_workers)
        note_connection(client)
        device = torch.device(device)
        dtype = _resolve_dtype(dtype, device, client.dtype)
        served = MetaModel(client.config)
        files = matching_files(client, served, None if saved else name, revision)
        config = parse_config(client.spec.config)
        for key in LOCAL_SETTINGS:
            if key in settings:
                setattr(config, key, settings[key])
        family = cls._family(config)
        target = MetaModel(config, functools.partial(family._from_config, dtype=torch.float32))
        load_client_model(target, served, files, dtype, device)
        built = target.model.eval()
        built.__class__ = _combined_class(cast(Any, cls), built.__class__)
        built.config.dtype = dtype
        built.config.name_or_path = files.name
        built.name_or_path = files.name
        built._remote = RemoteDecoder(target, client)
        built._files = files
        built._saved = saved
        built.register_load_state_dict_post_hook(check_loaded_adapter)
        if target.layout:
            built._checkpoint_conversion_mapping = key_mapping(target.layout)  # `PeftModel` looks for this.
        built._finish_loading(files, settings)
        return built._load_saved(saved) if saved else built

    def _load_saved(self: Any, folder: Path) -> Any:
        """Return the model with what `save_pretrained` wrote. For prompt or prefix tuning that is a `PeftModel`."""
        if (folder / _ADAPTER_CONFIG).is_file():
            from peft import PeftConfig, PeftModel

            config = PeftConfig.from_pretrained(folder)
            if config.is_prompt_learning:
                return PeftModel.from_pretrained(self, folder)
            make_room_for_added_tokens(self, config, folder)
            self.load_adapter(folder)
        elif self.load_state_dict(load_file(folder / WEIGHTS), strict=False).unexpected_keys:
            raise BadCall(f"{folder} holds tensors of another kind of model")
        return self

    def _finish_loading(self, files: ModelFiles, settings: dict[str, Any]) -> None:
        """Do what only one kind of model needs at the end of `from_pretrained`."""

    @property
    def swarm(self) -> Client:
        """The connection: it has `workers`, `timeout`, `allowed_workers`, `blocked_workers` and `close()`."""
        return self._remote.client

    def load_tokenizer(self: Any) -> Any:
        """Return the saved folder's tokenizer, or else the served model's, or None if neither has one."""
        served = self._files.tokenizer()
        if not (self._saved and (self._saved / "tokenizer.json").is_file()):
            return served
        own = AutoTokenizer.from_pretrained(self._saved, config=self.config, trust_remote_code=False)
        own.chat_template = own.chat_template or getattr(served, "chat_template", None)
        return own

    def inference_session(self) -> InferenceSession:
        """Return a session that keeps the workers' KV caches between calls."""
        return InferenceSession(self.swarm, self._remote.module)

    def add_adapter(self: Any, adapter_config: Any, adapter_name: str | None = None) -> None:
        if getattr(adapter_config, "is_prompt_learning", False):
            raise BadCall("add_adapter takes LoRA; for prompt and prefix tuning use peft.get_peft_model(model, config)")
        check_config(adapter_config)
        super().add_adapter(adapter_config, adapter_name)  # type: ignore[misc]

    def load_adapter(self: Any, peft_model_id: Any = None, adapter_name: str | None = None, **options: Any) -> Any:
        """Load an adapter as `transformers` does, but raise BadCall if a LoRA factor of it has no place."""
        if layout_of(self.config):
            options = with_renamed_adapter(self, peft_model_id, options)
        earlier = set(getattr(self, "peft_config", ()))
        result = super().load_adapter(peft_model_id, adapter_name, **options)  # type: ignore[misc]
        try:
            refuse_unplaced(result.unexpected_keys)
            refuse_other_base(self)
        except BadCall:
            for name in set(self.peft_config) - earlier:
                self.delete_adapter(name)
            raise
        return result

    def gradient_checkpointing_enable(self, *_args: Any, **_kwargs: Any) -> None:
        """There is nothing to do: the workers hold the activations, and recompute them when they lack room."""

    def _replicate_for_data_parallel(self) -> None:
        """`nn.DataParallel` calls this. Its replicas would all run the first one's modules, on the wrong device."""
        raise BadCall(
            "nn.DataParallel cannot copy a model whose blocks are on a swarm, and Trainer uses it where it sees "
            "several GPUs: set CUDA_VISIBLE_DEVICES=0"
        )

    def save_pretrained(self: Any, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        """Save the adapter in PEFT's format or, without one, the tensors that are being trained."""
        trained = {name: p.detach().cpu().contiguous() for name, p in self.named_parameters() if p.requires_grad}
        has_adapter = self._hf_peft_config_loaded
        if has_adapter:
            super().save_pretrained(save_directory, *args, **kwargs)  # type: ignore[misc]
        elif not trained:
            raise BadCall("there is nothing to save: the model has no adapter, and its blocks are on the workers")
        Path(save_directory).mkdir(parents=True, exist_ok=True)
        # `Trainer`, which passes a state_dict, resumes anything but a PeftModel from this file.
        if not has_adapter or "state_dict" in kwargs:
            save_file(trained, Path(save_directory, WEIGHTS), {"format": "pt"})
        if not (has_adapter and self.can_generate()):
            settings = {key: getattr(self.config, key) for key in _HEAD_SETTINGS}
            Path(save_directory, _HEAD_CONFIG).write_text(json.dumps(settings, indent=2))


@functools.cache
def _combined_class(ours: type, family: type) -> type:
    """Return a subclass of both under the family's name, by which `transformers` chooses losses and pipelines."""
    return type(family.__name__, (ours, family), {"__module__": family.__module__})


class DistributedModelForCausalLM(_DistributedModel):
    """A `transformers` causal language model whose blocks run on a swarm."""

    @staticmethod
    def _family(config: Any) -> Any:
        if getattr(config, NO_HEAD_KEY, False):
            raise BadCall("the served model was saved without an LM head, so it gives embeddings but no logits")
        return MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]

    def _finish_loading(self: Any, files: ModelFiles, settings: dict[str, Any]) -> None:
        use_fast_linear(self.get_output_embeddings())
        if stored := files.read_json("generation_config.json"):
            self.generation_config = GenerationConfig.from_dict(stored | {"cache_implementation": None})
        if self._saved and (self._saved / "generation_config.json").is_file():  # An adapter may end its turns anew.
            end_tokens = GenerationConfig.from_pretrained(self._saved).eos_token_id
            if end_tokens is not None:
                self.generation_config.eos_token_id = end_tokens
        for name in _GENERATION_SETTINGS:
            if name in settings:
                setattr(self.generation_config, name, settings[name])

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("assistant_early_exit") is not None:
            raise BadCall("assistant_early_exit cannot be honoured, because the blocks run on other machines")
        with pinning_adapters():
            return super().generate(*args, **kwargs)  # type: ignore[misc]


class DistributedModelForSequenceClassification(_DistributedModel):
    """A `transformers` classifier whose blocks run on a swarm. Its head, `score`, is new and trainable."""

    def add_adapter(self, adapter_config: Any, adapter_name: str | None = None) -> None:
        """Add an adapter with which the head is trained and saved, as `get_peft_model` does."""
        saved = getattr(adapter_config, "modules_to_save", ["score"]) or []
        if "score" not in saved:
            adapter_config = copy.deepcopy(adapter_config)
            adapter_config.modules_to_save = [*saved, "score"]
        super().add_adapter(adapter_config, adapter_name)

    @staticmethod
    def _family(config: Any) -> Any:
        if type(config) in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
            return MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[type(config)]
        base = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__bases__[0]
        name = base.__name__.removesuffix("PreTrainedModel") + "ForSequenceClassification"
        return type(name, (GenericForSequenceClassification, base), {"__module__": base.__module__})
