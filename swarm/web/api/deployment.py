"""One swarm as a front end sees it: its engine, and the models that it offers by name."""

import copy
import functools
import json
import threading
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer

from swarm.client.adapter_snapshot import AdapterSnapshot
from swarm.client.client import Client
from swarm.client.generation.engine import GenerationEngine
from swarm.client.generation.lora_loader import read_adapter
from swarm.client.generation.requests import Deliver, GenerationRequest, ModelEnds
from swarm.client.generation.speculative import load_draft_model
from swarm.coordinator.serving.preflight import ResolvedModel
from swarm.data.chat.template import configured_stop_ids
from swarm.errors import InputError, describe
from swarm.model.meta_model import MetaModel, parse_config
from swarm.model.serving.embed_head import EmbeddingAndHead
from swarm.settings import ApiSettings
from swarm.storage.download_cache import DownloadCache
from swarm.storage.model_config import NO_HEAD_KEY
from swarm.storage.model_files import ModelFiles
from swarm.web.api.pooling import read_pooling
from swarm.web.api.prompter import PlainTokenizer, Prompter
from swarm.web.chat.constraints import GrammarCompiler, shared_compiler
from swarm.web.control.keys import KeyCache
from swarm.web.control.sync import CoordinatorSync
from swarm.wire import serving_pb2 as sv
from swarm.wire.capabilities import API_SYNC
from swarm.wire.remote_files import fetch_model

_SYNC_SECONDS = 60.0
_DEFAULT_CONTEXT = 1 << 16  # For a model whose config gives none.
# What generation_config.json may set, with the least and the most that each can be.
_DEFAULT_RANGES = {
    "temperature": (0, 100),
    "top_p": (0, 1),
    "top_k": (-1, 1 << 30),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "max_new_tokens": (1, 1 << 30),
}


@dataclass(frozen=True, eq=False)
class NamedModel:
    """The base model, or an adapter with whatever it has of its own. A running request keeps the one it began with."""

    deployment: "Deployment"
    config: Any
    tokenizer: Any
    prompter: Prompter
    grammars: GrammarCompiler | None  # A model with no tokenizer.json has none.
    adapter: AdapterSnapshot = field(default_factory=AdapterSnapshot)
    replaced: Mapping[str, Tensor] = field(default_factory=dict)  # These are its own tensors outside the blocks.
    ends: ModelEnds | None = None  # They are set once the engine has loaded.

    def bind(self, request: GenerationRequest, owner: str) -> GenerationRequest:
        return replace(request, adapter=self.adapter, ends=self.ends, owner=owner)


class Deployment:
    """A served model and its adapters. Any thread may add and remove adapters."""

    def __init__(
        self,
        files: ModelFiles,
        config: dict[str, Any],
        served: sv.ServedModel,
        settings: ApiSettings,
        device: torch.device,
        make_client: Callable[[], Client] | None = None,
        notify: Callable[[str], None] = lambda _: None,
    ) -> None:
        """Raises InputError for a wrong adapter or draft model."""
        self.name = served.name
        self.source = files.name  # Requests may also call the model by this.
        self.engine: Future[GenerationEngine] = Future()
        self.running_engine: GenerationEngine | None = None  # It is set once the engine has loaded.
        self._files = files
        self._served = served
        self._settings = settings
        self._device = device
        self._make_client = make_client
        self._notify = notify
        self.keys = KeyCache()
        self._sync: CoordinatorSync | None = None
        self._own_adapters: Collection[str] = ()  # The swarm's list of adapters does not change these.
        self._lock = threading.Lock()
        self._base = base = self._read_base(config)
        self.models: Mapping[str, NamedModel] = {self.name: base}  # It is replaced, and never changed in place.
        for name, path in settings.adapter.items():
            try:
                self.add_adapter(name, self.load_adapter(name, Path(path).expanduser()))
            except InputError as error:
                raise InputError(f"--adapter {name}={path}: {error}") from None
        self._draft_model = None
        if settings.draft:
            self._draft_model = load_draft_model(settings.draft, base.tokenizer, device, base.config)

    @classmethod
    def beside_coordinator(cls, served: ResolvedModel, settings: ApiSettings) -> "Deployment":
        # If the swarm starts workers of its own, this machine's GPUs are theirs.
        has_free_gpu = served.settings.workers == 0 and torch.cuda.is_available()
        return cls(served.files, served.config, served.model, settings, torch.device("cuda" if has_free_gpu else "cpu"))

    @classmethod
    def from_invite(
        cls, invite: str, settings: ApiSettings, device: torch.device, notify: Callable[[str], None]
    ) -> "Deployment":
        client = Client(invite)
        spec = client.spec
        files = fetch_model(client.channel, spec.origin, spec.served.name, DownloadCache(), notify)
        deployment = cls(files, json.loads(spec.config), spec.served, settings, device, lambda: client, notify)
        deployment._own_adapters = settings.adapter.keys()
        return deployment

    # The engine.

    def start(self, deliver: Deliver, invite: str | None = None) -> None:
        """Begin to load the engine. One that was not made from an invite needs it now."""
        make_client = self._make_client or functools.partial(Client, invite)

        def load() -> None:
            try:
                self.engine.set_result(self._load_engine(make_client(), deliver))
            except Exception as error:
                self.engine.set_exception(error)

        threading.Thread(target=load, name="load-engine", daemon=True).start()

    def load(self) -> tuple[int, int]:
        """Return the prompts that are waiting, and those that are running."""
        engine = self.running_engine
        return (engine.stats.waiting, engine.stats.running) if engine else (0, 0)

    @property
    def has_adapters(self) -> bool:
        """Whether the swarm's adapters have come since this front end started."""
        return self._sync.has_adapters if self._sync else self.keys.is_loaded

    def wait_until_loaded(self) -> None:
        """Wait for the engine, and then a while for the swarm's keys and adapters."""
        self.engine.result()
        if self._sync and not self._sync.wait(_SYNC_SECONDS):
            self._notify(f"the keys or adapters of {self.name} are still on their way")

    def close(self) -> None:
        if self._sync:
            self._sync.close()
        if self.running_engine:
            self.running_engine.close()
            self.running_engine.client.close()

    def _load_engine(self, client: Client, deliver: Deliver) -> GenerationEngine:
        if API_SYNC.name in client.spec.capabilities:
            self._sync = CoordinatorSync(client.channel, self.keys, self, self.load, self._notify)
        else:  # The coordinator is of an older release.
            self.keys.update([])
        ends = ModelEnds(self._base.tokenizer, self._load_embed_head(client, self._base))
        engine = GenerationEngine(client, ends, deliver, self._settings.head, self._draft_model)
        with self._lock:
            self.running_engine = engine
            self.models = {name: self.with_ends(model) for name, model in self.models.items()}
        return engine

    def _load_embed_head(self, client: Client, model: NamedModel) -> EmbeddingAndHead:
        dtype = torch.float32 if self._device.type == "cpu" else client.dtype
        return EmbeddingAndHead.for_served(
            self._served, model.config, self._files, self._device, dtype, replaced=model.replaced
        )

    def with_ends(self, model: NamedModel) -> NamedModel:
        """Return a model with its embedding and LM head, unless the engine is still loading."""
        engine = self.running_engine
        if model.ends or engine is None:
            return model
        embed_head = self._load_embed_head(engine.client, model) if model.replaced else engine.ends.embed_head
        return replace(model, ends=ModelEnds(model.tokenizer, embed_head))

    # Models.

    def add_adapter(self, name: str, loaded: NamedModel) -> None:
        """Offer what `load_adapter` returned, in place of any adapter of that name."""
        with self._lock:
            if name not in self._own_adapters:
                self.models = {**self.models, name: self.with_ends(loaded)}

    def remove_adapter(self, name: str) -> None:
        with self._lock:
            if name != self.name and name not in self._own_adapters:
                self.models = {each: model for each, model in self.models.items() if each != name}

    def load_adapter(self, name: str, folder: Path) -> NamedModel:
        """Read a LoRA folder, which may have its own tokenizer, chat template and defaults. Raises InputError."""
        if name == self.name:
            raise InputError("that is the name of the model itself")
        base = self._base
        try:
            tokenizer = base.tokenizer
            if (folder / "tokenizer.json").is_file():
                tokenizer = AutoTokenizer.from_pretrained(folder, config=base.config, trust_remote_code=False)
                tokenizer.chat_template = tokenizer.chat_template or getattr(base.tokenizer, "chat_template", None)
            stored = folder / "generation_config.json"
            generation_config = json.loads(stored.read_bytes()) if stored.is_file() else {}
            tokens = 0 if tokenizer is base.tokenizer else len(tokenizer)
            adapter, replaced = read_adapter(folder, base.config, self._files, tokens)
        except Exception as error:
            raise InputError(describe(error)) from None
        config = copy.deepcopy(base.config)
        tables = filter(MetaModel(config).has_token_rows, replaced)
        config.vocab_size = max((len(replaced[name]) for name in tables), default=config.vocab_size)
        prompter = base.prompter
        if tokens or generation_config or config.vocab_size != prompter.vocabulary:
            prompter = replace(
                prompter,
                own_tokenizer=_plain(tokenizer) if tokens else prompter.own_tokenizer,
                vocabulary=config.vocab_size,
                stop_ids=(*prompter.stop_ids, *configured_stop_ids({}, generation_config)),
                defaults={**prompter.defaults, **self._defaults(generation_config)},
            )
        return self.with_ends(NamedModel(self, config, tokenizer, prompter, _grammars(prompter), adapter, replaced))

    def _read_base(self, stored_config: dict[str, Any]) -> NamedModel:
        config = parse_config(stored_config)
        tokenizer = self._files.tokenizer()
        generation_config = self._files.read_json("generation_config.json") or {}
        has_chat_template = bool(getattr(tokenizer, "chat_template", None))
        prompter = Prompter(
            own_tokenizer=_plain(tokenizer),
            vocabulary=config.vocab_size,
            context=getattr(config, "max_position_embeddings", None) or _DEFAULT_CONTEXT,
            stop_ids=tuple(configured_stop_ids(stored_config, generation_config)),
            defaults={"speculate": self._settings.speculate, **self._defaults(generation_config)},
            pooling=read_pooling(self._files.sentence_transformer_files(), stored_config, has_chat_template),
            has_head=not stored_config.get(NO_HEAD_KEY),
        )
        return NamedModel(self, config, tokenizer, prompter, _grammars(prompter))

    def _defaults(self, generation_config: Mapping[str, Any]) -> dict[str, Any]:
        """Return what the file itself sets. The defaults of `transformers`, such as a top_k of 50, do not count."""
        if not self._settings.generation_config:
            return {}
        defaults = {
            name: generation_config[name] for name in _DEFAULT_RANGES if generation_config.get(name) is not None
        }
        for name, value in defaults.items():
            least, most = _DEFAULT_RANGES[name]
            is_count = name in ("top_k", "max_new_tokens")
            if not (isinstance(value, int if is_count else int | float) and least <= value <= most):
                raise InputError(f"generation_config.json sets {name} to {value!r}; --no-generation-config ignores it")
        return defaults


def _grammars(prompter: Prompter) -> GrammarCompiler | None:
    if prompter.own_tokenizer is None:
        return None
    return shared_compiler(prompter.tokenizer, prompter.vocabulary, prompter.reply_end_tokens)


def _plain(tokenizer: Any) -> PlainTokenizer | None:
    return PlainTokenizer(tokenizer) if hasattr(tokenizer, "backend_tokenizer") else None
