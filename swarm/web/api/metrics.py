"""A front end's metrics for Prometheus. docs/monitoring.md lists them."""

import collections
import itertools
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from swarm.web.api.deployment import Deployment

_FIRST_TOKEN_BUCKETS = 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120
_BETWEEN_TOKENS_BUCKETS = 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.3, 0.5, 1, 2.5, 5, 10, 30
_REQUEST_BUCKETS = 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 30, 60, 120, 300, 900, 3600
_LABEL = "model_name"
# Each table maps the name of an attribute to the metric's name and its help text. The names follow vLLM's.
_HISTOGRAMS = {
    "first_token": ("time_to_first_token_seconds", "The time from a request to each of its prompts' first token."),
    "between_tokens": ("inter_token_latency_seconds", "The time between the rounds that give a prompt new tokens."),
    "whole_request": ("e2e_request_latency_seconds", "The time from a request to its last token."),
}
_OWN_TOTALS = {
    "prompt_tokens": ("prompt_tokens", "The tokens of the prompts of requests that have ended."),
    "generated_tokens": ("generation_tokens", "Tokens that were generated."),
}
_ENGINE_GAUGES = {
    "running": ("num_requests_running", "Prompts that have KV caches on workers."),
    "waiting": ("num_requests_waiting", "Prompts that wait for a route, or for room in the KV caches."),
}
_ENGINE_TOTALS = {
    "prompt_tokens": ("prefix_cache_queries", "Tokens of prompts that were looked for in the prefix cache."),
    "cached_prompt_tokens": ("prefix_cache_hits", "Tokens of prompts that no worker had to compute."),
    "preemptions": ("num_preemptions", "Completions whose KV cache a worker dropped, and which were replayed."),
    "failovers": ("num_failovers", "Completions that moved to another route because a worker failed."),
    "timeouts": ("worker_timeouts", "Workers that were left because they fell silent or got stuck."),
    "accepted_draft_tokens": ("spec_decode_num_accepted_tokens", "Draft tokens that were accepted."),
    "moved_pages": ("kv_transfer_pages", "Pages that moved from prefill workers to those that decode."),
}


class _Buckets:
    """A histogram that only the event loop uses. The library's own takes ten times as long, for its locks."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)
        self.sum = 0.0

    def observe(self, seconds: float) -> None:
        self._counts[bisect_left(self._bounds, seconds)] += 1
        self.sum += seconds

    def cumulative(self) -> list[tuple[str, int]]:
        names = [*(str(float(bound)) for bound in self._bounds), "+Inf"]
        return list(zip(names, itertools.accumulate(self._counts), strict=True))


class ModelMetrics:
    """What the front end itself counts for one served model, its adapters included."""

    def __init__(self, requests_first_token: Histogram) -> None:
        self._requests_first_token = requests_first_token
        self.first_token = _Buckets(_FIRST_TOKEN_BUCKETS)
        self.between_tokens = _Buckets(_BETWEEN_TOKENS_BUCKETS)
        self.whole_request = _Buckets(_REQUEST_BUCKETS)
        self.prompt_tokens = 0
        self.generated_tokens = 0
        self.finished = collections.Counter({"stop": 0, "length": 0})  # Completions, by their finish reason.

    def observe_first_token(self, seconds: float, prompt: int) -> None:
        self.first_token.observe(seconds)
        if prompt == 0:
            self._requests_first_token.observe(seconds)


class ApiMetrics(Collector):
    """The metrics of all of a front end's models."""

    def __init__(
        self, registry: CollectorRegistry, deployments: Sequence[Deployment], running_prompts: Callable[[], int]
    ) -> None:
        help_text = "Requests by status; 499 is a disconnect."
        self.requests = Counter("swarm_api_requests", help_text, ["status"], registry=registry)
        self.tokens = Counter("swarm_api_tokens", "Tokens of prompts and of completions.", ["kind"], registry=registry)
        first_token = Histogram(
            "swarm_api_first_token_seconds",
            "The time from a request to its first token.",
            buckets=_FIRST_TOKEN_BUCKETS,
            registry=registry,
        )
        self.of = {deployment: ModelMetrics(first_token) for deployment in deployments}
        Gauge("swarm_api_prompts", "Prompts that are running.", registry=registry).set_function(running_prompts)
        registry.register(self)

    def collect(self) -> Iterator[Metric]:
        yield from self._own_metrics()
        yield from self._engine_metrics()

    def _own_metrics(self) -> Iterator[Metric]:
        models = {deployment.name: metrics for deployment, metrics in self.of.items()}
        for attribute, (name, text) in _HISTOGRAMS.items():
            histograms = HistogramMetricFamily(f"swarm_{name}", text, labels=[_LABEL])
            for model, metrics in models.items():
                buckets = getattr(metrics, attribute)
                histograms.add_metric([model], buckets.cumulative(), buckets.sum)
            yield histograms
        for attribute, (name, text) in _OWN_TOTALS.items():
            yield _by_model(CounterMetricFamily, name, text, {k: getattr(v, attribute) for k, v in models.items()})
        text = "Completions that finished, by their reason."
        finished = CounterMetricFamily("swarm_request_success", text, labels=[_LABEL, "finished_reason"])
        for model, metrics in models.items():
            for reason, count in metrics.finished.items():
                finished.add_metric([model, reason], count)
        yield finished

    def _engine_metrics(self) -> Iterator[Metric]:
        engines = {each.name: engine for each in self.of if (engine := each.running_engine)}
        stats = {model: engine.stats for model, engine in engines.items()}
        for attribute, (name, text) in _ENGINE_GAUGES.items():
            yield _by_model(GaugeMetricFamily, name, text, {k: getattr(v, attribute) for k, v in stats.items()})
        for attribute, (name, text) in _ENGINE_TOTALS.items():
            yield _by_model(CounterMetricFamily, name, text, {k: getattr(v, attribute) for k, v in stats.items()})
        drafted = {model: each.accepted_draft_tokens + each.rejected_draft_tokens for model, each in stats.items()}
        yield _by_model(CounterMetricFamily, "spec_decode_num_draft_tokens", "Draft tokens that were tried.", drafted)
        text = "The share of the fullest worker's KV cache that is in use, from 0 to 1."
        usage = {model: engine.client.cache_usage for model, engine in engines.items()}
        yield _by_model(GaugeMetricFamily, "kv_cache_usage_perc", text, usage)


def _by_model(
    kind: type[CounterMetricFamily] | type[GaugeMetricFamily], name: str, text: str, values: Mapping[str, float]
) -> Metric:
    family = kind(f"swarm_{name}", text, labels=[_LABEL])
    for model, value in values.items():
        family.add_metric([model], value)
    return family
