"""What /v1/responses and /v1/messages share: one reply, as a series of blocks that each open, grow and close."""

import json
import secrets
from dataclasses import dataclass, field
from typing import Any

from swarm.client.generation.requests import TokenOutput
from swarm.web.api.formatter import Formatter
from swarm.web.chat.parser import Kind, ReplyParser


@dataclass
class Block:
    """A stretch of reasoning or of content, or one call."""

    index: int
    kind: Kind
    name: str = ""  # The tool's, for a call.
    parts: list[str] = field(default_factory=list)
    call_id: str = field(default_factory=lambda: secrets.token_hex(12))

    @property
    def text(self) -> str:
        """For a call, this is its arguments."""
        return "".join(self.parts)


def named_event(name: str, fields: dict[str, Any]) -> str:
    return f"event: {name}\ndata: {json.dumps({'type': name} | fields)}\n\n"


class BlockFormatter(Formatter):
    """Subclasses give the events, and are asked for them only in a stream."""

    def __init__(self, is_stream: bool, parser: ReplyParser) -> None:
        super().__init__(is_stream)
        self.blocks: list[Block] = []
        self.last_output: TokenOutput | None = None
        self.reasoning_tokens = 0
        self._parser = parser

    @property
    def was_cut_off(self) -> bool:
        return self.last_output is not None and self.last_output.finish_reason == "length"

    def token(self, choice: int, output: TokenOutput) -> str:
        events = self._started() if self.is_stream and self.last_output is None else ""
        for kind, text in self._parser.feed(output.text, is_last=bool(output.finish_reason)):
            if kind == "reasoning":
                self.reasoning_tokens = self.usage.completion_tokens
            if kind == "call":
                events += self._begin_block(Block(len(self.blocks), kind, name=text))
                continue
            if kind != "arguments" and not (self.blocks and self.blocks[-1].kind == kind):
                events += self._begin_block(Block(len(self.blocks), kind))
            self.blocks[-1].parts.append(text)
            if self.is_stream:
                events += self._grown(self.blocks[-1], text)
        self.last_output = output
        if output.finish_reason and not self.blocks:  # Clients expect a block even in an empty reply.
            events += self._begin_block(Block(0, "content"))
        if output.finish_reason and self.is_stream:
            events += self._closed(self.blocks[-1])
        return events

    def _begin_block(self, block: Block) -> str:
        self.blocks.append(block)
        if not self.is_stream:
            return ""
        events = self._closed(self.blocks[-2]) if block.index else ""
        return events + self._opened(block)

    def _started(self) -> str:
        raise NotImplementedError

    def _opened(self, block: Block) -> str:
        raise NotImplementedError

    def _grown(self, block: Block, text: str) -> str:
        raise NotImplementedError

    def _closed(self, block: Block) -> str:
        raise NotImplementedError
