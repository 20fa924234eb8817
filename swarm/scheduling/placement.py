"""Which worker holds which stage: at a restore, as workers arrive and leave, and when the load is uneven."""

from collections.abc import Callable, Sequence

from swarm.scheduling.roster import Member, Roster
from swarm.scheduling.transfers import Transfers

# A move must leave its old stage ahead of where the new one was, by this share of the mover's own throughput.
# The move back would need the opposite, so workers cannot oscillate unless their speeds do.
_MARGIN = 0.25
_SAFE_HOLDERS = 2  # a second holder, which spares a rollback, comes before speed
_SETTLE_SECONDS = 5.0  # that an imbalance must last
_REST_SECONDS = 60.0  # between two moves of one worker
_HORIZON_SECONDS = 1800.0  # within which a move must repay itself


def first_placement(roster: Roster, members: Sequence[Member]) -> dict[Member, tuple[int, ...]] | None:
    """Cover every stage, then give each spare worker the neediest stage that it has room for."""
    layout = roster.layout
    covering = layout.cover([member.machine.memory for member in members]) if members else None
    if covering is None:
        return None
    placed = {member: stages for member, stages in zip(members, covering, strict=True) if stages}
    rates = {stage: 1 / roster.seconds(member, stages) for member, stages in placed.items() for stage in stages}
    counts = [1] * len(layout.stages)
    for member in sorted((member for member in members if member not in placed), key=roster.pace):
        if fitting := [stage for stage in layout.stages if layout.memory([stage]) <= member.machine.memory]:
            stage = min(fitting, key=lambda stage: (min(counts[stage], _SAFE_HOLDERS), rates[stage]))
            placed[member] = (stage,)
            counts[stage] += 1
            rates[stage] += 1 / roster.seconds(member, [stage])
    return placed


class Placer:
    """Acts on a swarm in which every stage has a holder. `hold` makes a worker give up stages."""

    def __init__(
        self, roster: Roster, transfers: Transfers, hold: Callable[[Member, Sequence[int], str], None]
    ) -> None:
        self._roster, self._transfers, self._hold = roster, transfers, hold
        self._uneven_since: float | None = None
        self.move_seconds = 0.0  # what the last transfer took

    def _rates(self) -> list[float]:
        """Microbatches a second at each stage, once the joiners have arrived and the leavers are gone."""
        roster = self._roster
        rates = [sum(1 / roster.seconds(member) for member in roster.staying(stage)) for stage in roster.layout.stages]
        for transfer in self._transfers:
            rates[transfer.stage] += 1 / roster.seconds(transfer.joiner, [*transfer.joiner.stages, transfer.stage])
        return rates

    def _counts(self) -> list[int]:
        """Workers that are, or will be, at each stage and no other."""
        counts = [sum(len(m.stages) == 1 for m in self._roster.staying(stage)) for stage in self._roster.layout.stages]
        for transfer in self._transfers:
            counts[transfer.stage] += 1
        return counts

    def _fits(self, member: Member, *stages: int) -> bool:
        return self._roster.layout.memory(stages) <= member.machine.memory

    def _free(self) -> list[Member]:
        roster = self._roster
        return [
            m
            for m in roster.members.values()
            if roster.is_available(m) and not (m.loading or self._transfers.involves(m))
        ]

    def _is_spare(self, member: Member) -> bool:
        return all(len(self._roster.staying(stage)) > 1 for stage in member.stages)

    def review(self, between_steps: bool) -> None:
        self._employ_idle()
        for stage in self._roster.endangered():
            if all(transfer.stage != stage for transfer in self._transfers):
                self._hand_over(stage)
        if between_steps:
            self._share_out_stages()
        if self._roster.policy.rebalance:
            self._rebalance(between_steps)

    def _employ_idle(self) -> None:
        idle = [member for member in self._free() if not member.stages]
        rates, counts = (self._rates(), self._counts()) if idle else ([], [])
        for member in sorted(idle, key=self._roster.pace):
            if fitting := [stage for stage in self._roster.layout.stages if self._fits(member, stage)]:
                stage = min(fitting, key=lambda stage: (min(counts[stage], _SAFE_HOLDERS), rates[stage]))
                counts[stage] += 1
                self._transfers.start(member, stage)  # or at a later review, when donors are free
                rates[stage] += 1 / self._roster.seconds(member, [stage])

    def _hand_over(self, stage: int) -> None:
        """To a worker with room for one more stage, or else to one whose own stage can do without it."""
        free = sorted(self._free(), key=lambda member: len(member.stages))
        if heir := next((member for member in free if self._fits(member, *member.stages, stage)), None):
            self._transfers.start(heir, stage)
        elif heir := next((member for member in free if self._fits(member, stage) and self._is_spare(member)), None):
            self._hold(heir, (), f"takes over stage {stage}")
            self._transfers.start(heir, stage)

    def _share_out_stages(self) -> None:
        """Undo the doubling up that a shortage of workers forced."""
        roster = self._roster
        for member in sorted((m for m in self._free() if len(m.stages) > 1), key=lambda m: -len(m.stages)):
            for stage in member.stages:
                others = [other for other in roster.staying(stage) if other is not member]
                if len(member.stages) > 1 and any(len(other.stages) <= len(member.stages) for other in others):
                    self._hold(member, [kept for kept in member.stages if kept != stage], f"others hold stage {stage}")
            if len(member.stages) > 2 and not any(self._transfers):
                lighter = (other for other in self._free() if 0 < len(other.stages) < len(member.stages) - 1)
                pairs = [
                    (o, s) for o in lighter for s in member.stages if s not in o.stages and self._fits(o, *o.stages, s)
                ]
                if pairs:
                    self._transfers.start(*min(pairs, key=lambda pair: min(abs(pair[1] - s) for s in pair[0].stages)))

    def _rebalance(self, between_steps: bool) -> None:
        roster = self._roster
        move = self._best_move()
        if move is None:
            self._uneven_since = None
        elif self._uneven_since is None:
            self._uneven_since = roster.now
        while move and between_steps and roster.now - (self._uneven_since or 0.0) >= _SETTLE_SECONDS:
            member, stage = move
            member.record.moved_at = roster.now
            self._hold(member, (), f"moves to stage {stage}, the slowest")
            move = self._best_move() if self._transfers.start(member, stage) else None

    def _best_move(self) -> tuple[Member, int] | None:
        roster, rates = self._roster, self._rates()
        slowest = min(roster.layout.stages, key=rates.__getitem__)
        counts, present = self._counts(), [len(roster.staying(stage)) for stage in roster.layout.stages]
        best, best_gain = None, 0.0
        for member in self._free():
            if len(member.stages) != 1 or roster.now - member.record.moved_at < _REST_SECONDS:
                continue
            source, given = member.stages[0], 1 / roster.seconds(member, [slowest])
            taken = 1 / roster.seconds(member)
            gain = min(rates[source] - taken - rates[slowest], given)
            is_safe = present[source] > max(1, min(counts[slowest], _SAFE_HOLDERS))
            repays = gain * _HORIZON_SECONDS > taken * self.move_seconds
            if gain > max(best_gain, _MARGIN * given) and repays and is_safe and self._fits(member, slowest):
                best, best_gain = (member, slowest), gain
        return best
