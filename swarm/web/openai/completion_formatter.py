"""The replies of /v1/completions."""

from dataclasses import dataclass, field

from swarm.client.generation.requests import TokenOutput
from swarm.web.api.call import Call
from swarm.web.api.formatter import quote
from swarm.web.openai.choice_formatter import ChoiceFormatter
from swarm.web.openai.logprobs import Columns
from swarm.web.openai.preprocess import Prepared
from swarm.web.openai.protocol import CompletionRequest


@dataclass
class _Choice:
    """What has not been sent of one choice."""

    texts: list[str] = field(default_factory=list)
    logprobs: Columns = field(default_factory=Columns)
    finish_reason: str = ""


class CompletionFormatter(ChoiceFormatter):
    def __init__(self, call: Call, prepared: Prepared[CompletionRequest]) -> None:
        super().__init__(call, prepared, "cmpl", "text_completion")
        self._count = prepared.body.n
        self._choices: dict[int, _Choice] = {}

    def token(self, choice: int, output: TokenOutput) -> str:
        text = self._text_of(output)
        state = self._choices.get(choice)
        if state is None:
            state = self._choices[choice] = _Choice()
            text = self._echo(choice // self._count, state) + text
        if self._has_logprobs and output.sampled:
            self._check_held_scores()
            state.logprobs.add(self._table, output.sampled.token, output.token_text, output.sampled)
        if not self.is_stream:
            state.texts.append(text)
            state.finish_reason = output.finish_reason or ""
            return ""
        events = self._chunk(choice, f'"text":{quote(text)}', self._take_logprobs(state))
        if output.finish_reason:
            events += self._chunk(choice, '"text":""', self._take_logprobs(state), quote(output.finish_reason))
        return events

    def _echo(self, prompt: int, state: _Choice) -> str:
        """Begin a choice with its prompt, if the request asks for that, and return the text."""
        if not self._prepared.echoes:
            return ""
        if prompt in self._prompt_scores and (scored := self._prompt_scores[prompt].echo):
            state.logprobs.extend(scored)
        return self._prepared.echoes[prompt]

    def _take_logprobs(self, state: _Choice) -> str:
        return state.logprobs.take_json() if self._has_logprobs else "null"

    def _whole_choice(self, choice: int) -> str:
        state = self._choices.pop(choice)
        fields = f'"text":{quote("".join(state.texts))},"logprobs":{self._take_logprobs(state)}'
        fields += f',"finish_reason":{quote(state.finish_reason)}'
        if self._prepared.body.prompt_logprobs is not None:
            fields += f',"prompt_logprobs":{self._prompt_scores[choice // self._count].by_id}'
        else:
            fields += ',"prompt_logprobs":null'
        return fields
