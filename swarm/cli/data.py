"""`swarm data`: a run's rows as the model will see them, and what they come to."""

import itertools
import json
import math
import sys
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.text import Text

from swarm.coordinator.events import Event, Reporter
from swarm.model.labels import DESIRABLE, IGNORED
from swarm.settings import Objective, load_settings
from swarm.terminal.display import printable

if TYPE_CHECKING:
    from swarm.data.example import Example

COUNTED_WEIGHT = 32 << 20  # Without --all, about this many bytes are tokenized.
_BAD_ROWS_SHOWN = 10


def show_data(run_file: Path, overrides: Sequence[str], rows: int, counts_all: bool, as_json: bool) -> None:
    settings = load_settings(run_file, overrides)

    # Imported only now, so that a mistake in the run file is reported at once.
    from swarm.coordinator.training.data_report import describe_totals, describe_warnings
    from swarm.coordinator.training.preflight import RunInputs

    reporter = Reporter(_print_json if as_json else _text_printer())
    notices: list[str] = []
    inputs = RunInputs(settings, notices.append)
    data = inputs.open_data()
    with closing(data.corpus) as mixture:
        batches = mixture.batches(map(settings.batch_rows, itertools.count(1)))
        examples = itertools.chain.from_iterable(batch.examples for batch in batches)
        epoch = math.ceil(mixture.sequences)
        for example in itertools.islice(examples, min(rows, epoch)):
            for sequence in example.sequences:
                fields = _row_fields(sequence, inputs.tokens.tokenizer) | _answer_field(sequence, settings.objective)
                reporter.emit("row", source=mixture.sources[example.source].name, **fields)
        steps = settings.steps or settings.steps_for((settings.epochs or 1) * mixture.sequences)
        for (name, corpus, _), share in zip(mixture.sources, mixture.shares, strict=True):
            totals = corpus.totals(math.inf if counts_all else COUNTED_WEIGHT / len(mixture.sources))
            scale = corpus.scale(totals)
            counts = ("rows", "sequences", "tokens", "targets", "truncated", "longest", "leftover", "skipped")
            reporter.emit(
                "totals",
                source=name,
                text=describe_totals(totals, scale, settings.objective),
                is_whole=totals.is_whole,
                **{count: getattr(totals, count) for count in counts},
                bad=len(totals.bad),
                steps=steps,
                epochs=float(settings.examples_in(steps) * share / (totals.sequences * scale)),
                ignored_columns=dict(totals.ignored_columns),
                warnings=dict(totals.warnings),
            )
            for warning in describe_warnings(totals):
                reporter.notice(f"warning: {warning}")
            for problem in totals.bad[:_BAD_ROWS_SHOWN]:
                reporter.notice(f"warning: one of {len(totals.bad):,} bad rows that would be skipped is {problem}")
    if data.held_out and data.held_out.examples[0].prompt_row:
        notices.append(f"held out: {len(data.held_out.examples):,} prompts")
    elif data.held_out:
        notices.append(f"held out: {len(data.held_out.sequences):,} sequences with {data.held_out.targets:,} targets")
    for notice in notices:
        reporter.notice(notice)


def _row_fields(example: "Example", tokenizer: Any) -> dict[str, Any]:
    ids = example.ids.tolist()
    labels = example.labels.tolist()
    is_target = [False, *(label != IGNORED for label in labels[1:])]  # Nothing predicts the first token.
    segments = []
    end = 0
    shown = ""
    for target, run in itertools.groupby(is_target):
        end += len(list(run))
        # A part decoded alone could lose its first space, so each is what it adds to the text before it.
        text = tokenizer.decode(ids[:end], clean_up_tokenization_spaces=False) if tokenizer else _numbers(ids[:end])
        text = text.rstrip("\ufffd") if end < len(ids) else text
        segments.append({"text": text[len(shown) :], "is_target": target})
        shown = text
    return {"where": example.where, "segments": segments, "input_ids": ids, "labels": labels}


def _answer_field(sequence: "Example", objective: Objective) -> dict[str, str]:
    if DESIRABLE not in sequence.per_sequence:
        return {}
    good, bad = ("chosen", "rejected") if objective.row_kind == "pairs" else ("good", "bad")
    return {"answer": good if sequence.per_sequence[DESIRABLE] else bad}


def _numbers(ids: list[int]) -> str:
    return " ".join(map(str, ids))


def _print_json(event: Event) -> None:
    print(json.dumps(event), flush=True)


def _text_printer() -> Callable[[Event], None]:
    console = Console(highlight=False, soft_wrap=True)

    def show(event: Event) -> None:
        if event["event"] == "row":
            where = ", ".join(filter(None, [event["where"] or event["source"], event.get("answer")]))
            title = f"{where}: {len(event['input_ids']):,} tokens, with targets in ⟦ ⟧"
            console.print(Text(printable(title), "bold"))
            console.print(Text.assemble(*map(_segment, event["segments"])), end="\n\n")
        elif event["event"] == "totals":
            console.print(Text(printable(f"{event['source']}: {event['text']}"), "bold"))
            console.print(f"the run's {event['steps']:,} steps go through it {event['epochs']:.3g} times")
        else:
            console.print(Text(printable(event["text"]), "yellow" if event["text"].startswith("warning") else ""))
        sys.stdout.flush()

    return show


def _segment(segment: dict[str, Any]) -> Text:
    text = printable(segment["text"], but="\n\t")
    return Text(f"⟦{text}⟧", "green") if segment["is_target"] else Text(text, "dim")
