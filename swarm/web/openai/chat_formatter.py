"""The replies of /v1/chat/completions."""

import json
import secrets
from dataclasses import dataclass, field
from typing import Any

from swarm.client.generation.requests import TokenOutput
from swarm.web.api.call import Call
from swarm.web.api.formatter import quote
from swarm.web.chat.parser import Kind, ReplyParser
from swarm.web.openai.choice_formatter import ChoiceFormatter
from swarm.web.openai.logprobs import chat_entry
from swarm.web.openai.preprocess import Prepared
from swarm.web.openai.protocol import ChatCompletionRequest


@dataclass
class _Choice:
    """One choice, and what has not been sent of its log-probabilities."""

    parser: ReplyParser
    logprobs: list[str] = field(default_factory=list)
    calls: int = 0
    finish_reason: str = ""


def _call(name: str, arguments: str) -> dict[str, Any]:
    function = {"name": name, "arguments": arguments}
    return {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}


def _reasoning_fields(text: str) -> str:
    """Clients look for reasoning under either name."""
    return f'"reasoning_content":{quote(text)},"reasoning":{quote(text)}'


class ChatFormatter(ChoiceFormatter):
    def __init__(self, call: Call, prepared: Prepared[ChatCompletionRequest]) -> None:
        object_type = "chat.completion.chunk" if prepared.body.stream else "chat.completion"
        super().__init__(call, prepared, "chatcmpl", object_type)
        assert prepared.chat
        self._new_parser = prepared.chat.new_parser
        self._shows_reasoning = prepared.body.include_reasoning
        self._choices: dict[int, _Choice] = {}

    def token(self, choice: int, output: TokenOutput) -> str:
        events = ""
        state = self._choices.get(choice)
        if state is None:
            state = self._choices[choice] = _Choice(self._new_parser())
            if self.is_stream:
                events = self._delta(choice, '"role":"assistant","content":""')
        if self._has_logprobs and output.sampled and output.sampled.token not in self._prepared.end_tokens:
            self._check_held_scores()
            state.logprobs.append(chat_entry(self._table, output.sampled, output.token_text))
        for kind, text in state.parser.feed(self._text_of(output), is_last=bool(output.finish_reason)):
            if kind == "call":
                state.calls += 1
            if self.is_stream and (kind != "reasoning" or self._shows_reasoning):
                events += self._delta(choice, self._delta_fields(state, kind, text))
        if output.finish_reason:
            has_ended_turn = output.finish_reason == "stop" and output.stop_string not in self._prepared.body.stop
            has_called = state.calls and has_ended_turn
            state.finish_reason = "tool_calls" if has_called else output.finish_reason
        if self.is_stream and state.logprobs:
            events += self._delta(choice, '"content":""')
        if self.is_stream and output.finish_reason:
            events += self._delta(choice, "" if state.calls else '"content":""', quote(state.finish_reason))
        return events

    def _delta(self, choice: int, fields: str, finish_reason: str = "null") -> str:
        return self._chunk(choice, f'"delta":{{{fields}}}', self._take_logprobs(self._choices[choice]), finish_reason)

    def _delta_fields(self, state: _Choice, kind: Kind, text: str) -> str:
        if kind == "content":
            return f'"content":{quote(text)}'
        if kind == "reasoning":
            return _reasoning_fields(text)
        call = _call(text, "") if kind == "call" else {"function": {"arguments": text}}
        return f'"tool_calls":[{json.dumps({"index": state.calls - 1} | call)}]'

    def _take_logprobs(self, state: _Choice) -> str:
        if not self._has_logprobs:
            return "null"
        entries = ",".join(state.logprobs)
        state.logprobs.clear()
        return f'{{"content":[{entries}],"refusal":null}}'

    def _whole_choice(self, choice: int) -> str:
        state = self._choices.pop(choice)
        reply = state.parser.reply
        content = "null" if reply.calls and not reply.content else quote(reply.content)
        message = f'{{"role":"assistant","content":{content},"refusal":null'
        if reply.reasoning and self._shows_reasoning:
            message += "," + _reasoning_fields(reply.reasoning)
        if reply.calls:
            message += f',"tool_calls":{json.dumps([_call(*call) for call in reply.calls])}'
        message += "}"
        return (
            f'"message":{message},"logprobs":{self._take_logprobs(state)},"finish_reason":{quote(state.finish_reason)}'
        )

    def _more_fields(self) -> str:
        if self._prepared.body.prompt_logprobs is None:
            return ',"prompt_logprobs":null'
        return f',"prompt_logprobs":{self._prompt_scores[0].by_id}'
