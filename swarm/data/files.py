"""Finding a corpus's files, and opening them as bytes."""

import glob
import io
import lzma
import posixpath
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import fsspec
import pyarrow

from swarm.errors import InputError, describe

FORMATS = {
    ".parquet": "parquet",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "csv",
    ".txt": "text",
    ".text": "text",
    ".md": "text",
}
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".zstd": "zstd", ".lz4": "lz4", ".xz": "xz"}
MAX_FILES = 1_000_000
_BLOCK = 1 << 20
# What data sets keep beside their data.
_NOT_DATA = ("readme.", "license", "dataset_info.json", "dataset_infos.json")


@dataclass(frozen=True, slots=True)
class File:
    fs: Any
    path: str
    size: int
    format: str
    compression: str | None

    def raw(self) -> Any:
        return self.fs.open(self.path, "rb", block_size=_BLOCK)

    def decompress(self, raw: Any) -> Any:
        if self.compression is None:
            return raw
        if self.compression == "xz":
            return lzma.open(raw)
        return io.BufferedReader(pyarrow.CompressedInputStream(raw, self.compression), 1 << 16)

    @contextmanager
    def open(self, offset: int = 0) -> Iterator[Any]:
        """The decompressed bytes from `offset` on."""
        with self.raw() as raw, self.decompress(raw) as stream:
            if self.compression is None:
                stream.seek(offset)
            else:
                while offset and (skipped := len(stream.read(min(offset, _BLOCK)))):
                    offset -= skipped
            yield stream


def find_files(patterns: Sequence[str], key: str) -> list[File]:
    """Each pattern's files in name order. `key` is the setting that errors name."""
    found: dict[str, File] = {}
    for pattern in patterns:
        try:
            files = _expand(pattern)
        except (OSError, ValueError, ImportError, InputError) as error:
            raise InputError(f"{key}: {pattern}: {describe(error)}") from None
        found |= {file.path: file for file in files}
    if len(found) > MAX_FILES:
        raise InputError(f"{key} matches {len(found):,} files; the limit is {MAX_FILES:,}")
    return list(found.values())


def _expand(pattern: str) -> list[File]:
    fs, path = fsspec.core.url_to_fs(pattern)
    known = f"the endings known are {' '.join(FORMATS)}, optionally followed by {' '.join(COMPRESSIONS)}"
    if fs.isfile(path):
        if (file := _recognise(fs, path, fs.size(path))) is None:
            raise InputError(f"cannot tell the format from the name; {known}")
        return [file]
    if fs.isdir(path):
        root, listing = path, fs.find(path, detail=True)
    else:
        listing = fs.glob(path, detail=True) if glob.has_magic(path) else {}
        root = posixpath.dirname(glob.escape(path).partition("[")[0])
        if not listing:
            raise InputError("no such file")
    files = [
        file
        for name, info in sorted(listing.items())
        if info["type"] != "directory" and _is_data(name.removeprefix(root))
        if (file := _recognise(fs, name, fs.size(name) if info.get("islink") else info["size"]))
    ]
    if not files:
        raise InputError(f"no data files; {known}")
    return files


def _is_data(relative: str) -> bool:
    return "/." not in relative and not posixpath.basename(relative).lower().startswith(_NOT_DATA)


def _recognise(fs: Any, path: str, size: int) -> File | None:
    stem, ending = posixpath.splitext(path.lower())
    compression = COMPRESSIONS.get(ending)
    kind = FORMATS.get(posixpath.splitext(stem)[1] if compression else ending)
    if kind == "parquet" and compression:
        raise InputError(f"{path}: Parquet compresses itself and cannot be read inside {ending}; unpack it")
    return File(fs, path, size, kind, compression) if kind else None
