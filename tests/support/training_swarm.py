"""Real coordinators and worker processes without Ray, and faults that strike inside a worker at a chosen call."""

import functools
import hashlib
import json
import multiprocessing
import os
import signal
import socket
import threading
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

import torch

from swarm.runs.assembly import TrainingRun
from swarm.runs.listen_options import ListenOptions
from swarm.settings import Parallel, parse_settings
from swarm.wire import serving_pb2 as sv
from swarm.wire import swarm_pb2 as pb
from swarm.worker.colocated.role import ColocatedRole
from swarm.worker.device import find_device, profile
from swarm.worker.net.registration import Registration
from swarm.worker.serving import finetune
from swarm.worker.serving.role import ServingRole
from swarm.worker.training import role
from swarm.worker.training.engine import TrainingEngine
from swarm.worker.training.group.engine import GroupEngine
from swarm.worker.training.role import TrainingRole
from swarm.worker.worker import Worker, WorkerOptions
from tests.support.device_groups import forked_group

# Forking from a process that has done the imports makes a worker start in a fraction of a second.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["tests.support.training_swarm", "tests.support.preload"])
DEADLINE = 120


@dataclass(frozen=True)
class Fault:
    """At the `nth` call of `where` in a worker, do `what`; in the first worker to get there, or with `always` in all.

    `where` is a method of the engine or its parameters, `send:<message type>` or `receive:Round`.
    `what` is kill, freeze, term, error, bug, hang, drop or overflow, or for a device group's last rank kill-rank or
    freeze-rank.
    """

    where: str
    what: str
    nth: int = 1
    always: bool = False
    stage: int | None = None

    def marker(self, folder):
        return Path(folder, f"fired-{self.where}-{self.what}-{self.nth}")


class Faulty:
    def __init__(self, *arguments, worker):
        super().__init__(*arguments)
        self.strikes = worker.strikes
        for name in {fault.where for fault in worker.faults if ":" not in fault.where}:
            owner = self if hasattr(self, name) else self.parameters
            setattr(owner, name, functools.partial(self._call, name, getattr(owner, name)))

    def _call(self, name, method, *arguments, **options):
        result = method(*arguments, **options)  # first, so that an error leaves the work done but unrecorded
        if self.strikes(name, self._stages) == "overflow":
            next(iter(self.parameters.groups.values())).accumulator[0] = torch.inf
        return result


class FaultyEngine(Faulty, TrainingEngine):
    pass


class FaultyGroupEngine(Faulty, GroupEngine):
    pass


class FaultyTrainer(ColocatedRole):
    def message(self, sender, message, payload):
        if isinstance(message, sv.Round):
            self.engine.strikes("receive:Round", self.engine._stages)
        super().message(sender, message, payload)


def faulty_server(*arguments, worker):
    """Its faults strike when the blocks have run, in the `prefill` (or replay), `decode` or `pass` of any client."""
    server = ServingRole(*arguments)
    span = server.context.span
    runner = server.context.runner
    run = span.run
    run_batch = runner and runner.run

    def spoil(output, phases, blocks):
        if server.context.held:
            for where in phases:
                if worker.strikes(where, blocks) == "overflow":
                    output = output * torch.inf
        time.sleep(worker.delay * len(blocks))
        return output

    def faulty(call, cache=None):
        where = "pass" if cache is None else "decode" if call.hidden.shape[1] == 1 else "prefill"
        is_batch = span.meta_model.config._attn_implementation == "swarm_paged"
        return run(call, cache) if is_batch else spoil(run(call, cache), [where], range(call.first, call.end))

    def faulty_batch(blocks, inputs):
        phases = ["decode" if count == 1 else "prefill" for count in inputs.counts]
        return spoil(run_batch(blocks, inputs), phases, blocks)

    span.run = faulty
    if runner:
        runner.run = faulty_batch
    return server


class Misplaced(Registration):
    """Tells of another port than the one that it listens on."""

    wrong_port = None

    def _enrolled(self):
        auth = super()._enrolled()
        self._listening.port = self.wrong_port or self._listening.port
        return auth


class FaultyWorker(Worker):
    registration_type = Misplaced
    call_log = None

    def __init__(self, *arguments, faults, folder, unreachable):
        super().__init__(*arguments)
        self.faults = faults
        self._folder = folder
        self._calls = {}
        self.registration.wrong_port = unreachable and int(unreachable.rpartition(":")[2])
        engines = {
            "engine_type": functools.partial(FaultyEngine, worker=self),
            "group_engine_type": functools.partial(FaultyGroupEngine, worker=self),
        }
        self.training_type = type("Faulty", (FaultyTrainer,), engines)
        self.serving_type = functools.partial(faulty_server, worker=self)

    def strikes(self, where, stages):
        if self.call_log:
            with self.call_log.open("a") as log:
                log.write(f"{where} ")
        count = self._calls[where] = self._calls.get(where, 0) + 1
        for fault in self.faults:
            is_due = fault.where == where and (count >= fault.nth if fault.always else count == fault.nth)
            if is_due and (fault.stage is None or fault.stage in stages) and self._claim(fault):
                signals = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP, "term": signal.SIGTERM}
                if fault.what in signals:
                    signal.pthread_kill(threading.get_ident(), signals[fault.what])
                elif fault.what in ("kill-rank", "freeze-rank"):
                    self.group.processes[-1].send_signal(signals[fault.what.removesuffix("-rank")])
                elif fault.what == "error":
                    raise torch.OutOfMemoryError("injected: out of memory")
                elif fault.what == "bug":
                    raise RuntimeError("injected: a bug")
                elif fault.what == "hang":
                    threading.Event().wait()
                return fault.what
        return None

    def _claim(self, fault):
        try:
            with fault.marker(self._folder).open("a" if fault.always else "x") as marker:
                marker.write(f"{os.getpid()}\n")
        except FileExistsError:
            return False
        return True

    def send(self, peer, message, payload):
        if (
            self.strikes(
                f"send:{type(message).__name__}",
                self._role.engine._stages if isinstance(self._role, TrainingRole) else (),
            )
            != "drop"
        ):
            super().send(peer, message, payload)


def _shared_profile(settings, config, device):
    """Measuring costs a worker more than most tests' training does, so workers of one kind share the first result."""
    shape = settings.model_dump_json(include={"lora", "precision", "microbatch_size", "batch_size"}), config.to_dict()
    key = repr((shape, settings.data.seq_len, device.torch, device.memory)).encode()
    path = Path(os.environ["XDG_STATE_HOME"], hashlib.sha256(key).hexdigest())
    if not path.exists():
        (own := path.with_suffix(f".{os.getpid()}")).write_bytes(profile(settings, config, device).SerializeToString())
        own.replace(path)
    return pb.Profile.FromString(path.read_bytes())


def _work(id, invite, environment, faults, folder, memory=None, kind="cpu", device_name=None, unreachable=None, **rest):
    os.environ.update(environment)
    role.profile = _shared_profile
    group = forked_group(Parallel(**rest["parallel"]), kind, memory) if rest.get("parallel") else None
    device = find_device(memory, kind=kind, gpu_share=rest.get("gpu_share", 1 / 8))  # A test's workers share a card.
    device = type(device)(**vars(device) | {"name": device_name or device.name, "lacks": rest.get("lacks", ())})
    offer = WorkerOptions(
        1,
        rest.get("max_blocks"),
        10,
        offload=rest.get("offload", ""),
        allowed_losses=rest.get("allowed_losses", ()),
        group=group,
    )
    faults = rest.get("own_faults", faults)
    worker = FaultyWorker(invite, device, offer, id, faults=faults, folder=folder, unreachable=unreachable)
    if "host" in rest:
        socket.gethostname = lambda: rest["host"]
    worker.call_log = rest.get("calls")
    worker.delay = rest.get("delay", 0)
    finetune._TURN_SECONDS = rest.get("turn_seconds", finetune._TURN_SECONDS)
    if "cheat" in rest:
        rest["cheat"].install(worker, folder)
    signal.signal(signal.SIGTERM, lambda *_: worker.drain())
    worker.start()
    while not worker.wait(0.02):
        pass
    print(worker.failure, end="", flush=True)
    if "errors" in rest:
        rest["errors"].write_text(worker.failure)
    os._exit(0)


class ProcessFleet:
    head = None

    def __init__(self, workers, faults, folder, replace):
        self._options = [{}] * workers if isinstance(workers, int) else workers
        self.minimum = self.maximum = len(self._options)
        self._faults = faults
        self._folder = folder
        self._replace = replace
        self.processes = {}
        self.volunteers = []
        self._lock = threading.Lock()
        self._is_stopped = False

    def start(self, invite, generation, listener):
        self._invite = invite
        self._listener = listener
        for options in self._options:
            self.add(**options)
        return []

    def add(self, **options):
        id = f"w-{uuid.uuid4().hex[:6]}"
        arguments = id, self._invite, dict(os.environ), self._faults, self._folder
        with self._lock:
            if not self._is_stopped:
                self.processes[id] = PROCESSES.Process(target=_work, args=arguments, kwargs=options, daemon=True)
                self.processes[id].start()
                threading.Thread(target=self._watch, args=(id, options), daemon=True).start()
        return id

    def volunteer(self, events, **options):
        """A process that comes with the invite for workers, and that the fleet does not speak for."""
        invite = options.pop("invite", None) or events.wait("listening")["join"]
        arguments = "", invite, os.environ | options.pop("environment", {}), self._faults, self._folder
        self.volunteers.append(PROCESSES.Process(target=_work, args=arguments, kwargs=options, daemon=True))
        self.volunteers[-1].start()
        return self.volunteers[-1]

    def _watch(self, id, options):
        multiprocessing.connection.wait([self.processes[id].sentinel])
        with self._lock:
            self.processes.pop(id).join()
        self._listener.died(id, "its process ended")
        if self._replace:
            self.add(**options)

    def discard(self, worker):
        with self._lock:
            if worker in self.processes:
                self.processes[worker].kill()

    def stop(self, keep_workers):
        with self._lock:
            self._is_stopped = True
            for process in self.processes.values():
                process.kill()
                process.join()

    def close(self):
        self.stop(False)
        for process in self.volunteers:
            process.kill()
            process.join()


class OneFleet:
    """A `FleetSource` that has this fleet for training."""

    def __init__(self, fleet):
        self._fleet = fleet

    def for_training(self, settings, run, notify):
        return settings, self._fleet


class Events:
    """A run's events, which a test can wait on from another thread."""

    def __init__(self):
        self.all = []
        self._changed = threading.Condition()
        self._is_closed = False

    def add(self, event):
        with self._changed:
            self.all.append(json.loads(json.dumps(event, allow_nan=False)))
            self._changed.notify_all()

    def close(self):
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def of(self, kind, **fields):
        return [e for e in list(self.all) if e["event"] == kind and all(e[k] == v for k, v in fields.items())]

    def wait_for(self, condition):
        with self._changed:
            self._changed.wait_for(lambda: condition() or self._is_closed, DEADLINE)
            result = condition()
            assert result, "\n".join(map(str, [e for e in self.all if e["event"] != "step"][-15:] + self.all[-3:]))
        return result

    def wait(self, kind, count=1, **fields):
        return self.wait_for(lambda: self.of(kind, **fields)[count - 1 :])[0]

    def more_steps(self, count=2):
        return self.wait("step", count=len(self.of("step")) + count)["step"]

    def said(self, text):
        return [event for event in self.of("notice") if text in event["text"]]

    def steps(self):
        """The last word on each step, which a rollback may have repeated."""
        return list(dict(sorted({event["step"]: event for event in self.of("step")}.items())).values())

    def joined(self, process, state="active"):
        """The id of the worker in a process, once it is in that state."""
        return self.wait("worker", pid=process.pid, state=state)["worker"]

    def removed(self):
        return [event["pid"] for event in self.of("worker", state="lost") if event["reason"].startswith("removed")]

    def active(self):
        latest = {event["worker"]: event for event in self.of("worker")}
        return [event for event in latest.values() if event["state"] == "active"]


class Swarm:
    """A run on a thread of its own. With `hold_at`, that step's batch is withheld until `release`."""

    def __init__(
        self,
        settings,
        workers=1,
        faults=(),
        replace=False,
        hold_at=None,
        state=None,
        site=None,
        listen=None,
        display=None,
    ):
        self._folder = Path(settings["data"].get("path") or settings["output"]).parent
        self.events = Events()
        self._faults = faults
        self.fleet = ProcessFleet(workers, faults, self._folder, replace)
        options = ListenOptions(listen, state=state or self._folder / f"state-{uuid.uuid4().hex}")

        def show(event):
            if display:
                display(event)
            self.events.add(event)

        recall = display and display.recall
        self.run = TrainingRun(parse_settings(settings), OneFleet(self.fleet), show, options, site, recall)
        self.coordinator = self.run.coordinator
        self.hold_at = hold_at
        batches = self.coordinator._batches
        after = batches.after
        batches.after = lambda progress: None if progress.step + 1 == self.hold_at else after(progress)
        self.error = None
        self._thread = threading.Thread(target=self._train, daemon=True)
        self._thread.start()

    def _train(self):
        try:
            self.run.train()
        except Exception as error:
            self.error = error
        self.events.close()

    def volunteer(self, **options):
        """Returns its process."""
        return self.fleet.volunteer(self.events, **options)

    def release(self, until=None):
        self.hold_at = until

    def struck(self, fault):
        """The process in which a fault fired, once it has."""
        marker = fault.marker(self._folder)
        return int(eventually(lambda: marker.exists() and marker.read_text()).split()[0])

    def finish(self):
        self._thread.join(DEADLINE)
        assert not self._thread.is_alive(), self.events.all[-20:]
        for fault in self._faults:
            assert fault.marker(self._folder).exists(), f"{fault} never fired; {self.error}"
        if self.error:
            raise self.error
        return self.events

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.coordinator.stop()
        self._thread.join(10)
        self.fleet.close()


def train(settings, workers=1, faults=(), replace=False):
    with Swarm(settings, workers, faults, replace) as swarm:
        return swarm.finish()


def eventually(condition):
    """For what has no event to wait on."""
    deadline = time.monotonic() + DEADLINE
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result
