"""Planning with device groups: the kinds of a fleet's workers, their costs, and the choice of degrees and nodes."""

import json
import random
import shlex
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from swarm.cli.main import app
from swarm.coordinator.training import auto_parallel, degree_choice
from swarm.coordinator.training.model_preflight import resolve_model
from swarm.coordinator.training.plan_summary import summary
from swarm.coordinator.training.planning import Planner
from swarm.coordinator.training.preflight import resolve_run
from swarm.coordinator.validation import validate_report
from swarm.errors import InputError
from swarm.model.meta_model import MetaModel
from swarm.model.training.profiler import estimate_costs
from swarm.model.training.stage import StageOptions
from swarm.scheduling.training.planning.degrees import degrees_for, narrowed
from swarm.scheduling.training.planning.recut import Recutter
from swarm.scheduling.worker_kinds import ClusterOffer, NodeOffer, deal_workers
from swarm.settings import Parallel, ServeSettings, parse_section, parse_settings
from swarm.settings.parallel import WorkerKind
from swarm.storage.model_files import ModelFiles
from swarm.terminal.plan_text import plan_notes
from swarm.wire import swarm_pb2 as pb
from swarm.wire.degrees import to_degrees
from swarm.wire.frames import BadFrame
from swarm.worker import resource_limits
from tests.support.reference_trainer import make_settings
from tests.support.tiny_models import tiny_config
from tests.unit.test_planner import first_loads

EXAMPLES = Path(__file__).parents[2] / "examples"
RUN = {"model": "-", "data": {"path": "-", "seq_len": 16}, "steps": 1, "output": "-"}
H100_NODES = "--gpus-per-node 8 --gpu H100 --link 100Gb/s"


@pytest.fixture
def planned(capsys, monkeypatch):
    monkeypatch.setattr(degree_choice, "check_parallel_training", lambda *_: None)  # It takes seconds.

    def run(model, arguments, as_json=True):
        app(["plan", str(EXAMPLES / model), *shlex.split(arguments), *["--json"] * as_json], standalone_mode=False)
        output = capsys.readouterr().out
        return json.loads(output) if as_json else output

    return run


def says(report, *words):
    return any(all(word in reason for word in words) for reason in report["reasons"])


def test_llama_70b_has_groups_within_the_nodes_and_a_pipeline_between_them(planned):
    report = planned("llama-70b", f"batch_size=512 data.seq_len=8192 --nodes 4 {H100_NODES} --price 24")
    (kind,) = report["kinds"]
    assert kind["devices"] in (4, 8) and kind["devices"] * kind["workers"] == 32 and report["memory"] <= 72e9
    assert report["replicas"] == [1] * kind["workers"]
    assert says(report, "collectives stay within a node") and says(report, "one device a worker would take")
    ideal = 32 * 340e12 / (6 * report["parameters"])
    assert 0.5 * ideal < report["tokens_per_second"] < ideal
    assert report["cost_per_billion_tokens"] == pytest.approx(96 * 1e9 / report["tokens_per_second"] / 3600)


def test_qwen3_moe_splits_its_experts_on_the_large_nodes_and_uses_the_small_ones(planned):
    nodes = "--nodes 2 --gpus-per-node 8 --nodes 8 --gpus-per-node 1 --gpu H100 --link 25Gb/s"
    report = planned("qwen3-30b-a3b", f"batch_size=512 data.seq_len=4096 {nodes}")
    group, single = report["parallel"]
    assert group["expert"] > 1 and (group["workers"], single) == (2, {"workers": 8})
    blocks = {1: [], 8: []}
    for stage in report["stages"]:
        blocks[stage["devices"][0]].append(len(range(*stage["blocks"])))
    assert min(blocks[8]) > 2 * max(blocks[1])
    assert says(report, "sends tokens to their experts") and says(report, "one device a worker", "more reducing")
    assert len(parse_settings(RUN | {"parallel": report["parallel"]}).parallel_kinds) == 1


def test_rows_of_128k_tokens_are_split_along_their_positions(planned):
    text = planned("llama-8b-128k", f"batch_size=8 data.seq_len=131072 --nodes 1 {H100_NODES}", as_json=False)
    assert "parallel: {context: 8" in text and "splits each row of 131,072 tokens" in text
    assert "with fsdp=8, the model does not fit" in text and "one device a worker would take" in text


def test_a_degree_that_fails_the_parity_check_gives_way_to_the_next_choice(planned, monkeypatch):
    def check(settings, meta_model, parallel):
        if parallel.context > 1:
            raise InputError("it cannot be trained so")

    monkeypatch.setattr(degree_choice, "check_parallel_training", check)
    parallel = planned("llama-8b-128k", f"batch_size=8 data.seq_len=131072 --nodes 1 {H100_NODES}")["parallel"]
    assert "context" not in parallel and parallel["tensor"] > 1


def test_a_slow_link_within_a_node_and_unsupported_options_rule_groups_out(planned):
    run = "batch_size=64 data.seq_len=2048 --nodes 1 --gpus-per-node 4 --memory 80GB --tflops 340"
    assert planned("llama-8b", f"{run} --node-link 2GB/s")["parallel"] == {}
    report = planned("llama-8b", f"{run} --node-link nvlink optimizer.name=adamw8bit")
    assert report["parallel"] == {} and says(report, "one device, because adamw8bit")


def test_the_cheapest_mix_is_the_best_of_all_that_meet_the_deadline(planned):
    def on(small, large, goal=""):
        kinds = [(small, "--gpus-per-node 1 --gpu L40S --price 0.5"), (large, "--gpus-per-node 2 --gpu H100 --price 6")]
        nodes = " ".join(f"--nodes {count} {options}" for count, options in kinds if count)
        return planned("llama-8b", f"lora=true microbatch_size=2 stages=1 batch_size=256 --tokens 1B {nodes} {goal}")

    every = [on(small, large) for small in range(3) for large in range(3) if small or large]
    seen = set()
    for hours in (48, 12, 7):
        cheapest = min(each["cost"] for each in every if each["run_seconds"] <= hours * 3600)
        report = on(2, 2, f"--deadline {hours}h")
        assert report["run_seconds"] <= hours * 3600 and report["cost"] == pytest.approx(cheapest)
        seen.add(tuple(report["nodes"]))
    assert len(seen) == 3
    with pytest.raises(InputError, match="no mix of these nodes meets the deadline"):
        on(2, 2, "--deadline 1h")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--nodes 1 --workers 1", "not both"),
        ("--workers 1 --gpus-per-node 2", "goes with --nodes"),
        ("--nodes 1 --gpu GTX", "--gpu knows"),
        ("--nodes 600 --gpus-per-node 8", "at most 4096"),
        ("--nodes 1 --gpu H100 --price 0", "price"),
        ("--nodes 1 --gpu H100 --deadline 1d", "needs --price"),
        ("--nodes 1 --gpu H100 --tokens many", "--tokens takes a count"),
        ("parallel.tensor=4 --nodes 2 --gpus-per-node 2 --gpu H100", "no room for a worker with tensor=4"),
        ("parallel.tensor=16 --workers 1 --gpu H100", "8 key-value heads"),
        ("--nodes 1 --gpus-per-node 2 --gpu T4", "does not fit.* a device with tensor=2"),
    ],
)
def test_bad_plans(planned, arguments, message):
    with pytest.raises(InputError, match=message):
        planned("llama-8b", arguments)


def test_ranks_without_rows_draw_a_warning_and_auto_leaves_none(planned):
    run = "parallel.fsdp=6 batch_size=48 --workers 1 --gpu H100"
    assert any(
        "microbatch_size: 6 fills" in note for note in plan_notes(planned("llama-8b", f"microbatch_size=4 {run}"))
    )
    assert planned("llama-8b", run)["microbatch_size"] % 6 == 0


def tiny_machines(kinds, memories):
    meta_model = MetaModel(tiny_config(num_hidden_layers=12))
    costs = estimate_costs(meta_model, 16, StageOptions(), 1e6)._asdict() | {"fixed_share": 0}
    machines = []
    for number, (kind, memory) in enumerate(zip(kinds, memories, strict=True)):
        degrees = to_degrees(kind) if kind.devices > 1 else None
        peer = {"id": f"w{number}", "address": "there:1"}
        machines.append(
            pb.Machine(peer=peer, device="GPU", precision="fp32", memory=memory, profile=costs, parallel=degrees)
        )
    return meta_model, machines


def test_a_run_with_groups_starts_as_it_was_planned():
    seen = Counter()
    for seed in range(40):
        rng = random.Random(seed)
        kinds = rng.choices([Parallel(), Parallel(tensor=2), Parallel(fsdp=4), Parallel(fsdp=2, zero=2)], k=5)
        meta_model, machines = tiny_machines(kinds, [1 << 30, *rng.choices([1 << 19, 1 << 20, 1 << 22], k=4)])
        settings = parse_settings(RUN | {"stages": rng.randint(2, 4), "recompute": False})
        chosen = Planner(settings, meta_model, machines).plan()[0]
        assert chosen.held == first_loads(machines, chosen.layout), f"seed {seed}"
        for machine, kind, held in zip(machines, kinds, chosen.held, strict=True):
            assert chosen.layout.memory(held, kind) <= machine.memory or not held
            seen[chosen.layout.memory(held) > machine.memory] += 1
    assert seen[True] and seen[False]


def test_a_group_gets_more_blocks_than_a_single_device_and_keeps_them_at_a_recut():
    meta_model, machines = tiny_machines([Parallel(), Parallel(fsdp=4)], [1 << 30] * 2)
    settings = parse_settings(RUN | {"stages": 2, "batch_size": 256})
    found = Planner(settings, meta_model, machines).plan()
    chosen = found[0]
    single, group = (len(range(*chosen.layout.spans[held[0]])) for held in chosen.held)
    assert group > 2 * single
    assert [(kind["devices"], kind["workers"]) for kind in summary(found, settings)["kinds"]] == [(4, 1), (1, 1)]
    memory = chosen.layout.memory(chosen.held[1], Parallel(fsdp=4))
    slowed = [chosen.workers[0]._replace(pace=0.5), chosen.workers[1]._replace(memory=memory)]
    cut = Recutter(chosen.layout, slowed, chosen.held, 64, 4).best(is_stage_count_fixed=True)
    assert cut.layout.memory(cut.held[1]) > memory and single < len(range(*cut.layout.spans[cut.held[0][0]])) < 6


def test_auto_takes_the_running_nodes_and_counts_each_kind(monkeypatch):
    checked = []
    monkeypatch.setattr(degree_choice, "check_parallel_training", lambda *arguments: checked.append(arguments[-1]))
    monkeypatch.setattr(auto_parallel, "replace", lambda run, settings: settings)
    running = [NodeOffer(8, "a", gpu="H100"), NodeOffer(4, "b", gpu="H100")]
    offer = ClusterOffer([*running, *[NodeOffer(8, gpu="H100")] * 3], True, "bf16", False)

    def chosen(**changes):
        long_rows = {"model": str(EXAMPLES / "llama-8b-128k"), "data": {"path": "-", "seq_len": 131072}}
        settings = parse_settings(RUN | long_rows | {"parallel": "auto", "microbatch_size": 1} | changes)
        _, meta_model = resolve_model(ModelFiles(settings.model), settings)
        run = SimpleNamespace(settings=settings, meta_model=meta_model, has_dropout=False)
        notices = []
        settings = auto_parallel.with_chosen_degrees(run, offer, notices.append)
        assert "parallel: auto chose" in notices[0] and set(settings.parallel_kinds) <= set(checked)
        return deal_workers(settings.worker_kinds, offer.nodes, settings.workers.max if settings.workers else 2)

    slots = chosen()
    assert [(slot.kind.devices, slot.node) for slot in slots] == [(8, 0), (4, 1)]
    assert all(slot.kind.context > 1 for slot in slots)
    slots = chosen(workers=40)
    assert {slot.node for slot in slots} - {0, 1} and None not in {slot.node for slot in slots}


def dealt(kinds, sizes, count):
    slots = deal_workers([WorkerKind(**kind) for kind in kinds], [NodeOffer(size, "id") for size in sizes], count)
    return [(slot.kind.devices, slot.node) for slot in slots]


def test_kinds_take_their_counts_then_turns_and_leave_large_nodes_to_groups():
    mixed = [{}, {"tensor": 4}]
    assert dealt(mixed, [8, 1, 5], None) == [(4, 2), (1, 2), (4, 0), (4, 0), (1, 1)]
    assert [devices for devices, _ in dealt(mixed, [8], 5)] == [4, 1, 1, 1, 1]
    assert dealt(mixed, [], 4) == [(4, None), (1, None)] * 2
    assert [devices for devices, _ in dealt([{"workers": 1}, {"fsdp": 2}], [], 3)] == [2, 1, 2]
    assert dealt(mixed, [8], 0) == []


def test_no_node_is_dealt_more_than_it_has_and_narrowed_degrees_divide_it():
    for seed in range(200):
        rng = random.Random(seed)
        sizes = rng.choices([1, 2, 4, 6, 8], k=rng.randint(1, 6))
        kinds = [{"fsdp": rng.randint(1, 4), "workers": rng.choice([None, 1, 2])} for _ in range(rng.randint(1, 3))]
        used = Counter()
        for devices, node in dealt(kinds, sizes, rng.choice([None, 9])):
            used[node] += devices
        assert all(used[node] <= size for node, size in enumerate(sizes)), f"seed {seed}"
        parallel = rng.choice(list(degrees_for(12)))
        assert 12 % parallel.devices == 0 and sizes[0] % narrowed(parallel, sizes[0]).devices == 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"parallel": "tensor"}, "parallel: it takes degrees"),
        ({"parallel": [{"tensr": 2}]}, "did you mean parallel.0.tensor"),
        ({"parallel": [{"workers": 2}, {"tensor": 2}], "workers": 2}, "lists 3 workers"),
        ({"parallel": [{"workers": 2}], "workers": 3}, "takes the rest"),
        ({"parallel": [{"node_type": "in(a,b)"}]}, "node_type"),
        ({"parallel": "auto", "gpus_per_worker": 0.5}, "takes a whole GPU"),
    ],
)
def test_bad_kinds(changes, message):
    with pytest.raises(InputError, match=message):
        parse_settings(RUN | changes)


def test_serving_takes_tensor_and_expert_alone():
    assert parse_section(ServeSettings, {"model": "m", "parallel": {"tensor": 2, "expert": 2}}).parallel.devices == 4
    with pytest.raises(InputError, match="for training"):
        parse_section(ServeSettings, {"model": "m", "parallel": {"fsdp": 2}})


def test_a_group_that_no_node_holds_is_refused():
    pytest.importorskip("ray")
    from swarm.fleet.resources import ClusterResources
    from swarm.fleet.sizing import fleet_slots, require_gpus, usual_count

    found = ClusterResources(7, True, (), "", True, False, (NodeOffer(4, "a", "four"), NodeOffer(3, "b")))

    def slots(parallel, count):
        return fleet_slots(found, parse_settings(RUN | {"parallel": parallel}), count)

    assert usual_count(found, parse_settings(RUN | {"parallel": {"tensor": 2}}), 1) == 3
    with pytest.raises(InputError, match=r"needs 6 devices on one node, and the largest node has room for 4 GPU"):
        slots({"fsdp": 6}, 1)
    with pytest.raises(InputError, match="no node_type eight; those for workers are four"):
        slots([{"node_type": "eight"}], 1)
    with pytest.raises(InputError, match="need 8 GPUs, and this machine has 7"):
        require_gpus(found, slots({"fsdp": 4}, 2))


def test_a_volunteers_gpus_are_lent_in_groups(monkeypatch):
    monkeypatch.setattr(resource_limits, "gpu_count", lambda: 5)

    def indexes(name, size):
        groups, left_over = resource_limits.choose_groups(name, Parallel(fsdp=size))
        return [[device.index for device in ranks] for ranks in [*groups, left_over]]

    assert indexes(None, 2) == [[0, 1], [2, 3], [4]] and indexes("cuda:3", 2) == [[3, 4], []]
    assert indexes("cuda:1", 1) == [[1], []] and len(indexes("cuda", 1)) == 6
    assert resource_limits.choose_groups("cpu", Parallel(tensor=2))[0] == [[torch.device("cpu")] * 2]
    with pytest.raises(InputError, match="needs 4 GPUs, and this machine has 3 from cuda:2 on"):
        indexes("cuda:2", 4)


@pytest.mark.parametrize("degrees", [{"tensor": 129}, {"fsdp": 2**32 - 1}, {"tensor": 64, "expert": 4}, {"zero": 1}])
def test_nonsense_degrees_are_refused(degrees):
    validate_report(pb.Hello(machine={"precision": "fp32", "parallel": {"tensor": 2, "fsdp": 4, "zero": 2}}), 4)
    with pytest.raises(BadFrame, match="degrees"):
        validate_report(pb.Hello(machine={"precision": "fp32", "parallel": degrees}), 4)


def test_auto_on_this_machine_makes_a_group_only_where_one_process_is_too_small(tmp_path, monkeypatch):
    monkeypatch.setattr(auto_parallel.os, "cpu_count", lambda: 2)

    def chosen(memory):
        changes = {
            "parallel": "auto",
            "workers": 1,
            "memory": memory,
            "optimizer": {"name": "adamw"},
            "offload": {"optimizer": "none"},
        }
        run = resolve_run(parse_settings(make_settings(tmp_path / str(memory), **changes)), print)
        try:
            return run, auto_parallel.with_chosen_degrees(run, ClusterOffer([], False, "fp32", True), print).settings
        finally:
            run.corpus.close()

    run, roomy = chosen(1 << 30)
    state_bytes = 28 * sum(part.size for part in run.meta_model.parts.values())
    _, tight = chosen(state_bytes)
    assert not roomy.parallel_kinds and [(kind.devices, kind.workers) for kind in tight.parallel] == [(2, 1)]
