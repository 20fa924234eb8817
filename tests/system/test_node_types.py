"""Which nodes Ray buys for a fleet: its scheduler on our cluster files, and its whole autoscaler on a mock cloud."""

import json
import os
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest
import yaml

pytest.importorskip("ray")

from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr
from ray.autoscaler.v2.instance_manager.config import AutoscalingConfig
from ray.autoscaler.v2.scheduler import ResourceDemandScheduler, SchedulingRequest
from ray.core.generated.autoscaler_pb2 import ResourceRequestByCount
from ray.core.generated.common_pb2 import LABEL_OPERATOR_IN, LABEL_OPERATOR_NOT_IN

from swarm.errors import SwarmError
from swarm.fleet import resources
from swarm.fleet.node_selection import GPU_TYPE, NODE_ID, NODE_TYPE, NodeSelector
from tests.support.mock_cloud import mock_cloud
from tests.support.training_swarm import Events, eventually

ROOT = Path(__file__).parents[2]
T4_NODE = {NODE_ID: "1", NODE_TYPE: "gpu", GPU_TYPE: "T4"}


def read(name):
    return list(yaml.safe_load_all((ROOT / "cluster" / name).read_text()))


def kuberay(**gpus):
    """Return what the autoscaler makes of our RayJob, with a further labelled group for each argument."""
    (spec,) = (item["spec"]["rayClusterSpec"] for item in read("kuberay.yaml") if item["kind"] == "RayJob")
    groups = spec["workerGroupSpecs"]
    groups += [groups[0] | {"groupName": name, "labels": {GPU_TYPE: gpu}} for name, gpu in gpus.items()]
    return _derive_autoscaling_config_from_ray_cr({"metadata": {"name": "swarm", "namespace": "default"}, "spec": spec})


@pytest.fixture
def selector_for(monkeypatch):
    """The function returns the selector that a fleet would have on an empty cluster, and what it says."""

    def make(config, precision="bf16"):
        monkeypatch.setattr(resources, "_node_types", lambda: config.get("available_node_types", {}))
        monkeypatch.setattr(resources, "node_labels", list)
        notices = []
        found = resources.ClusterResources(0, True, (), "", True, False)
        return resources.node_selector(found, precision, notices.append), notices

    return make


def launches(config, selector, workers=4, gpus=1, node_type=None):
    """Return how many nodes of each type Ray's scheduler launches for a fleet's actors."""
    demand = ResourceRequestByCount(count=workers, request={"resources_bundle": {"GPU": gpus}})
    for labels in selector.selectors(node_type):
        constraints = demand.request.label_selectors.add().label_constraints
        for key, condition in labels.items():
            operator = LABEL_OPERATOR_NOT_IN if condition.startswith("!") else LABEL_OPERATOR_IN
            values = condition.rpartition("(")[2].removesuffix(")").split(",")
            constraints.add(label_key=key, operator=operator, label_values=values)
    types = AutoscalingConfig(config, skip_content_hash=True).get_node_type_configs()
    request = SchedulingRequest(True, types, resource_requests=[demand])
    return {launch.instance_type: launch.count for launch in ResourceDemandScheduler().schedule(request).to_launch}


@pytest.mark.parametrize(
    ("name", "seconds_ago", "workers", "expected"),
    [
        ("gcp.yaml", {}, 4, {"l4": 4}),
        ("gcp.yaml", {"l4": 5}, 4, {"a100": 4}),
        ("gcp.yaml", {"l4": 5}, 6, {"a100": 4, "l4": 2}),
        ("gcp.yaml", {"l4": 700}, 4, {"l4": 4}),
        ("aws.yaml", {}, 4, {"l4": 4}),
        ("aws.yaml", {"l4": 5}, 4, {"a10g": 4}),
        ("aws.yaml", {"l4": 50, "a10g": 5}, 4, {"l40s": 4}),
        ("aws.yaml", {"l4": 5, "a10g": 50, "l40s": 20}, 4, {"a10g": 4}),
    ],
)
def test_types_are_bought_by_priority_and_the_last_to_sell_out_comes_last(
    selector_for, name, seconds_ago, workers, expected
):
    (config,) = read(name)
    selector, _ = selector_for(config)
    selector.note_failed_launches(seconds_ago)
    assert launches(config, selector, workers) == expected


@pytest.mark.parametrize(
    ("gpus", "node_type", "seconds_ago", "expected"),
    [
        (4, "l40s-4", {}, {"l40s-4": 2}),
        (8, None, {}, {"h100-8": 2}),
        (8, None, {"h100-8": 5}, {"a100-8": 2}),
        (4, "a100-8", {}, {"a100-8": 1}),
    ],
)
def test_a_group_has_a_node_bought_that_holds_it_whole(selector_for, gpus, node_type, seconds_ago, expected):
    (config,) = read("aws-multi-gpu.yaml")
    selector, _ = selector_for(config)
    selector.note_failed_launches(seconds_ago)
    assert launches(config, selector, 2, gpus, node_type) == expected


def test_a_sold_out_type_without_its_label_draws_one_warning(selector_for):
    (config,) = read("gcp.yaml")
    del config["available_node_types"]["l4"]["labels"][NODE_TYPE]
    selector, notices = selector_for(config)
    selector.note_failed_launches({"l4": 1})
    selector.note_failed_launches({"l4": 3})
    (notice,) = notices
    assert "give it the label ray.io/node-group: l4" in notice


def test_fp8_buys_no_ampere(selector_for):
    (config,) = read("aws.yaml")
    selector, _ = selector_for(config, "fp8")
    selector.note_failed_launches({"l4": 5})
    assert launches(config, selector) == {"l40s": 4}


def test_a_t4_that_the_file_names_only_as_a_resource_is_not_bought(selector_for):
    (config,) = read("aws.yaml")
    types = config["available_node_types"]
    types["t4"] = types["l4"] | {
        "priority": 9,
        "labels": {},
        "resources": {"CPU": 8, "GPU": 1, "accelerator_type:T4": 1},
    }
    assert launches(config, selector_for(config, "bf16")[0]) == {"l4": 4}
    assert launches(config, selector_for(config, "fp16")[0]) == {"t4": 4}


def test_a_labelled_t4_group_is_never_bought_for_bf16(selector_for):
    selector, _ = selector_for({})
    assert launches(kuberay(t4="T4"), selector, 20) == {"gpu": 16}


def test_an_unlabelled_group_is_bought_no_more_once_it_gives_a_t4(selector_for):
    selector, notices = selector_for({})
    assert launches(kuberay(), selector) == {"gpu": 4}
    selector.note_nodes([T4_NODE])
    assert launches(kuberay(), selector) == {}
    assert launches(kuberay(l4="L4"), selector) == {"l4": 4}
    assert "set precision: fp16" in notices[0]


def test_a_t4_that_was_there_before_rules_out_no_group():
    selector = NodeSelector("", "bf16", {}, [T4_NODE], print)
    selector.note_nodes([T4_NODE])
    assert launches(kuberay(), selector) == {"gpu": 4}


def test_the_wait_for_a_first_gpu_ends_and_withdraws_its_demand(monkeypatch):
    demands = set()
    monkeypatch.setattr(resources, "_nodes", lambda: {"head": {"GPU": 1}, "other": {"CPU": 1}})
    monkeypatch.setattr("ray.util.placement_group", lambda *_, **__: demands.add("gpu") or "gpu")
    monkeypatch.setattr("ray.util.remove_placement_group", demands.remove)
    with pytest.raises(SwarmError, match="no node with a GPU joined"):
        resources._await_gpus(1, "head", 0)
    assert not demands


@contextmanager
def idle_fleets(environment):
    """Yield a function that starts a fleet with some settings, and the events of all such fleets."""
    command = [sys.executable, "-m", "tests.support.idle_fleet"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    events = Events()
    with subprocess.Popen(command, env=os.environ | environment, **pipes) as process:

        def read_events():
            for line in process.stdout:
                if line.startswith("{"):
                    events.add(json.loads(line))
            events.close()

        reader = threading.Thread(target=read_events, daemon=True)
        reader.start()
        try:
            yield lambda **settings: print(json.dumps(settings), file=process.stdin, flush=True), events
        finally:
            process.kill()
            reader.join()


def labelled(name, priority, **node_config):
    return {"priority": priority, "labels": {NODE_TYPE: name, GPU_TYPE: name.upper()}, "node_config": node_config}


@pytest.mark.slow
def test_fleets_meet_a_pool_of_unlabelled_t4s_and_a_type_that_sells_out():
    options = {
        "gpu": {"priority": 3, "node_config": {"gpu": "T4"}},
        "l4": labelled("l4", 2, capacity=1),
        "a100": labelled("a100", 1),
    }
    types = {"head": {"CPU": 0}} | {name: {"CPU": 1, "GPU": 1} for name in options}
    with (
        mock_cloud(types, options, is_kuberay=True) as (instances, _, environment),
        idle_fleets(environment) as (start, events),
    ):

        def bought():
            return sorted(record["tags"]["ray-user-node-type"] for record in instances.workers().values())

        start(workers=1)
        events.wait("started")
        assert events.of("plan", precision="fp16")
        eventually(lambda: bought() == ["gpu"])

        start(workers=2, precision="bf16")
        events.wait("started", count=3)
        eventually(lambda: bought() == ["a100", "gpu", "l4"])
    assert events.said("gpu nodes have T4 GPUs, which lack bf16")
    assert events.said("did not launch a node of type l4")
    assert not events.of("died")
