"""The replies, events and errors of /v1/messages."""

import json
import secrets
from collections.abc import Iterator
from typing import Any

import pydantic_core

from swarm.web.api.block_formatter import Block, BlockFormatter, named_event
from swarm.web.api.errors import ApiError
from swarm.web.openai.preprocess import Prepared
from swarm.web.openai.protocol import SamplingRequest

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def anthropic_error(error: ApiError) -> dict[str, Any]:
    message = error.message
    if error.code == "context_length_exceeded":  # Clients shorten their conversations on these words.
        message = f"prompt is too long: {message}"
    return {
        "type": "error",
        "error": {"type": _ERROR_TYPES.get(error.status, "invalid_request_error"), "message": message},
    }


def _input(arguments: str) -> dict[str, Any]:
    """The arguments of a call that was cut off are read as far as they go, as the client does with a stream."""
    try:
        value = pydantic_core.from_json(arguments, allow_inf_nan=False, allow_partial=True)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}


def _content(block: Block, text: str) -> dict[str, Any]:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": ""}
    if block.kind == "call":
        return {"type": "tool_use", "id": f"toolu_{block.call_id}", "name": block.name, "input": _input(text)}
    return {"type": "text", "text": text}


class MessageFormatter(BlockFormatter):
    def __init__(self, prepared: Prepared[SamplingRequest]) -> None:
        assert prepared.chat
        super().__init__(prepared.body.stream, prepared.chat.new_parser())
        self._stop_sequences = prepared.body.stop
        identifier = f"msg_{secrets.token_hex(12)}"
        self._header = {"id": identifier, "type": "message", "role": "assistant", "model": prepared.body.model}

    def end(self) -> Iterator[str]:
        if self.is_stream:
            yield named_event("message_delta", {"delta": self._stop(), "usage": self._usage()})
            yield named_event("message_stop", {})
        else:
            content = [_content(block, block.text) for block in self.blocks]
            yield json.dumps(self._header | {"content": content, "usage": self._usage()} | self._stop())

    def error(self, error: ApiError) -> str:
        return named_event("error", anthropic_error(error))

    def _started(self) -> str:
        empty: dict[str, Any] = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": self._usage()}
        return named_event("message_start", {"message": self._header | empty})

    def _opened(self, block: Block) -> str:
        return named_event("content_block_start", {"index": block.index, "content_block": _content(block, "")})

    def _grown(self, block: Block, text: str) -> str:
        delta_type, key = _DELTAS[block.kind]
        return named_event("content_block_delta", {"index": block.index, "delta": {"type": delta_type, key: text}})

    def _closed(self, block: Block) -> str:
        events = ""
        if block.kind == "reasoning":
            signature = {"type": "signature_delta", "signature": ""}
            events = named_event("content_block_delta", {"index": block.index, "delta": signature})
        return events + named_event("content_block_stop", {"index": block.index})

    def _stop(self) -> dict[str, Any]:
        sequence = self.last_output.stop_string if self.last_output else None
        if sequence in self._stop_sequences:
            return {"stop_reason": "stop_sequence", "stop_sequence": sequence}
        if self.was_cut_off:
            reason = "max_tokens"
        elif any(block.kind == "call" for block in self.blocks):
            reason = "tool_use"
        else:
            reason = "end_turn"
        return {"stop_reason": reason, "stop_sequence": None}

    def _usage(self) -> dict[str, int]:
        """Here the input's tokens do not include those from the cache."""
        return {
            "input_tokens": self.usage.prompt_tokens - self.usage.cached_tokens,
            "cache_read_input_tokens": self.usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.usage.completion_tokens,
        }
