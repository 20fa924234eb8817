"""The `swarm` command as a user runs it."""

import json
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

import psutil

from swarm.cli.main import main
from tests.support.training_swarm import DEADLINE, PROCESSES, Events

SWARM = [str(Path(sys.executable).with_name("swarm"))]


def swarm(*arguments, prefix=(), **options):
    command = [*prefix, *SWARM, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE, **options)


def run_main(arguments, environment, folder, script):
    os.environ.update(environment)
    for descriptor, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(Path(folder, name), os.O_WRONLY | os.O_CREAT), descriptor)
    sys.argv = ["swarm", *arguments]
    runpy.run_path(str(script), run_name="__main__") if script else main()


def forked(*arguments, script=None, **environment):
    """The same, or a script, in a process that has already imported torch."""
    with tempfile.TemporaryDirectory() as folder:
        process = PROCESSES.Process(
            target=run_main, args=(list(map(str, arguments)), os.environ | environment, folder, script)
        )
        process.start()
        process.join(DEADLINE)
        return subprocess.CompletedProcess(
            arguments, process.exitcode, *(Path(folder, n).read_text() for n in ("out", "err"))
        )


def write_run_file(settings):
    path = Path(settings["data"]["path"]).with_name("run.yaml")
    path.write_text(json.dumps(settings))
    return path


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Command:
    """A command with `--json`, in a process group of its own, as a shell would start it."""

    def __init__(self, *arguments, environment=None, prefix=()):
        command = [*prefix, *SWARM, *map(str, arguments), "--json"]
        environment = os.environ | (environment or {})
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, env=environment, start_new_session=True)
        self.events = Events()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        for line in self.process.stdout:
            self.events.add(json.loads(line))
        self.events.close()

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def finish(self):
        status = self.process.wait(DEADLINE)
        self._reader.join(DEADLINE)
        return status

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            for process in (*self.descendants(), self.process):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            self.process.wait()


class Training(Command):
    def __init__(self, settings, *overrides, **options):
        super().__init__("train", write_run_file(settings), *overrides, **options)

    def interrupt(self):
        """Ctrl-C. Returns the step that it stopped after."""
        os.killpg(self.process.pid, signal.SIGINT)
        assert self.finish() == 130
        return self.events.of("stopped")[0]["step"]
