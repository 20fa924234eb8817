"""The process of a rank other than the leader. It carries out the leader's calls in order, and ends with it."""

import ctypes
import json
import os
import signal
import socket
import sys
import threading
import time
from dataclasses import dataclass
from typing import Any, NoReturn

from swarm import logs
from swarm.worker.group.liveness import BEAT_SECONDS, Liveness

_PR_SET_PDEATHSIG = 1


@dataclass
class FollowerSpec:
    """What a follower is started with."""

    rank: int
    calls: int  # These two are file descriptors.
    liveness: int
    patience: float  # It ends when the leader has been silent for this many seconds.


def follow(spec: FollowerSpec) -> NoReturn:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # The leader drains for the whole group.
        signal.signal(number, signal.SIG_IGN)
    if sys.platform == "linux":  # A frozen follower could not notice the leader's end by itself.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    liveness = Liveness(socket.socket(fileno=spec.liveness))
    threading.Thread(target=_watch_leader, args=(liveness, spec), name="liveness", daemon=True).start()
    try:
        logs.name_process(f"rank {spec.rank}")
        _obey(spec)
    except EOFError:
        pass
    except BaseException as error:
        liveness.say(_explain(error).encode())
    os._exit(0)


def _explain(error: BaseException) -> str:
    if "swarm.worker.group.rank" not in sys.modules:  # The imports themselves failed.
        return f"failed: {logs.log_exception(error, 'starting')}"
    from swarm.worker.group.rank import explain_failure

    return explain_failure(error)


def _watch_leader(liveness: Liveness, spec: FollowerSpec) -> None:
    while not liveness.is_closed and liveness.silent_seconds < spec.patience:
        liveness.beat()
        time.sleep(BEAT_SECONDS)
        liveness.listen()
    os._exit(0)


def _obey(spec: FollowerSpec) -> None:
    from swarm.worker.group.channel import Channel, Encoded
    from swarm.worker.group.rank import Rank

    channel = Channel(socket.socket(fileno=spec.calls))
    rank = Rank(spec.rank, *channel.receive())
    rank.on_patience = lambda seconds: setattr(spec, "patience", seconds)
    while True:
        function, key, arguments, needs_result = channel.receive()
        result: Any = function(rank.states[key], *arguments)
        if needs_result:
            channel.send(Encoded(result))
        del arguments, result  # They may hold tensors.


if __name__ == "__main__":
    follow(FollowerSpec(**json.loads(sys.argv[1])))
