"""A stand-in CUDA device for the CPU build of PyTorch: `python -m tests.support.stand_in_cuda [--triton] COMMAND...`.

Its tensors are labelled `cuda:0` and lie in host memory, and its kernels run on the CPU. It refuses what a GPU
refuses, and counts launches, copies and syncs. It has no real rounding, kernel choice, concurrency or memory limit, so
nothing measured on it is a GPU result. This module imports no torch.
"""

import fcntl
import hashlib
import importlib.metadata
import importlib.util
import os
import subprocess
from pathlib import Path

LIBRARY = "SWARM_STAND_IN_CUDA"  # This variable has the path of the compiled hooks wherever the stand-in is on.
_HERE = Path(__file__).parent
_ROOT = _HERE.parents[2]
# `make test` installs Triton here. In the environment itself, PyTorch would import it in every process.
TRITON = _ROOT / ".tools/triton"


def is_active():
    return LIBRARY in os.environ


def has_triton():
    return is_active() and os.environ.get("TRITON_INTERPRET") == "1"


def is_possible():
    """A build of PyTorch with CUDA has kernels and hooks of its own under that name."""
    return not (_torch_folder() / "lib/libtorch_cuda.so").exists() and (_torch_folder() / "lib/libc10.so").exists()


def require(with_triton=False):
    """Skip the current test unless it can start a process on the stand-in."""
    import pytest

    from tests.support.no_skips import skip_for_hardware

    if not is_possible():
        skip_for_hardware("a machine with no GPU, and the CPU build of PyTorch for Linux")
    if with_triton and not TRITON.exists():
        pytest.skip("needs Triton in .tools (`make test` installs it)")


def _torch_folder():
    return Path(importlib.util.find_spec("torch").origin).parent


def _compiled_hooks():
    source = _HERE / "hooks.cpp"
    torch = _torch_folder()
    key = hashlib.sha256(source.read_bytes() + f"{torch}{importlib.metadata.version('torch')}".encode()).hexdigest()
    library = _ROOT / ".tools/stand-in-cuda" / f"{key[:16]}.so"
    library.parent.mkdir(parents=True, exist_ok=True)
    with library.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            partial = library.with_suffix(".partial")
            compiling = ["c++", "-std=c++20", "-shared", "-fPIC", f"-I{torch}/include", source, "-o", partial]
            linking = [f"-L{torch}/lib", "-lc10", "-ltorch_cpu", f"-Wl,-rpath,{torch}/lib"]
            subprocess.run([*compiling, *linking], check=True)
            partial.rename(library)
    return library


def environment(with_triton=False):
    """Return the variables under which every Python process gets the stand-in when it imports torch.

    Triton's interpreter is slow, so the stand-in is a GPU without Triton unless that is asked for.
    """
    paths = [_HERE / "startup", _ROOT, with_triton and TRITON, os.environ.get("PYTHONPATH")]
    variables = {LIBRARY: str(_compiled_hooks()), "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path)}
    return variables | ({"TRITON_INTERPRET": "1"} if with_triton else {})
