"""Rows of preference data, as TRL, LLaMA-Factory and OpenAI have them.

A record has `answers`, each of which is the record of a prompt with its completion, and says which are `desirable`.
"""

import re
from typing import Any

from swarm.data.cells import Cells, as_list, brief, is_empty, normalized
from swarm.data.chat.conversation import read_turns
from swarm.data.rows import ANSWERS, MESSAGES, PREFERRED, SKIPPED, VERDICTS, Record, RowReader, turns_or_text
from swarm.errors import BadRow
from swarm.model.labels import IGNORED, TEACHER_IDS

_REJECTED = "rejected", "non_preferred_output"
_PROMPT_IDS = "prompt_ids", "prompt_input_ids"
_CHOSEN_IDS = "chosen_ids", "chosen_input_ids"
_REJECTED_IDS = "rejected_ids", "rejected_input_ids"
_VERDICT_WORDS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


class PairReader(RowReader):
    """Reads a prompt with a chosen and a rejected answer. Each answer is read as a completion is."""

    more_columns = "question", *_REJECTED, *_PROMPT_IDS, *_CHOSEN_IDS, *_REJECTED_IDS

    def _record(self, cells: Cells) -> Record:
        if record := self._pair_record(cells):
            return record
        if cells.peek(*PREFERRED, *_REJECTED) is None and self._reader_of(cells):
            fitting = "sft" if cells.peek(*VERDICTS) is None else "kto"
            fitting = "distill" if TEACHER_IDS in cells.stored else fitting
            raise BadRow(
                f"objective dpo needs chosen and rejected, but it has one answer, which fits objective {fitting}"
            )
        raise BadRow(
            f"objective dpo needs prompt, chosen and rejected, but it has {cells.present}; "
            f"data.columns maps other names"
        )

    def _pair_record(self, cells: Cells) -> Record | None:
        """Return None if the row has no two answers."""
        if None not in (cells.peek(*_PROMPT_IDS), cells.peek(*_CHOSEN_IDS), cells.peek(*_REJECTED_IDS)):
            answers = [self._answer_ids(cells, names) for names in (_CHOSEN_IDS, _REJECTED_IDS)]
        elif both := _both_answers(cells):
            answers = self._answers(cells, *both)
        else:
            return None
        return SKIPPED if SKIPPED in answers else {"answers": answers, "desirable": [True, False]}

    def _answer_ids(self, cells: Cells, names: tuple[str, ...]) -> Record:
        prompt = self._integers(cells.take(*_PROMPT_IDS), _PROMPT_IDS[0], set())
        answer = self._integers(cells.take(*names), names[0], set())
        if not (prompt and answer):
            raise BadRow(f"{names[0] if prompt else _PROMPT_IDS[0]} is empty")
        return {"input_ids": prompt + answer, "labels": [IGNORED] * len(prompt) + answer}

    def _answers(self, cells: Cells, chosen: Any, rejected: Any) -> list[Record]:
        if isinstance(chosen, list) and isinstance(rejected, list) and (shared := self._shared_turns(chosen, rejected)):
            # The answers are whole conversations. Another column may repeat their prompt, or a part of it.
            stated = cells.take("prompt")
            if not isinstance(stated, list) or self._repeats(chosen, stated):
                return [self._pair(cells, chosen[:shared], each[shared:], True) for each in (chosen, rejected)]
        prompt, as_chat = self._prompt(cells)
        if prompt is None:
            if not (
                isinstance(chosen, str) and isinstance(rejected, str) and (prompt := _shared_text(chosen, rejected))
            ):
                raise BadRow("it has no prompt, and its answers do not begin with one; data.columns maps another name")
            chosen = chosen[len(prompt) :]
            rejected = rejected[len(prompt) :]
        # Both answers must follow the same tokens.
        as_chat = as_chat or isinstance(chosen, list) or isinstance(rejected, list)
        return [self._pair(cells, prompt, answer, as_chat) for answer in (chosen, rejected)]

    def _shared_turns(self, chosen: list[Any], rejected: list[Any]) -> int:
        """Return the number of turns with which both begin, if those hold a prompt. Each keeps its last turn."""
        if min(len(chosen), len(rejected)) < 2:
            return 0
        first, second = ([each.turn for each in read_turns(turns, self._chat_template)] for turns in (chosen, rejected))
        shared = 0
        while shared < min(len(first), len(second)) - 1 and first[shared] == second[shared]:
            shared += 1
        if first[0]["role"] == "assistant" or second[0]["role"] == "assistant":
            return 0
        if first[shared]["role"] != "assistant" or second[shared]["role"] != "assistant":
            raise BadRow("its chosen and rejected conversations differ before the assistant's answer")
        return shared

    def _prompt(self, cells: Cells) -> tuple[Any, bool]:
        """Return the row's prompt as text or turns, or None, and whether it is a chat in any case."""
        if self._prompt_parts:
            return self._templated_prompt(cells), self._prompts_as_chat
        if cells.peek("prompt") is not None:
            return self._stated_prompt(cells), self._prompts_as_chat
        if cells.peek("instruction") is not None:
            return self._instruction_prompt(cells)
        cells.unpack("input", "messages", ignored=("parallel_tool_calls",))  # OpenAI has the request in there.
        if not is_empty(cells.peek(*MESSAGES)):
            return as_list(cells.take(*MESSAGES), "messages"), True
        for name in ("question", "input"):
            if not is_empty(cells.peek(name)):
                return turns_or_text(cells, name), bool(self._chat_template)
        return None, self._prompts_as_chat


class VerdictReader(PairReader):
    """Reads a prompt with one answer that is labelled good or bad. A pair counts as one of each."""

    def _record(self, cells: Cells) -> Record:
        if record := self._pair_record(cells):
            return record
        read = self._reader_of(cells)
        verdict = cells.take(*VERDICTS)
        if read and is_empty(verdict):
            raise BadRow("objective kto needs a label that is true or false; rows without one fit objective sft")
        record = read(cells) if read else {}
        if not record or "text" in record:
            raise BadRow(
                f"objective kto needs prompt, completion and label, but it has {cells.present}; "
                f"data.columns maps other names"
            )
        is_desirable = _VERDICT_WORDS.get(normalized(str(verdict)))
        if is_desirable is None:
            raise BadRow(f"its label must be true or false, not {brief(verdict)}")
        if "input_ids" in record and (record["labels"] or record["input_ids"])[0] != IGNORED:
            raise BadRow(
                "objective kto needs labels or completion_mask beside input_ids, to tell where the prompt ends"
            )
        return record if record == SKIPPED else {"answers": [record], "desirable": [is_desirable]}

    def _messages(self, cells: Cells) -> Record:
        """The label is about the last reply."""
        turns = as_list(cells.take(*MESSAGES), "messages")
        return self._chat(cells, turns, first_target=len(turns) - 1)


def _both_answers(cells: Cells) -> tuple[Any, Any] | None:
    if cells.peek(*PREFERRED) is not None and cells.peek(*_REJECTED) is not None:
        return turns_or_text(cells, *PREFERRED), turns_or_text(cells, *_REJECTED)
    ranked = cells.peek(*ANSWERS)  # LLaMA-Factory once listed the two answers here, the better first.
    if isinstance(ranked, list) and len(ranked) == 2 and all(isinstance(answer, str) for answer in ranked):
        chosen, rejected = cells.take(*ANSWERS)
        return chosen, rejected
    return None


def _shared_text(chosen: str, rejected: str) -> str:
    """Return the text with which both begin, up to its last space, so that no word is tokenized in two parts."""
    limit = min(len(chosen), len(rejected)) - 1  # Each keeps an answer.
    shared = chosen[: next((index for index in range(limit) if chosen[index] != rejected[index]), max(0, limit))]
    last_word = re.match(r"\S*\s+", shared[::-1])
    return shared[: -last_word.end()] if last_word else shared
