"""`swarm submit`, `swarm logs` and `swarm stop`."""

import asyncio
import os
import re
import shlex
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from swarm.cli.signals import on_stop_signals, unwind
from swarm.errors import InputError, SwarmError, describe, without_secrets
from swarm.settings import load_settings
from swarm.terminal.display import printable

if TYPE_CHECKING:
    from swarm.fleet.jobs import Jobs

_LOCAL = "http://127.0.0.1:8265"


def _say(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


@dataclass(frozen=True)
class JobTarget:
    """The Ray cluster that a command addresses: by its dashboard's URL, or by its cluster file over SSH."""

    address: str | None
    cluster: Path | None

    def __post_init__(self) -> None:
        if self.address and self.cluster:
            raise InputError("give --address or --cluster, not both")
        if not self.cluster and not re.fullmatch(r"https?://([\w.-]+|\[[\da-fA-F:]+\])(:\d+)?(/.*)?", self.url):
            raise InputError(f"--address takes the URL of Ray's dashboard, such as {_LOCAL}, not {self.url!r}")

    @property
    def url(self) -> str:
        known = (os.environ.get(name, "") for name in ("RAY_API_SERVER_ADDRESS", "RAY_ADDRESS"))
        return self.address or next((url for url in known if url.startswith("http")), _LOCAL)

    @property
    def option(self) -> str:
        """The option with which another command addresses the same cluster."""
        return shlex.join(["--cluster", str(self.cluster)] if self.cluster else ["--address", self.url])

    @property
    def is_in_the_clear(self) -> bool:
        url = urlsplit(self.url)
        return not self.cluster and url.scheme == "http" and url.hostname not in ("127.0.0.1", "::1", "localhost")

    @contextmanager
    def open(self) -> Iterator["Jobs"]:
        from swarm.fleet.jobs import Jobs, tunnel

        if self.cluster is None:
            yield Jobs(self.url)
            return
        on_stop_signals(unwind)  # Otherwise the tunnel would outlive a closed terminal.
        with tunnel(self.cluster) as url:
            yield Jobs(url)


def submit(
    run_file: Path, overrides: Sequence[str], target: JobTarget, detach: bool, variables: list[str], options: list[str]
) -> int:
    """Submit a run as a Ray job, and return the exit status. `options` are for `swarm train`."""
    settings = load_settings(run_file, overrides)
    if unset := [name for name in variables if name not in os.environ]:
        name = unset[0].partition("=")[0]  # What follows may be a secret.
        raise InputError(f"--env takes the name of a variable that is set here, and {name} is not")
    usual = ["HF_TOKEN"]
    if settings.logging.wandb:
        usual.append("WANDB_API_KEY")
    private = {name: os.environ[name] for name in (*usual, *variables) if name in os.environ}
    if private and target.is_in_the_clear:
        _say(f"{', '.join(private)} will cross the network unencrypted; --cluster would go through SSH")
    from swarm.cli.job_bundle import RUN_FILE, pack

    with tempfile.TemporaryDirectory() as folder:
        pack(settings, Path(folder), _say)
        with target.open() as jobs:
            labels = {"swarm-output": without_secrets(settings.output)}
            for other in jobs.all():
                has_same_output = labels.items() <= (other.metadata or {}).items()
                if has_same_output and not other.status.is_terminal():
                    stop = f"swarm stop {other.submission_id} {target.option}"
                    raise InputError(f"another job is writing to that output; `{stop}` ends it")
            job = jobs.submit(["swarm", "train", RUN_FILE, *options], Path(folder), private, labels)
            if detach:
                print(job)
                _say(f"to follow it: swarm logs {job} {target.option}")
                return 0
            _say(f"submitted {job}; Ctrl-C detaches, and the run goes on")
            return _follow(jobs, job, target)


def _show(text: str) -> None:
    print(printable(text, but="\n\t"), end="", flush=True)


def _follow(jobs: "Jobs", job: str, target: JobTarget) -> int:
    async def relay() -> None:
        async for text in jobs.follow(job):
            _show(text)

    again = f"`swarm logs {job} {target.option}` follows it again, and `swarm stop` with the same ends it"
    try:
        asyncio.run(relay())
        return _outcome(jobs.ended(job))
    except KeyboardInterrupt:
        _say(f"detached, and the job goes on; {again}")
        return 0
    except Exception as error:
        raise SwarmError(f"lost the connection ({describe(error)}); {again}") from None


def _outcome(info: Any) -> int:
    """Say how a job stands, and return the exit status that goes with it."""
    state = info.status.value.lower()
    text = f"job {info.submission_id} {state}"
    if state == "failed" and not info.driver_exit_code:  # The command did not end by itself, so only Ray knows why.
        cause = " ".join((info.message or "").split())
        text += f": {cause[:500]}"
    _say(text)
    if state != "failed":
        return 0
    return 2 if info.driver_exit_code == 2 else 1


def logs(name: str | None, target: JobTarget, follow: bool) -> int:
    with target.open() as jobs:
        info = jobs.find(name)
        if follow and not info.status.is_terminal():
            return _follow(jobs, info.submission_id, target)
        _show(jobs.text(info.submission_id))
        return _outcome(info)


def stop(name: str | None, target: JobTarget) -> int:
    with target.open() as jobs:
        info = jobs.find(name)
        if not info.status.is_terminal():
            action = "stop" if " serve" in info.entrypoint else "checkpoint"
            _say(f"waiting for job {info.submission_id} to {action}")
            info = jobs.stop(info.submission_id)
            lines = jobs.text(info.submission_id).splitlines(keepends=True)
            _show("".join(lines[-2:]))
        return _outcome(info)
