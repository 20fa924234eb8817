"""Log-probabilities as JSON, in OpenAI's two shapes and in vLLM's shape for prompts.

The JSON is put together from strings, as that is several times as fast as building and dumping objects.
"""

import codecs
import pickle
from collections.abc import Iterator, Sequence
from json.encoder import encode_basestring_ascii as quote
from typing import NamedTuple

from swarm.web.api.prompter import Catalog
from swarm.web.api.token_table import REPLACEMENT, TokenTable

# A token, its log-probability, and the ids and log-probabilities of the likeliest tokens, as in `SampledToken`.
Score = tuple[int, float, Sequence[int], Sequence[float]]
_MIN_LOGPROB = -9999.0  # JSON has no infinity.
_PACKED_SCORES = 2048


def _finite(logprob: float) -> float:
    return logprob if logprob > _MIN_LOGPROB else _MIN_LOGPROB


def _shown_text(table: TokenTable, token: int, added_text: str) -> str:
    """Return the text that a token added. A special token adds none, and goes by its name."""
    return added_text if added_text or table[token].is_partial else table[token].text


def chat_entry(table: TokenTable, score: Score, added_text: str) -> str:
    """Return one item of a chat choice's `logprobs.content`."""
    token, logprob, ids, logprobs = score
    own = table[token]
    is_own_text = added_text and not own.is_partial and REPLACEMENT not in added_text
    data = added_text.encode() if is_own_text else own.data  # A reply's first token may have lost its space.
    alternatives = ",".join(
        f'{{"token":{quote(table[id].text)},"logprob":{_finite(value)},"bytes":{list(table[id].data)}}}'
        for id, value in zip(ids, logprobs, strict=True)
    )
    name = quote(_shown_text(table, token, added_text))
    return f'{{"token":{name},"logprob":{_finite(logprob)},"bytes":{list(data)},"top_logprobs":[{alternatives}]}}'


class Columns:
    """The `logprobs` of a completion. Each item of a column is one or more JSON values."""

    def __init__(self) -> None:
        self._columns: tuple[list[str], ...] = [], [], [], []
        self.offset = 0  # Where the next token starts in the choice's text.

    def add(self, table: TokenTable, token: int, added_text: str, score: Score | None) -> None:
        """The first token of an echoed prompt has no score."""
        tokens, logprobs, alternatives, offsets = self._columns
        name = _shown_text(table, token, added_text)
        tokens.append(quote(name))
        offsets.append(str(max(0, self.offset)))
        self.offset += len(added_text)
        if score is None:
            logprobs.append("null")
            alternatives.append("null")
            return
        _, logprob, ids, values = score
        by_name: dict[str, float] = {}
        for id, value in zip(ids, values, strict=True):
            by_name.setdefault(name if id == token else _alternative_name(table, id), value)
        by_name.setdefault(name, logprob)
        logprobs.append(str(_finite(logprob)))
        alternatives.append("{" + ",".join(f"{quote(key)}:{_finite(value)}" for key, value in by_name.items()) + "}")

    def extend(self, other: "Columns") -> None:
        for own, theirs in zip(self._columns, other._columns, strict=True):
            own += theirs
        self.offset = other.offset

    def compact(self) -> None:
        for column in self._columns:
            column[:] = [",".join(column)]

    def take_json(self) -> str:
        """Return the tokens that were added since the last call."""
        tokens, logprobs, alternatives, offsets = map(",".join, self._columns)
        self._columns = [], [], [], []
        return (
            f'{{"tokens":[{tokens}],"token_logprobs":[{logprobs}],'
            f'"top_logprobs":[{alternatives}],"text_offset":[{offsets}]}}'
        )


def _alternative_name(table: TokenTable, id: int) -> str:
    token = table[id]
    return f"bytes:{token.text}" if token.is_partial else token.text


class PromptScores(NamedTuple):
    """A prompt's log-probabilities, rendered once for all of its choices."""

    echo: Columns | None
    by_id: str | None  # The JSON of `prompt_logprobs`.


def pack(scores: Sequence[Score]) -> list[bytes]:
    """Pickle scores in slices, between which other threads get the GIL."""
    starts = range(0, len(scores), _PACKED_SCORES)
    return [pickle.dumps([tuple(score) for score in scores[start : start + _PACKED_SCORES]]) for start in starts]


def render_prompt(
    catalog: Catalog,
    model: str,
    first_token: int,
    packed: list[bytes],
    echo: tuple[int, int] | None,
    alternatives_by_id: int | None,
) -> PromptScores:
    """`echo` has the length of the echoed text, and the number of alternatives that go with each of its tokens."""
    table = catalog.find(model).tokens
    scores: list[Score] = [score for piece in packed for score in pickle.loads(piece)]
    by_id = None
    if alternatives_by_id is not None:
        by_id = "[" + ",".join(["null", *(_by_id(table, score, alternatives_by_id) for score in scores)]) + "]"
    return PromptScores(_echo(table, first_token, scores, *echo) if echo else None, by_id)


def _echo(table: TokenTable, first_token: int, scores: list[Score], text_length: int, alternatives: int) -> Columns:
    ids = [first_token, *(score[0] for score in scores)]
    texts = list(_added_texts(table, ids))
    columns = Columns()
    columns.offset = min(0, text_length - sum(map(len, texts)))  # The tokenizer may have added a start token.
    columns.add(table, first_token, texts[0], None)
    for (token, logprob, others, values), text in zip(scores, texts[1:], strict=True):
        columns.add(table, token, text, (token, logprob, others[:alternatives], values[:alternatives]))
    columns.compact()
    columns.offset = text_length
    return columns


def _added_texts(table: TokenTable, ids: Sequence[int]) -> Iterator[str]:
    """A character that is spread over several tokens counts as the last one's."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    for position, id in enumerate(ids, 1):
        yield decoder.decode(table[id].data, final=position == len(ids))


def _by_id(table: TokenTable, score: Score, alternatives: int) -> str:
    """The rank of a token that is not among the likeliest is not known."""
    token, logprob, ids, logprobs = score
    entries = {token: (logprob, "null")}
    for rank, (id, value) in enumerate(zip(ids[:alternatives], logprobs, strict=False), 1):
        entries[id] = value, str(rank)
    items = (
        f'"{id}":{{"logprob":{_finite(value)},"rank":{rank},"decoded_token":{quote(table[id].text)}}}'
        for id, (value, rank) in entries.items()
    )
    return "{" + ",".join(items) + "}"
