"""`swarm doctor`: checks of this machine, each with a remedy. It uses no network."""

import functools
import json
import os
import platform
import shutil
import tempfile
from collections.abc import Callable, Iterator
from importlib import metadata
from pathlib import Path
from typing import Literal, NamedTuple

import platformdirs
import torch

from swarm.errors import describe
from swarm.logs import LOG_DIR, log_exception
from swarm.model.common import DTYPES
from swarm.model.ops import gpu_kernels
from swarm.model.training.profiler import peak_flops
from swarm.storage.download_cache import default_folder
from swarm.worker import host_memory
from swarm.worker.device import Device, find_device, find_unused_gpu
from swarm.worker.device_check import decoding_error, kernel_failures, training_error

_GIB = 1 << 30
_SHARED_MEMORY = Path("/dev/shm")
_MIN_SHARED_BYTES = _GIB
_MIN_DISK_BYTES = 20 * _GIB
_TOLERANCES = {"fp32": 1e-3, "fp16": 0.02, "bf16": 0.05}
_DEVICE_REMEDY = "update the driver and PyTorch; if it still fails, send us this output"


class Finding(NamedTuple):
    """The result of one check. Only `failed` keeps swarm from working."""

    status: Literal["ok", "warning", "failed"]
    text: str
    remedy: str = ""


def _versions() -> Finding:
    packages = [f"{name} {metadata.version(name)}" for name in ("torch", "transformers", "torchao", "grpcio")]
    return Finding("ok", ", ".join([f"Python {platform.python_version()} on {platform.system()}", *packages]))


def _ray() -> Finding:
    try:
        return Finding("ok", metadata.version("ray"))
    except metadata.PackageNotFoundError:
        return Finding("warning", "not installed, so only swarm join can run workers", "pip install 'ray[default]'")


def _cuda() -> Finding:
    if torch.cuda.is_available():
        return Finding("ok", f"{torch.cuda.device_count()} GPU(s), CUDA {torch.version.cuda}")
    if unused := find_unused_gpu():
        return Finding("warning", unused.cause, unused.remedy)
    return Finding("ok", "no NVIDIA driver")


def _features(device: Device) -> Finding:
    features = [device.name, f"{device.memory / _GIB:.1f} GiB usable"]
    if device.torch.type == "cuda":
        major, minor = torch.cuda.get_device_capability(device.torch)
        features.append(f"compute capability {major}.{minor}")
        features.append("no bf16" if "bf16" in device.lacks else "bf16")
        features.append("fp8" if device.has_fp8 else "no fp8")
    return Finding("ok", ", ".join(features))


def _speed(device: Device) -> Finding:
    return Finding("ok", f"{peak_flops(device.torch, device.precision) / 1e12:.3g} TFLOP/s in {device.precision}")


def _parity(measure_error: Callable[[torch.device, str], float], device: Device) -> Finding:
    error = measure_error(device.torch, device.precision)
    text = f"in {device.precision}, within {error:.1e} of transformers on the CPU"
    if error <= _TOLERANCES[device.precision]:
        return Finding("ok", text)
    return Finding("failed", f"in {device.precision}, off by {error:.1e} from transformers on the CPU", _DEVICE_REMEDY)


def _kernels(device: Device) -> Finding:
    if obstacle := gpu_kernels.obstacle(device.torch, DTYPES[device.precision]):
        remedy = "the kernels need Triton, a C compiler and a card of compute capability 7.5 or more"
        return Finding("warning", f"serving runs in plain PyTorch, which is slower: {obstacle}", remedy)
    failures = kernel_failures(device.torch, device.precision)
    if failed := [f"{name} ({failure})" for name, failure in failures.items() if failure]:
        return Finding("warning", f"these run in plain PyTorch, which is slower: {', '.join(failed)}", _DEVICE_REMEDY)
    return Finding("ok", f"in {device.precision}, equal to PyTorch: {', '.join(failures)}")


def _nccl() -> Finding:
    if not torch.cuda.is_available():
        return Finding("ok", "not needed without a GPU")
    if torch.distributed.is_available() and torch.distributed.is_nccl_available():
        return Finding("ok", ".".join(map(str, torch.cuda.nccl.version())))
    return Finding("warning", "missing, so GPUs exchange tensors through the host", "use PyTorch's build for Linux")


def _compiler() -> Finding:
    from torch.utils._triton import has_triton

    compiler = shutil.which(os.environ.get("CC", "gcc")) or shutil.which("clang")
    if not compiler:
        return Finding("warning", "no C compiler, so nothing can be compiled", "install gcc")
    if not torch.cuda.is_available():
        return Finding("ok", Path(compiler).name)
    if not has_triton():
        return Finding("warning", "no usable Triton, so blocks run uncompiled", "install PyTorch's CUDA build")
    return Finding("ok", f"{Path(compiler).name} and Triton")


def _host_memory() -> Finding:
    available = host_memory.available_bytes()
    return Finding("ok", f"{available / _GIB:.1f} of {host_memory.total_bytes() / _GIB:.1f} GiB available")


def _shared_memory() -> Finding:
    if not _SHARED_MEMORY.is_dir():
        return Finding("ok", f"this system has no {_SHARED_MEMORY}")
    free = shutil.disk_usage(_SHARED_MEMORY).free
    text = f"{free / _GIB:.2f} GiB free in {_SHARED_MEMORY}"
    if free < _MIN_SHARED_BYTES:
        return Finding("warning", text, "give the container more, as with docker run --shm-size 8g")
    return Finding("ok", text)


def _folder(path: Path, variable: str, min_bytes: int) -> Finding:
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        return Finding("failed", f"cannot write to {path}: {describe(error)}", f"set {variable} to another folder")
    free = shutil.disk_usage(path).free
    text = f"{free / _GIB:.1f} GiB free in {path}"
    if free < min_bytes:
        return Finding("warning", text, f"free some, or set {variable} to a folder on a larger disk")
    return Finding("ok", text)


def _device_names() -> list[str]:
    if torch.cuda.is_available():
        return [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    return ["mps"] if torch.backends.mps.is_available() else ["cpu"]


def _device_checks(name: str) -> Iterator[tuple[str, Callable[[], Finding]]]:
    device = functools.cache(lambda: find_device(kind=name))
    yield name, lambda: _features(device())
    yield f"{name} matmul", lambda: _speed(device())
    yield f"{name} training", lambda: _parity(training_error, device())
    yield f"{name} decoding", lambda: _parity(decoding_error, device())
    if name.startswith("cuda"):
        yield f"{name} kernels", lambda: _kernels(device())


def _checks() -> Iterator[tuple[str, Callable[[], Finding]]]:
    yield "versions", _versions
    yield "Ray", _ray
    yield "CUDA", _cuda
    for name in _device_names():
        yield from _device_checks(name)
    yield "NCCL", _nccl
    yield "compiler", _compiler
    yield "host memory", _host_memory
    yield "shared memory", _shared_memory
    yield "disk", lambda: _folder(default_folder(), "SWARM_CACHE", _MIN_DISK_BYTES)
    log_folder = Path(os.environ.get(LOG_DIR) or platformdirs.user_log_path("swarm")).expanduser()
    yield "log folder", lambda: _folder(log_folder, LOG_DIR, 0)


def _line(name: str, finding: Finding) -> str:
    line = f"{finding.status:<8} {name:<16} {finding.text}"
    return f"{line}; {finding.remedy}" if finding.remedy else line


def doctor(as_json: bool) -> int:
    """Print each check as it ends, and return the exit status."""
    status = 0
    for name, check in _checks():
        try:
            finding = check()
        except Exception as error:
            finding = Finding("failed", log_exception(error, f"checking {name}"), _DEVICE_REMEDY)
        print(json.dumps({"check": name, **finding._asdict()}) if as_json else _line(name, finding), flush=True)
        if finding.status == "failed":
            status = 1
    return status
