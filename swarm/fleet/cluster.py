"""Connecting to the Ray cluster that the command runs in, or starting a private one that talks only to loopback."""

import logging
import os
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from swarm.errors import InputError, describe
from swarm.fleet.private_cluster import ending_processes, scratch_folder, stop_signals_held

BOOTSTRAP = "ray_bootstrap_config.yaml"  # `ray up` leaves it in the head's home.
_OBJECT_STORE_BYTES = 80 << 20  # This is Ray's minimum. Tensors never pass through it.
# Workers need these for the hub and the store. They travel as an actor's arguments, which Ray does not log.
_FORWARDED = ("HF_TOKEN", "HF_ENDPOINT", "HF_HUB_OFFLINE", "AWS_", "FSSPEC_", "SWARM_ONEDNN", "SWARM_LOG_DIR")
FORWARD = "SWARM_FORWARD"  # This variable names further ones, with commas between.


@dataclass(frozen=True)
class RayCluster:
    """The Ray cluster that this process is connected to."""

    is_private: bool
    environment: dict[str, str]  # The variables that its workers get.


def quiet_environment(home: str) -> dict[str, str]:
    """Return the variables that keep a new Ray cluster from contacting other hosts and writing to the user's home.

    They must be set before Ray is imported. `home` is a scratch folder: Ray skips its probes of cloud metadata
    addresses only if it finds a cluster file in the home folder.
    """
    Path(home, BOOTSTRAP).write_text("{}")
    return {
        "HOME": home,
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "disabled",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this keeps Ray on 127.0.0.1.
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
    }


def _cluster_address() -> str:
    if address := os.environ.get("RAY_ADDRESS"):
        return address
    path = Path.home() / BOOTSTRAP
    is_on_head = path.exists() and path.read_bytes().strip() != b"{}"  # An empty one only keeps Ray from probing.
    return "auto" if is_on_head else "local"


def _end_private_cluster(scratch: str) -> None:
    import ray

    with stop_signals_held(), ending_processes(scratch):
        # Left to itself, Ray would wait a second for each process to answer a SIGTERM that it never gets.
        node = ray._private.worker._global_node
        ray._private.worker._global_node = None
        ray.shutdown()
        if node:
            node.kill_all_processes(check_alive=False, allow_graceful=False)


@contextmanager
def ray_cluster() -> Iterator[RayCluster]:
    address = _cluster_address()
    is_private = address == "local"
    if address.startswith(("http", "ray://")):
        raise InputError(
            f"RAY_ADDRESS={address}: run swarm on a node of that cluster, for example with `ray job submit`"
        )
    named = os.environ.get(FORWARD, "").split(",")
    environment = {name: value for name, value in os.environ.items() if name.startswith(_FORWARDED) or name in named}
    options: dict[str, object] = {"address": address, "log_to_driver": False, "logging_level": logging.ERROR}
    with ExitStack() as stack:
        if is_private:
            environment["HOME"] = str(Path.home())
            scratch = stack.enter_context(scratch_folder())
            os.environ.update(quiet_environment(scratch))
            # With no CPUs declared, Ray starts no idle processes, and any number of workers can share the cores.
            options |= {"num_cpus": 0, "resources": {"TPU": 0}, "include_dashboard": False, "_temp_dir": scratch}
            options["object_store_memory"] = _OBJECT_STORE_BYTES
        import ray

        # Ray's own handler would replace the command's, and end the cluster without the processes that are starting.
        ray._private.utils.set_sigterm_handler = lambda _handler: None
        if is_private:
            stack.callback(_end_private_cluster, scratch)
        else:
            stack.callback(ray.shutdown)
        try:
            with stop_signals_held() if is_private else nullcontext():
                ray.init(**options)
        except (OSError, ValueError, RuntimeError) as error:
            raise InputError(f"cannot use the Ray cluster at {address}: {describe(error)}") from None
        finally:
            if is_private:
                os.environ["HOME"] = environment["HOME"]
        yield RayCluster(is_private, environment)
