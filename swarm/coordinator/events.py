"""What a run tells its user. docs/commands.md lists the events."""

import math
import time
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from swarm.errors import without_secrets
from swarm.model.scalar_names import EXPERT_LOAD
from swarm.scheduling import decisions as out
from swarm.wire.degrees import group_fields, parallel_of

if TYPE_CHECKING:  # A volunteer makes events too, and reads no data.
    from swarm.data.batches import Batch

Event = dict[str, Any]
SECRET_FIELDS = "join", "connect", "http_token"
_BAD_ROWS_SHOWN = 10
_LOAD_DIGITS = 6
_SAVED_LOAD_EVERY = 100  # A large model's loads take 50 kB a step.


def make_event(kind: str, /, **fields: Any) -> Event:
    """Make an event. JSON has no infinity or NaN, so they become null."""
    finite = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in fields.items()}
    clean = {k: without_secrets(v) if isinstance(v, str) else v for k, v in finite.items()}
    return {"event": kind, "time": time.time(), **clean}


def _sources_field(sources: out.SourceLosses) -> dict[str, Any]:
    each = {
        name: {"tokens": tokens, "loss": loss if math.isfinite(loss) else None}
        for name, (tokens, loss) in sources.items()
    }
    return {"sources": each} if each else {}


def _finite(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_finite, value))
    return value if math.isfinite(value) else None


def _scalars_field(scalars: out.Scalars) -> dict[str, Any]:
    """The experts' loads are many, so they have a field of their own, and one scalar sums them up."""
    named = {name: _finite(value) for name, value in scalars.items() if not name.startswith(EXPERT_LOAD)}
    loads = {
        name.removeprefix(EXPERT_LOAD): [round(share, _LOAD_DIGITS) for share in shares]
        for name, shares in scalars.items()
        if name.startswith(EXPERT_LOAD) and isinstance(shares, list) and all(map(math.isfinite, shares))
    }
    if loads:
        named["expert_imbalance"] = max(max(shares) * len(shares) for shares in loads.values())
    return ({"scalars": named} if named else {}) | ({"expert_load": loads} if loads else {})


def as_saved(event: Event) -> Event:
    """Return an event as the output folder's log keeps it."""
    has_load = "expert_load" in event and event["step"] % _SAVED_LOAD_EVERY == 0
    return {
        key: value for key, value in event.items() if key not in SECRET_FIELDS and (has_load or key != "expert_load")
    }


def plain_scalars(event: Event) -> dict[str, float]:
    """Return an event's scalars as single numbers. A vector gives its least, its mean and its greatest."""
    plain = {}
    for name, value in event.get("scalars", {}).items():
        if not isinstance(value, list):
            plain[name] = value
        elif None not in value:
            plain |= {f"{name}/min": min(value), f"{name}/mean": sum(value) / len(value), f"{name}/max": max(value)}
    return {name: value for name, value in plain.items() if value is not None}


def prompt_text(sample: Mapping[str, Any]) -> str:
    """Return the prompt of one of a `samples` event's entries. Of a chat, that is the last turn."""
    prompt = sample["prompt"]
    return str(prompt if isinstance(prompt, str) else prompt[-1]["content"])


class Reporter:
    """Turns what happens into events, and hands each to every sink."""

    def __init__(self, *sinks: Callable[[Event], None]) -> None:
        self._sinks = sinks
        self._counts: tuple[int, int, dict[str, int]] = (0, 0, {})
        self._known_warnings: set[str] = set()
        self._bad_rows = 0

    def emit(self, kind: str, **fields: Any) -> None:
        event = make_event(kind, **fields)
        for sink in self._sinks:
            sink(event)

    def notice(self, text: str) -> None:
        self.emit("notice", text=text)

    def know_warnings(self, warnings: Iterable[str]) -> None:
        """Note warnings about the data that the user has already been given."""
        self._known_warnings.update(warnings)

    def data(self, batch: "Batch") -> None:
        for problem in batch.problems[: max(0, _BAD_ROWS_SHOWN - self._bad_rows)]:
            self.notice(f"skipped {problem}")
        self._bad_rows += len(batch.problems)
        for warning in sorted(batch.warnings.keys() - self._known_warnings):
            self.notice(f"warning: {warning} ({batch.warnings[warning]:,} rows so far)")
        self.know_warnings(batch.warnings)
        counts = batch.truncated, batch.skipped, dict(batch.warnings)
        if counts != self._counts:
            self._counts = counts
            self.emit("data", truncated=batch.truncated, skipped=batch.skipped, warnings=counts[2])

    def decision(self, decision: out.Decision) -> None:
        match decision:
            case out.Stepped():
                fields = {name: value for name, value in vars(decision).items() if name not in ("sources", "scalars")}
                self.emit("step", **fields, **_sources_field(decision.sources), **_scalars_field(decision.scalars))
            case out.Evaluated(step, loss, sources, scalars, is_cross_entropy):
                perplexity = math.exp(loss) if is_cross_entropy and loss < 700 else None
                details = _sources_field(sources) | _scalars_field(scalars)
                self.emit("eval", step=step, loss=loss, perplexity=perplexity, **details)
            case out.WorkerChanged(machine, state, blocks, reason):
                where = {"host": machine.host, "pid": machine.pid, "device": machine.device}
                where |= group_fields(parallel_of(machine))
                spans = [list(span) for span in blocks]
                self.emit("worker", worker=machine.peer.id, state=state, **where, blocks=spans, reason=reason)
            case out.Restored(step):
                self.emit("restore", step=step)
            case out.Notice():
                self.emit("notice", text=decision.text, **decision.details)
            case out.RollBack(step=0):
                self._rollback(decision, "start", "there is no checkpoint yet, so the run starts over")
            case out.RollBack(has_backup=True):
                self._rollback(decision, "backup", "continuing from the backup in the workers' memory")
            case out.RollBack():
                self._rollback(decision, "checkpoint", "returning to the newest checkpoint")

    def _rollback(self, rollback: out.RollBack, fallback: str, consequence: str) -> None:
        cause = rollback.reason
        self.emit("notice", text=f"{cause}: {consequence}", cause=cause, fallback=fallback, step=rollback.step)
