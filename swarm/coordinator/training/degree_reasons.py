"""Why the planner chose some degrees, in sentences."""

from collections.abc import Iterator

from swarm.coordinator.training.degree_choice import DegreeChoice, Trial
from swarm.scheduling.training.planning.group_costs import token_share
from swarm.scheduling.training.planning.hardware import THROUGH_LEADER
from swarm.scheduling.training.planning.layout import in_units
from swarm.scheduling.training.planning.replicas import WorkerSpec
from swarm.scheduling.training.planning.search import Estimate
from swarm.settings.parallel import DEGREES, Parallel


def _name(trial: Trial) -> str:
    name = str(trial.parallel) if trial.parallel.devices > 1 else "one device a worker"
    return f"{name} on the largest nodes alone" if trial.leaves_nodes_out else name


def _what_degrees_do(parallel: Parallel, found: Estimate) -> Iterator[str]:
    model = found.layout.model
    assert model.shape
    rows = found.options.microbatch_size
    length = model.shape.tokens // rows
    if parallel.tensor > 1:
        yield f"tensor={parallel.tensor} splits each block's matrices and activations, and needs no more rows"
    if parallel.context > 1:
        whole = max(model.working_bytes, *model.block_activation_bytes)
        own = whole * token_share(model.shape, parallel)
        yield (
            f"context={parallel.context} splits each row of {length:,} tokens, so a block's activations take "
            f"{in_units(own)} a device in place of {in_units(whole)}"
        )
    if parallel.expert > 1:
        yield f"expert={parallel.expert} sends tokens to their experts, in place of gathering every expert's weights"
    if parallel.fsdp > 1:
        yield f"fsdp={parallel.fsdp} divides each microbatch's {rows} row(s), and its traffic overlaps the computing"
    if parallel.devices > parallel.tensor and parallel.shards_weights:
        yield "zero=3 holds the weights that ranks share for only two blocks at a time"
    elif parallel.devices > parallel.tensor:
        yield "zero=2 keeps the weights that ranks share between passes, as there is room for them"


def _collectives(found: Estimate, group: WorkerSpec) -> str:
    link = (group.links.ranks or group.rank_link) / 1e9
    share = found.seconds["collectives in groups"] / found.total
    return f"collectives stay within a node, at {link:g} GB/s, and take {share:.0%} of a step"


def _drawback(rival: Estimate, chosen: Estimate) -> str:
    if rival.total <= chosen.total:
        if rival.redundancy == "none" != chosen.redundancy:
            return "but leave a stage without a second replica"
        return "too little gain for its further degrees, stages or options"
    phase = max(rival.seconds, key=lambda phase: rival.seconds[phase] - chosen.seconds.get(phase, 0))
    if phase == "computing":
        rows = rival.options.microbatch_size
        if any(rows % worker.parallel.row_shards for worker in rival.workers):
            return f"as microbatches of {rows} row(s) leave ranks idle"
        if rival.options.recompute and not chosen.options.recompute:
            return "as it must recompute its blocks"
    return f"with more {phase}"


def _comparisons(choice: DegreeChoice) -> Iterator[str]:
    """Compare with single devices, with the widest groups of one degree, and with the closest of the rest."""
    chosen = choice.layouts[0]
    by_speed = sorted(choice.rivals, key=lambda trial: trial.best.total if trial.best else float("inf"))
    widest = max(trial.parallel.devices for trial in [choice.chosen, *by_speed])
    shown: dict[str, Trial] = {}
    for trial in by_speed:
        if trial.leaves_nodes_out != choice.chosen.leaves_nodes_out:
            shown.setdefault("other nodes", trial)
        elif trial.parallel.devices == 1:
            shown["single devices"] = trial
        elif degree := next((name for name in DEGREES if getattr(trial.parallel, name) == widest), None):
            if getattr(choice.chosen.parallel, degree) != widest:
                shown.setdefault(degree, trial)
        elif trial.best:
            shown.setdefault("closest", trial)
    for trial in shown.values():
        if trial.best is None:
            any_zero = trial._replace(parallel=trial.parallel.model_copy(update={"zero": None}))
            yield f"with {_name(any_zero)}, the model does not fit"
        else:
            stages = len(trial.best.layout.stages)
            drawback = _drawback(trial.best, chosen)
            yield f"{_name(trial)} would take {trial.best.total:.3g} s in {stages} stage(s), {drawback}"


def reasons(choice: DegreeChoice) -> list[str]:
    found = choice.layouts[0]
    texts = []
    if choice.refusal:
        texts.append(f"every worker has one device, because {choice.refusal}")
    working = [worker for worker, held in zip(found.workers, found.held, strict=True) if held]
    widest = max(working, key=lambda worker: worker.parallel.devices)
    if widest.parallel.devices > 1:
        texts += _what_degrees_do(widest.parallel, found)
        texts.append(_collectives(found, widest))
        if len(working) > 1:
            rate = THROUGH_LEADER / 1e9
            texts.append(f"a group reaches other workers through its first rank's host, at up to {rate:g} GB/s")
    if len({worker.parallel.devices for worker in working}) > 1:
        texts.append("smaller nodes have workers with fewer devices, whose stages or shares of the work are smaller")
    if choice.chosen.leaves_nodes_out:
        texts.append("the smaller nodes are left out, as they would not make a step faster")
    return [*texts, *_comparisons(choice)]
