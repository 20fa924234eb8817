"""A worker's side of the training protocol: which weights it has, and which commands and messages it obeys."""

import itertools
from collections.abc import Callable
from typing import Any

from swarm.errors import DamagedCheckpoint, describe
from swarm.scheduling.training.cluster_state import generation_of, version_of
from swarm.scheduling.training.planning.layout import groups_of
from swarm.scheduling.training.step.optimizer_shards import from_bytes, numbers_in, to_bytes
from swarm.scheduling.training.worker.all_reduce import AllReduce
from swarm.scheduling.training.worker.copies import COPY_MESSAGES, WorkerCopies
from swarm.scheduling.training.worker.exchange import FragmentExchange
from swarm.scheduling.training.worker.interfaces import Engine, MalformedMessage, Payload, Transport
from swarm.scheduling.training.worker.passes import Job, PassQueue
from swarm.scheduling.training.worker.state_transfer import StateReceiver, StateSender
from swarm.wire import swarm_pb2 as pb

BUCKET_MESSAGES = pb.Contribution, pb.Sum, pb.Weights
_MESSAGE_BYTES = 4096  # An early message counts for this much beside its tensor.
_EARLY_BYTES = 64 << 20  # Early messages may take this much, or a share of the memory if that is more.


class WorkerProtocol:
    """Owns a worker's partition, stages and commit. It takes one call at a time."""

    pass_queue_type = PassQueue

    def __init__(
        self,
        machine: pb.Machine,
        engine: Engine,
        transport: Transport,
        explain: Callable[[Exception], str] = describe,
    ) -> None:
        """`explain` makes the line that the coordinator is told of an error."""
        self._machine = machine
        self._me = machine.peer.id
        self._engine = engine
        self._parameters = engine.parameters
        self._transport = transport
        self._explain = explain
        self._generation = 0
        self._is_welcome = False
        self._newest = 0  # This is the latest serial that a command has named. A message with a later one is early.
        self._partition = pb.Partition()
        self._stages: list[int] = []
        self._state = pb.Update()
        self._accumulator = 0
        self._summed = 0  # It holds the whole sum of this attempt at the all-reduce.
        self._shards: dict[int, int] = {}  # Each group has a bit for each shard of optimizer state that it holds.
        self._summed_shards: dict[int, int] = {}  # It holds these once that sum is applied.
        self._reduced_at = 0  # A spot check that is older than this attempt must not write to its buffer.
        self._passes = self.pass_queue_type(self._me, engine, transport)
        self._early: list[tuple[Any, Payload]] = []
        self._early_bytes = 0
        self._all_reduce: AllReduce | None = None
        self._exchange: FragmentExchange | None = None  # Like a finished sum, it outlasts a Hello.
        self._receiver: StateReceiver | None = None
        self._senders: dict[int, StateSender] = {}
        self._copies = WorkerCopies(machine, engine, transport, explain)
        self.blocks: list[tuple[int, int]] = []  # Any thread may read which blocks it holds.

    @property
    def has_work(self) -> bool:
        return self._passes.has_work

    @property
    def version(self) -> int:
        """The commit that made the weights of its stages, or 0 if it holds none."""
        return version_of(self._state) if self._stages else 0

    def hello(self, error: Exception | None = None) -> None:
        """Give up everything but the weights and a finished sum, and say so. Call on every new control stream."""
        self._is_welcome = False
        self._accumulator = 0
        self._receiver = None
        self._senders.clear()
        self._early.clear()
        self._forget_step()
        hello = pb.Hello()
        if self._stages:
            hello = pb.Hello(
                partition=self._partition,
                stages=self._stages,
                state=self._state,
                summed=self._summed,
                shard_masks=to_bytes(self._shards),
                next_shard_masks=to_bytes(self._summed_shards),
                parts=self._parameters.part_names(self._groups()),
            )
        hello.copies.extend(self._copies.start_afresh())
        hello.machine.CopyFrom(self._machine)
        hello.generation = self._generation
        if error:
            hello.error = self._explain(error)
        if isinstance(error, DamagedCheckpoint):
            hello.damaged_shard = f"{error.folder}/{error.file}"
        self._transport.report(hello)

    def command(self, command: Any) -> None:
        if isinstance(command, pb.Welcome):
            self._is_welcome = command.generation >= self._generation
            self._generation = max(self._generation, command.generation)
        elif self._is_welcome:
            self._guarded(self._obey, command)

    def message(self, message: Any, payload: Payload) -> None:
        if isinstance(message, COPY_MESSAGES):
            self.take_piece(message, payload)
        else:
            self._guarded(self._receive, message, payload)

    def take_piece(self, message: pb.Piece | pb.PieceReceived, payload: Payload) -> None:
        """Keep a piece of a copy, or its confirmation. Any thread may call this at any time."""
        self._copies.receive(message, payload)

    def take_bucket(self, message: Any, payload: Payload) -> bool:
        """Sum or store a bucket of the current all-reduce, even while a job runs. Return whether it was one.

        The payload is not kept. If this raises, the caller must pass the error to `fail`, between two jobs.
        """
        if not self._is_current_bucket(message):
            return False
        try:
            self._receive(message, payload)
        except Exception:
            self._all_reduce = None
            raise
        return True

    def _is_current_bucket(self, message: Any) -> bool:
        return isinstance(message, BUCKET_MESSAGES) and bool(
            self._all_reduce and self._all_reduce.attempt == message.attempt
        )

    def fail(self, error: Exception) -> None:
        """An error may have struck halfway through an addition, so the worker evicts itself."""
        self.hello(error)

    def start_job(self) -> Job | None:
        """Choose the next job. Run it, and pass it to `finish_job`; between the two, call only `take_bucket`."""
        self._passes.drop_checks_before(self._reduced_at)
        return self._passes.next_job(self._all_reduce is not None, self._receive)

    def finish_job(self, job: Job) -> None:
        if isinstance(job.error, MalformedMessage):
            self._transport.report(pb.Complaint(worker=job.sender, what=str(job.error)))
        elif job.error:
            self.fail(job.error)
        else:
            self._guarded(self._conclude, job)
        job.error = None  # Its traceback refers back to the job, and that cycle would keep the pass's tensors.

    def _conclude(self, job: Job) -> None:
        job.conclude(job.result)
        self._contribute()

    def _guarded(self, action: Callable[..., None], *arguments: Any) -> None:
        try:
            action(*arguments)
        except Exception as error:
            self.fail(error)

    def _forget_step(self) -> None:
        self._all_reduce = None
        self._passes = self.pass_queue_type(self._me, self._engine, self._transport)

    def _groups(self) -> list[int]:
        return groups_of(self._partition, self._stages)

    def _retain(self) -> None:
        self._shards = {group: mask for group, mask in self._shards.items() if group in self._groups()}
        arriving = self._receiver.groups if self._receiver else []
        self._engine.retain(self._partition, self._stages, self._groups() + arriving)
        bounds = self._partition.bounds
        self.blocks = [(bounds[stage], bounds[stage + 1]) for stage in sorted(self._stages)]

    # Commands.

    def _obey(self, command: Any) -> None:
        match command:
            case pb.Forward():
                self._receive(command, None)
                return
            case pb.Release():
                self._passes.release(command)
                return
            case pb.Reduce():
                self._newest = command.attempt
                self._summed = 0
                self._all_reduce = None
                self._reduced_at = command.attempt
                self._all_reduce = AllReduce(self._me, command, self._parameters, self._transport, self._exchange)
                for group, mask in self._all_reduce.shard_masks.items():
                    self._parameters.keep_shards(group, numbers_in(mask | self._shards.get(group, 0)))
                self._contribute()
            case pb.Exchange():
                self._newest = command.exchange
                self._exchange = FragmentExchange(self._me, command, self._parameters.sparse, self._transport)
            case pb.PrepareUpdate() if self._all_reduce and self._all_reduce.attempt == command.update.commit:
                self._all_reduce.prepare_update(command.update)
            case pb.Update():
                self._apply(command)
            case pb.Hold():
                self._hold(command)
            case pb.Load():
                self._load(command)
            case pb.Save():
                self._parameters.save(command)
            case pb.SendCopies():
                self._copies.send(command, self.version)
            case pb.ReceiveCopies() | pb.KeepCopies():
                self._copies.obey(command)
            case pb.SendState():
                self._senders[command.transfer] = StateSender(
                    self._me, command, self._state.commit, self._parameters, self._transport
                )
            case pb.ReceiveState():
                self._newest = command.transfer
                self._partition = command.partition
                self._receiver = None
                self._retain()
                self._receiver = StateReceiver(command, self._parameters, self._transport)
            case pb.EndTransfer():
                self._senders.pop(command.transfer, None)
                if self._receiver and self._receiver.transfer == command.transfer:
                    self._receiver = None
                    self._retain()
        early = self._early
        self._early = []
        for message, payload in early:
            self._receive(message, payload)

    def _load(self, load: pb.Load) -> None:
        self._generation = max(self._generation, generation_of(load.state.commit))
        self._exchange = None  # Its late updates may not fit the new groups.
        if load.state.origin:
            self._load_copies(load)
        else:
            self._hold(pb.Hold())
            self._parameters.load(load)
        self._partition = load.partition
        self._state = load.state
        self._shards = from_bytes(load.shard_masks)
        self._stages = list(load.stages)
        try:
            self._retain()
        except Exception:
            self._stages = []  # Its next Hello must not claim stages that it could not build.
            raise
        self._transport.report(pb.Loaded(commit=load.state.commit))

    def _load_copies(self, load: pb.Load) -> None:
        is_reused = load.reuses_weights and version_of(self._state) == load.state.origin
        held = self._groups() if is_reused else []
        self._stages = []
        self._receiver = None
        self._senders.clear()
        self._accumulator = 0
        self._summed = 0
        self.blocks = []
        self._forget_step()
        self._engine.retain(self._partition, [], held)
        self._parameters.load_copies(load, held, self._copies.states(load.state.origin))

    def _hold(self, hold: pb.Hold) -> None:
        commits = dict.fromkeys(self._groups(), self._state.commit)
        if self._receiver:
            commits |= dict.fromkeys(self._receiver.groups, self._receiver.commit)
        if any(commits.get(group) != hold.state.commit for group in groups_of(self._partition, hold.stages)):
            self._stages = []
            raise RuntimeError("told to hold weights that it does not have")
        self._stages = list(hold.stages)
        self._state = hold.state
        if not hold.stages:
            self._exchange = None
            self._receiver = None
            self._senders.clear()
        self._retain()
        if not hold.stages or hold.accumulator != self._accumulator:
            self._accumulator = hold.accumulator if hold.stages else 0
            self._newest = max(self._newest, hold.accumulator)
            self._summed = 0
            self._forget_step()
            self._parameters.empty_accumulators()

    def _apply(self, update: pb.Update) -> None:
        if update.commit == self._state.commit:
            self._transport.report(pb.Applied(commit=update.commit))
            return
        if (update.base, update.commit) != (self._state.commit, self._summed):
            raise RuntimeError("told to apply a sum that it does not have")
        exchange = self._exchange if update.merges else None
        if update.merges and not (exchange and exchange.id == update.exchange):
            raise RuntimeError("told to merge updates that it does not have")
        self._transport.report(pb.Applied(commit=update.commit))
        own = self._own_update(update)
        self._copies.before_update(update)
        if not (self._partition.shards):
            for sender in self._senders.values():
                sender.pass_on(own, exchange)
        self._forget_step()
        # An error halfway spoils the weights.
        groups = self._groups()
        stages = self._stages
        self._stages = []
        self._shards = self._summed_shards
        if self._partition.shards:
            for group in groups:
                self._parameters.keep_shards(group, numbers_in(self._shards[group]))
        missed = (update.copies.get(self._me) or pb.Update.Copy()).missed
        for count, alike in itertools.groupby(groups, lambda group: missed.get(group, 0)):
            self._parameters.apply(list(alike), _less_missed(own, count))
        if exchange:
            exchange.merge(update)
            self._exchange = None
        self._stages = stages
        self._state = update
        self._summed = 0
        self._copies.after_update(update)
        if self._partition.shards:
            for sender in self._senders.values():
                sender.pass_on(own)
        for sender in self._senders.values():
            sender.report_sketches(update.commit)

    def _own_update(self, update: pb.Update) -> pb.Update:
        """In a local step each pipeline has a gradient scale of its own, and may skip by itself."""
        if update.kind != pb.Update.LOCAL:
            return update
        own = pb.Update()
        copy = update.copies.get(self._me) or pb.Update.Copy()
        own.CopyFrom(update)
        own.gradient_scale = copy.gradient_scale
        own.skip = not copy.gradient_scale
        own.ClearField("copies")
        return own

    # Messages from other workers. Stale ones are dropped, and early ones wait for the next command.

    def _receive(self, message: Any, payload: Payload) -> None:
        try:
            is_early = self._sort(message, payload)
        except MalformedMessage as problem:
            self._transport.report(pb.Complaint(worker=message.sender, what=str(problem)))
            return
        if is_early:  # Beyond the limit it counts as lost, and is sent again.
            size = _MESSAGE_BYTES + getattr(payload, "nbytes", 0)
            size += len(message.data) if isinstance(message, pb.SparseUpdate) else 0
            self._early_bytes = size + (self._early_bytes if self._early else 0)
            share = 1 / 16 if self._machine.host_memory else 1 / 2  # On a GPU they wait beside the planned memory.
            if self._early_bytes <= max(_EARLY_BYTES, share * self._machine.memory):
                self._early.append((message, payload))

    def _sort(self, message: Any, payload: Payload) -> bool:
        """Hand a message to its place, and return whether it is early."""
        match message:
            case pb.Forward():
                is_early = self._accept(message, payload)
            case pb.Backward():
                self._passes.add_backward(message, payload)
                is_early = False
            case pb.Contribution() | pb.Sum() | pb.Weights():
                is_early = message.attempt > self._newest
                if self._all_reduce and self._all_reduce.attempt == message.attempt:
                    self._all_reduce.receive(message, payload)
                    self._note_sum()
            case pb.SparseUpdate():
                is_early = message.exchange > self._newest
                self._take_sparse_update(message)
            case _:
                is_early = message.transfer > self._newest
                if self._receiver and self._receiver.transfer == message.transfer:
                    self._receiver.receive(message, payload)
        return is_early

    def _take_sparse_update(self, message: pb.SparseUpdate) -> None:
        exchange = self._exchange
        if exchange is None or exchange.id != message.exchange or message.group not in self._groups():
            return
        if exchange.receive(message) and self._all_reduce:
            self._all_reduce.note_complete(exchange)
            self._note_sum()

    def _contribute(self) -> None:
        if self._all_reduce:
            self._all_reduce.contribute(self._counted, self._passes.unfinished)
            self._note_sum()

    def _counted(self, group: int) -> int:
        return self._passes.counted(self._partition, group)

    def _note_sum(self) -> None:
        if self._all_reduce and self._all_reduce.is_done:
            self._summed = self._all_reduce.attempt
            self._summed_shards = self._all_reduce.shard_masks

    def _accept(self, route: pb.Forward, hidden: Payload) -> bool:
        """Queue a forward pass that is meant for this accumulator and these weights. Return whether it is early."""
        stage = route.stage
        commit = self._state.commit
        accumulator = route.hops[stage].accumulator
        if accumulator != self._accumulator:
            return accumulator > self._newest
        if route.commit != commit or stage not in self._stages:
            return route.commit >= commit
        self._passes.add_forward(route, hidden)
        return False


def _less_missed(update: pb.Update, missed: int) -> pb.Update:
    """Take missed updates off the count, as an optimizer's bias correction goes by those that its state has had."""
    own = pb.Update()
    own.CopyFrom(update)
    own.progress.updates -= missed
    return own
