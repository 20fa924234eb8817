"""`torch.cuda` for the stand-in. Kernels finish as they are launched, so streams and events have little to do."""

import os
import signal
import threading
import time
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch

from tests.support.stand_in_cuda import device, hooks
from tests.support.stand_in_cuda.device import properties

_NOT_REGISTERED = 713  # cudaErrorHostMemoryNotRegistered
_driver = SimpleNamespace(pid=None, synchronized_at=0.0)  # `pid` is the process that called the driver first.
_thread = threading.local()


def _call_driver(*_):
    if _driver.pid is None:
        _driver.pid = os.getpid()
    if _driver.pid != os.getpid():
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")


def _is_available():
    if _driver.pid is None and os.environ.get("PYTORCH_NVML_BASED_CUDA_CHECK") != "1":
        _call_driver()
    return True


def _properties(device=None):
    _call_driver()
    return properties


class Event:
    def __init__(self, enable_timing=False, blocking=False, interprocess=False, external=False):
        self._has_timing = enable_timing
        self._recorded_at = None
        self._is_known_done = False

    def record(self, stream=None):
        self._recorded_at = time.perf_counter()
        self._is_known_done = False

    def query(self):
        device.finish_downloads()
        self._is_known_done = True
        return True

    def synchronize(self):
        device.sync("event_waits")
        self._is_known_done = True

    def wait(self, stream=None):
        """The stream waits, and the host does not."""

    def elapsed_time(self, end):
        if not (self._has_timing and end._has_timing):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if self._recorded_at is None or end._recorded_at is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        if not end._is_known_done and end._recorded_at > _driver.synchronized_at:
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        return 1000 * (end._recorded_at - self._recorded_at)


def _synchronize(kind):
    device.sync(kind)
    _driver.synchronized_at = time.perf_counter()


class Stream:
    def __init__(self, device=None, priority=0):
        self.device = torch.device("cuda", 0)
        self.cuda_stream = id(self)

    def __enter__(self):
        _stream_stack().append(self)
        return self

    def __exit__(self, *_):
        _stream_stack().pop()

    def record_event(self, event=None):
        recorded = event or Event()
        recorded.record(self)
        return recorded

    def wait_event(self, event):
        event.wait(self)

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())

    def query(self):
        return self.record_event().query()

    def synchronize(self):
        _synchronize("stream_syncs")

    def is_capturing(self):
        return device.captured_kernels() is not None


_DEFAULT_STREAM = Stream()


def _stream_stack():
    return vars(_thread).setdefault("streams", [_DEFAULT_STREAM])


def _set_stream(stream):
    _stream_stack()[-1] = stream


def _resize_storage(storage, size, resize_on_host=torch.UntypedStorage.resize_):
    """Only a storage's freeing and its allocation anew are stood in for, so no value is carried over."""
    if storage.device.type != "cuda":
        return resize_on_host(storage, size)
    assert not (size and storage.nbytes())
    storage._swap_data_ptr_(torch.empty(size, dtype=torch.uint8, device="cuda").untyped_storage())
    return storage


def _record_stream(tensor, stream):
    if not tensor.is_cuda:
        raise NotImplementedError("Could not run 'aten::record_stream' with arguments from the 'CPU' backend.")


class Graph:
    """Replays the captured kernels on the same memory, with none of the Python that launched them."""

    def __init__(self):
        self.kernels = []

    def replay(self):
        device.count("graph_replays")
        with torch.inference_mode():
            for repeat in self.kernels:
                repeat()


@contextmanager
def _capture(cuda_graph, pool=None, stream=None, capture_error_mode="global"):
    _synchronize("device_syncs")
    with device.capturing(cuda_graph.kernels):
        yield


class _Cudart:
    cudaError = SimpleNamespace(success=0)

    def cudaHostRegister(self, address, size, flags):
        hooks.pin(address, size)
        return 0

    def cudaHostUnregister(self, address):
        return 0 if hooks.unpin(address) else _NOT_REGISTERED


def _check_error(code):
    if code:
        raise RuntimeError(f"CUDA error {code}")


def _set_memory_fraction(fraction, device=None):
    if not isinstance(fraction, float) or not 0 <= fraction <= 1:
        raise ValueError(f"Invalid fraction value: {fraction}")
    properties.memory_fraction = fraction


def _is_bf16_supported(including_emulation=True):
    return including_emulation or _properties().major >= 8


def install():
    # Each name needs a function object of its own, or importing dynamo fails.
    replacements = {
        "_lazy_init": _call_driver,
        "init": lambda: _call_driver(),
        "is_available": _is_available,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "set_device": lambda device: _call_driver(),
        "device": lambda device: nullcontext(),
        "get_device_properties": _properties,
        "get_device_name": lambda device=None: _properties().name,
        "get_device_capability": lambda device=None: (_properties().major, properties.minor),
        "is_bf16_supported": _is_bf16_supported,
        "mem_get_info": lambda device=None: (_properties().total_memory, properties.total_memory),
        "set_per_process_memory_fraction": _set_memory_fraction,
        "memory_allocated": lambda device=None: 0,
        "memory_reserved": lambda device=None: 0,
        "max_memory_allocated": lambda device=None: 0,
        "reset_peak_memory_stats": lambda device=None: None,
        "empty_cache": lambda: None,
        "manual_seed": lambda seed: torch.default_generator.manual_seed(seed),
        "manual_seed_all": lambda seed: None,
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "set_rng_state": lambda state, device=None: torch.set_rng_state(state),
        "synchronize": lambda device=None: _synchronize("device_syncs"),
        "get_sync_debug_mode": lambda: properties.sync_debug_mode,
        "set_sync_debug_mode": lambda mode: setattr(properties, "sync_debug_mode", mode),
        "Event": Event,
        "Stream": Stream,
        "stream": lambda stream: stream or nullcontext(),
        "set_stream": _set_stream,
        "current_stream": lambda device=None: _stream_stack()[-1],
        "default_stream": lambda device=None: _DEFAULT_STREAM,
        "is_current_stream_capturing": lambda: _DEFAULT_STREAM.is_capturing(),
        "CUDAGraph": Graph,
        "graph": _capture,
        "graph_pool_handle": lambda: (0, 1),
        "cudart": lambda: _Cudart(),
        "check_error": _check_error,
    }
    vars(torch.cuda).update(replacements)
    torch.accelerator.current_stream = lambda device=None: _stream_stack()[-1]
    torch.accelerator.synchronize = lambda device=None: _synchronize("device_syncs")
    torch.Tensor.record_stream = _record_stream
    torch.UntypedStorage.resize_ = _resize_storage
    if threading.current_thread() is threading.main_thread():  # With this a test breaks another process's device.
        signal.signal(signal.SIGUSR1, lambda *_: setattr(properties, "sticky_error", "uncorrectable ECC error"))
