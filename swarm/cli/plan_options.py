"""The arguments of `swarm plan`: what to train, and on which workers."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator, ByteSize, Field

from swarm.errors import InputError
from swarm.scheduling.training.planning.hardware import GPU_TYPES, NVLINK, PCIE
from swarm.settings import Section, TrainSettings, load_settings, parse_section, parse_settings

MAX_WORKERS = 4096
NODE_LINKS = {"nvlink": f"{NVLINK:.0f}B/s", "pcie": f"{PCIE:.0f}B/s"}
_MULTIPLES = {"k": 1e3, "m": 1e6, "b": 1e9, "t": 1e12}


def _as_size(rate: str) -> str:
    """Return the size that goes through in a second. Here a small b is a bit, whereas in a size it is a byte."""
    amount = rate.removesuffix("/s").removesuffix("ps").strip()
    if not amount.endswith(("b", "bit", "B")):
        raise ValueError(f"a rate looks like 500Mb/s, 10Gb/s or 60MB/s, not {rate!r}")
    return amount + "it" if amount.endswith("b") else amount


def _node_link_size(link: str) -> str:
    try:
        return _as_size(NODE_LINKS.get(link.lower(), link))
    except ValueError:
        raise ValueError(f"a node's link is nvlink, pcie or a rate such as 50GB/s, not {link!r}") from None


class WorkerGroupSpec(Section):
    """Some workers that are alike or, with `gpus_per_node`, some nodes."""

    count: int
    gpus_per_node: Annotated[int, Field(ge=1, le=MAX_WORKERS)] | None = None
    price: Annotated[float, Field(gt=0, le=1e9)] | None = None  # A node costs this much an hour.
    memory: Annotated[ByteSize, Field(ge=1 << 20, le=1 << 50)] | None = None
    tflops: float = 40.0
    host_memory: Annotated[ByteSize, Field(le=1 << 50)] = ByteSize(32 << 30)
    link: Annotated[ByteSize, BeforeValidator(_as_size), Field(gt=0)] | None = None
    round_trip: float = 0.0  # In milliseconds.
    workers_per_node: Annotated[int, Field(ge=1, le=MAX_WORKERS)] = 1
    node_link: Annotated[ByteSize, BeforeValidator(_node_link_size), Field(gt=0)] | None = None


def _named_gpu(name: str) -> dict[str, Any]:
    gpu = GPU_TYPES.get(name.upper())
    if gpu is None:
        raise InputError(
            f"--gpu knows {', '.join(GPU_TYPES)}, not {name!r}; describe others with --memory and --tflops"
        )
    return {"memory": gpu.memory, "tflops": gpu.tflops, "node_link": f"{gpu.link:.0f}B/s"}


def token_count(text: str) -> float:
    """Read a count such as 2B, 500M or 1e9."""
    match = re.fullmatch(
        r"([0-9]{1,18}(?:\.[0-9]+)?(?:e[0-9]{1,2})?) ?([kmbt]?)", re.sub("[,_]", "", text.lower().strip())
    )
    count = float(match[1]) * _MULTIPLES.get(match[2], 1) if match else 0
    if not 1 <= count <= 1e18:
        raise InputError(f"--tokens takes a count such as 2B, 500M or 1e9, not {text!r}")
    return count


def describe_workers(
    counts: Sequence[int],
    options: Mapping[str, Sequence[Any] | None],
    are_nodes: bool = False,
    has_groups: bool = False,
) -> list[WorkerGroupSpec]:
    """Return a group for each --workers, or --nodes. Every other option is given once for all, or once for each."""
    given = {name: values for name, values in options.items() if values}
    is_described = "memory" in given or "gpu" in given
    for name, values in given.items():
        flag = "--" + name.replace("_", "-")
        if len(values) not in (1, len(counts)):
            raise InputError(f"give {flag} once, or once for each {'--nodes' if are_nodes else '--workers'}")
        if name in ("tflops", "host_memory") and not is_described:
            raise InputError(f"{flag} describes a GPU, which takes --memory too")
    if ("workers_per_node" if are_nodes else "gpus_per_node") in given:
        raise InputError("--gpus-per-node goes with --nodes, and --workers-per-node with --workers")
    if "node_link" in given and not (are_nodes or has_groups or "workers_per_node" in given):
        raise InputError("--node-link is the link within a node, which takes --workers-per-node too")
    defaults: dict[str, Any] = {"gpus_per_node": 1} if are_nodes else {}
    if is_described:
        defaults["node_link"] = "pcie"
    groups = []
    for index, count in enumerate(counts):
        own = {name: values[index % len(values)] for name, values in given.items()}
        gpu = _named_gpu(own.pop("gpu")) if "gpu" in own else {}
        groups.append(parse_section(WorkerGroupSpec, {"count": count} | defaults | gpu | own))
    if sum(group.count * (group.gpus_per_node or 1) for group in groups) > MAX_WORKERS:
        raise InputError(f"a swarm has at most {MAX_WORKERS} workers, and a plan as many GPUs")
    return groups


def settings_to_plan(target: str, overrides: Sequence[str]) -> TrainSettings:
    """Return the settings for a run file, a model's name or a model's config.json."""
    if target.endswith("config.json"):
        model = os.path.dirname(target) or "."
    elif target.lower().endswith((".yaml", ".yml")) or os.path.isfile(target):
        return load_settings(target, overrides)
    else:
        model = target
    unused = {"data": {"path": "-"}, "steps": 1, "output": "-"}
    return parse_settings({"model": model, "microbatch_size": "auto"} | unused, overrides)
