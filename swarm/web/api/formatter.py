"""The interface between a running generation and a wire format."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from json.encoder import encode_basestring_ascii

from swarm.client.generation.requests import Embedding, PromptLogprobs, TokenOutput
from swarm.web.api.errors import ApiError, openai_error

quote = encode_basestring_ascii  # This gives a string as JSON, several times as fast as `json.dumps`.


@dataclass
class Usage:
    prompt_tokens: int = 0
    cached_tokens: int = 0  # Those of the prompts that no worker had to compute.
    completion_tokens: int = 0


class Formatter:
    """Turns the engine's outputs for one HTTP request into the text of its reply.

    A *choice* is one of the completions of one of the prompts, numbered through all prompts. The event loop calls
    every method, and none may take more than a few milliseconds.
    """

    def __init__(self, is_stream: bool) -> None:
        self.is_stream = is_stream
        self.usage = Usage()  # The generation keeps this up to date.

    def token(self, choice: int, output: TokenOutput) -> str:
        """Take a token, and return the events for it. A reply that is not streamed has none."""
        raise NotImplementedError

    async def prompt_output(self, prompt: int, output: PromptLogprobs | Embedding) -> None:
        """Take an output that concerns a whole prompt. It comes before any of that prompt's tokens."""
        raise NotImplementedError

    def end(self) -> Iterable[str]:
        """Return the last events of a stream, or else the whole reply. A long one should come from a generator."""
        raise NotImplementedError

    def error(self, error: ApiError) -> str:
        """Return the last event of a stream that failed after it began."""
        return f"data: {json.dumps(openai_error(error))}\n\n"
