"""`make gpu`: the doctor, the GPU tests and the GPU benchmarks in under ten minutes, and one report of them.

It needs no Ray and no network. python -m benchmarks.gpu [--output FILE] [--only PART ...]
"""

import argparse
import contextlib
import getpass
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support import stand_in_cuda

ROOT = Path(__file__).parents[1]
TOTAL_SECONDS = 570
MAX_OUTPUT = 30_000
SECRET_NAME = re.compile("TOKEN|SECRET|PASSWORD|KEY|INVITE|OPERATOR")
DEVICE_NAME = "import torch; print(torch.cuda.get_device_name(0) if torch.cuda.is_available() else '')"


def parts():
    """Return each part's arguments to Python, and the most seconds that it may take."""
    # Collecting other files would import packages that only they need.
    files = [path for path in sorted(ROOT.glob("tests/*/test_*.py")) if "pytest.mark.gpu" in path.read_text()]
    processes = min(4, max(1, (os.cpu_count() or 1) // 4))
    tests = ["-m", "pytest", "-m", "gpu", "-q", "--tb=short", "-p", "no:cacheprovider", "-n", str(processes), *files]
    speed = ["-m", "benchmarks.gpu_speed"]
    return {
        "doctor": (["-m", "swarm", "doctor"], 90),
        "tests": (tests, 300),
        "pytorch": ([*speed, "pytorch"], 90),
        "one-worker": ([*speed, "one-worker"], 150),
        "kernels": (["-m", "benchmarks.gpu_kernels"], 120),
        "decoding": ([*speed, "decoding"], 120),
        "two-workers": ([*speed, "two-workers"], 120),
    }


def without_private(text):
    """Take out secrets, invites, and the names of the user's folders, account and machine."""
    for name, value in os.environ.items():
        if SECRET_NAME.search(name) and len(value) >= 8:
            text = text.replace(value, "<secret>")
    text = re.sub(r"(?=[\w-]*[A-Z])[\w-]{80,}", "<secret>", text)
    for path, shown in ((sys.prefix, "<python>"), (str(ROOT), "."), (str(Path.home()), "~")):
        if len(path) > 1:
            text = text.replace(path, shown)
    text = re.sub(rf"\b{re.escape(socket.gethostname())}\b", "<host>", text)
    with contextlib.suppress(KeyError, OSError):  # A container's user may have no name.
        text = re.sub(rf"\b{re.escape(getpass.getuser())}\b", "<user>", text)
    return text


def run(arguments, seconds):
    """Return the outcome and the output of a Python process. Whatever it started ends with it."""
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "PYTHONUNBUFFERED": "1"}
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        streams = {"stdout": output, "stderr": subprocess.STDOUT}
        process = subprocess.Popen([sys.executable, *arguments], cwd=ROOT, env=environment, process_group=0, **streams)
        try:
            outcome = "failed" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            outcome = "out of time"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        output.seek(0)
        return outcome, without_private(output.read())[-MAX_OUTPUT:].strip()


def title():
    if stand_in_cuda.is_active():
        return "# swarm on the stand-in device: NOT A GPU RESULT"
    found = subprocess.run([sys.executable, "-c", DEVICE_NAME], stdout=subprocess.PIPE, text=True)
    if not found.stdout.strip():
        sys.exit("PyTorch finds no CUDA GPU, so there is nothing to report; `swarm doctor` says why")
    return f"# swarm on a GPU: {found.stdout.strip()}"


def main():
    deadline = time.monotonic() + TOTAL_SECONDS
    known = parts()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("runs/gpu-report.md"))
    parser.add_argument("--only", nargs="+", choices=known, default=list(known))
    options = parser.parse_args()
    sections = [title()]
    options.output.parent.mkdir(parents=True, exist_ok=True)
    outcomes = set()
    for name in options.only:
        arguments, limit = known[name]
        start = time.monotonic()
        outcome, output = run(arguments, min(limit, deadline - start))
        outcomes.add(outcome)
        sections.append(f"## {name}: {outcome} ({time.monotonic() - start:.0f} s)\n\n```\n{output}\n```")
        print(sections[-1], flush=True)
        options.output.write_text("\n\n".join(sections) + "\n")
    print(f"{sections[0]}\nThe report is in {options.output}.")
    sys.exit(0 if outcomes == {"passed"} else 1)


if __name__ == "__main__":
    main()
