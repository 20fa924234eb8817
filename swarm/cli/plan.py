"""`swarm plan`: the choice that a run would make on some workers or nodes, and the report."""

import datetime
import itertools
import json
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from swarm.cli.plan_nodes import nodes_by_kind, place_given
from swarm.cli.plan_options import WorkerGroupSpec
from swarm.cli.plan_prices import Goal, Mix, cheapest_mix, used_mix
from swarm.coordinator.training.degree_choice import DegreeChoice, DegreePlanner, Node, Placed
from swarm.coordinator.training.degree_reasons import reasons
from swarm.coordinator.training.model_preflight import resolve_model
from swarm.coordinator.training.plan_summary import summary
from swarm.errors import InputError
from swarm.model.training.parallel.support import check_parallel_settings
from swarm.scheduling.training.planning.layout import in_units
from swarm.scheduling.training.planning.search import Estimate
from swarm.settings import TrainSettings
from swarm.storage.model_files import ModelFiles
from swarm.terminal.plan_text import memory_options, plan_notes

_ALTERNATIVES = 5
Report = dict[str, Any]


class _Plan(NamedTuple):
    placed: list[Placed]
    layouts: list[Estimate]  # The best is first.
    choice: DegreeChoice | None  # It is None if the degrees were given.


class _Planning:
    """A run, and the nodes that it may have."""

    def __init__(self, settings: TrainSettings, groups: Sequence[WorkerGroupSpec]) -> None:
        _, self.meta_model = resolve_model(ModelFiles(settings.model, settings.revision), settings)
        for parallel in settings.parallel_kinds:
            check_parallel_settings(settings, self.meta_model, parallel)
        self._settings = settings
        self._has_nodes = bool(groups[0].gpus_per_node)
        self.kinds = nodes_by_kind(settings, self.meta_model, groups)
        self.nodes = [node for nodes in self.kinds for node in nodes]
        self.step_tokens = settings.batch_size * (settings.data.seq_len or 0)
        self._planner = DegreePlanner(settings, self.meta_model, self.nodes)

    def plan(self, nodes: Sequence[Node], with_rivals: bool = True) -> _Plan:
        parallel = self._settings.parallel
        if parallel == "auto" or (parallel is None and self._has_nodes):
            choice = self._planner.choose(sorted(nodes, key=lambda node: -node.devices), with_rivals=with_rivals)
            return _Plan(choice.chosen.placed, choice.layouts, choice)
        placed = place_given(self._settings, nodes, self._has_nodes)
        return _Plan(placed, self._planner.planner_for(placed).plan(), None)

    def mix(self, plan: _Plan) -> Mix:
        return used_mix(self.kinds, plan.placed, plan.layouts[0], self.step_tokens)

    def cheapest(self, everything: _Plan, tokens: float, deadline: float) -> _Plan:
        fastest = self.mix(everything)
        needed = tokens / deadline
        best = cheapest_mix(self.kinds, fastest, needed, lambda nodes: self.mix(self.plan(nodes, with_rivals=False)))
        if best is None:
            shortest = _duration(tokens / fastest.tokens_per_second)
            raise InputError(
                f"no mix of these nodes meets the deadline, which takes {needed:,.0f} tokens a second: all of them "
                f"together do {fastest.tokens_per_second:,.0f}, and need {shortest}"
            )
        if best is fastest:
            return everything
        return self.plan([node for count, nodes in zip(best.counts, self.kinds, strict=True) for node in nodes[:count]])


def _duration(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(seconds))) if seconds < 1e10 else f"{seconds / 31_557_600:,.0f} years"


def _stages(estimate: Estimate) -> list[Report]:
    stages = []
    for stage, span in zip(estimate.layout.stages, estimate.layout.spans, strict=True):
        replicas = [index for index, held in enumerate(estimate.held) if stage in held]
        devices = sorted((estimate.workers[index].parallel.devices for index in replicas), reverse=True)
        memory = max(estimate.peaks[index] for index in replicas)
        stages.append({"blocks": list(span), "workers": len(replicas), "devices": devices, "memory": memory})
    return stages


def _run_file_value(choice: DegreeChoice) -> Report | list[Report]:
    entries = [kind.model_dump(exclude_defaults=True) for kind in choice.kinds]
    return entries if len(entries) > 1 else choice.kinds[0].degrees.model_dump(exclude_defaults=True)


def _report(planning: _Planning, found: _Plan, settings: TrainSettings, goal: Goal) -> Report:
    chosen = found.layouts[0]
    mix = planning.mix(found)
    report: Report = summary(found.layouts, settings)
    report |= {
        "parameters": sum(part.size for part in planning.meta_model.parts.values()),
        "precision": chosen.layout.partition.precision,
        "stages": _stages(chosen),
        "host_memory": max(chosen.host_peaks),
        "idle_workers": chosen.held.count(()),
        "nodes": list(mix.counts),
        "tokens_per_second": mix.tokens_per_second,
        "step": chosen.seconds,
        "alternatives": [summary([other], settings) for other in found.layouts[1 : 1 + _ALTERNATIVES]],
    }
    if found.choice:
        report |= {"parallel": _run_file_value(found.choice), "reasons": reasons(found.choice)}
    if goal.tokens:
        report |= {"tokens": goal.tokens, "run_seconds": goal.tokens / mix.tokens_per_second}
    if mix.price:
        report |= {"price_per_hour": mix.price, "cost_per_billion_tokens": mix.cost_per_billion_tokens}
    if goal.tokens and mix.price:
        report["cost"] = mix.cost_per_billion_tokens * goal.tokens / 1e9
    return report


def plan(settings: TrainSettings, groups: Sequence[WorkerGroupSpec], as_json: bool, goal: Goal | None = None) -> None:
    goal = goal or Goal()
    planning = _Planning(settings, groups)
    if goal.tokens is None and (settings.steps or 0) > 1:
        goal = goal._replace(tokens=(settings.steps or 0) * planning.step_tokens)
    if goal.deadline and not (goal.tokens and groups[0].price):
        raise InputError("--deadline needs --price, and --tokens or a run file with steps")
    found = planning.plan(planning.nodes)
    if goal.deadline and goal.tokens:
        found = planning.cheapest(found, goal.tokens, goal.deadline)
    report = _report(planning, found, settings, goal)
    if as_json:
        print(json.dumps(report))
        return
    if goal.deadline:
        counts = zip(report["nodes"], planning.kinds, strict=True)
        mix = " and ".join(f"{count} of {len(nodes)} node(s) at {nodes[0].price:g}" for count, nodes in counts)
        print(f"the cheapest mix within {_duration(goal.deadline)} is {mix}\n")
    source = "described" if groups[0].memory else "like this machine"
    print(f"{report['parameters']:,} parameters in {report['precision']}, on {len(found.placed)} worker(s) {source}")
    _print_report(report, planning.step_tokens)


def _print_report(report: Report, step_tokens: int) -> None:
    print(f"{_name_layout(report)}\n")
    _print_stages(report)
    print()
    for note in plan_notes(report):
        print(note)
    if report["host_memory"]:
        print(f"during a checkpoint, a worker takes up to {in_units(report['host_memory'])} of its host's memory")
    print(f"\n{report['tokens_per_second']:,.0f} tokens a second, in steps of {step_tokens:,}; {report['reason']}")
    for what, seconds in report["step"].items():
        print(f"  {what:<22}{seconds:>10.2f} s")
    if "price_per_hour" in report:
        print(
            "\nat {price_per_hour:,.2f} an hour, a billion tokens cost {cost_per_billion_tokens:,.2f}".format(**report)
        )
    if "tokens" in report:
        cost = f", and cost {report['cost']:,.2f}" if "cost" in report else ""
        print(f"{report['tokens']:,.0f} tokens take {_duration(report['run_seconds'])}{cost}")
    if "parallel" in report:
        print("\nparallel:", json.dumps(report["parallel"]).replace('"', ""))
        for reason in report["reasons"]:
            print(f"  {reason}")
    if report["alternatives"]:
        print("\nothers that fit:")
    for other in report["alternatives"]:
        print(f"  {other['seconds']:>10.2f} s  {_name_layout(other)}")


def _name_replicas(devices: Sequence[int]) -> str:
    if max(devices) == 1:
        return str(len(devices))
    return " + ".join(f"{count} x {size}" for size, count in Counter(devices).items())


def _name_layout(report: Report) -> str:
    stages = "interleaved stages" if report["interleaved"] else "stage(s)"
    return f"{len(report['replicas'])} {stages}, {memory_options(report)}"


def _print_stages(report: Report) -> None:
    """Print a table of the stages, in which neighbours that are alike share a line."""

    def cells(stage: Report) -> tuple[int, str, str, str]:
        fallback = report["fallbacks"][report["stages"].index(stage)]
        return (
            stage["blocks"][1] - stage["blocks"][0],
            _name_replicas(stage["devices"]),
            in_units(stage["memory"]),
            fallback,
        )

    has_groups = any(kind["parallel"] for kind in report["kinds"])
    line = ("{:>9}{:>8}{:>14}" + ("{:>20}" if has_groups else "{:>15}") + "{:>18}{:>16}").format
    columns = ("workers x devices", "a device's peak") if has_groups else ("workers each", "a worker's peak")
    print(line("blocks", "stages", "blocks each", *columns, "falls back on"))
    for alike, run in itertools.groupby(report["stages"], cells):
        spans = [stage["blocks"] for stage in run]
        print(line(f"{spans[0][0]}-{spans[-1][1] - 1}", len(spans), *alike))
    if report["idle_workers"]:
        print(f"{report['idle_workers']} worker(s) have room for no stage")
