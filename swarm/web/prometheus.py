"""A run summary's figures for Prometheus. docs/monitoring.md lists them."""

import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from swarm.web.run_summary import RunSummary

# Each table maps a key of the figures to the metric's name and its help text.
_GAUGES = {
    "step": ("step", "The last committed step."),
    "steps": ("steps_planned", "The steps that the run takes in all."),
    "loss": ("loss", "The loss of the last step."),
    "grad_norm": ("grad_norm", "The gradient norm of the last step, before clipping."),
    "eval_loss": ("eval_loss", "The loss of the last evaluation."),
    "checkpoint": ("checkpoint_step", "The step of the newest checkpoint."),
    "tokens_per_second": ("tokens_per_second", "Target tokens a second, over the last ten steps."),
    "mfu": ("model_flops_utilization", "The model's operations over the workers' measured peak."),
    "sessions": ("sessions", "Sessions that are open now."),
    "latency": ("token_latency_seconds", "Compute time of a token through every block."),
    "front_ends": ("front_ends", "Front ends of the API that report to the coordinator."),
    "missing": ("missing_blocks", "Blocks that nobody holds."),
}
_TOTALS = {
    "tokens": ("tokens", "Target tokens trained on, repeats included."),
    "lost": ("workers_lost", "Workers that crashed, froze or were cut off."),
    "left": ("workers_left", "Workers that handed over and left."),
    "join": ("workers_joined", "Workers that took up blocks."),
    "checkpoint": ("checkpoints", "Checkpoints written."),
    "restore": ("restores", "Resumes and rollbacks."),
}
_WORKERS = {
    "tokens_per_second": ("worker_tokens_per_second", "Tokens a second through a worker's blocks, over 30 seconds."),
    "busy": ("worker_busy_ratio", "The share of 30 seconds in which a worker computed."),
    "memory_used": ("worker_memory_used_bytes", "The memory in use on a worker's device, or a group's first."),
    "memory": ("worker_memory_bytes", "The memory that a worker plans with, on each device."),
    "cache_used": ("worker_cache_used_bytes", "The part of a worker's KV cache that sessions hold."),
    "cache_size": ("worker_cache_bytes", "The size of a worker's KV cache."),
}
_KEYS = {
    "requests": "Requests with a key, at all front ends.",
    "refused": "Requests with a key that were refused for a limit.",
    "prompt_tokens": "Tokens of a key's prompts.",
    "completion_tokens": "Tokens of a key's completions.",
}
_STATES = "joined", "active", "draining"
_TRAINING_ONLY = "step", "steps"


class PrometheusCollector(Collector):
    """Turns the summary's current figures into metrics at each scrape."""

    def __init__(self, summary: RunSummary) -> None:
        self._summary = summary

    def collect(self) -> Iterator[Metric]:
        figures = self._summary.figures(time.time())
        is_serving = figures.get("kind") == "serving"
        workers = figures.get("workers", [])
        for key, (name, text) in _GAUGES.items():
            if figures.get(key) is not None and not (is_serving and key in _TRAINING_ONLY):
                yield GaugeMetricFamily(f"swarm_{name}", text, figures[key])
        for key, (name, text) in _TOTALS.items():
            yield CounterMetricFamily(f"swarm_{name}", text, figures["totals"].get(key, 0))
        yield CounterMetricFamily(
            "swarm_failure_lost_seconds", "Training time lost to failures.", figures["lost_seconds"]
        )
        family = GaugeMetricFamily("swarm_workers", "The number of workers in each state.", labels=["state"])
        for state in _STATES:
            family.add_metric([state], sum(worker["state"] == state for worker in workers))
        yield family
        family = GaugeMetricFamily(
            "swarm_stage_capacity_tokens_per_second",
            "The tokens a second that a stage's replicas could take if they were never idle.",
            labels=["first_block"],
        )
        for first, _, capacity in figures.get("stages", ()):
            family.add_metric([str(first)], capacity)
        yield family
        for key, (name, text) in _WORKERS.items():
            family = GaugeMetricFamily(f"swarm_{name}", text, labels=["worker", "host", "device"])
            for worker in workers:
                family.add_metric([worker["worker"], worker["host"], worker["device"]], worker[key])
            yield family
        if scalars := figures.get("scalars"):
            yield _scalars(scalars)
        if loads := self._summary.expert_load:
            yield _expert_load(loads)
        yield from _degrees(workers)
        if is_serving:
            yield from _usage_by_key(figures.get("keys", ()))


def _scalars(by_split: Mapping[str, Mapping[str, float]]) -> Metric:
    text = "The named scalars of the last step, and of the last evaluation."
    family = GaugeMetricFamily("swarm_scalar", text, labels=["split", "name"])
    for split, scalars in by_split.items():
        for name, value in scalars.items():
            family.add_metric([split, name], value)
    return family


def _expert_load(by_block: Mapping[str, Sequence[float]]) -> Metric:
    text = "The share of a block's routed tokens that went to an expert in the last step."
    family = GaugeMetricFamily("swarm_expert_load", text, labels=["block", "expert"])
    for block, shares in by_block.items():
        for expert, share in enumerate(shares):
            family.add_metric([block, str(expert)], share)
    return family


def _degrees(workers: Sequence[Mapping[str, Any]]) -> Iterator[Metric]:
    devices = GaugeMetricFamily("swarm_worker_devices", "A worker's devices.", labels=["worker", "host", "device"])
    degrees = GaugeMetricFamily("swarm_worker_degree", "A device group's degrees above 1.", labels=["worker", "kind"])
    for worker in workers:
        # An earlier release's vitals have neither key.
        devices.add_metric([worker["worker"], worker["host"], worker["device"]], worker.get("devices", 1))
        for kind, degree in worker.get("parallel", {}).items():
            if kind != "zero":
                degrees.add_metric([worker["worker"], kind], degree)
    yield devices
    yield degrees


def _usage_by_key(rows: Sequence[Mapping[str, Any]]) -> Iterator[Metric]:
    for name, text in _KEYS.items():
        family = CounterMetricFamily(f"swarm_key_{name}", text, labels=["key"])
        for row in rows:
            family.add_metric([row["key"]], row[name])
        yield family
