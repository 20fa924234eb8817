"""Cutting a batch's text into shorter sequences, for a length that grows."""

from collections.abc import Iterable

from swarm.data.example import Example


def _is_plain_text(example: Example) -> bool:
    """Cutting any other row would part its targets from their prompt."""
    has_extras = example.companions or example.per_target or example.per_sequence
    return not has_extras and example.targets == len(example.ids) - 1


def cut(examples: Iterable[Example], length: int) -> tuple[list[Example], list[Example]]:
    """Return the plain text in pieces of at most this length, and the examples that stay whole."""
    pieces = []
    whole = []
    for example in examples:
        if not _is_plain_text(example) or not example.targets:
            whole.append(example)
            continue
        for start in range(0, len(example.ids) - 1, length):  # A last piece of one token would have no target.
            where = slice(start, start + length)
            pieces.append(example._replace(ids=example.ids[where], labels=example.labels[where]))
    return pieces, whole
