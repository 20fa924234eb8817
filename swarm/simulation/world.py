"""A whole swarm on virtual time. The real lifecycle and scheduler run in a world that plays the store and network."""

import math
import random
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from swarm.scheduling import decisions as out
from swarm.scheduling.decisions import HEARTBEAT_SECONDS, SchedulerConfig, StepSpec
from swarm.scheduling.training.held_out import HeldOutRules
from swarm.scheduling.training.lifecycle import LifecycleConfig, RunLifecycle
from swarm.scheduling.training.planning.layout import Layout
from swarm.scheduling.training.planning.links import WorkerLinks
from swarm.scheduling.training.scheduler import TrainingScheduler
from swarm.scheduling.training.worker.state_machine import WorkerProtocol
from swarm.simulation.clock import Clock
from swarm.simulation.engine import SimulatedRun, loss_of
from swarm.simulation.node import Hardware, Node, SimulatedStream
from swarm.simulation.probes import with_probes
from swarm.simulation.values import Violation
from swarm.wire import swarm_pb2 as pb

_START_SECONDS = 2.0  # A new coordinator takes this long to find its checkpoint, and workers dial meanwhile.
_STORE_SECONDS = 0.05


@dataclass
class NetworkFaults:
    """How the network misbehaves. The chances are for each message between workers."""

    compute_noise: float = 0.0
    loss: float = 0.0
    duplication: float = 0.0
    holdup: float = 0.0  # This is the chance of a long delay, which control messages have too.
    holdup_seconds: float = 2.0


class SimulatedInputs:
    """The lifecycle's layouts and batches: the job's one layout, and the same batch at every step."""

    def __init__(self, job: SimulatedRun, local_steps: int) -> None:
        self._job = job
        # With local steps, each sum of these targets tells which microbatches a pipeline had.
        self._each_targets = tuple(1 << n for n in range(job.microbatches)) if local_steps else ()
        self.allows_existing = True

    def has_choice(self, machines: Sequence[pb.Machine]) -> bool:
        return len(machines) > 1

    def plan(
        self, machines: Sequence[pb.Machine], links: Mapping[str, WorkerLinks]
    ) -> tuple[Layout, Mapping[str, Any]]:
        return self._job.layout, {"links": links}

    def existing(self, machines: Sequence[pb.Machine], partition: pb.Partition) -> tuple[Layout, bool]:
        return self._job.layout_of(partition), self.allows_existing

    def use(self, layout: Layout) -> None:
        pass

    def after(self, progress: pb.Progress) -> StepSpec | None:
        return StepSpec(self._job.microbatches, self._job.tokens, each_targets=self._each_targets)

    def scored(self, work: StepSpec, log_probs: Sequence[Sequence[float]]) -> None:
        pass

    def held_out(self, progress: pb.Progress) -> StepSpec | None:
        return StepSpec(self._job.microbatches, self._job.tokens, is_eval=True, each_targets=self._each_targets)


class World:
    """The coordinator, the workers, and what lies between them."""

    def __init__(
        self,
        job: SimulatedRun,
        config: SchedulerConfig,
        seed: int,
        steps: float = math.inf,
        eval_every: int | None = None,
        protocol: type[WorkerProtocol] = WorkerProtocol,
        scheduler: type[TrainingScheduler] = TrainingScheduler,
        held_out: HeldOutRules | None = None,
    ) -> None:
        self.job = job
        self._config = config
        self.lifecycle_config = LifecycleConfig(steps, eval_every, held_out=held_out or HeldOutRules())
        self._protocol_type = protocol
        self._scheduler_type = scheduler
        self.inputs = SimulatedInputs(job, config.local_steps)
        self.clock = Clock()
        self.random = random.Random(seed)
        self.network_faults = NetworkFaults()
        self.nodes: dict[str, Node] = {}
        self.scheduler: TrainingScheduler | None = None
        self.lifecycle: RunLifecycle | None = None
        self.store_down_until = 0.0
        self.log: list[tuple[float, Any]] = []  # It has every decision but the commands, which `sent` counts.
        self.sent: Counter[str] = Counter()
        self.outcome: out.Finished | out.Failed | None = None
        self._severed: dict[tuple[str, str], float] = {}
        self._checkpoint: out.Publish | None = None
        self.best: out.MarkBest | None = None
        self._generation = 0
        self._started = 0
        self._loss = sum(map(loss_of, range(job.microbatches))) / job.tokens
        self.start_coordinator()
        self._tick()

    def run(self, until: float) -> None:
        self.clock.run(until, lambda: self.outcome)

    def logged(self, kind: type) -> list[tuple[float, Any]]:
        return [(time, decision) for time, decision in self.log if isinstance(decision, kind)]

    # What happens to the swarm.

    def add(self, hardware: Hardware, on_node: str | None = None) -> Node:
        """Start a worker. Only one whose node is named can time its links."""
        protocol = self._protocol_type if on_node is None else with_probes(self.clock, on_node)
        self._started += 1
        node = self.nodes[f"w{self._started}"] = Node(self, f"w{self._started}", hardware, protocol)
        node.dial()
        return node

    def crash(self, worker: str, is_noticed: bool = True) -> None:
        """A process that dies is noticed at once; a machine that vanishes only falls silent."""
        if node := self.nodes.pop(worker, None):
            node.is_alive = False
            if is_noticed:
                node.stream.is_open = False
                self.clock.after(node.hardware.latency, self._tell, lambda scheduler: scheduler.disconnected(worker))
                self.clock.after(0.1, self._tell, lambda scheduler: scheduler.died(worker, "it crashed"))

    def drain(self, worker: str, notice: float) -> None:
        self.nodes[worker].is_draining = True
        self._tell(lambda scheduler: scheduler.drain(worker))
        self.clock.after(notice, self.crash, worker)

    def sever(self, sender: str, receiver: str, seconds: float) -> None:
        self._severed[sender, receiver] = self.clock.now + seconds

    def crash_coordinator(self) -> None:
        self.scheduler = None
        self.lifecycle = None
        for node in self.nodes.values():
            node.hang_up()

    def start_coordinator(self) -> None:
        if self.scheduler is None:
            self._generation += 1
            self.scheduler = self._scheduler_type(self._generation, self._config, self.random.getrandbits(32))
            self.scheduler.at(self.clock.now).expect_survivors(list(self.nodes))
            self.lifecycle = RunLifecycle(self.scheduler, self.inputs, self.inputs, self.lifecycle_config)
            self._advance(self.lifecycle)

    def stop(self) -> None:
        """Press Ctrl-C."""
        if lifecycle := self.lifecycle:
            self._tell(lambda _: lifecycle.stop())

    # The network.

    def is_severed(self, sender: str, receiver: str) -> bool:
        return self._severed.get((sender, receiver), 0.0) > self.clock.now

    def delay(self, node: Node) -> float:
        network_faults = self.network_faults
        is_held = network_faults.holdup and self.random.random() < network_faults.holdup
        return node.hardware.latency + (self.random.random() * network_faults.holdup_seconds if is_held else 0.0)

    def deliveries(self, sender: Node) -> list[float]:
        """The delay of each copy of a message that arrives."""
        network_faults = self.network_faults
        if network_faults.loss and self.random.random() < network_faults.loss:
            return []
        if network_faults.duplication and self.random.random() < network_faults.duplication:
            return [self.delay(sender), self.random.random() * network_faults.holdup_seconds]
        return [self.delay(sender)]

    def connect(self, node: Node) -> None:
        if self.scheduler is None:
            node.hang_up()

    def hear(self, node: Node, stream: SimulatedStream, report: Any) -> None:
        if stream.is_open:
            self._report(node, report)

    # The coordinator.

    def _tick(self) -> None:
        for node in list(self.nodes.values()):
            if beat := node.heartbeat():
                self._report(node, beat)
        self._tell(lambda scheduler: scheduler.tick())
        self.clock.after(HEARTBEAT_SECONDS, self._tick)

    def _report(self, node: Node, report: Any) -> None:
        self._tell(lambda scheduler: scheduler.report(node.id, report))

    def _tell(self, event: Callable[[TrainingScheduler], None]) -> None:
        """Give the coordinator one event, if it is alive."""
        if self.scheduler and self.lifecycle:
            event(self.scheduler.at(self.clock.now))
            self._advance(self.lifecycle)

    def _advance(self, lifecycle: RunLifecycle) -> None:
        self._carry_out(lifecycle)
        lifecycle.advance()
        self._carry_out(lifecycle)
        if lifecycle.is_over and self.outcome is None:
            self.outcome = out.Failed(str(lifecycle.error)) if lifecycle.error else out.Finished()

    def _carry_out(self, lifecycle: RunLifecycle) -> None:
        for decision in lifecycle.take():
            if isinstance(decision, out.Send):
                self.sent[type(decision.command).__name__] += 1
                if (node := self.nodes.get(decision.worker)) and node.stream.is_open:
                    node.command(decision.command)
                continue
            self.log.append((self.clock.now, decision))
            match decision:
                case out.Disconnect(worker) if worker in self.nodes:
                    self.nodes[worker].hang_up()
                case out.Stepped() | out.Evaluated() if decision.loss != self._loss:
                    raise Violation(f"the loss of step {decision.step} does not count each microbatch once")
                case out.Publish():
                    self.clock.after(_STORE_SECONDS, self._publish, lifecycle, decision)
                case out.MarkBest():
                    self._mark_best(lifecycle, decision)
                case out.FindRestorePoint(new_generation):
                    seconds = _STORE_SECONDS if new_generation else _START_SECONDS
                    self.clock.after(seconds, self._find_restore_point, lifecycle, new_generation)

    # The store.

    def _find_restore_point(self, lifecycle: RunLifecycle, new_generation: bool) -> None:
        if lifecycle is not self.lifecycle:
            return
        if new_generation:
            self._generation += 1
        point = out.RestorePoint(self._generation)
        if saved := self._checkpoint:
            best_loss = self.best.loss if self.best else math.inf
            point = out.RestorePoint(self._generation, saved.progress, "store", tuple(saved.shards), False, best_loss)
        self._tell(lambda _: lifecycle.found(point))

    def _mark_best(self, lifecycle: RunLifecycle, mark: out.MarkBest) -> None:
        if self._checkpoint is None or self._checkpoint.progress.step != mark.step:
            raise Violation(f"step {mark.step} is the best, and has no checkpoint")
        self.best = mark
        self.clock.after(_STORE_SECONDS, self._tell, lambda _: lifecycle.marked(mark))

    def _publish(self, lifecycle: RunLifecycle, publish: out.Publish) -> None:
        if lifecycle is not self.lifecycle:
            return
        step = publish.progress.step
        parts = sorted(part.name for parts in self.job.layout.group_parts for part in parts)
        if [(shard.part, shard.sha256) for shard in publish.shards] != [(part, str(step)) for part in parts]:
            raise Violation(f"the checkpoint of step {step} is incomplete or mixed")
        self._checkpoint = publish
        self._tell(lambda scheduler: scheduler.published(publish.save))
