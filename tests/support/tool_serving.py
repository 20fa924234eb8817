"""A tiny served model with a template for tools and reasoning, and the stock clients for it."""

import anthropic
import openai

from tests.support.tiny_models import save_tiny_model
from tests.support.tool_templates import FAMILIES, family_tokenizer

SOURCE = FAMILIES["qwen3"].source.replace("{{ m.role }}", "{{ m.role }}{{ ' ' + m.name if m.name }}")
TOKENIZER = family_tokenizer("{{ reasoning_effort }}{{ mood }}" + SOURCE, FAMILIES["qwen3"].tokens)
CONTEXT = 4096
WEATHER = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 8}, "unit": {"enum": ["C", "F"]}},
    "required": ["city", "unit"],
    "additionalProperties": False,
}
# The weights are random, so these make the model reason first, and bring its reasoning and its strings to an end.
_BIASES = {"<think>": 30, "</think>": 2.5, '"': 3, "}": 3, "]": 3, ",": 2}
BIAS = {str(TOKENIZER.convert_tokens_to_ids(token)): bias for token, bias in _BIASES.items()}


def save_tool_model(folder):
    TOKENIZER.save_pretrained(folder)
    end = TOKENIZER.convert_tokens_to_ids("<|stop|>")
    return save_tiny_model(
        folder, "llama", vocab_size=len(TOKENIZER), max_position_embeddings=CONTEXT, eos_token_id=end
    )


def openai_client(serving, **options):
    listening = serving.events.wait("listening")
    usual = {"base_url": listening["http"] + "/v1", "api_key": listening["http_token"], "max_retries": 0}
    return openai.OpenAI(**usual | options)


def anthropic_client(serving, **options):
    listening = serving.events.wait("listening")
    usual = {"base_url": listening["http"], "api_key": listening["http_token"], "max_retries": 0, "timeout": 120}
    return anthropic.Anthropic(**usual | options)


def prompt_tokens(messages, tools=None, **options):
    """The length of the prompt that plain transformers renders."""
    options = {"add_generation_prompt": "continue_final_message" not in options} | options
    return len(TOKENIZER.encode(TOKENIZER.apply_chat_template(messages, tools, tokenize=False, **options)))
