"""What the bodies of /v1/responses and /v1/messages share."""

import itertools
from collections.abc import Sequence
from typing import Any

from swarm.web.api.parsing import RequestBody, validate
from swarm.web.chat.requests import BadField
from swarm.web.openai.protocol import SamplingRequest


class TurnRequest(RequestBody):
    """A request for one turn of the assistant. Its sampling fields are those of a chat completion."""

    model: str
    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    speculate: int | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def sampling(self, **more: Any) -> SamplingRequest:
        """Raises ApiError for a value that is out of range."""
        shared = TurnRequest.model_fields.keys() & SamplingRequest.model_fields.keys()
        return validate(SamplingRequest, {name: getattr(self, name) for name in shared} | more)


def text_of(content: Any, param: str) -> str:
    """Return a content that is a string or a list of text parts. Raises BadField for any other."""
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list):
        raise BadField(param, "content must be a string or a list")
    texts = []
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind not in ("text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal"):
            raise BadField(param, f"content of the type {str(kind)[:100]} is not supported, only text")
        texts.append(string_field(part, "refusal" if kind == "refusal" else "text", param))
    return "\n".join(texts)


def string_field(fields: dict[str, Any], name: str, param: str) -> str:
    if not isinstance(fields.get(name), str):
        raise BadField(param, f"{name} must be a string")
    return fields[name]


def merged_turns(messages: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Join neighbours of one role, which these APIs allow and many templates do not. Each tool result stays a turn."""
    turns = []
    for role, neighbours in itertools.groupby(messages, lambda message: message["role"]):
        group = list(neighbours)
        if role == "tool":
            turns += group
            continue
        texts = {name: "\n\n".join(each[name] for each in group if each.get(name)) for name in ("content", "reasoning")}
        calls = [call for each in group for call in each.get("tool_calls", ())]
        turns.append({"role": role, "tool_calls": calls} | texts)
    return turns
