"""The events of `swarm compress` as plain lines."""

import datetime
import statistics
from typing import Any

from swarm.scheduling.training.planning.layout import in_units
from swarm.terminal.display import printable

Event = dict[str, Any]
_PHASES = {"survey": "scoring the original", "compress": "compressing", "verify": "scoring the result"}


class CompressText:
    def __init__(self) -> None:
        self._seconds: dict[str, list[float]] = {}

    def line(self, event: Event) -> str:
        if event["event"] == "start":
            return _start(event)
        if event["event"] == "progress":
            return self._progress(event)
        return _report(event) if event["event"] == "done" else printable(event["text"])

    def _progress(self, event: Event) -> str:
        seconds = self._seconds.setdefault(event["phase"], [])
        seconds.append(event["seconds"])
        left = datetime.timedelta(seconds=round(statistics.median(seconds) * (event["blocks"] - event["done"])))
        estimate = f", about {left} more" if left else ""
        return f"{_PHASES[event['phase']]}: block {event['done']} of {event['blocks']}{estimate}"


def _start(event: Event) -> str:
    line = (
        f"{event['samples']:,} sequences of {event['seq_len']:,} tokens to calibrate on and {event['eval_samples']:,} "
        f"held out, on {event['device']}"
    )
    if event["tasks_done"]:
        line += f"\nresuming, with {event['tasks_done']} of {event['tasks']} tasks done"
    return line


def _report(event: Event) -> str:
    def change(name: str) -> str:
        return f"{event[f'{name}_after'] / event[f'{name}_before'] - 1:+.1%}"

    size = f"{in_units(event['bytes_before'])} -> {in_units(event['bytes_after'])} ({change('bytes')})"
    if event["bits_per_weight"]:
        size += f", at {event['bits_per_weight']:.2f} bits for each quantized weight"
    rows = {"size": size}
    if event["parameters_after"] != event["parameters_before"]:
        rows["parameters"] = f"{event['parameters_before']:,} -> {event['parameters_after']:,} ({change('parameters')})"
    if event["dropped_blocks"]:
        rows["dropped blocks"] = ", ".join(map(str, event["dropped_blocks"]))
    rows |= {key: f"{before} -> {after}" for key, (before, after) in event["config_changes"].items()}
    rows["perplexity"] = (
        f"{event['perplexity_before']:,.2f} -> {event['perplexity_after']:,.2f} ({change('perplexity')}), "
        f"on {event['held_out_tokens']:,} held-out tokens"
    )
    width = max(map(len, rows))
    return "\n".join([printable(f"wrote {event['output']}"), *(f"  {key:<{width}}  {rows[key]}" for key in rows)])
