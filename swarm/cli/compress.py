"""`swarm compress`."""

import errno
import json
import os
from collections.abc import Callable

from swarm.cli.signals import on_stop_signals, unwind
from swarm.compress.options import CompressOptions
from swarm.coordinator.events import Event, Reporter
from swarm.errors import InputError, SwarmError
from swarm.terminal.compress_text import CompressText
from swarm.terminal.queued_stream import discard_output

_RESUMES = "the same command goes on from the last finished block"


def compress(
    model: str, destination: str, options: CompressOptions, device: str | None, threads: int | None, as_json: bool
) -> None:
    on_stop_signals(unwind)
    # Left to a timing, the choice of matrix library could differ after a resume, and with it the last bits.
    os.environ.setdefault("SWARM_ONEDNN", "1")

    import torch

    from swarm.compress.job import Compression
    from swarm.worker.device import find_device, find_unused_gpu, is_out_of_memory

    reporter = Reporter(_printer(json.dumps if as_json else CompressText().line))
    gpus = torch.cuda.device_count()
    if device not in (None, "cpu", *(["cuda"] if gpus else []), *(f"cuda:{index}" for index in range(gpus))):
        raise InputError(f"--device is cpu or cuda:N, and this machine has {gpus} GPU(s), so it cannot be {device!r}")
    if device is None and (unused := find_unused_gpu()):
        reporter.notice(f"warning: {unused.cause}; {unused.remedy}")
    if threads:
        torch.set_num_threads(threads)
    try:
        Compression(model, destination, options, find_device(kind=device).torch, reporter).run()
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise SwarmError(f"the disk is full, and {destination} is not a model yet: make room, and {_RESUMES}") from None
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        advice = "use --device cpu" if gpus and device != "cpu" else "free some memory"
        raise SwarmError(f"a block and its Hessians do not fit in memory: {advice}, and {_RESUMES}") from None


def _printer(line_of: Callable[[Event], str]) -> Callable[[Event], None]:
    def show(event: Event) -> None:
        try:
            print(line_of(event), flush=True)
        except BrokenPipeError:  # Hours of work go on if nobody reads their progress.
            discard_output(1)

    return show
