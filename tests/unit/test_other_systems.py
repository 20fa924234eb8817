"""What a volunteer on Windows or macOS meets, with those systems simulated."""

import platform
import shutil

import pytest
import torch

from swarm.cli import doctor
from swarm.cli.volunteer.worker_main import describe_machine
from swarm.errors import InputError
from swarm.worker.device import is_out_of_memory


@pytest.mark.parametrize(
    "text",
    [
        "DefaultCPUAllocator: not enough memory: you tried to allocate 8 bytes.",
        "bad allocation",
        "MPS backend out of memory (MPS allocated: 17.9 GiB, max allowed: 18.1 GiB).",
        "Invalid buffer size: 61.03 GiB",
        "Insufficient Memory (00000008:kIOGPUCommandBufferCallbackErrorOutOfMemory)",
    ],
)
def test_windows_and_apple_run_out_of_memory_in_their_own_words(text):
    assert is_out_of_memory(RuntimeError(text))


@pytest.mark.parametrize(("code", "expected"), [(1455, True), (8, True), (5, False)])
def test_windows_own_errors_are_told_by_their_code_in_any_language(code, expected):
    error = OSError("Die Auslagerungsdatei ist zu klein")
    error.winerror = code
    assert is_out_of_memory(error) == expected


@pytest.fixture
def join(monkeypatch):
    """Windows with an NVIDIA driver and the default PyTorch. The function returns what is said before the work."""
    monkeypatch.setattr(platform, "system", lambda: "Windows")
    monkeypatch.setattr(shutil, "which", lambda name: f"C:\\Windows\\System32\\{name}.exe")
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    return lambda device: describe_machine(device)["warnings"]


def test_join_says_first_that_the_gpu_is_not_lent(join):
    (notice,) = join(None)
    assert "only the CPU is lent" in notice
    assert "on Windows" in notice
    assert doctor._cuda().remedy in notice


def test_join_refuses_a_gpu_that_pytorch_cannot_use_and_says_why(join):
    with pytest.raises(InputError, match="PyTorch lacks CUDA"):
        join("cuda")


def test_join_is_silent_if_the_cpu_is_meant_or_is_all_there_is(join, monkeypatch):
    assert join("cpu") == []
    monkeypatch.setattr(shutil, "which", lambda name: None)
    assert join(None) == []
