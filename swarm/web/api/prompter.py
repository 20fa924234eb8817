"""What it takes to turn a request into a model's tokens. It can be pickled, and so be used in a helper process."""

import functools
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from tokenizers import Tokenizer

from swarm.data.chat.template import ChatFormat
from swarm.web.api.errors import ApiError, too_long
from swarm.web.api.pooling import Pooling
from swarm.web.api.token_table import TokenTable
from swarm.web.chat.prepare import ChatPreparer

_MAX_CHARACTERS_PER_TOKEN = 256  # A text with more for each token of the context is not even tokenized.
_USUAL_CHARACTERS_PER_TOKEN = 6  # A text with more for each token of the context is first counted in pieces.
_MAX_UNCOUNTED_CHARACTERS = 1 << 20
_PIECE_CHARACTERS = 1 << 15
_TOKENS_PER_CUT = 32  # Cutting a text in two adds fewer tokens than this.
_SHORT_CHARACTERS = 1 << 12


class PlainTokenizer:
    """The part of a `transformers` tokenizer that prompts need. That class takes a second to import."""

    def __init__(self, tokenizer: Any) -> None:
        self.backend_tokenizer: Tokenizer = tokenizer.backend_tokenizer
        self.backend_tokenizer.no_truncation()
        self.backend_tokenizer.no_padding()
        self.chat_template = tokenizer.chat_template
        self.special_tokens_map = dict(tokenizer.special_tokens_map)
        self.response_template = getattr(tokenizer, "response_template", None)
        self.bos_token_id: int | None = tokenizer.bos_token_id
        self.eos_token_id: int | None = tokenizer.eos_token_id
        self._added_vocab = dict(tokenizer.get_added_vocab())
        self._splits_special_tokens = bool(tokenizer.split_special_tokens)
        self.backend_tokenizer.encode_special_tokens = self._splits_special_tokens
        self._source = self.backend_tokenizer.to_str()  # This holds the GIL for long, so it is not left for a request.

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "backend_tokenizer"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.backend_tokenizer = Tokenizer.from_str(self._source)
        self.backend_tokenizer.encode_special_tokens = self._splits_special_tokens

    def get_added_vocab(self) -> dict[str, int]:
        return self._added_vocab

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        backend = self.backend_tokenizer
        if len(text) <= _SHORT_CHARACTERS:
            return backend.encode(text, add_special_tokens=add_special_tokens).ids
        return backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids  # It releases the GIL.

    def decode(self, ids: Sequence[int]) -> str:
        return self.backend_tokenizer.decode(list(ids), skip_special_tokens=False)


@dataclass(frozen=True, eq=False)
class Prompter:
    """A model's tokenizer, chat template, limits and defaults."""

    own_tokenizer: PlainTokenizer | None  # A model with no tokenizer.json has none.
    vocabulary: int
    context: int
    stop_ids: tuple[int, ...]
    defaults: Mapping[str, Any]  # By the names of a request's fields.
    pooling: Pooling
    has_head: bool = True
    key: str = field(default_factory=lambda: secrets.token_hex(8), init=False)  # Helpers keep their copies by this.

    def __getstate__(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self)}

    @property
    def tokenizer(self) -> PlainTokenizer:
        if self.own_tokenizer is None:
            raise ApiError(400, "the model has no tokenizer.json, so it can be used only through the SDK", "model")
        return self.own_tokenizer

    @functools.cached_property
    def chat(self) -> ChatFormat:
        if not self.tokenizer.chat_template:
            raise ApiError(400, "the model has no chat template: use /v1/completions", "messages")
        return ChatFormat(self.tokenizer, self.stop_ids)

    @functools.cached_property
    def end_tokens(self) -> frozenset[int]:
        return frozenset(token for token in (*self.stop_ids, self.tokenizer.eos_token_id) if token is not None)

    @functools.cached_property
    def chat_preparer(self) -> ChatPreparer:
        return ChatPreparer(self.chat, self.tokenizer)

    @functools.cached_property
    def reply_end_tokens(self) -> frozenset[int]:
        """The tokens that end a chat's reply, and any completion that has a grammar."""
        return frozenset(self.chat.stop_ids) if self.tokenizer.chat_template else self.end_tokens

    @functools.cached_property
    def tokens(self) -> TokenTable:
        return TokenTable(self.tokenizer.backend_tokenizer)

    def encode(self, text: str, param: str, add_special_tokens: bool) -> list[int]:
        """Return a prompt's tokens. One that is far beyond the context is refused before it is paid for."""
        ids = self.encode_within(self.context, text, param, add_special_tokens)
        if ids is None:
            raise too_long(self.context, param, "far more")
        return ids

    def encode_within(self, limit: int, text: str, param: str, add_special_tokens: bool) -> list[int] | None:
        """Return a text's tokens, or None if they are far beyond a limit."""
        try:
            text.encode()
        except UnicodeEncodeError:
            raise ApiError(400, f"{param} holds half of a surrogate pair", param) from None
        return None if self._is_far_beyond(text, limit) else self.tokenizer.encode(text, add_special_tokens)

    def _is_far_beyond(self, text: str, limit: int) -> bool:
        """The tokenizer takes hundreds of bytes for each character, so it gets a long text in pieces first."""
        if len(text) > _MAX_CHARACTERS_PER_TOKEN * limit:
            return True
        if len(text) <= max(_PIECE_CHARACTERS, min(_USUAL_CHARACTERS_PER_TOKEN * limit, _MAX_UNCOUNTED_CHARACTERS)):
            return False
        count = 0
        for start in range(0, len(text), _PIECE_CHARACTERS):
            count += len(self.tokenizer.encode(text[start : start + _PIECE_CHARACTERS], False)) - _TOKENS_PER_CUT
            if count > limit:
                return True
        return False

    def check_ids(self, ids: Sequence[int], param: str) -> None:
        if ids and (min(ids) < 0 or max(ids) >= self.vocabulary):
            raise ApiError(400, f"{param}: ids are below {self.vocabulary}, the number of the model's tokens", param)


class Catalog:
    """The models that one caller may name."""

    def __init__(self, prompters: Mapping[str, Prompter], aliases: Mapping[str, str]) -> None:
        self.prompters = prompters
        self.aliases = aliases  # Further names, which are not listed.

    def listed_name(self, name: str) -> str:
        if name in self.prompters:
            return name
        if name in self.aliases:
            return self.aliases[name]
        message = f"there is no model {name[:200]!r}; there is {', '.join(self.prompters)}"
        raise ApiError(404, message, "model", "model_not_found")

    def find(self, name: str | None) -> Prompter:
        """Without a name, return the first model."""
        return self.prompters[next(iter(self.prompters)) if name is None else self.listed_name(name)]
