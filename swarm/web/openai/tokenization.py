"""The replies of /tokenize and /detokenize. These run off the event loop, often in a helper process."""

import json
from typing import Any

from swarm.web.api.errors import ApiError
from swarm.web.api.parsing import parse, validate
from swarm.web.api.prompter import Catalog, Prompter
from swarm.web.openai.protocol import ChatCompletionRequest, DetokenizeRequest, TokenizeRequest

_MAX_TOKENS = 1 << 18  # Or the model's context, if that is longer. Clients count tokens to learn what does not fit.
_NOT_OF_A_CHAT = {"model", "prompt", "content", "add_special_tokens", "return_token_strs"}


def tokenize(catalog: Catalog, data: bytes) -> str:
    body = parse(catalog, TokenizeRequest, data)
    model = catalog.find(body.model)
    given = body.model_fields_set & {"prompt", "content", "messages"}
    if len(given) != 1:
        raise ApiError(400, "give either prompt or messages", "prompt")
    (param,) = given
    of_chat = {name: getattr(body, name) for name in body.model_fields_set - _NOT_OF_A_CHAT}
    if param == "messages":
        chat = validate(ChatCompletionRequest, of_chat | {"model": ""})
        text = model.chat_preparer.prepare(chat.chat_request()).prompt
    elif of_chat:
        raise ApiError(400, f"{min(of_chat)} goes with messages", min(of_chat))
    else:
        text = getattr(body, param)
    # As in vLLM and in llama.cpp, only a `prompt` gets them by default.
    add_special_tokens = param == "prompt" if body.add_special_tokens is None else body.add_special_tokens
    ids = encode_any_length(model, text, param, add_special_tokens)
    reply: dict[str, Any] = {"count": len(ids), "max_model_len": model.context, "tokens": ids, "token_strs": None}
    if body.return_token_strs:
        reply["token_strs"] = list(map(model.tokenizer.backend_tokenizer.id_to_token, ids))
    return json.dumps(reply)


def encode_any_length(model: Prompter, text: str, param: str, add_special_tokens: bool) -> list[int]:
    """Return the tokens of a text that may be beyond the context."""
    limit = max(_MAX_TOKENS, model.context)
    ids = model.encode_within(limit, text, param, add_special_tokens)
    if ids is None or len(ids) > limit:
        raise ApiError(400, f"{param}: at most {limit:,} tokens are given at a time", param)
    return ids


def detokenize(catalog: Catalog, data: bytes) -> str:
    body = parse(catalog, DetokenizeRequest, data)
    model = catalog.find(body.model)
    limit = max(_MAX_TOKENS, model.context)
    if len(body.tokens) > limit:
        raise ApiError(400, f"tokens: at most {limit:,} are taken at a time", "tokens")
    model.check_ids(body.tokens, "tokens")
    text = model.tokenizer.decode(body.tokens)
    return json.dumps({"prompt": text, "content": text})
