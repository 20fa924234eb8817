"""A model read by byte ranges, so that only the wanted tensors travel: from the first source that has them."""

import email.utils
import io
import itertools
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol
from urllib.parse import urljoin, urlsplit

import fsspec
import huggingface_hub
from huggingface_hub.utils import build_hf_headers, parse_ratelimit_headers

from swarm.errors import InputError, SwarmError, describe
from swarm.storage.download_cache import DownloadCache
from swarm.storage.folder import retrying
from swarm.storage.model_files import POOLING_CONFIG, ModelFiles

RANGE_BYTES = 4 << 20  # This much is fetched, checked and cached at a time.
_SMALL_FILE_BYTES = 256 << 20
_HTTP_SECONDS = 30
_BACKOFF_SECONDS = 120.0
_MAX_WAIT_SECONDS = 20.0  # Rather than wait longer for a rate limit, the next source is used.
_MAX_LIMIT_SECONDS = 3600.0
_MAX_REDIRECTS = 10
_EXPIRED_STATUSES = 400, 401, 403, 404, 410
_FILE = re.compile(r"\w[\w.-]*")
_ANONYMOUS: dict[str, dict[str, Any]] = {"s3": {"anon": True}, "gs": {"token": "anon"}, "gcs": {"token": "anon"}}


class FileSource(Protocol):
    """A place that has a model's files."""

    label: str
    scope: object  # The key under which its bytes are cached.

    def size(self, file: str) -> int | None:
        """Return a file's size, or None if the model has no such file."""

    def read(self, file: str, start: int, length: int) -> bytes: ...


class RateLimited(SwarmError):
    """A source wants no request for longer than is worth waiting."""

    def __init__(self, seconds: float) -> None:
        super().__init__(f"it limits this machine's requests for {seconds:.0f} s")
        self.seconds = seconds


def _requested_wait(headers: Mapping[str, str]) -> float | None:
    """Return the seconds that a 429 asks for: in the hub's `RateLimit`, or in `Retry-After` as a number or a date."""
    limit = parse_ratelimit_headers(headers)
    if limit and not limit.remaining:
        return limit.reset_in_seconds
    retry_after = headers.get("retry-after", "").strip()
    if retry_after.isdecimal():
        return int(retry_after)
    if date := email.utils.parsedate_tz(retry_after):
        return max(0, email.utils.mktime_tz(date) - time.time())
    return None


def _refusal(status: int) -> Exception:
    problem = f"it answers with status {status}"
    if status == 429 or status >= 500:
        return OSError(problem)  # This is tried again.
    return SwarmError(problem)


def _is_same_origin(first: str, second: str) -> bool:
    return urlsplit(first)[:2] == urlsplit(second)[:2]


class _Location(NamedTuple):
    """Where a file's bytes are. For a large file, that is a signed address on the hub's CDN, and it expires."""

    url: str
    size: int


class HubSource:
    """One commit of a model on the Hugging Face hub.

    The hub limits the requests to itself, and not those to its CDN. So it is asked once where a file is.
    """

    label = "the hub"

    def __init__(self, name: str, commit: str, with_token: bool) -> None:
        self._name = name
        self._commit = commit
        self._token = None if with_token else False
        self._locations: dict[str, _Location] = {}
        self.scope: object = "hub", name, commit

    def _url(self, file: str) -> str:
        return huggingface_hub.hf_hub_url(self._name, file, revision=self._commit)

    @contextmanager
    def _request(self, method: str, file: str, url: str, headers: dict[str, str]) -> Iterator[Any]:
        """Yield the response, with its body unread. A short wait that a 429 asks for is waited out."""
        token = self._token if _is_same_origin(url, self._url(file)) else False
        headers = build_hf_headers(token=token) | {"Accept-Encoding": "identity"} | headers
        session = huggingface_hub.get_session()
        waited = 0.0
        while True:
            with session.stream(
                method, url, headers=headers, follow_redirects=method == "GET", timeout=_HTTP_SECONDS
            ) as response:
                wait = _requested_wait(response.headers) if response.status_code == 429 else None
                if wait is None:
                    yield response
                    return
            wait = min(wait, _MAX_LIMIT_SECONDS) + 1  # The header is rounded to whole seconds.
            waited += wait
            if waited > _MAX_WAIT_SECONDS:
                raise RateLimited(wait)
            time.sleep(wait)

    def _locate(self, file: str) -> _Location | None:
        """No range is named here, since the hub may then sign the address for that range alone."""
        if location := self._locations.get(file):
            return location
        url = self._url(file)
        for _ in range(_MAX_REDIRECTS):
            with self._request("HEAD", file, url, {}) as response:
                status = response.status_code
                size = response.headers.get("x-linked-size")
                if response.has_redirect_location:
                    url = urljoin(url, response.headers["location"])
                elif status == 200:
                    size = size or response.headers["content-length"]
                elif status == 404:
                    return None
                else:
                    raise _refusal(status)
            if size:
                location = _Location(url, int(size))
                self._locations[file] = location
                return location
        raise SwarmError(f"it redirects {file} without end")

    @retrying
    def size(self, file: str) -> int | None:
        location = self._locate(file)
        return location.size if location else None

    @retrying
    def read(self, file: str, start: int, length: int) -> bytes:
        was_located = file in self._locations
        location = self._locate(file)
        if location is None:
            raise _refusal(404)
        with self._request("GET", file, location.url, {"Range": f"bytes={start}-{start + length - 1}"}) as response:
            is_whole_file = start == 0 and response.headers.get("content-length") == str(length)
            status = response.status_code
            if status == 206 or (status == 200 and is_whole_file):
                return response.read()
        if status in _EXPIRED_STATUSES and was_located:
            self._locations.pop(file, None)
            raise OSError(f"the address of {file} has expired")  # The next try asks for a new one.
        raise _refusal(status)


def is_public_kind(url: str) -> bool:
    """Whether a store's URL carries no secret, and can be tried without any."""
    parts = urlsplit(url)
    return parts.scheme in _ANONYMOUS and not (parts.username or parts.query or "::" in url)


class StoreSource:
    """A public bucket, which is never read with this machine's credentials.

    A store pins no revision, so `check` must accept all bytes that come from it.
    """

    label = "the store"

    def __init__(self, url: str, swarm: FileSource, check: Callable[[str, int, bytes], None]) -> None:
        self._url = url
        self.scope = swarm.scope
        self.size = swarm.size
        self._check = check

    def read(self, file: str, start: int, length: int) -> bytes:
        fs, path = fsspec.core.url_to_fs(self._url, **_ANONYMOUS[urlsplit(self._url).scheme])
        data: bytes = fs.cat_file(f"{path}/{file}", start=start, end=start + length)
        self._check(file, start, data)
        return data


class RangeReader(io.RawIOBase):
    """A read-only file over a function that fetches a start and a length."""

    def __init__(self, size: int, read: Callable[[int, int], bytes]) -> None:
        self._size = size
        self._read = read
        self._position = 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}
        self._position = origins[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        length = min(len(buffer), self._size - self._position, RANGE_BYTES)
        if length <= 0:
            return 0
        buffer[:length] = self._read(self._position, length)
        self._position += length
        return length


class Fetcher:
    """Reads files from the cache, or else from the first source that has them. It stands in for a model's `Folder`."""

    def __init__(self, sources: Sequence[FileSource], cache: DownloadCache, notify: Callable[[str], None]) -> None:
        """A source that fails is left alone for a while. Only the last can say that a file does not exist."""
        self._sources = sources
        self._cache = cache
        self._notify = notify
        self._scopes = list(dict.fromkeys(source.scope for source in sources))
        self._retry_at: dict[FileSource, float] = {}
        self.fetched = 0  # The bytes that were not in the cache.

    def _get(self, key: tuple[Any, ...], fetch: Callable[[FileSource], bytes]) -> bytes:
        for scope in self._scopes:
            data = self._cache.get((scope, *key))
            if data is not None:
                return data
        for source, following in itertools.pairwise(self._sources):
            if source in self._retry_at and time.monotonic() < self._retry_at[source]:
                continue
            try:
                if data := fetch(source):
                    return self._keep(source, key, data)
            except Exception as error:
                if source not in self._retry_at:
                    self._notify(
                        f"{source.label} does not give the model, so it comes from {following.label}: {describe(error)}"
                    )
                pause = error.seconds if isinstance(error, RateLimited) else _BACKOFF_SECONDS
                self._retry_at[source] = time.monotonic() + pause
        return self._keep(self._sources[-1], key, fetch(self._sources[-1]))

    def _keep(self, source: FileSource, key: tuple[Any, ...], data: bytes) -> bytes:
        self.fetched += len(data)
        self._cache.put((source.scope, *key), data)
        return data

    def size(self, file: str) -> int | None:
        if not (_FILE.fullmatch(file) or file == POOLING_CONFIG):
            raise InputError(f"a model's file cannot be called {file!r}")

        def fetch(source: FileSource) -> bytes:
            size = source.size(file)
            return b"" if size is None else b"%d" % size

        text = self._get((file,), fetch)
        return int(text) if text else None

    def _read_range(self, file: str, start: int, length: int) -> bytes:
        def fetch(source: FileSource) -> bytes:
            data = source.read(file, start, length)
            if len(data) != length:
                raise SwarmError(f"{len(data)} bytes of {file} came instead of {length}")
            return data

        return self._get((file, start, length), fetch)

    def open(self, file: str) -> RangeReader:
        return RangeReader(self.size(file) or 0, lambda start, length: self._read_range(file, start, length))

    def read(self, file: str) -> bytes:
        size = self.size(file) or 0
        if size > _SMALL_FILE_BYTES:
            raise InputError(f"{file} of the model is above the limit of {_SMALL_FILE_BYTES >> 20} MiB")
        starts = range(0, size, RANGE_BYTES)
        return b"".join(self._read_range(file, start, min(RANGE_BYTES, size - start)) for start in starts)


class FetchedFiles(ModelFiles):
    """A model whose files come through a `Fetcher`."""

    def __init__(self, name: str, revision: str, fetcher: Fetcher) -> None:
        self.name = name
        self.revision = revision
        self.fetcher = fetcher
        self._folder = None
        self._headers = {}

    def _locate(self, file: str) -> Any:
        return None if self.fetcher.size(file) is None else self.fetcher
