"""A conversation as text, through the model's template. Training, the API and `swarm chat` all render with this."""

import datetime
import functools
import itertools
import json
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import jinja2

from swarm.data.chat.conversation import REASONING_FIELDS, Conversation, Turn, read_turns
from swarm.data.chat.turn_format import CALL, QUESTION, REPLY, RESULT, TOOLS, TurnFormat
from swarm.errors import BadRow

Span = tuple[int, int]
_GENERATION_MARKER = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
# A row cannot set these variables, which are the renderer's own arguments.
RESERVED_OPTIONS = {
    *("messages", "conversations", "tools", "chat_template"),
    *("add_generation_prompt", "continue_final_message", "return_assistant_tokens_mask"),
}


class _Dialect(NamedTuple):
    """The ways in which a template needs turns to differ from the standard form."""

    content_as_parts: bool = False
    call_ids: bool = False  # It refuses calls and results that have no id.
    null_content: bool = False  # It shows calls only if their turn's content is null.
    arguments_as_json: bool = False


class ChatTemplate:
    """One Jinja template, with what it needs of its input and how it opens and closes turns."""

    def __init__(self, source: str, tokenizer: Any, stop_tokens: Collection[str], date: datetime.date | None) -> None:
        self.source = source
        self.has_generation_markers = bool(_GENERATION_MARKER.search(source))
        self._dated_source = _fixed_date(date) + source if date and "strftime_now" in source else source
        self._special_tokens = dict(tokenizer.special_tokens_map)
        self._added_tokens = tokenizer.get_added_vocab().keys()
        self._stop_tokens = stop_tokens

    def render(self, conversation: Conversation, as_prompt: bool = False) -> str:
        """Return the text. With `as_prompt` it ends where the assistant's next reply starts."""
        return self._render(conversation, self._dialect, as_prompt)[0]

    def render_with_spans(self, conversation: Conversation) -> tuple[str, list[Span]]:
        """Return the text, and the spans of it that are within the template's generation markers."""
        return self._render(conversation, self._dialect, with_spans=self.has_generation_markers)

    @functools.cached_property
    def turn_format(self) -> TurnFormat:
        return TurnFormat(self.render, self._added_tokens, self._stop_tokens)

    def _render(
        self, conversation: Conversation, dialect: _Dialect, as_prompt: bool = False, with_spans: bool = False
    ) -> tuple[str, list[Span]]:
        # This takes most of a second, which the API's helper processes are spared until they get a chat.
        from transformers.utils.chat_template_utils import render_jinja_template

        turns = _with_call_ids(conversation.turns) if dialect.call_ids else conversation.turns
        try:
            texts, spans = render_jinja_template(
                [[_in_dialect(turn, dialect) for turn in turns]],
                tools=conversation.tools,
                chat_template=self._dated_source,
                add_generation_prompt=as_prompt,
                return_assistant_tokens_mask=with_spans,
                **self._special_tokens | (conversation.options or {}),
            )
        except (jinja2.TemplateError, ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise BadRow(f"the chat template refuses it: {error}") from None
        return texts[0], spans[0] if with_spans else []

    @functools.cached_property
    def _dialect(self) -> _Dialect:
        """The first dialect in which the template shows a reply, and then the first in which it shows a call."""
        plain = Conversation([QUESTION, REPLY])
        texts = (_Dialect(), _Dialect(content_as_parts=True))
        base = next((dialect for dialect in texts if REPLY["content"] in self._try(plain, dialect)), texts[0])
        calling = Conversation([QUESTION, CALL, RESULT, REPLY], TOOLS)
        function = CALL["tool_calls"][0]["function"]
        for choices in itertools.product((False, True), repeat=3):
            dialect = _Dialect(base.content_as_parts, *choices)
            text = self._try(calling, dialect)
            shows_arguments = all(value in text for value in function["arguments"].values())
            if shows_arguments and repr(function["arguments"]) not in text:
                return dialect
        return base

    def _try(self, conversation: Conversation, dialect: _Dialect) -> str:
        try:
            return self._render(conversation, dialect)[0]
        except BadRow:
            return ""


def _in_dialect(turn: Turn, dialect: _Dialect) -> Turn:
    if "reasoning_content" in turn:  # Each family reads it under one of these names.
        turn = turn | dict.fromkeys(REASONING_FIELDS, turn["reasoning_content"])
    if "tool_calls" in turn and dialect.arguments_as_json:
        turn = turn | {"tool_calls": [_with_json_arguments(call) for call in turn["tool_calls"]]}
    if "tool_calls" in turn and dialect.null_content:
        return turn | {"content": None}
    if dialect.content_as_parts:
        return turn | {"content": [{"type": "text", "text": turn["content"]}]}
    return turn


def _with_json_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}


def _with_call_ids(turns: list[Turn]) -> list[Turn]:
    """Number the calls that have no id, and give each result that of its call. Mistral's need nine characters."""
    numbers = itertools.count(1)
    unanswered: list[dict[str, Any]] = []
    identified = []
    for turn in turns:
        if "tool_calls" in turn:
            unanswered = [{"id": f"call{next(numbers):05d}"} | call for call in turn["tool_calls"]]
            turn = turn | {"tool_calls": list(unanswered)}
        elif turn["role"] == "tool" and unanswered:
            call = unanswered.pop(0)
            turn = {"tool_call_id": call["id"], "name": call["function"]["name"]} | turn
        identified.append(turn)
    return identified


def _fixed_date(date: datetime.date) -> str:
    """Functions cannot be passed to a template, so this macro shadows the built-in one."""
    codes = (f"%{code}" for code in "YymdbBaAjHMS")
    filters = "".join(f" | replace('{code}', '{date.strftime(code)}')" for code in codes)
    filters += f" | replace('%-d', '{date.day}') | replace('%-m', '{date.month}')"
    return "{% macro strftime_now(form) %}{{ form" + filters + " }}{% endmacro %}{{ '' }}"


def configured_stop_ids(config: Mapping[str, Any], generation_config: Mapping[str, Any] | None) -> list[int]:
    """Return the tokens at which `transformers` stops a model with these files."""
    fallback = config.get("eos_token_id", (config.get("text_config") or {}).get("eos_token_id"))
    stored = (generation_config or {}).get("eos_token_id", fallback)
    return [token for token in (stored if isinstance(stored, list) else [stored]) if token is not None]


class ChatFormat:
    """A model's chat templates. It may have a second one for conversations with tools."""

    def __init__(self, tokenizer: Any, stop_ids: Collection[int] = (), date: datetime.date | None = None) -> None:
        """`stop_ids` are the model's own. A `date` is what templates get for today, so that batches never change."""
        self._vocabulary = tokenizer.get_added_vocab()
        known_ids = [token for token in (*stop_ids, tokenizer.eos_token_id) if token is not None]
        self.own_stop_ids = list(dict.fromkeys(known_ids))
        stop_tokens = [token for token, token_id in self._vocabulary.items() if token_id in known_ids]
        stored = tokenizer.chat_template
        sources = stored if isinstance(stored, dict) else {"default": stored}
        self.source = "\n".join(sources.values())
        self._templates = {name: ChatTemplate(text, tokenizer, stop_tokens, date) for name, text in sources.items()}

    def template(self, has_tools: bool = False) -> ChatTemplate:
        """Return the template that `transformers` would choose."""
        name = "tool_use" if has_tools and "tool_use" in self._templates else "default"
        if name not in self._templates:
            raise BadRow(f"none of the model's chat templates is the default: it has {', '.join(self._templates)}")
        return self._templates[name]

    def prompt(self, messages: list[dict[str, Any]]) -> str:
        """Return the text that the assistant's reply to these turns continues."""
        turns = [turn for turn, _ in read_turns(messages, self.source)]
        return self.template().render(Conversation(turns), as_prompt=True)

    @functools.cached_property
    def end_of_turn(self) -> str:
        """What ends a last reply: a token, plain text if the template is another tokenizer's, or else nothing."""
        return self.template().turn_format.reply_end if "default" in self._templates else ""

    @property
    def end_of_turn_id(self) -> int | None:
        return self._vocabulary.get(self.end_of_turn)

    @functools.cached_property
    def stop_ids(self) -> list[int]:
        """The model's own stop tokens, and those with which its templates end a reply or a call."""
        formats = [self._templates[name].turn_format for name in ("default", "tool_use") if name in self._templates]
        endings = [ending for each in formats for ending in (each.reply_end, each.call_end)]
        ids = [self._vocabulary[ending] for ending in endings if ending in self._vocabulary]
        return list(dict.fromkeys([*self.own_stop_ids, *ids]))

    @property
    def stop_text(self) -> str:
        """The end of a turn, if it is not one token and so must be looked for in the generated text."""
        return self.end_of_turn if self.end_of_turn_id is None else ""
