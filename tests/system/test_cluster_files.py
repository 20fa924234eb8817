"""The cluster files, where workers are put, preemption notices, and what travels with a job."""

import inspect
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from googleapiclient.discovery_cache import get_static_doc

pytest.importorskip("ray")

from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr
from ray.autoscaler._private.util import prepare_config, validate_config

from swarm.cli import job_bundle
from swarm.cli.main import drain
from swarm.coordinator.training.preflight import resolve_run
from swarm.errors import InputError
from swarm.fleet import preemption
from swarm.fleet.resources import assess
from swarm.settings import WorkerSettings, load_settings, parse_settings
from tests.support.cli import swarm, write_run_file
from tests.support.mock_cloud import Metadata
from tests.support.reference_trainer import make_settings, write_rows

ROOT = Path(__file__).parents[2]
HEAD = {"node:__internal_head__": 1}


def read(name):
    return list(yaml.safe_load_all((ROOT / "cluster" / name).read_text()))


@pytest.mark.parametrize("name", ["aws.yaml", "aws-multi-gpu.yaml", "gcp.yaml", "machines.yaml"])
def test_cluster_files_pass_rays_validation_and_install_the_checkout(name):
    config = prepare_config(read(name)[0])
    validate_config(config)
    assert all((ROOT / source).exists() for source in config["file_mounts"].values())
    for kind in ("head", "worker"):
        assert [command.split()[-1] for command in config[f"{kind}_setup_commands"]] == ["~/swarm/install.sh"]
    starts = " ".join(config["head_start_ray_commands"] + config["worker_start_ray_commands"])
    assert "0.0.0.0" not in starts and config["auth_mode"] == "token"
    assert (
        ("ray stop" in starts) == (f"SWARM_CLOUD={config['provider']['type']}" in starts) == (name != "machines.yaml")
    )
    with pytest.raises(Exception, match="max_wokers"):
        validate_config(config | {"max_wokers": 1})


@pytest.mark.parametrize(
    ("name", "access", "spot"),
    [
        ("aws.yaml", "IamInstanceProfile", "InstanceMarketOptions"),
        ("aws-multi-gpu.yaml", "IamInstanceProfile", "InstanceMarketOptions"),
        ("gcp.yaml", "serviceAccounts", "scheduling"),
    ],
)
def test_cloud_workers_are_spot_gpus_from_zero_with_access_to_the_bucket(name, access, spot):
    types = read(name)[0]["available_node_types"]
    assert spot not in types.pop("head")["node_config"] and len(types) > 1
    for kind in types.values():
        assert kind["min_workers"] == 0 and "spot" in str(kind["node_config"][spot]).lower()
        assert kind["node_config"][access] and kind["resources"]["GPU"]


def google_api(name):
    """Return the schemas of the version of a Google API that Ray and gcloud call, from Google's own client."""
    return json.loads(get_static_doc(name, "v1"))["schemas"]


def assert_fits(value, schema, schemas):
    schema = schemas[schema["$ref"]] if "$ref" in schema else schema
    kinds = {"object": dict, "array": list, "string": str, "integer": int, "boolean": bool}
    assert isinstance(value, kinds[schema["type"]])
    if "enum" in schema:
        assert value in schema["enum"]
    if isinstance(value, dict):
        for key, item in value.items():
            assert_fits(item, schema["properties"][key], schemas)


def test_gcp_workers_ask_for_a_notice_ahead_of_the_shutdown():
    schemas = google_api("compute")
    types = read("gcp.yaml")[0]["available_node_types"]
    del types["head"]
    for kind in types.values():
        scheduling = kind["node_config"]["scheduling"]
        assert_fits(scheduling, schemas["Scheduling"], schemas)
        assert int(scheduling["preemptionNoticeDuration"]["seconds"]) == 120


def test_a_spot_pod_on_gke_has_the_time_that_swarm_drain_waits():
    schemas = google_api("container")
    kubelet = read("gke-spot-pool.yaml")[0]["kubeletConfig"]
    assert_fits(kubelet, schemas["NodeKubeletConfig"], schemas)
    (job,) = (item["spec"] for item in read("kuberay.yaml") if item["kind"] == "RayJob")
    pod = job["rayClusterSpec"]["workerGroupSpecs"][0]["template"]["spec"]
    node_seconds = kubelet["shutdownGracePeriodSeconds"] - kubelet["shutdownGracePeriodCriticalPodsSeconds"]
    drain_seconds = inspect.signature(drain).parameters["seconds"].default
    assert drain_seconds <= min(node_seconds, pod["terminationGracePeriodSeconds"])


def test_the_image_looks_for_the_driver_where_gke_mounts_it():
    lines = re.findall(r"^ENV (.+)", (ROOT / "cluster/Dockerfile").read_text(), re.MULTILINE)
    variables = dict(setting.split("=") for line in lines for setting in line.split())
    assert "/usr/local/nvidia/lib64" in variables["LD_LIBRARY_PATH"].split(":")
    assert {"$PATH", "/usr/local/nvidia/bin"} <= set(variables["PATH"].split(":"))


def test_the_ray_job_is_one_that_the_autoscaler_and_swarm_accept():
    (job,) = (item["spec"] for item in read("kuberay.yaml") if item["kind"] == "RayJob")
    cluster = {"metadata": {"name": "swarm", "namespace": "default"}, "spec": job["rayClusterSpec"]}
    config = _derive_autoscaling_config_from_ray_cr(cluster)
    validate_config(config)
    assert config["available_node_types"]["gpu"]["resources"]["GPU"] == 1
    assert job["rayClusterSpec"]["authOptions"] == {"mode": "token"}
    assert load_settings(ROOT / "examples/cloud.yaml", job["entrypoint"].split()[3:]).device == "cuda"
    assert f"ray=={job['rayClusterSpec']['rayVersion']}" in (ROOT / "constraints.txt").read_text().split()


@pytest.mark.parametrize(
    ("nodes", "types", "hosts", "expected"),
    [
        ([HEAD | {"GPU": 2}], [], {}, (2, True, (), "", False, False)),
        ([HEAD | {"GPU": 2}, {"CPU": 4}], [], {}, (0, False, (), "0", True, False)),
        ([HEAD | {"GPU": 2}, {"GPU": 1}], [], {"on_head": True}, (3, True, (), "", True, False)),
        (
            [HEAD | {"CPU": 2}],
            [{"GPU": 1}, {"GPU": 1, "accelerator_type:T4": 1}],
            {},
            (0, True, ("T4",), "0", True, False),
        ),
        ([HEAD, {"GPU": 1, "accelerator_type:T4": 1}], [], {"device": "cpu"}, (0, False, (), "0", True, False)),
        ([HEAD], [], {"device": "cuda"}, (0, True, (), "", True, True)),
    ],
)
def test_workers_avoid_the_head_and_expect_the_gpus_that_may_come(nodes, types, hosts, expected):
    found = assess({str(id): node for id, node in enumerate(nodes)}, types, WorkerSettings(**hosts))
    assert tuple(vars(found).values())[:6] == expected


@pytest.mark.parametrize(("cloud", "marker"), [("aws", "latest/"), ("gcp", "computeMetadata/")])
def test_only_the_named_cloud_is_asked_for_notices(monkeypatch, cloud, marker):
    with Metadata() as metadata:
        monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", f"http://127.0.0.1:{metadata.server_port}/i-1")
        monkeypatch.setenv("GCE_METADATA_HOST", f"127.0.0.1:{metadata.server_port}/i-1")
        monkeypatch.delenv("SWARM_CLOUD", raising=False)
        assert preemption.notice_reader() is None
        monkeypatch.setenv("SWARM_CLOUD", cloud)
        pauses = []

        def pause(_):
            pauses.append(len(pauses) == 2 and metadata.preempted.add("i-1"))

        monkeypatch.setattr(preemption, "time", type("Clock", (), {"sleep": pause}))
        preemption.await_notice(preemption.notice_reader())
    assert len(pauses) == 3 and all(item.startswith(marker) for item in metadata.asked)


def test_a_shipped_run_is_the_same_run(tmp_path, monkeypatch):
    settings = make_settings(tmp_path / "here", eval={"path": "held out.jsonl"}, memory="1GiB")
    monkeypatch.chdir(tmp_path / "here")
    Path("data/b").mkdir(parents=True)
    for seed, name in enumerate(["data/z.jsonl", "data/b/[x].jsonl", "held out.jsonl"]):
        write_rows(name, seed=seed)
    settings["data"]["path"] = ["data", "data/z.jsonl", str(Path("rows.jsonl").absolute())]
    runs = [resolve_run(parse_settings(settings), print)]
    (tmp_path / "job").mkdir()
    job_bundle.pack(parse_settings(settings), tmp_path / "job", print)
    monkeypatch.chdir(tmp_path / "job")
    (tmp_path / "here").rename(tmp_path / "gone")
    runs.append(resolve_run(load_settings(job_bundle.RUN_FILE), print))
    assert runs[0].record.identity == runs[1].record.identity and runs[1].settings.memory == 1 << 30
    assert runs[0].held_out.targets == runs[1].held_out.targets


def test_large_data_is_refused_unless_it_may_be_on_the_cluster(tmp_path, monkeypatch):
    settings = make_settings(tmp_path, model="org/name")
    notices = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(job_bundle, "MAX_BYTES", 100)
    paths = [settings["data"]["path"], "/mnt/only/there/*.parquet", "s3://bucket/data"]
    job_bundle.pack(parse_settings(settings | {"data": {"path": paths}}), tmp_path, notices.append)
    assert load_settings(job_bundle.RUN_FILE).data.path == paths and "must be on the cluster" in notices[0]
    for path, message in (("rows.jsonl", "put it in a bucket"), ("typo.jsonl", "no such file")):
        with pytest.raises(InputError, match=message):
            job_bundle.pack(parse_settings(settings | {"data": {"path": path}}), tmp_path, print)


@pytest.mark.parametrize(
    ("options", "message"),
    [(["--address", "head:6379"], "takes the URL"), (["--env", "NO_SUCH_VARIABLE=3"], "NO_SUCH_VARIABLE is not")],
)
def test_submit_refuses_bad_options(tmp_path, options, message):
    result = swarm("submit", write_run_file(make_settings(tmp_path)), *options)
    assert result.returncode == 2 and message in result.stderr


@pytest.mark.slow
def test_a_git_url_installs_every_file_of_the_package(tmp_path):
    """`test_cloud.py` runs the main job from a wheel that was built the same way."""
    copy = tmp_path / "copy"
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost"]
    subprocess.run(["git", "init", "-q", copy], check=True)
    git += ["--git-dir", copy / ".git", "--work-tree", ROOT]
    subprocess.run([*git, "add", "swarm", "pyproject.toml", "README.md"], check=True, cwd=ROOT)
    subprocess.run([*git, "commit", "-qm", "copy"], check=True, cwd=ROOT)
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--no-compile", "--target", tmp_path / "site"]
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", *offline, f"git+{copy.as_uri()}"], check=True)

    def files(root):
        return {path.relative_to(root) for path in root.rglob("*.*") if path.suffix not in (".pyc", ".c")}

    assert files(tmp_path / "site/swarm") == files(ROOT / "swarm")
    assert os.access(tmp_path / "site/bin/swarm", os.X_OK)
