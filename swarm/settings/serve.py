"""The options of `swarm serve`."""

import re
from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    model_validator,
)

from swarm.settings.section import Count, Name, Section
from swarm.settings.workers import WorkerSettings

ADAPTER_NAME = r"^[\w][\w./:-]{0,199}$"
HOST_NEEDS_CUDA = "--offload host needs a CUDA GPU, as other devices' memory is the host's already; use --offload disk"
NOT_IN_GROUPS = "a worker with --parallel takes neither --offload nor the swarm's --kv-cache"
_SHRINK_AFTER = 60.0


class ServeSettings(WorkerSettings):
    """The options of `swarm serve`."""

    model: Name
    revision: Name = "main"
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    workers: Annotated[int, Field(ge=0, le=4096)] | None = None
    max_workers: Annotated[int, Field(ge=1, le=4096)] | None = None  # With this, `workers` is the fewest.
    requests_per_worker: Count | None = None
    shrink_after: Annotated[float, Field(ge=1, le=3600)] = _SHRINK_AFTER
    prefill_workers: Annotated[int, Field(ge=0, le=4096)] = 0
    max_blocks: Count | None = None
    quantize: Literal["int8", "int4"] | None = None
    quantize_head: Literal["int8"] | None = None
    integer_products: bool = False
    activations: Literal["int8"] | None = None
    kv_cache: Literal["int8"] | None = None
    offload_to: Literal["host", "disk"] | None = None
    offload_folder: Name | None = None
    cache_share: Annotated[float, Field(ge=0.05, le=0.95)] = 0.6

    @model_validator(mode="after")
    def _has_enough_workers(self) -> Self:
        if self.max_workers and not 1 <= (self.workers or 0) <= self.max_workers:
            raise ValueError("--workers MIN:MAX needs a MIN from 1 to MAX")
        if not self.max_workers and (self.requests_per_worker or self.shrink_after != _SHRINK_AFTER):
            raise ValueError("--requests-per-worker and --shrink-after need --workers MIN:MAX")
        if self.max_workers and self.prefill_workers >= (self.workers or 0):
            raise ValueError("--prefill-workers counts among the MIN of --workers, and must leave some to decode")
        if self.workers is not None and self.prefill_workers > self.workers:
            raise ValueError(f"--prefill-workers counts among --workers, so it can be at most {self.workers}")
        return self

    @model_validator(mode="after")
    def _has_serving_degrees(self) -> Self:
        if self.parallel == "auto" or isinstance(self.parallel, list):
            raise ValueError("--parallel takes one set of degrees, as in tensor=2")
        if self.parallel and (self.parallel.fsdp > 1 or self.parallel.context > 1 or self.parallel.zero):
            raise ValueError("a served model takes --parallel tensor=N and expert=N; the others are for training")
        return self

    @model_validator(mode="after")
    def _suits_offloading(self) -> Self:
        if self.offload_folder and self.offload_to != "disk":
            raise ValueError("--offload-folder needs --offload disk")
        if self.offload_to == "host" and self.device == "cpu":
            raise ValueError(HOST_NEEDS_CUDA)
        if self.offload_to and self.workers == 0:
            raise ValueError("--offload is for the fleet's workers, and there are none; volunteers give it to join")
        if self.parallel_kinds and (self.offload_to or self.kv_cache):
            raise ValueError(NOT_IN_GROUPS)
        return self

    @model_validator(mode="after")
    def _has_integer_weights(self) -> Self:
        if self.integer_products and not (self.quantize or self.quantize_head):
            raise ValueError("--integer-products needs --quantize or --quantize-head")
        return self


class ApiSettings(Section):
    """The options of `swarm serve` and `swarm api` that concern the API."""

    adapter: dict[Annotated[str, Field(pattern=ADAPTER_NAME)], Name] = Field(default={})
    draft: Name | None = None
    speculate: Annotated[int, Field(ge=0, le=32)] = 8
    max_requests: Annotated[int, Field(gt=0, le=4096)] = 256
    head: Literal["auto", "here", "workers"] = "auto"
    generation_config: bool = True
    cors_origins: list[str] = Field(default=[])

    @model_validator(mode="after")
    def _has_plain_origins(self) -> Self:
        for origin in self.cors_origins:
            if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[a-z0-9_.:\[\]-]+", origin):
                raise ValueError(f"--cors-origin takes * or an origin such as https://chat.example.org, not {origin!r}")
        return self
