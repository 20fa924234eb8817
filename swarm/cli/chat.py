"""`swarm chat`: a conversation with a served model in the terminal."""

import sys
from contextlib import suppress
from typing import Any

import torch
from transformers import TextStreamer

from swarm.client.hf.models import DistributedModelForCausalLM
from swarm.data.chat.template import ChatFormat, configured_stop_ids
from swarm.errors import BadCall, BadRow, InputError, MissingBlocks
from swarm.terminal.display import printable

_HELP = "/undo takes back the last turn, /new starts over, Ctrl-C stops a reply and Ctrl-D leaves."


class _Printer(TextStreamer):
    """Prints a reply as it is generated, and keeps its text."""

    def __init__(self, tokenizer: Any, stop_text: str) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self._stop_text = stop_text
        self.text = ""

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        if self._stop_text:
            text = text.partition(self._stop_text)[0]
        self.text += text
        print(printable(text, but="\n\t"), end="", flush=True)


def chat(invite: str, name: str | None, system: str | None, limit: int, temperature: float, seed: int | None) -> None:
    model = DistributedModelForCausalLM.from_pretrained(name, swarm=invite)
    tokenizer = model.load_tokenizer()
    if tokenizer is None:
        raise InputError(f"model {model.name_or_path} has no tokenizer")
    is_interactive = sys.stdin.isatty()
    if is_interactive:
        with suppress(ImportError):
            import readline  # noqa: F401  (gives `input` editing and a history)
        print(f"{printable(model.name_or_path)}. {_HELP}")
    if system and not tokenizer.chat_template:
        raise InputError("--system needs a model with a chat template")
    if not tokenizer.chat_template:
        print("This model has no chat template, so it continues each line that you type.", file=sys.stderr)
    if seed is not None:
        torch.manual_seed(seed)
    sampling: dict[str, Any] = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
    chat_format = None
    if tokenizer.chat_template:
        chat_format = ChatFormat(tokenizer, configured_stop_ids({}, model.generation_config.to_dict()))
        sampling["eos_token_id"] = chat_format.stop_ids or None
        if chat_format.stop_text:
            sampling |= {"stop_strings": [chat_format.stop_text], "tokenizer": tokenizer}
    opening = [{"role": "system", "content": system}] if system else []
    turns: list[dict[str, str]] = []
    with model.inference_session(), suppress(EOFError, KeyboardInterrupt):
        while True:
            line = input("\n> " if is_interactive else "").strip()
            if line == "/undo":
                del turns[-2:]
            elif line == "/new":
                turns.clear()
            elif line:
                question = {"role": "user", "content": line}
                try:
                    ids = _prompt(tokenizer, chat_format, [*opening, *turns, question])
                    reply = _reply(model, tokenizer, ids, limit, sampling)
                    turns += [question, {"role": "assistant", "content": reply}]
                except (BadCall, MissingBlocks) as error:
                    if not is_interactive:
                        raise
                    print(f"swarm: {error}", file=sys.stderr)


def _prompt(tokenizer: Any, chat_format: ChatFormat | None, messages: list[dict[str, str]]) -> torch.Tensor:
    if chat_format is None:
        return tokenizer(messages[-1]["content"], return_tensors="pt")["input_ids"]
    try:
        return tokenizer(chat_format.prompt(messages), add_special_tokens=False, return_tensors="pt")["input_ids"]
    except BadRow as problem:
        raise InputError(f"the conversation cannot be used: {problem}") from None


def _reply(model: Any, tokenizer: Any, ids: torch.Tensor, limit: int, sampling: dict[str, Any]) -> str:
    context = getattr(model.config, "max_position_embeddings", None)
    if context:
        limit = min(limit, context - ids.shape[1])
        if limit <= 0:
            raise BadCall(f"the conversation fills the model's context of {context} tokens; /undo or /new makes room")
    printer = _Printer(tokenizer, sampling.get("stop_strings", [""])[0])
    try:
        with suppress(KeyboardInterrupt):
            model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=limit, streamer=printer, **sampling)
    finally:
        print(flush=True)
    return printer.text
