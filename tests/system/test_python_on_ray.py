"""`swarm.train` with real Ray actors, in a process that is the user's."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys

import pytest

from tests.support.cli import write_run_file
from tests.support.ray_cluster import ray_nodes
from tests.support.reference_trainer import make_settings, train_alone
from tests.support.training_swarm import DEADLINE

pytest.importorskip("ray")


@pytest.mark.slow
def test_an_interrupt_and_a_resume_around_the_users_own_ray_leave_the_process_as_it_was(tmp_path):
    settings = make_settings(tmp_path, workers=1, threads=1)
    log = tmp_path / "calls"
    tracer = []
    if shutil.which("strace"):
        tracer = ["strace", "-f", "--seccomp-bpf", "-e", "trace=connect,sendto", "-o", log]
    command = [*tracer, sys.executable, "-m", "tests.support.notebook", write_run_file(settings)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True) as process:
        try:
            printed, _ = process.communicate(timeout=2 * DEADLINE)
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
    assert process.returncode == 0
    assert "stopped after step 3;" in printed and "continuing after step 3\n" in printed
    assert json.loads(printed.splitlines()[-1]) == pytest.approx(train_alone(settings).losses, rel=1e-4)
    if not tracer:
        pytest.skip("the rest passed, but the check that a run contacts only loopback needs `strace` on PATH")
    hosts = set(re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', log.read_text()))
    assert hosts and hosts <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


@pytest.mark.slow
def test_workers_run_on_the_cluster_that_the_user_has_joined(tmp_path):
    settings = make_settings(tmp_path, workers=1, threads=1, steps=2)
    with ray_nodes() as nodes:
        nodes.order("add", 1)
        environment = os.environ | nodes.environment
        address = environment.pop("RAY_ADDRESS")
        command = [sys.executable, "-m", "tests.support.cluster_script", address, write_run_file(settings)]
        printed = subprocess.check_output(command, env=environment, text=True, timeout=2 * DEADLINE)
    facts = json.loads(printed.splitlines()[-1])
    (worker,) = facts["workers"]
    assert worker in facts["actors"]
    assert facts["losses"] == pytest.approx(train_alone(settings).losses, rel=1e-4)


def test_asking_for_train_loads_neither_torch_nor_ray():
    code = "import sys, swarm; swarm.train; sys.exit(bool({'torch', 'ray', 'grpc'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
