import gc
import os
import shutil
import signal
import tempfile
import uuid

# transformers asks whether CUDA is there as it is imported. Asking the driver would break every process forked later.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
os.environ["USE_HUB_KERNELS"] = "0"  # On a GPU, a reference model would download kernels.

import pytest
import torch
import transformers

from swarm.data import corpus, shuffling
from swarm.model.kernels import cpu
from tests.support import stand_in_cuda

pytest_plugins = ["pytester", "tests.support.no_skips"]

_state = tempfile.TemporaryDirectory(prefix="swarm-state")
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["XDG_STATE_HOME"] = _state.name
os.environ["SWARM_CACHE"] = _state.name
os.environ.pop("SWARM_INVITE", None)
os.environ.pop("RAY_ADDRESS", None)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it, and so would its commands
gc.freeze()
torch.set_num_threads(1)
transformers.logging.disable_progress_bar()
pytest.register_assert_rewrite(
    "tests.support.reference_trainer",
    "tests.support.fault_scenario",
    "tests.support.training_swarm",
    "tests.support.cli",
    "tests.support.serving_swarm",
)


def pytest_collection_modifyitems(config, items):
    """Without a GPU, tests/gpu/test_stand_in.py runs the GPU tests. With one, those of the stand-in cannot run."""
    if stand_in_cuda.has_triton():
        return
    if stand_in_cuda.is_active():
        marker = "triton"
    else:
        marker = "gpu" if stand_in_cuda.is_possible() else "stand_in"
    config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker(marker)])
    items[:] = [item for item in items if not item.get_closest_marker(marker)]
    items.sort(key=lambda item: "gpu_tests_pass_on_the_stand_in" not in item.name)  # The longest go first.


def pytest_runtest_setup(item):
    """Skip the tests that this machine lacks the hardware for. `--no-skips` allows no other skips."""
    from tests.support.no_skips import skip_for_hardware

    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        skip_for_hardware("a CUDA device")
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    build = parameters.get("kernels")
    if build in cpu.BUILDS and build not in cpu.supported_builds():
        skip_for_hardware(f"a processor with {build}")


@pytest.fixture(scope="session")
def s3_port(tmp_path_factory):
    if not shutil.which("weed"):
        pytest.skip("needs SeaweedFS: `weed` is not on PATH (`make test` installs it)")
    from tests.support.s3_server import seaweed

    with seaweed(tmp_path_factory.mktemp("seaweed")) as port:
        yield port


@pytest.fixture
def s3_proxy(s3_port, monkeypatch):
    """S3 clients, here and in workers, go through this."""
    from s3fs import S3FileSystem

    from tests.support.s3_server import environment
    from tests.support.tcp_proxy import Proxy

    proxy = Proxy(s3_port)
    for name, value in environment(proxy.port).items():
        monkeypatch.setenv(name, value)
    S3FileSystem.clear_instance_cache()
    yield proxy
    proxy.close()


@pytest.fixture
def s3_url(s3_proxy):
    return f"s3://swarm/{uuid.uuid4().hex}"


@pytest.fixture
def large(monkeypatch):
    """Makes every corpus count as one too large to check whole or to shuffle uniformly."""
    monkeypatch.setattr(shuffling, "SMALL_STORED_BYTES", 0)
    monkeypatch.setattr(shuffling, "_MIN_RANGE_BYTES", 700)
    monkeypatch.setattr(corpus, "MIN_WINDOW", 2000)
    monkeypatch.setattr(corpus, "_WINDOW_PER_TOKEN", 0)
    monkeypatch.setattr(corpus, "SAMPLE_WEIGHT", 1)
