"""The caller's side of the process that manages the workers, with a child whose fleets need no Ray."""

import threading
from contextlib import closing

import pytest

from swarm.errors import SwarmError
from swarm.fleet.driver_process import DriverProcess

SITE = """
import os, sys, time, types
print("Conda is active.\\nHave a nice day.", flush=True)

class Unreadable:
    def __reduce__(self):
        return int, ("no number",)

class RayFleets:
    connect = close = lambda self: None

    def usable_nodes(self, path, notify):
        notify("waiting for nodes")
        while not os.path.exists(path):
            time.sleep(0.01)
        return "nodes"

    def best_precision(self, ending, notify):
        return os._exit(3) if ending == "exit" else Unreadable()

sys.modules["swarm.fleet.source"] = types.SimpleNamespace(RayFleets=RayFleets)
"""


@pytest.mark.parametrize(("ending", "message"), [("exit", "ended with status 3"), ("reply", "cannot be used")])
def test_the_waiting_thread_gives_notices_and_no_call_hangs(tmp_path, monkeypatch, ending, message):
    (tmp_path / "sitecustomize.py").write_text(SITE)
    monkeypatch.syspath_prepend(tmp_path)
    notices = []

    def notify(text):
        notices.append((threading.get_ident(), text))
        (tmp_path / "seen").touch()

    with closing(DriverProcess()) as driver:
        assert driver.usable_nodes(str(tmp_path / "seen"), notify) == "nodes"
        assert notices == [(threading.get_ident(), "waiting for nodes")]
        for _ in range(2):
            with pytest.raises(SwarmError, match=message):
                driver.best_precision(ending, notify)
