"""Formats are found from templates, and replies are parsed back into the turns that the templates rendered."""

import json
import pickle
import random

import pytest
from transformers.utils.chat_parsing import parse_response

from swarm.web.chat.parser import Call, Reply, assemble
from swarm.web.chat.requests import BadField, ChatRequest, OutputFormat, Tool
from tests.support.byte_tokenizer import CHATML
from tests.support.tool_templates import CONTENT, FAMILIES, JSON, NAME, calls, chat_model, template, written

TYPES = {"text": "string", "zip": "string", "days": "integer", "metric": "boolean", "tags": "array", "more": "object"}
SCHEMA = {"type": "object", "properties": {key: {"type": kind} for key, kind in TYPES.items()}}
TOOLS = [Tool("get_weather", "The weather", SCHEMA), Tool("get"), Tool("files.read-all")]
ARGUMENTS = {
    "text": "  if a < b:\n    print(\"}\\n\", 'é😀')\n",
    "zip": "01234",
    "days": -3,
    "metric": False,
    "tags": ["a, b", "]", 1.5, None],
    "more": {"name": "x", "arguments": {}},
}
QUESTION = {"role": "user", "content": "?"}


def prepare(family, messages=(QUESTION,), tools=TOOLS, **fields):
    model = chat_model(*FAMILIES[family][:2])
    return model, model.preparer.prepare(ChatRequest(messages, tools, **fields))


def call(name, arguments, id="abcdefgh1"):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def parse(prepared, text):
    """The reply, which is the same whole, by characters, and in random pieces."""
    whole = assemble(prepared.new_parser().feed(text, is_last=True))
    rng = random.Random(text)
    for cuts in (range(len(text)), sorted(rng.choices(range(len(text) + 1), k=len(text) // 5))):
        parser = prepared.new_parser()
        deltas = [delta for a, b in zip([0, *cuts], [*cuts, None], strict=True) for delta in parser.feed(text[a:b])]
        assert assemble(deltas + parser.feed("", is_last=True)) == parser.reply == whole
    return whole


def calling_turn(family):
    made = [call("get_weather", ARGUMENTS), call("get", {}), call("files.read-all", {})]
    made = made if FAMILIES[family].is_parallel else made[:1]
    content = "" if family in ("llama", "harmony") else "Let me <b>look</b>."
    return {"role": "assistant", "content": content, "tool_calls": made} | thoughts(family)


def thoughts(family):
    return dict.fromkeys(["reasoning_content", "thinking"], "So 1 < 2.\nYes." if FAMILIES[family].reasons else "")


@pytest.mark.parametrize("family", FAMILIES)
def test_a_turn_that_the_template_wrote_is_read_back(family):
    model, prepared = prepare(family)
    turn = calling_turn(family)
    reply = parse(prepared, written(model, prepared.prompt, turn))
    assert (reply.reasoning, reply.content) == (turn["thinking"], turn["content"])
    found = [{"name": name, "arguments": json.loads(arguments)} for name, arguments in reply.calls]
    assert found == [each["function"] for each in turn["tool_calls"]]

    turn = {"role": "assistant", "content": '{"name": "Ada"} is <tool> [TOOL \n'} | thoughts(family)
    assert parse(prepared, written(model, prepared.prompt, turn)) == Reply(turn["thinking"], turn["content"], [])
    assert pickle.loads(pickle.dumps(prepared)) == prepared


@pytest.mark.parametrize("family", FAMILIES)
def test_arguments_stream_before_their_call_ends(family):
    model, prepared = prepare(family)
    text = written(model, prepared.prompt, calling_turn(family))
    parser = prepared.new_parser()
    parser.feed(text[: text.index("print")])
    assert parser.reply.calls == [Call("get_weather", '{"text": "  if a < b:\\n    ')]


@pytest.mark.parametrize("family", FAMILIES)
def test_cut_and_damaged_replies_parse_the_same_however_they_are_split(family):
    model, prepared = prepare(family)
    text = written(model, prepared.prompt, calling_turn(family))
    rng = random.Random(family)
    for _ in range(25):
        a, b, c = (rng.randrange(len(text)) for _ in range(3))
        parse(prepared, text[:a])
        parse(prepared, text[:a] + text[b : b + 12] + text[c:])


def test_transformers_reads_the_same_reply():
    response_template = {
        "start_anchor": "<|start|>assistant\n",
        "fields": {
            "reasoning_content": {"open": "<think>", "close": "</think>"},
            "tool_calls": {"open": "<tool_call>", "close": "</tool_call>", "repeats": True, "content": "json"},
        },
    }
    model, prepared = prepare("qwen3")
    text = written(model, prepared.prompt, calling_turn("qwen3"))
    theirs = parse_response(text, response_template, prefix=prepared.prompt)
    ours = parse(prepared, text)
    assert ours.reasoning == theirs["reasoning_content"]
    assert [{"name": name, "arguments": json.loads(each)} for name, each in ours.calls] == theirs["tool_calls"]


@pytest.mark.parametrize(
    ("family", "text", "content"),
    [
        ("hermes", '<tool_call>{"name":"get","arguments":{"a": 1}}</tool_call>', ""),
        ("hermes", '<tool_call>\n{"arguments": {"a": 1}, "name": "get"}\n</tool_call>\n', ""),
        ("hermes", '<tool_call>\n{"name": "get", "arguments": "{\\"a\\": 1}"}\n</tool_call>', ""),
        ("hermes", 'Use <tool_call> so. <tool_call>{"name": "get", "arguments": {"a": 1}}', "Use <tool_call> so."),
        ("hermes", '<tool_call>{"name": "get", "arguments": {"a": 1}}</tool_call>\nDone.', "\nDone."),
        ("llama", ' {"type": "function", "name": "get", "parameters": {"a": 1}}', ""),
        ("mistral", '[TOOL_CALLS]get[ARGS]{"a": 1}', ""),
        ("mistral-nemo", '[TOOL_CALLS] [{"name": "get", "arguments": {"a": 1}}]', ""),
        ("qwen3.5", "</think><tool_call><function=get><parameter=a>1</parameter></function></tool_call>", ""),
        (
            "harmony",
            "<|channel|>commentary<|message|>One moment.<|end|><|start|>assistant"
            '<|channel|>commentary to=functions.get <|constrain|>json<|message|>{"a": 1}',
            "One moment.",
        ),
    ],
)
def test_calls_are_read_as_models_really_write_them(family, text, content):
    assert parse(prepare(family)[1], text) == Reply("", content, [Call("get", '{"a": 1}')])


def test_arguments_inside_a_string_stream_too():
    _, prepared = prepare("hermes")
    arguments = json.dumps(ARGUMENTS, indent=1, ensure_ascii=False)
    text = f'<tool_call>{{"name": "get", "arguments": {json.dumps(arguments)}}}</tool_call>'
    assert parse(prepared, text) == Reply("", "", [Call("get", arguments)])
    assert prepared.new_parser().feed(text[: text.index("zip")])[1].text == arguments[: arguments.index("zip")]
    assert (
        parse(prepared, r'<tool_call>{"name": "get", "arguments": "\ud800 \x \u12"}').calls[0][1] == r"\ud800 \x \u12"
    )


def test_only_the_first_call_is_kept_when_calls_may_not_be_parallel():
    model, prepared = prepare("hermes", parallel_calls=False)
    reply = parse(prepared, written(model, prepared.prompt, calling_turn("hermes")))
    assert [(name, json.loads(arguments)) for name, arguments in reply.calls] == [("get_weather", ARGUMENTS)]


def test_with_tool_choice_none_the_model_sees_no_tools():
    _, prepared = prepare("hermes", tool_choice="none")
    text = '<tool_call>{"name": "get", "arguments": {}}</tool_call> '
    assert "get_weather" not in prepared.prompt
    assert parse(prepared, text) == Reply("", text, [])


@pytest.mark.parametrize(
    "fields", [{"thinks": False}, {"reasoning_effort": "none"}, {"template_options": {"enable_thinking": False}}]
)
def test_reasoning_is_turned_off_through_the_template(fields):
    _, prepared = prepare("qwen3", **fields)
    assert prepared.prompt.endswith("<think>\n\n</think>\n\n")
    assert parse(prepared, "<think> is a tag") == Reply("", "<think> is a tag", [])


def test_reasoning_effort_and_options_reach_the_template():
    model = chat_model("{{ reasoning_effort }} {{ mood }} " + CHATML)
    request = ChatRequest([QUESTION], reasoning_effort="high", template_options={"mood": "calm"})
    assert model.preparer.prepare(request).prompt.startswith("high calm ")


def test_the_prompt_is_that_of_transformers():
    def history(arguments):
        asking = {"role": "assistant", "content": "", "tool_calls": [call("get_weather", arguments)]}
        return [QUESTION, asking, {"role": "tool", "tool_call_id": "abcdefgh1", "content": "Rain"}]

    model, prepared = prepare("qwen3.5", history(json.dumps(ARGUMENTS)), TOOLS[:1])
    tools = [
        {"type": "function", "function": {"name": "get_weather", "description": "The weather", "parameters": SCHEMA}}
    ]
    render = model.tokenizer.apply_chat_template
    assert prepared.prompt == render(history(ARGUMENTS), tools=tools, tokenize=False, add_generation_prompt=True)

    begun = [QUESTION, {"role": "assistant", "content": "It is"}]
    _, prepared = prepare("qwen3.5", begun, [], continues_last_message=True)
    assert prepared.prompt == render(begun, tokenize=False, continue_final_message=True)
    assert parse(prepared, " wet") == Reply("", " wet", [])


def test_what_a_template_leaves_out_is_supplied():
    history = [
        QUESTION,
        {"role": "assistant", "content": "", "tool_calls": [call("get", '{"a": 1}', id="call_with_a_long_id")]},
        {"role": "tool", "tool_call_id": "call_with_a_long_id", "content": "Rain"},
    ]
    assert '{"a": 1}' in prepare("mistral-nemo", history)[1].prompt
    assert '"description": "The weather"' in prepare("deepseek-v3", history)[1].prompt
    both = [QUESTION, history[1] | {"content": "Wait.", "reasoning": "Hm."}, history[2]]
    assert "analysis<|message|>Hm.\n\nWait.<|end|>" in prepare("harmony", both)[1].prompt
    spoiled = [QUESTION, history[1] | {"tool_calls": [call("get", '{"a": ')]}, history[2]]
    assert '{"name": "get", "arguments": {}}' in prepare("hermes", spoiled)[1].prompt
    needs_descriptions = "{% for t in tools %}{{ t.function.name + ':' + t.function.description }}{% endfor %}"
    model = chat_model(template(CONTENT + calls(NAME + "<a>" + JSON, before="<c>"), tools=needs_descriptions))
    assert "get:files" in model.preparer.prepare(ChatRequest([QUESTION], TOOLS)).prompt
    only_instructs = chat_model(template(CONTENT, tools="Answer with <|tool_call|> and a list. {{ tools | tojson }}"))
    prepared = only_instructs.preparer.prepare(ChatRequest(history, TOOLS))
    text = '<|tool_call|>[{"name": "get", "arguments": {"a": 1}}]'
    assert text in prepared.prompt
    assert parse(prepared, text).calls == [Call("get", '{"a": 1}')]


PYTHONIC = template(
    calls(NAME + "({% for k, v in c.function.arguments.items() %}{{ k }}={{ v | tojson }},{% endfor %})", before="<py>")
)
HERMES = FAMILIES["hermes"].source


@pytest.mark.parametrize(
    ("source", "fields", "message"),
    [
        (CHATML, {}, "tools: the model's chat template does not take tools"),
        (PYTHONIC, {}, "tools: .* format for calls that is not supported"),
        (
            CHATML,
            {"tools": [], "messages": [QUESTION, {"role": "assistant", "tool_calls": [call("get", {})]}]},
            "does not show tool calls",
        ),
        (HERMES, {"allowed_tools": []}, "allows no tool"),
        (HERMES, {"template_options": {"eos_token": "x"}}, "eos_token cannot be set"),
        (HERMES, {"template_options": {"a": "x" * 20_000}}, "16 KiB"),
        (HERMES, {"continues_last_message": True, "output": OutputFormat("regex", "a")}, "being continued"),
        (
            HERMES,
            {"continues_last_message": True, "messages": [{"role": "assistant", "tool_calls": [call("get", {})]}]},
            "cannot be continued",
        ),
        (HERMES, {"tools": [Tool("a b")]}, "unlike 'a b'"),
        (HERMES, {"tools": [Tool("a"), Tool("a")]}, "two are named a"),
        (HERMES, {"tools": [Tool(f"t{index}") for index in range(513)]}, "at most 512"),
        (HERMES, {"tools": [Tool("a", None, {"type": "string"})]}, "must have the type object"),
        (HERMES, {"tools": [], "tool_choice": "required"}, "there are no tools"),
        (HERMES, {"allowed_tools": ["other"]}, 'no tool named "other"'),
        (HERMES, {"template_options": {"chat_template": "x"}}, "chat_template cannot be set"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(source, fields, message):
    with pytest.raises(BadField, match=message):
        chat_model(source).preparer.prepare(ChatRequest(**{"messages": [QUESTION], "tools": TOOLS} | fields))
