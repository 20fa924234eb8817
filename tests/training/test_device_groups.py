"""Workers with a process for each device, against one process: through faults, joins, and resumes on other layouts."""

import os
import signal

import psutil
import pytest
import torch

from swarm.errors import SwarmError
from swarm.settings import Parallel
from tests.support.balance_loss import balance_loss_and_loads
from tests.support.device_groups import forked_group
from tests.support.reference_trainer import Outcome, assert_exact, batch_at, load, make_settings, pad
from tests.support.training_swarm import PROCESSES, Fault, Swarm, eventually, train
from tests.training.test_lora import lora_settings, peft_run

pytestmark = pytest.mark.slow

# No degree here divides these heads or this vocabulary.
UNEVEN = {"num_attention_heads": 6, "num_key_value_heads": 3, "hidden_size": 48, "vocab_size": 131}
UNEVEN |= {"tie_word_embeddings": True}


def group(**degrees):
    return {"parallel": degrees}


def processes_of(pid):
    leader = psutil.Process(pid)
    return [leader, *leader.children()]


def have_ended(processes):
    def has_ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(has_ended, processes))


@pytest.mark.parametrize(
    ("family", "kind", "resumed", "changes"),
    [
        ("llama", {"tensor": 2}, {"fsdp": 3}, {}),
        ("qwen2", {"fsdp": 2}, {"context": 2}, {"packing": True, "recompute": True}),
        ("gemma3_text", {"context": 2}, {"tensor": 3}, {"offload": {"optimizer": "disk", "activations": True}}),
        ("qwen3", {"tensor": 2, "fsdp": 2, "zero": 2}, {}, {}),
        ("mixtral", {"expert": 2}, {"tensor": 2, "expert": 2}, {}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_kind_is_exact_through_the_loss_of_a_rank_and_a_resume_on_another(tmp_path, family, kind, resumed, changes):
    """Each stage has a group beside a single device. One group loses a rank to a kill, and the other to a freeze."""
    settings = make_settings(tmp_path, family, UNEVEN, microbatch_size=3, steps=8, **changes)
    kill = Fault("contribution", "kill-rank", 7, stage=0)
    freeze = Fault("apply", "freeze-rank", 4, stage=1)
    held = {"max_blocks": 2}
    workers = [group(**kind) | held | {"own_faults": [kill, freeze]}] * 2
    with Swarm(settings | {"timeouts": {"silence": 2, "grace": 4}}, workers, hold_at=2) as swarm:
        events = swarm.events
        events.wait("step", step=1)
        ranks = [process for worker in events.active() for process in processes_of(worker["pid"])]
        assert len(ranks) > 2
        for _ in range(2):
            events.wait("worker", state="active", worker=swarm.fleet.add(**held))
        swarm.release(until=7)
        events.wait("step", step=6)
        for fault in (kill, freeze):
            events.wait("worker", state="lost", pid=swarm.struck(fault))
        eventually(lambda: have_ended(ranks))
        swarm.coordinator.stop()
        swarm.finish()
    assert not events.of("restore")
    second = train(settings, [group(**resumed)] * 2)
    assert [event["step"] for event in second.of("restore")] == [6]
    assert_exact(settings, events, second)


def test_a_rank_that_is_lost_in_the_middle_of_its_passes_changes_nothing(tmp_path):
    """Each group is its stage's only holder, so the others wait for the lost rank in a collective."""
    settings = make_settings(tmp_path, checkpoint={"every": 2}, timeouts={"silence": 2, "grace": 4}, steps=6)
    settings["microbatch_size"] = 6
    faults = Fault("forward", "kill-rank", 5), Fault("last_stage", "freeze-rank", 11)
    events = train(settings, [group(fsdp=2) | {"max_blocks": 2}] * 2, faults, replace=True)
    assert len(events.of("restore")) >= 2
    assert_exact(settings, events)


def test_a_group_joins_a_single_device_and_then_carries_the_run_alone(tmp_path):
    settings = make_settings(tmp_path, "llama", UNEVEN, stages=1, microbatch_size=4)
    faults = Fault("put_state", "freeze"), Fault("apply_bucket", "note")
    with Swarm(settings | {"timeouts": {"silence": 60, "grace": 120}}, 1, faults, hold_at=3) as swarm:
        events = swarm.events
        events.wait("step", step=2)
        (single,) = events.active()
        joiner = swarm.fleet.add(**group(tensor=2, fsdp=2))
        frozen = swarm.struck(faults[0])
        swarm.release(until=5)
        events.wait("step", step=4)
        os.kill(frozen, signal.SIGCONT)
        events.wait("worker", state="active", worker=joiner)
        swarm.release(until=8)
        events.wait("step", step=7)
        os.kill(single["pid"], signal.SIGKILL)
        swarm.release()
        swarm.finish()
    assert not events.of("restore")
    assert_exact(settings, events)


def test_the_ranks_of_a_frozen_or_killed_leader_end(tmp_path):
    settings = make_settings(tmp_path, stages=1, timeouts={"silence": 1, "grace": 2})
    with Swarm(settings, [group(fsdp=2)] * 2, hold_at=2) as swarm:
        swarm.fleet.discard = lambda _: None  # Nobody ends a volunteer's process either.
        swarm.events.wait("step", step=1)
        eventually(lambda: len(swarm.events.active()) == 2)
        (frozen, follower), (killed, frozen_follower) = (processes_of(e["pid"]) for e in swarm.events.active())
        frozen.suspend()
        frozen_follower.suspend()
        killed.kill()
        eventually(lambda: have_ended([follower, frozen_follower]))
        frozen.resume()
        eventually(lambda: have_ended([frozen]))


def test_a_volunteers_stuck_group_ends_itself(tmp_path):
    settings = make_settings(tmp_path, stages=1, timeouts={"hang": 1, "grace": 1}, checks={"rate": 0}, steps=3)
    hang = Fault("contribution", "hang")
    with Swarm(settings, 1, hold_at=2) as swarm:
        swarm.events.wait("step", step=1)
        volunteer = swarm.volunteer(own_faults=[hang], errors=tmp_path / "errors", **group(fsdp=2))
        swarm.events.joined(volunteer)
        ranks = processes_of(volunteer.pid)
        swarm.release(until=3)
        assert swarm.struck(hang) == volunteer.pid
        eventually(lambda: have_ended(ranks))
    assert "its device group failed: the ranks were stuck" in (tmp_path / "errors").read_text()


def run_out_of_memory(rank):
    if rank.mesh.rank:
        torch.empty(1 << 60)
    rank.mesh.world.sum(torch.ones(1))


def lead_until_a_rank_fails():
    devices = forked_group(Parallel(fsdp=2))
    with pytest.raises(SwarmError, match="its device group failed: rank 1 ran out of memory"):
        devices._ranks.run(run_out_of_memory)
    eventually(lambda: have_ended(devices.processes))


def test_a_ranks_error_is_the_reason_for_its_groups_end():
    process = PROCESSES.Process(target=lead_until_a_rank_fails)
    process.start()
    process.join()
    assert process.exitcode == 0


@pytest.mark.parametrize(
    ("kind", "lora"),
    [
        ({"tensor": 2, "fsdp": 2}, {"r": 4, "alpha": 16}),
        ({"context": 2, "zero": 3}, {"target_modules": ["q_proj", "down_proj"], "modules_to_save": ["norm"]}),
    ],
    ids=["tensor-fsdp", "context"],
)
def test_lora_on_groups_equals_peft(tmp_path, kind, lora):
    settings = lora_settings(tmp_path, "llama", lora, steps=5, recompute=True)
    events = train(settings, [group(**kind), {}])
    assert_exact(settings, events, expected=peft_run(settings))


def test_a_volunteers_group_passes_its_spot_checks(tmp_path):
    settings = make_settings(tmp_path, stages=1, checks={"rate": 1}, steps=6)
    with Swarm(settings, 1, hold_at=2) as swarm:
        events = swarm.events
        events.wait("step", step=1)
        calls = tmp_path / "calls"
        volunteer = swarm.volunteer(calls=calls, own_faults=[Fault("last_stage", "note")], **group(tensor=2))
        events.joined(volunteer)
        swarm.release()
        swarm.finish()
    assert {"last_stage", "send:Contribution"} <= set(calls.read_text().split())
    assert not events.of("worker", state="lost")
    assert_exact(settings, events)


def test_the_balance_loss_trains_alike_on_any_layout(tmp_path):
    changes = {"output_router_logits": True, "router_aux_loss_coef": 0.3}
    optimizer = {"name": "sgd", "lr": 0.1, "clip_norm": None, "schedule": "constant"}
    settings = make_settings(tmp_path, "qwen3_moe", changes, steps=5, optimizer=optimizer, microbatch_size=3)
    fault = Fault("backward", "kill", 6)
    events = train(settings, [group(expert=2), group(context=2), {}, {}], [fault])

    model = load(settings["model"])
    sgd = torch.optim.SGD(model.parameters(), 0.1)
    expected = Outcome([], [], model.state_dict())
    for event in events.steps():
        rows = batch_at(settings, event["step"])
        loss = model(**pad(rows), output_router_logits=False).loss
        balance, loads = balance_loss_and_loads(model, rows)
        (loss + 0.3 * balance).backward()
        expected.losses.append(loss.item())
        expected.norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), torch.inf).item())
        sgd.step()
        sgd.zero_grad()
        assert event["scalars"]["balance_loss"] == pytest.approx(balance.item(), rel=1e-4)
        assert event["scalars"]["expert_imbalance"] == pytest.approx(4 * loads.max().item(), rel=1e-4)
        assert torch.allclose(torch.tensor([event["expert_load"][str(block)] for block in range(4)]), loads, atol=1e-5)
    assert_exact(settings, events, expected=expected)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("precision", "tolerance", "changes"),
    [("fp32", 1e-4, {"packing": True}), ("bf16", 0.05, {"offload": {"optimizer": "host"}})],
)
def test_groups_on_gpus(tmp_path, precision, tolerance, changes):
    """With too few cards for NCCL, the ranks share one, and their collectives pass through the host."""
    sgd = {"name": "sgd", "lr": 0.01, "clip_norm": None, "schedule": "constant"}
    all_experts = {"num_experts_per_tok": 4, "tie_word_embeddings": True}  # Rounding cannot change the routing.
    settings = make_settings(
        tmp_path, "qwen3_moe", all_experts, steps=2, microbatch_size=6, optimizer=sgd, precision=precision, **changes
    )
    kinds = [{"tensor": 2}, {"context": 2, "zero": 3}, {"expert": 2}]
    events = train(settings | {"compile": False}, [group(**kind) | {"kind": "cuda"} for kind in kinds])
    assert len(events.active()) == 3
    assert_exact(settings, events, tolerance=tolerance, weight_tolerance=max(0.005, 2 * tolerance))
