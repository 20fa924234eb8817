"""Reading a run file and its overrides, and explaining what is wrong with them."""

import difflib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import (
    ValidationError,
)

from swarm.errors import InputError
from swarm.settings.data import Data
from swarm.settings.optimizer import Optimizer
from swarm.settings.parallel import Parallel
from swarm.settings.recipes import EarlyStopping
from swarm.settings.run import Checkpoint, Compression, Logging, Lora, Offload, TrainSettings
from swarm.settings.section import (
    Section,
    SectionT,
    UnknownKey,
)

# An override of one key of such a pair replaces the other.
_ALTERNATIVES = (
    {"steps", "epochs"},
    {"data.path", "data.mix"},
    {"eval.path", "eval.fraction"},
    {"optimizer.warmup_steps", "optimizer.warmup_ratio"},
    {"optimizer.decay_steps", "optimizer.decay_ratio"},
)


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, of which YAML would silently keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        keys = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in keys[:index]:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


# PyYAML takes 1e-4 for text.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d{1,2}$"), list("-+0123456789")
)


def load_settings(path: str | Path, overrides: Sequence[str] = ()) -> TrainSettings:
    """Read a run file and apply dotted KEY=VALUE overrides."""
    return parse_settings(read_run_file(path), overrides)


def read_run_file(path: str | Path) -> dict[str, Any]:
    try:
        values = _parse_yaml(Path(path).read_bytes(), str(path))
    except OSError as error:
        raise InputError(f"cannot read the run file {path}: {error.strerror}") from None
    if not isinstance(values, dict):
        raise InputError(f"{path} must hold keys and values, such as 'model: ...'")
    return values


def overridden(settings: TrainSettings, overrides: Sequence[str]) -> TrainSettings:
    """Return a copy of the settings with dotted KEY=VALUE overrides."""
    return parse_settings(settings.model_dump(exclude_unset=True), overrides)


def parse_settings(values: dict[str, Any], overrides: Sequence[str] = ()) -> TrainSettings:
    for override in overrides:
        _override(values, override)
    return parse_section(TrainSettings, values)


def parse_section(kind: type[SectionT], values: dict[str, Any]) -> SectionT:
    """Validate values, and explain every problem in one `InputError`."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        problems = dict.fromkeys(_explain(problem) for problem in error.errors())
        raise InputError("; ".join(problems)) from None


def parse_parallel(text: str) -> Parallel:
    """Read the value of `--parallel`, such as `tensor=2,fsdp=2`."""
    degrees = {}
    for entry in text.split(","):
        name, _, value = (word.strip() for word in entry.partition("="))
        if not value.isdecimal() or name in degrees:
            raise InputError(f"--parallel looks like tensor=2 or tensor=2,fsdp=2, not {text!r}")
        degrees[name] = int(value)
    try:
        return parse_section(Parallel, degrees)
    except InputError as error:
        raise InputError(f"--parallel: {error}") from None


def _parse_yaml(text: str | bytes, origin: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{origin}{line}: {error.problem}") from None
    except yaml.YAMLError:
        raise InputError(f"{origin} is not UTF-8 text") from None


def _override(values: dict[str, Any], override: str) -> None:
    key, equals, text = override.partition("=")
    if not equals or not key:
        raise InputError(f"an override looks like optimizer.lr=3e-5, not {override!r}")
    is_glob = text.startswith("*")  # YAML would take it for an alias.
    set_key(values, key, text if is_glob else _parse_yaml(text, f"override {key}"))


def set_key(values: dict[str, Any], key: str, value: Any) -> None:
    """Set a dotted key in a run file's values, and drop any key that it replaces."""
    *sections, last = key.split(".")
    for section in sections:
        if isinstance(values.get(section), list):
            raise InputError(f"{key}: {section} is a list, which an override must give whole")
        if not isinstance(values.get(section), dict):
            if section == "workers" and values.get(section):  # A count stands for both bounds.
                values[section] = {"min": values[section], "max": values[section]}
            elif section == "objective" and values.get(section):  # A word stands for its name.
                values[section] = {"name": values[section]}
            else:
                values[section] = {}
        values = values[section]
    values[last] = value
    if value is not None:
        for alternatives in _ALTERNATIVES:
            for other in alternatives - {key} if key in alternatives else ():
                values.pop(other.rpartition(".")[2], None)


def _explain(problem: Any) -> str:
    # Pydantic adds the alternatives of a union to the location, as in "constrained-int".
    path = [str(part) for part in problem["loc"] if str(part).replace("_", "").isalnum()]
    cause = problem.get("ctx", {}).get("error")
    if isinstance(cause, UnknownKey):
        return _unknown_key(path, cause)
    if problem["type"] == "missing":
        return f"{'.'.join(path)} is required"
    text = str(cause) if cause else f"{problem['msg'].lower()}, not {problem['input']!r}"
    return f"{'.'.join(path)}: {text}" if path else text


def _unknown_key(path: list[str], unknown: UnknownKey) -> str:
    sections: dict[str, type[Section]] = {
        "data": Data,
        "optimizer": Optimizer,
        "checkpoint": Checkpoint,
        "logging": Logging,
        "lora": Lora,
        "offload": Offload,
        "early_stopping": EarlyStopping,
        "compression": Compression,
    }
    # This maps a bare key to the dotted one to suggest. Later entries win.
    known = {key: f"{name}.{key}" for name, section in sections.items() for key in section.model_fields}
    known |= {key: key for key in TrainSettings.model_fields}
    known |= {key: ".".join([*path, key]) for key in unknown.siblings}
    known["learning_rate"] = "optimizer.lr"
    nearest = difflib.get_close_matches(unknown.key.lower(), known, n=1)
    hint = f"did you mean {known[nearest[0]]}?" if nearest else f"the keys here are {', '.join(unknown.siblings)}"
    return f"unknown key {'.'.join([*path, unknown.key])}; {hint}"
