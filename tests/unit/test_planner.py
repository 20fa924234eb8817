"""The planner, on hardware that is only described."""

import json
import random
from collections import Counter
from pathlib import Path

import pytest
import torch

from swarm.cli.plan import plan
from swarm.cli.plan_options import describe_workers, settings_to_plan
from swarm.coordinator.training.planning import Planner
from swarm.coordinator.validation import validate_report
from swarm.errors import InputError
from swarm.model.meta_model import MetaModel
from swarm.model.training.profiler import estimate_costs, measure
from swarm.model.training.stage import StageOptions
from swarm.scheduling.decisions import SchedulerConfig, Send
from swarm.scheduling.training.cluster_state import ClusterState, Member, WorkerHistory
from swarm.scheduling.training.planning.replicas import WorkerSpec
from swarm.scheduling.training.scheduler import TrainingScheduler
from swarm.settings import parse_settings
from swarm.wire import swarm_pb2 as pb
from swarm.wire.frames import BadFrame
from tests.support.cli import forked, write_run_file
from tests.support.reference_trainer import assert_exact, make_settings
from tests.support.tiny_models import tiny_config
from tests.support.training_swarm import train

LLAMA_70B = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64}
LLAMA_1B = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_attention_heads": 32}


@pytest.fixture
def planned(tmp_path, capsys):
    def run(model, count, *overrides, **options):
        config = {"model_type": "llama", "num_key_value_heads": 8, "vocab_size": 128256} | model
        (tmp_path / "config.json").write_text(json.dumps(config))
        options = {"count": count, "memory": "24GB"} | options
        options = {name: value if isinstance(value, list) else [value] for name, value in options.items()}
        kinds = describe_workers(options.pop("count"), options)
        plan(settings_to_plan(str(tmp_path), overrides), kinds, as_json=True)
        return json.loads(capsys.readouterr().out)

    return run


def test_each_remedy_for_seventy_billion_parameters_on_forty_cards_fits(planned):
    with pytest.raises(InputError, match=r"hosts' memory each.*offload.optimizer=disk, or lora.r=8") as refusal:
        planned(LLAMA_70B, 40, link="500Mb/s")
    assert "microbatch_size=1" not in str(refusal.value)
    roomy = planned(LLAMA_70B, 40, host_memory="128GB")
    adapted = planned(LLAMA_70B, 40, "lora.r=8")
    assert (roomy["offload"], adapted["offload"]) == ("host", "none") and roomy["parameters"] == 70_553_706_496
    for report in (roomy, adapted, planned(LLAMA_70B, 40, "offload.optimizer=disk")):
        assert report["memory"] < 24e9 and sum(stage["workers"] for stage in report["stages"]) == 40
        assert [block for stage in report["stages"] for block in range(*stage["blocks"])] == list(range(80))


def test_an_update_in_the_backward_pass_fits_one_card_and_takes_no_replicas(planned):
    lean = "batch_size=2", "data.seq_len=512", "optimizer.name=adafactor", "offload.optimizer=none"
    with pytest.raises(InputError, match="does not fit"):
        planned(LLAMA_1B, 1, *lean, memory="12GB")
    report = planned(LLAMA_1B, 3, *lean, "optimizer.in_backward=true", "stages=1", memory="12GB")
    assert 4 < report["memory"] / report["parameters"] < 8 and report["replicas"] == [1]


def test_slow_links_call_for_stages_unless_reduces_are_rare(planned):
    cases = ["batch_size=256"], ["batch_size=16384"], ["batch_size=256", "local_steps.every=100"]
    often, large, local = (planned(LLAMA_1B, 8, *case, memory="80GB", link="500Mb/s") for case in cases)
    assert len(large["stages"]) == len(local["stages"]) == 1 < len(often["stages"])
    assert often["step"]["reducing"] < large["step"]["reducing"] / 2


def test_llama_8b_on_eight_h100s_survives_the_loss_of_a_worker(planned):
    llama = json.loads((Path(__file__).parents[2] / "examples/llama-8b/config.json").read_text())
    run = llama, 8, "batch_size=64", "data.seq_len=8192"
    h100 = {"memory": "80GB", "tflops": 340}
    in_a_node = planned(*run, **h100, workers_per_node=8, node_link="nvlink")
    assert in_a_node["redundancy"] == "worker" and min(in_a_node["replicas"]) >= 2
    assert in_a_node["links"] == [
        {"scope": "node", "transport": "nccl", "bytes_per_second": 150e9, "source": "described"}
    ]
    apart = planned(*run, **h100)
    assert apart["seconds"] > 1.5 * in_a_node["seconds"] and apart["links"][0]["source"] == "assumed"


def test_a_second_replica_is_taken_while_it_is_cheap(planned):
    seen = set()
    for rate in (2, 9, 14, 20, 40, 400):
        report = planned(LLAMA_1B, 2, "batch_size=64", "microbatch_size=1", memory="80GB", link=f"{rate}Gb/s")
        cost = report["seconds"] / min(other["seconds"] for other in report["alternatives"])
        assert cost <= 1.15
        seen.add((report["redundancy"], cost > 1.05))
    assert seen == {("none", False), ("node", True), ("node", False)}


def test_a_slow_link_is_not_reported_as_computing(planned):
    fast, slow = (planned(LLAMA_1B, 2, "stages=2", "microbatch_size=1", link=rate) for rate in ("100Gb/s", "50Mb/s"))
    assert slow["step"]["computing"] == fast["step"]["computing"] and not fast["step"]["sending activations"]
    assert "most of it sending activations" in slow["reason"]


def test_a_snapshot_counts_in_the_hosts_memory_but_rules_nothing_out(planned):
    one, two = (planned(LLAMA_1B, count, "stages=1", memory="80GB", host_memory="1GB") for count in (1, 2))
    assert one["host_memory"] == 12 * one["parameters"] == 2 * two["host_memory"]


@pytest.mark.parametrize(
    "change", [{"size": 0}, {"seconds": 0}, {"seconds": float("nan")}, {"round_trip": -1}, {"transport": "a\nb"}]
)
def test_a_malformed_link_measurement_is_refused(change):
    sound = {"transport": "grpc", "size": 4096, "seconds": 0.1, "round_trip": 0.01}
    validate_report(pb.LinkMeasured(**sound), 4)
    with pytest.raises(BadFrame):
        validate_report(pb.LinkMeasured(**sound | change), 4)


def test_a_worker_with_a_small_host_is_left_idle(planned):
    report = planned(LLAMA_1B, [4, 1], "offload.optimizer=host", "stages=2", host_memory=["128GB", "8GB"])
    assert report["idle_workers"] == 1


def test_shards_are_sized_for_the_workers_that_can_hold_them(planned):
    options = LLAMA_1B, [2, 6], "optimizer.shard=true", "stages=1", "offload.optimizer=none"
    with pytest.raises(InputError, match="does not fit"):
        planned(*options, memory=["31GB", "2GB"])
    assert planned(*options, memory="31GB")["replicas"] == [8]


def test_blocks_are_recomputed_only_when_activations_do_not_fit(planned):
    short, long = (
        planned(LLAMA_1B | {"max_position_embeddings": 32768}, 1, "lora=true", f"data.seq_len={n}")
        for n in (512, 32768)
    )
    assert not short["recompute"] and short["microbatch_size"] > 1
    assert long["recompute"] and long["memory"] < 24e9


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gpt_neox"])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_estimated_activations_are_near_those_measured(family, precision):
    config = tiny_config(family, hidden_size=64, intermediate_size=192)
    options = StageOptions(precision)
    measured = measure(config, 16, 64, torch.device("cpu"), options, runs=1).block_activation_bytes[1] / 16
    assert 0.8 < estimate_costs(MetaModel(config), 64, options, 1e12).block_activation_bytes[1] / measured < 1.4


def random_machines(rng, costs):
    """Workers of unlike speeds, sizes, links and nodes. The first is large enough for the whole model."""
    machines = []
    for number in range(rng.randint(2, 12)):
        slowdown = rng.uniform(1, 4)
        profile = costs._asdict() | {"block_seconds": [slowdown * seconds for seconds in costs.block_seconds]}
        machine = pb.Machine(device="GPU", precision="fp32", profile=profile, node=rng.choice(["", "", "a", "b"]))
        machine.memory = rng.choice([1 << 18, 1 << 21, 1 << 22, 1 << 30]) if number else 1 << 30
        machine.byte_seconds = rng.choice([0, rng.uniform(1e-9, 1e-6)])
        machine.round_trip = rng.uniform(0, 0.1)
        machine.peer.id = f"w{number}"
        machine.peer.address = rng.choice(["", "there:1"])
        machines.append(machine)
    return machines


def random_plans(seeds):
    meta_model = MetaModel(tiny_config(num_hidden_layers=8))
    costs = estimate_costs(meta_model, 16, StageOptions(), 1e9)
    run = {"model": "-", "data": {"path": "-", "seq_len": 16}, "steps": 1, "output": "-", "recompute": False}
    for seed in seeds:
        rng = random.Random(seed)
        machines = random_machines(rng, costs)
        settings = parse_settings(run | {"stages": rng.randint(2, 5), "microbatch_size": 4})
        yield seed, machines, Planner(settings, meta_model, machines).plan()[0]


def first_loads(machines, layout):
    """The stages that a real scheduler has each of these workers load."""
    scheduler = TrainingScheduler(1, SchedulerConfig(), 0)
    for machine in machines:
        scheduler.report(machine.peer.id, pb.Hello(machine=machine))
    scheduler.restore(1, layout, pb.Progress(), "", [])
    sent = [decision for decision in scheduler.take() if isinstance(decision, Send)]
    loads = {send.worker: tuple(send.command.stages) for send in sent if isinstance(send.command, pb.Load)}
    return [loads.get(machine.peer.id, ()) for machine in machines]


def test_a_run_starts_with_the_replicas_that_its_plan_predicts():
    seen = Counter()
    for seed, machines, chosen in random_plans(range(150)):
        loaded = first_loads(machines, chosen.layout)
        assert chosen.held == loaded, f"seed {seed}"
        assert chosen.replicas == [sum(stage in stages for stages in loaded) for stage in chosen.layout.stages]
        seen["idle worker"] += () in loaded
        seen["worker with several stages"] += any(len(stages) > 1 for stages in loaded)
        seen["uneven replicas"] += max(chosen.replicas) > min(chosen.replicas) + 1
    assert all(seen.values()), seen


def test_the_planner_and_the_scheduler_agree_on_a_microbatchs_time():
    for _, machines, chosen in random_plans(range(20)):
        cluster = ClusterState(1, SchedulerConfig(), 0)
        cluster.layout = chosen.layout
        for machine in machines:
            member = Member(pb.Hello(machine=machine), WorkerHistory())
            planned = WorkerSpec.of(machine, cluster.pace(member))
            for stages in ([0], [1], chosen.layout.stages):
                assert planned.seconds(chosen.layout, stages) == cluster.seconds(member, stages)


def test_the_plan_counts_the_detour_through_the_relay():
    meta_model = MetaModel(tiny_config())
    profile = estimate_costs(meta_model, 16, StageOptions(), 1e9)._asdict()
    settings = parse_settings(
        {"model": "-", "data": {"path": "-", "seq_len": 16}, "steps": 1, "output": "-", "stages": 2}
    )

    def computing_seconds(peer):
        link = {"byte_seconds": 1e-9, "round_trip": 0.1}
        machine = pb.Machine(peer=peer, device="cpu", precision="fp32", memory=1 << 30, profile=profile, **link)
        seconds = Planner(settings, meta_model, [machine] * 2).plan()[0].seconds
        return seconds["computing"] + seconds["sending activations"]

    direct = computing_seconds({"id": "w", "address": "there:1"})
    assert computing_seconds({"id": "w"}) > direct + 0.1
    assert computing_seconds(None) == direct  # `swarm plan` describes machines without a peer.


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"link": ["500"]}, "a rate looks like 500Mb/s"),
        ({"memory": ["8GB", "24GB"]}, "give --memory once, or once for each --workers"),
        ({"tflops": [10]}, "takes --memory too"),
        ({"node_link": ["nvlink"]}, "takes --workers-per-node too"),
        ({"node_link": ["fast"], "workers_per_node": [2]}, "nvlink, pcie or a rate"),
    ],
)
def test_bad_descriptions(options, message):
    with pytest.raises(InputError, match=message):
        describe_workers([4], options)


@pytest.mark.parametrize(("rate", "bytes_a_second"), [("500Mb/s", 62.5e6), ("1 Gbps", 125e6), ("60MB/s", 60e6)])
def test_rates(rate, bytes_a_second):
    assert describe_workers([1], {"link": [rate]})[0].link == bytes_a_second


@pytest.mark.slow
def test_the_command_measures_this_machine_and_a_run_chooses_too(tmp_path):
    settings = make_settings(tmp_path, stages="auto", microbatch_size="auto")
    result = forked("plan", write_run_file(settings), "--workers", 2)
    assert "on 2 worker(s) like this machine" in result.stdout and "a step should take" in result.stdout, result.stderr
    events = train(settings, 2)
    assert events.of("plan")[0]["microbatch_size"] in (1, 2, 4, 8)
    (link,) = events.of("plan")[0]["links"]
    assert (link["scope"], link["source"]) == ("node", "measured") and link["bytes_per_second"] > 0
    assert_exact(settings, events)
