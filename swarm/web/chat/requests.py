"""What a chat request asks of the prompt and of the reply's form, whichever API it came through."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from swarm.errors import BadCall


class BadField(BadCall):
    """A field of a request asks for something that is wrong, or that this model cannot do."""

    def __init__(self, param: str, problem: str) -> None:
        super().__init__(f"{param}: {problem}")
        self.param = param
        self.problem = problem

    def __reduce__(self) -> tuple[Any, ...]:
        return BadField, (self.param, self.problem)


class Tool(NamedTuple):
    """A function that the model may call."""

    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None  # A JSON Schema of the arguments.
    strict: bool = False  # The arguments must fit the schema.


class OutputFormat(NamedTuple):
    """What the answer's text must be: JSON that fits a schema, a match of a regular expression, or one of a list."""

    kind: Literal["json", "regex", "choice"]
    value: Any
    param: str = "response_format"  # The field that errors name.


@dataclass(frozen=True)
class ChatRequest:
    """A conversation, and the form of the assistant's next turn."""

    messages: Sequence[dict[str, Any]]  # They are in the form of OpenAI's chat completions.
    tools: Sequence[Tool] = ()
    tool_choice: Literal["none", "auto", "required"] = "auto"
    allowed_tools: Sequence[str] | None = None  # The model sees every tool, and may call only these.
    parallel_calls: bool = True
    output: OutputFormat | None = None
    thinks: bool | None = None  # By default the template decides.
    reasoning_effort: str | None = None
    template_options: Mapping[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    continues_last_message: bool = False
