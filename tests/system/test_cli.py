import json
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
from rich.console import Console

from swarm.terminal.display import TerminalSummary
from tests.support.cli import forked, swarm, write_run_file
from tests.support.reference_trainer import make_settings

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "RUN", "stepz=3"], "unknown key stepz; did you mean steps?"),
        (["train", "RUN", "stages=9", "--json"], "stages: 9 is more than"),
        (["train", "nowhere.yaml"], "cannot read the run file"),
        (["export", "nowhere", "anywhere"], "nowhere holds no run"),
        (["simulate", "RUN"], "must span some time"),
    ],
)
def test_bad_input_exits_with_2_and_one_line(tmp_path, arguments, message):
    run_file = write_run_file(make_settings(tmp_path))
    result = forked(*(run_file if argument == "RUN" else argument for argument in arguments))
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert message in result.stderr


def test_help_loads_neither_torch_nor_ray():
    code = "import sys, swarm.cli.main; sys.exit(bool({'torch', 'ray'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_the_panel_shows_progress_and_keeps_names_as_text():
    summary = TerminalSummary()
    worker = {"worker": "w", "state": "active", "host": "[red]\x1b[2J", "pid": 1, "device": "cpu", "reason": ""}
    summary.add({"event": "plan", "steps": 10})
    summary.add({"event": "worker", "blocks": [[0, 19]], **worker})
    summary.add({"event": "step", "step": 4, "loss": 2.5, "tokens": 3000, "seconds": 2.0})
    console = Console(width=100, color_system=None)
    with console.capture() as captured:
        console.print(summary.panel())
    for text in ("step 4/10", "1,500 tokens/s", "0:00:12 left", "loss 2.5000", "0-18", r"[red]\x1b[2J"):
        assert text in captured.get()


@pytest.mark.slow
def test_simulate_reports_and_plots(tmp_path):
    pytest.importorskip("matplotlib")
    result = swarm(
        "simulate", EXAMPLES / "trace.csv", "--step-tokens", 1 << 20, "--plot", tmp_path / "plot.png", "--json"
    )
    report = json.loads(result.stdout)
    assert report["preemptions"] == 4 and 0.5 < report["share_of_undisturbed"] < 1
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_the_demo_trains_exports_and_samples(tmp_path):
    pytest.importorskip("ray")
    short = ["steps=2", "batch_size=2", "microbatch_size=1", "optimizer.name=sgd"]
    result = subprocess.run(
        [sys.executable, EXAMPLES / "demo.py", *short], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert "done after step 2" in result.stdout and 'The "with" statement' in result.stdout
    loss = float(result.stdout.partition("step 1/2  loss ")[2].split()[0])
    assert 1 < loss < 4.5  # a pretrained model's; random weights give 10.8


def test_version_names_the_release_and_the_protocol():
    assert swarm("--version").stdout == f"swarm {version('swarm')} (protocol 1)\n"


def test_the_sdk_quiets_grpcs_own_log():
    code = "import os; os.environ.pop('GRPC_VERBOSITY', None); import swarm.wire; print(os.environ['GRPC_VERBOSITY'])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "ERROR\n"
