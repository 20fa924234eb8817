"""The paged KV cache: a fixed pool, page tables that share pages copy-on-write, and prefix caching.

A *slot* holds the keys and values of 16 tokens in one block. A *page* is a slot for each block of a range, plus slots
for that range's outputs, so that whoever sends the same inputs again gets those without computing. The prefix cache
finds a page by a hash of all the inputs up to its end, so nothing can be found without already knowing them.
"""

import hashlib
import math
from collections import OrderedDict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from swarm.model.common import upload
from swarm.model.ops.int8_kv import SCALE_BYTES

PAGE = 16  # Tokens in a page. kernels/attention.h has the same constant.
_MAX_SLOTS = 1 << 22
_MAX_IDLE_PAGES = 1 << 16
_MAX_IDLE_CPU_PAGES = 4096  # A CPU's memory is taken only as it is used, so finished sessions do not get all of it.


def pages_for(tokens: int) -> int:
    """Return how many pages this many tokens need."""
    return (tokens + PAGE - 1) // PAGE


class Page:
    """The slots of up to 16 consecutive tokens."""

    __slots__ = ("digests", "key", "ref_count", "slots")

    def __init__(self, slots: np.ndarray, digests: list[bytes]) -> None:
        self.slots = slots
        self.digests = digests  # A hash of each token's inputs.
        self.ref_count = 1
        self.key = b""  # Its key in the prefix cache, once it is full and computed.


class PagePool:
    """All slots of a worker's KV cache. An unreferenced page stays in the prefix cache until its slots are needed."""

    def __init__(
        self,
        size: float,
        kv_heads: int,
        head_size: int,
        hidden_size: int,
        device: torch.device,
        dtype: torch.dtype,
        own_heads: range | None = None,
        is_int8: bool = False,
    ) -> None:
        """A rank of a device group stores only `own_heads` of each slot. Sizes in bytes are of whole slots.

        With `is_int8`, keys and values are as ops/int8_kv.py has them. The stored outputs keep all their bytes.
        """
        self.head_size = head_size
        self.output_dtype = dtype
        self.kv_heads = kv_heads
        self.own_heads = range(kv_heads) if own_heads is None else own_heads
        self.kv_width = 2 * len(self.own_heads) * head_size
        self.dtype = torch.int8 if is_int8 else dtype
        stored_size = head_size + SCALE_BYTES if is_int8 else head_size
        self.slot_shape = torch.Size([PAGE, 2, kv_heads, stored_size])
        self.slot_bytes = self.slot_shape.numel() * self.dtype.itemsize
        # PyTorch's attention needs this much for a slot that it reads: the codes, in fp32, and in the model's type.
        self.gathered_slot_bytes = self.slot_bytes * (5 + dtype.itemsize if is_int8 else 1)
        self.output_slots = math.ceil(PAGE * hidden_size * dtype.itemsize / self.slot_bytes)
        self.total = min(int(size // self.slot_bytes), _MAX_SLOTS)
        self.used = 0  # The slots of the pages that are referenced.
        self.device = device
        self.padding_slot = self.total  # A batch's padding writes its keys and values here.
        shape = (self.total + 1, PAGE, 2, len(self.own_heads), stored_size)
        self._tensor = torch.empty(shape, device=device, dtype=self.dtype)
        self._tensor[self.padding_slot].zero_()
        self._copies: dict[Page, np.ndarray] = {}  # These pages have yet to be filled from these slots.
        self._free = np.arange(self.total)[::-1].copy()  # A stack, whose top is at `_free_count`.
        self._free_count = self.total
        self._prefix_cache: dict[bytes, Page] = {}
        self._idle: OrderedDict[Page, None] = OrderedDict()  # Cached but unreferenced pages, the oldest first.
        self._max_idle = _MAX_IDLE_CPU_PAGES if device.type == "cpu" else _MAX_IDLE_PAGES

    @property
    def tensor(self) -> Tensor:
        """All slots, as [slots, PAGE, 2, key heads, head size]. Read it anew after `allocate` has copied a page."""
        self.finish_copies()
        return self._tensor

    @tensor.setter
    def tensor(self, tensor: Tensor) -> None:
        self._copies.clear()
        self._tensor = tensor

    def finish_copies(self) -> None:
        """Make all copies at once, which takes as many kernels as one would."""
        if self._copies:
            targets = np.concatenate([page.slots for page in self._copies])
            self.copy(np.stack([targets, np.concatenate(list(self._copies.values()))]))
            self._copies.clear()

    def copy(self, targets_and_sources: np.ndarray) -> None:
        slots = upload(torch.from_numpy(targets_and_sources), self.device)
        self._tensor[slots[0]] = self._tensor[slots[1]]

    def read(self, slots: np.ndarray) -> Tensor:
        """Return what it stores of some slots."""
        return self.tensor[upload(torch.from_numpy(slots), self.device)]

    def write(self, slots: np.ndarray, values: Tensor) -> None:
        self.tensor[slots] = values.to(self.device)

    def clear(self, slots: np.ndarray) -> None:
        """Zero the slots of new pages. Attention may read whole pages, and a mask does not hide a NaN."""
        if len(slots):
            self.tensor.index_fill_(0, upload(torch.from_numpy(slots), self.device), 0)

    def slots_for(self, blocks: int, pages: int) -> int:
        return pages * (blocks + self.output_slots)

    def allocate(self, blocks: int, original: Page | None = None) -> Page:
        """Return a page with any contents, or a copy of one. The caller has made sure that `used` leaves room."""
        count = self.slots_for(blocks, 1)
        while self._free_count < count:
            self._evict_oldest()
        self._free_count -= count
        self.used += count
        slots = self._free[self._free_count : self._free_count + count].copy()
        if original is None:
            return Page(slots, [])
        page = Page(slots, list(original.digests))
        self._copies[page] = self._copies.get(original, original.slots)
        return page

    def retain(self, page: Page) -> Page:
        """Add a reference to a page."""
        if not page.ref_count:
            del self._idle[page]
            self.used += len(page.slots)
        page.ref_count += 1
        return page

    def release(self, page: Page) -> None:
        """Remove a reference to a page."""
        page.ref_count -= 1
        if page.ref_count:
            return
        self.used -= len(page.slots)
        if self._prefix_cache.get(page.key) is not page:
            self._free_slots(page)
            return
        self._idle[page] = None
        if len(self._idle) > self._max_idle:
            self._evict_oldest()

    def find(self, key: bytes) -> Page | None:
        """Look a page up in the prefix cache."""
        return self._prefix_cache.get(key)

    def publish(self, page: Page, key: bytes) -> None:
        """Enter a page into the prefix cache, unless an equal one is there."""
        page.key = key
        self._prefix_cache.setdefault(key, page)

    def unpublish(self, page: Page) -> None:
        """Take a page out of the prefix cache, so that its only user can write to it."""
        if self._prefix_cache.get(page.key) is page:
            del self._prefix_cache[page.key]
        page.key = b""

    def _evict_oldest(self) -> None:
        page, _ = self._idle.popitem(last=False)
        del self._prefix_cache[page.key]
        self._free_slots(page)

    def _free_slots(self, page: Page) -> None:
        self._copies.pop(page, None)
        self._free[self._free_count : self._free_count + len(page.slots)] = page.slots
        self._free_count += len(page.slots)

    @property
    def leaked(self) -> int:
        """The slots that are neither free, referenced nor cached. There should be none."""
        return self.total - self._free_count - self.used - sum(len(page.slots) for page in self._idle)


class PageTable:
    """One sequence's pages. The prefix cache shares pages only between tables with the same `scope`."""

    def __init__(self, pool: PagePool, blocks: int, scope: bytes) -> None:
        self._pool = pool
        self._blocks = blocks
        self._scope = scope
        self.pages: list[Page] = []
        self.length = 0  # In tokens.
        self._slots = np.empty((pool.slots_for(blocks, 1), 0), np.int64)  # It may lack the newest pages.

    @property
    def slots(self) -> np.ndarray:
        """The pool's slot numbers, as [slots of a page, pages]."""
        known = self._slots.shape[1]
        if known < len(self.pages):
            newest = np.array([page.slots for page in self.pages[known:]])
            self._slots = np.concatenate([self._slots, newest.T], 1)
        return self._slots

    def fork(self) -> "PageTable":
        """Return a copy that shares all pages."""
        copy = PageTable(self._pool, self._blocks, self._scope)
        copy.pages = [self._pool.retain(page) for page in self.pages]
        copy.length = self.length
        copy._slots = self._slots
        return copy

    def cut(self, length: int) -> None:
        """Truncate the sequence. The last pages go first, so that they are evicted before those that they build on."""
        kept_pages = pages_for(length)
        while len(self.pages) > kept_pages:
            self._pool.release(self.pages.pop())
        if self._slots.shape[1] > kept_pages:
            self._slots = self._slots[:, :kept_pages]
        self.length = length

    def _key(self, number: int, digests: Sequence[bytes]) -> bytes:
        """Return the prefix cache's key for page `number` of this sequence, if it held tokens with these digests."""
        previous = self.pages[number - 1].key if number else self._scope
        return hashlib.sha256(b"".join([previous, *digests])).digest()

    def reuse_prefix(self, digests: Sequence[bytes]) -> int:
        """Append as many whole pages from the prefix cache as match. Returns how many of these tokens they cover."""
        covered = 0
        while True:
            number, filled = divmod(self.length, PAGE)
            wanted = PAGE - filled
            if covered + wanted > len(digests):
                return covered
            earlier = self.pages[number].digests[:filled] if filled else []
            page = self._pool.find(self._key(number, [*earlier, *digests[covered : covered + wanted]]))
            if page is None:
                return covered
            self._pool.retain(page)
            self.cut(number * PAGE)
            self.pages.append(page)
            self.length = (number + 1) * PAGE
            covered += wanted

    def slots_to_add(self, tokens: int) -> int:
        """Return how many slots `extend` would take for this many tokens."""
        new_pages = pages_for(self.length + tokens) - len(self.pages)
        if self.length % PAGE and self.pages[-1].ref_count > 1:
            new_pages += 1  # The last page is shared, so it will be copied.
        return self._pool.slots_for(self._blocks, new_pages)

    def extend(self, digests: Sequence[bytes]) -> None:
        """Make room for tokens that are about to be computed, copying a shared page before it is written to."""
        pool = self._pool
        filled = self.length % PAGE
        if filled:
            last = self.pages[-1]
            if last.ref_count > 1:
                self.pages[-1] = pool.allocate(self._blocks, last)
                self._slots = self._slots[:, : len(self.pages) - 1]
                pool.release(last)
            pool.unpublish(self.pages[-1])
            del self.pages[-1].digests[filled:]
        for digest in digests:
            if self.length % PAGE == 0:
                self.pages.append(pool.allocate(self._blocks))
            self.pages[-1].digests.append(digest)
            self.length += 1

    def publish(self, start: int) -> None:
        """Enter the full pages into the prefix cache, now that the tokens from `start` on have been computed."""
        for number in range(start // PAGE, self.length // PAGE):
            page = self.pages[number]
            self._pool.publish(page, self._key(number, page.digests))
