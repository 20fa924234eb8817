"""An adapter's folder as a stream of chunks. Only files with these names travel, and all of them are plain data."""

import hashlib
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

from swarm.errors import InputError
from swarm.wire import api_pb2 as api

MAX_ADAPTER_BYTES = 16 << 30  # An adapter may bring its own embeddings and LM head.
_CHUNK_BYTES = 1 << 20
_REQUIRED = "adapter_config.json", "adapter_model.safetensors"
_FILES = (
    *_REQUIRED,
    *("generation_config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
    *("added_tokens.json", "chat_template.jinja", "additional_chat_templates/tool_use.jinja"),
)
_TOO_LARGE = f"an adapter has at most {MAX_ADAPTER_BYTES >> 30} GiB"


class _Digest:
    def __init__(self) -> None:
        self._hash = hashlib.sha256()

    def add(self, chunk: api.AdapterChunk) -> None:
        self._hash.update(f"{chunk.file}\0{len(chunk.data)}\0".encode())
        self._hash.update(chunk.data)

    def __str__(self) -> str:
        return self._hash.hexdigest()


def adapter_size(folder: Path) -> int:
    """Return the bytes that would travel, or raise InputError if the folder holds no adapter."""
    if not folder.is_dir():
        raise InputError("there is no such folder")
    for file in _REQUIRED:
        if not (folder / file).is_file():
            is_pickled = (folder / "adapter_model.bin").exists()
            raise InputError(f"there is no {file} in it" + ("; pickled weights are never read" if is_pickled else ""))
    size = sum((folder / file).stat().st_size for file in _FILES if (folder / file).is_file())
    if size > MAX_ADAPTER_BYTES:
        raise InputError(_TOO_LARGE)
    return size


def read_chunks(folder: Path) -> Iterator[api.AdapterChunk]:
    digest = _Digest()
    for file in _FILES:
        if (folder / file).is_file():
            with (folder / file).open("rb") as stream:
                while data := stream.read(_CHUNK_BYTES):
                    chunk = api.AdapterChunk(file=file, data=data)
                    digest.add(chunk)
                    yield chunk
    yield api.AdapterChunk(digest=str(digest))


def write_chunks(chunks: Iterable[api.AdapterChunk], folder: Path) -> str:
    """Write the files into an empty folder and return their digest, or raise InputError."""
    digest = _Digest()
    size = 0
    for file, pieces in itertools.groupby(chunks, lambda chunk: chunk.file):
        if not file:
            if next(pieces).digest == str(digest):
                return str(digest)
            break
        if file not in _FILES:
            raise InputError(f"an adapter has no file {file[:100]!r}")
        (folder / file).parent.mkdir(exist_ok=True)
        with (folder / file).open("ab") as stream:
            for chunk in pieces:
                size += len(chunk.data)
                if size > MAX_ADAPTER_BYTES:
                    raise InputError(_TOO_LARGE)
                digest.add(chunk)
                stream.write(chunk.data)
    raise InputError("the adapter's files did not arrive whole")
