"""Spot checks of volunteers' work in one step.

Workers sketch all that a microbatch brings them and all that they compute from it. After it is accumulated, it may be
run again on other replicas, which accumulate nothing. The first value that differs, in the order of computation,
points at the worker that computed it.
"""

import itertools
import statistics
from collections import defaultdict, deque
from dataclasses import dataclass, field

from swarm.scheduling.sketches import Sketch, are_close, is_finite, norm
from swarm.scheduling.training.cluster_state import ClusterState, Member
from swarm.scheduling.training.step.dispatch import MicrobatchTracker, StageOutcome
from swarm.scheduling.training.verification.blame import FaultAttribution
from swarm.wire import swarm_pb2 as pb

MAX_UNCHECKED_STEPS = 10
_MAX_EXECUTIONS = 6  # of one microbatch
# A value is negligible if its norm is below this share of the median of the recent ones.
_NEGLIGIBLE = 0.01
_RECENT_VALUES = 15
# A stage's values are the fields of `pb.Trace`, and the loss. These tables have the words for them in messages.
_RECEIVED = {"input": "the activations between them", "output_gradient": "the gradient between them"}
_COMPUTED = {"output": "activations", "loss": "loss", "input_gradient": "gradients", "weights": "gradients"}

Execution = list[StageOutcome]  # One microbatch's way through the pipeline has an outcome for each stage.


@dataclass
class _Check:
    """The check of one microbatch. Its first execution is the one that was accumulated."""

    executions: list[Execution]
    disputed_stage: int | None = None  # This stage needs another replica's result.
    # These describe the execution in flight. Its route is 0 if there is none.
    route: int = 0
    owners: list[Member] = field(default_factory=list)
    arrived: dict[int, StageOutcome] = field(default_factory=dict)


def _values_in_order(stages: int, with_gradients: bool = True) -> list[tuple[int, str]]:
    """List the stage and the name of each value of an execution, in the order of computation."""
    last = stages - 1
    values = []
    for stage in range(stages):
        if stage > 0:
            values.append((stage, "input"))
        values.append((stage, "loss" if stage == last else "output"))
    if not with_gradients:
        return values
    for stage in reversed(range(stages)):
        if stage < last:
            values.append((stage, "output_gradient"))
        values.append((stage, "weights"))
        if stage > 0:
            values.append((stage, "input_gradient"))
    return values


def _value(outcome: StageOutcome, name: str) -> Sketch:
    if name == "loss":  # A scoring pass has log-probabilities in its place.
        return outcome.report.log_probs or [outcome.report.loss]
    return getattr(outcome.report.trace, name)


def _has_finite_gradients(outcome: StageOutcome) -> bool:
    return is_finite(_value(outcome, "weights")) and is_finite(_value(outcome, "input_gradient"))


class SpotChecker:
    """Chooses the microbatches of a step that are run again, and judges the results.

    Only this class writes `WorkerHistory.until_check` and `WorkerHistory.checked_step`.
    """

    def __init__(self, cluster: ClusterState, step: MicrobatchTracker, blame: FaultAttribution) -> None:
        self._cluster = cluster
        self._step = step
        self._blame = blame
        self._tolerance = cluster.config.tolerance(cluster.layout.partition.precision)
        self._checks: dict[int, _Check] = {}  # by microbatch
        self._to_recheck: set[int] = set()  # These microbatches lost a worker while they were being checked.
        self._recent_norms: dict[tuple[int, str], deque[float]] = defaultdict(lambda: deque(maxlen=_RECENT_VALUES))
        self.saw_overflow = False  # An overflow kept gradients from being compared, so the step must not commit.

    @property
    def is_complete(self) -> bool:
        return not self._checks

    @property
    def lacking(self) -> list[int]:
        """The stages that have a dispute, and no further replica to settle it."""
        waiting = [check for check in self._checks.values() if not check.route]
        return sorted({check.disputed_stage for check in waiting if check.disputed_stage is not None})

    def involves(self, member: Member) -> bool:
        return any(check.route and member in check.owners for check in self._checks.values())

    def advance(self) -> None:
        """Choose among the newly completed microbatches, and send every check that needs another execution.

        The choice comes only after the work, so that no worker can know of it beforehand.
        """
        for index in self._step.take_completed():
            execution = self._step.outcomes(index)
            is_suspect = index in self._to_recheck or self._looks_wrong(execution)
            self._note_norms(execution)
            is_due = self._count_down(execution)
            if self._cluster.config.check_rate > 0 and (is_suspect or is_due):
                self._checks[index] = _Check([execution])
        for index, check in self._checks.items():
            if not check.route and self._cluster.is_covered:
                self._send(index, check)

    def accumulated(self, member: Member, report: pb.Accumulated) -> None:
        """Take a stage's result of a check, and judge the check once every stage has reported."""
        check = self._checks.get(report.microbatch)
        if check is None or not check.route or check.route != report.route:
            return
        stages = len(check.owners)
        if report.stage >= stages or check.owners[report.stage] is not member:
            return
        check.arrived[report.stage] = StageOutcome(member, report, check.owners, is_traced=True)
        if len(check.arrived) < stages:
            return
        check.executions.append([check.arrived[stage] for stage in range(stages)])
        check.route = 0
        check.disputed_stage = self._judge(check.executions)
        if check.disputed_stage is None:
            self._close(report.microbatch)

    def evict(self, member: Member) -> None:
        """Call after the step has heard of it. A microbatch that must be accumulated again is then checked again."""
        for index, check in list(self._checks.items()):
            if any(outcome.member is member for outcome in check.executions[0]):
                del self._checks[index]
                self._to_recheck.add(index)
            elif member in check.owners:
                check.route = 0

    def resend(self) -> None:
        for check in self._checks.values():
            check.route = 0

    # Choosing.

    def _looks_wrong(self, execution: Execution) -> bool:
        """Look for what costs nothing to see: a value that is not finite, or that changed between two stages."""
        previous: Sketch | None = None
        for stage, name in self._comparable_values([execution]):
            outcome = execution[stage]
            value = _value(outcome, name) if outcome.is_traced else None
            if value is not None and not is_finite(value):
                return True
            if name in _RECEIVED and self._was_altered(sent=previous, received=value):
                return True
            previous = value
        return False

    def _was_altered(self, sent: Sketch | None, received: Sketch | None) -> bool:
        """A value is None if its stage was not traced. One that only one side traced cannot be confirmed."""
        if sent is None and received is None:
            return False
        if sent is None or received is None:
            return True
        return not are_close(sent, received, self._tolerance)

    def _note_norms(self, execution: Execution) -> None:
        for stage, name in _values_in_order(len(execution)):
            value = _value(execution[stage], name)
            if execution[stage].is_traced and is_finite(value):
                self._recent_norms[stage, name].append(norm(value))

    def _count_down(self, execution: Execution) -> bool:
        """Count a microbatch for each of its volunteers, and return whether one of them is due for a check.

        A volunteer's first result is always due.
        """
        cluster = self._cluster
        being_checked = {outcome.member for check in self._checks.values() for outcome in check.executions[0]}
        is_due = False
        for stage, outcome in enumerate(execution):
            member = outcome.member
            if not member.is_volunteer or len(cluster.replicas[stage]) <= 1:
                continue
            member.history.until_check -= 1
            unchecked_steps = cluster.state.progress.step - member.history.checked_step  # A rollback makes it negative.
            is_overdue = not 0 <= unchecked_steps < MAX_UNCHECKED_STEPS
            has_its_turn = is_overdue or member.history.until_check <= 0
            if cluster.config.check_rate == 1 or (has_its_turn and member not in being_checked):
                is_due = True
        return is_due

    def _send(self, index: int, check: _Check) -> None:
        """Run a microbatch again, on new replicas where there are any. A disputed stage waits until it has one."""
        cluster = self._cluster
        is_disputed = len(check.executions) > 1
        owners = []
        for stage, replicas in enumerate(cluster.replicas):
            used = {execution[stage].member.id for execution in check.executions}
            unused = [member for member in replicas.values() if member.id not in used]
            if stage == check.disputed_stage and not unused:
                return
            trusted = [member for member in unused if not member.is_volunteer]
            if is_disputed and trusted:
                candidates = trusted
            elif unused:
                candidates = unused
            else:
                candidates = list(replicas.values())
            owners.append(cluster.config.dice.choice(candidates))
        check.owners = owners
        check.arrived = {}
        check.route = self._step.send_check(index, owners)

    def _close(self, index: int) -> None:
        """End a check, and draw the next turn of each worker whose result was compared with another's."""
        cluster = self._cluster
        original, *repeats = self._checks.pop(index).executions
        self._to_recheck.discard(index)
        longest_gap = max(1, round(2 / cluster.config.check_rate) - 1)  # The mean gap is then 1 / check_rate.
        for stage, outcome in enumerate(original):
            if any(repeat[stage].member is not outcome.member for repeat in repeats):
                outcome.member.history.checked_step = cluster.state.progress.step
                outcome.member.history.until_check = cluster.config.dice.randint(1, longest_gap)

    # Judging.

    def _comparable_values(self, executions: list[Execution]) -> list[tuple[int, str]]:
        """Leave out the gradients if scaled fp16 ones overflowed, which may strike one device and spare another."""
        if self._step.work.is_scoring:
            return _values_in_order(len(executions[0]), with_gradients=False)
        is_scaled = self._cluster.state.progress.loss_scale > 1
        is_overflow = is_scaled and not all(map(_has_finite_gradients, itertools.chain(*executions)))
        if is_overflow:
            self.saw_overflow = True
        return _values_in_order(len(executions[0]), with_gradients=not is_overflow)

    def _are_close(self, a: Sketch, b: Sketch, stage: int, name: str) -> bool:
        """A loss or a gradient near zero is mostly rounding, so differences are measured against a least scale."""
        if name == "loss":
            return are_close(a, b, self._tolerance, scale=1.0)
        typical = statistics.median_low(self._recent_norms[stage, name] or [0.0])
        return are_close(a, b, self._tolerance, scale=_NEGLIGIBLE * typical)

    def _judge(self, executions: list[Execution]) -> int | None:
        """Compare the executions value by value. Returns the stage that needs another replica's result, if any does."""
        agreed: Sketch = ()  # the last computed value
        for stage, name in self._comparable_values(executions):
            traced = [execution for execution in executions if execution[stage].is_traced]
            if name in _RECEIVED:
                if not all(self._arrived_intact(execution, stage, name, agreed) for execution in traced):
                    return None
                continue
            outcomes = [execution[stage] for execution in traced]
            trusted = [_value(outcome, name) for outcome in outcomes if not outcome.member.is_volunteer]
            if not all(self._are_close(trusted[0], value, stage, name) for value in trusted):
                return None  # The fleet's own devices differ that much, so nothing later can be held against anybody.
            value = self._agreed_value(outcomes, stage, name)
            if value is None:
                replicas = {outcome.member.id for outcome in outcomes}
                if len(replicas) > 2 or len(executions) >= _MAX_EXECUTIONS:
                    what = _COMPUTED[name]
                    self._blame.flag_step(f"no two replicas of stage {stage} agree on its {what} (checks.tolerance)")
                return None if self._blame.has_findings else stage
            agreed = value
        return None

    def _arrived_intact(self, execution: Execution, stage: int, name: str, agreed: Sketch) -> bool:
        """Check that a stage received what its neighbour sent, and record a finding if it did not."""
        if name == "input":
            neighbour = stage - 1
            sent_name = "output"
        else:
            neighbour = stage + 1
            sent_name = "input_gradient"
        outcome = execution[stage]
        sender = outcome.route[neighbour]
        received = _value(outcome, name)

        if execution[neighbour].report.route == outcome.report.route:
            is_intact = self._are_close(received, _value(execution[neighbour], sent_name), stage, name)
            if not is_intact:
                self._blame.record_mismatch(sender, outcome.member, _RECEIVED[name])
            return is_intact

        # After a repair the sender may no longer own the neighbouring stage, so the agreed value stands in for its own.
        is_intact = self._are_close(received, agreed, stage, name)
        if not is_intact:
            what = name.replace("_", " ")
            self._blame.flag_step(f"worker {outcome.member.id} got a wrong {what} from {sender.id}")
        return is_intact

    def _agreed_value(self, outcomes: list[StageOutcome], stage: int, name: str) -> Sketch | None:
        """Return the value if nobody is wrong about it. Otherwise blame those who are known to be, and return None."""
        first = _value(outcomes[0], name)
        if not self._dissenters(first, outcomes, stage, name):
            return first
        right = self._confirmed_value(outcomes, stage, name)
        if right is None:
            wrong = self._self_contradicting(outcomes, stage, name)
        else:
            wrong = self._dissenters(right, outcomes, stage, name)
        for member in wrong:
            self._blame.blame(member, f"it got the {_COMPUTED[name]} wrong")
        return None if wrong else right

    def _dissenters(self, value: Sketch, outcomes: list[StageOutcome], stage: int, name: str) -> list[Member]:
        return [each.member for each in outcomes if not self._are_close(value, _value(each, name), stage, name)]

    def _confirmed_value(self, outcomes: list[StageOutcome], stage: int, name: str) -> Sketch | None:
        """Return a trusted worker's value, or else one that two volunteers agree on."""
        for outcome in outcomes:
            if not outcome.member.is_volunteer:
                return _value(outcome, name)
        everybody = {outcome.member.id for outcome in outcomes}
        for outcome in outcomes:
            value = _value(outcome, name)
            dissenters = {member.id for member in self._dissenters(value, outcomes, stage, name)}
            if len(everybody - dissenters) > 1:
                return value
        return None

    def _self_contradicting(self, outcomes: list[StageOutcome], stage: int, name: str) -> list[Member]:
        """Return the workers that computed different values from the very same inputs."""
        members = []
        for a, b in itertools.combinations(outcomes, 2):
            if a.member is not b.member:
                continue
            had_same_inputs = all(list(_value(a, received)) == list(_value(b, received)) for received in _RECEIVED)
            if had_same_inputs and not self._are_close(_value(a, name), _value(b, name), stage, name):
                members.append(a.member)
        return members
