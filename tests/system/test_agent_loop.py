"""An agent library's own tool loop, against a real model that calls tools."""

import asyncio
import json

import pytest
from pydantic_ai import Agent
from pydantic_ai.messages import PartDeltaEvent, ToolCallPartDelta
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

from tests.support.serving_swarm import Serving
from tests.support.training_swarm import Fault

pytestmark = pytest.mark.slow
MODEL = "ibm-granite/granite-4.0-350m"
CITY = "Santa Cruz de Tenerife"
KILLED_AT_TOKEN = 25
TOKENS_AFTER_THE_ARGUMENTS = 5  # At most these close the call and the turn.


def run_agent(model):
    """Return the result, the cities that the tool was asked for, and the pieces in which its arguments came."""
    cities, pieces = [], []
    # The library sends no temperature to Anthropic's API, and a `min_p` of 1 is as greedy.
    agent = Agent(model, model_settings={"max_tokens": 60, "extra_body": {"min_p": 1, "speculate": 0}})

    @agent.tool_plain(strict=False)
    def temperature(city: str) -> str:
        """Get the current temperature in a city."""
        cities.append(city)
        return "37 degrees"

    async def follow(_, events):
        async for event in events:
            if isinstance(event, PartDeltaEvent) and isinstance(event.delta, ToolCallPartDelta):
                pieces.append(event.delta.args_delta or "")

    result = asyncio.run(agent.run(f"How warm is it in {CITY}?", event_stream_handler=follow))
    return result, cities, pieces


def test_an_agent_calls_its_tool_through_every_api_and_through_a_kill_within_the_arguments(tmp_path):
    kill = Fault("decode", "kill", nth=KILLED_AT_TOKEN - 1)  # The prefill gives the first token.
    with Serving(MODEL, tmp_path, [28, 28], [kill], api={}) as serving:
        listening = serving.events.wait("listening")
        url, key = listening["http"], listening["http_token"]
        runs = [run_agent(OpenAIChatModel(MODEL, provider=OpenAIProvider(url + "/v1", key)))]
        assert serving.fired(kill) and serving.engine.stats.failovers == 1
        runs.append(run_agent(OpenAIResponsesModel(MODEL, provider=OpenAIProvider(url + "/v1", key))))
        runs.append(run_agent(AnthropicModel(MODEL, provider=AnthropicProvider(api_key=key, base_url=url))))
    for result, cities, pieces in runs:
        assert "37" in result.output and cities == [CITY]
        assert json.loads("".join(pieces)) == {"city": CITY}
    result, _, pieces = runs[0]
    call_tokens = result.all_messages()[1].usage.output_tokens
    # Each piece took a token or more, so the arguments had begun by then.
    assert call_tokens - len(pieces) < KILLED_AT_TOKEN < call_tokens - TOKENS_AFTER_THE_ARGUMENTS
