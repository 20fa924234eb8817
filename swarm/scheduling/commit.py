"""From full accumulators to the one commit decision."""

import math

from swarm.scheduling.decisions import Work
from swarm.scheduling.roster import Member, Roster
from swarm.wire import swarm_pb2 as pb

FIRST_LOSS_SCALE = 65536.0
LOSS_SCALE_GROWTH_STEPS = 2000


def with_precision(progress: pb.Progress, precision: str) -> pb.Progress:
    """Progress to start or resume from, with a loss scale that suits the precision."""
    suited = pb.Progress()
    suited.CopyFrom(progress)
    if precision != "fp16" or progress.loss_scale <= 1:
        suited.loss_scale = FIRST_LOSS_SCALE if precision == "fp16" else 1.0
    return suited


class Reduction:
    """One attempt to sum the accumulators. They stay whole, so a failed attempt is simply followed by another."""

    def __init__(self, roster: Roster, checkpoint_follows: bool) -> None:
        self._roster = roster
        self.attempt = roster.serial()
        self._pending = {member.id: member for member in roster.members.values() if member.stages}
        self.counts_as_overflow = False
        self.reports: dict[Member, pb.Reduced] = {}
        self.is_traced = any(member.is_volunteer for member in self._pending.values())
        self.holders = {group: roster.group_holders(group) for group in roster.groups(roster.layout.stages)}
        resync = checkpoint_follows and len({member.machine.device for member in self._pending.values()}) > 1
        splits = [roster.split(group, members) for group, members in self.holders.items()]
        commands: dict[tuple[int, ...], pb.Reduce] = {}
        for member in self._pending.values():
            if member.stages not in commands:
                own = [splits[group] for group in roster.groups(member.stages)]
                commands[member.stages] = pb.Reduce(
                    attempt=self.attempt, splits=own, resync=resync, is_traced=self.is_traced
                )
            roster.send(member, commands[member.stages])

    def reduced(self, member: Member, report: pb.Reduced) -> bool:
        """Whether every member now holds the sum."""
        if report.attempt == self.attempt and member.id in self._pending:
            del self._pending[member.id]
            self.reports[member] = report
        return not self._pending

    @property
    def grad_norm(self) -> float:
        squared_norm = math.inf if self.counts_as_overflow else sum(r.squared_norm for r in self.reports.values())
        return math.sqrt(squared_norm) / self._roster.state.progress.loss_scale

    def decide(self, work: Work) -> pb.Update:
        """After an fp16 overflow, the update leaves the step number alone, so the same batch is taken again."""
        state, norm, clip = self._roster.state, self.grad_norm, self._roster.policy.clip_norm
        is_scaled, scale = self._roster.layout.cut.precision == "fp16", state.progress.loss_scale
        update = pb.Update(commit=self.attempt, base=state.commit, progress=state.progress, lr=work.lr, skip=True)
        progress = update.progress
        if is_scaled and scale > 1 and not math.isfinite(norm):
            progress.loss_scale, progress.clean_steps = scale / 2, 0
            return update
        progress.step, progress.cursor = progress.step + 1, work.cursor
        if math.isfinite(norm) and work.targets:
            update.skip = False
            update.gradient_scale = (min(1.0, clip / (norm + 1e-6)) if clip else 1.0) / scale
            progress.updates += 1
            progress.clean_steps += is_scaled
            if progress.clean_steps >= LOSS_SCALE_GROWTH_STEPS:
                progress.loss_scale, progress.clean_steps = scale * 2, 0
        return update
