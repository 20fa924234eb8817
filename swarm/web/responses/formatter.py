"""The replies and events of /v1/responses."""

import itertools
import json
import secrets
import time
from collections.abc import Callable, Iterator
from typing import Any

from swarm.web.api.block_formatter import Block, BlockFormatter, named_event
from swarm.web.api.errors import ApiError
from swarm.web.responses.preprocess import PreparedResponse
from swarm.web.responses.store import StoredResponse

_ID_PREFIXES = {"reasoning": "rs", "content": "msg", "call": "fc"}
_TEXT_EVENTS = {"reasoning": "reasoning_text", "content": "output_text", "call": "function_call_arguments"}


def _part(block: Block, text: str) -> dict[str, Any]:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


class ResponseFormatter(BlockFormatter):
    """Each block is an output item."""

    def __init__(self, request: PreparedResponse, keep: Callable[[str, StoredResponse], None]) -> None:
        """`keep` gets a finished response and its id before the client does, if it is to be stored."""
        assert request.prepared.chat
        super().__init__(request.prepared.body.stream, request.prepared.chat.new_parser())
        self._request = request
        self._keep = keep
        self._key = secrets.token_hex(16)
        self._id = f"resp_{self._key}"
        self._created_at = int(time.time())
        self._sequence_numbers = itertools.count()

    def end(self) -> Iterator[str]:
        status = "incomplete" if self.was_cut_off else "completed"
        response = self._response(
            status,
            output=[self._finished_item(block) for block in self.blocks],
            usage=self._usage(),
            incomplete_details={"reason": "max_output_tokens"} if self.was_cut_off else None,
        )
        if self._request.input_turns is not None:
            self._keep(self._id, StoredResponse(self._request.input_turns, response))
        yield self._response_event(status, response) if self.is_stream else response

    def error(self, error: ApiError) -> str:
        code = {400: "invalid_prompt", 429: "rate_limit_exceeded"}.get(error.status, "server_error")
        return self._response_event("failed", self._response("failed", error={"code": code, "message": error.message}))

    def _started(self) -> str:
        response = self._response("in_progress")
        return self._response_event("created", response) + self._response_event("in_progress", response)

    def _opened(self, block: Block) -> str:
        events = self._event("output_item.added", output_index=block.index, item=self._item(block, "in_progress"))
        if block.kind != "call":
            events += self._event("content_part.added", **self._place(block), part=_part(block, ""))
        return events

    def _grown(self, block: Block, text: str) -> str:
        more: dict[str, Any] = {"logprobs": []} if block.kind == "content" else {}
        return self._event(f"{_TEXT_EVENTS[block.kind]}.delta", **self._place(block), delta=text, **more)

    def _closed(self, block: Block) -> str:
        place = self._place(block)
        done = f"{_TEXT_EVENTS[block.kind]}.done"
        if block.kind == "call":
            events = self._event(done, **place, name=block.name, arguments=block.text)
        else:
            more: dict[str, Any] = {"logprobs": []} if block.kind == "content" else {}
            events = self._event(done, **place, text=block.text, **more)
            events += self._event("content_part.done", **place, part=_part(block, block.text))
        return events + self._event("output_item.done", output_index=block.index, item=self._finished_item(block))

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._key}_{block.index}"

    def _place(self, block: Block) -> dict[str, Any]:
        place = {"item_id": self._item_id(block), "output_index": block.index}
        return place if block.kind == "call" else place | {"content_index": 0}

    def _finished_item(self, block: Block) -> dict[str, Any]:
        return self._item(block, "incomplete" if self.was_cut_off and block is self.blocks[-1] else "completed")

    def _item(self, block: Block, status: str) -> dict[str, Any]:
        item = {"id": self._item_id(block), "status": status}
        if block.kind == "call":
            call = {"call_id": f"call_{block.call_id}", "name": block.name, "arguments": block.text}
            return item | {"type": "function_call"} | call
        content = [] if status == "in_progress" else [_part(block, block.text)]
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": content}
        return item | {"type": "message", "role": "assistant", "content": content}

    def _response(self, status: str, **fields: Any) -> str:
        header = {"id": self._id, "object": "response", "created_at": self._created_at, "status": status}
        empty: dict[str, Any] = {"output": [], "usage": None, "error": None, "incomplete_details": None}
        return f"{json.dumps(header | empty | fields)[:-1]}, {self._request.echoed_fields}}}"

    def _event(self, name: str, /, **fields: Any) -> str:
        return named_event(f"response.{name}", {"sequence_number": next(self._sequence_numbers)} | fields)

    def _response_event(self, name: str, response: str) -> str:
        opening = self._event(name).removesuffix("}\n\n")
        return f'{opening}, "response": {response}}}\n\n'

    def _usage(self) -> dict[str, Any]:
        usage = self.usage
        return {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }
