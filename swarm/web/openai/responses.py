"""Generated tokens in OpenAI's shapes: as the chunks of a stream, or as one response."""

import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from swarm.client.generation.detokenizer import IncrementalDetokenizer
from swarm.client.generation.requests import GenerationRequest, PromptLogprobs, SampledToken, TokenOutput
from swarm.web.openai.protocol import ChatCompletionRequest, CompletionRequest, SamplingRequest

_MIN_LOGPROB = -9999.0  # JSON has no infinity.


class _ScoredToken(NamedTuple):
    """A token for the `logprobs` of a choice."""

    text: str
    offset: int  # Where it starts in the choice's text.
    sampled: SampledToken | None  # The first token of an echoed prompt has no score.

    @property
    def logprob(self) -> float | None:
        return max(self.sampled.logprob, _MIN_LOGPROB) if self.sampled else None


@dataclass
class _ChoiceDelta:
    """The part of one choice that has not been sent yet."""

    text: str = ""
    tokens: list[_ScoredToken] = field(default_factory=list)
    finish_reason: str | None = None


class ResponseBuilder:
    """Collects the outputs for one HTTP request. A *choice* is one of the `n` completions of one of its prompts."""

    def __init__(self, body: SamplingRequest, requests: Sequence[GenerationRequest], tokenizer: Any) -> None:
        self._body = body
        self._requests = requests
        self._tokenizer = tokenizer
        self._is_chat = isinstance(body, ChatCompletionRequest)
        self._has_logprobs = requests[0].params.alternatives is not None
        if self._is_chat:
            id_prefix = "chatcmpl"
            object_type = "chat.completion.chunk" if body.stream else "chat.completion"
        else:
            id_prefix = "cmpl"
            object_type = "text_completion"
        self._header = {
            "id": f"{id_prefix}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": body.model,
            "object": object_type,
        }
        self._prompt_logprobs: dict[int, PromptLogprobs] = {}
        # These three are by the index of the choice.
        self._deltas: dict[int, _ChoiceDelta] = {}
        self._offsets: dict[int, int] = {}
        self._sent_roles: set[int] = set()
        self.prompt_tokens = sum(len(request.prompt) for request in requests)
        self.completion_tokens = 0

    # Collecting.

    def add(self, prompt: int, outputs: list[TokenOutput] | PromptLogprobs) -> None:
        """Take what the engine has produced for the prompt with this index."""
        if isinstance(outputs, PromptLogprobs):
            self._prompt_logprobs[prompt] = outputs
            return
        for output in outputs:
            index = prompt * self._body.n + output.completion
            delta = self._deltas.setdefault(index, _ChoiceDelta())
            if index not in self._offsets:
                self._offsets[index] = 0
                if isinstance(self._body, CompletionRequest) and self._body.echo:
                    self._echo(index, prompt, self._body.prompt[prompt])
            delta.text += output.text
            delta.finish_reason = output.finish_reason
            if output.sampled:
                self.completion_tokens += 1
                ends_chat = self._is_chat and output.sampled.token in self._requests[prompt].end_tokens
                if not ends_chat:
                    self._add_scored_token(index, output.token_text, output.sampled)

    def _echo(self, index: int, prompt: int, given: str | list[int]) -> None:
        """Begin a choice with its prompt."""
        ids = self._requests[prompt].prompt
        logprobs = self._prompt_logprobs.get(prompt)
        detokenizer = IncrementalDetokenizer(self._tokenizer, skip_special=False)
        for position, token in enumerate(ids):
            sampled = logprobs.tokens[position - 1] if logprobs and position > 0 else None
            self._add_scored_token(index, detokenizer.add(token), sampled)
        delta = self._deltas[index]
        delta.text = given if isinstance(given, str) else self._tokenizer.decode(ids)
        hidden_characters = self._offsets[index] - len(delta.text)  # The tokenizer may have added a start token.
        if hidden_characters > 0:
            delta.tokens = [each._replace(offset=max(0, each.offset - hidden_characters)) for each in delta.tokens]
            self._offsets[index] -= hidden_characters

    def _add_scored_token(self, index: int, text: str, sampled: SampledToken | None) -> None:
        if self._has_logprobs:
            self._deltas[index].tokens.append(_ScoredToken(text, self._offsets[index], sampled))
            self._offsets[index] += len(text)

    # Responses.

    def take_chunks(self) -> list[dict[str, Any]]:
        """Return what is new for a stream. The finish reason comes in a chunk of its own, as clients expect."""
        deltas = self._deltas
        self._deltas = {}
        choices = []
        for index, delta in deltas.items():
            if delta.text or delta.tokens or index not in self._sent_roles:
                choices.append(self._choice(index, _ChoiceDelta(delta.text, delta.tokens)))
            if delta.finish_reason:
                choices.append(self._choice(index, _ChoiceDelta(finish_reason=delta.finish_reason)))
        return [self._header | {"choices": [choice]} for choice in choices]

    def last_chunks(self) -> list[dict[str, Any]]:
        """Return the chunk with the usage, if the request asks for one."""
        if self._body.stream_options.include_usage:
            return [self._header | {"choices": [], "usage": self._usage()}]
        return []

    def whole(self) -> dict[str, Any]:
        """Return the response to a request that does not stream."""
        choices = [self._choice(index, self._deltas[index]) for index in sorted(self._deltas)]
        return self._header | {"choices": choices, "usage": self._usage()}

    def _usage(self) -> dict[str, int]:
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
        }

    def _choice(self, index: int, delta: _ChoiceDelta) -> dict[str, Any]:
        choice = {"index": index, "logprobs": self._logprobs(delta.tokens), "finish_reason": delta.finish_reason}
        if not self._is_chat:
            return choice | {"text": delta.text}
        message: dict[str, Any] = {}
        if index not in self._sent_roles:
            self._sent_roles.add(index)
            message["role"] = "assistant"
        message["content"] = delta.text
        if self._body.stream:
            return choice | {"delta": message}
        return choice | {"message": message | {"refusal": None}}

    # Log-probabilities.

    def _logprobs(self, tokens: list[_ScoredToken]) -> dict[str, Any] | None:
        if not self._has_logprobs:
            return None
        if self._is_chat:
            return {"content": [self._chat_logprobs(token) for token in tokens], "refusal": None}
        return {
            "tokens": [self._name(token) for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [self._completion_top_logprobs(token) for token in tokens],
            "text_offset": [token.offset for token in tokens],
        }

    def _chat_logprobs(self, token: _ScoredToken) -> dict[str, Any]:
        alternatives = [
            {"token": name, "logprob": logprob, "bytes": list(name.encode())}
            for name, logprob in self._alternatives(token)
        ]
        return {
            "token": self._name(token),
            "logprob": token.logprob,
            "bytes": list(token.text.encode()),
            "top_logprobs": alternatives,
        }

    def _completion_top_logprobs(self, token: _ScoredToken) -> dict[str, float] | None:
        """Return the likeliest tokens and the sampled one. Of partial characters with one name, the likeliest stays."""
        if token.logprob is None:
            return None
        by_name: dict[str, float] = {}
        for name, logprob in self._alternatives(token):
            by_name.setdefault(name, logprob)
        by_name.setdefault(self._name(token), token.logprob)
        return by_name

    def _alternatives(self, token: _ScoredToken) -> list[tuple[str, float]]:
        """Return the names and log-probabilities of the likeliest tokens in its place, the likeliest first."""
        if token.sampled is None:
            return []
        pairs = zip(token.sampled.ids, token.sampled.logprobs, strict=True)
        return [(self._name_of_id(id), max(logprob, _MIN_LOGPROB)) for id, logprob in pairs]

    def _name(self, token: _ScoredToken) -> str:
        """Return a token's text, or its name in the vocabulary if it added no text."""
        if token.text or token.sampled is None:
            return token.text
        return self._name_of_id(token.sampled.token)

    def _name_of_id(self, id: int) -> str:
        """Decode a token after another one, as a leading space may show only then."""
        decode = self._tokenizer.backend_tokenizer.decode
        return decode([0, id], False).removeprefix(decode([0], False))
