"""Seeded fault schedules with backups and moves of blocks, far more of them than the tests run.

python -m benchmarks.fault_schedules [COUNT [FIRST_SEED]]

Of every ten seeds one has sharded optimizer state, one has local steps, and one sparse local steps. One in twenty is a
long schedule.
"""

import sys
from collections import Counter

import pytest

from benchmarks.common import report
from swarm.scheduling import decisions as out
from swarm.simulation.values import Violation
from tests.support.fault_schedules import hasten_moves, run_schedule

OPTIONS = {0: {"is_sharded": True}, 1: {"local_steps": 3}, 2: {"local_steps": 3, "fragments": 2}}


def main(count=100_000, first=0):
    hasten_moves(pytest.MonkeyPatch())
    totals = Counter()
    for seed in range(first, first + count):
        try:
            world, struck = run_schedule(seed, is_brief=seed // 10 % 20 > 0, copies=True, **OPTIONS.get(seed % 10, {}))
        except Violation as violation:
            report(f"seed {seed}", "inexact", violation)
            totals["inexact"] += 1
            continue
        if world.outcome != out.Finished():
            report(f"seed {seed}", "unfinished", world.outcome)
            totals["unfinished"] += 1
        totals["faults"] += struck.total()
        totals["rollbacks to a backup"] += sum(each.has_backup for _, each in world.logged(out.RollBack))
        totals["moves of blocks"] += sum("moved" in each.details for _, each in world.logged(out.Planned))
    for name in ("inexact", "unfinished", "faults", "rollbacks to a backup", "moves of blocks"):
        report(f"in {count:,} schedules: {name}", f"{totals[name]:,}")
    return bool(totals["inexact"] or totals["unfinished"])


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
