"""A model's files, on the hub, in a folder or at an fsspec URL."""

import hashlib
import json
import math
import os
import re
import tempfile
from collections.abc import Collection, Iterable
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import huggingface_hub
from huggingface_hub import errors as hub_errors
from torch import Tensor
from transformers import AutoTokenizer

from swarm.errors import InputError, describe
from swarm.storage.folder import Folder, retrying
from swarm.storage.safetensors_io import BadTensorFile, StoredTensor, read_header, read_tensor

WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "spiece.model", "tekken.json", "vocab.json", "vocab.txt")
_PROCESSOR_TEMPLATE = "chat_template.json"
_TOKENIZER_EXTRAS = (
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    _PROCESSOR_TEMPLATE,
)
TEMPLATES = "additional_chat_templates"  # This folder holds the chat templates that have names.
_TEMPLATE_FILE = re.compile(TEMPLATES + r"/\w[\w.-]*\.jinja")
_TEMPLATE_BUNDLE = "named-chat-templates.json"  # Peers cannot list a folder, so they get it as this one file.
_USUAL_TEMPLATE = f"{TEMPLATES}/tool_use.jinja"
# An embedding model has these for sentence-transformers.
_MODULES = "modules.json"
_POOLING = "1_Pooling"
POOLING_CONFIG = f"{_POOLING}/config.json"
_MODULE_CONFIGS = POOLING_CONFIG, "sentence_bert_config.json", "config_sentence_transformers.json"
_SHARED = {
    *("config.json", "generation_config.json", WEIGHTS_INDEX, _MODULES),
    *(*_VOCABULARIES, *_TOKENIZER_EXTRAS, *_MODULE_CONFIGS),
}


def is_path(name: str) -> bool:
    """Whether a model's name is a path or a URL, and not a name on the hub."""
    return "://" in name or os.path.exists(name) or name.startswith((".", "/", "~")) or name.count("/") > 1


class ModelFiles:
    """Reads a model's config, tokenizer and tensors. A hub file is downloaded when it is first needed."""

    is_plain_folder = True
    _can_list = False  # A peer's view of the files cannot.

    def __init__(self, name: str, revision: str = "main") -> None:
        self._folder = Folder(name) if is_path(name) else None
        self.name = self._folder.url if self._folder else name
        self.revision = revision
        self._can_list = True
        self._headers: dict[str, dict[str, StoredTensor]] = {}
        self._downloads: dict[str, Folder | None] = {}
        if name.lower().endswith(".gguf"):
            self._refuse_gguf()
        if os.path.isfile(name):
            raise InputError(f"model {name} is a file; give the folder that holds config.json")
        config_folder = self._locate("config.json")
        if config_folder is None:
            if self._has_gguf():
                self._refuse_gguf()
            raise InputError(f"model {name} was not found: there is no config.json")
        if self._folder is None:
            self.revision = Path(config_folder.path).name  # The hub's cache names a snapshot by its commit.

    def __deepcopy__(self, _memo: Any) -> "ModelFiles":
        """Copies of an SDK model share the files, which never change."""
        return self

    def _has_gguf(self) -> bool:
        """A repository of such files on the hub says so in its name."""
        if self._folder is None:
            return "gguf" in self.name.lower()
        return any(file.lower().endswith(".gguf") for file in self._listing)

    def _refuse_gguf(self) -> NoReturn:
        raise InputError(
            f"model {self.name} is in llama.cpp's GGUF format, which is not read: use the model that it was made from, "
            f"with --quantize int4 or lora.quantize to keep it small, or a GPTQ, AWQ or bitsandbytes copy of that model"
        )

    @cached_property
    def _listing(self) -> set[str]:
        if self._folder is None:
            return set()
        try:
            files = set(self._folder.sizes())
            for inner in files & {TEMPLATES, _POOLING}:
                files.update(f"{inner}/{name}" for name in (self._folder / inner).sizes())
        except Exception as error:
            raise InputError(f"cannot read model {self.name}: {describe(error)}") from None
        return files

    def _locate(self, file: str) -> Folder | None:
        """Return the folder that has a file, or None if the model lacks it."""
        if self._folder:
            return self._folder if file in self._listing else None
        if file not in self._downloads:
            self._downloads[file] = self._download(file)
        return self._downloads[file]

    def _download(self, file: str) -> Folder | None:
        try:
            path = Path(huggingface_hub.hf_hub_download(self.name, file, revision=self.revision))
            return Folder(str(path.parents[file.count("/")]))
        except hub_errors.GatedRepoError:
            raise InputError(f"model {self.name} is gated: accept its terms on the hub, then set HF_TOKEN") from None
        except hub_errors.RevisionNotFoundError:
            raise InputError(f"model {self.name} has no revision {self.revision}") from None
        except (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError):
            raise InputError(
                f"model {self.name} is neither a folder nor on the hub; a private one needs HF_TOKEN"
            ) from None
        except OSError as error:
            # A mirror answers with a bare status, which arrives as the cause of a cache miss.
            cause = error.__cause__ or error
            response = getattr(cause, "response", None)
            status = getattr(response, "status_code", None)
            if status in (401, 403):
                raise InputError(
                    f"model {self.name} is not a folder, and on the hub it is missing, gated or private: "
                    f"check the name and HF_TOKEN"
                ) from None
            if status == 404 or isinstance(error, hub_errors.RemoteEntryNotFoundError):
                return None
            if file != "config.json" and (huggingface_hub.constants.HF_HUB_OFFLINE or self._is_known_absent(file)):
                return None
            reason = describe(cause)
            raise InputError(
                f"model {self.name} is not a folder, and the hub did not give its {file}: {reason}"
            ) from None

    def _is_known_absent(self, file: str) -> bool:
        cached = huggingface_hub.try_to_load_from_cache(self.name, file, revision=self.revision)
        return cached is huggingface_hub._CACHED_NO_EXIST

    def read_json(self, file: str) -> dict[str, Any] | None:
        folder = self._locate(file)
        if folder is None:
            return None
        try:
            return dict(json.loads(folder.read(file)))
        except (ValueError, TypeError) as error:
            raise InputError(f"{file} of model {self.name} is not a JSON object: {error}") from None

    def read_files(self, names: Iterable[str]) -> dict[str, bytes]:
        """Return the contents of those of these files that the model has."""
        return {name: folder.read(name) for name in names if (folder := self._locate(name))}

    @cached_property
    def _listed_templates(self) -> dict[str, bytes]:
        return self.read_files(sorted(filter(_TEMPLATE_FILE.fullmatch, self._list_templates())))

    def _named_templates(self) -> dict[str, bytes]:
        if self._can_list:
            return self._listed_templates
        # This is no cached property, whose lock in Python 3.11 would block a coordinator in the same process.
        bundle = self.read_json(_TEMPLATE_BUNDLE) or {}
        return {path: str(text).encode() for path, text in bundle.items() if _TEMPLATE_FILE.fullmatch(path)}

    def _list_templates(self) -> Iterable[str]:
        if self._folder:
            return self._listing
        try:
            return [
                entry.path for entry in huggingface_hub.list_repo_tree(self.name, TEMPLATES, revision=self.revision)
            ]
        except Exception:  # The folder is absent, the hub is out of reach, or a mirror does not list.
            return [_USUAL_TEMPLATE]

    def tokenizer_files(self) -> dict[str, bytes]:
        """Return the tokenizer's files and the chat templates as they are stored, by their relative paths."""
        return self.read_files([*_VOCABULARIES, *_TOKENIZER_EXTRAS]) | self._named_templates()

    def sentence_transformer_files(self) -> dict[str, bytes]:
        """Return the files that say how an embedding model pools, by their relative paths."""
        modules = self.read_files([_MODULES])
        return modules | self.read_files(_MODULE_CONFIGS) if modules else {}

    def tokenizer(self) -> Any:
        """Load the tokenizer, or return None if the model has none."""
        if not any(map(self._locate, _VOCABULARIES)):
            return None
        with tempfile.TemporaryDirectory() as scratch:
            for name, content in (self.tokenizer_files() | self.read_files(["config.json"])).items():
                path = Path(scratch, name)
                path.parent.mkdir(exist_ok=True)
                path.write_bytes(content)
            try:
                tokenizer = AutoTokenizer.from_pretrained(scratch, trust_remote_code=False)
            except Exception as error:
                raise InputError(f"cannot load the tokenizer of {self.name}: {describe(error)}") from None
        if not tokenizer.chat_template:  # A multimodal model may keep its only template with its processor.
            tokenizer.chat_template = (self.read_json(_PROCESSOR_TEMPLATE) or {}).get("chat_template")
        return tokenizer

    @cached_property
    def _files_by_tensor(self) -> dict[str, str]:
        if self._locate(WEIGHTS):
            return dict.fromkeys(self._header(WEIGHTS), WEIGHTS)
        index = self.read_json(WEIGHTS_INDEX)
        if index and "weight_map" in index:
            return dict(index["weight_map"])
        if self._has_gguf():
            self._refuse_gguf()
        raise InputError(
            f"model {self.name} has no {WEIGHTS}; pickled weights are never read, and init: random needs none"
        )

    def _folder_of(self, file: str) -> Folder:
        folder = self._locate(file)
        if folder is None:
            raise InputError(f"model {self.name} lacks {file}")
        return folder

    @retrying
    def _header(self, file: str) -> dict[str, StoredTensor]:
        if file not in self._headers:
            with self._folder_of(file).open(file) as stream:
                size = stream.seek(0, os.SEEK_END)
                stream.seek(0)
                try:
                    self._headers[file] = read_header(stream, size)
                except BadTensorFile as problem:
                    raise InputError(f"cannot read {file} of model {self.name}: {problem}") from None
        return self._headers[file]

    def names(self) -> Collection[str]:
        return self._files_by_tensor.keys()

    def _stored(self, name: str) -> StoredTensor:
        file = self._files_by_tensor[name]
        if name not in self._header(file):
            raise InputError(f"{file} of model {self.name} lacks {name}")
        return self._header(file)[name]

    def known_shapes(self) -> dict[str, list[int]]:
        """Return the shapes that can be had without a download."""
        cheap = (name for name, file in self._files_by_tensor.items() if self._folder or file == WEIGHTS)
        return {name: self._stored(name).shape for name in cheap}

    def stored_bytes(self) -> int:
        """Return the size of all the tensors. It downloads every file of weights."""
        return sum(self._stored(name).nbytes for name in self.names())

    def read(self, name: str) -> Tensor:
        return self._read(self._files_by_tensor[name], self._stored(name))

    def sample(self, name: str, count: int) -> Tensor:
        """Read up to `count` values from the middle of a tensor."""
        stored = self._stored(name)
        size = math.prod(stored.shape)
        middle = size // 2
        offset = stored.offset + middle * stored.dtype.itemsize
        values = StoredTensor(stored.dtype, [min(count, size - middle)], offset)
        return self._read(self._files_by_tensor[name], values)

    @retrying
    def _read(self, file: str, stored: StoredTensor) -> Tensor:
        with self._folder_of(file).open(file) as stream:
            stream.seek(stored.offset)
            return read_tensor(stream, stored)

    @property
    def is_on_hub(self) -> bool:
        return self._folder is None

    def version(self) -> str:
        """Return a digest that changes whenever a file does."""
        stamps = []
        if folder := self._folder:
            files = filter(self._is_shared, sorted(self._listing))
            stamps = [folder.fs.ukey(f"{folder.path}/{file}") for file in files]
        return hashlib.sha256(repr((self.name, self.revision, stamps)).encode()).hexdigest()

    def _is_shared(self, file: str) -> bool:
        if file.startswith(TEMPLATES):
            return bool(_TEMPLATE_FILE.fullmatch(file))
        return file in _SHARED or (file.endswith(".safetensors") and file in self._weight_files)

    @cached_property
    def _weight_files(self) -> set[str]:
        try:
            return set(self._files_by_tensor.values())
        except InputError:  # A run with random weights needs no such files.
            return set()

    def shared(self, file: str) -> Folder | bytes | None:
        """Return the folder or the contents of a file that peers may have. They get nothing else from the folder."""
        if file == _TEMPLATE_BUNDLE:
            return json.dumps({path: text.decode() for path, text in self._named_templates().items()}).encode()
        return self._locate(file) if self._is_shared(file) else None

    def weights_fingerprint(self) -> str:
        """Return a digest that tells one set of weights from another, without reading them all."""
        if self._folder is None:
            return self.revision
        digest = hashlib.sha256()
        for file in sorted(set(self._files_by_tensor.values())):
            with self._folder_of(file).open(file) as stream:
                tensors = list(self._header(file).values())
                for stored in tensors[:: max(1, len(tensors) // 8)]:
                    stream.seek(stored.offset + stored.nbytes // 2)
                    digest.update(stream.read(min(4096, stored.nbytes // 2)))
        return digest.hexdigest()
