"""A run's tokenizer: the model's own, with the run's chat template and added tokens, and its files for an export."""

import datetime
import json
from typing import Any

from tokenizers import AddedToken

from swarm.data.chat.template import ChatFormat, configured_stop_ids
from swarm.errors import InputError
from swarm.settings import TrainSettings
from swarm.storage.folder import Folder
from swarm.storage.model_files import TEMPLATES, ModelFiles

_CONFIG = "tokenizer_config.json"
_DEFAULT_TEMPLATE = "chat_template.jinja"
_ADDED_TOKENS = "added_tokens.json"
_TOKEN_FLAGS = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}


class RunTokenizer:
    def __init__(self, model: ModelFiles, settings: TrainSettings, date: datetime.date, reading: int) -> None:
        self._model = model
        self._has_other_template = bool(settings.data.chat_template)
        self.tokenizer = _load(model, reading)
        self.added_ids: dict[str, int] = {}
        if self.tokenizer is None:
            if settings.added_tokens:
                raise InputError("added_tokens: the model has no tokenizer")
        else:
            self._add_tokens(settings.added_tokens)
            if source := settings.data.chat_template:
                self.tokenizer.chat_template = _chat_template(source, reading)
        self._generation = model.read_json("generation_config.json") or {}
        config = (model.read_json("config.json") or {}) | settings.config
        self._stop_ids = configured_stop_ids(config, self._generation)
        self.chat = ChatFormat(self.tokenizer, self._stop_ids, date) if self.chat_template else None

    @property
    def chat_template(self) -> Any:
        return getattr(self.tokenizer, "chat_template", None)

    def _add_tokens(self, tokens: list[str]) -> None:
        if not tokens:
            return
        if known := [token for token in tokens if token in self.tokenizer.get_vocab()]:
            raise InputError(f"added_tokens: the tokenizer has {known[0]!r} already; lora.trainable_tokens trains it")
        self.tokenizer.add_tokens([AddedToken(token, **_TOKEN_FLAGS) for token in tokens], special_tokens=True)
        self.added_ids = {token: self.tokenizer.convert_tokens_to_ids(token) for token in tokens}

    def token_id(self, token: str | int, key: str) -> int:
        if isinstance(token, int):
            return token
        token_id = self.tokenizer.get_vocab().get(token) if self.tokenizer else None
        if token_id is None:
            raise InputError(f"{key}: {token!r} is not one token of the model's; added_tokens makes it one")
        return int(token_id)

    @property
    def new_end_of_turn(self) -> str:
        """The token that ends a reply, unless the base model stops at it too."""
        if self.chat is None or self.chat.end_of_turn_id in (None, *self.chat.own_stop_ids):
            return ""
        return self.chat.end_of_turn

    @property
    def stop_ids(self) -> list[int]:
        stops = self.chat.stop_ids if self.chat else [*self._stop_ids, getattr(self.tokenizer, "eos_token_id", None)]
        return [token for token in dict.fromkeys(stops) if token is not None]

    @property
    def stops(self) -> list[int | str]:
        """The tokens that end a completion, and the end of a turn if that is not one token."""
        stop_text = self.chat.stop_text if self.chat else ""
        return [*self.stop_ids, stop_text] if stop_text else [*self.stop_ids]

    def assets(self, config: dict[str, Any], has_chats: bool) -> dict[str, bytes]:
        """Return the files that an export needs beside the weights: the base's, with only the run's changes."""
        files = self._model.tokenizer_files()
        if self._has_other_template and self.tokenizer is not None:
            _replace_templates(files, self.chat_template)
        if self.added_ids:
            _write_added_tokens(files, self.tokenizer)
        if self.new_end_of_turn and (has_chats or self._has_other_template):
            _write_end_token(files, self.new_end_of_turn)
        generation = {key: value for key, value in self._generation.items() if key != "_from_model_config"}
        generation.setdefault("bos_token_id", (config.get("text_config") or config).get("bos_token_id"))
        stops = self.stop_ids
        generation["eos_token_id"] = stops[0] if len(stops) == 1 else stops or None
        return files | {"config.json": _dumped(config), "generation_config.json": _dumped(generation)}


def _load(model: ModelFiles, reading: int) -> Any:
    tokenizer = model.tokenizer()
    if reading == 1 and tokenizer is not None:  # It knew of only two places for templates.
        files = model.tokenizer_files()
        if _DEFAULT_TEMPLATE not in files and "chat_template" not in json.loads(files.get(_CONFIG, "{}")):
            tokenizer.chat_template = None
        elif _DEFAULT_TEMPLATE in files and isinstance(tokenizer.chat_template, dict):
            tokenizer.chat_template = tokenizer.chat_template["default"]
    return tokenizer


def _chat_template(source: str, reading: int) -> Any:
    """Read a template from a file, or take another model's."""
    try:
        place = Folder(source)
        if place.fs.isfile(place.path):
            return place.fs.read_text(place.path, encoding="utf-8-sig")
        template = getattr(_load(ModelFiles(source), reading), "chat_template", None)
        if not template:
            raise InputError(f"{source} has no template")
        return template
    except (InputError, UnicodeDecodeError) as error:
        raise InputError(f"data.chat_template is neither a UTF-8 file nor a model with a template: {error}") from None


def _dumped(value: Any) -> bytes:
    return json.dumps(value, indent=2, ensure_ascii=False).encode()


def _replace_templates(files: dict[str, bytes], template: str | dict[str, str]) -> None:
    for name in [name for name in files if name.startswith((f"{TEMPLATES}/", "chat_template."))]:
        del files[name]
    config = json.loads(files.get(_CONFIG, "{}"))
    if config.pop("chat_template", None) is not None:
        files[_CONFIG] = _dumped(config)
    for name, text in (template if isinstance(template, dict) else {"default": template}).items():
        if not name.isidentifier():
            raise InputError(f"data.chat_template: a template's name must be one word, not {name!r}")
        files[_DEFAULT_TEMPLATE if name == "default" else f"{TEMPLATES}/{name}.jinja"] = text.encode()


def _write_added_tokens(files: dict[str, bytes], tokenizer: Any) -> None:
    """Each tool reads one of these three lists, and numbers the tokens in their order.

    So the lists also get any token that the base's tokenizer adds only as it loads, such as a `pad_token`.
    """
    entries = {
        token_id: {"content": token.content} | {flag: getattr(token, flag) for flag in _TOKEN_FLAGS}
        for token_id, token in sorted(tokenizer.added_tokens_decoder.items())
        if token_id >= tokenizer.vocab_size
    }
    if "tokenizer.json" in files:
        stored = json.loads(files["tokenizer.json"])
        listed = stored.get("added_tokens", [])
        known = {entry["content"] for entry in listed}
        new = [{"id": token_id} | entry for token_id, entry in entries.items() if entry["content"] not in known]
        files["tokenizer.json"] = _dumped(stored | {"added_tokens": listed + new})
    config = json.loads(files.get(_CONFIG, "{}"))
    if "added_tokens_decoder" in config:
        for token_id, entry in entries.items():
            config["added_tokens_decoder"].setdefault(str(token_id), entry)
        files[_CONFIG] = _dumped(config)
    if _ADDED_TOKENS in files or "tokenizer.json" not in files or "tokenizer.model" in files:
        ids = {entry["content"]: token_id for token_id, entry in entries.items()}
        files[_ADDED_TOKENS] = _dumped(json.loads(files.get(_ADDED_TOKENS, "{}")) | ids)


def _write_end_token(files: dict[str, bytes], token: str) -> None:
    """Tools that do not read generation_config.json stop at the tokenizer's end token."""
    files.setdefault(_CONFIG, b"{}")
    for name in files.keys() & {_CONFIG, "special_tokens_map.json"}:
        files[name] = _dumped(json.loads(files[name]) | {"eos_token": token})
