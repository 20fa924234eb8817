"""That the stand-in refuses and counts what it claims to, and that every GPU test passes on it."""

import os
import subprocess
import sys

import pytest
import torch

from tests.support import stand_in_cuda
from tests.support.stand_in_cuda.device import counting


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("with_triton", [False, True], ids=["pytorch", "triton"])
def test_the_gpu_tests_pass_on_the_stand_in(request, with_triton):
    stand_in_cuda.require(with_triton)
    selection = ["-m", "triton", "tests/gpu"] if with_triton else ["-m", "gpu"]
    command = [sys.executable, "-m", "pytest", *selection, "-q", "--no-skips", "-p", "no:cacheprovider"]
    environment = os.environ | stand_in_cuda.environment(with_triton)
    result = subprocess.run(command, cwd=request.config.rootpath, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-20_000:] + result.stderr[-2000:]
    skips = [line for line in result.stdout.splitlines() if line.startswith("SKIPPED")]
    assert all("Triton" in line or "fp8" in line for line in skips), skips  # Only those need a real card.


@pytest.mark.gpu
def test_what_a_gpu_refuses():
    values = torch.ones(3, device="cuda")
    with pytest.raises(RuntimeError, match="same device"):
        values + torch.ones(3)
    with pytest.raises(TypeError, match="numpy"):
        values.numpy()
    with pytest.raises(RuntimeError, match="generator"):
        torch.randn(2, device="cuda", generator=torch.Generator())
    assert (values + torch.tensor(2.0)).tolist() == [3, 3, 3]


@pytest.mark.gpu
def test_a_side_stream_copies_into_registered_memory():
    host = torch.zeros(1 << 16)
    assert not host.is_pinned() and host.pin_memory().is_pinned()
    torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(host.data_ptr(), host.nbytes, 0))
    assert host.is_pinned()
    values = torch.ones(len(host), device="cuda")
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        assert torch.cuda.current_stream() == side
        host.copy_(values, non_blocking=True)
        values.record_stream(side)
    side.record_event().synchronize()
    assert host.eq(1).all()
    torch.cuda.check_error(torch.cuda.cudart().cudaHostUnregister(host.data_ptr()))


@pytest.mark.gpu
@pytest.mark.stand_in
def test_each_kind_of_sync_is_counted_and_a_missing_one_shows():
    with counting() as counts:
        values = torch.ones(3).cuda() * 2
        on_host = values.to("cpu", non_blocking=True)
        assert on_host.isnan().all()
        torch.cuda.current_stream().record_event().synchronize()
        assert on_host.eq(2).all()
        values[0].item()
        torch.cuda.synchronize()
    kinds = ["launches", "uploads", "downloads", "blocking_uploads", "blocking_reads", "event_waits", "device_syncs"]
    assert {kind: counts[kind] for kind in kinds} == dict.fromkeys(kinds, 1)
