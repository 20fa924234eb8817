"""The run file's `data` and `eval`."""

import re
import string
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    field_validator,
    model_validator,
)

from swarm.settings.generation import Temperature
from swarm.settings.section import Count, Name, OneAsList, Paths, Section

Column = Literal["text", "messages", "prompt", "completion", "input_ids", "labels", "chosen", "rejected", "label"]


def _batch_range(text: str) -> range:
    match = re.fullmatch(r"\s*(\d{1,12})\s*(?:-\s*(\d{1,12})\s*)?", text)
    numbers = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
    if not numbers or not numbers.start:
        raise ValueError(f"it takes numbers from 1 and rising ranges, as in [7, 120-125], not {text!r}")
    return numbers


class _Rows(Section):
    """Which rows of some files are used, and how their columns are read."""

    path: Paths | None = None
    split: Name | None = None
    subset: Name | None = None
    columns: dict[Column, Name] = Field(default={})
    prompt_template: Name | None = None

    @field_validator("prompt_template")
    @classmethod
    def _names_columns(cls, template: str | None) -> str | None:
        fields = [part[1:] for part in string.Formatter().parse(template or "") if part[1] is not None]
        if template and (not fields or any(not name or form or conversion for name, form, conversion in fields)):
            raise ValueError("it must name columns in braces, as in {question}, with {{ and }} for plain braces")
        return template

    @model_validator(mode="after")
    def _one_prompt(self) -> Self:
        if self.prompt_template and self.columns.keys() - {"completion", "chosen", "rejected", "label"}:
            raise ValueError(
                "prompt_template makes the prompt, so columns can map only completion, or a preference's columns"
            )
        return self


class DataSource(_Rows):
    """One source of data.mix."""

    path: Paths
    weight: Annotated[float, Field(ge=1e-9, le=1e15)] = 1.0
    name: Name = ""

    @model_validator(mode="after")
    def _named_by_its_path(self) -> Self:
        self.name = self.name or ":".join(filter(None, [self.path[0], self.subset, self.split]))
        return self


class Data(_Rows):
    """The training data."""

    mix: Annotated[list[DataSource], Field(min_length=1, max_length=64)] | None = None
    seq_len: Annotated[int, Field(ge=2)] | None = None
    shuffle: bool = True
    chat_template: Name | None = None
    max_bad_rows: Annotated[int, Field(ge=0)] = 1000
    skip_batches: Annotated[list[str], Field(max_length=1000)] = Field(default=[])

    @field_validator("skip_batches", mode="before")
    @classmethod
    def _numbers_and_ranges(cls, value: Any) -> list[str]:
        if value is None:
            return []
        entries = [str(entry) for entry in (value if isinstance(value, list) else [value])]
        for entry in entries:
            _batch_range(entry)
        return entries

    @property
    def skipped_batches(self) -> list[range]:
        """The numbers in `skip_batches`."""
        return [_batch_range(entry) for entry in self.skip_batches]

    @model_validator(mode="after")
    def _path_or_mix(self) -> Self:
        if (self.path is None) == (self.mix is None):
            raise ValueError("give either path or mix")
        if self.mix and (self.split or self.subset):
            raise ValueError("with mix, each source has its own split and subset")
        names = [source.name for source in self.mix or ()]
        if len(set(names)) < len(names):
            raise ValueError("two sources of mix have one name; give each a name of its own")
        return self

    @property
    def defaults(self) -> DataSource:
        """The source that this section's own keys describe."""
        keys = {key: getattr(self, key) for key in _Rows.model_fields}
        return DataSource.model_validate(keys | {"path": self.path or ["data.mix"]})

    @property
    def evaluated(self) -> DataSource:
        """The source whose columns eval.path has: this section's if it names any, or else the first source's."""
        return self.defaults if self.columns or self.prompt_template else next(iter(self.sources.values()))

    @property
    def sources(self) -> dict[str, DataSource]:
        """The sources by their places in the run file. One that says nothing of its columns reads them as `data`."""
        if self.mix is None:
            return {"data": self.defaults}
        shared = {"columns": self.columns, "prompt_template": self.prompt_template}
        return {
            f"data.mix.{index}": source if source.model_fields_set & shared.keys() else source.model_copy(update=shared)
            for index, source in enumerate(self.mix)
        }


class Eval(Section):
    """The held-out data and the prompts for samples, and how often they are evaluated."""

    path: Paths | None = None
    split: Name | None = None
    subset: Name | None = None
    fraction: Annotated[float, Field(gt=0, le=0.5)] | None = None
    every: Count = 100
    max_sequences: Count = 1024
    prompts: Annotated[list[Name | list[dict[str, Any]]], OneAsList, Field(max_length=256)] = Field(default=[])
    max_completion_length: Annotated[Count, Field(le=1 << 15)] = 64
    temperature: Temperature = 0.0

    @property
    def has_data(self) -> bool:
        return bool(self.path or self.fraction)

    @model_validator(mode="after")
    def _path_or_fraction(self) -> Self:
        if (self.path and self.fraction) or not (self.has_data or self.prompts):
            raise ValueError("give either path or fraction, or only prompts")
        if not self.path and (self.split or self.subset):
            raise ValueError("split and subset go with path")
        return self
