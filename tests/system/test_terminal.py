"""The command in a hostile shell: a terminal that closes, output that nobody reads, Ctrl-C, and odd folders."""

import fcntl
import json
import os
import signal
import sys
import tempfile
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from swarm.cli.main import main
from swarm.storage.checkpoints import Checkpoints
from swarm.storage.output import EventLogReader, Output
from swarm.terminal import queued_stream
from swarm.terminal.queued_stream import QueuedStream
from tests.support.cli import forked, is_running, write_run_file
from tests.support.reference_trainer import GENTLE, make_settings
from tests.support.training_swarm import DEADLINE, PROCESSES, eventually

PIPE_BYTES = 4096


@pytest.fixture
def settings(tmp_path):
    pytest.importorskip("ray")
    return make_settings(tmp_path, steps=10**6, stages=1, threads=1, optimizer=GENTLE)


def _command(arguments, environment, output, prepare):
    os.setsid()
    os.environ.update(environment)
    tempfile.tempdir = None
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests may run under nohup.
    descriptor = os.open(output, os.O_WRONLY | os.O_CREAT)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    sys.stdout = os.fdopen(1, "w", closefd=False)  # The inherited one takes its descriptor for a file.
    queued_stream.PATIENCE_SECONDS = 0.5
    if prepare:
        prepare(output)
    sys.argv = ["swarm", *arguments]
    main()


@contextmanager
def training(settings, output, *options, prepare=None, **environment):
    """`swarm train` in a process group of its own, with both of its output streams on one path."""
    arguments = ["train", str(write_run_file(settings)), *options]
    process = PROCESSES.Process(target=_command, args=(arguments, os.environ | environment, output, prepare))
    process.start()
    try:
        yield process
    finally:
        if process.is_alive():
            for each in (*descendants(process), process):
                with suppress(psutil.NoSuchProcess):
                    each.kill()


def descendants(process):
    return psutil.Process(process.pid).children(recursive=True)


def ray_folder(process):
    """The private cluster's folder, once its raylet has started an agent."""
    for child in psutil.Process(process.pid).children():
        with suppress(psutil.Error):
            for argument in child.cmdline():
                if argument.startswith("--temp_dir=") and child.children():
                    return Path(argument.partition("=")[2])
    return None


def status_of(process):
    process.join(DEADLINE)
    return process.exitcode


def unwritable_home(tmp_path):
    """The variables of a home in which nothing can be made, even by root, as it lies below a file."""
    (tmp_path / "file").touch()
    return dict.fromkeys(("HOME", "XDG_STATE_HOME", "SWARM_CACHE"), str(tmp_path / "file" / "home"))


def recorded(settings, kind):
    return [event for event in EventLogReader(Output(settings["output"])).news() if event["event"] == kind]


@pytest.mark.slow
def test_a_run_with_a_long_tmpdir_no_home_and_unread_output_trains_until_its_terminal_closes(settings, tmp_path):
    long_folder = tmp_path / ("t" * 33)
    long_folder.mkdir()
    environment = unwritable_home(tmp_path) | {"TMPDIR": str(long_folder)}
    os.mkfifo(tmp_path / "pipe")
    with open(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, PIPE_BYTES)
        with training(settings, tmp_path / "pipe", "--json", f"--state={tmp_path}/state", **environment) as process:
            eventually(lambda: len(json.dumps(recorded(settings, "step"))) > 3 * PIPE_BYTES or not process.is_alive())
            assert process.is_alive(), pipe.read()
            processes = descendants(process)
            folder = ray_folder(process)
            os.killpg(process.pid, signal.SIGHUP)
            assert status_of(process) == 128 + signal.SIGHUP
        assert PIPE_BYTES / 2 < len(pipe.read()) <= PIPE_BYTES
    last_step = recorded(settings, "step")[-1]["step"]
    assert recorded(settings, "checkpoint")[-1]["step"] == recorded(settings, "stopped")[0]["step"] == last_step
    assert not any(map(is_running, processes)) and not folder.exists()
    assert long_folder not in folder.parents


def _stick_in_every_publish(output):
    def stick(*_):
        Path(output).with_name("stuck").touch()
        threading.Event().wait()

    Checkpoints.publish = stick


@pytest.mark.slow
def test_workers_outlive_a_sigterm_to_all_and_a_second_ctrl_c_ends_their_stuck_checkpoint(settings, tmp_path):
    log = tmp_path / "log"
    log.touch()
    with training(settings, log, prepare=_stick_in_every_publish) as process:
        eventually(lambda: "step 2/" in log.read_text())
        processes = descendants(process)
        for each in processes:  # Batch schedulers and systemd signal every process.
            with suppress(psutil.NoSuchProcess):
                each.terminate()
        os.killpg(process.pid, signal.SIGTERM)
        os.killpg(process.pid, signal.SIGINT)
        eventually(lambda: (tmp_path / "stuck").exists() or not process.is_alive())
        assert process.is_alive(), log.read_text()  # The worker has written its shards.
        eventually(lambda: "draining" in log.read_text() and "stopping after" in log.read_text())
        os.killpg(process.pid, signal.SIGINT)
        process.join(25)  # A first Ctrl-C would wait longer for the store.
        assert process.exitcode == 130
    last_step = recorded(settings, "step")[-1]["step"]
    assert f"steps 1 to {last_step} are not saved; the same command resumes after step 0" in log.read_text()
    assert f"The run was stopped at once after step {last_step}. There was no checkpoint; all" in log.read_text()
    assert not any(map(is_running, processes))


@pytest.mark.slow
def test_ctrl_c_while_ray_starts_leaves_nothing(settings, tmp_path):
    with training(settings, tmp_path / "log") as process:
        folder = eventually(lambda: ray_folder(process))
        processes = descendants(process)
        os.killpg(process.pid, signal.SIGINT)
        assert status_of(process) == 130
    assert not Path(settings["output"]).exists()  # The signal came before the coordinator had started.
    assert not any(map(is_running, processes)) and not folder.exists()


@pytest.mark.slow
def test_a_home_that_cannot_be_written_points_to_the_state_option(tmp_path):
    model = make_settings(tmp_path)["model"]
    result = forked("serve", model, "--workers", 0, **unwritable_home(tmp_path))
    assert result.returncode == 2
    assert "cannot use the state folder" in result.stderr and "--state DIR" in result.stderr


def test_a_reader_that_comes_back_gets_the_newest_lines_and_a_count_of_the_others(monkeypatch):
    monkeypatch.setattr(queued_stream, "MAX_BACKLOG", 1000)
    reading, writing = os.pipe()
    fcntl.fcntl(writing, fcntl.F_SETPIPE_SZ, PIPE_BYTES)
    stream = QueuedStream(writing, "utf-8", lambda count: f"gap {count}\n")
    for number in range(5000):
        stream.write(f"{number}\n")
    expected = 0
    gaps = 0
    with open(reading) as lines:
        while expected < 5000:
            line = lines.readline()
            if line.startswith("gap"):
                gaps += 1
                expected += int(line.split()[1])
            else:
                assert int(line) == expected
                expected += 1
    assert gaps and stream.drain()
    stream.write("the reader is gone\n")
    assert stream.drain()
    os.close(writing)
