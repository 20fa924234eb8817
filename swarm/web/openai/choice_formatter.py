"""What the replies of both completion routes have in common."""

import asyncio
import json
import secrets
import time
from collections.abc import Iterator
from typing import Any

from swarm.client.generation.requests import Embedding, PromptLogprobs, TokenOutput
from swarm.web.api.call import Call
from swarm.web.api.errors import ApiError
from swarm.web.api.formatter import Formatter
from swarm.web.openai.logprobs import PromptScores, pack, render_prompt
from swarm.web.openai.preprocess import MAX_SCORES, Prepared

_BYTES_PER_SCORE = 32  # About the JSON of one token with its log-probability.


class ChoiceFormatter(Formatter):
    """A reply with a list of choices. A stream has a chunk for each token, and then one for the finish reason."""

    def __init__(self, call: Call, prepared: Prepared[Any], id_prefix: str, object_type: str) -> None:
        body = prepared.body
        super().__init__(body.stream)
        self._call = call
        self._prepared = prepared
        self._has_logprobs = prepared.alternatives is not None
        self._table = call.catalog.find(body.model).tokens
        self._prompt_scores: dict[int, PromptScores] = {}
        self._kept_stops = body.stop if body.include_stop_str_in_output else ()
        self._ends_with_usage = bool(body.stream_options.include_usage)
        self._repeats_usage = self._ends_with_usage and bool(body.stream_options.continuous_usage_stats)
        header = {
            "id": f"{id_prefix}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": body.model,
            "object": object_type,
        }
        self._opening = json.dumps(header, separators=(",", ":")).removesuffix("}") + ',"choices":['

    async def prompt_output(self, prompt: int, output: PromptLogprobs | Embedding) -> None:
        assert isinstance(output, PromptLogprobs)
        prepared = self._prepared
        echo = None
        if prepared.echoes and prepared.alternatives is not None:
            echo = len(prepared.echoes[prompt]), prepared.alternatives
        size = _BYTES_PER_SCORE * len(output.tokens) * (2 + (prepared.prompt_alternatives or 0))
        packed = await asyncio.to_thread(pack, output.tokens)
        first_token = prepared.prompts[prompt][0]
        self._prompt_scores[prompt] = await self._call.offload(
            size, render_prompt, prepared.body.model, first_token, packed, echo, prepared.body.prompt_logprobs
        )

    def end(self) -> Iterator[str]:
        if self.is_stream:
            if self._ends_with_usage:
                yield f'data: {self._opening}],"usage":{self._usage()}}}\n\n'
            yield "data: [DONE]\n\n"
            return
        yield self._opening
        for choice in range(len(self._prepared.prompts) * self._prepared.body.n):
            yield f'{"," if choice else ""}{{"index":{choice},{self._whole_choice(choice)}}}'
        yield f'],"usage":{self._usage()}{self._more_fields()}}}'

    def _whole_choice(self, choice: int) -> str:
        """Return the fields of a choice of a reply that is not streamed, other than its index."""
        raise NotImplementedError

    def _more_fields(self) -> str:
        """Return the last fields of a reply that is not streamed, each after a comma."""
        return ""

    def _chunk(self, choice: int, field: str, logprobs: str, finish_reason: str = "null") -> str:
        """Return one event of a stream. Each argument but the first is JSON."""
        usage = f',"usage":{self._usage()}' if self._repeats_usage else ""
        return (
            f'data: {self._opening}{{"index":{choice},{field},'
            f'"logprobs":{logprobs},"finish_reason":{finish_reason}}}]{usage}}}\n\n'
        )

    def _check_held_scores(self) -> None:
        """A reply that is not streamed is held until its end, and `max_tokens` is often far above its length."""
        if not self.is_stream and self.usage.completion_tokens * (1 + (self._prepared.alternatives or 0)) > MAX_SCORES:
            raise ApiError(400, f"a reply with more than {MAX_SCORES:,} log-probabilities must be streamed", "stream")

    def _text_of(self, output: TokenOutput) -> str:
        if output.stop_string and output.stop_string in self._kept_stops:
            return output.text + output.stop_string
        return output.text

    def _usage(self) -> str:
        usage = self.usage
        return (
            f'{{"prompt_tokens":{usage.prompt_tokens},"completion_tokens":{usage.completion_tokens},'
            f'"total_tokens":{usage.prompt_tokens + usage.completion_tokens},'
            f'"prompt_tokens_details":{{"cached_tokens":{usage.cached_tokens}}}}}'
        )
