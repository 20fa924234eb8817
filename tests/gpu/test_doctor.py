"""`swarm doctor`, and the report of `make gpu`."""

import json
import socket
import sys
from pathlib import Path

import pytest

from benchmarks import gpu
from swarm.cli import doctor
from swarm.model.layers.frozen_linear import FrozenLinear
from swarm.worker import device_check
from tests.support import stand_in_cuda
from tests.support.cli import forked


def findings(output):
    return {finding["check"]: finding for finding in map(json.loads, output.splitlines())}


@pytest.mark.slow
def test_a_failed_check_has_a_remedy_and_fails_the_command(tmp_path):
    (tmp_path / "file").touch()
    result = forked("doctor", "--json", SWARM_LOG_DIR=str(tmp_path / "file"))
    found = findings(result.stdout)
    assert result.returncode == 1 and [name for name in found if found[name]["status"] == "failed"] == ["log folder"]
    assert "SWARM_LOG_DIR" in found["log folder"]["remedy"]


@pytest.mark.gpu
def test_a_gpu_passes_unless_it_computes_wrongly(capsys, monkeypatch):
    assert doctor.doctor(as_json=True) == 0, capsys.readouterr().out
    assert "compute capability" in findings(capsys.readouterr().out)["cuda:0"]["text"]

    load = FrozenLinear.of
    trainable = device_check.trainable
    monkeypatch.setattr(FrozenLinear, "of", lambda weight, *rest: load(1.2 * weight, *rest))
    monkeypatch.setattr(device_check, "trainable", lambda weight, gradient: trainable(1.2 * weight, gradient))
    assert doctor.doctor(as_json=True) == 1
    found = findings(capsys.readouterr().out)
    assert "off by" in found["cuda:0 training"]["text"] and "off by" in found["cuda:0 decoding"]["text"]


@pytest.mark.gpu
@pytest.mark.stand_in
@pytest.mark.parametrize(
    ("obstacle", "failures", "status", "text"),
    [
        ("Triton is not installed", {}, "warning", "Triton is not installed"),
        ("", {"attention": "", "LoRA": "it is off"}, "warning", "slower: LoRA (it is off)"),
        ("", {"attention": "", "LoRA": ""}, "ok", "attention, LoRA"),
    ],
)
def test_the_doctor_names_what_runs_without_its_kernel(monkeypatch, obstacle, failures, status, text):
    monkeypatch.setattr(doctor.gpu_kernels, "obstacle", lambda *_: obstacle)
    monkeypatch.setattr(doctor, "kernel_failures", lambda *_: failures)
    finding = dict(doctor._device_checks("cuda:0"))["cuda:0 kernels"]()
    assert finding.status == status and text in finding.text


def test_the_report_hides_what_is_private(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_0123456789")
    private = ["hf_0123456789", "Ab3-" * 30, str(Path.home()), socket.gethostname(), sys.prefix]
    shown = gpu.without_private(" ".join([*private, "12 passed"]))
    assert shown == "<secret> <secret> ~ <host> <python> 12 passed"


def test_the_report_never_calls_the_stand_in_a_gpu(monkeypatch):
    monkeypatch.setenv(stand_in_cuda.LIBRARY, "on")
    assert "NOT A GPU RESULT" in gpu.title()


@pytest.mark.gpu
@pytest.mark.stand_in
def test_the_benchmarks_run_and_give_no_figures_for_the_stand_in(tmp_path, monkeypatch, capsys):
    from benchmarks import gpu_kernels, gpu_speed

    for name in ("XDG_STATE_HOME", "SWARM_CACHE"):
        monkeypatch.setenv(name, str(tmp_path))  # This has them restored afterwards.
    monkeypatch.setenv("SWARM_KERNELS", "")
    monkeypatch.setattr(sys, "argv", ["gpu_speed", "pytorch", "two-workers", "decoding"])
    gpu_speed.main()
    gpu_kernels.main()
    output = capsys.readouterr().out
    assert output.count("the stand-in has no speed") == 8 + 17 and "tokens/s" not in output and " ms" not in output
