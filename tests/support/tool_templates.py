"""Chat templates that write calls and reasoning as the common families do, each with a byte tokenizer."""

import functools
import re
from typing import NamedTuple

from swarm.data.chat.template import ChatFormat
from swarm.web.chat.constraints import GrammarCompiler
from swarm.web.chat.prepare import ChatPreparer
from tests.support.byte_tokenizer import byte_tokenizer

NAME = "{{ c.function.name }}"
JSON = "{{ c.function.arguments | tojson }}"
VALUE = "{{ v if v is string else v | tojson }}"
THINK = "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
CONTENT = "{{ m.content }}"
TOOL_LIST = "{% if tools %}<|start|>tools\n{{ tools | tojson }}<|stop|>\n{% endif %}"


def calls(call, separator="", before="", after=""):
    each = "{% for c in m.tool_calls %}{% if not loop.first %}" + separator + "{% endif %}" + call + "{% endfor %}"
    return "{% if m.tool_calls %}" + before + each + after + "{% endif %}"


def arguments(pair, separator=""):
    first = "{% if not loop.first %}" + separator + "{% endif %}"
    return "{% for k, v in c.function.arguments.items() %}" + first + pair + "{% endfor %}"


def template(reply, prompt="", tools=TOOL_LIST):
    turn = "{% if m.role == 'assistant' %}" + reply + "{% else %}{{ m.content }}{% endif %}"
    source = tools + "{% for m in messages %}<|start|>{{ m.role }}\n" + turn + "<|stop|>\n{% endfor %}"
    source += "{% if add_generation_prompt %}<|start|>assistant\n" + prompt + "{% endif %}"
    return source.replace("\n", '{{ "\\n" }}')  # Jinja drops a line break next to a block.


class Family(NamedTuple):
    source: str
    tokens: tuple = ()  # Those of its markers that are single tokens.
    reasons: bool = False
    is_parallel: bool = True


HERMES = calls('<tool_call>\n{"name": "' + NAME + '", "arguments": ' + JSON + "}\n</tool_call>", "\n")
XML = "<tool_call>\n<function=" + NAME + ">\n" + arguments("<parameter={{ k }}>\n" + VALUE + "\n</parameter>\n")
GLM = "\n<tool_call>" + NAME + "\n" + arguments("<arg_key>{{ k }}</arg_key>\n<arg_value>" + VALUE + "</arg_value>\n")
DSML = arguments('<d:parameter name="{{ k }}" string="{{ (v is string) | tojson }}">' + VALUE + "</d:parameter>\n")
GEMMA_VALUE = (
    '{% macro value(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}'
    '{% for k, x in v.items() %}{{ "," if not loop.first }}{{ k }}:{{ value(x) }}{% endfor %}}'
    '{% elif v is sequence %}[{% for x in v %}{{ "," if not loop.first }}{{ value(x) }}{% endfor %}]'
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
ONE_CALL = "{% if m.tool_calls and m.tool_calls | length > 1 %}{{ raise_exception('one call a turn') }}{% endif %}"
SHORT_ID = "{% if c.id | length != 9 %}{{ raise_exception('an id has 9 characters') }}{% endif %}"
SWITCH = "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
FAMILIES = {
    "hermes": Family(template(CONTENT + HERMES)),
    "qwen3": Family(
        template(THINK + CONTENT + HERMES, SWITCH), ("<think>", "</think>", "<tool_call>", "</tool_call>"), True
    ),
    "qwen3.5": Family(
        template(THINK + CONTENT + calls(XML + "</function>\n</tool_call>", "\n"), "<think>\n"), ("</think>",), True
    ),
    "glm": Family(
        template(THINK + CONTENT + calls(GLM + "</tool_call>")),
        ("<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
        True,
    ),
    "llama": Family(
        template(ONE_CALL + CONTENT + calls('{"name": "' + NAME + '", "parameters": ' + JSON + "}")), is_parallel=False
    ),
    "mistral-nemo": Family(
        template(
            CONTENT
            + calls(
                SHORT_ID + '{"name": "' + NAME + '", "arguments": ' + JSON + ', "id": "{{ c.id }}"}',
                *(", ", "[TOOL_CALLS][", "]"),
            )
        ),
        ("[TOOL_CALLS]",),
    ),
    "mistral": Family(
        template(CONTENT + calls("[TOOL_CALLS]" + NAME + "[CALL_ID]{{ c.id }}[ARGS]" + JSON)),
        ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
    ),
    "deepseek-v3": Family(
        template(
            CONTENT
            + calls(
                "<|call_begin|>function<|sep|>" + NAME + "\n```json\n" + JSON + "\n```<|call_end|>",
                *("\n", "<|calls_begin|>", "<|calls_end|>"),
            ),
            tools="",
        ),
        ("<|calls_begin|>", "<|call_begin|>", "<|sep|>", "<|call_end|>", "<|calls_end|>"),
    ),
    "deepseek-v3.2": Family(
        template(
            THINK
            + CONTENT
            + calls('<d:invoke name="' + NAME + '">\n' + DSML + "</d:invoke>\n", "", "<d:calls>\n", "</d:calls>")
        ),
        reasons=True,
    ),
    "gemma4": Family(
        GEMMA_VALUE
        + template(
            CONTENT
            + calls(
                "<|tool_call>call:" + NAME + '{{ "{" }}' + arguments("{{ k }}:{{ value(v) }}", ",") + "}<tool_call|>"
            )
        ),
        ("<|tool_call>", "<tool_call|>", '<|"|>'),
    ),
    "harmony": Family(
        template(
            "{% if m.thinking %}<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|start|>assistant{% endif %}"
            + "{% if m.content %}<|channel|>final<|message|>{{ m.content }}{% endif %}"
            + calls(" to=functions." + NAME + "<|channel|>commentary json<|message|>" + JSON)
        ),
        ("<|channel|>", "<|message|>", "<|constrain|>"),
        reasons=True,
        is_parallel=False,
    ),
}


def family_tokenizer(source, tokens=()):
    tokenizer = byte_tokenizer(source)
    tokenizer.add_tokens(["<|stop|>", *tokens], special_tokens=True)
    return tokenizer


class Model(NamedTuple):
    tokenizer: object
    preparer: ChatPreparer
    compiler: GrammarCompiler
    end_tokens: list


@functools.cache
def chat_model(source, tokens=()):
    tokenizer = family_tokenizer(source, tokens)
    chat = ChatFormat(tokenizer, [tokenizer.convert_tokens_to_ids("<|stop|>")])
    compiler = GrammarCompiler(tokenizer, len(tokenizer), chat.stop_ids)
    return Model(tokenizer, ChatPreparer(chat, tokenizer), compiler, chat.stop_ids)


def written(model, prompt, turn):
    """What a model would generate after the prompt for this turn, as plain transformers renders it."""
    text = model.tokenizer.apply_chat_template([{"role": "user", "content": "?"}, turn], tokenize=False)
    text = re.search(r"(?s)<\|start\|>assistant\n(.*)<\|stop\|>", text)[1]
    return text.removeprefix(prompt.rpartition("<|start|>assistant\n")[2])
