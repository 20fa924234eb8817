"""Which workers are likely to have a prompt's pages in their prefix caches. A wrong guess costs only time."""

from collections import OrderedDict
from collections.abc import Collection, Hashable, Sequence

from swarm.model.serving.page_pool import PAGE

_MAX_PAGES = 1 << 16


class PrefixIndex:
    """Remembers where this front end has sent each page of tokens, and forgets the least recently used."""

    def __init__(self) -> None:
        self._holders: OrderedDict[int, frozenset[str]] = OrderedDict()

    def record(self, scope: Hashable, ids: Sequence[int], workers: Collection[str]) -> None:
        """Note that these workers have run the tokens."""
        own = frozenset(workers)
        for key in reversed(_page_keys(scope, ids)):  # A page is forgotten before those that it builds on.
            holders = self._holders.pop(key, own)
            self._holders[key] = holders if holders >= own else holders | own
        while len(self._holders) > _MAX_PAGES:
            self._holders.popitem(last=False)

    def cached_tokens(self, scope: Hashable, ids: Sequence[int]) -> dict[str, int]:
        """Return how many leading tokens each worker has had."""
        found: dict[str, int] = {}
        for number, key in enumerate(_page_keys(scope, ids), 1):
            if key not in self._holders:
                break
            found.update(dict.fromkeys(self._holders[key], number * PAGE))
        return found


def _page_keys(scope: Hashable, ids: Sequence[int]) -> list[int]:
    key = hash(scope)
    keys = []
    for end in range(PAGE, len(ids) + 1, PAGE):
        key = hash((key, *ids[end - PAGE : end]))
        keys.append(key)
    return keys
