"""The replies of /v1/chat/completions."""

from dataclasses import dataclass, field

from swarm.client.generation.requests import TokenOutput
from swarm.web.api.call import Call
from swarm.web.api.formatter import quote
from swarm.web.openai.choice_formatter import ChoiceFormatter
from swarm.web.openai.logprobs import chat_entry
from swarm.web.openai.preprocess import Prepared
from swarm.web.openai.protocol import ChatCompletionRequest


@dataclass
class _Choice:
    """What has not been sent of one choice."""

    texts: list[str] = field(default_factory=list)
    logprobs: list[str] = field(default_factory=list)
    finish_reason: str = ""


class ChatFormatter(ChoiceFormatter):
    def __init__(self, call: Call, prepared: Prepared[ChatCompletionRequest]) -> None:
        object_type = "chat.completion.chunk" if prepared.body.stream else "chat.completion"
        super().__init__(call, prepared, "chatcmpl", object_type)
        self._choices: dict[int, _Choice] = {}

    def token(self, choice: int, output: TokenOutput) -> str:
        events = ""
        state = self._choices.get(choice)
        if state is None:
            state = self._choices[choice] = _Choice()
            if self.is_stream:
                events = self._chunk(choice, '"delta":{"role":"assistant","content":""}', self._take_logprobs(state))
        text = self._text_of(output)
        if self._has_logprobs and output.sampled and output.sampled.token not in self._prepared.end_tokens:
            state.logprobs.append(chat_entry(self._table, output.sampled, output.token_text))
        if not self.is_stream:
            state.texts.append(text)
            state.finish_reason = output.finish_reason or ""
            return ""
        if text or state.logprobs:
            events += self._chunk(choice, f'"delta":{{"content":{quote(text)}}}', self._take_logprobs(state))
        if output.finish_reason:
            finish_reason = quote(output.finish_reason)
            events += self._chunk(choice, '"delta":{"content":""}', self._take_logprobs(state), finish_reason)
        return events

    def _take_logprobs(self, state: _Choice) -> str:
        if not self._has_logprobs:
            return "null"
        entries = ",".join(state.logprobs)
        state.logprobs.clear()
        return f'{{"content":[{entries}],"refusal":null}}'

    def _whole_choice(self, choice: int) -> str:
        state = self._choices.pop(choice)
        message = f'{{"role":"assistant","content":{quote("".join(state.texts))},"refusal":null}}'
        return (
            f'"message":{message},"logprobs":{self._take_logprobs(state)},"finish_reason":{quote(state.finish_reason)}'
        )

    def _more_fields(self) -> str:
        if self._prepared.body.prompt_logprobs is None:
            return ""
        return f',"prompt_logprobs":{self._prompt_scores[0].by_id}'
